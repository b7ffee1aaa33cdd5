"""Adds a term to a gradient with a scatter, for a read whose subscripts cannot be solved."""

import functools
from collections.abc import Sequence

from texpr.dsl.bounds import ScatterChecker, largest
from texpr.dsl.data_sizes import data_size
from texpr.dsl.scalar import Scalar
from texpr.gradients.inversion import Read
from texpr.gradients.terms import Step, guarded, is_safe, reduced
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Stage
from texpr.ir.index import Call, Index, Var
from texpr.ir.program import Scatter


def scatter_of(
    name: str,
    target: Stage,
    axes: Sequence[Var],
    subscripts: Sequence[Index],
    value: Expr,
    combine: str | None,
    where: Expr,
) -> Scatter:
    """Returns a scatter with axes of its own, in which every access is safe."""
    fresh = ex.Rewriter()
    own = fresh.bind(axes)
    checker = ScatterChecker(own, fresh.expr(where))
    at = checker.subscripts(target, [*map(fresh.index, subscripts)])
    written = checker.value(fresh.expr(value))
    return Scatter(name, target.dtype, target.shape, target, own, at, written, combine, checker.where)


def scattered(name: str, target: Stage, read: Read) -> Stage:
    """Returns a gradient with one more read's term added to it."""
    read = _in_a_box(read.summed(name))
    term = read.term
    are_safe = all(is_safe(test, term.loops) for test in term.tests)
    where = ex.fold("and", [ex.TRUE, *term.tests]) if are_safe else guarded(term.tests, ex.TRUE)
    axes = [*(loop for loop in term.loops if loop not in read.loops), *read.loops]  # so that the last runs along memory
    return scatter_of(name, target, axes, read.subscripts, term.gated, "sum", where)


def _in_a_box(read: Read) -> Read:
    """Gives each ragged loop a capacity, and makes a test of its extent."""
    steps = list(read.term.steps)
    for position, loop in enumerate(steps):
        if isinstance(loop, Var) and not loop.size.is_size:
            wide = Var(loop.name, _capacity(loop.size, steps[:position]))
            steps[position : position + 1] = wide, ex.compare("lt", wide, loop.size)
            return _in_a_box(read.substituted({loop: wide}, steps))
    return read


def _limits(extent: Index) -> list[Index]:
    atom = extent.atom
    if isinstance(atom, Call) and atom.op == "min":
        return [*_limits(atom.a), *_limits(atom.b)]
    return [] if extent.data or (most := largest(extent)) is None else [ix.maximum(most, 0)]


def _capacity(extent: Index, around: Sequence[Step]) -> Index:
    """Returns a size that an extent never exceeds. If only the data limits it, that is a size from data."""
    if limits := _limits(extent):
        return functools.reduce(ix.minimum, limits)
    longest = reduced("max", around, ex.value_of(extent))
    return data_size(Scalar(ex.op("max", longest, ex.const(0, longest.dtype))), name="longest")
