"""Cambricon's Neuware SDK."""

from texpr.targets.platform import Platform


def platform(arch: int) -> Platform:
    return Platform("a Cambricon MLU", ".mlu", (1 << 31) - 1)
