"""Converters for the operators that onnxruntime's quantisers write. Each is spelled on real numbers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from texpr import ops
from texpr.dsl import functions as fn
from texpr.dsl import shapes
from texpr.dsl.scalar import Scalar, scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I8, I32, U8
from texpr.ir.index import Index
from texpr.onnx.microsoft import DOMAIN
from texpr.onnx.microsoft.attention import projected_attention
from texpr.onnx.microsoft.layers import embedded, plus
from texpr.onnx.node import CONVERTERS, Node, converts
from texpr.onnx.recurrent import recurrent
from texpr.ops.quantization import centred


@converts("QuantizeLinear", "DequantizeLinear", domain=DOMAIN)
def _standard(node: Node) -> Any:
    return CONVERTERS["", node.op_type](node)


def _real(node: Node, first: int) -> Tensor:
    """Returns an operand that its scale and its zero point follow."""
    return tensor(ops.dequantize_linear(node.tensor(first), node.tensor(first + 1), node.optional(first + 2)))


def _quantised(node: Node, y: Any, first: int, like: int = 0) -> Any:
    """Returns a result whose scale and zero point are at `first`, in the type of another input."""
    return ops.quantize_linear(y, node.tensor(first), node.optional(first + 1), dtype=node.value(like).dtype)


@converts("QLinearAdd", "QLinearMul", domain=DOMAIN)
def _binary(node: Node) -> Any:
    a, b = _real(node, 0), _real(node, 3)
    return _quantised(node, a + b if node.op_type == "QLinearAdd" else a * b, 6)


@converts("QLinearWhere", domain=DOMAIN)
def _where(node: Node) -> Any:
    return _quantised(node, fn.where(node.tensor(0), _real(node, 1), _real(node, 4)), 7, like=1)


@converts("QLinearConcat", domain=DOMAIN)
def _concatenate(node: Node) -> Any:
    parts = [_quantised(node, _real(node, first), 0, like=2) for first in range(2, len(node.inputs), 3)]
    return ops.concatenate(parts, node.attribute("axis"))


@converts("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", domain=DOMAIN)
@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domain=DOMAIN)
def _unary(node: Node) -> Any:
    x, is_last = _real(node, 0), node.attribute("channels_last", 0)
    x = x.transpose(0, -1, *range(1, x.ndim - 1)) if is_last else x
    plain = replace(node, op_type=node.op_type.removeprefix("QLinear"), opset=node.attribute("opset", 13), inputs=[x])
    y = CONVERTERS["", plain.op_type](plain)
    return _quantised(node, y.transpose(0, *range(2, y.ndim), 1) if is_last else y, 3)


def _scaled_product(a: Tensor, b: Tensor, *scales: Any) -> Tensor:
    return tensor((a @ b).astype(F32) * (scales[0] * scales[1]))


@converts("QGemm", domain=DOMAIN)
def _gemm(node: Node) -> Any:
    a, b = (node.tensor(n).T if node.attribute(f"trans{x}", 0) else node.tensor(n) for n, x in ((0, "A"), (3, "B")))
    total = plus(centred(a, node.single(2)) @ centred(b, node.tensor(5)), node.optional(6))
    y = total.astype(F32) * (node.tensor(1) * node.tensor(4) * node.attribute("alpha", 1.0))
    return _quantised(node, y, 7, like=8) if node.has(7) else y


@converts("MatMulIntegerToFloat", domain=DOMAIN)
def _integer_product(node: Node) -> Any:
    a, b = centred(node.tensor(0), node.optional(4)), centred(node.tensor(1), node.optional(5))
    return plus(_scaled_product(a, b, node.tensor(2), node.tensor(3)), node.optional(6)).astype(node.value(2).dtype)


def _dynamic_product(x: Tensor, weights: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    bytes_, own_scale, own_zero = ops.dynamic_quantize_linear(x)
    return _scaled_product(centred(bytes_, own_zero), centred(weights, zero_point), own_scale, scale)


@converts("DynamicQuantizeMatMul", domain=DOMAIN)
def _dynamic(node: Node) -> Any:
    return plus(_dynamic_product(node.tensor(0), node.tensor(1), node.tensor(2), node.optional(3)), node.optional(4))


@converts("QAttention", domain=DOMAIN)
def _attention(node: Node) -> Any:
    a, b = centred(node.tensor(0), node.optional(6)), centred(node.tensor(1), node.optional(7))
    qkv = _scaled_product(a, b, node.tensor(3), node.tensor(4)) + node.tensor(2)
    return projected_attention(node, qkv, node.optional(5), node.optional(8), None)


@converts("QEmbedLayerNormalization", domain=DOMAIN)
def _embed(node: Node) -> Any:
    def real(n: int) -> Any:
        return ops.dequantize_linear(node.tensor(n), node.tensor(n + 6), node.tensor(n + 11)) if node.has(n) else None

    return embedded(node, [real(2), real(3), real(4)], real(5), real(6), None)[:2]


@converts("DynamicQuantizeLSTM", domain=DOMAIN)
def _lstm(node: Node) -> Any:
    """Its activations stay floats, where onnxruntime rounds them to bytes."""

    def weights(position: int, first: int) -> Any:
        scale, zero_point = (x.reshape(x.dims[0], -1, 1) for x in map(node.tensor, (first, first + 1)))
        return centred(node.tensor(position).transpose(0, 2, 1), zero_point) * scale

    return recurrent(
        replace(node, op_type="LSTM", inputs=[node.inputs[0], weights(1, 8), weights(2, 10), *node.inputs[3:8]])
    )


def _packed(x: Tensor, bits: int) -> Callable[[Point], Scalar]:
    """Returns the reader of a tensor whose last axis holds several numbers in each byte, the lowest bits first."""

    def read(p: Point) -> Scalar:
        byte, place = ix.divide(p[-1], ix.index(8 // bits))
        value = x.at([*p[:-1], byte]).astype(I32)
        return value if bits == 8 else value >> scalar(place * bits).astype(I32) & (1 << bits) - 1

    return read


def _bits(node: Node) -> int:
    return node.choice("bits", 4, {2: 2, 4: 4, 8: 8})


@converts("MatMulNBits", domain=DOMAIN)
def _few_bits(node: Node) -> Any:
    """The activations stay floats at every `accuracy_level`, which names the least accuracy that is allowed."""
    bits, block, x = _bits(node), node.attribute("block_size"), node.tensor(0)
    terms, columns = (shapes.extent_of(node.attribute(name), name) for name in "KN")
    node.attribute("accuracy_level", 0)
    if block < 8 or block % 8:
        raise InvalidValue(f"its blocks have {block} weights, which do not fill whole bytes")
    codes, scales = _packed(node.tensor(1).reshape(columns, -1), bits), node.tensor(2).reshape(columns, -1)
    zeros = node.tensor(3).reshape(columns, -1) if node.has(3) else None

    def group(k: Index) -> Index:
        return size(node.tensor(4).at([k]), "a group") if node.has(4) else k // block

    def difference(p: Point) -> Any:
        at = [p[1], group(p[0])]
        zero = 1 << bits - 1 if zeros is None else zeros.at(at) if zeros.dtype.is_float else _packed(zeros, bits)(at)
        value = codes(p[::-1]) - zero
        return value.astype(I8) if value.dtype.is_int and (bits < 8 or zeros is None) else value

    steps = define("steps", [terms, columns], difference)
    weights = define("weights", steps.dims, lambda p: steps.at(p) * scales.at([p[1], group(p[0])]))
    return plus(x @ weights, node.optional(5))


@converts("GatherBlockQuantized", domain=DOMAIN)
def _gather_blocks(node: Node) -> Any:
    data, scales, zeros, block = node.tensor(0), node.tensor(2), node.optional(3), node.attribute("block_size", 128)
    axis, bits = shapes.axis_number(node.attribute("quantize_axis", 1), data.ndim), _bits(node)
    if data.dtype is U8:
        if axis != data.ndim - 1:
            raise Unsupported("bytes must be quantised along their last axis")
        codes = define("codes", [*data.dims[:-1], data.dims[-1] * (8 // bits)], _packed(data, bits))
        offsets = (lambda _: scalar(1 << bits - 1).astype(I32)) if zeros is None else _packed(zeros, bits)
        data, zeros = codes, define("zeros", scales.dims, offsets)
    table = ops.dequantize_linear(data, scales, zeros, axis, block)
    return ops.take(table, node.tensor(1), node.attribute("gather_axis", 0))
