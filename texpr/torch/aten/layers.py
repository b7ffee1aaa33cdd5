"""ATen's products, convolutions, pools, norms and attention. Most of their backward passes are derived."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from texpr import ops
from texpr.dsl import build
from texpr.dsl import functions as fn
from texpr.dsl.scalar import scalar
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import Unsupported
from texpr.gradients.pullback import distinct, pull_back
from texpr.ir import index as ix
from texpr.ops.norms import affine, channelwise, standardised
from texpr.ops.transformer import attended, scores_of, shared
from texpr.torch.aten.reductions import cast
from texpr.torch.aten.table import Call, converts, typed


def _gradients(forward: Callable[..., Any], inputs: Sequence[Tensor], g: Tensor) -> list[Tensor]:
    leaves = [distinct(x) for x in inputs]
    return pull_back(lambda: [forward(*leaves)], leaves, [g])


def _zeros(shape: Sequence[ix.Index], like: Tensor) -> Tensor:
    """Stands for the input of a linear operator, whose values its gradient does not need."""
    return define("zeros", shape, lambda _: typed(0, like.dtype))


converts("mm.default bmm.default mv dot")(lambda call, a, b: a @ b)


@converts("addmm.default baddbmm.default addmv")
def _addmm(call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if not call.dtype.is_float and not (isinstance(alpha, int) and isinstance(beta, int)):
        raise Unsupported("it scales integers by a float")
    return call.map(lambda p, c: p * alpha if beta == 0 else p * alpha + c * beta, a @ b, bias)


@converts("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    if transposed:
        return getattr(ops, f"conv_transpose{weight.ndim - 2}d")(
            x, weight, bias, stride, padding, extra, groups, dilation
        )
    return getattr(ops, f"conv{weight.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


@converts("convolution_backward")
def _convolution_backward(call: Call, g: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> list[Tensor]:
    found = _gradients(lambda x, weight: _convolution(call, x, weight, None, *options[:-1]), [x, weight], g)
    return [*found, build.sum(g, [0, *range(2, g.ndim)])]


def _pools(rank: int) -> None:
    @converts(f"max_pool{rank}d_with_indices")
    def largest(
        call: Call, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
    ) -> Any:
        return getattr(ops, f"max_pool{rank}d")(x, size, stride or None, padding, dilation, ceil, True)

    @converts(f"avg_pool{rank}d")
    def mean(
        call: Call,
        x: Tensor,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        counts: bool = True,
        divisor: Any = None,
    ) -> Any:
        if divisor is not None or not x.dtype.is_float:
            raise Unsupported("it has a divisor of its own, or is of integers")
        return getattr(ops, f"avg_pool{rank}d")(x, size, stride or None, padding, ceil, counts)

    @converts(f"_adaptive_avg_pool{rank}d")
    def adaptive(call: Call, x: Tensor, sizes: Any) -> Any:
        return getattr(ops, f"adaptive_avg_pool{rank}d")(x, sizes)

    @converts(f"avg_pool{rank}d_backward")
    def mean_backward(call: Call, g: Tensor, x: Tensor, *options: Any) -> Tensor:
        return _gradients(lambda x: mean(call, x, *options), [x], g)[0]

    @converts(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_backward(call: Call, g: Tensor, x: Tensor) -> Tensor:
        return _gradients(lambda x: adaptive(call, x, [size.const for size in g.dims[-rank:]]), [x], g)[0]


_pools(2)
_pools(3)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float
) -> Any:
    """Its other results are the statistics for the backward pass, which a processor leaves empty."""
    saved = [mean, fn.rsqrt(variance + eps)]
    saved = [_zeros(shape, x) if shape == (ix.ZERO,) else each for shape, each in zip(call.shapes[1:], saved)]
    return ops.batch_norm(x, weight, bias, mean, variance, eps), *saved


@converts("native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> Any:
    y, mean, scale = standardised(x, list(range(-len(shape), 0)), eps)
    return affine(y, weight, bias), mean, scale


@converts("native_group_norm")
def _group_norm(
    call: Call, x: Tensor, weight: Any, bias: Any, batch: Any, channels: Any, _: Any, groups: Any, eps: float
) -> Any:
    y, mean, scale = standardised(
        x.reshape(batch, groups, x.dims[1] // groups, *x.dims[2:]), list(range(2, x.ndim + 1)), eps
    )
    return channelwise(y.reshape(x.dims), weight, bias), mean.reshape(batch, groups), scale.reshape(batch, groups)


@converts("native_layer_norm_backward")
def _layer_norm_backward(
    call: Call, g: Tensor, x: Tensor, shape: Sequence[Any], mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> Any:
    outer, inner = list(range(x.ndim - len(shape))), list(range(-len(shape), 0))
    g, x = cast(g, x.dtype.computed), cast(x, x.dtype.computed)
    normed = call.map(lambda each, centre, factor: (each - centre) * factor, x, mean, scale)
    scaled = affine(g, weight, None)
    d_x = scale * (scaled - build.mean(scaled, inner, True) - normed * build.mean(scaled * normed, inner, True))
    return d_x, build.sum(g * normed, outer), build.sum(g, outer)


def _scores(q: Tensor, k: Tensor, causal: bool, mask: Tensor | None, scale: Any) -> Tensor:
    """In torch's causal mask, the first query meets the first key."""
    scores = scores_of(q, k, scale)
    seen = scores if mask is None else tensor(scores + mask)
    return (
        define("causal", seen.dims, lambda p: fn.where(scalar(p[-1]) <= p[-2], seen.at(p), -math.inf))
        if causal
        else seen
    )


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    if dropout:
        raise Unsupported("it has dropout")
    scores = _scores(q, k, causal, attn_mask, scale)
    y, top, total = attended(scores, v, may_be_empty=attn_mask is not None)
    log_sum = top + fn.log(total)
    return y, (log_sum if attn_mask is None else fn.where(top == -math.inf, 0, log_sum))[..., 0]


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    call: Call,
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    log_sum: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    scores = _scores(q, k, causal, attn_mask, scale)
    weights = Tensor(fn.exp(scores - log_sum[..., None]).stage, q.dtype)
    d_weights, d_v = _gradients(lambda weights, v: weights @ shared(v, q), [weights, v], g)
    d_scores = weights * (d_weights - build.sum(g * y, -1, True))
    return *_gradients(lambda q, k: _scores(q, k, causal, None, scale), [q, k], d_scores), d_v
