"""Sorting and selection, as formulas and recurrences over integer keys.

A sort ranks runs of 64 elements by counting, and then merges them in pairs. In each pass, every 64 results are one
lane, which finds where its part of the two runs starts by a binary search (a "merge path") and then merges in order.
So a pass is linear work, and all its lanes are independent.
"""

from collections.abc import Callable
from typing import Any

from texpr.dsl import functions as fn
from texpr.dsl import shapes, trace
from texpr.dsl.loops import counted_loop
from texpr.dsl.scalar import Scalar, apply, scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, bitcast, define, elementwise, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, I64, DType
from texpr.ir.index import Index
from texpr.operator import op
from texpr.ops.movement import padded, window
from texpr.ops.windows import over

_RUN_BITS = 6
_RUN = 1 << _RUN_BITS
_LONGEST_BITS = 30  # of an axis, so that positions and their sums fit 32 bits
_MOST_ROUNDS = 64  # up to this many of the best are found one after another
_SMALL_BLOCK = 8


def sort_key(value: Scalar, descending: bool = False) -> Scalar:
    """Returns an integer that orders as the value does. All NaNs are equal and largest, and so are 0 and -0."""
    wide = I64 if value.dtype.size == 8 else I32
    if value.dtype.is_float:
        bits = bitcast(value.astype(value.dtype).astype(value.dtype.computed), wide)
        magnitude, infinity = bits & wide.highest, 0x7FF << 52 if wide is I64 else 0xFF << 23
        key = apply("select", magnitude > infinity, infinity + 1, apply("select", bits < 0, -magnitude, magnitude))
    elif value.dtype.kind == "u" and value.dtype.size >= 4:
        key = value.astype(wide) ^ wide.lowest
    else:
        key = value.astype(wide)
    return ~key if descending else key


def clamped(position: Scalar, extent: Index) -> Index:
    """Returns a subscript that is sure to be in range, so that a position which always is needs no check."""
    return size(fn.minimum(fn.maximum(position.astype(I64), 0), extent - 1), "a position")


def choice(condition: Any, a: Any, b: Any) -> Scalar:
    """Evaluates both values, which must be safe. That needs no branch, and so runs in vectors on every target."""
    return apply("select", condition, a, b)


def _in_rows(x: Tensor, axis: int, arrange: Callable[[Tensor], Tensor], descending: bool) -> Tensor:
    """Returns the positions along an axis that `arrange` gives for a matrix of keys, with one row for each line."""
    axis = shapes.axis_number(axis, x.ndim)
    others = [other for other in range(x.ndim) if other != axis]
    length, outer = x.dims[axis], [x.dims[other] for other in others]
    trace.require(ex.compare("le", length, 1 << _LONGEST_BITS), f"{x!r} is too long to sort")
    keys = elementwise("keys", lambda value: sort_key(value, descending), [x])
    order = arrange(keys.transpose([*others, axis]).reshape(ix.product(outer), length))
    shape = [*outer[:axis], order.dims[1], *outer[axis:]]
    return define(
        "order", shape, lambda p: order.at([ix.flat([*p[:axis], *p[axis + 1 :]], outer), p[axis]]).astype(I64)
    )


def taken(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    axis = shapes.axis_number(axis, x.ndim)

    def element(p: Point) -> Scalar:
        return x.at([*p[:axis], clamped(positions.at(p), x.dims[axis]), *p[axis + 1 :]])

    return define("sorted", positions.dims, element)


def _highest(dtype: DType) -> Scalar:
    return scalar(dtype.highest).astype(dtype)


def _by_counting(keys: Tensor) -> Tensor:
    """Returns the order of each column, from how many of its keys come before each."""
    length = keys.dims[0]

    def rank(p: Point) -> Scalar:
        def comes_before(k: Point) -> Scalar:
            other, own = keys.at([k[0], p[1]]), keys.at(p)
            return apply("select", apply("lt", k[0], p[0]), other <= own, other < own).astype(I32)

        return over("sum", [length], comes_before)

    ranks = define("ranks", keys.dims, rank)

    def position(p: Point) -> Scalar:
        wanted = scalar(p[0]).astype(I32)
        return over("sum", [length], lambda k: choice(ranks.at([k[0], p[1]]) == wanted, scalar(k[0]).astype(I32), 0))

    return define("order", keys.dims, position)


def _order(keys: Tensor) -> Tensor:
    """Returns the positions that sort each row of keys, with equal ones in their old order."""
    if trace.proves(_RUN - keys.dims[1]):
        return _by_counting(keys.T).T
    if keys.dtype is I32:
        return _Merger(keys).order()
    low = _order(keys.astype(I32) ^ I32.lowest)
    return taken(low, _order((taken(keys, low, 1) >> 32).astype(I32)), 1)


class _Merger:
    """Sorts rows of 32-bit keys. An item is a key above its position, so no two items of a row are equal.

    Items are held as `[64, lanes]`, and a row takes `chunks` lanes. Neighbouring lanes then write neighbouring items.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys, (self.rows, self.length) = keys, keys.dims
        self.chunks = ix.ceildiv(self.length, _RUN)
        used = self.rows * self.chunks
        self.lanes = used + used // 512  # a few idle ones keep the 64 lines from lying in the same sets of a cache
        self.chunk = define("chunk", [self.lanes], lambda p: scalar(p[0] % ix.maximum(self.chunks, 1)).astype(I32))
        doublings = range(_LONGEST_BITS - _RUN_BITS)
        self.passes = ix.total(ix.minimum(ix.maximum(self.chunks - (1 << bit), 0), 1) for bit in doublings)

    def order(self) -> Tensor:
        (items,) = counted_loop(self._pass, [self._runs()], self.passes, "doubling")

        def position(p: Point) -> Scalar:
            lane = ix.minimum(p[0] * self.chunks + p[1] // _RUN, self.lanes - 1)
            return items.at([p[1] % _RUN, lane]).astype(I32)

        return define("order", self.keys.dims, position)

    def _runs(self) -> Tensor:
        whole = padded(self.keys, [ix.ZERO], [self.chunks * _RUN], _highest(I32)).reshape(self.rows * self.chunks, _RUN)
        keys = padded(whole, [ix.ZERO] * 2, [self.lanes, ix.index(_RUN)], _highest(I32)).T
        order = _by_counting(keys)
        positions = (self.chunk * _RUN + order).astype(I64)
        return tensor(taken(keys, order, 0).astype(I64) << 32 | positions)

    def _pass(self, number: Index, state: list[Tensor]) -> list[Tensor]:
        """Merges each two neighbouring runs, which are `64 << number` long."""

        def item(positions: Tensor) -> Tensor:
            def element(p: Point) -> Scalar:
                at = positions.at(p)
                lane = ((at >> _RUN_BITS) - self.chunk.at(p)).astype(I64) + p[0]
                return state[0].at([clamped(at & _RUN - 1, ix.index(_RUN)), clamped(lane, self.lanes)])

            return define("item", positions.dims, element)

        doublings, total = scalar(number).astype(I32), scalar(self.chunks * _RUN).astype(I32)
        start = (self.chunk >> doublings + 1) << doublings + 1 + _RUN_BITS
        middle = fn.minimum(start + (_RUN << doublings), total)
        end = middle + fn.minimum(_RUN << doublings, total - middle)
        # Wherever a lane starts, its positions in the two runs add up to this.
        both = self.chunk * _RUN + middle

        def halve(_: Index, bounds: list[Tensor]) -> list[Any]:
            low, high = bounds
            probe = (low + high) >> 1
            is_taken = (low < high) & (item(probe) < item(both - 1 - probe))
            return [fn.where(is_taken, probe + 1, low), fn.where(is_taken, high, probe)]

        bounds = [fn.maximum(start, both - end), fn.minimum(self.chunk * _RUN, middle)]
        first, _ = counted_loop(halve, bounds, self.passes + _RUN_BITS, "halving")

        def head(position: Tensor, limit: Tensor) -> Any:
            return fn.where(position < limit, item(position), _highest(I64))

        def merge(step: Index, heads: list[Tensor]) -> list[Any]:
            position, left, right = heads
            takes_left = left < right
            position = position + takes_left.astype(I32)
            other = both + scalar(step + 1).astype(I32) - position
            fresh = head(fn.where(takes_left, position, other), fn.where(takes_left, middle, end))
            heads = [position, fn.where(takes_left, fresh, left), fn.where(takes_left, right, fresh)]
            return [*heads, fn.minimum(left, right)]

        return counted_loop(merge, [first, head(first, middle), head(both - first, end)], ix.index(_RUN), "place")[3:]


def _one_by_one(keys: Tensor, positions: Tensor, count: Index) -> Tensor:
    """Returns the positions of the least keys of each row. Each round finds the first that comes after the last."""
    rows, length = keys.dims

    def find(_: Index, last: list[Tensor]) -> list[Any]:
        def least(p: Point) -> Scalar:
            def term(k: Point) -> Any:
                key, is_later = keys.at([*p, *k]), positions.at([*p, *k]) > last[1].at(p)
                return choice((key > last[0].at(p)) | ((key == last[0].at(p)) & is_later), key, _highest(key.dtype))

            return over("min", [length], term)

        best = define("best", [rows], least)
        passed = fn.where(best == last[0], last[1], -1)

        def first(p: Point) -> Scalar:
            def term(k: Point) -> Any:
                at = positions.at([*p, *k])
                return choice((keys.at([*p, *k]) == best.at(p)) & (at > passed.at(p)), at, _highest(I32))

            return over("min", [length], term)

        return [best, place := define("place", [rows], first), place]

    starts = [
        define("last", [rows], lambda _: scalar(x).astype(kind))
        for x, kind in ((keys.dtype.lowest, keys.dtype), (-1, I32))
    ]
    return counted_loop(find, starts, count, "round")[2].T


def _least(keys: Tensor, count: Index, in_rounds: bool) -> Tensor:
    if in_rounds:
        return _one_by_one(keys, define("positions", keys.dims, lambda p: scalar(p[1]).astype(I32)), count)
    return window(_order(keys), 1, ix.ZERO, count)


def _best(keys: Tensor, count: Index) -> Tensor:
    """Returns the positions of the least keys of each row. They all lie in the blocks whose own least keys are."""
    rows, length = keys.dims
    in_rounds = trace.proves(_MOST_ROUNDS - count)
    width = _RUN if in_rounds else _SMALL_BLOCK
    if trace.proves(4 * width * count - length):
        return _least(keys, count, in_rounds)

    blocks = ix.ceildiv(length, width)
    whole = padded(keys, [ix.ZERO], [blocks * width], _highest(keys.dtype))

    def key(row: Index, at: Index) -> Scalar:
        return whole.at([row, at])

    minima = define(
        "minima", [rows, blocks], lambda p: over("min", [ix.index(width)], lambda k: key(p[0], p[1] * width + k[0]))
    )
    chosen = _least(minima, ix.minimum(count, blocks, trace.current().facts), in_rounds)
    if not in_rounds:  # a sort breaks ties by the order of the candidates
        chosen = taken(chosen, _order(chosen), 1)
    shape = [rows, chosen.dims[1], ix.index(width)]
    candidates = define("candidates", shape, lambda p: key(p[0], clamped(chosen.at(p[:2]), blocks) * width + p[2]))
    positions = define("positions", shape, lambda p: chosen.at(p[:2]) * width + scalar(p[2]).astype(I32))
    candidates, positions = (x.reshape(rows, shape[1] * width) for x in (candidates, positions))
    if in_rounds:
        return _one_by_one(candidates, positions, count)
    order = _order(candidates)
    first = define("first", [rows, count], lambda p: order.at([p[0], ix.minimum(p[1], order.dims[1] - 1)]))
    return taken(positions, first, 1)


@op
def argsort(x: Tensor, axis: int = -1, descending: bool = False) -> Any:
    """The positions that sort an axis. Equal values keep their order in both directions, and NaN is the largest."""
    return _in_rows(tensor(x), axis, _order, bool(descending))


@op
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Any:
    """The values in the order that `argsort` gives."""
    return taken(tensor(x), argsort(tensor(x), axis, descending), axis)


@op
def topk(x: Tensor, k: Any, axis: int = -1, largest: bool = True) -> Any:
    """The `k` largest or smallest values along an axis, best first, and their positions. Of equals the earlier wins."""
    x, count = tensor(x), shapes.extent_of(k, "k")
    length = x.dims[shapes.axis_number(axis, x.ndim)]
    trace.require(ex.compare("le", count, length), f"{x!r} has fewer than {count} to take", InvalidValue)
    positions = _in_rows(x, axis, lambda keys: _best(keys, count), bool(largest))
    return taken(x, positions, axis), positions
