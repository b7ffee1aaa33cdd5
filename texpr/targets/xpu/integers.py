"""Rewrites formulas on integers of 8, 16 and 64 bits in terms of the 32-bit lanes that vectors have.

A narrow integer takes a lane, in which it is extended by its sign or by zeros. One of 64 bits is a base with small
offsets where that is possible, as it is for most indices, and otherwise a pair of words.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of
from texpr.codegen.vecmath import Value, select
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F32, I32, I64, U32, DType
from texpr.ir.expr import Apply, Check, Const, Expr, IndexValue, Load
from texpr.ir.index import Call, Data, Facts, Index, Var
from texpr.ir.limits import MAGNITUDE
from texpr.ir.primitives import COMPARISONS
from texpr.targets.xpu.machine import LANES
from texpr.targets.xpu.offsets import Offsets, OutOfRange, pair_to_float
from texpr.targets.xpu.pairs import Pair, high_product

LANE_NUMBERS = buffer("lane", I32, 0, Space.REGISTERS)  # a read of it at an axis gives each lane its own number
REPORT = "report"  # gives its mask unchanged, and writes the fault word if that has a lane that is not idle

_MAGIC, _MAGIC_BITS = 1.5 * 2.0**23, 0x4B400000  # the float whose low bits are a small integer that is added to it
_ROUNDINGS = ("round", "floor", "ceil", "trunc")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_Wide: TypeAlias = Offsets | Pair


@dataclass(eq=False, repr=False, kw_only=True)
class Words(Buffer):
    """Another buffer, with each element as an i32: a narrow one extended, or one half of a wide one."""

    of: Buffer
    half: int = 0  # 1 for the upper words


class _NoVectorForm(Exception):
    pass


def has_lanes(dtype: DType) -> bool:
    """Returns whether a register can hold a vector of the type."""
    return not dtype.is_int or dtype.size == 4


def _exact_index(value: Expr) -> Index | None:
    """Returns an i64 as an index if it is one, or is too narrow to overflow one."""
    is_widened = isinstance(value, Apply) and value.op == "cast" and value.args[0].dtype.is_int
    return ex.index_of(value) if is_widened and value.operands()[0].dtype.size < 8 else ex.plain_index(value)


def comparable_index(value: Expr) -> Index:
    """Returns an index that compares with every other index as an i64 does, and whose gap to them cannot overflow."""
    limit = MAGNITUDE + (MAGNITUDE >> 2)
    return _exact_index(value) or ix.minimum(ix.maximum(ex.index_of(value), -limit), limit)


def _wrapped(word: Value, dtype: DType) -> Value:
    spare = 32 - dtype.bits
    return (word << spare) >> spare if dtype.kind == "i" else word & int(dtype.highest)


def _is_whole(value: Expr) -> bool:
    """Returns whether a float evidently has no fraction."""
    while isinstance(value, Apply) and value.op in ("min", "max", "add", "sub"):
        constants = [arg for arg in value.args if isinstance(arg, Const) and float(arg.value).is_integer()]
        if not constants:
            return False
        value = value.args[value.args[0] is constants[0]]
    return isinstance(value, Apply) and value.op in _ROUNDINGS


def _saturated(x: Value, dtype: DType) -> Value:
    inside = select(x.op("eq", x), x.op("max", dtype.lowest).op("min", dtype.highest), 0)
    return (inside + _MAGIC).view(I32) - _MAGIC_BITS if _is_whole(x.expr) else inside.cast(I32)


def _divided_by_constant(a: Value, divisor: int) -> Value:
    """Rounds towards 0, by the multiplication of Granlund and Montgomery."""
    if a.expr.dtype is I32:
        size = _divided_by_constant(abs(a).view(U32), abs(divisor)).view(I32)
        return select(a < 0, -size, size) if divisor > 0 else select(a < 0, size, -size)
    bits = (divisor - 1).bit_length()
    if divisor == 1 << bits:
        return a >> bits if bits else a
    part = high_product(a, Value(ex.const(((1 << bits) - divisor << 32) // divisor + 1, U32)))
    return (part + ((a - part) >> 1)) >> bits - 1


def _pair(wide: _Wide) -> Pair:
    return wide.pair if isinstance(wide, Offsets) else wide


class Integers:
    """Rewrites for a vector whose first lane has `axis` at `first`. `is_loadable` says which reads can fill one."""

    def __init__(self, axis: Var, first: Index, facts: Facts, is_loadable: Callable[[Load], bool]) -> None:
        self.axis, self.facts, self.is_loadable = axis, facts, is_loadable
        self.own = Offsets(first, Value(LANE_NUMBERS.at(axis)), 0, LANES - 1)
        self.forms: dict[Expr, Value | _Wide | None] = {}
        self.checks: dict[Expr, Check] = {}  # by the `REPORT` that stands for each
        self.views: dict[tuple[Buffer, int], Words] = {}

    def __contains__(self, node: object) -> bool:
        """Returns whether a node's form can be had without those of its operands."""
        assert isinstance(node, Expr)
        return node in self.forms or has_lanes(node.dtype) or self.axis not in node.free

    def needs_rewriting(self, node: Expr) -> bool:
        """Returns whether a node that a vector can hold is computed in a way that vectors lack."""
        if not isinstance(node, Apply):
            return isinstance(node, Load) and node.dtype is BOOL
        source = node.args[-1].dtype
        is_division = node.op == "quotient" and isinstance(node.args[1], Const)
        is_test = node.op == "cast" and node.dtype is BOOL
        return has_lanes(node.dtype) and (is_division or is_test or not has_lanes(source))

    def rewritten(self, node: Expr) -> Expr | None:
        """Returns the equivalent of a node that needs rewriting, if there is one."""
        try:
            return self._rewritten(node).expr
        except _NoVectorForm:
            return None

    def words(self, value: Expr) -> list[Expr] | None:
        """Returns the i32 words that store an integer or a bool, the lowest first."""
        try:
            if value.dtype.size < 8:
                return [self._word(value).expr]
            pair = _pair(self._wide(value))
            return [word.view(I32).expr for word in (pair.low, pair.high)]
        except _NoVectorForm:
            return None

    def first_failure(self, root: Expr) -> Expr:
        """Returns the innermost part of a formula without a vector form, once there has been an attempt to find one."""
        while parts := [e for e in (*root.operands(), *root.scoped()) if e in self.forms and self.forms[e] is None]:
            root = parts[0]
        return root

    def view(self, access: Load, half: int = 0) -> Load:
        own = buffer_of(access)
        if (own, half) not in self.views:
            self.views[own, half] = Words(own.name, I32, own.shape, own.strides, own.space, of=own, half=half)
        return self.views[own, half].at(access.subscripts[0])

    def _read(self, read: Load, half: int = 0) -> Value:
        if not self.is_loadable(read):
            raise _NoVectorForm
        return Value(self.view(read, half))

    def _rewritten(self, node: Expr) -> Value:
        if isinstance(node, Load):
            return self._read(node).op("ne", 0)
        assert isinstance(node, Apply)
        source, last = node.args[0], node.args[-1]
        if node.op == "quotient" and isinstance(last, Const):
            return _divided_by_constant(Value(source), last.value)
        if node.op in COMPARISONS:
            return self._compared(node.op, source, last)
        if node.op != "cast":
            raise _NoVectorForm
        if node.dtype is BOOL:
            return self._compared("ne", source, ex.const(0, source.dtype))
        if node.dtype is not F32:
            return self._word(source).view(node.dtype)
        if source.dtype.size < 4:
            return (self._word(source) + _MAGIC_BITS).view(F32) - _MAGIC
        if source.dtype is not I64:
            raise _NoVectorForm
        wide = self._wide(source)
        return wide.to_float(self.facts) if isinstance(wide, Offsets) else pair_to_float(wide)

    def _compared(self, op: str, a: Expr, b: Expr) -> Value:
        if has_lanes(a.dtype):
            return Value(a).op(op, Value(b))
        if a.dtype.size < 4:
            return self._word(a).op(op, self._word(b))
        if a.dtype is I64:
            x, y = (self._wide(e) if self.axis in e.free else Offsets.uniform(comparable_index(e)) for e in (a, b))
            if isinstance(x, Offsets) and isinstance(y, Offsets):
                try:
                    return x.compare(op, y, self.facts)
                except OutOfRange:
                    pass
        return _pair(self._wide(a)).compare(op, _pair(self._wide(b)), a.dtype is I64)

    def _form(self, root: Expr) -> Value | _Wide:
        for node in ex.walk(root, done=self):
            try:
                self.forms[node] = self._narrow(node) if node.dtype.size < 4 else self._widest(node)
            except _NoVectorForm:
                self.forms[node] = None
        if (form := self.forms[root]) is None:
            raise _NoVectorForm
        return form

    def _word(self, node: Expr) -> Value:
        """Returns a bool or an integer as an i32. Of a wide one that is its low word."""
        if self.axis not in node.free or node.dtype is BOOL:
            return Value(node).cast(I32)
        if has_lanes(node.dtype):
            return Value(node).view(I32)
        form = self._form(node)
        return form.low_word if isinstance(form, Offsets) else form.low.view(I32) if isinstance(form, Pair) else form

    def _wide(self, node: Expr) -> _Wide:
        if self.axis not in node.free:
            index = _exact_index(node) if node.dtype is I64 else None
            return Pair.of_scalar(node) if index is None else self._uniform(index)
        form = self._form(node)
        assert not isinstance(form, Value)
        return form

    def _uniform(self, x: Index) -> _Wide:
        try:
            return Offsets.uniform(x)
        except OutOfRange:
            return Pair.of_scalar(ex.value_of(x))

    def _condition(self, node: Apply) -> Value:
        if node.op == "branch" and self.axis in node.args[0].free:
            raise _NoVectorForm
        return Value(node.args[0])

    def _narrow(self, node: Expr) -> Value:
        if isinstance(node, Load):
            return self._read(node)
        if not isinstance(node, Apply):
            raise _NoVectorForm
        source, dtype = node.args[0], node.dtype
        if node.op in ("select", "branch"):
            return self._condition(node).op(node.op, *map(self._word, node.args[1:]))
        if source.dtype.is_float:
            if node.op != "cast":
                raise _NoVectorForm
            return _saturated(Value(source), dtype)
        first, *others = map(self._word, node.args)
        if node.op in ("cast", "bitcast"):
            fits = dtype.lowest <= source.dtype.lowest and source.dtype.highest <= dtype.highest
            return first if fits else _wrapped(first, dtype)
        if node.op in ("and", "or", "xor", "min", "max", "shr", "quotient"):
            if node.op == "quotient" and not isinstance(others[0].expr, Const):
                raise _NoVectorForm
            return first.op(node.op, *others)
        if node.op not in (*_ARITHMETIC, "not", "shl", "abs"):
            raise _NoVectorForm
        return _wrapped(first.op(node.op, *others), dtype)

    def _widest(self, node: Expr) -> _Wide:
        if isinstance(node, Load):
            return Pair(*(self._read(node, half).view(U32) for half in (1, 0)))
        if isinstance(node, IndexValue):
            return self._index(node.index)
        if isinstance(node, Check):
            return self._checked(node)
        if not isinstance(node, Apply) or node.args[-1].dtype.is_float:
            raise _NoVectorForm
        source = node.args[0]
        if node.op in ("select", "branch"):
            return self._chosen(node.op, self._condition(node), *map(self._wide, node.args[1:]))
        if node.op not in ("cast", "bitcast"):
            return self._applied(node.op, [*map(self._wide, node.args)], node.dtype is I64)
        if source.dtype.size == 8:
            return _pair(self._wide(source))
        if source.dtype is U32 or node.dtype is not I64:
            return Pair.of_word(Value(source) if source.dtype is U32 else self._word(source))
        return Offsets(ix.ZERO, self._word(source), int(source.dtype.lowest), int(source.dtype.highest))

    def _checked(self, check: Check) -> Pair:
        value, extent = _pair(self._wide(check.value)), _pair(self._index(check.extent))
        value = (value + extent).where(value.is_negative, value) if check.wrap else value
        # Without its sign, a negative value is beyond every extent.
        is_bad = extent.compare("le", value, signed=False).op(REPORT)
        self.checks[is_bad.expr] = check
        return Offsets.uniform(ix.ZERO).pair.where(is_bad, value)

    def _chosen(self, op: str, condition: Value, a: _Wide, b: _Wide) -> _Wide:
        if op == "select" and isinstance(a, Offsets) and isinstance(b, Offsets):
            try:
                return a.where(condition, b)
            except OutOfRange:
                pass
        return _pair(a).where(condition, _pair(b), op)

    def _applied(self, op: str, args: Sequence[_Wide], signed: bool = True) -> _Wide:
        offsets = [arg for arg in args if isinstance(arg, Offsets)]
        if len(offsets) == len(args):
            try:
                return _on_offsets(op, *offsets)
            except OutOfRange:
                pass
        return _on_pairs(op, signed, *map(_pair, args))

    def _index(self, x: Index) -> _Wide:
        varying = [(monomial, c) for monomial, c in x.terms if any(self.axis in atom.free for atom in monomial)]
        total = self._uniform(x - ix.total(ix.product([c, *monomial]) for monomial, c in varying))
        for monomial, coefficient in varying:
            steady = ix.product([coefficient, *(atom for atom in monomial if self.axis not in atom.free)])
            factors = [self._atom(atom) for atom in monomial if self.axis in atom.free]
            factors += [] if steady is ix.ONE else [self._uniform(steady)]
            total = self._applied("add", [total, functools.reduce(lambda a, b: self._applied("mul", [a, b]), factors)])
        return total

    def _atom(self, atom: ix.Atom) -> _Wide:
        if isinstance(atom, Data):
            return self._wide(atom.value)
        if not isinstance(atom, Call):
            return self.own
        a, divisor = self._index(atom.a), atom.b
        if atom.op in ("min", "max"):
            return self._applied(atom.op, [a, self._index(atom.b)])
        if isinstance(a, Pair) and (divisor.const or 0) > 0 and ix.nonneg(atom.a):
            whole = a.divided(divisor.const or 1)
            return whole if atom.op == "//" else a - whole * Offsets.uniform(divisor).pair
        if not isinstance(a, Offsets) or self.axis in divisor.free or not ix.nonneg(divisor, self.facts):
            raise _NoVectorForm
        try:
            if atom.op == "%" and divisor.const is not None:
                return a.remainder(divisor)
            quotient = a.floor_divided(divisor)
        except OutOfRange:
            raise _NoVectorForm from None
        if atom.op == "//":
            return quotient
        left = a.pair - quotient.pair * Pair.of_scalar(ex.value_of(divisor))
        return left.where(Value(ex.compare("lt", 0, divisor, self.facts)), Offsets.uniform(ix.ZERO).pair)


def _on_offsets(op: str, a: Offsets, *others: Offsets) -> Offsets:
    if op in _ARITHMETIC or op == "abs":
        result: Offsets = _ARITHMETIC.get(op, operator.abs)(a, *others)
        return result
    if op in ("min", "max"):
        return a.extreme(op, *others)
    number = others[0].base.const if others and others[0].is_uniform else None
    if op == "quotient" and number is not None and number > 0:
        if a.base is ix.ZERO and number <= I32.highest:
            return Offsets(ix.ZERO, a.lanes.op("quotient", number), a.least // number, -(-a.most // number))
        return a.positive_part().floor_divided(others[0].base) - (-a).positive_part().floor_divided(others[0].base)
    raise OutOfRange


def _on_pairs(op: str, signed: bool, a: Pair, *others: Pair) -> Pair:
    if op in _ARITHMETIC:
        result: Pair = _ARITHMETIC[op](a, *others)
        return result
    if op in ("and", "or", "xor", "not"):
        return a.bitwise(op, *others)
    if op == "abs":
        return (-a).where(a.is_negative, a) if signed else a
    if op in ("min", "max"):
        is_less = a.compare("lt", others[0], signed)
        return a.where(is_less, others[0]) if op == "min" else others[0].where(is_less, a)
    if op in ("shl", "shr"):
        return a.shifted_left(others[0].low) if op == "shl" else a.shifted_right(others[0].low, signed)
    high, low = (others[0].high.expr, others[0].low.expr) if op == "quotient" else (None, None)
    if not isinstance(high, Const) or not isinstance(low, Const) or (signed and high.value > I32.highest):
        raise _NoVectorForm
    divisor = high.value << 32 | low.value
    if not signed:
        return a.divided(divisor)
    size = (-a).where(a.is_negative, a).divided(divisor)
    return (-size).where(a.is_negative, size)
