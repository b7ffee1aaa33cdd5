"""Converters for random operators. A node draws the same numbers at every call: its seed and its name decide them."""

import hashlib
from typing import Any

from texpr import ops
from texpr.dsl import build, shapes, trace
from texpr.dsl import functions as fn
from texpr.dsl.scalar import scalar
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I32, I64
from texpr.onnx.node import Node, converts
from texpr.onnx.values import element_type

_ODD = 0x2545F4914F6CDD1D  # spreads the numbers of a loop's steps over all seeds


def _seed(node: Node) -> Any:
    """Within a loop, each step has a seed of its own."""
    source = node.attribute("seed", (trace.current().stage_name, node.outputs))
    seed = scalar(int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:7], "little")).astype(I64)
    for step in trace.current().steps:
        seed = seed * _ODD + step
    return seed


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _draw(node: Node) -> Any:
    is_like, code = node.op_type.endswith("Like"), node.attribute("dtype", 0)
    shape = list(node.value(0).dims) if is_like else [*map(ix.index, node.attribute("shape"))]
    dtype = element_type(code) if code else node.value(0).dtype if is_like else F32
    if "Normal" in node.op_type:
        return ops.normal(_seed(node), shape, dtype) * node.attribute("scale", 1.0) + node.attribute("mean", 0.0)
    low, high = node.attribute("low", 0.0), node.attribute("high", 1.0)
    return ops.uniform(_seed(node), shape, dtype) * (high - low) + low


@converts("Bernoulli")
def _bernoulli(node: Node) -> Any:
    chances, code = node.tensor(0), node.attribute("dtype", 0)
    return (ops.uniform(_seed(node), list(chances.dims)) < chances).astype(
        element_type(code) if code else chances.dtype
    )


@converts("Multinomial")
def _multinomial(node: Node) -> Any:
    logits, code = node.tensor(0), node.attribute("dtype", 0)
    if logits.ndim != 2:
        raise InvalidValue(f"{logits!r} must be [batch, classes]")
    totals: Tensor = build.scan(fn.exp(logits - build.max(logits, 1, True)), 1)
    draws = ops.uniform(_seed(node), [logits.dims[0], shapes.extent_of(node.attribute("sample_size", 1), "a size")])
    passed = build.sum(totals[:, None] <= (draws * build.max(totals, 1, True))[..., None], -1)
    return fn.minimum(passed, logits.dims[1] - 1).astype(element_type(code) if code else I32)
