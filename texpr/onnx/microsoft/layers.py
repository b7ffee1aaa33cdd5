"""Converters for onnxruntime's fused norms, activations and products."""

from typing import Any

from texpr import ops
from texpr.dsl import build
from texpr.dsl import functions as fn
from texpr.dsl.tensor import Tensor
from texpr.errors import Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I32
from texpr.onnx.layers import gemm, typed
from texpr.onnx.microsoft import DOMAIN
from texpr.onnx.node import Node, converts
from texpr.onnx.windows import convolved
from texpr.ops.convolution import add_bias
from texpr.ops.movement import window
from texpr.ops.norms import affine, standardised

_EPSILON = 1e-12


def plus(x: Tensor, *others: Tensor | None) -> Tensor:
    """Returns the sum of a tensor and those of some others that are there."""
    for other in others:
        x = x if other is None else x + other
    return x


@converts("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def _gelu(node: Node) -> Any:
    return ops.gelu(plus(node.tensor(0), node.optional(1)), "tanh" if node.op_type == "FastGelu" else "none")


@converts("QuickGelu", domain=DOMAIN)
def _quick_gelu(node: Node) -> Any:
    return node.tensor(0) * fn.sigmoid(node.attribute("alpha", 1.702) * node.tensor(0))


def _rms_normed(x: Tensor, weight: Tensor, epsilon: float, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    inverse = fn.rsqrt(build.mean(x * x, axes, True) + epsilon)
    return typed(ops.rms_norm(x, weight, epsilon, axes), weight), Tensor(inverse.stage).astype(F32)


@converts("SimplifiedLayerNormalization")
def _simplified_norm(node: Node) -> Any:
    x = node.tensor(0)
    return _rms_normed(x, node.tensor(1), node.attribute("epsilon", 1e-5), tuple(range(node.axis(-1), x.ndim)))


@converts("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def _skip_simplified_norm(node: Node) -> Any:
    total = plus(node.tensor(0), node.tensor(1), node.optional(3))
    y, inverse = _rms_normed(total, node.tensor(2), node.attribute("epsilon", _EPSILON), (-1,))
    return y, ops.zeros(list(inverse.dims)), inverse, total


@converts("SkipLayerNormalization", domain=DOMAIN)
def _skip_norm(node: Node) -> Any:
    total = plus(node.tensor(0), node.optional(4), node.tensor(1))
    y, *statistics = standardised(total, (total.ndim - 1,), node.attribute("epsilon", _EPSILON))
    return affine(y, node.tensor(2), node.optional(3)), *(Tensor(x.stage).astype(F32) for x in statistics), total


def embedded(node: Node, tables: list[Tensor | None], gamma: Tensor, beta: Tensor, places: Tensor | None) -> Any:
    """Returns the outputs of an embedding layer with a norm. `tables` are for words, positions and segments."""
    ids, (words, positions, segments) = node.tensor(0), tables
    if words is None or positions is None:
        raise Unsupported("it needs tables for words and positions")
    at = window(positions, 0, ix.ZERO, ids.dims[1]) if places is None else ops.embedding(places, positions)
    kinds = ops.embedding(node.tensor(1), segments) if node.has(1) and segments is not None else None
    total = plus(ops.embedding(ids, words), at, kinds)
    y = ops.layer_norm(total, gamma, beta, node.attribute("epsilon", _EPSILON))
    node.attribute("mask_index_type", None)
    lengths = build.sum(node.tensor(7) == 1, 1).astype(I32) if node.has(7) else ops.zeros([ids.dims[0]], I32)
    return y, lengths, total


@converts("EmbedLayerNormalization", domain=DOMAIN)
def _embed(node: Node) -> Any:
    return embedded(node, list(map(node.optional, (2, 3, 4))), node.tensor(5), node.tensor(6), node.optional(8))


@converts("FusedMatMul", domain=DOMAIN)
def _matmul(node: Node) -> Any:
    def operand(position: int, letter: str) -> Tensor:
        x = node.tensor(position)
        if node.attribute(f"transBatch{letter}", 0) and x.ndim > 2:
            x = x.transpose(*range(1, x.ndim - 1), 0, -1)
        return x.transpose(*range(x.ndim - 2), -1, -2) if node.attribute(f"trans{letter}", 0) and x.ndim > 1 else x

    return operand(0, "A") @ operand(1, "B") * node.attribute("alpha", 1.0)


def _activated(node: Node, x: Tensor, settings: list[float]) -> Any:
    functions: dict[str, Any] = {"": lambda x: x, "Relu": ops.relu, "Tanh": fn.tanh, "Sigmoid": fn.sigmoid}
    functions |= {"LeakyRelu": ops.leaky_relu, "HardSigmoid": ops.hardsigmoid, "Clip": fn.clip, "Elu": ops.elu}
    functions |= {"HardSwish": lambda x, *_: ops.hardswish(x)}
    return node.choice("activation", "", functions)(x, *settings)


@converts("FusedGemm", domain=DOMAIN)
def _gemm(node: Node) -> Any:
    settings = (node.attribute(f"activation_{name}", None) for name in ("alpha", "beta"))
    return _activated(node, gemm(node), [value for value in settings if value is not None])


@converts("FusedConv", domain=DOMAIN)
def _conv(node: Node) -> Any:
    y = add_bias(convolved(node, node.tensor(0), node.tensor(1)), node.optional(2))
    return _activated(node, plus(y, node.optional(3)), node.attribute("activation_params", []))
