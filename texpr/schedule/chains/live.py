"""Says which terms of a chain matter, and which of its masks and guards the tiler must still evaluate."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import loop_axes
from texpr.ir.expr import Apply, Check, Const, Expr, Load, Reduce
from texpr.ir.index import Var
from texpr.ir.primitives import identity
from texpr.schedule.chains import masks
from texpr.schedule.chains.masks import Range, Tests, conjuncts
from texpr.schedule.chains.totals import Total


@dataclass(frozen=True)
class Live:
    """Every term of a row is neutral outside that row's `range`, and where one of the `searched` tests fails."""

    range: Range
    exact: dict[Expr, Range]  # the tests that pass just in a range
    searched: Tests  # those that only a search along the axis can turn into a range

    @property
    def skips(self) -> bool:
        return bool(self.searched) or self.range.begin is not ix.ZERO or bool(self.exact) or not self.range.exact

    def where(self, tests: Sequence[Expr]) -> Range | None:
        """Returns the range in which all the tests pass, if each is solved exactly."""
        if not tests or not all(test in self.exact for test in tests):
            return None
        return functools.reduce(operator.and_, (self.exact[test] for test in tests))


def _reads_tensors_only(e: Expr, totals: Sequence[Total]) -> bool:
    own = {total.result.stage for total in totals} | {total.weight.shift.stage for total in totals if total.weight}
    return not ex.contains(e, Reduce) and own.isdisjoint(read.stage for read in ex.loads(e))


def _is_separable(test: Expr, rows: Var | None, axis: Var) -> bool:
    """Returns whether a test is the same for all rows, or compares an integer of the row with one of the term."""
    if rows not in test.free:
        return True
    if not isinstance(test, Apply) or test.op not in ("lt", "le", "eq") or test.args[0].dtype.kind != "i":
        return False
    return not any({rows, axis} <= side.free for side in test.args)


def live_terms(totals: Sequence[Total], rows: Var | None, axis: Var) -> Live:
    finite = {total.weight.shift for total in totals if total.weight}
    each = (masks.live_tests(total.term, identity(total.combine, total.term.dtype), finite) for total in totals)
    columns = {total.column for total in totals}
    tests = [
        test
        for test in functools.reduce(masks.common, each)
        if axis in test.free and columns.isdisjoint(loop_axes(test)) and _reads_tensors_only(test, totals)
    ]
    ranges = {test: found for test in tests if (found := masks.solved(test, axis)) is not None}
    searched = tuple(test for test in tests if test not in ranges and _is_separable(test, rows, axis))
    searched = () if axis.size is masks.UNBOUNDED else searched  # places are searched as i32
    whole = functools.reduce(operator.and_, ranges.values(), Range(ix.ZERO, axis.size))
    return Live(whole, {test: found for test, found in ranges.items() if found.exact}, searched)


class Unguarding(ex.Rewriter):
    """Removes the tests that pass throughout the live range of a run of rows, and the guards that it makes needless.

    A read that all rows share is safe wherever it is safe for one of them. So it is safe from the first live term of
    any row to the last, unless there is a gap between the rows' ranges. `needs_touching` says if that could matter.
    """

    def __init__(self, live: Live, rows: Var | None, axis: Var) -> None:
        super().__init__()
        self.live, self.rows, self.axis = live, rows, axis
        self.needs_touching = False
        self.done.update(masks.passing([test for test in live.exact if rows not in test.free]))

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op == "branch" and isinstance(node.args[1], Load | Check):
            (guard, read, nothing), rows = node.args, self.rows
            found = self.live.where(conjuncts(guard))
            if found is not None and self.axis not in read.free and isinstance(nothing, Const):
                return ex.op("branch", ex.compare("lt", found.begin, found.end), self.expr(read), nothing)
            if found is not None and rows not in read.free and isinstance(nothing, Const):
                whole = self.live.range
                self.needs_touching |= rows in guard.free and rows in whole.begin.free and rows in whole.end.free
                return self.expr(read)
        return super().visit(node)
