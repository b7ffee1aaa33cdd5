"""Converters for elementwise operators, reductions and products."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from texpr import ops
from texpr.dsl import build, shapes, trace
from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar, apply
from texpr.dsl.tensor import elementwise
from texpr.errors import InvalidType
from texpr.ir import index as ix
from texpr.ir import primitives
from texpr.ir.dtypes import I32, I64
from texpr.ir.index import Index
from texpr.onnx.node import Node, converts
from texpr.onnx.values import Known, Value, element_type, is_sizes, known


def _truncated_sizes(a: Index, b: Index) -> Index | None:
    if a.const is not None and b.const is not None:
        return ix.index(primitives.apply("quotient", [np.array(a.const), np.array(b.const)], I64).item())
    return a // b if trace.proves(a) and trace.proves(b) else None


def _divide(a: Scalar, b: Scalar) -> Any:
    """ONNX divides integers toward zero."""
    return a / b if a.dtype.is_float else (a - apply("fmod", a, b)) // b


_BINARY: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Index, Index], Index | None]]] = {
    "Add": (operator.add, operator.add),
    "Sub": (operator.sub, operator.sub),
    "Mul": (operator.mul, operator.mul),
    "Div": (_divide, _truncated_sizes),
}


@converts(*_BINARY)
def _binary(node: Node) -> Value:
    on_elements, on_sizes = _BINARY[node.op_type]
    a, b = node.value(0), node.value(1)
    if a.dtype is not b.dtype:
        raise InvalidType(f"its inputs are {a.dtype} and {b.dtype}, but must have one type")
    if isinstance(a, Known) and isinstance(b, Known) and is_sizes(a) and is_sizes(b) and a.dtype in (I32, I64):
        shapes.broadcast([tuple(map(ix.index, side.array.shape)) for side in (a, b)])
        pairs = np.broadcast(a.array, b.array)
        results = [on_sizes(ix.index(x), ix.index(y)) for x, y in pairs]
        if all(x is not None and all(abs(c) <= a.dtype.highest for _, c in x.terms) for x in results):
            return known(np.array(results, object).reshape(pairs.shape), a.dtype)
    result: Value = elementwise(node.op_type, on_elements, [node.tensor(0), node.tensor(1)])
    return result


@converts("Pow")
def _pow(node: Node) -> Value:
    def power(base: Scalar, exponent: Scalar) -> Scalar:
        """The result has the type of the base, whatever that of the exponent."""
        if base.dtype.is_float:
            return Scalar(apply("pow", base, exponent.astype(base.dtype.computed)).expr, base.dtype)
        wide = exponent.dtype.is_float
        return apply("pow", base.astype("f64") if wide else base, exponent).astype(base.dtype)

    result: Value = elementwise("pow", power, [node.tensor(0), node.tensor(1)])
    return result


_UNARY = {
    **{"Sqrt": fn.sqrt, "Erf": fn.erf, "Exp": fn.exp, "Log": fn.log, "Tanh": fn.tanh, "Sigmoid": fn.sigmoid},
    **{"Relu": ops.relu, "Abs": fn.abs, "Neg": operator.neg},
}


@converts(*_UNARY)
def _unary(node: Node) -> Value:
    if node.op_type == "Neg" and isinstance(x := node.value(0), Known) and x.is_symbolic:
        return known(-x.array, x.dtype)
    function: Any = _UNARY[node.op_type]
    result: Value = function(node.tensor(0))
    return result


@converts("Cast")
def _cast(node: Node) -> Value:
    x, dtype = node.value(0), element_type(node.attribute("to"))
    if isinstance(x, Known) and not x.is_symbolic and x.dtype.is_int and dtype.is_int:
        return known(x.array.astype(dtype.numpy), name=x.name)
    if isinstance(x, Known) and x.is_symbolic and dtype in (I32, I64):
        return known(x.array, dtype)
    return node.tensor(0).astype(dtype)


@converts("ReduceMean", "ReduceSum")
def _reduce(node: Node) -> Value:
    x, axes = node.tensor(0), node.axes() or None
    if axes is None and node.attribute("noop_with_empty_axes", 0):
        return x
    result: Value = build.sum(x, axes, bool(node.attribute("keepdims", 1)))
    if node.op_type == "ReduceMean":
        count = ix.product(x.dims[axis] for axis in shapes.axis_numbers(axes, x.ndim))
        result = elementwise("mean", _divide, [result, count])
    assert not isinstance(result, Known)
    return result if result.dtype is x.dtype else result.astype(x.dtype)


@converts("Softmax")
def _softmax(node: Node) -> Value:
    x = node.tensor(0)
    axis = shapes.axis_number(node.attribute("axis", -1 if node.opset >= 13 else 1), x.ndim)
    # Before opset 13 the axis cut the tensor into a matrix.
    result: Value = ops.softmax(x, axis if node.opset >= 13 else tuple(range(axis, x.ndim)))
    return result


@converts("MatMul")
def _matmul(node: Node) -> Value:
    return node.tensor(0) @ node.tensor(1)
