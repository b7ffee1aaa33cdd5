"""Activations."""

import math
from typing import Any

from texpr.dsl import build
from texpr.dsl import functions as fn
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidValue
from texpr.operator import op


@op
def relu(x: Tensor) -> Any:
    return fn.maximum(x, 0)


@op
def silu(x: Tensor) -> Any:
    return x * fn.sigmoid(x)


@op
def gelu(x: Tensor, approximate: str = "none") -> Any:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    if approximate == "tanh":
        return 0.5 * x * (1 + fn.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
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
    return shifted - fn.log(build.sum(fn.exp(shifted), axis, keepdims=True))
