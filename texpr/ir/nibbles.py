"""Holds a constant of 4-bit integers two to a byte, behind a stage that unpacks it as a user's formula would."""

import numpy as np

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, Array, dtype_of
from texpr.ir.program import Compute, axes_for, compute, constant

_FEWEST = 64
_LONG = 16  # an axis of this size wastes little if it is odd


def is_worth_packing(values: Array) -> bool:
    return dtype_of(values.dtype).bits < 8 and values.size >= _FEWEST


def _paired_axis(shape: tuple[int, ...]) -> int:
    """Prefers neighbouring rows, so that a vector along a row reads whole bytes and shifts them all alike."""
    rows = [axis for axis, size in enumerate(shape[:-1]) if size % 2 == 0 or size >= _LONG]
    return rows[-1] if rows else int(np.argmax(shape))


def packed_constant(name: str, values: Array) -> Compute:
    """Returns the stage that reads `values` from their packed form, in which the even one of a pair is the low half."""
    axis, nibbles = _paired_axis(values.shape), values.view(np.uint8)
    even, odd = (nibbles[(*[slice(None)] * axis, slice(first, None, 2))] for first in (0, 1))
    packed = np.bitwise_and(even, 15, order="C")
    packed[tuple(map(slice, odd.shape))] |= odd << 4
    axes = axes_for([ix.index(size) for size in values.shape])
    at = [var // 2 if number == axis else ix.index(var) for number, var in enumerate(axes)]
    byte = ex.cast(ex.load(constant(f"{name}.pairs", packed), at), I32)
    nibble = ex.op("shr", byte, ex.cast(ex.value_of(axes[axis] % 2 * 4), I32))
    return compute(name, axes, ex.cast(nibble, dtype_of(values.dtype)))
