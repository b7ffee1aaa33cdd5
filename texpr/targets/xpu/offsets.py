"""Index arithmetic across the lanes of a vector, in 32 bits.

Neighbouring lanes have nearly equal indices, however large those are. So an index is held as one 64-bit base, which
scalar code computes, and a small offset in each lane.
"""

from dataclasses import dataclass

from texpr.codegen.vecmath import Value, select
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I32, U32
from texpr.ir.index import Facts, Index, IndexLike
from texpr.targets.xpu.pairs import Pair

_SHORT_RANGE = 500  # offsets that are at most so far apart can be divided by one multiplication and a shift
_RECIPROCAL_BITS = 20
_LARGEST_FACTOR = 1 << 24  # of data in a base, so that the base cannot overflow


class OutOfRange(Exception):
    """The result has no form as a base and offsets."""


def _word(x: IndexLike) -> Value:
    return Value(ex.value_of(x)).cast(I32)


def _between(low: int, x: Index, high: int, facts: Facts) -> Value:
    return Value(ex.op("and", ex.compare("le", low, x, facts), ex.compare("le", x, high, facts)))


@dataclass(frozen=True)
class Offsets:
    """Each lane holds `base` plus its own element of `lanes`, an i32 from `least` to `most`."""

    base: Index
    lanes: Value
    least: int
    most: int

    def __post_init__(self) -> None:
        factors = (abs(c) for monomial, c in self.base.terms if any(atom.data for atom in monomial))
        if self.least < I32.lowest or self.most > I32.highest or max(factors, default=0) > _LARGEST_FACTOR:
            raise OutOfRange

    @staticmethod
    def uniform(base: Index) -> "Offsets":
        return Offsets(base, _word(0), 0, 0)

    @property
    def is_uniform(self) -> bool:
        return self.least == self.most == 0

    def __add__(self, other: "Offsets") -> "Offsets":
        return Offsets(
            self.base + other.base, self.lanes + other.lanes, self.least + other.least, self.most + other.most
        )

    def __neg__(self) -> "Offsets":
        return Offsets(-self.base, -self.lanes, -self.most, -self.least)

    def __sub__(self, other: "Offsets") -> "Offsets":
        return self + -other

    def __mul__(self, other: "Offsets") -> "Offsets":
        """One of the two must be a constant."""
        for side, factor in ((self, other), (other, self)):
            if factor.is_uniform and (times := factor.base.const) is not None and abs(times) <= I32.highest:
                ends = sorted((side.least * times, side.most * times))
                return Offsets(side.base * times, side.lanes * times, *ends)
        raise OutOfRange

    def _near_zero(self) -> Value:
        """Returns the lanes with the base moved towards 0, as far as it can go without changing any lane's sign."""
        if self.most - self.least > I32.highest:
            raise OutOfRange
        return self.lanes + _word(ix.minimum(ix.maximum(self.base, -self.most), -self.least))

    def positive_part(self) -> "Offsets":
        return Offsets(ix.maximum(self.base + self.least, 0), self._near_zero().op("max", 0), 0, self.most - self.least)

    def __abs__(self) -> "Offsets":
        nearest = ix.maximum(self.base + self.least, 0) + ix.maximum(-self.base - self.most, 0)
        return Offsets(nearest, abs(self._near_zero()), 0, self.most - self.least)

    def extreme(self, op: str, other: "Offsets") -> "Offsets":
        excess = (self - other).positive_part()
        return other + excess if op == "max" else self - excess

    def where(self, condition: Value, other: "Offsets") -> "Offsets":
        """Returns this where the condition holds, and `other` elsewhere."""
        gap = (other.base - self.base).const
        if gap is None or abs(gap) > I32.highest:
            raise OutOfRange
        ends = min(self.least, other.least + gap), max(self.most, other.most + gap)
        return Offsets(self.base, select(condition, self.lanes, other.lanes + gap), *ends)

    def floor_divided(self, divisor: Index) -> "Offsets":
        """The divisor is not negative, and one of 0 gives 0."""
        span = self.most - self.least
        whole, left = ix.divide(self.base + self.least, divisor)
        # The lanes pass at most one multiple of a larger divisor, so a smaller one can stand for it.
        near = ix.minimum(divisor, span + 1)
        if span > (_SHORT_RANGE if near.const is None else I32.highest // 2) or near is ix.ZERO:
            raise OutOfRange
        rest = self.lanes + _word(ix.maximum(left - divisor + near, 0) - self.least)
        if near.const is not None and (span > _SHORT_RANGE or near.const.bit_count() == 1):
            lanes = rest.view(U32).op("quotient", near.const).view(I32)
        else:
            lanes = (rest * _word(ix.index(1 << _RECIPROCAL_BITS) // near + ix.minimum(near, 1))) >> _RECIPROCAL_BITS
        return Offsets(whole, lanes, 0, span if near.const is None else (span + near.const - 1) // near.const)

    def remainder(self, divisor: Index) -> "Offsets":
        if divisor.const is None or not 0 < divisor.const <= I32.highest:
            raise OutOfRange
        first = _word((self.base + self.least) % divisor - self.least)
        lanes = self.lanes + first - self.floor_divided(divisor).lanes * divisor.const
        return Offsets(ix.ZERO, lanes, 0, divisor.const - 1)

    def compare(self, op: str, other: "Offsets", facts: Facts) -> Value:
        if self.base is other.base:
            return self.lanes.op(op, other.lanes)
        if not self.is_uniform and not other.is_uniform:
            return (self - other).compare(op, Offsets.uniform(ix.ZERO), facts)
        # Beside a scalar that does not fit a lane, all the lanes compare as 0 does.
        gap = other.base - self.base
        scalar = gap if other.is_uniform else -gap
        near = self.lanes.op(op, _word(scalar)) if other.is_uniform else _word(scalar).op(op, other.lanes)
        return select(_between(-(1 << 31), scalar, (1 << 31) - 1, facts), near, Value(ex.compare(op, 0, gap)))

    @property
    def low_word(self) -> Value:
        return self.lanes + _word(self.base)

    @property
    def pair(self) -> Pair:
        base, lanes = Pair.of_scalar(ex.value_of(self.base)), Pair.of_word(self.lanes)
        return base if self.is_uniform else lanes if self.base is ix.ZERO else base + lanes

    def to_float(self, facts: Facts) -> Value:
        fits = _between(-(1 << 31) - self.least, self.base, (1 << 31) - 1 - self.most, facts)
        return fits.op("branch", self.low_word.cast(F32), pair_to_float(self.pair))


def pair_to_float(pair: Pair) -> Value:
    """Calls the helper that `Pair.to_float` defines. Like every formula, it takes its operands' bits as floats."""
    return pair.high.view(F32).op("from_pair", pair.low.view(F32))
