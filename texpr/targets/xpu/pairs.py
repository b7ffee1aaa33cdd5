"""Arithmetic on 64-bit integers that are held as two 32-bit words, since a vector has no wider lanes."""

from dataclasses import dataclass

from texpr.codegen.vecmath import Value, select
from texpr.ir import expr as ex
from texpr.ir.dtypes import F32, I32, U32, U64
from texpr.ir.expr import Const, Expr

_ZERO = Value(ex.const(0, U32))


def high_product(a: Value, b: Value) -> Value:
    """Returns the upper word of the product of two u32, from the products of their halves."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def _shifted(op: str, word: Value, count: Value) -> Value:
    is_still = isinstance(count.expr, Const) and not count.expr.value
    return word if is_still else word.op(op, count.view(word.expr.dtype))


@dataclass(frozen=True)
class Pair:
    """Both words are u32. The operations that depend on a sign are told whether there is one."""

    high: Value
    low: Value

    @staticmethod
    def of_scalar(value: Expr) -> "Pair":
        return Pair((Value(value) >> 32).cast(U32), Value(value).cast(U32))

    @staticmethod
    def of_word(word: Value) -> "Pair":
        """Extends an i32 with its sign, and a u32 with zeros."""
        return Pair((word >> 31).view(U32) if word.expr.dtype is I32 else _ZERO, word.view(U32))

    def bitwise(self, op: str, *others: "Pair") -> "Pair":
        return Pair(self.high.op(op, *(x.high for x in others)), self.low.op(op, *(x.low for x in others)))

    def where(self, condition: Value, other: "Pair", op: str = "select") -> "Pair":
        """Returns this where the condition holds, and `other` elsewhere. `op` is "select" or "branch"."""
        return Pair(condition.op(op, self.high, other.high), condition.op(op, self.low, other.low))

    def __add__(self, other: "Pair") -> "Pair":
        low, high = self.low + other.low, self.high + other.high
        return Pair(select(low < self.low, high + 1, high), low)

    def __sub__(self, other: "Pair") -> "Pair":
        high = self.high - other.high
        return Pair(select(self.low < other.low, high - 1, high), self.low - other.low)

    def __neg__(self) -> "Pair":
        return Pair(_ZERO, _ZERO) - self

    def __mul__(self, other: "Pair") -> "Pair":
        high = high_product(self.low, other.low)
        for upper, lower in ((self.high, other.low), (other.high, self.low)):
            high = high if upper.expr is _ZERO.expr else high + upper * lower
        return Pair(high, self.low * other.low)

    @property
    def is_negative(self) -> Value:
        return self.high.view(I32) < 0

    def compare(self, op: str, other: "Pair", signed: bool) -> Value:
        if op in ("eq", "ne"):
            return self.high.op(op, other.high).op("and" if op == "eq" else "or", self.low.op(op, other.low))
        a, b = (side.high.view(I32 if signed else U32) for side in (self, other))
        return (a < b) | (a.op("eq", b) & self.low.op(op, other.low))

    def shifted_left(self, count: Value) -> "Pair":
        """`count` is a u32 below 64."""
        within = count & 31
        low, carried = _shifted("shl", self.low, within), _shifted("shr", self.low >> 1, within ^ 31)
        return Pair(_shifted("shl", self.high, within) | carried, low).where(count < 32, Pair(low, _ZERO))

    def shifted_right(self, count: Value, signed: bool) -> "Pair":
        """`count` is a u32 below 64."""
        within, top = count & 31, self.high.view(I32 if signed else U32)
        high, carried = _shifted("shr", top, within).view(U32), _shifted("shl", self.high << 1, within ^ 31)
        far = Pair((top >> 31).view(U32) if signed else _ZERO, high)
        return Pair(high, _shifted("shr", self.low, within) | carried).where(count < 32, far)

    def divided(self, divisor: int) -> "Pair":
        """Divides an unsigned value by a positive constant, by the multiplication of Granlund and Montgomery."""
        bits = (divisor - 1).bit_length()
        if divisor == 1 << bits:
            return self.shifted_right(_ZERO + bits, signed=False)
        factor = Pair.of_scalar(ex.const((((1 << bits) - divisor) << 64) // divisor + 1, U64))
        a_low, a_high, b_low, b_high = map(Pair.of_word, (self.low, self.high, factor.low, factor.high))
        middle = a_high * b_low + Pair.of_word(high_product(self.low, factor.low))
        carried = a_low * b_high + Pair.of_word(middle.low)
        part = a_high * b_high + Pair.of_word(middle.high) + Pair.of_word(carried.high)
        halfway = part + (self - part).shifted_right(_ZERO + 1, signed=False)
        return halfway.shifted_right(_ZERO + (bits - 1), signed=False)

    def to_float(self) -> Value:
        """Rounds a signed value once, as the sum of two parts that are each exact in an f32.

        Those hold 48 bits. A larger value first drops 16, and its lowest bit then says whether any of them was set.
        """
        is_huge = (self.high + (1 << 14)) > (1 << 15) - 1
        short = self.shifted_right(_ZERO + 16, signed=True)
        short = Pair(short.high, short.low | (self.low & 0xFFFF).op("min", 1)).where(is_huge, self)
        top, bottom = short.shifted_right(_ZERO + 24, signed=True).low, short.low & 0xFFFFFF
        return top.view(I32).cast(F32).op("fma", 2.0**24, bottom.view(I32).cast(F32)) * select(is_huge, 2.0**16, 1)
