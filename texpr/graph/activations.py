"""Chooses the tensors that pass between kernels in f16 or bf16. Inside a kernel, all arithmetic stays in f32.

A stage may be rounded to its `narrow` type, which the formula or `precision=` gives it. That is done to the activations
of a network, which are the operands of its 16-bit contractions, their results, and maps of those. These stay in f32:

- all that an f32 or f64 output is computed from, unless `precision=` names it;
- a reduction other than a contraction or a maximum, such as the statistics of a norm;
- a value that reaches a jump or an exponential before it reaches another contraction, as logits do;
- a value that may be out of range: a power, an exponential, or the sum with a mask such as -3.4e38;
- outputs, state, and what a scan, a scatter or a collective takes whole.
"""

import math
from collections.abc import Iterator

from texpr.graph.jumps import feeding_jumps
from texpr.ir import expr as ex
from texpr.ir.bodies import with_bodies
from texpr.ir.contraction import is_float_contraction
from texpr.ir.dtypes import DType
from texpr.ir.expr import Apply, Const, Expr, Load, Reduce, Stage
from texpr.ir.program import Compute, Loop, Program, compute, formulas, relinked, taken_whole, toposort, transform

_EXPONENTIALS = {"exp", "exp2"}
_LARGEST_F16 = 65504


def keep_wide_outputs_exact(program: Program, is_all_wide: bool = False) -> Program:
    """Takes the `narrow` type from each stage that an output wider than 16 bits is computed from.

    This comes before the precision is lowered, which gives such a type to the stages that it names.
    """

    def wide_stages() -> list[Stage]:
        return toposort(x for x in program.outputs.values() if is_all_wide or (x.dtype.is_float and x.dtype.size > 2))

    loops = {stage for stage in wide_stages() if isinstance(stage, Loop)}
    program = with_bodies(program, lambda loop: keep_wide_outputs_exact(loop.body, loop in loops))
    wide = wide_stages()
    exact = {stage for stage in wide if isinstance(stage, Compute) and stage.narrow}

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = relinked(stage, new)
        if stage in exact and isinstance(result, Compute):
            return compute(result.name, result.axes, result.body)
        return result

    return transform(program, rebuild) if exact else program


def is_narrow_product(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.narrow is not None and is_float_contraction(node)


def _outside_sums(formula: Expr) -> Iterator[Expr]:
    """Yields the nodes of a formula, without entering a reduction other than a maximum or a minimum."""
    pending, seen = [formula], {formula}
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Reduce) or node.combine in ("max", "min"):
            fresh = [part for part in (*node.operands(), *node.scoped()) if part not in seen]
            pending += fresh
            seen.update(fresh)


def _mapped_from(formula: Expr) -> list[Stage]:
    return [node.stage for node in _outside_sums(formula) if isinstance(node, Load)]


def _operands(program: Program) -> set[Stage]:
    """Returns the stages that some 16-bit contraction multiplies as they are, or padded."""
    totals = (node for stage in program.stages for e in formulas(stage) for node in ex.walk(e))
    pending = [f for total in totals if is_narrow_product(total) for f in ex.factors(total.scoped()[0])]
    found = set()
    while pending:
        if isinstance(factor := pending.pop(), Load):
            found.add(factor.stage)
        elif isinstance(factor, Apply) and factor.op in ("cast", "branch"):
            pending += factor.scoped() or factor.args
    return found


def activations(program: Program) -> dict[Stage, DType]:
    """Returns the stages that a target may round if it stores them, each with the type that it would round to."""
    operands, found = _operands(program), dict[Stage, DType]()
    following: set[Stage] = set()  # the results of 16-bit contractions, and maps of them
    for stage in (stage for stage in program.stages if isinstance(stage, Compute)):
        totals = [node for node in _outside_sums(stage.body) if isinstance(node, Reduce)]
        if all(total.combine in ("max", "min") or is_narrow_product(total) for total in totals):
            if any(map(is_narrow_product, totals)) or not following.isdisjoint(_mapped_from(stage.body)):
                following.add(stage)
            if stage.narrow is not None and (stage in following or stage in operands):
                found[stage] = stage.narrow
    return found


def _before_exponentials(program: Program) -> set[Stage]:
    found: set[Stage] = set()
    for stage in reversed(program.stages):
        for formula in formulas(stage):
            powers = [node for node in ex.walk(formula) if isinstance(node, Apply) and node.op in _EXPONENTIALS]
            found.update(source for e in powers + [formula] * (stage in found) for source in _mapped_from(e))
    return found


def _may_be_huge(node: Expr) -> bool:
    if isinstance(node, Const):
        return node.dtype.is_float and _LARGEST_F16 < abs(node.value) < math.inf
    if not isinstance(node, Apply):
        return False
    return node.op in (*_EXPONENTIALS, "pow") or (node.op == "mul" and node.args[0] is node.args[1])


def _maps_of_huge_values(program: Program) -> set[Stage]:
    """An operand is not among them, since its contraction rounds it in any case."""
    operands, found = _operands(program), set[Stage]()
    for stage in (stage for stage in program.stages if stage not in operands):
        nodes = (node for formula in formulas(stage) for node in _outside_sums(formula))
        if any(node.stage in found if isinstance(node, Load) else _may_be_huge(node) for node in nodes):
            found.add(stage)
    return found


def stored_types(program: Program, passing: set[Stage]) -> dict[Stage, DType]:
    """Returns the 16-bit type for each activation among those that are `passing` between kernels."""
    if not (found := {stage: dtype for stage, dtype in activations(program).items() if stage in passing}):
        return {}
    wide = {*program.outputs.values(), *(source for stage in program.stages for source in taken_whole(stage))}
    wide |= _before_exponentials(program) | _maps_of_huge_values(program)
    wide |= {value for value in feeding_jumps(program, is_narrow_product) if isinstance(value, Stage)}
    return {stage: dtype for stage, dtype in found.items() if stage not in wide}
