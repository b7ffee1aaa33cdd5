"""Attention and rotary position embedding, on `[..., heads, length, head size]`."""

import math
from collections.abc import Callable
from typing import Any

from texpr.dsl import build, shapes, trace
from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar, apply, scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidType, InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F32, F64, I64
from texpr.operator import op
from texpr.ops.indexing import take
from texpr.ops.movement import broadcast_to, window
from texpr.ops.windows import over


def _for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Returns `x` with a head for each head of `q`. Neighbouring query heads share one."""
    if x.dims[-3] is q.dims[-3]:
        return x
    reason = f"the heads of {q!r} must be a multiple of those of {x!r}"
    trace.require(ex.compare("lt", 0, x.dims[-3]), reason)
    trace.require(ex.compare("eq", q.dims[-3] % x.dims[-3], 0), reason)
    group, shape = q.dims[-3] // x.dims[-3], [*x.dims[:-3], q.dims[-3], *x.dims[-2:]]
    return define(x.stage.name, shape, lambda p: x.at([*p[:-3], p[-3] // group, *p[-2:]]))


def shared(x: Tensor, q: Tensor) -> Tensor:
    """A single head, or none, broadcasts in the products."""
    return _for_each_query_head(x, q) if min(x.ndim, q.ndim) > 2 and ix.ONE not in (x.dims[-3], q.dims[-3]) else x


def scores_of(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    k = shared(k, q)
    scores = q @ k.transpose(*range(k.ndim - 2), -1, -2) * (fn.rsqrt(q.dims[-1]) if scale is None else scale)
    return tensor(scores)


def attended(scores: Tensor, v: Tensor, may_be_empty: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the values weighted by the softmax of the scores, and that softmax's maximum and divisor.

    A row that `may_be_empty` of keys gives 0 if it is.
    """
    top = build.max(scores, -1, keepdims=True)
    weights = fn.exp(scores - top)
    total = build.sum(weights, -1, keepdims=True)
    y = weights / total @ shared(v, scores)
    y = fn.where(top == -math.inf, 0, y) if may_be_empty else y
    return Tensor(y.stage, v.dtype) if v.dtype.computed is y.dtype else tensor(y), top, total


@op
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False, scale: float | None = None
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v`. A bool mask keeps where it is true, and a row with no key gives 0."""
    q, k, v = map(tensor, (q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise InvalidValue(f"{q!r}, {k!r} and {v!r} must each end in a length and a head size")
    k, v = shared(k, q), shared(v, q)
    scores = scores_of(q, k, scale)
    if mask is not None:
        scores = fn.where(mask, scores, -math.inf) if tensor(mask).dtype is BOOL else scores + mask
    lead, visible = scores.dims[-1] - scores.dims[-2], scores
    if causal:  # the last query meets the last key
        scores = define(
            "causal", scores.dims, lambda p: fn.where(scalar(p[-1]) <= p[-2] + lead, visible.at(p), -math.inf)
        )
    # A test for empty rows is nearly free in the forward pass, but masks every operand of the backward pass.
    has_keys = not causal or (trace.current().is_differentiated and trace.proves(lead))
    return attended(scores, v, may_be_empty=mask is not None or not has_keys)[0]


def _appended(cache: Tensor, new: Tensor, position: Callable[[Any], Any]) -> Tensor:
    for axis in (0, 1, 3):
        trace.require_equal(cache.dims[axis], new.dims[axis], f"{new!r} does not fit the cache {cache!r}")
    with trace.at(f"{trace.location()}: the KV cache is full, or a position is negative", trace.current().stage_name):
        return build.scatter(
            cache, new, lambda b, h, s, d: (b, h, apply("select", position(b) < 0, cache.dims[2], position(b) + s), d)
        )


@op
def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor, scale: float | None = None
) -> Any:
    """Appends `k` and `v` to the caches at `position`, and attends causally.

    `position` is one number, or one for each batch entry. Returns the result and the two caches.
    Rows beyond the new ones are never read.
    """
    q, k, v, keys, values, position = map(tensor, (q, k, v, keys, values, position))
    if any(x.ndim != 4 for x in (q, k, v, keys, values)) or position.ndim > 1:
        raise InvalidValue("q, k, v and the caches must be [batch, heads, length, head size], and position [batch]")
    if not position.dtype.is_int:
        raise InvalidType(f"the position {position!r} must hold integers")
    for x, axis in [(k, 0), (k, 2), (k, 3), (v, 0), (v, 2)]:
        trace.require_equal(q.dims[axis], x.dims[axis], f"{q!r}, {k!r} and {v!r} do not fit each other")
    capacity = trace.require_equal(keys.dims[2], values.dims[2], f"{keys!r} and {values!r} differ in capacity")
    starts = tensor(broadcast_to(position.astype(I64), q.dims[:1]))  # a narrower type would wrap within the cache
    keys, values = (_appended(cache, new, lambda b: starts[b]) for cache, new in ((keys, k), (values, v)))
    all_keys, all_values = (_for_each_query_head(cache, q) for cache in (keys, values))
    factor = fn.rsqrt(q.dims[3]) if scale is None else scale

    def seen(p: Point) -> ix.Index:
        return ix.minimum(size(starts.at(p[:1]), "a position") + p[2] + 1, capacity)

    def row(name: str, formula: Callable[[Point], Any]) -> Tensor:
        return define(
            name, [*q.dims[:3], capacity], lambda p: apply("branch", apply("lt", p[3], seen(p)), formula(p), 0)
        )

    def along(combine: str, p: Point, term: Callable[[ix.Index], Scalar]) -> Scalar:
        return over(combine, [seen(p)], lambda t: term(t[0]))

    def score(p: Point) -> Any:
        return over("sum", q.dims[3:], lambda d: q.at([*p[:3], *d]) * all_keys.at([*p[:2], p[3], *d])) * factor

    scores = row("scores", score)
    top = define("top", q.dims[:3], lambda p: along("max", p, lambda t: scores.at([*p, t])))
    weights = row("weights", lambda p: fn.exp(scores.at(p) - top.at(p[:3])))
    total = define("total", q.dims[:3], lambda p: along("sum", p, lambda t: weights.at([*p, t])))

    def element(p: Point) -> Any:
        y = along("sum", p, lambda t: weights.at([*p[:3], t]) * all_values.at([*p[:2], t, p[3]])) / total.at(p[:3])
        return Scalar(y.expr, q.dtype) if q.dtype.computed is y.expr.dtype else y

    return define("attention", [*q.dims[:3], values.dims[3]], element), keys, values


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
    (length, width), half = x.dims[-2:], x.dims[-1] // 2
    trace.require_equal(width % 2, ix.ZERO, f"the head size of {x!r} must be even")
    if positions is not None and (positions := tensor(positions)).ndim == 2 and x.ndim > 3:
        positions = positions[(slice(None), *[None] * (x.ndim - 3), ...)]
    tables = [] if cos is None else [_rows(tensor(table), positions, length) for table in (cos, sin)]
    places = define("positions", [length], lambda p: p[0]) if positions is None else tensor(positions)
    outer = shapes.broadcast([x.dims[:-1], *([t.dims[:-1] for t in tables] or [places.dims])])
    for columns in (table.dims[-1] for table in tables):
        fits = ex.op("or", ex.compare("eq", columns, half), ex.compare("eq", columns, width))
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
