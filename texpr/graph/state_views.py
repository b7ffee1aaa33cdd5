"""Turns a scatter into a cast or a reshape of state into a scatter into the state itself, which can be in place.

A scatter that combines values works in f32 or u8, so the front end casts the whole of an f16, bf16 or bool target to
that type and back. This pass removes those casts, and widens only the elements that the scatter touches.
"""

from collections.abc import Sequence
from dataclasses import replace

from texpr.graph.axes import points
from texpr.graph.state import stored, with_stored_places
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, U8
from texpr.ir.expr import Apply, Const, Expr, Load, Stage
from texpr.ir.index import Index, IndexLike, Var
from texpr.ir.primitives import COMBINERS
from texpr.ir.program import Compute, Input, Program, Scatter, StageRewriter, axes_for, compute, rebound, transform

_PAIRS_PER_ELEMENT = 16  # comparisons of two subscripts that take as long as widening an element and writing it back
_FEW_PAIRS = 1 << 16


def dissolve_state_views(program: Program) -> Program:
    versions = {stage for state in program.inputs if state.inout for stage in _versions(program, state)}
    direct: dict[Stage, Stage] = {}  # each version, in the state's own type and shape

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        rewriter = _DirectReads(new, direct)
        result = rewriter.stage(stage)
        if stage not in versions or (source := _previous(stage)) is None:
            return result
        direct[stage] = state = direct.get(source, new[source])
        if isinstance(result, Scatter):
            result = replace(
                result, shape=state.shape, subscripts=_reshaped(result.subscripts, stage.shape, state.shape)
            )
            direct[stage] = _narrowed(result, state)
        if (stage.dtype, stage.shape) == (state.dtype, state.shape):
            return direct[stage]
        axes = axes_for(stage.shape)
        return compute(stage.name, axes, rewriter.read(stage, tuple(map(ix.index, axes))))

    return transform(program, rebuild) if versions else program


class _DirectReads(StageRewriter):
    def __init__(self, new: dict[Stage, Stage], direct: dict[Stage, Stage]) -> None:
        super().__init__(new)
        self.direct = direct

    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        source = self.direct.get(stage) or self.new[stage]
        return ex.cast(ex.load(source, _reshaped(subscripts, stage.shape, source.shape)), stage.dtype)


def _reshaped(subscripts: tuple[Index, ...], old: Sequence[Index], new: Sequence[Index]) -> tuple[Index, ...]:
    """Returns the subscripts of the same element after a reshape from `old` to `new`."""
    if tuple(old) == tuple(new):
        return subscripts
    rest, found = ix.recombine(ix.flat(subscripts, old)), []
    for size in reversed(new[1:]):
        rest, position = ix.divide(rest, size)
        found.append(position)
    return (rest, *reversed(found))


def _previous(stage: Stage) -> Stage | None:
    """Returns the target of a scatter, or what a stage only casts or reshapes."""
    if isinstance(stage, Scatter):
        return stage.target
    if not isinstance(stage, Compute):
        return None
    read = stage.body.args[0] if isinstance(stage.body, Apply) and stage.body.op == "cast" else stage.body
    if not isinstance(read, Load) or ix.product(read.stage.shape) is not ix.product(stage.shape):
        return None
    own = ix.flat((ix.ZERO if axis.size is ix.ONE else ix.index(axis) for axis in stage.axes), stage.shape)
    return read.stage if ix.recombine(ix.flat(read.subscripts, read.stage.shape)) is own else None


def _versions(program: Program, state: Input) -> list[Stage]:
    """Returns the scatters and views that lead from a state to its new value, if the views can be removed."""
    chain, stage = [], program.outputs[state.name]
    while (source := _previous(stage)) is not None:
        chain.append(stage)
        stage = source
    wide = [version for version in chain if version.dtype is not state.dtype]
    if stage is not state or not state.shape or not {*program.outputs.values()}.isdisjoint(wide):
        return []
    if all(isinstance(version, Scatter) for version in chain) or not any(isinstance(v, Scatter) for v in chain):
        return []
    if state.dtype is BOOL:
        keeps_values = all(v.dtype is U8 and (not isinstance(v, Scatter) or _writes_bools(v)) for v in wide)
    else:
        keeps_values = all(version.dtype is state.dtype.computed for version in wide)
    return chain if keeps_values else []


def _writes_bools(scatter: Scatter) -> bool:
    value = scatter.value
    is_cast = isinstance(value, Apply) and value.op == "cast" and value.args[0].dtype is BOOL
    return scatter.combine != "sum" and (is_cast or (isinstance(value, Const) and value.value <= 1))


def _narrowed(scatter: Scatter, target: Stage) -> Stage:
    """Returns the same update of a narrow target, in which each element is rounded once."""
    dtype, combine = target.dtype, scatter.combine
    if combine in (None, "max", "min") or dtype in (BOOL, scatter.dtype):  # rounding first changes nothing
        return replace(scatter, dtype=dtype, target=target, value=ex.cast(scatter.value, dtype))
    assert combine is not None
    repeating = _repeating_axes(scatter)
    if not repeating:
        value = ex.op(COMBINERS[combine], _old_elements(scatter, target), scatter.value)
        return replace(scatter, dtype=dtype, target=target, value=ex.cast(value, dtype), combine=None, unordered=False)
    # Finding the points that meet takes quadratic time, so very many points are better served by a wide copy.
    pairs = points(scatter.axes if any(len(x.free & {*scatter.axes}) > 1 for x in scatter.subscripts) else repeating)
    spare = _PAIRS_PER_ELEMENT * ix.product(target.shape) + _FEW_PAIRS - pairs * points(repeating)
    are_few = ix.minimum(ix.maximum(spare, 0), 1)
    if are_few is not ix.ZERO:
        target = _through_slots(scatter, target, repeating, are_few)
    return target if are_few is ix.ONE else _through_copy(scatter, target, repeating[0], 1 - are_few)


def _old_elements(scatter: Scatter, target: Stage) -> Expr:
    """Returns the widened element that each point updates, or 0 at a point that is skipped."""
    old = ex.cast(ex.load(target, scatter.subscripts), scatter.dtype)
    return ex.op("branch", scatter.where, old, ex.const(0, old.dtype))


def _repeating_axes(scatter: Scatter) -> list[Var]:
    """Returns the axes along which two points may write the same element. The subscripts determine the others."""
    unknown = [axis for axis in scatter.axes if axis.size is not ix.ONE]
    for x in scatter.subscripts * len(unknown):
        if len(axes := [axis for axis in unknown if axis in x.free]) == 1:
            if (step := x.stride(axes[0])) is not None and step.const:
                unknown.remove(axes[0])
    return unknown


def _over(scatter: Scatter, axes: tuple[Var, ...], values: dict[Var, IndexLike]) -> Scatter:
    rewriter = ex.Rewriter(values)
    where, at = rewriter.expr(scatter.where), tuple(map(rewriter.index, scatter.subscripts))
    return replace(scatter, axes=axes, subscripts=at, value=rewriter.expr(scatter.value), where=where)


def _through_slots(scatter: Scatter, target: Stage, repeating: list[Var], enabled: Index) -> Stage:
    """Combines the values in a wide slot for each point. Points that meet share the slot of the first of them."""
    name, others = scatter.name, [axis for axis in scatter.axes if axis not in repeating]
    point, other = (Var("point", points(repeating) * enabled) for _ in range(2))
    axes, places = (point, *others), _reshaped((ix.index(point),), [point.size], [axis.size for axis in repeating])
    scatter = with_stored_places(_over(scatter, axes, dict(zip(repeating, places))), lambda e: True)
    varying = [x for x in scatter.subscripts if point in x.free]
    same = [ex.compare("eq", x, ex.substitute_index(x, {point: other})) for x in varying]
    is_written = ex.substitute(scatter.where, {point: other}) if point in scatter.where.free else ex.TRUE
    meets = ex.fold("and", [is_written, *same])
    slot = ex.index_of(stored(ex.reduce("argmax", [other], ex.cast(meets, U8)), axes, f"{name}.slot"))
    old = rebound(f"{name}.old", axes, _old_elements(scatter, target))
    at = (slot, *map(ix.index, others))
    slots = StageRewriter({}).stage(replace(scatter, name=f"{name}.slots", target=old, subscripts=at))
    value = ex.cast(ex.load(slots, at), target.dtype)
    return replace(scatter, dtype=target.dtype, target=target, value=value, combine=None, unordered=False)


def _through_copy(scatter: Scatter, target: Stage, first: Var, enabled: Index) -> Stage:
    """Combines the values in a wide copy of the whole target, which is empty unless `enabled` is 1."""
    axes = axes_for([size * enabled for size in target.shape])
    point = Var(first.name, first.size * enabled)
    copy = rebound(f"{scatter.name}.copy", axes, ex.cast(ex.load(target, axes), scatter.dtype))
    scatter = _over(scatter, tuple(point if axis is first else axis for axis in scatter.axes), {first: point})
    wide = StageRewriter({}).stage(replace(scatter, name=f"{scatter.name}.wide", target=copy))
    value = ex.cast(ex.load(wide, axes), target.dtype)
    return Scatter(scatter.name, target.dtype, target.shape, target, axes, tuple(map(ix.index, axes)), value, None)
