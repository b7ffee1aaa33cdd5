"""Converters for onnxruntime's attention operators and its rotary embedding."""

import math
from typing import Any

from texpr import ops
from texpr.dsl import functions as fn
from texpr.dsl import trace
from texpr.dsl.scalar import apply, scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import I64
from texpr.ir.index import Index
from texpr.onnx.microsoft import DOMAIN
from texpr.onnx.microsoft.layers import plus
from texpr.onnx.node import Node, converts
from texpr.ops.movement import pieces, window
from texpr.ops.transformer import attended, scores_of


def _heads(x: Tensor, count: int) -> Tensor:
    """Turns `[batch, length, heads * size]` into `[batch, heads, length, size]`."""
    if x.ndim != 3 or count < 1:
        raise InvalidValue(f"{x!r} must be [batch, length, width], and have at least one head")
    return x.reshape(*x.dims[:2], count, x.dims[2] // count).transpose(0, 2, 1, 3)


def _merged(x: Tensor) -> Tensor:
    return x.transpose(0, 2, 1, 3).reshape(x.dims[0], x.dims[2], x.dims[1] * x.dims[3])


def _visible(mask: Tensor, scores: Tensor) -> Any:
    """Returns which keys a mask lets through, in a shape that broadcasts against the scores."""
    batch, _, queries, keys = scores.dims
    if mask.ndim == 1:  # where each sequence ends, and perhaps where it starts
        has_starts = ix.equal(mask.dims[0], 2 * batch, trace.current().facts)
        if not has_starts:
            trace.require_equal(mask.dims[0], batch, f"{mask!r} must have a length for each sequence")

        def is_inside(p: Point) -> Any:
            is_before_end = mask.at(p[:1]) > p[3]
            return is_before_end & (mask.at([batch + p[0]]) <= p[3]) if has_starts else is_before_end

        return define("visible", [batch, ix.ONE, ix.ONE, keys], is_inside)
    if mask.ndim == 4:
        return window(window(mask, 2, keys - queries, queries), 3, ix.ZERO, keys) > 0
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def attend(node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> Tensor:
    """Masked keys get a large negative number, as in onnxruntime, so a row with no other key takes them all."""
    scores, fill = scores_of(q, k, node.attribute("scale", 0.0) or None), node.attribute("mask_filter_value", -10000.0)
    if mask is not None:
        scores = scores + fn.where(_visible(mask, scores), 0.0, fill)
    scores = plus(scores, bias)
    if node.attribute("unidirectional", 0):
        lead, seen = scores.dims[3] - scores.dims[2], scores
        scores = define("causal", seen.dims, lambda p: fn.where(scalar(p[3]) <= p[2] + lead, seen.at(p), -math.inf))
    return _merged(attended(scores, v, may_be_empty=False)[0])


def projected_attention(node: Node, qkv: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None) -> Any:
    """Returns the outputs of an attention whose queries, keys and values lie side by side."""
    heads = node.attribute("num_heads")
    widths = [*map(ix.index, node.attribute("qkv_hidden_sizes", ()))] or [qkv.dims[-1] // 3] * 3
    q, k, v = (_heads(x, heads) for x in pieces(qkv, 2, widths))
    if past is not None:
        k, v = (ops.concatenate([past[side], x], 2) for side, x in enumerate((k, v)))
    return attend(node, q, k, v, mask, bias), ops.stack([k, v]) if node.wants(1) else None


@converts("Attention", domain=DOMAIN)
def _attention(node: Node) -> Any:
    node.refuse_inputs_from(6)
    qkv = plus(node.tensor(0) @ node.tensor(1), node.optional(2))
    return projected_attention(node, qkv, node.optional(3), node.optional(4), node.optional(5))


@converts("MultiHeadAttention", domain=DOMAIN)
def _multi_head(node: Node) -> Any:
    node.refuse_inputs_from(8)
    heads, parts = node.attribute("num_heads"), [x for x in map(node.optional, range(3)) if x is not None]
    if parts[-1].ndim == 5:  # [batch, length, heads, 2 or 3, size]
        *parts, packed = parts
        parts += [packed[:, :, :, n].reshape(*packed.dims[:2], -1) for n in range(3 - len(parts))]
    if len(parts) != 3 or node.wants(3):
        raise Unsupported("it needs a query, a key and a value, and cannot give its scores")
    if node.has(3):
        widths = [x.dims[2] if x.ndim == 3 else x.dims[1] * x.dims[3] for x in parts]
        parts = [x + bias if x.ndim == 3 else x for x, bias in zip(parts, pieces(node.tensor(3), 0, widths))]
    q, k, v = (x if x.ndim == 4 else _heads(x, heads) for x in parts)
    if node.has(6):
        k, v = (ops.concatenate([node.tensor(position), x], 2) for position, x in ((6, k), (7, v)))
    return attend(node, q, k, v, node.optional(4), node.optional(5)), k, v


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool, width: Index | None) -> Tensor:
    """Rotates the first `width` elements of each head, or as many as the tables have angles for."""
    width = width or 2 * cos.dims[-1]
    cos, sin = (window(table, 1, ix.ZERO, width // 2) for table in (cos, sin))
    turned = ops.rope(window(x, 3, ix.ZERO, width), cos, sin, positions, interleaved)
    return tensor(
        turned if width is x.dims[3] else ops.concatenate([turned, window(x, 3, width, x.dims[3] - width)], 3)
    )


def _positions(given: Tensor, length: Index) -> Tensor:
    """One number is the position of the first token."""
    return given if given.ndim == 2 else tensor(given.reshape(()) + ops.arange(length))


@converts("RotaryEmbedding", domain=DOMAIN)
def _rotary(node: Node) -> Any:
    x, cos, width = node.tensor(0), node.tensor(2), node.attribute("rotary_embedding_dim", 0)
    if x.ndim == 3:
        heads = node.attribute("num_heads", 0) or (x.dims[2] // (2 * cos.dims[-1])).const
        if heads is None:
            raise Unsupported("it needs num_heads, or a fixed width")
        x = _heads(x, heads)
    node.attribute("num_heads", 0)
    places, is_interleaved = _positions(node.tensor(1), x.dims[2]), bool(node.attribute("interleaved", 0))
    y = _rotated(x, cos, node.tensor(3), places, is_interleaved, ix.index(width) if width else None)
    return _merged(y) if len(node.value(0).dims) == 3 else y


def _present(past: Tensor | None, new: Tensor, starts: Tensor, length: Index) -> Tensor:
    """Returns the cache with the new rows of each sequence after its old ones, and zeros after those."""

    def element(p: Point) -> Any:
        row = scalar(p[2]) - starts.at(p[:1])
        fresh = apply("branch", (row >= 0) & (row < new.dims[2]), new.at([*p[:2], size(row, "a row"), p[3]]), 0)
        return (
            fresh if past is None else apply("branch", (row < 0) & apply("lt", p[2], past.dims[2]), past.at(p), fresh)
        )

    return define("present", [*new.dims[:2], length, new.dims[3]], element)


@converts("GroupQueryAttention", domain=DOMAIN)
def _grouped(node: Node) -> Any:
    node.refuse_inputs_from(12)
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if node.has(1):
        parts = [node.tensor(position) for position in range(3)]
    else:
        width = node.tensor(0).dims[2] // (heads + 2 * shared)
        parts = pieces(node.tensor(0), 2, [width * count for count in (heads, shared, shared)])
    q, k, v = (_heads(x, count) for x, count in zip(parts, (heads, shared, shared)))
    (total,) = node.sizes(6, "total length", asks=False)
    # A first prompt may be padded at its end, and then starts at 0 however short it is.
    ends, length, past = node.tensor(5).reshape(-1).astype(I64) + 1, q.dims[2], node.optional(3)
    starts = fn.where(apply("eq", length, total), 0, fn.maximum(ends - length, 0))
    places = starts[:, None] + ops.arange(length)
    is_interleaved = bool(node.attribute("rotary_interleaved", 0))
    if node.attribute("do_rotary", 0):
        turns = node.tensor(9) if node.has(9) else places
        q, k = (_rotated(x, node.tensor(7), node.tensor(8), turns, is_interleaved, None) for x in (q, k))
    room = total if past is None else ix.maximum(total, past.dims[2], trace.current().facts)
    keys, values = _present(past, k, starts, room), _present(node.optional(4), v, starts, room)
    scores = scores_of(q, window(keys, 2, ix.ZERO, total), node.attribute("scale", 0.0) or None)
    if cap := node.attribute("softcap", 0.0):
        scores = cap * fn.tanh(scores / cap)
    biased, reach = plus(scores, node.optional(10)), node.attribute("local_window_size", -1)

    def masked(p: Point) -> Any:
        behind = starts.at(p[:1]) + p[2] - p[3]
        return fn.where((behind >= 0) & (behind < reach) if reach >= 0 else behind >= 0, biased.at(p), -math.inf)

    scores = define("causal", scores.dims, masked)
    y = attended(scores, window(values, 2, ix.ZERO, total), may_be_empty=False)[0]
    if node.attribute("smooth_softmax", 0) > 0 or node.has(11):  # one more key, whose value is 0
        sink = node.tensor(11)[:, None, None] if node.has(11) else 0
        y = y * fn.sigmoid(ops.logsumexp(scores, -1, True) - sink)
    return _merged(y), keys, values
