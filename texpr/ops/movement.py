"""Operators that only move elements. Each is an index expression, which fusion dissolves."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from texpr.dsl import shapes, trace
from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, joined, stacked, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index
from texpr.operator import op


@op
def expand_dims(x: Tensor, axis: Any) -> Any:
    x = tensor(x)
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new = shapes.axis_numbers(axis, rank)
    return x[(*(None if position in new else slice(None) for position in range(rank)), ...)]


@op
def squeeze(x: Tensor, axis: Any = None) -> Any:
    x = tensor(x)
    ones = [position for position, n in enumerate(x.dims) if n is not ix.ZERO and trace.proves(1 - n)]
    for extent in (n for position, n in enumerate(x.dims) if axis is None and position not in ones):
        trace.require(ex.compare("ne", extent, 1), "without an axis, squeeze would change the rank")
    gone = ones if axis is None else shapes.axis_numbers(axis, x.ndim)
    for position in gone:
        trace.require_equal(x.dims[position], ix.ONE, f"cannot squeeze axis {position} of {x!r}")
    return x[(*(0 if position in gone else slice(None) for position in range(x.ndim)), ...)]


@op
def broadcast_to(x: Tensor, shape: Any) -> Any:
    x = tensor(x)
    shape = shape if isinstance(shape, tuple | list) else [shape]
    full = tuple(shapes.extent_of(extent, "a size") for extent in shape)
    reason = f"cannot broadcast {x!r} to {shapes.show(full)}"
    if len(full) < x.ndim:
        raise InvalidValue(reason)
    for wanted, result in zip(full, shapes.broadcast([x.dims, full])):
        trace.require_equal(wanted, result, reason)
    return define("broadcast", full, lambda point: x.broadcast_at(point, full))


@op
def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Any:
    return joined([tensor(part) for part in parts], axis)


@op
def stack(parts: Sequence[Tensor], axis: int = 0) -> Any:
    return stacked(list(parts), axis)


def window(x: Tensor, axis: int, start: Index, length: Index) -> Tensor:
    """Returns a part of one axis. Unlike a slice, it is not clamped."""
    shape = [*x.dims[:axis], length, *x.dims[axis + 1 :]]
    return define("slice", shape, lambda p: x.at([*p[:axis], p[axis] + start, *p[axis + 1 :]]))


def pieces(x: Tensor, axis: int, lengths: Sequence[Index]) -> list[Tensor]:
    for length in lengths:
        trace.require(ex.compare("le", 0, length), f"a piece of {x!r} would have the size {length}")
    trace.require_equal(ix.total(lengths), x.dims[axis], f"{x!r} does not split into {shapes.show(lengths)}")
    starts = itertools.accumulate(lengths, initial=ix.ZERO)
    return [window(x, axis, start, length) for start, length in zip(starts, lengths)]


@op
def split(x: Tensor, sections: Any, axis: int = 0) -> Any:
    """`sections` equal parts, or the parts between those positions."""
    x = tensor(x)
    axis = shapes.axis_number(axis, x.ndim)
    if isinstance(sections, tuple | list):
        edges = itertools.pairwise([None, *sections, None])
        return [x[(*[slice(None)] * axis, slice(*edge), ...)] for edge in edges]
    if not isinstance(sections, int) or sections < 1:
        raise InvalidValue(f"sections must be a positive integer or a list of positions, not {sections!r}")
    trace.require_equal(x.dims[axis] % sections, ix.ZERO, f"axis {axis} of {x!r} does not split into {sections}")
    each = x.dims[axis] // sections
    return [window(x, axis, each * number, each) for number in range(sections)]


@op
def flip(x: Tensor, axis: Any = None) -> Any:
    x = tensor(x)
    axes = shapes.axis_numbers(axis, x.ndim)
    return define("flip", x.dims, lambda p: x.at([x.dims[a] - 1 - i if a in axes else i for a, i in enumerate(p)]))


@op
def tile(x: Tensor, reps: Any) -> Any:
    x = tensor(x)
    counts = [shapes.extent_of(n, "a count") for n in (reps if isinstance(reps, tuple | list) else [reps])]
    x = tensor(x[(*[None] * (len(counts) - x.ndim), ...)])
    counts[:0] = [ix.ONE] * (x.ndim - len(counts))
    shape = [count * extent for count, extent in zip(counts, x.dims)]
    return define("tile", shape, lambda point: x.at([i % extent for i, extent in zip(point, x.dims)]))


def inside(at: Point, extents: Point) -> Scalar:
    tests = (apply("le", 0, i) & apply("lt", i, n) for i, n in zip(at, extents))
    return functools.reduce(operator.and_, tests, scalar(True))


def padded(x: Tensor, befores: Point, extents: Point, fill: Any = 0) -> Tensor:
    """`x` with its last axes moved on by `befores`, and filled out or cut to `extents`."""
    first = x.ndim - len(extents)
    if all(before is ix.ZERO for before in befores) and tuple(extents) == x.dims[first:]:
        return x

    def element(point: Point) -> Scalar:
        at = [i - before for i, before in zip(point[first:], befores)]
        return apply("branch", inside(at, x.dims[first:]), x.at([*point[:first], *at]), fill)

    return define("padded", [*x.dims[:first], *extents], element)


def _reflected(i: Index, period: Index, shift: int) -> Index:
    turn = i % ix.maximum(period, 1)
    return ix.minimum(turn, period - shift - turn)


# Where a position that may be outside an axis of size n reads.
_EDGES: dict[str, Callable[[Index, Index], Index]] = {
    "edge": lambda i, n: ix.maximum(ix.minimum(i, n - 1), 0),
    "reflect": lambda i, n: _reflected(i, 2 * n - 2, 0),
    "symmetric": lambda i, n: _reflected(i, 2 * n, 1),
    "wrap": lambda i, n: i % n,
}


def _pairs(widths: Any, rank: int) -> list[list[Index]]:
    rows = widths if isinstance(widths, tuple | list) else [widths]
    rows = rows if any(isinstance(row, tuple | list) for row in rows) else [rows]
    if len(rows) not in (1, rank) or not all(isinstance(row, tuple | list) and len(row) in (1, 2) for row in rows):
        raise InvalidValue(f"pad_width must be a width, a pair, or a pair for each of {rank} axes, not {widths!r}")
    pairs = [[shapes.extent_of(row[side], "a width") for side in (0, -1)] for row in rows]
    return pairs if len(pairs) == rank else pairs * rank


@op
def pad(x: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    """NumPy's pad, with the modes constant, edge, reflect, symmetric and wrap."""
    x = tensor(x)
    pairs = _pairs(pad_width, x.ndim)
    shape = [before + extent + after for extent, (before, after) in zip(x.dims, pairs)]
    if mode == "constant":
        return padded(x, [before for before, _ in pairs], shape, scalar(constant_values).astype(x.dtype))
    if mode not in _EDGES:
        raise InvalidValue(f"mode must be one of constant, {', '.join(_EDGES)}, not {mode!r}")
    for axis, (old, new) in enumerate(zip(x.dims, shape)):
        if old is not new:
            trace.require(ex.compare("lt", 0, old), f"cannot extend the empty axis {axis} of {x!r}")

    def element(point: Point) -> Scalar:
        moves = zip(point, x.dims, shape, pairs)
        return x.at([i if old is new else _EDGES[mode](i - before, old) for i, old, new, (before, _) in moves])

    return define("pad", shape, element)


def _triangle(x: Tensor, keeps: Callable[[Scalar], Any]) -> Tensor:
    x = tensor(x)
    if x.ndim < 2:
        raise InvalidValue(f"{x!r} must have at least two axes")
    zero = scalar(0).astype(x.dtype)
    return define("triangle", x.dims, lambda p: apply("select", keeps(scalar(p[-1] - p[-2])), x.at(p), zero))


@op
def tril(x: Tensor, k: Any = 0) -> Any:
    return _triangle(x, lambda diagonal: diagonal <= scalar(k))


@op
def triu(x: Tensor, k: Any = 0) -> Any:
    return _triangle(x, lambda diagonal: diagonal >= scalar(k))
