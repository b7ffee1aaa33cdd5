"""Passes over loops and sizes from data, which decide what the host does and what is left to the kernels."""
