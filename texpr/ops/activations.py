"""Activations."""

import math
from typing import Any

from texpr.dsl import build, trace
from texpr.dsl import functions as fn
from texpr.dsl.tensor import Tensor, tensor
from texpr.errors import InvalidValue
from texpr.operator import op
from texpr.ops.reductions import precise_log


@op
def relu(x: Tensor) -> Any:
    return fn.where(x <= 0, 0, x) if trace.current().is_differentiated else fn.maximum(x, 0)


@op
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Any:
    return fn.where(x <= 0 if trace.current().is_differentiated else x < 0, x * negative_slope, x)


@op
def prelu(x: Tensor, weight: Tensor) -> Any:
    """`weight` has one slope, or one for each channel."""
    rank = getattr(x, "ndim", 0)
    return leaky_relu(x, tensor(weight).reshape(-1, *[1] * (rank - 2)) if rank > 1 else weight)


@op
def elu(x: Tensor, alpha: float = 1.0) -> Any:
    return fn.where(x < 0, alpha * fn.expm1(x), x)


@op
def softplus(x: Tensor) -> Any:
    return fn.maximum(x, 0) + fn.log1p(fn.exp(-fn.abs(x)))


@op
def mish(x: Tensor) -> Any:
    return x * fn.tanh(softplus(x))


@op
def hardsigmoid(x: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Any:
    return fn.clip(alpha * x + beta, 0, 1)


@op
def hardswish(x: Tensor) -> Any:
    return x * hardsigmoid(x)


@op
def silu(x: Tensor) -> Any:
    return x * fn.sigmoid(x)


@op
def gelu(x: Tensor, approximate: str = "none") -> Any:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    if approximate == "tanh":
        return x * fn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))  # 1 + tanh would cancel
    if approximate != "none":
        raise InvalidValue(f'approximate must be "none" or "tanh", not {approximate!r}')
    return 0.5 * x * (1 + fn.erf(x * math.sqrt(0.5)))


@op
def softmax(x: Tensor, axis: Any = -1) -> Any:
    weights = fn.exp(x - build.max(x, axis, keepdims=True))
    return weights / build.sum(weights, axis, keepdims=True)


@op
def log_softmax(x: Tensor, axis: Any = -1) -> Any:
    shifted = x - build.max(x, axis, keepdims=True)
    return shifted - precise_log(build.sum(fn.exp(shifted), axis, keepdims=True))
