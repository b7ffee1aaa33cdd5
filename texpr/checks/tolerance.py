"""How far an output may lie from the reference's."""

import numpy as np

from texpr.graph.precision import Rules
from texpr.ir.dtypes import BF16, F8E4M3, F8E5M2, F16, F32, F64, TF32, Array, dtype_of

_SHARES = {F64: 1e-10, F32: 1e-4, TF32: 4e-3, F16: 4e-3, BF16: 3e-2, F8E4M3: 2**-3, F8E5M2: 2**-2}


def largest(values: Array) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(values.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def ceiling(expected: Array, precision: Rules) -> float:
    """The error that no element may exceed: a share of the output's largest value, or 0 for integers."""
    if not (dtype := dtype_of(expected.dtype)).is_float:
        return 0
    lowered = [_SHARES.get(operand, _SHARES[BF16]) for _, operand in precision]  # which may round the other way
    return max([_SHARES[dtype], *lowered]) * (largest(expected) or 1)


def errors(actual: Array, expected: Array) -> Array:
    """The distance of each element. It is infinite where integers differ, or a NaN or an infinity does."""
    if actual.shape != expected.shape:  # a size from data is wrong
        return np.array(np.inf)
    if not dtype_of(expected.dtype).is_float:
        return np.where(actual == expected, 0, np.inf)
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        distance = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.abs(got - wanted))
    return np.where(np.isnan(distance), np.inf, distance)


def relative_error(actual: Array, expected: Array) -> float:
    """The largest error, as a share of the output's largest value."""
    return float(errors(actual, expected).max(initial=0)) / (largest(expected) or 1)


def exceeds(actual: Array, expected: Array, allowed: Array | float) -> bool:
    return actual.shape != expected.shape or bool(np.any(errors(actual, expected) > allowed))


def describe(name: str, is_wrong: Array, actual: Array, expected: Array) -> str:
    if actual.shape != expected.shape:
        return f"{name} has the shape {actual.shape}, but the reference gives it {expected.shape}"
    first = tuple(map(int, np.argwhere(is_wrong)[0]))
    return (
        f"{name} differs from the reference in {is_wrong.sum()} of {is_wrong.size} elements, "
        f"first at {list(first)}: {actual[first]} for {expected[first]}"
    )


def differs(actual: Array, expected: Array, precision: Rules) -> bool:
    """Judges by the ceiling alone, for sizes at which the error bounds would take too long."""
    return exceeds(actual, expected, ceiling(expected, precision))
