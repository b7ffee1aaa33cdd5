"""Converters for reductions, scans, and what is made of them along one axis."""

import math
from collections.abc import Callable
from typing import Any

from texpr import ops
from texpr.dsl import build, shapes
from texpr.dsl import functions as fn
from texpr.dsl.loops import counted_loop
from texpr.dsl.scalar import scalar
from texpr.dsl.tensor import Tensor, define, elementwise
from texpr.ir import index as ix
from texpr.onnx.elementwise import divide
from texpr.onnx.node import Node, converts
from texpr.ops.movement import padded
from texpr.ops.reductions import precise_log


def _mean(x: Tensor, axes: Any, keepdims: bool) -> Any:
    count = ix.product(x.dims[axis] for axis in shapes.axis_numbers(axes, x.ndim))
    return elementwise("mean", divide, [build.sum(x, axes, keepdims), count])


_REDUCTIONS: dict[str, Callable[[Any, Any, bool], Any]] = {
    **{"ReduceSum": build.sum, "ReduceProd": build.prod, "ReduceMax": build.max, "ReduceMin": build.min},
    **{"ReduceMean": _mean, "ReduceLogSumExp": ops.logsumexp},
    "ReduceL1": lambda x, *how: build.sum(fn.abs(x), *how),
    "ReduceL2": lambda x, *how: fn.sqrt(build.sum(x * x, *how)),
    "ReduceLogSum": lambda x, *how: fn.log(build.sum(x, *how)),
    "ReduceSumSquare": lambda x, *how: build.sum(x * x, *how),
}


def in_type(y: Tensor, like: Tensor) -> Tensor:
    return y if y.dtype is like.dtype else y.astype(like.dtype)


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Any:
    if node.op_type == "ReduceSum" and "communicator" in node.attributes:  # InfiniTensor's spelling
        node.attribute("noop_with_empty_axes", None)
        return ops.all_reduce(node.tensor(0))
    x, none = node.tensor(0), () if node.attribute("noop_with_empty_axes", 0) else None
    return in_type(_REDUCTIONS[node.op_type](x, node.axes() or none, bool(node.attribute("keepdims", 1))), x)


@converts("ArgMax", "ArgMin")
def _arg(node: Node) -> Any:
    x, axis, keepdims = node.tensor(0), node.axis(0), bool(node.attribute("keepdims", 1))
    find = build.REDUCTIONS[node.op_type.lower()]
    if node.attribute("select_last_index", 0):
        return scalar(x.dims[axis] - 1) - find(ops.flip(x, axis), axis, keepdims)
    return find(x, axis, keepdims)


@converts("CumSum", "CumProd")
def _cumulative(node: Node) -> Any:
    x, combine = node.tensor(0), node.op_type[3:].lower()
    axis = shapes.axis_number(node.number(1, "axis"), x.ndim)
    turned = [axis] if node.attribute("reverse", 0) else []
    y = ops.flip(x, turned)
    if node.attribute("exclusive", 0):
        y = padded(y, [ix.ONE, *[ix.ZERO] * (x.ndim - axis - 1)], x.dims[axis:], int(combine == "prod"))
    return in_type(ops.flip(build.scan(y, axis, combine), turned), x)


@converts("LogCumSumExp")
def _log_cumulative(node: Node) -> Any:
    x, axis = node.tensor(0), node.axis(0)
    lines = x.transpose([axis, *(other for other in range(x.ndim) if other != axis)]).astype(x.dtype.computed)

    def step(t: ix.Index, state: list[Tensor]) -> list[Any]:
        """The state is the largest term so far, and the sum of the exponentials relative to it."""
        term, (top, total) = define("term", lines.dims[1:], lambda p: lines.at([t, *p])), state
        new = fn.maximum(top, term)
        total = total * fn.where(top == new, 1, fn.exp(top - new)) + fn.where(term == new, 1, fn.exp(term - new))
        return [new, total, new + precise_log(total)]

    starts = [ops.full(list(lines.dims[1:]), value, lines.dtype) for value in (-math.inf, 0)]
    y = counted_loop(step, starts, lines.dims[0])[2]
    return y.transpose([*range(1, axis + 1), 0, *range(axis + 1, x.ndim)]).astype(x.dtype)


def _hardmax(x: Tensor, axes: Any) -> Any:
    first, last = axes[0], axes[-1] + 1
    rows = x.reshape([*x.dims[:first], ix.product(x.dims[first:last]), *x.dims[last:]])
    best = build.argmax(rows, first)
    hot = define("hardmax", rows.dims, lambda p: best.at([*p[:first], *p[first + 1 :]]) == p[first])
    return hot.astype(x.dtype).reshape(x.dims)


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node) -> Any:
    x, axis = node.tensor(0), node.axis(-1 if node.opset >= 13 else 1)
    function: Any = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": _hardmax}[node.op_type]
    # Before opset 13 the axis cut the tensor into a matrix.
    return function(x, (axis,) if node.opset >= 13 else tuple(range(axis, x.ndim)))
