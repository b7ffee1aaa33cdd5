"""NVIDIA GPUs: CUDA C, and a simulator that runs it on the host."""
