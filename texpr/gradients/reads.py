"""Adds up the gradient of a stage from the terms of all its reads."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.gradients.inversion import Read, gathered
from texpr.gradients.scattering import scattered
from texpr.gradients.terms import Term, merged, point_of, stage_of, stored
from texpr.ir import expr as ex
from texpr.ir.contraction import loop_axes
from texpr.ir.expr import Check, Expr, Load, Reduce, Stage
from texpr.ir.index import Var
from texpr.ir.program import Compute, axes_for

_MOST_TESTS, _COSTLIEST_TEST = 8, 40


def whole(gradient: Stage, gated: bool = False) -> Read:
    """Returns the read that adds each element of a gradient to the same element of another."""
    axes = axes_for(gradient.shape)
    element = ex.load(gradient, point_of(axes))
    value = ex.cast(element, gradient.dtype.computed)
    return Read(element.subscripts, Term(axes, value, value if gated else None))


def is_worth_repeating(test: Expr, axes: Sequence[Var]) -> bool:
    """A test is evaluated again for each stage that the gradient passes through, where a gate would cost less."""
    if ex.cost(test) > _COSTLIEST_TEST or ex.contains(test, Reduce) or ex.contains(test, Check):
        return False
    return not any(read.stage.dtype.size > 1 and len(loop_axes(read)) >= len(axes) > 0 for read in ex.loads(test))


def total_of(stage: Stage, axes: Sequence[Var], reads: Sequence[Read], start: Stage | None = None) -> Term:
    """Returns the gradient of a stage, added to `start`, as a term over `axes` that is safe at each of their points."""
    name, gathers = f"d_{stage.name}", [gathered(stage, axes, read) for read in reads]
    terms = [term for term in gathers if term is not None]
    terms += [Term(tuple(axes), ex.load(start, point_of(axes)))] if start else []
    total = merged(terms) if terms else Term(tuple(axes), ex.const(0, stage.dtype.computed))
    if scatters := [read for read, term in zip(reads, gathers) if term is None]:
        result = start if start and len(terms) == 1 else stage_of(name, axes, total.dense)
        for read in scatters:
            result = scattered(name, result, read)
        is_masked = total.is_masked or any(read.term.is_masked for read in scatters)
        element = ex.load(result, point_of(axes))
        return Term(tuple(axes), element, element if is_masked else None)
    tests = total.tests[:_MOST_TESTS]
    kept = next((tests[:n] for n, test in enumerate(tests) if not is_worth_repeating(test, axes)), tests)
    if len(kept) < len(total.tests):
        total = Term((*axes, *kept), value := total.dense, value)
    narrow = stage.narrow or stage.dtype if isinstance(stage, Compute) else None
    return replace(stored(name, total, narrow), narrow=None)


def stage_for(name: str, total: Term) -> Stage:
    """Returns a stage that holds a gradient, with 0 where its tests fail."""
    value, axes = total.dense, total.loops
    if isinstance(value, Load) and list(value.subscripts) == point_of(axes):
        if value.stage.shape == tuple(axis.size for axis in axes):
            return value.stage
    return stage_of(name, axes, value)


def gradient_of(stage: Stage, reads: Sequence[Read], start: Stage | None = None) -> Stage:
    """Returns the gradient of a stage, added to `start`, in the type that the stage is computed in."""
    return stage_for(f"d_{stage.name}", total_of(stage, axes_for(stage.shape), reads, start))
