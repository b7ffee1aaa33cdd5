"""ATen's operators that read or write at places from data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from texpr.dsl import build, shapes, trace
from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar, apply, scalar, size
from texpr.dsl.shapes import Point, Shape
from texpr.dsl.tensor import Tensor, define
from texpr.errors import Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I64
from texpr.ir.index import Index
from texpr.ir.primitives import identity
from texpr.torch.aten.movement import axis_of, replaced
from texpr.torch.aten.table import Call, converts, element, typed

_NONE, _MEAN = 0, 1  # among torch's numbers for the reduction of a loss


def _place(number: Scalar, extent: Index, what: str) -> Index:
    """Returns a subscript from data. Unlike in a formula, a negative one is an error."""
    site = f"op {trace.current().op} ({trace.location()}): an index is out of range for {what}"
    return ex.index_of(ex.check(ex.cast(number.expr, I64), extent, False, site))


def _along(x: Tensor, axis: int, number: Scalar) -> Index:
    return _place(number, x.dims[axis], f"axis {axis} of {x.stage.name}")


def _with_an_axis(x: Any) -> Any:
    return x.reshape(1) if isinstance(x, Tensor) and not x.ndim else x


def _scatter(
    x: Tensor,
    sizes: Shape,
    value: Callable[[Point], Any],
    place: Callable[[Point], Point],
    combine: str | None,
    where: Any = None,
) -> Tensor:
    def of_indices(formula: Callable[[Point], Any]) -> Callable[..., Any]:
        return lambda *indices: formula([size(i, "an index") for i in indices])

    names = [f"i{number}" for number in range(len(sizes))]
    values, places = of_indices(lambda point: typed(value(point), x.dtype)), of_indices(place)
    return build.scatter_named(x, names, sizes, values, places, combine, where and of_indices(where))


@converts("embedding")
def _embedding(
    call: Call, weight: Tensor, ids: Tensor, padding: int = -1, scaled: bool = False, sparse: bool = False
) -> Tensor:
    return call.define(lambda point: weight.at([_along(weight, 0, ids.at(point[:-1])), point[-1]]))


@converts("embedding_dense_backward")
def _embedding_backward(call: Call, g: Tensor, ids: Tensor, rows: Any, padding: Any, scaled: bool) -> Tensor:
    if scaled:
        raise Unsupported("it scales by frequency")
    zeros, is_kept = call.define(lambda _: 0), None if padding == -1 else lambda p: ids.at(p[:-1]) != padding
    return _scatter(zeros, g.dims, g.at, lambda p: [_along(zeros, 0, ids.at(p[:-1])), p[-1]], "sum", is_kept)


@converts("index_select.default")
def _index_select(call: Call, x: Tensor, dim: int, ids: Tensor) -> Tensor:
    axis = axis_of(dim, x)
    return call.define(
        lambda p: x.at(replaced(p, axis, _along(x, axis, element(ids, p[axis : axis + 1]))) if p else [])
    )


@converts("gather.default")
def _gather(call: Call, x: Tensor, dim: int, ids: Tensor, **options: Any) -> Tensor:
    x, ids, axis = _with_an_axis(x), _with_an_axis(ids), axis_of(dim, x)
    found = define("gather", ids.dims, lambda point: x.at(replaced(point, axis, _along(x, axis, ids.at(point)))))
    return found if call.shape else found.reshape(())


def _scattered_along(call: Call, x: Tensor, dim: int, ids: Tensor, values: Any, combine: str | None) -> Tensor:
    x, ids, values, axis = *map(_with_an_axis, (x, ids, values)), axis_of(dim, x)
    value = values.at if isinstance(values, Tensor) else lambda _: values
    result = _scatter(x, ids.dims, value, lambda p: replaced(p, axis, _along(x, axis, ids.at(p))), combine)
    return result if call.shape else result.reshape(())


converts("scatter.src scatter.value")(functools.partial(_scattered_along, combine=None))
converts("scatter_add.default")(functools.partial(_scattered_along, combine="sum"))


@converts("scatter_reduce.two")
def _scatter_reduce(
    call: Call, x: Tensor, dim: int, ids: Tensor, values: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    combine = {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}.get(reduce)
    if combine is None:
        raise Unsupported(f"it reduces by {reduce}")
    if not include_self:
        x = _scattered_along(call, x, dim, ids, scalar(identity(combine, x.dtype)).astype(x.dtype), None)
    return _scattered_along(call, x, dim, ids, values, combine)


class _Subscripts:
    """A subscript with tensors on some axes, as in NumPy."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.rank, self.chosen = x.ndim, {axis: ids for axis, ids in enumerate(indices) if ids is not None}
        if not all(ids.dtype.kind == "i" for ids in self.chosen.values()):
            raise Unsupported("a mask chooses its elements")
        common, axes = shapes.broadcast([ids.dims for ids in self.chosen.values()]), list(self.chosen)
        # The axes of the tensors stay in their place if they are neighbours, and otherwise come first.
        self.first, self.count = axes[0] if axes[-1] - axes[0] < len(axes) else 0, len(common)
        others = [size for axis, size in enumerate(x.dims) if axis not in self.chosen]
        self.shape = (*others[: self.first], *common, *others[self.first :])

    def at(self, point: Point) -> list[Index]:
        inner = point[self.first : self.first + self.count]
        others = iter([*point[: self.first], *point[self.first + self.count :]])
        chosen = {axis: size(element(ids, inner), "an index") for axis, ids in self.chosen.items()}
        return [chosen[axis] if axis in chosen else next(others) for axis in range(self.rank)]


@converts("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    subscripts = _Subscripts(x, indices)
    return call.define(lambda point: x.at(subscripts.at(point)))


@converts("index_put.default _unsafe_index_put")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    *before, mask = indices
    if mask is not None and mask.dtype == "bool" and all(ids is None for ids in before) and not values.ndim:
        # One value where a mask holds needs no list of places.
        def formula(point: Point) -> Scalar:
            old, new = x.at(point), typed(values.at([]), x.dtype)
            return apply("select", mask.at(point[len(before) :][: mask.ndim]), old + new if accumulate else new, old)

        return call.define(formula)
    subscripts = _Subscripts(x, indices)
    return _scatter(x, subscripts.shape, lambda p: element(values, p), subscripts.at, "sum" if accumulate else None)


@converts("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen, values = define("chosen", call.shape, lambda point: element(mask, point)), source.reshape(-1)
    counts = build.scan(chosen.reshape(-1), 0).reshape(call.shape)
    return call.define(
        lambda p: fn.where(chosen.at(p), values.at([_along(values, 0, counts.at(p) - 1)]), element(x, p))
    )


def _loss_weights(x: Tensor, target: Tensor, weight: Tensor | None, ignored: Any) -> Callable[..., Scalar]:
    """Returns a function that gives a formula of a sample's class times its weight, or 0 if the sample is ignored."""

    def weighted(sample: Point, formula: Callable[[Index], Any]) -> Scalar:
        label = target.at(sample[: target.ndim])
        chosen = _along(x, min(x.ndim - 1, 1), label)
        value = typed(formula(chosen), x.dtype)
        return apply("branch", label != ignored, value if weight is None else value * weight.at([chosen]), 0)

    return weighted


@converts("nll_loss_forward nll_loss2d_forward")
def _nll_loss(call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Any) -> Any:
    samples = x.dims[:1] + x.dims[2:] if x.ndim > 1 else ()
    target = target if samples else target.reshape(())
    weighted = _loss_weights(x, target, weight, ignored)
    losses = define("losses", samples, lambda p: weighted(p, lambda label: -x.at([*p[:1], label, *p[1:]])))
    total = build.sum(define("weights", samples, lambda p: weighted(p, lambda _: 1)))
    if reduction == _NONE:
        return losses, total * 0 if samples else total
    return build.sum(losses) / total if reduction == _MEAN else build.sum(losses), total


@converts("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    call: Call, g: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Any, total: Tensor
) -> Tensor:
    samples, axis = x.dims[:1] + x.dims[2:] if x.ndim > 1 else (), min(x.ndim - 1, 1)
    target, g = target if samples else target.reshape(()), g / total if reduction == _MEAN else g
    weighted = _loss_weights(x, target, weight, ignored)
    shares = define("shares", samples, lambda p: weighted(p, lambda _: -element(g, p)))
    return call.define(lambda p: fn.where(target.at(replaced(p, axis)) == p[axis], shares.at(replaced(p, axis)), 0))


@converts("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def _max_pool_backward(call: Call, g: Tensor, x: Tensor, *window_and_places: Any) -> Tensor:
    places, kept = window_and_places[-1], x.ndim - (2 if "2d" in call.node.target.__name__ else 3)
    zeros = define("zeros", [*x.dims[:kept], ix.product(x.dims[kept:])], lambda _: typed(0, call.dtype))
    return _scatter(zeros, g.dims, g.at, lambda p: [*p[:kept], _along(zeros, kept, places.at(p))], "sum").reshape(
        x.dims
    )
