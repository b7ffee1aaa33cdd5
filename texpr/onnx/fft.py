"""Fast Fourier transforms of a fixed length, as formulas. A signal's last two axes are its two parts and its samples.

The samples are taken as a matrix. Its columns are transformed, it is transposed, and its columns are transformed again
(the "four-step" algorithm), each time in Stockham's passes. So every pass works along whole rows, and needs no gather.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from texpr.dsl.scalar import Scalar, apply
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define
from texpr.ir import index as ix
from texpr.ir.dtypes import Array, DType
from texpr.ir.index import Index
from texpr.ir.program import constant

_RADICES = (4, 2, 3, 5, 7)
_PARTS = ix.ZERO, ix.ONE
_LONGEST_FOLDED = 256  # beyond this, the table of a pass that also applies the twiddles would crowd the cache
_LANES = 16  # rows are best a multiple of this long


def radices_of(length: int) -> list[int] | None:
    """Returns the factors of a length, or None if one of them is too large for a pass."""
    found = []
    for radix in _RADICES:
        while length > 1 and length % radix == 0:
            found.append(radix)
            length //= radix
    if 4 in found and 2 in found:  # a pass of 8 costs less than those two
        found = [8, *(radix for radix in found[1:] if radix != 2)]
    return found if length == 1 else None


def _turns(numerator: Any, length: int) -> Array:
    return np.asarray(np.exp(-2j * np.pi * (numerator % length) / length))


def _real_form(factors: Array, dtype: DType, of_conjugate: bool = False) -> Tensor:
    """Returns complex factors with two more axes first: the part of the product, and the part that is multiplied."""
    table = np.array([[factors.real, -factors.imag], [factors.imag, factors.real]])
    table[:, 1] *= -1 if of_conjugate else 1
    return Tensor(constant("twiddles", table.astype(dtype.numpy)))


def _sum_of_products(pairs: Iterable[tuple[Scalar, Scalar]]) -> Scalar:
    first, *others = pairs
    total = apply("mul", *first)
    for pair in others:
        total = apply("fma", *pair, total)
    return total


def _sample(z: Tensor, lead: Point, part: Index, position: Index) -> Scalar:
    """Reads a signal whose samples lie on several axes. A reshape would be stored, and lose those axes."""
    at = []
    for size in reversed(z.dims[len(lead) + 2 :]):
        position, place = ix.divide(position, size)
        at.append(place)
    return z.at([*lead, part, position, *reversed(at)])


def _down_columns(z: Tensor, outer: Point, height: int, width: int, first: Array | None = None) -> Tensor:
    """Transforms each column of a signal that is a matrix, after multiplying it by `first`."""
    for radix in sorted(radices_of(height) or (), reverse=True):
        rest = height // radix
        term, row, result = np.ix_(range(radix), range(rest), range(radix))
        factors = (_turns(term * result, radix) * _turns(row * result, height))[..., None]
        table = _real_form(factors if first is None else factors * first.reshape(radix, rest, 1, width), z.dtype)

        def element(p: Point) -> Any:
            *lead, part, j, r, column = p
            at = [j, r, ix.ZERO if first is None else column]
            return _sum_of_products(
                (_sample(z, lead, own, (j + t * rest) * width + column), table.at([part, own, ix.index(t), *at]))
                for t, own in itertools.product(range(radix), _PARTS)
            )

        z = define("pass", [*outer, *map(ix.index, (2, rest, radix, width))], element)
        height, width, first = rest, width * radix, None
    return z


def transformed(z: Tensor, length: int) -> Tensor:
    """Returns the transform of a complex signal whose length has only small factors."""

    def waste(width: int) -> float:
        return sum(math.ceil(side / _LANES) / side + 1 / side for side in (width, length // width))

    width = min((side for side in range(2, length) if length % side == 0), key=waste)
    height, shape, outer = length // width, z.dims, z.dims[:-2]
    z = _down_columns(z, outer, height, width)
    twiddles = _turns(np.outer(range(height), range(width)), length)
    table, is_folded = _real_form(twiddles, z.dtype), length <= _LONGEST_FOLDED

    def twiddled(p: Point) -> Scalar:
        *lead, part, row, column = p
        pairs = ((_sample(z, lead, own, row * width + column), table.at([part, own, row, column])) for own in _PARTS)
        return _sum_of_products(pairs)

    rows = z if is_folded else define("twiddled", [*outer, *map(ix.index, (2, height, width))], twiddled)
    sizes = [*outer, *map(ix.index, (2, width, height))]
    turned = define("turned", sizes, lambda p: _sample(rows, p[:-3], p[-3], p[-1] * width + p[-2]))
    return _down_columns(turned, outer, width, height, twiddles.T if is_folded else None).reshape(shape)


def half_spectrum(x: Tensor, length: int) -> Tensor:
    """Returns the lower half of the transform of a real signal of even length, with the parts on the last axis.

    Neighbouring samples are taken as one complex number, which halves the work.
    """
    half, outer = length // 2, x.dims[:-1]
    z = transformed(
        define("pairs", [*outer, ix.index(2), ix.index(half)], lambda p: x.at([*p[:-2], 2 * p[-1] + p[-2]])), half
    )
    odd = -1j * _turns(np.arange(half + 1), length)
    own, mirrored = _real_form((1 + odd) / 2, x.dtype), _real_form((1 - odd) / 2, x.dtype, of_conjugate=True)

    def element(p: Point) -> Any:
        *lead, k, part = p
        terms = itertools.product(((k % half, own), (half - 1 - (k - 1) % half, mirrored)), _PARTS)
        return _sum_of_products((z.at([*lead, side, at]), table.at([part, side, k])) for (at, table), side in terms)

    return define("spectrum", [*outer, ix.index(half + 1), ix.index(2)], element)
