"""Kunlunxin's XTDK compiler and XRE runtime."""

from texpr.targets.platform import Platform


def platform(arch: int) -> Platform:
    return Platform("a Kunlunxin XPU", ".xpu", (1 << 40) - 1)
