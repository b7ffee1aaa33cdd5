"""Integers of 64 bits as pairs of 32-bit words, since no vector instruction takes them whole."""

from collections.abc import Callable
from typing import NamedTuple

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F32, I32, I64, U32, DType
from texpr.ir.expr import Apply, Const, Expr, IndexValue
from texpr.ir.index import Call, Data, Index
from texpr.ir.primitives import COMPARISONS, identity
from texpr.targets.bang.integers import ZERO, exponent_of, float_to_unsigned, on_unsigned, on_words, sign, word
from texpr.targets.bang.offsets import Offset, Offsets

_LIMB = 11  # bits; as many numbers of this size as NRAM holds add up within a word


class Pair(NamedTuple):
    low: Expr
    high: Expr


def is_wide(dtype: DType) -> bool:
    return dtype.is_int and dtype.size == 8


def as_stored(e: Expr) -> Pair:
    """Returns the words of a value that is a scalar, or that is taken apart in memory."""
    return Pair(word(e), word(ex.op("shr", e, ex.const(32, e.dtype))))


def _extended(low: Expr) -> Pair:
    return Pair(low, sign(low))


def _add(a: Pair, b: Pair) -> Pair:
    low = on_words("add", a.low, b.low)
    carry = ZERO if ZERO in (a.low, b.low) else on_unsigned("lt", low, b.low)
    return Pair(low, on_words("add", on_words("add", a.high, b.high), carry))


def _subtract(a: Pair, b: Pair) -> Pair:
    borrow = on_unsigned("lt", a.low, b.low)
    return Pair(on_words("sub", a.low, b.low), on_words("sub", on_words("sub", a.high, b.high), borrow))


def _select(condition: Expr, yes: Pair, no: Pair) -> Pair:
    return Pair(ex.op("select", condition, yes.low, no.low), ex.op("select", condition, yes.high, no.high))


def _negated_where(condition: Expr, value: Pair) -> Pair:
    return _select(condition, _subtract(Pair(ZERO, ZERO), value), value)


def _compared(name: str, a: Pair, b: Pair, dtype: DType) -> Expr:
    if name == "ne":
        return ex.op("not", _compared("eq", a, b, dtype))
    decided_low = ex.op("and", on_words("eq", a.high, b.high), on_unsigned(name, a.low, b.low))
    decided_high = (on_words if dtype is I64 else on_unsigned)("lt", a.high, b.high)
    return decided_low if name == "eq" else ex.op("or", decided_high, decided_low)


def _shifted_left(a: Pair, bits: int) -> Pair:
    if bits >= 32:
        return Pair(ZERO, on_words("shl", a.low, bits - 32))
    carried = on_unsigned("shr", a.low, 32 - bits) if bits else ZERO
    return Pair(on_words("shl", a.low, bits), on_words("add", on_words("shl", a.high, bits), carried))


def _shifted_right(a: Pair, bits: int, dtype: DType) -> Pair:
    high = word((on_words if dtype is I64 else on_unsigned)("shr", a.high, bits % 32)) if bits % 32 else a.high
    if bits >= 32:
        return Pair(high, sign(a.high) if dtype is I64 else ZERO)
    carried = on_words("shl", a.high, 32 - bits) if bits else ZERO
    return Pair(on_words("add", on_unsigned("shr", a.low, bits), carried), high)


def _from_float(x: Expr, dtype: DType) -> Pair:
    """The size of a float splits into two words exactly. NaN gives 0 in both."""
    zero, unit = ex.const(0, F32), ex.const(2**32, F32)
    size = ex.op("abs", x) if dtype is I64 else ex.op("max", x, zero)
    high = ex.op("floor", ex.op("div", size, unit))
    value = Pair(float_to_unsigned(ex.op("sub", size, ex.op("mul", high, unit))), float_to_unsigned(high))
    if dtype is I64:
        lowest = as_stored(ex.const(I64.lowest, I64))
        value = _select(ex.op("le", x, ex.const(I64.lowest, F32)), lowest, _negated_where(ex.op("lt", x, zero), value))
    return _select(ex.op("le", ex.const(dtype.highest, F32), x), as_stored(ex.const(dtype.highest, dtype)), value)


class Words:
    """Rewrites the formulas over one tile. What it cannot compute in words, it leaves `as_stored`."""

    def __init__(self, offsets: Offsets) -> None:
        self.offsets, self.varies = offsets, offsets.varies
        self.found: dict[Expr, Pair | None] = {}

    def rewritten(self, node: Apply) -> Expr | None:
        """Returns a comparison of wide integers, or a cast from one, in operations on words."""
        a, b = node.args[0], node.args[-1]
        if node.op in COMPARISONS:
            short = self.offsets.compared(node.op, a, b) if a.dtype is I64 else None
            return short or _compared(node.op, self.of(a), self.of(b), a.dtype)
        if node.dtype is F32:
            return self.offsets.as_float(a)
        if node.dtype is BOOL:
            return ex.op("ne", a, ex.const(0, a.dtype))
        return ex.cast(self.of(a).low, node.dtype)

    def combined(self, combine: str, value: Expr, on_all: Callable[[str, Expr], Expr]) -> Expr:
        """Returns a sum, maximum or minimum of wide integers. `on_all` gives those of words."""
        words, dtype, (low, high) = self.of(value), value.dtype, self.offsets.range_of(value)
        if combine != "sum":
            upper = ex.cast(words.high, I32 if dtype is I64 else U32)
            best, worst = on_all(combine, upper), ex.const(identity(combine, U32), U32)
            lower = on_all(combine, ex.op("select", ex.op("eq", upper, best), ex.cast(words.low, U32), worst))
            parts = {0: lower, 32: best}
        elif max(-low, high) < 1 << _LIMB:
            parts = {0: on_all(combine, words.low)}
        else:
            limbs = {
                at: on_words("and", on_unsigned("shr", words.low, at), (1 << _LIMB) - 1) for at in range(0, 32, _LIMB)
            }
            parts = {at: on_all(combine, limb) for at, limb in (limbs | {32: words.high}).items() if limb is not ZERO}
        return ex.fold(
            "add", (ex.op("mul", ex.cast(part, dtype), ex.const(1 << at, dtype)) for at, part in parts.items())
        )

    def of(self, root: Expr) -> Pair:
        for node in ex.walk(root, scopes=False, done=self.found):
            self.found[node] = self._of(node) if is_wide(node.dtype) and self.varies(node) else None
        return self.found[root] or as_stored(root)

    def _of(self, e: Expr) -> Pair | None:
        if offset := self.offsets.of(e):
            return _of_offset(offset)
        if isinstance(e, IndexValue):
            return self._of_index(e.index)
        if not isinstance(e, Apply):
            return None
        source = e.args[0]
        if e.op in ("cast", "bitcast") and not is_wide(source.dtype):
            if source.dtype.is_float:
                return _from_float(source, e.dtype)
            return _extended(word(source)) if source.dtype.kind == "i" else Pair(word(source), ZERO)
        if e.op == "select":
            return _select(source, *map(self.of, e.args[1:]))
        return None if e.op == "branch" else self._applied(e.op, source, e.args[-1])

    def _applied(self, name: str, first: Expr, second: Expr) -> Pair | None:
        a, b, dtype = self.of(first), self.of(second), first.dtype
        if name in ("cast", "bitcast"):
            return a
        if name in ("add", "sub", "mul"):
            return {"add": _add, "sub": _subtract, "mul": self._multiply}[name](a, b)
        if name in ("and", "or", "xor"):
            return Pair(on_words(name, a.low, b.low), on_words(name, a.high, b.high))
        if name == "not":
            return Pair(ex.op("not", a.low), ex.op("not", a.high))
        if name in ("neg", "abs"):
            is_negative = on_words("lt", a.high, 0) if dtype is I64 else ex.FALSE
            return _negated_where(ex.TRUE if name == "neg" else is_negative, a)
        if name in ("min", "max"):
            return _select(_compared("lt", a, b, dtype), *((a, b) if name == "min" else (b, a)))
        if name in ("shl", "shr") and isinstance(second, Const) and 0 <= second.value < 64:
            return _shifted_left(a, second.value) if name == "shl" else _shifted_right(a, second.value, dtype)
        if name == "floordiv" and (bits := exponent_of(second)) is not None:
            return _shifted_right(a, bits, dtype)
        if name == "mod" and (bits := exponent_of(second)) is not None:
            return self._applied("and", first, ex.const((1 << bits) - 1, dtype))
        return None

    def _multiply(self, a: Pair, b: Pair) -> Pair:
        crossed = on_words("add", on_words("mul", a.low, b.high), on_words("mul", a.high, b.low))
        carried = self.offsets.integers.multiply_high(a.low, b.low)
        return Pair(on_words("mul", a.low, b.low), on_words("add", crossed, carried))

    def _of_index(self, x: Index) -> Pair | None:
        if isinstance(x.atom, Call):
            return self._of_call(x.atom)
        factors: dict[ix.Monomial, Index] = {(): ix.ZERO}  # of each product of atoms that vary
        for monomial, number in x.terms:
            varying = tuple(filter(self.varies, monomial))
            factor = ix.product([number, *(atom for atom in monomial if atom not in varying)])
            factors[varying] = factors.get(varying, ix.ZERO) + factor
        total = Pair(ZERO, ZERO)
        for varying, factor in factors.items():
            term = as_stored(ex.value_of(factor))
            for position, atom in enumerate(varying):
                own = self.of(atom.value if isinstance(atom, Data) else ex.value_of(atom))
                term = own if factor is ix.ONE and not position else self._multiply(own, term)
            total = _add(term, total)
        return total

    def _of_call(self, call: Call) -> Pair | None:
        a, b = ex.value_of(call.a), ex.value_of(call.b)
        if call.op == "%" and (quotient := self.offsets.of_index(call.a // call.b)):
            left = _subtract(self.of(a), self._multiply(_of_offset(quotient), self.of(b)))
            return _select(ex.compare("eq", call.b, 0), Pair(ZERO, ZERO), left)
        return self._applied({"//": "floordiv", "%": "mod"}.get(call.op, call.op), a, b)


def _of_offset(offset: Offset) -> Pair:
    if whole := offset.whole:
        return Pair(whole.lanes, ZERO) if whole.low >= 0 else _extended(whole.lanes)
    lanes = Pair(offset.lanes, ZERO) if offset.low >= 0 else _extended(offset.lanes)
    return _add(lanes, as_stored(ex.value_of(offset.base)))
