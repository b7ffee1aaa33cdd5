"""Finds the values in which one more rounding could change a result by much more, because a jump follows.

A jump is a discontinuity in a function of floats: a comparison, a rounding, a remainder, a cast to an integer or a
bool, or an argmax. Every rewrite that changes how a value is rounded consults this analysis.
"""

import enum
import math
from collections.abc import Callable

import numpy as np

from texpr.ir import expr as ex
from texpr.ir.contraction import is_float_contraction
from texpr.ir.dtypes import F32
from texpr.ir.expr import Apply, Const, Expr, Load, Reduce, Stage
from texpr.ir.primitives import COMPARISONS, MATH
from texpr.ir.program import Constant, Loop, Program, formulas, taken_whole, weights_of

_STEPS = {"floor", "ceil", "round", "trunc", "floordiv", "mod", "fmod"}
_WEIGHTS_SAMPLED = 4096


class _Reaches(enum.IntEnum):
    NOTHING = 0
    ARGMAX = 1  # which jumps only where two of its terms are equal
    JUMP = 2


def feeding_jumps(program: Program, stops: Callable[[Reduce], bool] | None = None) -> set[Stage | Expr]:
    """Returns the stages, and the nodes of their formulas, whose values reach a jump in this call or a later one.

    The search does not look behind a reduction that `stops` it.
    """
    reaches: dict[Stage | Expr, _Reaches] = {x: _Reaches.JUMP for x in program.outputs.values() if program.feeds_jump}
    for loop in (stage for stage in program.stages if isinstance(stage, Loop)):
        inner = feeding_jumps(loop.body, stops)
        # Whatever a step reads may reach the state, and so a jump in a later step.
        is_carried = not inner.isdisjoint(loop.body.inputs[: loop.states])
        pairs = zip(loop.body.inputs, loop.sources)
        reaches |= {source: _Reaches.JUMP for own, source in pairs if is_carried or own in inner}
    states = [state for state in program.inputs if state.inout]
    while True:
        for stage in reversed(program.stages):
            level = reaches.get(stage, _Reaches.NOTHING)
            for source in taken_whole(stage):
                _raise(reaches, source, level)
            for formula in formulas(stage):
                _raise(reaches, formula, level)
                _propagate(reaches, formula, stops)
        carried = [_raise(reaches, program.outputs[s.name], reaches.get(s, _Reaches.NOTHING)) for s in states]
        if not any(carried):
            return set(reaches)


def _raise(reaches: dict[Stage | Expr, _Reaches], value: Stage | Expr, level: _Reaches) -> bool:
    """Records that a value reaches at least `level`, and returns whether that is new."""
    if level <= reaches.get(value, _Reaches.NOTHING):
        return False
    reaches[value] = level
    return True


def _propagate(reaches: dict[Stage | Expr, _Reaches], formula: Expr, stops: Callable[[Reduce], bool] | None) -> None:
    for node in reversed(list(ex.walk(formula))):
        level = reaches.get(node, _Reaches.NOTHING)
        if isinstance(node, Load):
            _raise(reaches, node.stage, level)
        elif isinstance(node, Reduce):
            if node.combine.startswith("arg") and node.body.dtype.is_float:
                level = max(level, _Reaches.ARGMAX)
            elif (level is _Reaches.ARGMAX and _is_classifier(node)) or (stops and stops(node)):
                level = _Reaches.NOTHING
        elif isinstance(node, Apply) and node.op == "copysign":
            _raise(reaches, node.args[1], _Reaches.JUMP)
        elif isinstance(node, Apply) and level is not _Reaches.JUMP and _jumps(node, formula):
            level = _Reaches.JUMP
        for part in (*node.operands(), *node.scoped()):
            _raise(reaches, part, level)


def _jumps(node: Apply, formula: Expr) -> bool:
    if not node.args[-1].dtype.is_float:
        return False
    if node.op not in COMPARISONS:
        return node.op in _STEPS or not node.dtype.is_float
    a, b = node.args
    is_about_nan_or_infinity = a is b or any(isinstance(x, Const) and not math.isfinite(x.value) for x in (a, b))
    return not is_about_nan_or_infinity and not _is_continuous(formula, node)


def _is_continuous(formula: Expr, comparison: Apply) -> bool:
    """Returns whether a formula has the same value on both sides of a comparison's boundary, as a ReLU has."""
    moving, edge = sorted(comparison.args, key=lambda side: isinstance(side, Const))
    if moving in ex.walk(edge):
        moving, edge = edge, moving
    boundaries = [{moving: edge}]
    if isinstance(moving, Apply) and moving.op == "abs" and isinstance(edge, Const):
        boundaries = [{moving.args[0]: ex.const(sign * edge.value, edge.dtype)} for sign in (1, -1)]
    unknowns: dict[tuple[Expr, ...], Expr] = {}
    return all(
        _assuming(formula, {**boundary, comparison: ex.TRUE}, unknowns)
        is _assuming(formula, {**boundary, comparison: ex.FALSE}, unknowns)
        for boundary in boundaries
    )


def _assuming(formula: Expr, given: dict[Expr, Expr], unknowns: dict[tuple[Expr, ...], Expr]) -> Expr:
    """Simplifies a formula in which some nodes have given values. Equal results are the same object.

    A reduction is not interned, so one that changes is replaced by an unknown that stands for it and its parts.
    """
    values = dict(given)
    for node in ex.walk(formula, done=given):
        old = (*node.operands(), *node.scoped())
        new = tuple(values[part] for part in old)
        if new == old:
            values[node] = node
        elif isinstance(node, Apply) and not (node.op in COMPARISONS and new[0] is new[1]):
            values[node] = _simplified(node, new)
        else:  # another comparison on the same boundary could go either way, so it is not decided
            values[node] = unknowns.setdefault((node, *new), ex.load(Stage("unknown", node.dtype, ()), []))
        if isinstance(value := values[node], Const) and value.value == 0:
            values[node] = ex.const(0, node.dtype)  # -0.0 is no jump away from 0.0
    return values[formula]


def _simplified(node: Apply, args: tuple[Expr, ...]) -> Expr:
    """Applies an operation with the rules of real numbers, which `ex.op` may not use."""
    zero = ex.const(0, node.dtype)
    if node.op in ("cast", "bitcast"):
        return (ex.cast if node.op == "cast" else ex.bitcast)(args[0], node.dtype)
    if (node.op == "mul" and zero in args) or (node.op == "sub" and args[0] is args[1]):
        return zero
    if node.op in ("add", "sub") and args[1] is zero:
        return args[0]
    return args[1] if node.op == "add" and args[0] is zero else ex.op(node.op, *args)


def _is_classifier(total: Reduce) -> bool:
    """Returns whether a sum is a dense layer, with one row for each sample and weights of full precision.

    Its products are rounded, in an order that is left open, so an exact tie between two scores is an accident. That
    does not hold for a layer over the pixels of an image, where a blank region ties all the scores at 0.
    """
    axes = [axis for axis in total.free if not axis.is_dim]
    if not is_float_contraction(total) or total.dtype is not F32 or len(axes) > 2:
        return False
    if any(x.var is None and not x.free.isdisjoint(axes) for read in ex.loads(total.body) for x in read.subscripts):
        return False  # a sliding window, or pixels that a reshape has made rows
    weights = [f.stage for f in ex.factors(total.body) if isinstance(f, Load) and isinstance(f.stage, Constant)]
    samples = [weight.array.flat[:_WEIGHTS_SAMPLED].astype(np.float32) for weight in weights]
    return any(2 * np.count_nonzero(sample.view(np.uint32) & 0xFF) > sample.size for sample in samples)


def already_rounded(program: Program) -> set[Stage]:
    """Returns the stages that are not exact anyway: quantised weights, and floats that `is_rounded` holds for."""
    found = {stage for stage in weights_of(program) if stage.dtype.is_int and stage.dtype.size == 1}
    for stage in program.stages:
        if not found.isdisjoint(taken_whole(stage)) or any(is_rounded(e, found) for e in formulas(stage)):
            found.add(stage)
    return found


def is_rounded(formula: Expr, stages: set[Stage]) -> bool:
    """Returns whether a value follows from a root, a transcendental function or one of `stages`, with no jump since."""
    found: set[Expr] = set()
    for node in ex.walk(formula):
        name = node.op if isinstance(node, Apply) else None
        follows = name in MATH or name == "sqrt" or not found.isdisjoint((*node.operands(), *node.scoped()))
        if node.stage in stages if isinstance(node, Load) else follows and node.dtype.is_float and name not in _STEPS:
            found.add(node)
    return formula in found
