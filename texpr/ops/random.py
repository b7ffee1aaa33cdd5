"""Counter-based random numbers: each is a pure function of a seed and its position.

The generator is Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011).
It only adds, shifts and xors 32-bit words, which every target does exactly and in vectors.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from texpr.dsl import functions as fn
from texpr.dsl import trace
from texpr.dsl.definition import from_function
from texpr.dsl.scalar import Scalar, scalar
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidType
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I32, I64, U32, U64, DType, dtype_of
from texpr.operator import Op
from texpr.ops.creation import extents
from texpr.tracer import Tracer

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 20


class _Seeded(Op):
    """An op whose seed is an input even when it is a Python number, so that a new seed compiles nothing."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        def as_input(seed: Any) -> Any:
            is_number = isinstance(seed, int | np.integer) and not trace.active()
            return np.array(int(seed) % 2**64, np.uint64) if is_number else seed

        kwargs = {name: as_input(value) if name == "seed" else value for name, value in kwargs.items()}
        return super().__call__(*map(as_input, args[:1]), *args[1:], **kwargs)


def _seeded(function: Callable[..., Any]) -> Op:
    definition = from_function(function, {})
    result = _Seeded(Tracer(definition.name, lambda: definition))
    result.__doc__, result.__module__ = function.__doc__, function.__module__
    return result


def _halves(number: Scalar) -> tuple[Scalar, Scalar]:
    wide = number.astype(I64) if number.dtype is not U64 else number
    return wide.astype(U32), (wide >> 32).astype(U32)


def threefry(key: tuple[Scalar, Scalar], counter: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(_ROUNDS):
        turn = _ROTATIONS[number % len(_ROTATIONS)]
        a = a + b
        b = ((b << turn) | (b >> 32 - turn)) ^ a
        if number % 4 == 3:
            count = number // 4 + 1
            a, b = a + keys[count % 3], b + (keys[(count + 1) % 3] + count)
    return a, b


def _drawn(name: str, seed: Any, shape: Any, value: Callable[[Scalar, Scalar], Scalar]) -> Tensor:
    """Returns a tensor of `value` of the two random words for each position."""
    key, sizes = scalar(seed.reshape(()) if isinstance(seed, Tensor) else seed), extents(shape)
    if not key.dtype.is_int:
        raise InvalidType(f"a seed must be one integer, not {key.dtype}")
    return define(name, sizes, lambda p: value(*threefry(_halves(key), _halves(scalar(ix.flat(p, sizes))))))


def _fraction(word: Scalar, bits: int = 24) -> Scalar:
    """Returns the high bits of a word as a number in [0, 1), with no rounding."""
    fraction: Scalar = (word >> 32 - bits).astype(I32).astype(F32) * 2.0**-bits
    return fraction


def _float_type(dtype: Any) -> DType:
    if not (found := dtype_of(dtype)).is_float or found.is_emulated:
        raise InvalidType(f"random numbers are f16, bf16, f32 or f64, not {found}")
    return found


@_seeded
def uniform(seed: Any, shape: Any, dtype: Any = "f32") -> Any:
    """Numbers in [0, 1), with the same bits on every target. They have as many random bits as the type holds, to 24."""
    bits = {"f16": 11, "bf16": 8}.get(_float_type(dtype).name, 24)
    return _drawn("uniform", seed, shape, lambda word, _: _fraction(word, bits).astype(dtype))


@_seeded
def normal(seed: Any, shape: Any, dtype: Any = "f32") -> Any:
    """Numbers from the standard normal distribution, by the method of Box and Muller."""

    def value(first: Scalar, second: Scalar) -> Scalar:
        radius = fn.sqrt(-2 * fn.log(1 - _fraction(first)))
        drawn: Scalar = radius * fn.cos((_fraction(second) - 0.5) * (2 * math.pi))
        return drawn.astype(_float_type(dtype))

    return _drawn("normal", seed, shape, value)
