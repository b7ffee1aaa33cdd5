"""Indices as values. What varies within a tile fits 32 bits, and the rest is one scalar for all of its lanes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I32, I64
from texpr.ir.expr import Apply, Expr, IndexValue, Stage
from texpr.ir.index import Call, Data, Index, Var
from texpr.ir.values import Range, integer_range
from texpr.targets.bang.integers import ZERO, Integers, exponent_of, on_words, word

_NEAR = 1 << 28  # a few lanes of this size add up without overflow
_FAR = 1 << 30  # a difference of bases that no such lanes make up for
_HUGE = 1 << 60  # beyond any index


@dataclass(frozen=True)
class Offset:
    """An i64 that is `lanes + base`, where the lanes are an i32 from `low` to `high`, and the base does not vary."""

    lanes: Expr
    low: int
    high: int
    base: Index = ix.ZERO

    def is_within(self, limit: int) -> bool:
        return -limit <= self.low and self.high < limit

    @property
    def whole(self) -> "Offset | None":
        """Returns this offset with its base added into the lanes, or None unless that surely fits an i32."""
        if (shift := self.base.const) is None:
            return None
        return _checked(Offset(on_words("add", self.lanes, shift), self.low + shift, self.high + shift))

    def scaled(self, factor: int) -> "Offset":
        low, high = sorted((self.low * factor, self.high * factor))
        return Offset(on_words("mul", self.lanes, factor), low, high, self.base * factor)

    def plus(self, other: "Offset") -> "Offset":
        lanes = on_words("add", self.lanes, other.lanes)
        return Offset(lanes, self.low + other.low, self.high + other.high, self.base + other.base)

    def minus(self, other: "Offset") -> "Offset":
        lanes = on_words("sub", self.lanes, other.lanes)
        return Offset(lanes, self.low - other.high, self.high - other.low, self.base - other.base)


def _checked(found: Offset | None) -> Offset | None:
    """Refuses lanes that may not fit, and a base that may wrap. The data in a base has at most 32 bits."""
    if found is None or not found.is_within(1 << 31):
        return None
    sizes = (abs(factor) << 32 * any(atom.data for atom in monomial) for monomial, factor in found.base.terms)
    return found if sum(sizes) < _HUGE else None


def _scalar(base: Index) -> Offset:
    return Offset(ZERO, 0, 0, base)


def _clamped(e: Expr, low: float, high: float) -> Expr:
    return ex.op("min", ex.op("max", e, ex.const(low, I64)), ex.const(high, I64))


def _word(x: Index) -> Expr:
    return word(ex.value_of(x))


class Offsets:
    """Finds the offsets of the i64 values over one tile.

    `extents` bounds each of its axes, and `expanded` spells an index so that its constant factors show.
    """

    def __init__(self, extents: Mapping[Var, int], expanded: Callable[[Index], Index]) -> None:
        self.extents, self.expanded = extents, expanded
        self.integers = Integers(self.varies, self.range_of)
        self.found: dict[Expr, Offset | None] = {}

    def varies(self, value: Expr | Index | ix.Atom) -> bool:
        return not value.free.isdisjoint(self.extents)

    def range_of(self, e: Expr) -> Range:
        """Returns bounds on an integer, which take the indices in it into account."""
        indices: dict[Expr, Expr] = {}
        for node in ex.walk(e, scopes=False):
            if isinstance(node, IndexValue) and (found := self.of(node)) and (whole := found.whole):
                unknown = ex.load(Stage("index", I64, ()), ())
                indices[node] = _clamped(unknown, whole.low, whole.high)
        return integer_range(ex.replace(e, indices))

    def of(self, root: Expr) -> Offset | None:
        """Returns an i64 as an offset, or None if its lanes may be too far apart."""
        for node in ex.walk(root, scopes=False, done=self.found):
            self.found[node] = _checked(self._of(node)) if node.dtype is I64 else None
        return self.found[root]

    def _of(self, e: Expr) -> Offset | None:
        if isinstance(e, IndexValue):
            return self.of_index(e.index)
        if not self.varies(e):
            low, high = integer_range(e)
            return _scalar(ex.index_of(e)) if max(-low, high) <= 1 << 32 else None
        if not isinstance(e, Apply):
            return None
        if e.op == "cast":
            source = e.args[0]
            return None if source.dtype.is_float else Offset(word(source), *integer_range(source))
        a, b = self.found[e.args[-min(len(e.args), 2)]], self.found[e.args[-1]]
        if a is None or b is None:
            return None
        if e.op == "select":
            a, b = a.whole, b.whole
            lanes = a and b and ex.op("select", e.args[0], a.lanes, b.lanes)
            return Offset(lanes, min(a.low, b.low), max(a.high, b.high)) if a and b and lanes else None
        return self._applied(e.op, a, b)

    def _applied(self, name: str, a: Offset, b: Offset) -> Offset | None:
        if name in ("mul", "and") and a.lanes is ZERO:
            a, b = b, a
        number = b.base.const if b.lanes is ZERO else None
        if name in ("add", "sub"):
            return a.plus(b) if name == "add" else a.minus(b)
        if name in ("neg", "abs"):
            negated = _checked(a.scaled(-1))
            return negated if name == "neg" or negated is None else _extreme("max", a, negated)
        if name in ("min", "max"):
            return _extreme(name, a, b)
        if name in ("floordiv", "mod") and b.lanes is ZERO and ix.nonneg(b.base):
            return self._divided(a, b.base)[name == "mod"]
        if number is None:
            return None
        if name == "mul" or (name == "shl" and 0 <= number < 31):
            return a.scaled(number if name == "mul" else 1 << number)
        if name == "shr" and 0 <= number < 31:
            return self._divided(a, ix.index(1 << number))[0]
        if name == "and" and 0 <= number <= I32.highest:
            return Offset(on_words("and", on_words("add", a.lanes, _word(a.base)), number), 0, number)
        return None

    def of_index(self, x: Index) -> Offset | None:
        total: Offset | None = _scalar(ix.ZERO)
        for monomial, factor in sorted(x.terms, key=lambda term: term[1] < 0):
            if not any(map(self.varies, monomial)):
                total = total and total.plus(_scalar(ix.product([factor, *monomial])))
            elif total and len(monomial) == 1 and (part := self._of_atom(monomial[0])):
                is_subtracted = factor == -1 and total.lanes is not ZERO
                total = _checked(total.minus(part) if is_subtracted else total.plus(part.scaled(factor)))
            else:
                return None
        return total

    def _of_atom(self, atom: ix.Atom) -> Offset | None:
        if isinstance(atom, Var):
            return Offset(word(ex.value_of(atom)), 0, self.extents[atom] - 1)
        if isinstance(atom, Data):
            return self.of(atom.value)
        assert isinstance(atom, Call)
        a, b = self.of_index(atom.a), self.of_index(atom.b)
        return a and b and _checked(self._applied({"//": "floordiv", "%": "mod"}.get(atom.op, atom.op), a, b))

    def _divided(self, a: Offset, divisor: Index) -> tuple[Offset | None, Offset | None]:
        """Returns the quotient and the remainder. The multiples of the divisor in the base stay out of the lanes."""
        span = a.high - a.low
        if span >= _NEAR or divisor is ix.ZERO:
            return None, None
        base, phase = ix.divide(self.expanded(a.base + a.low), divisor)
        lanes = on_words("sub", a.lanes, a.low)
        if (number := divisor.const) is not None and number <= _NEAR:
            shifted = on_words("add", lanes, _word(phase))
            most = span + (number - 1 if phase.const is None else phase.const)
            quotient = self.integers.quotient(shifted, word(number))
            left = on_words("sub", shifted, on_words("mul", quotient, number))
            left = left if exponent_of(word(number)) is None else on_words("and", shifted, number - 1)
            return Offset(quotient, 0, most // number, base), Offset(left, 0, min(most, number - 1))
        # The lanes pass at most one multiple of a divisor that exceeds them. A smaller one can stand in for that.
        smaller = ix.minimum(divisor, span + 1)
        shifted = on_words("add", lanes, _word(ix.maximum(phase - divisor + smaller, 0)))
        is_defined = _word(ix.minimum(divisor, 1))  # a divisor of 0 gives 0
        quotient = on_words("mul", self.integers.quotient(shifted, _word(smaller)), is_defined)
        return Offset(quotient, 0, span + 1, base), None

    def compared(self, name: str, left: Expr, right: Expr) -> Expr | None:
        """Returns a comparison of two i64 as one of i32."""
        a, b = (self.of(side) or self._bounded(side) for side in (left, right))
        if a is None or b is None:
            return None
        gap = b.base - a.base
        if moved := replace(b, base=gap).whole:
            return ex.op(name, a.lanes, moved.lanes)
        if a.is_within(_NEAR) and b.is_within(_NEAR):
            name, gap = ("lt", gap + 1) if name == "le" else (name, gap)  # there is no such instruction for integers
            return ex.op(name, a.minus(b).lanes, word(_clamped(ex.value_of(gap), -_FAR, _FAR)))
        if b.is_within(_NEAR):
            return ex.op(name, _less(a.lanes, gap), b.lanes)
        return ex.op(name, a.lanes, _less(b.lanes, -gap)) if a.is_within(_NEAR) else None

    def _bounded(self, e: Expr) -> Offset | None:
        """Returns a scalar that compares with every offset as `e` does."""
        return None if self.varies(e) else _scalar(ex.index_of(_clamped(e, -_HUGE, _HUGE)))

    def as_float(self, e: Expr) -> Expr | None:
        if (found := self.of(e)) is None:
            return None
        if whole := found.whole:
            return ex.cast(whole.lanes, F32)
        if not found.is_within(1 << 23):
            return None
        low = found.base % 4096  # both parts are then exact in f32, and their sum rounds once
        near = ex.cast(on_words("add", found.lanes, _word(low)), F32)
        return ex.op("add", near, ex.cast(ex.value_of(found.base - low), F32))


def _extreme(name: str, a: Offset, b: Offset) -> Offset | None:
    pick = min if name == "min" else max
    if (x := a.whole) and (y := b.whole):
        return Offset(on_words(name, x.lanes, y.lanes), pick(x.low, y.low), pick(x.high, y.high))
    if not (a.is_within(_NEAR) and b.is_within(_NEAR)):
        return None
    base = ix.call(name, a.base, b.base)
    first, second = (
        on_words("add", side.lanes, _clamped(ex.value_of(side.base - base), -_FAR, _FAR)) for side in (a, b)
    )
    return Offset(on_words(name, first, second), min(a.low, b.low), max(a.high, b.high), base)


def _less(lanes: Expr, base: Index) -> Expr:
    """Returns an i32 minus an i64, exactly where that is near 0. Elsewhere it is far off on the right side."""
    reach = 2 * _NEAR
    bounded = _clamped(ex.value_of(base), I32.lowest - reach, I32.highest + reach)
    for name, distance in (("max", -reach), ("min", reach)):
        limit = _clamped(ex.op("add", bounded, ex.const(distance, I64)), I32.lowest, I32.highest)
        lanes = on_words(name, lanes, limit)
    return on_words("sub", lanes, bounded)
