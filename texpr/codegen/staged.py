"""The tile IR of machines whose arithmetic reaches local memory only, one operation over a whole tile at a time.

Once a kernel is staged, a plain `Map` with axes only moves data. All else is one of the maps here.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from texpr.codegen.tile import Buffer, For, If, Let, Map, Statement, buffer_of, formulas, statements
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, I64, DType
from texpr.ir.expr import Check, Expr, IndexValue, Load, Op
from texpr.ir.index import Call, Data, Index, Var


@dataclass(frozen=True)
class Pointer:
    """Where an operand starts, and the type that an instruction takes it for."""

    at: Load
    dtype: DType


Argument: TypeAlias = Pointer | Expr | Index | str


@dataclass(frozen=True)
class Instruction(Map):
    """A call of an intrinsic. It writes from `out` onwards, and `value` lists what it reads."""

    name: str
    args: tuple[Argument, ...]
    in_place: tuple[Load, ...]  # the operands that `out` may coincide with
    note: str  # the formula that it is a part of


@dataclass(frozen=True)
class ScalarLoop(Map):
    reason: str


@dataclass(frozen=True)
class Overlapped(Map):
    """A transfer that runs beside its loop's arithmetic: a load one step ahead, or a store one step behind.

    It uses `twin` in place of its local buffer, and the two change places after each step.
    """

    twin: Buffer

    @property
    def is_load(self) -> bool:
        return buffer_of(self.out).local

    @property
    def tile(self) -> Buffer:
        assert isinstance(self.value, Load)
        return buffer_of(self.out if self.is_load else self.value)


@dataclass(frozen=True)
class Once(If):
    """The start of a task that is the same in all of them, so that a core need not repeat it."""


def instruction(
    name: str, out: Load, args: Sequence[Argument], reads: Sequence[Expr], in_place: Sequence[Load], note: str
) -> Instruction:
    counts = [ex.value_of(arg) for arg in args if isinstance(arg, Index) and arg.const is None]
    return Instruction((), out, Op(out.dtype, name, (*reads, *counts)), name, tuple(args), tuple(in_place), note)


def reads(step: Statement) -> list[Buffer]:
    """The buffers that a statement itself reads."""
    found = [read for e in formulas(step)[isinstance(step, Map) :] for read in ex.loads(e)]
    return [buffer_of(read) for read in (*found, *(ex.loads(step.out)[:-1] if isinstance(step, Map) else ()))]


def written(body: Sequence[Statement]) -> list[Buffer]:
    return [buffer_of(step.out) for step in statements(body) if isinstance(step, Map)]


def accessed(body: Sequence[Statement]) -> list[Buffer]:
    return [*(buffer for step in statements(body) for buffer in reads(step)), *written(body)]


def variables(step: Map) -> frozenset[Var]:
    """Returns the variables that a step takes from the code around it."""
    return (step.out.free | step.value.free).difference(step.axes).union(*(axis.size.free for axis in step.axes))


class _Moved(ex.Rewriter):
    def __init__(self, homes: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self.homes = homes

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if isinstance(result, Load) and result.stage in self.homes:
            return ex.load(self.homes[buffer_of(result)], result.subscripts)
        return result

    def load(self, at: Load) -> Load:
        result = self.expr(at)
        assert isinstance(result, Load)
        return result

    def argument(self, arg: Argument) -> Argument:
        if isinstance(arg, Pointer):
            return Pointer(self.load(arg.at), arg.dtype)
        return self.expr(arg) if isinstance(arg, Expr) else arg

    def statement(self, step: Statement) -> Statement:
        if self.homes.keys().isdisjoint(accessed([step])):
            return step
        if isinstance(step, Instruction):
            value = Op(step.value.dtype, step.name, tuple(map(self.expr, step.value.operands())))
            args, in_place = tuple(map(self.argument, step.args)), tuple(map(self.load, step.in_place))
            return replace(step, out=self.load(step.out), value=value, args=args, in_place=in_place)
        if isinstance(step, Map):
            return replace(step, out=self.load(step.out), value=self.expr(step.value))
        if isinstance(step, Let):
            return Let(step.var, self.index(step.value))
        assert isinstance(step, For | If)
        step = replace(step, body=[self.statement(inner) for inner in step.body])
        return replace(step, condition=self.expr(step.condition)) if isinstance(step, If) else step


def moved(body: Sequence[Statement], homes: Mapping[Buffer, Buffer]) -> list[Statement]:
    """The statements, with each buffer's contents kept in its home instead."""
    return list(map(_Moved(homes).statement, body))


def quotients(offset: Index, axis: Var) -> Iterator[Call]:
    """The divisions that cut an axis into runs, such as those of a reshape."""
    for call in offset.calls():
        if call.op in ("//", "%") and call.a.stride(axis) is ix.ONE and call.b.is_size and not call.data:
            yield call


def within_run(x: Index, division: Call, quotient: Index) -> Index:
    """`x` where the division is known to give `quotient`."""

    def atom(part: ix.Atom) -> Index:
        if not isinstance(part, Call):
            return ix.index(part)
        if part.op in ("//", "%") and part.a is division.a and part.b is division.b:
            return quotient if part.op == "//" else part.a - quotient * part.b
        return ix.call(part.op, within_run(part.a, division, quotient), within_run(part.b, division, quotient))

    return ix.total(ix.product([coefficient, *map(atom, monomial)]) for monomial, coefficient in x.terms)


def _exact(e: Expr, axis: Var) -> Index | None:
    """A sum of integers as it would be if nothing wrapped. Where that is a valid subscript, it is the true value."""
    if axis not in e.free or isinstance(e, IndexValue):
        return ex.index_of(e)
    if not isinstance(e, Op) or e.op not in ("cast", "add", "sub") or not {e.dtype, e.args[0].dtype} <= {I32, I64}:
        return None
    a, b = _exact(e.args[0], axis), _exact(e.args[-1], axis)
    return None if a is None or b is None else a if e.op == "cast" else a + b if e.op == "add" else a - b


def checked_ranges(offset: Index, axis: Var) -> Iterator[tuple[Data, Index]]:
    """The subscripts that are tested at run time and that run along an axis, each with its untested value."""
    for atom in offset.data:
        value = _exact(atom.value.value, axis) if isinstance(atom.value, Check) else None
        if value is not None and value.stride(axis) is ix.ONE:
            yield atom, value


def unchecked(offset: Index, ranges: Mapping[Data, Index]) -> Index:
    return ix.replace(offset, lambda atom: ranges.get(atom, atom) if isinstance(atom, Data) else atom)


def step_of(access: Load, axis: Var) -> Index | None:
    """The stride of an axis, at least within each of its runs and where it is in range. None if it has none."""
    offset = unchecked(access.subscripts[0], dict(checked_ranges(access.subscripts[0], axis)))
    while (division := next(quotients(offset, axis), None)) is not None:
        offset = within_run(offset, division, ix.index(Var("run", signed=True)))
    return offset.stride(axis)
