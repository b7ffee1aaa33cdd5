"""Tiles the nodes that loop in order: scatters, scans, and reductions that are taken a slab at a time."""

import contextlib
from collections.abc import Callable, Sequence

from texpr.codegen import long_sums
from texpr.codegen.tile import Sweep
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F64, I32, DType
from texpr.ir.expr import Expr, Load, Reduce
from texpr.ir.index import Var
from texpr.ir.primitives import COMBINERS, identity
from texpr.schedule.builder import Box, Span, TileBuilder
from texpr.schedule.nodes import Node
from texpr.schedule.scatter_tiles import sweep_of, tile_owned, tile_private
from texpr.schedule.sharing import Owners, PrivateCopies
from texpr.schedule.writes import Write


class Running:
    """A local tile of results so far. A `long` f32 sum is kept from drifting: in f64, or by Kahan's method."""

    def __init__(
        self,
        builder: TileBuilder,
        name: str,
        combine: str,
        dtype: DType,
        axes: Sequence[Var],
        long: bool,
        allocate: Callable[[str, DType], Load] | None = None,
    ) -> None:
        self.builder, self.combine, self.dtype, self.axes = builder, combine, dtype, axes
        drifts = long and long_sums.needs_carry(combine, dtype, None)
        self.compensated = drifts and F64 in builder.machine.unsupported
        self.held = F64 if drifts and not self.compensated else dtype
        self.places = []
        for part in ("", ".lost", ".before") if self.compensated else ("",):
            place = allocate(name + part, self.held) if allocate else builder.dense(name + part, self.held, axes)
            builder.map(axes, place, ex.const(identity(combine, self.held), self.held))
            self.places.append(place)

    def _places(self, axes: Sequence[Var]) -> list[Expr]:
        return [ex.substitute(place, dict(zip(self.axes, axes))) for place in self.places]

    def at(self, axes: Sequence[Var]) -> Expr:
        return ex.cast(self._places(axes)[0], self.dtype)

    def add(self, axes: Sequence[Var], term: Expr) -> None:
        total, *others = self._places(axes)
        if not self.compensated:
            self.builder.map(axes, total, ex.op(COMBINERS[self.combine], total, ex.cast(term, self.held)))
            return
        lost, before = others
        self.builder.map(axes, lost, ex.op("add", lost, term))
        self.builder.map(axes, before, total)
        self.builder.map(axes, total, ex.op("add", before, lost))
        self.builder.map(axes, lost, long_sums.compensation(before, lost, total))


def _one_at_a_time(builder: TileBuilder, loops: contextlib.ExitStack, box: Box, axes: Sequence[Var]) -> dict[Var, Span]:
    """Opens a loop over each axis's part of the box, or over all of it."""
    narrowed = dict(box)
    for axis in axes:
        span = box.get(axis, Span(ix.ZERO, axis.size))
        narrowed[axis] = Span(span.start + loops.enter_context(builder.loop(axis.name, span.length)), ix.ONE)
    return narrowed


def _tile_shared(builder: TileBuilder, node: Node, box: Box) -> None:
    write, sharing = Write.of(node.out, node.value), node.sharing
    if isinstance(sharing, Owners):
        tile_owned(builder, write, sharing, box[node.axes[0]].start)
    elif isinstance(sharing, PrivateCopies):
        tile_private(builder, write, sharing, box[node.axes[0]].start)
    else:
        point = builder.point(box, node.axes)
        builder.body.append(sweep_of(point.axes, (), write.rewritten(point)))


def tile_sweep(builder: TileBuilder, node: Node, box: Box) -> None:
    """Writes the node as one operation, whose order is left to the strategy or the target."""
    if node.sharing:
        _tile_shared(builder, node, box)
        return
    point = builder.point(box, [*node.axes, *node.ordered], keep=node.ordered)
    out, value, count = point.expr(node.out), point.expr(node.value), len(point.axes) - len(node.ordered)
    assert isinstance(out, Load)
    axes, ordered = tuple(point.axes[:count]), tuple(point.axes[count:])
    builder.body.append(
        Sweep(axes, ordered, out, value, node.scan) if node.scan else sweep_of(axes, ordered, Write.of(out, value))
    )


def tile_scatter(builder: TileBuilder, node: Node, box: Box) -> None:
    """Writes a tile at each step. The axes that the condition varies with are also taken one at a time."""
    if node.sharing:
        _tile_shared(builder, node, box)
        return
    write = Write.of(node.out, node.value)
    tested, taken = [axis for axis in node.axes if axis in write.where.free], write.when_taken()
    with contextlib.ExitStack() as loops:
        point = builder.point(_one_at_a_time(builder, loops, box, [*node.ordered, *tested]), node.axes)
        with builder.when(_scalar_condition(builder, point.expr(write.where))):
            builder.map(point.axes, point.expr(taken.out), point.expr(taken.value))


def _scalar_condition(builder: TileBuilder, condition: Expr) -> Expr:
    """Returns a condition for an `If`. Only an operation can read global memory on every machine."""
    if not ex.loads(condition):
        return condition
    flag = builder.dense("taken", I32, [])
    builder.map([], flag, ex.cast(condition, I32))
    return ex.op("ne", flag, ex.const(0, I32))


def tile_scan(builder: TileBuilder, node: Node, combine: str, box: Box) -> None:
    with contextlib.ExitStack() as loops:
        if node.out.subscripts[0].stride(node.ordered[0]) is ix.ONE:  # then one row at a time reads in order
            box = _one_at_a_time(builder, loops, box, node.axes)
        axes = builder.point(box, node.axes).axes
        carry = Running(builder, f"{node.stage.name}.carry", combine, node.value.dtype, axes, long=True)
        point = builder.point(_one_at_a_time(builder, loops, box, node.ordered), node.axes)
        carry.add(point.axes, point.expr(node.value))
        builder.map(point.axes, point.expr(node.out), carry.at(point.axes))


def tile_reduction(builder: TileBuilder, node: Node, total: Reduce, box: Box) -> Running:
    *outer, k = total.axes
    axes = builder.point(box, node.axes).axes
    # Slabs are few, but rows of them may be many.
    partial = Running(builder, f"{node.stage.name}.partial", total.combine, total.dtype, axes, long=bool(outer))
    with contextlib.ExitStack() as loops:
        box = _one_at_a_time(builder, loops, box, outer)
        depth = builder.size("depth", ix.minimum(k.size, builder.depth))
        slab = loops.enter_context(builder.loop("slab", ix.ceildiv(k.size, builder.depth)))
        box[k] = builder.span(k.name, slab, depth, 1, Span(ix.ZERO, k.size))
        point = builder.point(box, [*node.axes, k], keep=[k])
        partial.add(point.axes[:-1], ex.reduce(total.combine, point.axes[-1:], point.expr(total.body)))
    return partial
