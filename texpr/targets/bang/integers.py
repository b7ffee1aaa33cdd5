"""Rewrites the operations on integers of up to 32 bits that have no instruction in terms of those that do.

The instructions shift only by one amount for all lanes, and the MLU370 does not divide. Both become multiplications.
"""

from collections.abc import Callable
from dataclasses import dataclass

from texpr.ir import expr as ex
from texpr.ir.dtypes import F32, I32, U32, U64
from texpr.ir.expr import Apply, Const, Expr
from texpr.ir.values import Range

# The upper word of the product of two unsigned words. It is no primitive, so only vector code may evaluate it.
MULTIPLY_HIGH = "multiply_high"
ZERO, ONE = ex.const(0, I32), ex.const(1, I32)


def word(value: Expr | int) -> Expr:
    """Returns the low 32 bits of an integer, as an i32."""
    return (
        ex.cast(value, I32) if isinstance(value, Expr) else ex.const((value + (1 << 31)) % (1 << 32) - (1 << 31), I32)
    )


def on_words(name: str, first: Expr | int, second: Expr | int) -> Expr:
    """Applies a primitive to two words, unless a 0 makes that needless."""
    a, b = word(first), word(second)
    if ZERO in (a, b) and name in ("mul", "and", "or", "xor"):
        return ZERO if name in ("mul", "and") else b if a is ZERO else a
    return a if b is ZERO and name in ("shl", "shr") else ex.op(name, a, b)


def on_unsigned(name: str, a: Expr | int, b: Expr | int) -> Expr:
    """Applies a primitive to two words that are taken as unsigned."""
    return ex.op(name, ex.cast(word(a), U32), ex.cast(word(b), U32))


def sign(value: Expr) -> Expr:
    """Returns -1 where a word is negative, and 0 elsewhere."""
    return on_words("shr", value, 31)


def _negated_where(value: Expr, mask: Expr) -> Expr:
    return on_words("sub", on_words("xor", value, mask), mask)


def exponent_of(e: Expr) -> int | None:
    """Returns the logarithm of a constant power of two."""
    is_power = isinstance(e, Const) and e.value > 0 and e.value & e.value - 1 == 0
    return e.value.bit_length() - 1 if isinstance(e, Const) and is_power else None


def float_to_unsigned(x: Expr) -> Expr:
    """Returns the word that a cast from f32 to u32 gives. The signed conversion saturates, and gives 0 for NaN."""
    half = ex.const(2**31, F32)
    upper = on_words("xor", ex.op("sub", x, half), 1 << 31)
    return ex.op("select", ex.op("le", half, x), upper, on_words("max", x, 0))


def _unsigned_to_float(value: Expr) -> Expr:
    """Both halves are exact in f32, so their sum rounds once."""
    upper, lower = (
        ex.cast(word(half), F32) for half in (on_unsigned("shr", value, 16), on_words("and", value, 0xFFFF))
    )
    return ex.op("add", ex.op("mul", upper, ex.const(1 << 16, F32)), lower)


@dataclass(frozen=True)
class Integers:
    """The rewrites for the formulas over one tile."""

    varies: Callable[[Expr], bool]  # whether a value differs between the lanes
    range_of: Callable[[Expr], Range]

    def rewritten(self, node: Apply) -> Expr | None:
        """Returns the same value in plainer operations, or None if the operation needs or has no such form."""
        name, a, b = node.op, node.args[0], node.args[-1]
        if name == "cast" and {a.dtype, node.dtype} == {U32, F32}:
            return _unsigned_to_float(a) if a.dtype is U32 else ex.cast(float_to_unsigned(a), U32)
        found = None
        if name == "and" and node.dtype.is_int:
            found = self._field(a, b) or self._field(b, a)
        elif name in ("shl", "shr") and not (isinstance(b, Const) and 0 <= b.value < a.dtype.bits):
            found = on_words("mul", a, self._power_of_two(b)) if name == "shl" else self._shifted_right(a, b)
        elif name in ("floordiv", "mod", "fmod", "quotient") and a.dtype.is_int and not self.varies(b):
            found = self._divided(name, a, b)
        return found and ex.cast(found, node.dtype)

    def multiply_high(self, a: Expr, b: Expr) -> Expr:
        if ZERO in (a, b):
            return ZERO
        if self.varies(a) or self.varies(b):
            return ex.op(MULTIPLY_HIGH, a, b)
        product = ex.op("mul", *(ex.cast(ex.cast(side, U32), U64) for side in (a, b)))
        return word(ex.op("shr", product, ex.const(32, U64)))

    def quotient(self, a: Expr, divisor: Expr) -> Expr:
        """Divides unsigned words by one that does not vary, and is not 0. The estimate is at most 1 too small."""
        if (bits := exponent_of(divisor)) is not None:
            return word(on_unsigned("shr", a, bits))
        estimate = self.multiply_high(a, word(on_unsigned("floordiv", -1, divisor)))
        left = on_words("sub", a, on_words("mul", estimate, divisor))
        return on_words("add", estimate, on_unsigned("le", divisor, left))

    def _is_within(self, e: Expr, highest: int) -> bool:
        low, high = self.range_of(e)
        return low >= 0 and high <= highest

    def _power_of_two(self, exponent: Expr, is_in_range: bool = False) -> Expr:
        """Returns `1 << exponent`. It is put together as a negative float, because only that fits an i32 at 31."""
        if not self.varies(exponent):
            return on_words("shl", 1, exponent)
        negative = ex.bitcast(on_words("shl", on_words("add", exponent, 256 + 127), 23), F32)
        power = ex.op("neg", word(negative))
        is_in_range = is_in_range or self._is_within(exponent, 31)
        return power if is_in_range else on_words("mul", power, on_unsigned("lt", exponent, 32))

    def _field(self, shifted: Expr, mask: Expr) -> Expr | None:
        """Returns `(x >> amount) & mask` in two steps: the bits move to the top, and from there down."""
        if not isinstance(shifted, Apply) or shifted.op != "shr" or not isinstance(mask, Const):
            return None
        (value, amount), rest = shifted.args, 32 - mask.value.bit_length()
        if mask.value <= 0 or mask.value & mask.value + 1 or isinstance(amount, Const):
            return None
        if not self._is_within(amount, rest):
            return None
        factor = self._power_of_two(on_words("sub", rest, amount), is_in_range=True)
        return on_unsigned("shr", on_words("mul", value, factor), rest)

    def _shifted_right(self, value: Expr, amount: Expr) -> Expr:
        if value.dtype is U32:
            shifted = self.multiply_high(word(value), self._power_of_two(on_words("sub", 32, amount)))
            return on_words("add", shifted, on_words("mul", value, on_words("eq", amount, 0)))
        # With its sign taken out, a value has a bit to spare, and so a shift by 0 needs no factor of 2 ** 32.
        mask = self._sign(value)
        size, bits = on_words("xor", value, mask), on_unsigned("min", amount, 31)
        factor = self._power_of_two(on_words("sub", 31, bits), is_in_range=True)
        return on_words("xor", self.multiply_high(on_words("shl", size, 1), factor), mask)

    def _sign(self, value: Expr) -> Expr:
        return ZERO if self.range_of(value)[0] >= 0 else sign(value)

    def _divided(self, name: str, a: Expr, b: Expr) -> Expr:
        a_sign, b_sign = self._sign(a), self._sign(b)
        floors = name in ("floordiv", "mod") or a_sign is b_sign is ZERO
        wants_quotient = name in ("floordiv", "quotient")
        if floors and (bits := exponent_of(b)) is not None:
            return ex.op("shr", a, ex.const(bits, a.dtype)) if wants_quotient else on_words("and", a, (1 << bits) - 1)
        if floors and b_sign is ZERO:
            quotient = on_words("xor", self.quotient(on_words("xor", a, a_sign), word(b)), a_sign)
        else:
            size, divisor = _negated_where(a, a_sign), _negated_where(b, b_sign)
            whole, is_negative = self.quotient(size, divisor), on_words("xor", a_sign, b_sign)
            quotient = _negated_where(whole, is_negative)
            if floors:
                is_inexact = on_words("ne", on_words("mul", whole, divisor), size)
                quotient = on_words("add", quotient, on_words("mul", is_inexact, is_negative))
        result = quotient if wants_quotient else on_words("sub", a, on_words("mul", quotient, b))
        return on_words("mul", result, on_words("ne", b, 0))
