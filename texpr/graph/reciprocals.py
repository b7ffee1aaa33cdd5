"""Turns a division by a constant into a multiplication, where the extra rounding cannot matter.

That is after a contraction, whose own rounding is left open, and before nothing that jumps:
`floor(x / 3)` must stay exact.
"""

from texpr.graph.narrow import is_contraction
from texpr.ir import expr as ex
from texpr.ir.expr import Const, Expr, Op, Reduce, Stage
from texpr.ir.primitives import COMPARISONS
from texpr.ir.program import Program, StageRewriter, formulas, producers, relinked, transform

_JUMPS = {*COMPARISONS, "floor", "ceil", "round", "trunc", "floordiv", "mod", "fmod", "copysign"}


def _jumps(node: Expr) -> bool:
    if isinstance(node, Op):
        return node.args[-1].dtype.is_float and (node.op in _JUMPS or not node.dtype.is_float)
    return isinstance(node, Reduce) and node.combine.startswith("arg")


class _Reciprocals(StageRewriter):
    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if isinstance(result, Op) and result.op == "div" and isinstance(divisor := result.args[1], Const):
            if 1e-30 < abs(divisor.value) < 1e30 and any(map(is_contraction, ex.walk(result.args[0]))):
                return ex.op("mul", result.args[0], ex.const(1 / divisor.value, result.dtype))
        return result


def feeding_jumps(program: Program) -> set[Stage]:
    """The stages in which one ulp could change a result by much more."""
    exact: set[Stage] = set()
    for stage in reversed(program.stages):
        if stage in exact or any(_jumps(node) for e in formulas(stage) for node in ex.walk(e)):
            exact.update([stage, *producers(stage)])
    return exact


def multiply_by_reciprocals(program: Program) -> Program:
    exact = feeding_jumps(program)

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        divides = any(isinstance(node, Op) and node.op == "div" for e in formulas(stage) for node in ex.walk(e))
        return _Reciprocals(new).stage(stage) if divides and stage not in exact else relinked(stage, new)

    return transform(program, rebuild)
