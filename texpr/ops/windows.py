"""Sliding windows over the axes that follow the batch and the channels. Convolution and pooling share them."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from texpr.dsl import trace
from texpr.dsl.scalar import Scalar, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, reduced, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index, IndexLike, Var
from texpr.operator import Op, op
from texpr.ops.movement import padded


@dataclass(frozen=True)
class Window:
    """How a window moves along one axis."""

    taps: Index
    stride: int = 1
    dilation: int = 1
    before: Index = ix.ZERO
    after: Index = ix.ZERO
    ceil: bool = False  # whether the last window may hang over the end of the padding

    @property
    def span(self) -> Index:
        return (self.taps - 1) * self.dilation + 1

    def count(self, extent: Index) -> Index:
        """How many places it takes along an axis of that size."""
        room = extent + self.before + self.after - self.span
        reason = f"a window of {self.span} must fit in an axis of size {extent} and its padding"
        trace.require(ex.compare("le", 0, room + (self.stride - 1) * self.ceil), reason)
        if self.ceil:  # no window starts in the padding after the axis
            room = ix.minimum(room + self.stride - 1, extent + self.before - 1)
        return room // self.stride + 1

    def same(self, extent: Index, more_after: bool = True) -> "Window":
        """With the padding that leaves one place for each stride."""
        total = ix.maximum((extent - 1) // self.stride * self.stride + self.span - extent, 0)
        before = (total if more_after else total + 1) // 2
        return replace(self, before=before, after=total - before, ceil=False)

    def at(self, place: Index, tap: Index) -> Index:
        """Where a tap falls in the padded axis."""
        return place * self.stride + tap * self.dilation


def per_axis(value: Any, rank: int, name: str, least: int = 1) -> list[int]:
    """An integer for each of `rank` axes, from one for all or one for each."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    values *= rank if len(values) == 1 else 1
    if len(values) != rank or not all(isinstance(n, int | np.integer) and n >= least for n in values):
        raise InvalidValue(f"{name} must be one integer or {rank}, each at least {least}, not {value!r}")
    return [int(n) for n in values]


def windows_of(x: Tensor, taps: Sequence[IndexLike], stride: Any, padding: Any, dilation: Any) -> list[Window]:
    """`padding` is "same", "valid", a width, or for each axis a width or a pair of them."""
    rank = len(taps)
    steps = zip(taps, per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation"))
    windows = [Window(ix.index(count), step, gap) for count, step, gap in steps]
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise InvalidValue(f'padding must be "same", "valid" or widths, not {padding!r}')
        return [w.same(n) for w, n in zip(windows, x.dims[2:])] if padding == "same" else windows
    if isinstance(padding, tuple | list) and len(padding) == rank:
        pairs = [per_axis(widths, 2, "the padding of an axis", 0) for widths in padding]
    else:
        pairs = [[width, width] for width in per_axis(padding, rank, "padding", 0)]
    return [replace(w, before=ix.index(a), after=ix.index(b)) for w, (a, b) in zip(windows, pairs)]


def all_of(conditions: Sequence[Scalar]) -> Scalar:
    return functools.reduce(operator.and_, conditions, scalar(True))


def slide(x: Tensor, windows: Sequence[Window], fill: Any = 0) -> tuple[Tensor, list[Index]]:
    """`x` padded for the windows, and how many places each takes."""
    if x.ndim != len(windows) + 2:
        raise InvalidValue(f"{x!r} must have a batch axis, a channel axis and {len(windows)} more")
    counts = [w.count(n) for w, n in zip(windows, x.dims[2:])]
    extents = [
        w.at(count - 1, w.taps - 1) + 1 if w.ceil else n + w.before + w.after
        for w, n, count in zip(windows, x.dims[2:], counts)
    ]
    return padded(x, [w.before for w in windows], extents, fill), counts


def over(combine: str, extents: Point, term: Callable[[Point], Scalar]) -> Scalar:
    """Returns the reduction of `term` over a box of known extents."""
    axes = [None if n is ix.ONE else Var(f"k{position}", n) for position, n in enumerate(extents)]
    return reduced(combine, [axis for axis in axes if axis], term([ix.index(axis or 0) for axis in axes]))


def batched(x: Tensor, rank: int, function: Callable[[Tensor], Any]) -> Any:
    """`function` of images with `rank` spatial axes, or of a single image without the batch axis."""
    x = tensor(x)
    if x.ndim == rank + 2:
        return function(x)
    if x.ndim != rank + 1:
        raise InvalidValue(f"{x!r} must have a channel axis and {rank} more, after an optional batch axis")
    result = function(x[None])
    return tuple(part[0] for part in result) if isinstance(result, tuple) else result[0]


def for_each_rank(name: str, make: Callable[[int], Callable[..., Any]]) -> list[Op]:
    """The ops NAME1d, NAME2d and NAME3d."""
    functions = [make(rank) for rank in (1, 2, 3)]
    for rank, function in enumerate(functions, 1):
        function.__name__ = function.__qualname__ = f"{name}{rank}d"
    return [op(function) for function in functions]
