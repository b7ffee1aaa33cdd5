"""Gives tensors whose sizes only a run knows the room for the largest that they can be.

Such a tensor is computed where its indices lie below the true sizes, and is 0 elsewhere. Reductions run to the true
size. This serves counts from data, and the sizes in a loop's step that follow from the number of the step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from texpr.dsl import trace
from texpr.dsl.bounds import ScatterChecker, checked
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.bodies import with_bodies
from texpr.ir.dtypes import I64
from texpr.ir.expr import Check, Expr, Stage
from texpr.ir.index import Atom, Call, Index, Var
from texpr.ir.program import (
    Compute,
    Loop,
    Program,
    Scatter,
    StageRewriter,
    compute,
    dims_used,
    producers,
    relinked,
    transform,
)

Bounds = Mapping[Var, Index]  # the most that each of some dims can be. The least is 0
_Range = tuple[Index, Index]


def _range_of(x: Index, bounds: Bounds) -> _Range | None:
    if x.free.isdisjoint(bounds):
        return x, x
    low = high = ix.ZERO
    for monomial, coefficient in x.terms:
        fixed = ix.product([coefficient, *(atom for atom in monomial if atom.free.isdisjoint(bounds))])
        moving = [_range_of_atom(atom, bounds) for atom in monomial if not atom.free.isdisjoint(bounds)]
        known = [found for found in moving if found is not None and (len(moving) == 1 or ix.nonneg(found[0]))]
        if len(known) < len(moving) or (moving and not ix.nonneg(fixed) and not ix.nonneg(-fixed)):
            return None
        ends = [fixed * ix.product(found[side] for found in known) for side in (0, 1)]
        least, most = ends if ix.nonneg(fixed) else ends[::-1]
        low, high = low + least, high + most
    return low, high


def _range_of_atom(atom: Atom, bounds: Bounds) -> _Range | None:
    if isinstance(atom, Var):
        most = capacity(bounds[atom], bounds)
        return None if most is None else (ix.ZERO, most)
    if (
        not isinstance(atom, Call)
        or (a := _range_of(atom.a, bounds)) is None
        or (b := _range_of(atom.b, bounds)) is None
    ):
        return None
    if atom.op in ("min", "max"):
        return ix.call(atom.op, a[0], b[0]), ix.call(atom.op, a[1], b[1])
    if not ix.nonneg(b[0]):
        return None
    if atom.op == "%":
        return ix.ZERO, b[1]
    if b[0] is b[1]:
        return a[0] // b[0], a[1] // b[0]
    return (ix.ZERO, a[1]) if ix.nonneg(a[0]) else None


def capacity(size: Index, bounds: Bounds) -> Index | None:
    """Returns the most that a size can be, in the other dims, or None if that has no formula."""
    found = _range_of(size, bounds)
    return None if found is None else size if found[1] is size else ix.maximum(found[1], 0)


def extents_of(stage: Stage) -> list[Index]:
    """Returns the sizes of a stage that need a capacity."""
    return [*stage.shape, *(axis.size for axis in stage.axes)] if isinstance(stage, Scatter) else list(stage.shape)


class _Widener(StageRewriter):
    """Rebuilds a stage over the capacities of its axes, with `values` for the dims that have those."""

    def __init__(self, new: dict[Stage, Stage], bounds: Bounds, values: Mapping[Var, Index]) -> None:
        super().__init__(new, values)
        self.bounds = bounds

    def widened(self, axes: Sequence[Var]) -> tuple[tuple[Var, ...], Expr]:
        """Returns the new axes, and the condition under which they are within the true sizes."""
        wide = tuple(Var(axis.name, capacity(axis.size, self.bounds)) for axis in axes)
        tests = [
            ex.compare("lt", new, self.index(old.size)) for new, old in zip(wide, axes) if new.size is not old.size
        ]
        self.values.update(zip(axes, wide))
        return wide, ex.fold("and", [ex.TRUE, *tests])

    def visit(self, node: Expr) -> Expr:
        """A fault's message can only give a size that the host knows."""
        if not isinstance(node, Check) or node.extent.free.isdisjoint(self.bounds):
            return super().visit(node)
        at, extent = self.expr(node.value), ex.value_of(self.index(node.extent))
        if node.wrap:
            at = ex.op("select", ex.op("lt", at, ex.const(0, I64)), ex.op("add", at, extent), at)
        at = ex.op("select", ex.op("lt", at, extent), at, ex.const(-1, I64))
        site = f"{node.site}. The run decides its length, within a capacity"
        return ex.check(at, capacity(node.extent, self.bounds) or ix.ZERO, False, site)

    def stage(self, old: Stage) -> Stage:
        if isinstance(old, Compute):
            axes, is_inside = self.widened(old.axes)
            return compute(old.name, axes, _where(is_inside, self.expr(old.body)), old.narrow)
        if not isinstance(old, Scatter):
            return super().stage(old)
        target, (axes, is_inside) = self.new[old.target], self.widened(old.axes)
        at = [self.index(x) for x in old.subscripts]
        at = [ex.index_of(_where(is_inside, ex.value_of(x))) if x.data or x.bulk else x for x in at]
        value, where = (_where(is_inside, self.expr(e)) for e in (old.value, old.where))
        return replace(old, shape=target.shape, target=target, axes=axes, subscripts=(*at,), value=value, where=where)


def _where(condition: Expr, value: Expr) -> Expr:
    return condition if value is ex.TRUE else ex.op("branch", condition, value, ex.const(0, value.dtype))


def _rechecked(stage: Stage) -> Stage:
    if isinstance(stage, Compute):
        return compute(stage.name, stage.axes, checked(stage.axes, stage.body, speculates=True), stage.narrow)
    if not isinstance(stage, Scatter):
        return stage
    checker = ScatterChecker(stage.axes, stage.where)
    at, value = checker.subscripts(stage.target, stage.subscripts), checker.value(stage.value)
    return replace(stage, subscripts=at, value=value, where=checker.where)


def with_counts(program: Program) -> Program:
    """Returns a program without sizes from data, in which they are integers that the kernels read.

    The guards on those sizes can be checked only after the run, so each read that depends on one is proved again.
    """
    bounds = {size.dim: size.most for size in program.sizes if size.most is not None}
    values: dict[Var, Index] = {}

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        if dims_used(stage).isdisjoint(bounds):
            result = relinked(stage, new)
        else:
            with trace.at(stage.name, None):
                result = _rechecked(_Widener(new, bounds, values).stage(stage))
        for size in (size for size in program.sizes if size.source is stage):
            count, most = ex.index_of(ex.load(result, ())), capacity(ix.index(size.dim), bounds)
            values[size.dim] = ix.minimum(ix.maximum(count, 0), most or ix.ZERO)
        return result

    with trace.tracing(program.name) as state:
        state.guards, state.facts = {guard.condition: guard for guard in program.guards}, program.facts
        return replace(transform(program, rebuild), guards=tuple(state.guards.values()), sizes=())


def step_bounds(loop: Loop) -> Bounds:
    return {loop.step: ix.maximum(loop.extent - 1, 0)}


def with_even_steps(program: Program) -> Program:
    """Returns a program in which no tensor of a loop's step has a shape that changes from step to step."""

    def evened(loop: Loop) -> Program:
        def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
            changes = any(loop.step in size.free for x in (stage, *producers(stage)) for size in extents_of(x))
            return _Widener(new, step_bounds(loop), {}).stage(stage) if changes else relinked(stage, new)

        return with_even_steps(transform(loop.body, rebuild))

    return with_bodies(program, evened)
