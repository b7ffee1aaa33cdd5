"""Converters for quantised operators. Each is written on real numbers, and a graph pass finds the integer products."""

from typing import Any

from texpr import ops
from texpr.dsl.tensor import Tensor, tensor
from texpr.errors import Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import F32
from texpr.onnx.node import Node, converts
from texpr.onnx.values import element_type
from texpr.onnx.windows import convolved
from texpr.ops.convolution import add_bias
from texpr.ops.quantization import centred, spread


def _blocks(node: Node) -> tuple[int, int]:
    return node.attribute("axis", 1), node.attribute("block_size", 0)


@converts("QuantizeLinear")
def _quantize(node: Node) -> Any:
    x, scale, code = node.tensor(0), node.tensor(1), node.attribute("output_dtype", 0)
    precision = element_type(node.attribute("precision")) if node.attribute("precision", 0) else scale.dtype
    if not precision.is_float:
        raise Unsupported(f"a scale of {precision} is not supported")
    x, scale = x.astype(precision), scale.astype(precision)
    if precision.size == 2:  # the quotient itself is rounded to that type
        x, scale = tensor(x / spread(scale, x, *_blocks(node))).astype(precision), tensor(1.0)
    y = ops.quantize_linear(x, scale, node.optional(2), *_blocks(node), element_type(code) if code else None)
    if y.dtype.is_float and not node.attribute("saturate", 1):
        zero_point = spread(node.tensor(2), x, *_blocks(node)) if node.has(2) else 0
        return (x / spread(scale, x, *_blocks(node)) + zero_point).astype(y.dtype)
    return y


@converts("DequantizeLinear")
def _dequantize(node: Node) -> Any:
    y = ops.dequantize_linear(node.tensor(0), node.tensor(1), node.optional(2), *_blocks(node))
    return Tensor(y.stage).astype(element_type(code)) if (code := node.attribute("output_dtype", 0)) else y


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> Any:
    return ops.dynamic_quantize_linear(node.tensor(0))


def _per_row(values: Tensor | None) -> Tensor | None:
    """A vector of scales or zero points of a first operand runs along its rows."""
    if values is None or values.ndim != 1:
        return values
    return values.reshape(()) if values.dims == (ix.ONE,) else tensor(values[:, None])


def _per_filter(values: Tensor | None, weight: Tensor) -> Tensor | None:
    return None if values is None else spread(values, weight, 0)


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Any:
    return centred(node.tensor(0), _per_row(node.optional(2))) @ centred(node.tensor(1), node.optional(3))


@converts("ConvInteger")
def _conv_integer(node: Node) -> Any:
    x, weight = node.tensor(0), node.tensor(1)
    return convolved(node, centred(x, node.single(2)), centred(weight, _per_filter(node.optional(3), weight)))


def _requantized(node: Node, total: Tensor, first: Any, second: Any) -> Any:
    factor = first.astype(F32) * second.astype(F32) / node.tensor(6).astype(F32)
    return ops.quantize_linear(total.astype(F32) * factor, 1.0, node.single(7))


@converts("QLinearMatMul")
def _linear_matmul(node: Node) -> Any:
    total = centred(node.tensor(0), _per_row(node.tensor(2))) @ centred(node.tensor(3), node.tensor(5))
    return _requantized(node, total, _per_row(node.tensor(1)), node.tensor(4))


@converts("QLinearConv")
def _linear_conv(node: Node) -> Any:
    x, weight = node.tensor(0), node.tensor(3)
    total = convolved(node, centred(x, node.single(2)), centred(weight, _per_filter(node.tensor(5), weight)))
    return _requantized(node, add_bias(total, node.optional(8)), node.single(1), spread(node.tensor(4), total, 1))
