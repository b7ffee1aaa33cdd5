"""Compiles RMS norm for every target, checks each against NumPy, and times the CPU beside it."""

import timeit
from collections.abc import Callable

import numpy as np
from rms_norm import rms_norm

import texpr as tx


def with_numpy(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * w


def microseconds(call: Callable[[], object]) -> float:
    return float(np.median(timeit.repeat(call, number=20, repeat=15))) / 20 * 1e6


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((512, 768), np.float32), rng.standard_normal(768, np.float32)
    print(rms_norm)
    for target, simulate in [("cpu", False), ("bang", True)]:
        module = tx.compile(rms_norm, target, simulate=simulate)
        error = np.abs(module(x, w) - with_numpy(x, w)).max()
        assert error < 1e-5, f"{target} is off by {error}"
        print(
            f"{target}{' (simulated)' * simulate}: {len(module.source.splitlines())} lines, within {error:.0e} of NumPy"
        )
    ours, theirs = microseconds(lambda: rms_norm(x, w)), microseconds(lambda: with_numpy(x, w))
    print(f"512 x 768 on cpu: {ours:.0f} us, NumPy {theirs:.0f} us, {theirs / ours:.1f}x as fast")
