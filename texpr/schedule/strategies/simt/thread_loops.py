"""Runs a recurrence with one thread for each point, whose share of the state stays in registers."""

import contextlib
from collections.abc import Iterator

from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of
from texpr.codegen.layouts import WARP
from texpr.codegen.tile import For
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Reduce, Stage
from texpr.ir.index import Index, IndexLike, Var
from texpr.schedule.builder import Box
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest, Team
from texpr.schedule.nodes import Node
from texpr.schedule.plan import Plan
from texpr.schedule.tiler import Tiler

_THREADS = 2 * WARP  # of a block. Points are few, so small blocks reach more cores
_MOST_REGISTERS = 160
_MOST_WORK = 1024  # elements of a step, all of which are written out


def suits_threads(nest: Nest) -> bool:
    """Registers cannot be chosen at run time, so each loop over the state must have a fixed length."""
    if nest.recurrence is None or nest.contractions or nest.roles.columns is None:
        return False
    parts = [part for node in nest.nodes for part in ex.walk(node.value)]
    sizes = [row.bytes for row in nest.intermediates] + [points(nest.inner(node)) for node in nest.nodes]
    sizes += [points(part.axes) for part in parts if isinstance(part, Reduce)]
    offsets = [part.subscripts[0] for part in parts if isinstance(part, Load) and buffer_of(part).local]
    if any(size.const is None for size in sizes) or any(x.data or any(v.is_dim for v in x.free) for x in offsets):
        return False
    is_fixed = all(x.free.isdisjoint([nest.recurrence.step, *nest.parallel]) for x in offsets)
    work = ix.total(points(nest.inner(node)) * node.work for node in nest.nodes)
    held = ix.total(row.size * max(row.dtype.size // 4, 1) for row in nest.intermediates)
    return is_fixed and ix.nonneg(_MOST_WORK - work) and ix.nonneg(_MOST_REGISTERS - held)


class _ToRegisters(ex.Rewriter):
    def __init__(self, values: dict[Var, IndexLike], arrays: dict[Stage, Buffer]) -> None:
        super().__init__(values)
        self.arrays = arrays

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.stage in self.arrays:
            return self.arrays[node.stage].at(self.index(node.subscripts[0]))
        return super().visit(node)


class ThreadLoopTiler(Tiler):
    def __init__(self, nest: Nest, plan: Plan, machine: Machine) -> None:
        super().__init__(nest, plan, machine)
        assert nest.recurrence is not None
        builder, team = self.builder, nest.recurrence.team
        builder.threads, self.team = _THREADS, team or Team(1, 1)
        self.points_of_a_task = _THREADS // self.team.threads
        self.places: dict[Var, IndexLike] = {}
        self.arrays: dict[Stage, Buffer] = {}
        for row in nest.intermediates:
            size = team.each if team and row.size is not ix.ONE else row.size
            self.arrays[row] = buffer(builder.names.fresh(row.name), row.dtype, size, Space.REGISTERS)
        builder.locals += self.arrays.values()

    def size_tiles(self) -> None:
        """A task has one point for each thread, or for each team."""

    def tasks(self) -> Var:
        builder, count = self.builder, self.builder.size("points", points(self.nest.parallel))
        task = Var(builder.names.fresh("task"), builder.size("tasks", ix.ceildiv(count, self.points_of_a_task)))
        with builder.over(task), self.each_thread(task, count) as rest:
            for position, axis in reversed(list(enumerate(self.nest.parallel))):
                rest, place = ix.divide(rest, axis.size) if position else (ix.ZERO, rest)
                self.places[axis] = builder.let(axis.name, place)
            self.task({})
        return task

    @contextlib.contextmanager
    def each_thread(self, task: Var, count: Index) -> Iterator[Index]:
        """Opens the block that a thread runs, and gives the number of its point among all `count`."""
        with self.by_thread("point", self.builder.let("length", ix.minimum(count - task * _THREADS, _THREADS))) as own:
            yield task * _THREADS + own

    @contextlib.contextmanager
    def by_thread(self, name: str, count: Index) -> Iterator[Var]:
        own = Var(self.builder.names.fresh(name), count)
        with self.builder.nested() as steps:
            yield own
        self.builder.body.append(For(own, steps, by_thread=True))

    def hold(self, node: Node, box: Box) -> None:
        """Its array is there already."""

    def map(self, node: Node, box: Box) -> None:
        rewriter = _ToRegisters(self.places, self.arrays)
        axes = rewriter.bind(self.nest.inner(node))
        self.builder.map(axes, rewriter.expr(node.out), rewriter.expr(node.value))

    def describe(self) -> list[str]:
        assert self.nest.recurrence is not None
        step, names = self.nest.recurrence.step, ", ".join(row.name for row in self.nest.intermediates)
        who = f"team of {self.team.threads}" if self.nest.recurrence.team else "thread"
        return [
            f"blocks of {_THREADS} threads",
            f"each {who} loops over {step} < {step.size}",
            f"{names} in registers",
        ]
