"""Turns a model's arithmetic on the dims into indices, which shapes are made of.

Folding keeps that arithmetic as the model wrote it, so it is exact where it is used as data. Where it becomes a size:

- An integer becomes an index, and a bool becomes an index that is 0 or 1.
- A float becomes a ratio of two indices, as if nothing were rounded. Wherever it turns into an integer or a bool, the
  result is checked against the model's own arithmetic, as is an i32, which may wrap.
- What has no such formula, such as a square root, is evaluated for the call, and each value gets a compilation.
- What reads data becomes a size from data.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from texpr.dsl import trace
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import limits, primitives
from texpr.ir.dtypes import BOOL, I32, I64, U64, DType
from texpr.ir.expr import Apply, Const, Expr, IndexValue, Load
from texpr.ir.index import Facts, Index
from texpr.onnx.decisions import Decisions, holds_when_large

_ENDLESS = 1 << 62  # no formula reaches a constant like this, which exporters write for "no limit"
# How far a formula may outgrow the sizes that it is computed from.
_BULKIEST = 200  # floordiv, mod, min and max atoms
_GROWTH = 8  # copies of the bulkiest size
_DEEPEST = 24


class Ratio(NamedTuple):
    top: Index
    bottom: Index = ix.ONE  # positive


def sizes_of(items: Sequence[Expr], decisions: Decisions, what: str, signed: bool = False) -> list[Index]:
    """Returns an index for each number. A float is truncated.

    A size such as `(n - 4) / 2` rounds toward zero, so its formula has two cases, and no later shape would simplify.
    Unless negative sizes are expected (`signed`), the case that only small dims reach is left to another compilation.
    """
    sizes = []
    for item in items:
        if ex.contains(item := ex.cast(item, I64), Load):
            sizes.append(decisions.data_size(item) - (decisions.data_size(ex.op("neg", item)) if signed else 0))
            continue
        converter = _Converter(decisions, what)
        sizes.append(converter.size(item))
        for x in converter.sign_tests if not signed and not trace.proves(sizes[-1]) else ():
            if holds_when_large(x) and not decisions.needs_the_run(ex.value_of(x)):
                decisions.holds(ex.compare("le", 0, x), what, usual=True)
    return [ix.substitute(size, {}, _facts()) for size in sizes]


def condition_of(item: Expr, decisions: Decisions, what: str) -> Expr:
    """Returns a bool with its integers as indices, so that the prover can decide it and learn from it."""
    converter = _Converter(decisions, what)
    if any(node.dtype.is_float for node in ex.walk(item)) or (flag := converter.ratio(item)) is None:
        return ex.cast(item, BOOL)
    if flag.top.const is not None:
        return ex.const(flag.top.const, BOOL)
    return ex.cast(converter.on_indices(item), BOOL)


def ratio_of(item: Expr, decisions: Decisions, what: str) -> Ratio | None:
    """Returns the value that a float would have without rounding, if that has a formula."""
    return _Converter(decisions, what).ratio(item)


def _facts() -> Facts:
    return trace.current().facts


def _min(a: ix.IndexLike, b: ix.IndexLike) -> Index:
    return ix.minimum(a, b, _facts())


def _max(a: ix.IndexLike, b: ix.IndexLike) -> Index:
    return ix.maximum(a, b, _facts())


def _floor(a: Index, b: Index) -> Index:
    return ix.divide(a, b, _facts())[0]


def _abs(x: Index) -> Index:
    return _max(x, 0) + _max(-x, 0)  # unlike max(x, -x), the prover sees that this is never negative


def _step(x: Index) -> Index:
    """Returns 1 where `x >= 0`, and 0 elsewhere."""
    return _max(_min(x + 1, 1), 0)


def _is_far_from_overflow(x: Index) -> bool:
    if x.const is not None:
        return True
    inner = (coefficient for call in x.calls() for _, coefficient in (*call.a.terms, *call.b.terms))
    return all(abs(c) < limits.COEFFICIENT for _, c in x.terms) and all(abs(c) < _ENDLESS for c in inner)


def _fraction(value: float, dtype: DType) -> Ratio | None:
    """Returns the simplest ratio that rounds to a constant, such as 7 / 10 for 0.7."""
    if not math.isfinite(value):
        return None
    for bits in range(25):
        near = Fraction(value).limit_denominator(1 << bits)
        if np.array(float(near), dtype.numpy) == value:
            break
    return Ratio(ix.index(near.numerator), ix.index(near.denominator))


def _reduced(top: Index, bottom: Index) -> Ratio:
    if bottom is ix.ONE:
        return Ratio(top)
    whole, rest = ix.divide(top, bottom)
    if rest is ix.ZERO:
        return Ratio(whole)
    common = math.gcd(*(coefficient for _, coefficient in (*top.terms, *bottom.terms)))
    return Ratio(top // common, bottom // common)


def _rounded(op: str, x: Ratio) -> Index:
    top, bottom = x
    if op == "floor" or bottom is ix.ONE:
        return _floor(top, bottom)
    if op == "ceil":
        return _floor(top + bottom - 1, bottom)
    if op == "trunc":
        return _floor(_max(top, 0), bottom) - _floor(_max(-top, 0), bottom)
    if (bottom.const or 0) % 2:  # it is never halfway
        return _floor(2 * top + bottom, 2 * bottom)
    # Ties go to even: floor((x + 1/2) / 2) + ceil((x - 1/2) / 2).
    return _floor(2 * top + bottom, 4 * bottom) + _floor(2 * top + 3 * bottom - 1, 4 * bottom)


def _wrapped(x: Index, dtype: DType) -> Index:
    lowest = int(dtype.lowest)
    return ix.divide(x - lowest, ix.index(1 << 8 * dtype.size), _facts())[1] + lowest


def _compared(op: str, a: Index, b: Index) -> Index:
    if op in ("lt", "le"):
        return _step(b - a - (op == "lt"))
    differs = _min(_abs(a - b), 1)
    return differs if op == "ne" else 1 - differs


class _Converter:
    def __init__(self, decisions: Decisions, what: str) -> None:
        self.decisions, self.what = decisions, what
        self.ratios: dict[Expr, Ratio | None] = {}
        self.plain: dict[Expr, Expr] = {}  # each integer and bool in terms of its index, which keeps guards short
        self.sign_tests: list[Index] = []  # the indices that are rounded or compared by their sign
        self.bulk = self.depth = 0  # the most of any size that the arithmetic starts from

    def size(self, root: Expr) -> Index:
        found = self.ratio(root)
        return self._valued(root) if found is None else found.top

    def _valued(self, e: Expr) -> Index:
        """Returns an integer that has no formula: as a number for this call, or else as a size that the run finds."""
        if not self.decisions.needs_the_run(e):
            return ix.index(self.decisions.value(e, self.what))
        return self.decisions.data_size(e := ex.cast(e, I64)) - self.decisions.data_size(ex.op("neg", e))

    def ratio(self, root: Expr) -> Ratio | None:
        for node in ex.walk(root, done=self.ratios):
            if isinstance(node, IndexValue):
                self.bulk, self.depth = max(self.bulk, node.index.bulk), max(self.depth, node.index.depth)
            found = self._formula(node)
            found = found if found is not None and all(map(self._is_manageable, found)) else None
            if isinstance(node, Apply) and not node.dtype.is_float:
                found = self._checked(node, found)
            self.ratios[node] = found
        return self.ratios[root]

    def on_indices(self, condition: Expr) -> Expr:
        """Returns a condition with each comparison of integers done on their indices."""
        comparisons: dict[Expr, Expr] = {}
        for node in ex.walk(condition):
            if isinstance(node, Apply) and node.op in primitives.COMPARISONS and node.args[0].dtype.is_int:
                x, y = (self.ratios[arg] for arg in node.args)
                if x is not None and y is not None and node.args[0].dtype is not U64:
                    comparisons[node] = ex.compare(node.op, x.top, y.top)
        return ex.replace(condition, comparisons)

    def _is_manageable(self, x: Index) -> bool:
        """Returns whether the arithmetic has left a formula short enough for the prover, and far from overflowing."""
        is_short = x.bulk <= _BULKIEST + _GROWTH * self.bulk and x.depth <= _DEEPEST + self.depth
        return is_short and _is_far_from_overflow(x)

    def _checked(self, node: Apply, found: Ratio | None) -> Ratio | None:
        """Returns the true value of an integer or a bool, given the one that unbounded, exact arithmetic gives."""
        dtype, size = node.dtype, found and found.top
        if node.args[0].dtype.is_float:
            exact = ex.replace(node, self.plain)
            if size is None or abs(size.const or 0) >= limits.COEFFICIENT:
                size = self._valued(exact)
            else:
                size = self.decisions.corrected(size, exact, self.what)
        elif size is None:
            return None
        elif size.const is not None and dtype is not BOOL:
            size = _wrapped(size, dtype)
        elif dtype is I32:
            size = self.decisions.corrected(size, ex.cast(ex.value_of(size), I32), self.what)
        elif dtype is U64:
            size = size if trace.proves(size) else None
        elif dtype not in (I64, BOOL):
            size = _wrapped(size, dtype)
        if size is None or not self._is_manageable(size) or (size.const or 0) > I64.highest:
            return None
        self.plain[node] = ex.cast(ex.value_of(size), dtype)
        return Ratio(size)

    def _formula(self, node: Expr) -> Ratio | None:
        if isinstance(node, Const):
            return _fraction(node.value, node.dtype) if node.dtype.is_float else Ratio(ix.index(int(node.value)))
        if isinstance(node, IndexValue):
            return None if node.index.data else Ratio(node.index)
        if not isinstance(node, Apply):
            return None
        if node.op in ("select", "branch"):
            return self._chosen(*node.args)
        if node.op in ("min", "max", *primitives.COMPARISONS) and (found := self._against_endless(node)) is not None:
            return found
        operands = [found for arg in node.args if (found := self.ratios[arg]) is not None]
        if len(operands) < len(node.args):
            return None
        if node.op == "cast":
            return self._cast(operands[0], node.dtype)
        if node.args[0].dtype is BOOL:
            a, b = operands[0].top, operands[-1].top
            logic = {"and": _min(a, b), "or": _max(a, b), "xor": _abs(a - b), "not": 1 - a}
            return Ratio(logic[node.op]) if node.op in logic else None
        return self._unary(node.op, *operands) if len(operands) == 1 else self._binary(node.op, *operands[:2])

    def _against_endless(self, node: Apply) -> Ratio | None:
        """Decides a comparison of a size with an infinity or a constant near 2^63, by taking the size for 0."""
        endless = [isinstance(arg, Const) and abs(arg.value) >= _ENDLESS for arg in node.args]
        if endless.count(True) != 1:
            return None
        size = self.ratios[node.args[endless.index(False)]]
        if size is None or abs(size.top.const or 0) >= limits.COEFFICIENT:
            return None
        zero = ex.const(0, node.args[0].dtype)
        result = ex.op(node.op, *(arg if is_endless else zero for arg, is_endless in zip(node.args, endless)))
        return size if result is zero else self._formula(result)

    def _cast(self, x: Ratio, dtype: DType) -> Ratio | None:
        if dtype is BOOL:
            return Ratio(_compared("ne", x.top, ix.ZERO))
        return x if dtype.is_float else self._unary("trunc", x)

    def _unary(self, op: str, x: Ratio) -> Ratio | None:
        if op in ("trunc", "round") and x.bottom is not ix.ONE:
            self.sign_tests.append(x.top)
        if op in ("floor", "ceil", "trunc", "round"):
            return Ratio(_rounded(op, x))
        if op == "abs":
            return Ratio(_abs(x.top), x.bottom)
        return {"neg": Ratio(-x.top, x.bottom), "not": Ratio(-1 - x.top)}.get(op)

    def _binary(self, op: str, x: Ratio, y: Ratio) -> Ratio | None:
        if op == "mul":
            return _reduced(x.top * y.top, x.bottom * y.bottom)
        if op == "div":
            for sign in (1, -1) if holds_when_large(y.top) else (-1, 1):
                if self.decisions.holds(ex.compare("lt", 0, y.top * sign), self.what, usual=True):
                    return _reduced(x.top * y.bottom * sign, x.bottom * y.top * sign)
            return None
        if op in ("shl", "shr", "pow"):
            count = y.top.const if y.bottom is ix.ONE else None
            if count is None or not 0 <= count <= (8 if op == "pow" else 31):
                return None
            if op == "pow":
                return Ratio(ix.product([x.top] * count), ix.product([x.bottom] * count))
            return Ratio(x.top * (1 << count) if op == "shl" else _floor(x.top, ix.index(1 << count)))
        a, b, bottom = _on_one_denominator(x, y)
        if op in primitives.COMPARISONS:
            self.sign_tests += [a] * (op == "lt" and b is ix.ZERO)
            return Ratio(_compared(op, a, b))
        if op in ("floordiv", "mod", "fmod") and max(abs(a.const or 0), abs(b.const or 0)) >= limits.COEFFICIENT:
            return None
        if op == "floordiv":
            return Ratio(_floor(a, b))
        if op == "fmod":
            self.sign_tests.append(a)
            above, below = (ix.divide(_max(part, 0), _abs(b), _facts())[1] for part in (a, -a))
            return _reduced(above - below, bottom)
        if op in ("mod", "min", "max"):
            return _reduced(ix.call("%" if op == "mod" else op, a, b, _facts()), bottom)
        return _reduced(a + b if op == "add" else a - b, bottom) if op in ("add", "sub") else None

    def _chosen(self, condition: Expr, yes: Expr, no: Expr) -> Ratio | None:
        flag, x, y = (self.ratios[e] for e in (condition, yes, no))
        if flag is not None and flag.top.const is not None:
            return x if flag.top.const else y
        if flag is not None and x is not None and y is not None:
            a, b, bottom = _on_one_denominator(x, y)
            # A choice of the larger or the smaller of two sizes is the usual kind, and the prover knows those.
            when, unless = (_facts() + ex.facts_of(self.on_indices(condition), holds) for holds in (True, False))
            if ix.nonneg(a - b, when) and ix.nonneg(b - a, unless):
                top = _abs(a) if a is -b else _max(a, b)
            elif ix.nonneg(b - a, when) and ix.nonneg(a - b, unless):
                top = _min(a, b)
            else:
                top = b + flag.top * (a - b)
            if self._is_manageable(top) and max(abs(a.const or 0), abs(b.const or 0)) < limits.COEFFICIENT:
                return _reduced(top, bottom)
        if x is None and y is None:
            return None
        return x if self.decisions.holds(condition, self.what) else y


def _on_one_denominator(x: Ratio, y: Ratio) -> tuple[Index, Index, Index]:
    if x.bottom is y.bottom:
        return x.top, y.top, x.bottom
    return x.top * y.bottom, y.top * x.bottom, x.bottom * y.bottom
