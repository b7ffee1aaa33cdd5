"""Resizing, one axis at a time. Source positions are exact ratios of integers, so ties never depend on rounding."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from texpr.dsl import functions as fn
from texpr.dsl import shapes, trace
from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, F64
from texpr.ir.index import Index
from texpr.operator import op
from texpr.ops.movement import inside
from texpr.ops.windows import over


def fraction(value: float) -> Fraction:
    """The simple ratio that an f32 stands for: 0.7 is seven tenths, though its f32 is a little less."""
    if not math.isfinite(value):
        raise InvalidValue(f"expected a finite number, not {value}")
    exact = Fraction(float(np.float32(value)))
    tries = (exact.limit_denominator(1 << bits) for bits in range(25))
    return next((near for near in tries if np.float32(float(near)) == np.float32(value)), exact)


@dataclass(frozen=True)
class Scaling:
    """An axis goes from size `old` to size `new`, stretched by `up / down`."""

    old: Index
    new: Index
    up: Index
    down: Index

    @staticmethod
    def to(old: Index, new: Index) -> "Scaling":
        if old is not ix.ZERO:
            ratio = Fraction(new.terms[0][1] if new.terms else 0, old.terms[0][1])
            if new * ratio.denominator is old * ratio.numerator:
                return Scaling(old, new, ix.index(ratio.numerator), ix.index(ratio.denominator))
        return Scaling(old, new, new, old)

    @staticmethod
    def by(old: Index, scale: float) -> "Scaling":
        if (ratio := fraction(scale)) <= 0:
            raise InvalidValue(f"a scale must be positive, not {scale}")
        up, down = ix.index(ratio.numerator), ix.index(ratio.denominator)
        return Scaling(old, old * up // down, up, down)

    @property
    def is_identity(self) -> bool:
        return self.up is self.down and self.old is self.new


# From a position in the result to one in the source, as a numerator and a denominator.
Source = Callable[[Scaling, Index], tuple[Index, Index]]


def asymmetric(s: Scaling, i: Index) -> tuple[Index, Index]:
    return i * s.down, s.up


def half_pixel(s: Scaling, i: Index) -> tuple[Index, Index]:
    return (2 * i + 1) * s.down - s.up, 2 * s.up


def corners(s: Scaling, i: Index) -> tuple[Index, Index]:
    return i * (s.old - 1), ix.maximum(s.new - 1, 1)


ROUNDINGS: dict[str, Callable[[Index, Index], Index]] = {
    "floor": lambda top, bottom: top // bottom,
    "ceil": lambda top, bottom: (top + bottom - 1) // bottom,
    "round_prefer_floor": lambda top, bottom: (2 * top + bottom - 1) // (2 * bottom),
    "round_prefer_ceil": lambda top, bottom: (2 * top + bottom) // (2 * bottom),
}


@dataclass(frozen=True)
class Filter:
    """Linear interpolation, or cubic with the coefficient `cubic`."""

    cubic: float | None = None
    antialias: bool = False  # whether it widens when an axis shrinks
    exclude_outside: bool = False  # whether taps beyond the edge are dropped, or read the edge

    @property
    def radius(self) -> int:
        return 1 if self.cubic is None else 2

    def weight(self, distance: Scalar) -> Any:
        d, a = fn.abs(distance), self.cubic
        if a is None:
            return fn.maximum(1 - d, 0)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
        return apply("select", d <= 1, near, apply("select", d < 2, far, 0))


def _along(
    x: Tensor, axis: int, scaling: Scaling, element: Callable[[Index, Callable[[Index], Scalar]], Any]
) -> Tensor:
    """`element(i, read)` gives place `i` of the new axis. `read` takes a place in the old one, and clamps it."""
    facts = trace.current().facts
    if not trace.proves(scaling.old - 1):
        has_source = ex.op("or", ex.compare("lt", 0, scaling.old), ex.compare("eq", scaling.new, 0))
        trace.require(has_source, f"cannot resize the empty axis {axis} of {x!r}")

    def formula(point: Point) -> Any:
        def read(i: Index) -> Scalar:
            return x.at(
                [*point[:axis], ix.maximum(ix.minimum(i, scaling.old - 1, facts), 0, facts), *point[axis + 1 :]]
            )

        return element(point[axis], read)

    return define("resize", [*x.dims[:axis], scaling.new, *x.dims[axis + 1 :]], formula)


def nearest(x: Tensor, axis: int, scaling: Scaling, source: Source, rounding: str) -> Tensor:
    return _along(x, axis, scaling, lambda i, read: read(ROUNDINGS[rounding](*source(scaling, i))))


def filtered(x: Tensor, axis: int, scaling: Scaling, source: Source, kind: Filter) -> Tensor:
    real = F64 if x.dtype is F64 else F32
    widens = kind.antialias and not trace.proves(scaling.up - scaling.down)
    wide = ix.maximum(scaling.down, scaling.up) if widens else scaling.up
    radius = ix.ceildiv(kind.radius * wide, scaling.up) if widens else ix.index(kind.radius)

    def tap(i: Index, k: Index) -> Index:
        top, bottom = source(scaling, i)
        return top // bottom + k + 1 - radius

    def weight(point: Point) -> Any:
        k, i = point
        top, bottom = source(scaling, i)
        distance = scalar(k + 1 - radius).astype(real) - scalar(top % bottom).astype(real) / bottom
        value = kind.weight(distance * scaling.up / wide if widens else distance)
        return apply("select", inside([tap(i, k)], [scaling.old]), value, 0) if kind.exclude_outside else value

    weights = define("weights", [2 * radius, scaling.new], weight)

    def total(term: Callable[[Index], Any]) -> Any:
        if widens:
            return over("sum", [2 * radius], lambda k: term(k[0]))
        return functools.reduce(operator.add, (term(ix.index(k)) for k in range(2 * kind.radius)))

    def element(i: Index, read: Callable[[Index], Scalar]) -> Scalar:
        value = total(lambda k: read(tap(i, k)) * weights.at([k, i]))
        if widens or kind.exclude_outside:
            value /= total(lambda k: weights.at([k, i]))
        return Scalar(value.expr, x.dtype if x.dtype.is_float else None)

    return _along(x, axis, scaling, element)


def in_type_of(x: Tensor, y: Tensor) -> Tensor:
    """Interpolated integers are rounded."""
    return y if y.dtype is x.dtype else tensor(fn.round(y)).astype(x.dtype)


_RANKS = {"nearest": None, "nearest-exact": None, "linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}


@op
def interpolate(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Resizes the axes that follow the batch and the channels, to `size` or by `scale_factor`."""
    x, given = tensor(x), scale_factor if size is None else size
    rank = x.ndim - 2
    if mode not in _RANKS:
        raise InvalidValue(f"mode must be one of {', '.join(_RANKS)}, not {mode!r}")
    if rank < 1 or _RANKS[mode] not in (None, rank):
        raise InvalidValue(f"{mode} needs a batch axis, a channel axis and {_RANKS[mode] or 'some'} more, not {x!r}")
    if _RANKS[mode] is None and (align_corners or antialias):
        raise InvalidValue(f"{mode} takes neither align_corners nor antialias")
    values = list(given) if isinstance(given, tuple | list) else [given] * rank
    if (size is None) == (scale_factor is None) or len(values) != rank:
        raise InvalidValue(f"give either size or scale_factor, as one number or {rank}")
    cubic = (-0.5 if antialias else -0.75) if mode == "bicubic" else None
    y = x
    for axis, (old, value) in enumerate(zip(x.dims[2:], values), 2):
        scaling = Scaling.by(old, value) if size is None else Scaling.to(old, shapes.extent_of(value, "size"))
        if scaling.is_identity:
            continue
        if mode == "nearest":
            y = nearest(y, axis, scaling, asymmetric, "floor")
        elif mode == "nearest-exact":
            y = nearest(y, axis, scaling, half_pixel, "round_prefer_ceil")
        else:
            if align_corners:  # the ratio that an antialiasing filter widens by
                scaling = Scaling(
                    old, scaling.new, ix.maximum(scaling.new - 1, 1), (old - 1) * ix.minimum(scaling.new - 1, 1)
                )
            y = filtered(
                y, axis, scaling, corners if align_corners else half_pixel, Filter(cubic, antialias, antialias)
            )
    return in_type_of(x, y)
