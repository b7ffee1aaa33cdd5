"""Converters for products, normalisations and position embeddings."""

import functools
import itertools
import operator
from typing import Any

from texpr import ops
from texpr.dsl import build, trace
from texpr.dsl import functions as fn
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.onnx.node import ANY_DOMAIN, Node, converts
from texpr.onnx.reductions import in_type
from texpr.onnx.values import element_type
from texpr.ops.movement import padded
from texpr.ops.norms import affine, standardised
from texpr.ops.windows import over

_EPSILON = 1e-5
_ROPE_HEAD = 128  # InfiniTensor's RoPE has no attribute for it
_LARGEST_DETERMINANT = 4


def typed(y: Tensor, like: Tensor) -> Tensor:
    """A result that met wider operands takes the type of `like`, and is rounded when it must be."""
    return Tensor(y.stage, like.dtype) if y.stage.dtype is like.dtype.computed else in_type(y, like)


@converts("MatMul")
def _matmul(node: Node) -> Any:
    return in_type(node.tensor(0) @ node.tensor(1), node.tensor(0))


@converts("Gemm")
def gemm(node: Node) -> Any:
    a, b = node.tensor(0), node.tensor(1)
    if b.ndim != 2:
        raise InvalidValue(f"{b!r} must be a matrix")
    a = a.transpose(*range(a.ndim - 2), -1, -2) if node.attribute("transA", 0) and a.ndim > 1 else a
    b = b.T if node.attribute("transB", 0) else b
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    y = a @ b if alpha == 1 else a @ b * alpha
    if node.has(2) and beta:
        y = y + (node.tensor(2) if beta == 1 else node.tensor(2) * beta)
    return in_type(y, a)


@converts("Einsum")
def _einsum(node: Node) -> Any:
    return in_type(ops.einsum(node.attribute("equation"), *node.tensors()), node.tensor(0))


@converts("Det")
def _determinant(node: Node) -> Any:
    x = node.tensor(0)
    if x.ndim < 2 or (side := x.dims[-1].const) is None or not 0 < side <= _LARGEST_DETERMINANT:
        raise Unsupported(f"texpr takes determinants of fixed sizes up to {_LARGEST_DETERMINANT}, not of {x!r}")
    trace.require_equal(x.dims[-2], x.dims[-1], f"{x!r} must be square")

    def term(p: Point, order: tuple[int, ...]) -> Any:
        sign = (-1) ** sum(a > b for a, b in itertools.combinations(order, 2))
        return functools.reduce(operator.mul, (x.at([*p, *map(ix.index, at)]) for at in enumerate(order)), sign)

    return define("det", x.dims[:-2], lambda p: sum(term(p, order) for order in itertools.permutations(range(side))))


def _trailing(node: Node) -> tuple[int, ...]:
    return tuple(range(node.axis(-1), len(node.value(0).dims)))


@converts("LayerNormalization")
def _layer_norm(node: Node) -> Any:
    y, *statistics = standardised(node.tensor(0), _trailing(node), node.attribute("epsilon", _EPSILON))
    stash = element_type(node.attribute("stash_type", 1))
    return affine(y, node.tensor(1), node.optional(2)), *(Tensor(t.stage).astype(stash) for t in statistics)


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Any:
    y = ops.rms_norm(node.tensor(0), node.tensor(1), node.attribute("epsilon", _EPSILON), _trailing(node))
    return typed(y, node.tensor(1))


@converts("RMSNorm", "RmsNormalization", domain=ANY_DOMAIN)
def _custom_rms_norm(node: Node) -> Any:
    return ops.rms_norm(node.tensor(0), node.tensor(1), node.attribute("epsilon", _EPSILON), -1)


@converts("RoPE", domain=ANY_DOMAIN)
def _custom_rope(node: Node) -> Any:
    positions, x = node.tensor(0), node.tensor(1)
    if x.ndim != 3 or positions.ndim != 2:
        raise InvalidValue(
            f"it takes positions [batch, length] and x [batch, length, width], not {positions!r} and {x!r}"
        )
    heads = x.reshape(*x.dims[:2], x.dims[2] // _ROPE_HEAD, _ROPE_HEAD).transpose(0, 2, 1, 3)
    return ops.rope(heads, positions=positions).transpose(0, 2, 1, 3).reshape(x.dims)


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Any:
    x, weight, bias, mean, variance = map(node.tensor, range(5))
    epsilon, momentum = node.attribute("epsilon", _EPSILON), node.attribute("momentum", 0.9)
    if not node.attribute("spatial", 1):  # a statistic for each element of an image
        return typed((x - mean) * fn.rsqrt(variance + epsilon) * weight + bias, x)
    if node.opset < 14 and any(node.outputs[1:]):
        raise Unsupported("its training outputs are supported from opset 14")
    if not node.attribute("training_mode", 0):
        return typed(
            ops.batch_norm(x[:, None] if x.ndim == 1 else x, weight, bias, mean, variance, epsilon), x
        ).reshape(x.dims)
    axes = (0, *range(2, x.ndim))
    now = (build.mean(x, axes), ops.var(x, axes))
    running = (typed(old * momentum + new * (1 - momentum), old) for old, new in zip((mean, variance), now))
    return typed(ops.batch_norm(x, weight, bias, eps=epsilon), x), *running


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Any:
    return ops.instance_norm(*map(node.tensor, range(3)), node.attribute("epsilon", _EPSILON))


@converts("GroupNormalization")
def _group_norm(node: Node) -> Any:
    x, groups, weight, bias = node.tensor(0), node.attribute("num_groups"), node.tensor(1), node.tensor(2)
    if node.opset < 21 and x.ndim > 1:  # one value for each group
        weight, bias = (ops.broadcast_to(t[:, None], (groups, x.dims[1] // groups)).reshape(-1) for t in (weight, bias))
    return ops.group_norm(x, weight, bias, groups, node.attribute("epsilon", _EPSILON))


@converts("LpNormalization")
def _lp_norm(node: Node) -> Any:
    x, axis, squares = node.tensor(0), node.axis(-1), node.choice("p", 2, {1: False, 2: True})
    norm = fn.sqrt(build.sum(x * x, axis, True)) if squares else build.sum(fn.abs(x), axis, True)
    return fn.where(norm == 0, 0, x / norm)


@converts("LRN")
def _local_response_norm(node: Node) -> Any:
    x, size = node.tensor(0), node.attribute("size")
    if size < 1:
        raise InvalidValue(f"its size is {size}, but must be at least 1")
    befores = [ix.index((size - 1) // 2), *[ix.ZERO] * (x.ndim - 2)]
    squares = padded(x * x, befores, [x.dims[1] + size - 1, *x.dims[2:]])
    near = define(
        "near", x.dims, lambda p: over("sum", [ix.index(size)], lambda k: squares.at([p[0], p[1] + k[0], *p[2:]]))
    )
    return x / (node.attribute("bias", 1.0) + node.attribute("alpha", 1e-4) / size * near) ** node.attribute(
        "beta", 0.75
    )
