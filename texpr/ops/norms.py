"""Normalisations. They run over the last axes, as many as the weight has, unless `axis` says otherwise."""

from typing import Any

from texpr.dsl import build
from texpr.dsl import functions as fn
from texpr.dsl.tensor import Tensor
from texpr.operator import op


def _axes(weight: Tensor | None, axis: Any) -> Any:
    return axis if axis is not None else -1 if weight is None else tuple(range(-max(weight.ndim, 1), 0))


@op
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, axis: Any = None
) -> Any:
    axes = _axes(weight, axis)
    centred = x - build.mean(x, axes, keepdims=True)
    scale = fn.rsqrt(build.mean(centred * centred, axes, keepdims=True) + eps)
    y = centred * scale if weight is None else centred * scale * weight
    return y if bias is None else y + bias


@op
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5, axis: Any = None) -> Any:
    scale = fn.rsqrt(build.mean(x * x, _axes(weight, axis), keepdims=True) + eps)
    return x * scale if weight is None else x * scale * weight
