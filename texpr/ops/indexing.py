"""Reading and writing at positions that come from data. A negative position counts from the end."""

from typing import Any

from texpr.dsl import build, shapes
from texpr.dsl.scalar import Scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.operator import op


@op
def take(x: Tensor, indices: Any, axis: int | None = None) -> Any:
    """The entries of `x` at `indices` along an axis."""
    x = tensor(x).reshape(-1) if axis is None else tensor(x)
    return x[(*[slice(None)] * shapes.axis_number(axis or 0, x.ndim), indices, ...)]


@op
def embedding(ids: Tensor, weight: Tensor) -> Any:
    return take(weight, ids, 0)


def _axis(x: Tensor, indices: Tensor, axis: int) -> int:
    if x.ndim != indices.ndim:
        raise InvalidValue(f"{x!r} and its indices {indices!r} must have one rank")
    return shapes.axis_number(axis, x.ndim)


@op
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Any:
    """For each element of `indices`, that of `x` at its own place but for one axis."""
    x, indices = tensor(x), tensor(indices)
    axis = _axis(x, indices, axis)

    def element(point: Point) -> Scalar:
        return x.at([*point[:axis], size(indices.at(point), "an index"), *point[axis + 1 :]])

    return define("gather", indices.dims, element)


@op
def take_along_axis(x: Tensor, indices: Tensor, axis: int = -1) -> Any:
    """`gather`, where the other axes broadcast."""
    x, indices = tensor(x), tensor(indices)
    axis = _axis(x, indices, axis)
    others = shapes.broadcast([(*t.dims[:axis], ix.ONE, *t.dims[axis + 1 :]) for t in (x, indices)])

    def stretched(t: Tensor) -> Tensor:
        full = (*others[:axis], t.dims[axis], *others[axis + 1 :])
        return define(t.stage.name, full, lambda point: t.broadcast_at(point, full))

    return gather(stretched(x), stretched(indices), axis)


@op
def scatter(x: Tensor, indices: Tensor, values: Tensor, axis: int = 0, combine: str | None = None) -> Any:
    """The reverse of `gather`: `x` with `values` written at `indices`, or combined as in `tx.scatter`."""
    x, indices = tensor(x), tensor(indices)
    axis = _axis(x, indices, axis)
    given = tensor(values) if isinstance(values, Tensor | list) or getattr(values, "ndim", 0) else None
    if given is not None and given.ndim not in (0, x.ndim):
        raise InvalidValue(f"the values {given!r} must be one number, or have the rank of {x!r}")
    return build.scatter_named(
        x,
        [f"i{number}" for number in range(x.ndim)],
        indices.dims,
        lambda *i: given[i] if given is not None and given.ndim else values,
        lambda *i: (*i[:axis], indices[i], *i[axis + 1 :]),
        combine,
    )
