"""Operators that only move elements. Each is an index expression, which fusion dissolves."""

import functools
from collections.abc import Sequence
from typing import Any

from texpr.dsl import shapes, trace
from texpr.dsl.scalar import Scalar, apply
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import promote
from texpr.operator import op


@op
def expand_dims(x: Tensor, axis: Any) -> Any:
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new = shapes.axis_numbers(axis, rank)
    return x[(*(None if position in new else slice(None) for position in range(rank)), ...)]


@op
def squeeze(x: Tensor, axis: Any = None) -> Any:
    ones = [position for position, size in enumerate(x.dims) if size is not ix.ZERO and trace.proves(1 - size)]
    for size in (size for position, size in enumerate(x.dims) if axis is None and position not in ones):
        trace.require(ex.compare("ne", size, 1), "without an axis, squeeze would change the rank")
    gone = ones if axis is None else shapes.axis_numbers(axis, x.ndim)
    for position in gone:
        trace.require_equal(x.dims[position], ix.ONE, f"cannot squeeze axis {position} of {x!r}")
    return x[(*(0 if position in gone else slice(None) for position in range(x.ndim)), ...)]


@op
def broadcast_to(x: Tensor, shape: Any) -> Any:
    shape = shape if isinstance(shape, tuple | list) else [shape]
    full = tuple(shapes.extent_of(size, "a size") for size in shape)
    reason = f"cannot broadcast {x!r} to {shapes.show(full)}"
    if len(full) < x.ndim:
        raise InvalidValue(reason)
    for wanted, result in zip(full, shapes.broadcast([x.dims, full])):
        trace.require_equal(wanted, result, reason)
    return define("broadcast", full, lambda point: x.broadcast_at(point, full))


@op
def take(x: Tensor, indices: Any, axis: int | None = None) -> Any:
    """The entries of `x` at `indices` along an axis. A negative index counts from the end."""
    x = tensor(x).reshape(-1) if axis is None else tensor(x)
    return x[(*[slice(None)] * shapes.axis_number(axis or 0, x.ndim), indices, ...)]


@op
def embedding(ids: Tensor, weight: Tensor) -> Any:
    return take(weight, ids, 0)


@op
def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Any:
    if not parts:
        raise InvalidValue("concatenate needs at least one tensor")
    first, *others = parts = [tensor(part) for part in parts]
    axis = shapes.axis_number(axis, first.ndim)
    shape = list(first.dims)
    for part in others:
        reason = f"cannot concatenate {first!r} and {part!r} along axis {axis}"
        if part.ndim != first.ndim:
            raise InvalidValue(reason)
        shape = [
            a + b if n == axis else trace.require_equal(a, b, reason) for n, (a, b) in enumerate(zip(shape, part.dims))
        ]
    dtype = functools.reduce(promote, (part.dtype for part in parts))

    def element(point: Point, among: Sequence[Tensor], position: ix.Index) -> Scalar:
        """A binary search for the part that holds `position`."""
        if len(among) == 1:
            return among[0].at([*point[:axis], position, *point[axis + 1 :]]).astype(dtype)
        left, right = among[: len(among) // 2], among[len(among) // 2 :]
        edge = ix.total(part.dims[axis] for part in left)
        return apply(
            "branch",
            apply("lt", position, edge),
            element(point, left, position),
            element(point, right, position - edge),
        )

    return define("concatenate", shape, lambda point: element(point, parts, point[axis]))
