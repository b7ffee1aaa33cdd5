"""NVIDIA's CUDA toolkit."""

from texpr.targets.platform import Platform


def platform(arch: int) -> Platform:
    return Platform("an NVIDIA GPU", ".cu", (1 << 40) - 1)
