"""Exported folders: a program's kernels behind a C interface, which builds and runs without Python."""
