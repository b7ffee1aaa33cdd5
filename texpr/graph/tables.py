"""Turns a lookup in a tiny constant table, such as the 16 levels of NF4, into selects on the bits of its subscript.

A vector unit gathers one element at a time, if it can at all, while a select takes a whole vector.
"""

from collections.abc import Sequence

from texpr.ir import expr as ex
from texpr.ir.dtypes import I32
from texpr.ir.expr import Apply, Expr, Reduce, Stage
from texpr.ir.index import Data, Index
from texpr.ir.program import Constant, Program, StageRewriter, formulas, transform
from texpr.ir.values import integer_range

_LARGEST = 16


def _position(stage: Stage, subscripts: Sequence[Index]) -> Expr | None:
    """Returns the subscript of a read of such a table, if it comes from data and cannot be out of range."""
    if not isinstance(stage, Constant) or stage.array.ndim != 1 or stage.array.size > _LARGEST:
        return None
    if not isinstance(atom := subscripts[0].atom, Data):
        return None
    value = atom.value.value if isinstance(atom.value, ex.Check) else atom.value
    low, high = integer_range(value)
    if low < 0 or high >= stage.array.size:
        return None
    return ex.cast(value.args[0] if isinstance(value, Apply) and value.op == "cast" else value, I32)


def _chosen(entries: Sequence[Expr], position: Expr, bit: int = 1) -> Expr:
    """Each level halves the entries by one bit of the position, from the lowest up."""
    if len(entries) == 1:
        return entries[0]
    is_clear = ex.op("eq", ex.op("and", position, ex.const(bit, I32)), ex.const(0, I32))
    pairs = (entries[first : first + 2] for first in range(0, len(entries), 2))
    return _chosen([ex.op("select", is_clear, pair[0], pair[-1]) for pair in pairs], position, 2 * bit)


class _Selecting(StageRewriter):
    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        if (position := _position(stage, subscripts)) is None:
            return super().read(stage, subscripts)
        assert isinstance(stage, Constant)
        entries = [ex.cast(ex.const(entry, stage.dtype), stage.dtype.computed) for entry in stage.array]
        return ex.cast(_chosen(entries, position), stage.dtype)

    def visit(self, node: Expr) -> Expr:
        """An entry of a narrow type is widened as a constant, and is not rounded to that type again."""
        if isinstance(node, Apply) and node.op == "cast" and isinstance(node.args[0], ex.Load):
            if isinstance(chosen := self.expr(node.args[0]), Apply) and chosen.op == "cast":
                return ex.cast(chosen.args[0], node.dtype)
        return super().visit(node)


def select_from_tables(program: Program) -> Program:
    """Rewrites the stages that look up each term of a reduction, since those repeat their lookups."""

    def looks_up(stage: Stage) -> bool:
        totals = (node for formula in formulas(stage) for node in ex.walk(formula) if isinstance(node, Reduce))
        return any(_position(read.stage, read.subscripts) for total in totals for read in ex.loads(total))

    if not (chosen := set(filter(looks_up, program.stages))):
        return program
    return transform(program, lambda stage, new: (_Selecting if stage in chosen else StageRewriter)(new).stage(stage))
