"""The distributions that an input may be drawn from, best first, given how the program uses it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from texpr.checks.intervals import UNKNOWN, Interval
from texpr.checks.uses import Use, Uses
from texpr.ir.dtypes import BOOL, F16, Array, DType

_MODERATE = 64  # the reach of a length that nothing bounds, and of an integer that becomes a float
_MARKED_SHARE = 0.25
_DECADES, _F16_DECADES = 16, 2  # below 1, that a wide draw reaches


def _marked(values: Array, marks: Array, rng: np.random.Generator) -> Array:
    """Puts values that the program tests for among the others."""
    return np.where(rng.random(values.shape) < _MARKED_SHARE, rng.choice(marks, values.shape), values)


@dataclass(frozen=True)
class Integers:
    """Uniform integers from `low` to `high`, among which both ends are if there is room."""

    low: int
    high: int
    marks: tuple[int, ...] = ()
    is_offsets: bool = False  # whether each row rises from `low` to `high`

    def draw(self, shape: Sequence[int], dtype: DType, rng: np.random.Generator, width: float) -> Array:
        size = math.prod(shape)
        low = self.low if size > 2 else self.low + (self.high - self.low) // 4  # one short length would check little
        values = np.asarray(rng.integers(low, self.high, shape, _wide(dtype), endpoint=True))
        if self.is_offsets and values.ndim and size:
            values.sort()
            values[..., 0], values[..., -1] = self.low, self.high
            return values.astype(dtype.numpy)
        if self.marks and size > 2:
            values = _marked(values, np.array(self.marks, values.dtype), rng)
        if size > 3:
            values.flat[rng.choice(size, 2, replace=False)] = np.array([self.low, self.high], values.dtype)
        return values.astype(dtype.numpy)


@dataclass(frozen=True)
class Words:
    """Integers of either sign and of up to `bits` bits, or up to all of their type's in a wide draw."""

    bits: int
    marks: tuple[int, ...] = ()

    def draw(self, shape: Sequence[int], dtype: DType, rng: np.random.Generator, width: float) -> Array:
        bits = self.bits + round((dtype.bits - self.bits) * width)
        values = np.asarray(rng.integers(int(dtype.lowest), int(dtype.highest), shape, _wide(dtype), endpoint=True))
        # Among uniform words, nearly all are huge. Half are made shorter, so that every magnitude is met.
        shorter = rng.integers(0, bits, shape) * (rng.random(shape) < 0.5) * (bits > 8)
        values = np.asarray(values >> np.asarray(dtype.bits - bits + shorter).astype(values.dtype))
        return (_marked(values, np.array(self.marks, values.dtype), rng) if self.marks else values).astype(dtype.numpy)


@dataclass(frozen=True)
class Floats:
    """Floats in an interval: normal if it is unbounded, log-normal beyond its one end, or uniform between its two."""

    interval: Interval
    marks: tuple[float, ...] = ()
    is_position: bool = False  # whether it becomes a subscript, so that small values would check little

    def draw(self, shape: Sequence[int], dtype: DType, rng: np.random.Generator, width: float) -> Array:
        low, high = self.interval
        values = np.asarray(rng.standard_normal(shape))
        if self.interval.is_finite:
            # The margin keeps a value inside when it is rounded to 16 bits.
            values = np.asarray(low + (high - low) * rng.uniform(0.005, 0.995, shape))
        elif self.interval != UNKNOWN:
            end, sign = (low, 1) if math.isfinite(low) else (high, -1)
            values = np.asarray(end + sign * max(abs(end) / 8, 1) * np.exp(values / 2))
        if width and values.size > 1 and low <= 0 <= high and not self.is_position:
            rows = (shape[0], *[1] * (values.ndim - 1))
            values *= 10 ** -rng.uniform(
                0, width * (_F16_DECADES if dtype is F16 or dtype.is_emulated else _DECADES), rows
            )
        if self.marks and values.size > 2:
            marks = np.array(self.marks)
            near = marks[:, None] * rng.uniform(0.25, 1.75, (len(marks), 12))
            values = _marked(values, np.concatenate([near.ravel(), marks.repeat(4)]), rng)
        with np.errstate(over="ignore"):
            return values.astype(dtype.numpy)


Distribution = Integers | Words | Floats


def _wide(dtype: DType) -> type[np.int64] | type[np.uint64]:
    return np.uint64 if dtype.kind == "u" else np.int64


def _reach(uses: Uses) -> Interval | None:
    """The interval that a subscript, a length or a value compared with indices runs over."""
    if Use.SUBSCRIPT in uses and math.isfinite(uses[Use.SUBSCRIPT].high):
        return uses[Use.SUBSCRIPT]
    spans = [uses[use] for use in (Use.GUARDED, Use.SPAN) if use in uses and math.isfinite(uses[use].high)]
    if spans and (Use.GUARDED in uses or Use.BITS not in uses):
        return spans[0].hull(spans[-1])
    return Interval(0, _MODERATE) if uses.keys() & {Use.SUBSCRIPT, Use.GUARDED, Use.EXTENT} else None


def _integer_marks(uses: Uses, dtype: DType) -> tuple[int, ...]:
    ends = [round(end) for end in uses.get(Use.THRESHOLD, ()) if math.isfinite(end)]
    neighbours = [mark + step for mark in ends for step in (-1, 0, 0, 1)]
    return tuple(mark for mark in neighbours if dtype.lowest <= mark <= dtype.highest)


def _bounded_integers(uses: Uses, reach: Interval, dtype: DType, may_be_offsets: bool, longest: int) -> list[Integers]:
    is_length = Use.EXTENT in uses
    # Negative subscripts count from the end, and negative lengths as 0, but real data has neither.
    low = max(math.ceil(max(reach.low, dtype.lowest)), 0 if reach.high > 0 else int(dtype.lowest))
    high = max(math.floor(min(reach.high, dtype.highest, low + longest if is_length else math.inf)), low)
    low, high = min(low, int(dtype.highest)), min(high, int(dtype.highest))
    whole, offsets = Integers(low, high), Integers(low, high, is_offsets=True)
    marks = _integer_marks(uses, dtype)
    # The neighbours of a value that means "none" are seldom valid, so the value is also tried alone.
    found = [replace(whole, marks=marks), replace(whole, marks=marks[1::4]), whole]
    found += [replace(whole, low=min(low + 1, high)), offsets]
    if may_be_offsets and (is_length or Use.SPAN in uses):
        past_the_end = replace(offsets, high=min(high + 1, int(dtype.highest)))
        found = [*[past_the_end] * (Use.SUBSCRIPT in uses), offsets, *found]
    while (high := low + (high - low) // 2) > low:
        found.append(Integers(low + is_length, high))
    return [*found, Integers(low, low)]


def _integers(uses: Uses, dtype: DType, may_be_offsets: bool, longest: int) -> list[Distribution]:
    if (reach := _reach(uses)) is not None:
        return [*_bounded_integers(uses, reach, dtype, may_be_offsets, longest)]
    # A huge float is so coarse that a sine or a softmax of it is noise.
    is_number = Use.CONVERTED in uses and Use.BITS not in uses and dtype.bits > 8
    words = Words(_MODERATE.bit_length() if is_number else dtype.bits)
    smaller = [*(Integers(1, high) for high in (_MODERATE, 16, 4, 2) if high <= dtype.highest), Integers(0, 1)]
    return [replace(words, marks=_integer_marks(uses, dtype)), words, *smaller]


def _floats(uses: Uses) -> list[Distribution]:
    marks = tuple(end for end in uses.get(Use.THRESHOLD, ()) if abs(end) < 1e6)
    marks += (math.nan, math.inf, -math.inf) * (Use.SPECIAL in uses)
    found: list[Distribution] = []
    if (reach := _reach(uses)) is not None:
        low, high = max(reach.low, 0 if reach.high > 0 else 2 * reach.high - 1), reach.high
        if Use.SUBSCRIPT not in uses:  # so values a little outside are real too
            found.append(Floats(Interval(low - (high - low) / 10, high + (high - low) / 10), is_position=True))
        found += [Floats(Interval(low, low + (high - low) / 4**step), is_position=True) for step in range(4)]
    positive = Interval(0, math.inf)
    usual = [UNKNOWN, uses.get(Use.DOMAIN, positive), Interval(0, 1), Interval(-0.1, 0.1), positive.negated()]
    return [*found, Floats(UNKNOWN, marks), *map(Floats, usual), Floats(Interval(8, 32))]


def candidates(uses: Uses, dtype: DType, may_be_offsets: bool, longest: int) -> list[Distribution]:
    """The distributions to try, from the one that checks the most to the one most likely to be valid.

    `longest` limits the extents that come from data.
    """
    if dtype is BOOL:
        return [Integers(0, 1), Integers(1, 1)]
    found = _floats(uses) if dtype.is_float else _integers(uses, dtype, may_be_offsets, longest)
    return list(dict.fromkeys(found))
