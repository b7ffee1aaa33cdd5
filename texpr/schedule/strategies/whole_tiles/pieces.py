"""Cuts an operation that a vector unit cannot take whole into loops and conditions around ones that it can.

Each function adds statements to the builder, whose maps are still formulas over global memory.
"""

import contextlib
from collections.abc import Iterator, Sequence

from texpr.codegen.accesses import reads_global
from texpr.codegen.buffers import buffer_of
from texpr.codegen.tile import Let, Map, Sweep
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import Apply, Const, Expr, Load, Reduce
from texpr.ir.index import Index, IndexLike, Var
from texpr.ir.primitives import COMBINERS
from texpr.schedule.builder import TileBuilder
from texpr.schedule.ordered import Running


def part(builder: TileBuilder, name: str, length: Index, most: IndexLike) -> Var:
    """An axis of `length` elements, which is from 1 to `most`."""
    valid = Var(builder.names.fresh(f"{name}_len"))
    builder.body.append(Let(valid, length))
    builder.most[valid] = most
    builder.facts.append(valid - 1)
    return Var(name, valid)


def substituted(op: Map, axis: Var, value: Index, instead: Sequence[Var] = ()) -> Map:
    axes = tuple(new for old in op.axes for new in (instead if old is axis else [old]))
    out = ex.substitute(op.out, {axis: value})
    assert isinstance(out, Load)
    return Map(axes, out, ex.substitute(op.value, {axis: value}))


@contextlib.contextmanager
def one_at_a_time(builder: TileBuilder, op: Map, axis: Var) -> Iterator[Map]:
    with builder.loop(axis.name, axis.size) as at:
        yield substituted(op, axis, at)


@contextlib.contextmanager
def slabs(builder: TileBuilder, name: str, axis: Var, depth: Index) -> Iterator[tuple[Index, Var]]:
    """Loops over the parts of an axis, which may be empty. Gives each one's start, and an axis over it."""
    extent = (
        axis.size
        if not axis.size.data and ix.nonneg(axis.size)
        else builder.let(f"{axis.name}_end", ix.maximum(axis.size, 0))
    )
    count = (builder.size if extent.is_size else builder.let)(f"{name}s", (extent + depth - 1) // depth)
    with builder.loop(name, count) as number:
        start = builder.let(f"{axis.name}_start", number * depth)
        yield start, part(builder, axis.name, ix.minimum(extent - start, depth), depth)


def _comparisons(condition: Expr) -> Iterator[tuple[Apply, Index]]:
    """The comparisons of indices that a condition is made of, each with what is at least 0 where it holds."""
    if isinstance(condition, Apply) and condition.op in ("lt", "le"):
        yield from ((condition, gap) for gap in ex.facts_of(condition))
    elif isinstance(condition, Apply) and condition.args[0].dtype is BOOL:
        for operand in condition.args:
            yield from _comparisons(operand)


class _Inequalities(ex.Rewriter):
    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op in ("eq", "ne") and all(map(ex.plain_index, node.args)):
            same = ex.op("and", ex.op("le", *node.args), ex.op("le", *reversed(node.args)))
            return same if node.op == "eq" else ex.op("not", same)
        return super().visit(node) if isinstance(node, Apply) else node


def is_branch(e: Expr) -> bool:
    return isinstance(e, Apply) and e.op == "branch"


def can_cut(op: Map) -> bool:
    """Whether its branch is taken by ranges of points, or at least by whole rows."""
    condition = _Inequalities().expr(op.value.operands()[0])
    return any(axis not in condition.free for axis in op.axes) or not op.axes or _edge(op, condition) is not None


def known_ahead(op: Map) -> list[Expr]:
    """Returns what may be computed for all rows at once, of a branch that data decides for each row.

    That is the condition, and the largest parts of the arms that are safe to evaluate where they are not chosen.
    """
    condition, *arms = (*op.value.operands(), *op.value.scoped())
    if not ex.loads(condition) or condition.free.isdisjoint(op.axes) or op.axes[-1] in condition.free:
        return []
    if _edge(op, _Inequalities().expr(condition)) is not None:
        return []
    evaluated, found, wanted = set(ex.walk(condition, scopes=False)), [condition], set(arms)
    for node in reversed(list(ex.walk(op.value))):
        if node not in wanted or not reads_global(node):
            continue
        if node in evaluated or (node.free.isdisjoint(op.axes) and _is_in_range(node, evaluated)):
            found.append(node)
        else:
            wanted.update(node.operands())
    return found


def _is_in_range(read: Expr, evaluated: set[Expr]) -> bool:
    """Returns whether a value is a read that is safe by its offset, or because its row is read anyway."""
    if not isinstance(read, Load) or read.operands():
        return False
    source, (offset,) = buffer_of(read), read.subscripts
    if ix.in_range(offset, source.size):
        return True
    pitch = source.shape[-1]
    others = (node.subscripts[0] for node in evaluated if isinstance(node, Load) and node.stage is source)
    return bool(pitch.const) and any(other // pitch is offset // pitch for other in others)


def _edge(op: Map, condition: Expr) -> tuple[Apply, Index, list[Var]] | None:
    for test, gap in _comparisons(condition):
        axes = [axis for axis in op.axes if axis in gap.free]
        if axes and (slope := gap.stride(axes[-1])) is not None and slope.const:
            return test, gap, axes
    return None


def cut_branch(builder: TileBuilder, op: Map) -> None:
    """Each arm of the map's branch is evaluated just where it is chosen: padding, or a part of a concatenation."""
    assert isinstance(op.value, Apply)
    condition, arms = _Inequalities().expr(op.value.args[0]), op.value.args[1:]
    varying = [axis for axis in op.axes if axis in condition.free]
    edge = _edge(op, condition)
    if not varying:
        for arm, taken in zip(arms, (condition, ex.op("not", condition))):
            with builder.when(taken):
                builder.map(op.axes, op.out, arm)
    elif edge is None or len(edge[2]) > 1:
        with one_at_a_time(builder, op, (edge[2] if edge else varying)[0]) as inner:
            builder.body.append(inner)
    else:
        test, gap, (axis,) = edge
        slope, rest = gap.split(axis)
        assert slope.const is not None
        at = -(rest // slope) if slope.const > 0 else rest // -slope + 1
        at = builder.let(f"{axis.name}_edge", ix.minimum(ix.maximum(at, 0), axis.size, tuple(builder.facts)))
        for start, stop, holds in ((ix.ZERO, at, slope.const < 0), (at, axis.size, slope.const > 0)):
            value = ex.op("branch", ex.replace(condition, {test: ex.const(holds, BOOL)}), *arms)
            with builder.when(ex.compare("lt", start, stop)):
                piece = part(builder, axis.name, stop - start, builder.capacity(axis.size))
                builder.body.append(substituted(Map(op.axes, op.out, value), axis, start + piece, [piece]))


def stream_reduction(
    builder: TileBuilder, name: str, axes: Sequence[Var], total: Reduce, depth: Index, many: bool
) -> Expr:
    """Takes the terms of the last axis a slab at a time, and those of the others one by one."""
    *outer, k = total.axes
    partial = Running(builder, f"{name}.partial", total.combine, total.dtype, axes, long=many)
    with contextlib.ExitStack() as loops:
        values: dict[Var, IndexLike] = {}
        for axis in outer:
            extent = builder.let(f"{axis.name}_end", ix.maximum(ex.substitute_index(axis.size, values), 0))
            values[axis] = loops.enter_context(builder.loop(axis.name, extent))
        whole = Var(k.name, ex.substitute_index(k.size, values))
        start, terms = loops.enter_context(slabs(builder, "slab", whole, depth))
        partial.add(axes, ex.reduce(total.combine, [terms], ex.substitute(total.body, values | {k: start + terms})))
    return partial.at(axes)


def stream_scan(builder: TileBuilder, op: Sweep, depth: Index) -> None:
    """Each slab is scanned by itself, and then combined with the total of those before it."""
    assert op.combine is not None
    (k,), name = op.ordered, op.out.stage.name
    carry = Running(builder, f"{name}.carry", op.combine, op.value.dtype, op.axes, long=True)
    with slabs(builder, "slab", k, depth) as (start, terms):
        here = {k: start + terms}
        own = builder.dense(f"{name}.slab", op.value.dtype, [terms, *op.axes])
        builder.body.append(Sweep(op.axes, (terms,), own, ex.substitute(op.value, here), op.combine))
        result = ex.op(COMBINERS[op.combine], own, carry.at(op.axes))
        builder.map([terms, *op.axes], ex.substitute(op.out, here), result)
        carry.add(op.axes, ex.substitute(own, {terms: terms.size - 1}))


def step_scan(builder: TileBuilder, op: Sweep) -> None:
    """One term after another."""
    assert op.combine is not None
    (k,) = op.ordered
    carry = Running(builder, f"{op.out.stage.name}.carry", op.combine, op.value.dtype, op.axes, long=True)
    with builder.loop(k.name, k.size) as at:
        carry.add(op.axes, ex.substitute(op.value, {k: at}))
        builder.map(op.axes, ex.substitute(op.out, {k: at}), carry.at(op.axes))


def is_zero(e: Expr) -> bool:
    """Whether all of its bits are."""
    return isinstance(e, Const) and e is ex.const(0, e.dtype)
