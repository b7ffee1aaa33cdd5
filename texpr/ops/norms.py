"""Normalisations, alone and fused with what surrounds them in transformers.

Those of transformers run over the last axes, as many as the weight has, unless `axis` says otherwise.
Those of images take `[batch, channels, ...]`, and a weight and a bias for each channel.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from texpr.dsl import build
from texpr.dsl import functions as fn
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.operator import op
from texpr.ops.convolution import along_channels, per_group
from texpr.ops.indexing import embedding


def _axes(weight: Tensor | None, axis: Any) -> Any:
    return axis if axis is not None else -1 if weight is None else tuple(range(-max(tensor(weight).ndim, 1), 0))


def affine(x: Any, weight: Any, bias: Any) -> Any:
    y = x if weight is None else x * weight
    return y if bias is None else y + bias


def standardised(x: Tensor, axes: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with a mean of 0 and a variance of 1; its mean; and the factor that it was scaled by."""
    mean = build.mean(x, axes, keepdims=True)
    centred = x - mean
    scale = fn.rsqrt(build.mean(centred * centred, axes, keepdims=True) + eps)
    return centred * scale, mean, scale


@op
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, axis: Any = None
) -> Any:
    return affine(standardised(x, _axes(weight, axis), eps)[0], weight, bias)


@op
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5, axis: Any = None) -> Any:
    scale = fn.rsqrt(build.mean(x * x, _axes(weight, axis), keepdims=True) + eps)
    return affine(x * scale, weight, None)


@op
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    axis: Any = None,
) -> Any:
    """The layer norm of `x + skip`."""
    return layer_norm(x + skip, weight, bias, eps, axis)


@op
def embedding_layer_norm(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """The layer norm of the sum of `tables[k][ids[k]]`."""
    if not all(isinstance(given, list | tuple) and given for given in (ids, tables)) or len(ids) != len(tables):
        raise InvalidValue("ids and tables must be lists of one length, with an entry for each table")
    rows = (embedding(tensor(chosen), tensor(table)) for chosen, table in zip(ids, tables))
    return layer_norm(functools.reduce(operator.add, rows), weight, bias, eps, -1)


@op
def adaptive_layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float = 1e-5,
    axis: Any = None,
    factor: float = 1.0,
    scale_bias: float = 1.0,
    bias_after_scale: bool = True,
) -> Any:
    """`layer_norm(x) * (factor * scale + scale_bias) + shift`, or with the bias inside the factor.

    A `scale` or a `shift` of `[batch, width]` applies to every token of its batch entry.
    """

    def per_entry(t: Tensor) -> Any:
        return t[(slice(None), *[None] * (tensor(x).ndim - 2), ...)] if t.ndim == 2 else t

    scale, shift = per_entry(tensor(scale)), per_entry(tensor(shift))
    gain = factor * scale + scale_bias if bias_after_scale else factor * (scale + scale_bias)
    return layer_norm(x, weight, bias, eps, axis) * gain + shift


def channelwise(x: Tensor, weight: Any, bias: Any) -> Any:
    return affine(x, *(None if values is None else along_channels(values, x) for values in (weight, bias)))


@op
def batch_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """Normalises each channel by the given statistics, or without them by those of the batch."""
    x = tensor(x)
    if running_mean is None and running_var is None and x.ndim > 1:
        return channelwise(standardised(x, (0, *range(2, x.ndim)), eps)[0], weight, bias)
    if running_mean is None or running_var is None:
        raise InvalidValue("give both running_mean and running_var or neither, and an input with a channel axis")
    scale = affine(fn.rsqrt(tensor(running_var) + eps), weight, None)
    return channelwise(x, scale, affine(-tensor(running_mean), scale, bias))


@op
def instance_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Any:
    """Normalises each channel of each batch entry."""
    x = tensor(x)
    if x.ndim < 3:
        raise InvalidValue(f"{x!r} must have a batch axis, a channel axis and at least one more")
    return channelwise(standardised(x, tuple(range(2, x.ndim)), eps)[0], weight, bias)


@op
def group_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, num_groups: int = 1, eps: float = 1e-5
) -> Any:
    """Normalises each group of neighbouring channels of each batch entry."""
    x = tensor(x)
    if x.ndim < 2:
        raise InvalidValue(f"{x!r} must have a batch axis and a channel axis")
    each = per_group(x.dims[1], num_groups, x)
    shape = [x.dims[0], ix.index(num_groups), each, *x.dims[2:]]
    groups = define("groups", shape, lambda p: x.at([p[0], p[1] * each + p[2], *p[3:]]))
    y = standardised(groups, tuple(range(2, groups.ndim)), eps)[0]
    joined = define(
        "channels", [x.dims[0], each * num_groups, *x.dims[2:]], lambda p: y.at([p[0], *ix.divide(p[1], each), *p[2:]])
    )
    return channelwise(joined, weight, bias)
