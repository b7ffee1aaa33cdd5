"""Kunlunxin's XTDK compiler and XRE runtime."""

from texpr.targets.platform import Platform


def platform(arch: int) -> Platform:
    return Platform("a Kunlunxin XPU", (1 << 40) - 1)
