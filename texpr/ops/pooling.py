"""Pooling, on `[batch, channels, ...]`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from texpr.dsl import build, trace
from texpr.dsl.scalar import Scalar, apply
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index
from texpr.ir.primitives import identity
from texpr.ops.movement import inside
from texpr.ops.windows import Window, batched, for_each_rank, over, per_axis, slide, windows_of


def _first_largest(extents: Point, term: Callable[[Point], Scalar]) -> Scalar:
    """Returns the largest term of a window, in a spelling that gives all of the gradient to the first such term."""
    top = over("max", extents, term)

    def if_largest(k: Point) -> Scalar:
        return apply("select", term(k) < top, ix.product(extents), ix.flat(k, extents))

    first = over("min", extents, if_largest)
    return over("sum", extents, lambda k: apply("select", first == ix.flat(k, extents), term(k), 0))


def _pooled(combine: str, extents: Point, term: Callable[[Point], Scalar]) -> Scalar:
    is_tied = combine == "max" and trace.current().is_differentiated
    return _first_largest(extents, term) if is_tied else over(combine, extents, term)


def pool(combine: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The sum or the max of each window, without the padding."""
    source, places = slide(x, windows, identity(combine, x.dtype))

    def formula(point: Point) -> Scalar:
        taps = [w.taps for w in windows]
        return _pooled(combine, taps, lambda k: source.at([*point[:2], *map(Window.at, windows, point[2:], k)]))

    return define(f"{combine}_pool", [*x.dims[:2], *places], formula)


def average(x: Tensor, windows: Sequence[Window], count_padding: bool) -> Tensor:
    total = pool("sum", x, windows)

    def count(w: Window, place: Index, extent: Index) -> Index:
        if not w.ceil and (count_padding or w.before + w.after is ix.ZERO):
            return w.taps
        low, high = (ix.ZERO, extent + w.before + w.after) if count_padding else (w.before, extent + w.before)
        first, end = (ix.ceildiv(edge - place * w.stride, w.dilation) for edge in (low, high))
        return ix.minimum(end, w.taps) - ix.maximum(first, 0)

    def formula(point: Point) -> Scalar:
        return apply("div", total.at(point), ix.product(map(count, windows, point[2:], x.dims[2:])))

    return define("avg_pool", total.dims, formula)


def positions(x: Tensor, top: Tensor, windows: Sequence[Window]) -> Tensor:
    """Where each window's maximum `top` first occurs, counted along the rows of its own channel."""
    source, _ = slide(x, windows)
    extents = x.dims[2:]

    def formula(point: Point) -> Scalar:
        def candidate(k: Point) -> Scalar:
            at = list(map(Window.at, windows, point[2:], k))
            value, own = source.at([*point[:2], *at]), [i - w.before for i, w in zip(at, windows)]
            flat = ix.total(i * ix.product(extents[axis + 1 :]) for axis, i in enumerate(own))
            found = inside(own, extents) & ((value == top.at(point)) | (value != value))
            return apply("select", found, flat, ix.product(extents))

        return over("min", [w.taps for w in windows], candidate)

    return define("indices", top.dims, formula)


def _windows(x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> list[Window]:
    taps = per_axis(kernel_size, x.ndim - 2, "kernel_size")
    windows = windows_of(x, taps, taps if stride is None else stride, padding, dilation)
    return [replace(w, ceil=bool(ceil_mode)) for w in windows]


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The largest value of each window, and if asked its position in the flattened channel."""

        def images(x: Tensor) -> Any:
            windows = _windows(x, kernel_size, stride, padding, dilation, ceil_mode)
            top = pool("max", x, windows)
            return (top, positions(x, top, windows)) if return_indices else top

        return batched(x, rank, images)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Any]:
    def avg_pool(
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Any:
        """The mean of each window."""
        return batched(
            x, rank, lambda x: average(x, _windows(x, kernel_size, stride, padding, 1, ceil_mode), count_include_pad)
        )

    return avg_pool


def _adaptive(combine: str, x: Tensor, counts: Sequence[int]) -> Any:
    for extent in x.dims[2:]:
        trace.require(ex.compare("lt", 0, extent), f"cannot pool {x!r}, which has an empty axis")
    if all(count == 1 for count in counts) and (combine == "mean" or not trace.current().is_differentiated):
        return build.REDUCTIONS[combine](x, tuple(range(2, x.ndim)), keepdims=True)

    def formula(point: Point) -> Scalar:
        bins = list(zip(point[2:], x.dims[2:], counts))
        starts = [i * n // count for i, n, count in bins]
        lengths = [ix.ceildiv((i + 1) * n, count) - start for (i, n, count), start in zip(bins, starts)]
        return _pooled(combine, lengths, lambda k: x.at([*point[:2], *(a + b for a, b in zip(starts, k))]))

    return define("adaptive_pool", [*x.dims[:2], *map(ix.index, counts)], formula)


def _adaptive_pool(combine: str, rank: int) -> Callable[..., Any]:
    def adaptive_pool(x: Tensor, output_size: Any) -> Any:
        """Pools over windows that divide each axis into `output_size` parts."""
        return batched(x, rank, lambda x: _adaptive(combine, x, per_axis(output_size, rank, "output_size")))

    return adaptive_pool


max_pool1d, max_pool2d, max_pool3d = for_each_rank("max_pool", _max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank("avg_pool", _avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(
    "adaptive_avg_pool", lambda rank: _adaptive_pool("mean", rank)
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(
    "adaptive_max_pool", lambda rank: _adaptive_pool("max", rank)
)
