"""CPUs: LLVM IR with explicit vectors, compiled in process and run on a native thread pool."""
