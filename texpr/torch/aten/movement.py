"""ATen's operators that only move elements. torch has worked out their shapes, so each is one index expression."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from texpr import ops
from texpr.dsl import shapes
from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, joined
from texpr.ir import index as ix
from texpr.ir.index import Index
from texpr.ops.movement import padded, window
from texpr.torch.aten.table import Call, converts, element, typed


def axis_of(dim: int, x: Tensor) -> int:
    """As in torch, a tensor without axes has an axis 0."""
    return shapes.axis_number(dim, max(x.ndim, 1))


def replaced(point: Point, axis: int, *new: Index) -> list[Index]:
    return [*point[:axis], *new, *point[axis + 1 :]]


@converts("view.default _unsafe_view _reshape_alias view_copy.default")
def _reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    if [size for size in x.dims if size is not ix.ONE] == [size for size in call.shape if size is not ix.ONE]:
        return _with_other_ones(call, x)
    return call.define(lambda _: 0) if ix.ZERO in call.shape else x.reshape(call.shape)


@converts("squeeze.default squeeze.dim squeeze.dims unsqueeze squeeze_copy unsqueeze_copy")
def _with_other_ones(call: Call, x: Tensor, *_: Any) -> Tensor:
    def formula(point: Point) -> Scalar:
        moving = (i for i, size in zip(point, call.shape) if size is not ix.ONE)
        return x.at([ix.ZERO if size is ix.ONE else next(moving) for size in x.dims])

    return call.define(formula)


@converts("permute permute_copy")
def _permute(call: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.transpose(order)


@converts("transpose.int t transpose_copy.int t_copy")
def _transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    swap = {axis_of(first, x): axis_of(second, x), axis_of(second, x): axis_of(first, x)}
    return x.transpose([swap.get(axis, axis) for axis in range(x.ndim)])


@converts("expand expand_copy")
def _expand(call: Call, x: Tensor, *_: Any, **options: Any) -> Tensor:
    return x if x.dims == call.shape else call.map(lambda value: value, x)


@converts("prims::broadcast_in_dim")
def _broadcast_in_dim(call: Call, x: Tensor, _: Any, axes: Sequence[int]) -> Tensor:
    return call.define(lambda point: element(x, [point[axis] for axis in axes]))


def _start(bound: Any, extent: Index) -> Index:
    return shapes.sliced(slice(None if bound is None else scalar(bound), None), extent)[0]


@converts("slice.Tensor slice_copy.Tensor")
def _slice(call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    axis = axis_of(dim, x)
    if call.shape == x.dims and step == 1:
        return x
    first = _start(start, x.dims[axis])
    return call.define(lambda point: x.at(replaced(point, axis, first + point[axis] * step)))


@converts("select.int select_copy.int")
def _select(call: Call, x: Tensor, dim: int, index: Any) -> Tensor:
    axis = axis_of(dim, x)
    place = shapes.from_start(ix.index(index), x.dims[axis])
    return call.define(lambda point: x.at([*point[:axis], place, *point[axis:]]))


def _parts(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    axis = axis_of(dim, x)
    lengths = [shape[axis] for shape in call.shapes if shape is not None]
    return [window(x, axis, *part) for part in zip(itertools.accumulate(lengths, initial=ix.ZERO), lengths)]


converts("split.Tensor split_with_sizes split_with_sizes_copy")(lambda call, x, _, dim=0: _parts(call, x, dim))


@converts("unbind.int")
def _unbind(call: Call, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_select(call, x, dim, number) for number in range(len(call.shapes))]


@converts("cat.default")
def _cat(call: Call, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not (full := [x if x.dtype is call.dtype else x.astype(call.dtype) for x in parts if ix.ZERO not in x.dims]):
        return call.define(lambda _: 0)
    return joined(full, dim)


@converts("flip prims::rev")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Any:
    return ops.flip(x, list(dims)) if x.ndim else x


@converts("repeat")
def _repeat(call: Call, x: Tensor, counts: Sequence[Any]) -> Any:
    return ops.tile(x, list(counts))


@converts("roll")
def _roll(call: Call, x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    source = x if dims else x.reshape(-1)
    for shift, axis in zip(shifts, [axis_of(dim, x) for dim in dims] or [0]):
        size = source.dims[axis]
        if size is not ix.ZERO:
            cut = -ix.index(shift) % size
            source = joined([window(source, axis, cut, size - cut), window(source, axis, ix.ZERO, cut)], axis)
    return source if dims else source.reshape(call.shape)


@converts("constant_pad_nd")
def _pad(call: Call, x: Tensor, widths: Sequence[Any], value: Any = 0) -> Tensor:
    befores = [ix.index(width) for width in widths[::2]][::-1]
    return padded(x, befores, call.shape[x.ndim - len(befores) :], typed(value, call.dtype))


converts("tril")(lambda call, x, diagonal=0: ops.tril(x, diagonal))
converts("triu")(lambda call, x, diagonal=0: ops.triu(x, diagonal))


@converts("unfold unfold_copy")
def _unfold(call: Call, x: Tensor, dim: int, size: Any, step: Any) -> Tensor:
    axis = axis_of(dim, x)
    return call.define(lambda p: x.at(replaced(p[:-1], axis, p[axis] * step + p[-1]) if x.ndim else []))


@converts("diagonal.default diagonal_copy")
def _diagonal(call: Call, x: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    starts = {axis_of(dim1, x): ix.maximum(-offset, 0), axis_of(dim2, x): ix.maximum(offset, 0)}

    def formula(point: Point) -> Scalar:
        others = iter(point)
        return x.at([starts[axis] + point[-1] if axis in starts else next(others) for axis in range(x.ndim)])

    return call.define(formula)


def _overlaid(
    call: Call, base: Any, axis: int, start: Index, count: Index, step: Any, read: Callable[..., Any]
) -> Tensor:
    """Returns `base` with `count` places of an axis replaced. `read` takes a point, and its number among those."""

    def formula(point: Point) -> Scalar:
        number, rest = ix.divide(point[axis] - start, ix.index(step))
        inside = apply("le", start, point[axis]) & apply("lt", number, count) & apply("eq", rest, 0)
        return apply("branch", inside, typed(read(point, number), call.dtype), typed(element(base, point), call.dtype))

    return call.define(formula)


@converts("slice_scatter")
def _slice_scatter(
    call: Call, x: Any, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    axis = axis_of(dim, part)
    first = _start(start, call.shape[axis])
    return _overlaid(call, x, axis, first, part.dims[axis], step, lambda p, n: part.at(replaced(p, axis, n)))


@converts("select_scatter")
def _select_scatter(call: Call, x: Any, part: Tensor, dim: int, index: Any) -> Tensor:
    axis = shapes.axis_number(dim, len(call.shape))
    place = shapes.from_start(ix.index(index), call.shape[axis])
    return _overlaid(call, x, axis, place, ix.ONE, 1, lambda p, _: element(part, replaced(p, axis)))


converts("slice_backward")(lambda call, g, _, *where: _slice_scatter(call, 0, g, *where))
converts("select_backward")(lambda call, g, _, *where: _select_scatter(call, 0, g, *where))


@converts("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Tensor, part: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    first, second = axis_of(dim1, x), axis_of(dim2, x)

    def formula(point: Point) -> Scalar:
        others = [i for axis, i in enumerate(point) if axis not in (first, second)]
        value = part.at([*others, point[first] - ix.maximum(-offset, 0)])
        return apply("branch", apply("eq", point[second], point[first] + offset), typed(value, x.dtype), x.at(point))

    return x if ix.ZERO in part.dims else call.define(formula)
