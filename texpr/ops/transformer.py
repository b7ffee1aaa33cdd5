"""Attention and rotary position embedding, on `[..., heads, length, head size]`."""

import math
from typing import Any

from texpr.dsl import build, shapes, trace
from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F32, F64
from texpr.operator import op
from texpr.ops.indexing import take
from texpr.ops.movement import window


def _for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Neighbouring query heads share a head of `x`."""
    if min(x.ndim, q.ndim) < 3 or ix.ONE in (x.dims[-3], q.dims[-3]) or x.dims[-3] is q.dims[-3]:
        return x
    reason = f"the heads of {q!r} must be a multiple of those of {x!r}"
    trace.require(ex.compare("lt", 0, x.dims[-3]), reason)
    trace.require(ex.compare("eq", q.dims[-3] % x.dims[-3], 0), reason)
    group, shape = q.dims[-3] // x.dims[-3], [*x.dims[:-3], q.dims[-3], *x.dims[-2:]]
    return define(x.stage.name, shape, lambda p: x.at([*p[:-3], p[-3] // group, *p[-2:]]))


@op
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False, scale: float | None = None
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v`. A bool mask keeps where it is true, and a row with no key gives 0."""
    q, k, v = map(tensor, (q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise InvalidValue(f"{q!r}, {k!r} and {v!r} must each end in a length and a head size")
    k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    scores = q @ k.transpose(*range(k.ndim - 2), -1, -2) * (fn.rsqrt(q.dims[-1]) if scale is None else scale)
    if mask is not None:
        scores = fn.where(mask, scores, -math.inf) if tensor(mask).dtype is BOOL else scores + mask
    if causal:  # the last query meets the last key
        lead, visible = scores.dims[-1] - scores.dims[-2], scores
        scores = define(
            "causal", scores.dims, lambda p: fn.where(scalar(p[-1]) <= p[-2] + lead, visible.at(p), -math.inf)
        )
    top = build.max(scores, -1, keepdims=True)
    weights = fn.exp(scores - top)
    y = weights / build.sum(weights, -1, keepdims=True) @ v
    y = y if mask is None and not causal else fn.where(top == -math.inf, 0, y)
    return Tensor(y.stage, v.dtype) if v.dtype.computed is y.dtype else y


@op
def rope(
    x: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    base: float = 10000.0,
) -> Any:
    """Rotates pairs of each head: its two halves, or with `interleaved` its neighbours.

    `cos` and `sin` have a row for each position, and a column for each pair or for each element. Without them, pair
    `j` turns by `position * base ** (-2 * j / size)`. `positions` is `[length]` or `[batch, length]`, or counts from 0.
    """
    x = tensor(x)
    if x.ndim < 2 or (cos is None) != (sin is None):
        raise InvalidValue(f"rope takes both cos and sin or neither, and {x!r} must end in a length and a head size")
    (length, size), half = x.dims[-2:], x.dims[-1] // 2
    trace.require_equal(size % 2, ix.ZERO, f"the head size of {x!r} must be even")
    if positions is not None and (positions := tensor(positions)).ndim == 2 and x.ndim > 3:
        positions = positions[(slice(None), *[None] * (x.ndim - 3), ...)]
    tables = [] if cos is None else [_rows(tensor(table), positions, length) for table in (cos, sin)]
    places = define("positions", [length], lambda p: p[0]) if positions is None else tensor(positions)
    outer = shapes.broadcast([x.dims[:-1], *([t.dims[:-1] for t in tables] or [places.dims])])
    for width in (table.dims[-1] for table in tables):
        fits = ex.op("or", ex.compare("eq", width, half), ex.compare("eq", width, size))
        trace.require(fits, f"cos and sin need a column for each pair or each element of {x!r}")

    def read(t: Tensor, point: Point, pair: ix.Index, side: ix.Index) -> Scalar:
        is_full = ix.ONE if t is x else ix.minimum(t.dims[-1] - half, 1)
        column = pair + is_full * (pair + side if interleaved else side * half)
        return t.at([*shapes.broadcast_point(point, outer, t.dims[:-1]), column])

    def element(p: Point) -> Any:
        pair, side = ix.divide(p[-1], ix.index(2)) if interleaved else ix.divide(p[-1], half)[::-1]
        rate = fn.exp(scalar(pair).astype(F64 if x.dtype is F64 else F32) * (-math.log(base) / scalar(half)))
        angle = None if tables else places.broadcast_at(p[:-1], outer) * rate
        c, s = [read(table, p[:-1], pair, side) for table in tables] or [fn.cos(angle), fn.sin(angle)]
        other = read(x, p[:-1], pair, 1 - side)
        turned = read(x, p[:-1], pair, side) * c + apply("select", scalar(side) == 0, -other, other) * s
        return Scalar(turned.expr, x.dtype) if x.dtype.computed is turned.expr.dtype else turned

    return define("rope", [*outer, 2 * half], element)


def _rows(table: Tensor, positions: Tensor | None, length: ix.Index) -> Tensor:
    if table.ndim < 2:
        raise InvalidValue(f"{table!r} must have a row for each position")
    if positions is not None:
        return tensor(take(table.reshape(table.dims[-2:]), positions, 0))
    trace.require(ex.compare("le", length, table.dims[-2]), f"{table!r} has too few rows for {length} positions")
    return window(table, table.ndim - 2, ix.ZERO, length)
