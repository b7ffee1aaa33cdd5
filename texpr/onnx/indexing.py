"""Converters for operators that read or write at positions from data."""

from collections.abc import Callable
from typing import Any

from texpr import ops
from texpr.dsl import build, shapes, trace
from texpr.dsl.scalar import apply, scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, I64
from texpr.ir.index import Index
from texpr.onnx.node import Node, converts
from texpr.onnx.reductions import in_type
from texpr.onnx.values import Known

_COMBINES = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


@converts("Gather")
def _gather(node: Node) -> Any:
    indices = node.value(1)
    is_fixed = isinstance(indices, Known) and not indices.dims  # then the read needs no check as it runs
    return tensor(ops.take(node.tensor(0), node.sizes(1, "index")[0] if is_fixed else node.tensor(1), node.axis(0)))


@converts("GatherElements")
def _gather_elements(node: Node) -> Any:
    return ops.gather(node.tensor(0), node.tensor(1), node.axis(0))


def _depth(indices: Tensor, most: int) -> int:
    """How many subscripts each row of `indices` holds."""
    if not indices.ndim or (depth := indices.dims[-1].const) is None:
        raise Unsupported(f"the last size of {indices!r} must be fixed")
    if depth > most:
        raise InvalidValue(f"{indices!r} holds {depth} subscripts for {most} axes")
    return depth


def _subscripts(indices: Tensor, row: Point, depth: int) -> list[Index]:
    return [size(indices.at([*row, ix.index(number)]), "an index") for number in range(depth)]


@converts("GatherND")
def _gather_nd(node: Node) -> Any:
    x, indices, batch = node.tensor(0), node.tensor(1), node.attribute("batch_dims", 0)
    depth, rows = _depth(indices, x.ndim - batch), indices.ndim - 1

    def element(p: Point) -> Any:
        return x.at([*p[:batch], *_subscripts(indices, p[:rows], depth), *p[rows:]])

    return define("gather", [*indices.dims[:-1], *x.dims[batch + depth :]], element)


def _scattered(node: Node, write: Callable[[Tensor, Tensor, str | None], Tensor]) -> Any:
    x, values, combine = node.tensor(0), node.tensor(2), node.choice("reduction", "none", _COMBINES)
    if combine != "mean":
        return write(x, values, combine)
    once, each = (define("ones", t.dims, lambda _: scalar(1).astype(I32)) for t in (x, values))
    wide = x.dtype.computed if x.dtype.is_float else I64
    total, counts = write(x.astype(wide), values.astype(wide), "sum"), write(once, each, "sum")
    return in_type(total / counts if x.dtype.is_float else total // counts, x)


@converts("Scatter", "ScatterElements")
def _scatter_elements(node: Node) -> Any:
    return _scattered(node, lambda x, values, combine: ops.scatter(x, node.tensor(1), values, node.axis(0), combine))


@converts("ScatterND")
def _scatter_nd(node: Node) -> Any:
    indices, shape = node.tensor(1), node.value(0).dims
    depth, rows = _depth(indices, len(shape)), indices.ndim - 1
    wanted, given = (*indices.dims[:-1], *shape[depth:]), node.value(2).dims
    reason = f"its updates must have the shape {shapes.show(wanted)}, not {shapes.show(given)}"
    if len(wanted) != len(given):
        raise InvalidValue(reason)
    for a, b in zip(wanted, given):
        trace.require_equal(a, b, reason)

    def place(*point: Any) -> Any:
        return (*(indices[(*point[:rows], number)] for number in range(depth)), *point[rows:])

    return _scattered(node, lambda x, values, combine: build.scatter(x, values, place, combine))


@converts("TensorScatter")
def _tensor_scatter(node: Node) -> Any:
    cache, axis, starts = node.tensor(0), node.axis(-2), node.optional(2)
    wraps = node.choice("mode", "linear", {"linear": False, "circular": True})

    def place(*point: Any) -> Any:
        at = point[axis] if starts is None else starts[point[0]] + point[axis]
        return (*point[:axis], at % cache.dims[axis] if wraps else at, *point[axis + 1 :])

    return build.scatter(cache, node.tensor(1), place)


@converts("OneHot")
def _one_hot(node: Node) -> Any:
    indices, values = node.tensor(0).astype(I64), node.tensor(2)
    depth, axis = node.sizes(1, "depth")[0], shapes.axis_number(node.attribute("axis", -1), indices.ndim + 1)

    def element(p: Point) -> Any:
        index = indices.at([*p[:axis], *p[axis + 1 :]])
        return apply("select", (index == p[axis]) | (index == p[axis] - depth), values[1], values[0])

    shape = [*indices.dims[:axis], shapes.extent_of(depth, "its depth"), *indices.dims[axis:]]
    return define("one_hot", shape, element)


@converts("ReverseSequence")
def _reverse_sequence(node: Node) -> Any:
    x, lengths = node.tensor(0), node.tensor(1)
    batch, time = shapes.axis_numbers([node.attribute("batch_axis", 1), node.attribute("time_axis", 0)], x.ndim)

    def element(p: Point) -> Any:
        length = lengths.at([p[batch]])
        at = apply("select", length > p[time], length - 1 - p[time], p[time])
        return x.at([*p[:time], size(at, "a position"), *p[time + 1 :]])

    return define("reverse", x.dims, element)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Any:
    x, taps = node.tensor(0), node.attribute("kernel_shape")
    strides, pads = node.attribute("strides", [1] * len(taps)), node.attribute("pads", [0] * 2 * len(taps))
    steps = zip(x.dims[2:], taps, strides, pads, pads[len(taps) :])
    shape = [*x.dims[:2], *((n - 1) * stride + k - before - after for n, k, stride, before, after in steps)]
    shape = [shapes.extent_of(extent, "a size") for extent in (node.sizes(2, "shape") if node.has(2) else shape)]
    zeros = define("zeros", [ix.product(shape)], lambda _: scalar(0).astype(x.dtype))
    return ops.scatter(zeros, node.tensor(1).reshape(-1), x.reshape(-1)).reshape(shape)
