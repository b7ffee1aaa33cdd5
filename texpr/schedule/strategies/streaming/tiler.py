"""Tiles a nest for one core, which holds what it can and passes the rest through the local memory that is left."""

from texpr.codegen.buffers import Buffer, Space, buffer_of
from texpr.codegen.pipelining import pipelined
from texpr.codegen.placement import placed
from texpr.codegen.tile import Kernel
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Reduce
from texpr.ir.index import Index, Var
from texpr.schedule.builder import Box, Point
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest
from texpr.schedule.nodes import Node
from texpr.schedule.plan import Plan
from texpr.schedule.strategies.streaming.legalize import Legalizer
from texpr.schedule.strategies.streaming.matmul import StreamingMatmul
from texpr.schedule.strategies.streaming.room import Room
from texpr.schedule.tiler import ScratchpadTiler, Tiled


class StreamingTiler(ScratchpadTiler):
    matmul = StreamingMatmul
    has_short_rows = False  # whether the rows that its reductions stream are likely to fit in a chunk

    def __init__(self, nest: Nest, plan: Plan, machine: Machine, reserve: int) -> None:
        super().__init__(nest, plan, machine)
        self.reserve, self.lanes = reserve, machine.vector_bytes // 4
        self.builder.column_multiple = self.lanes

    @property
    def budget(self) -> int:
        return self.machine.local_bytes - self.reserve

    def scheduled(self, kernel: Kernel) -> Tiled:
        """What a task holds is placed and cut to fit first, because the chunks take whatever that leaves."""
        kernel = placed(kernel, self.alignment)
        spare = self.fit(kernel.local_bytes)
        shared = ix.total(own.bytes for own in kernel.locals if own.space is Space.CLUSTER)
        spare = spare if ix.nonneg((self.machine.memory(Space.CLUSTER).capacity or 0) - shared) else ix.index(-1)
        legalizer = Legalizer(
            Room(self.with_parameters(self.rebuilt(kernel)), self.builder, self.reserve), self.has_short_rows
        )
        self.builder.body = []
        legalizer.block(kernel.body)
        return Tiled(placed(pipelined(self.rebuilt(kernel), self.alignment), self.alignment), spare)

    def column_unit(self, columns: Var, lanes: int) -> int:
        return super().column_unit(columns, self.lanes if self.nest.intermediates else lanes)

    def wanted_count(self, axis: Var, for_grain: Index) -> Index:
        """A tile is one vector wide where each column takes up local memory."""
        if axis is self.roles.columns and self.nest.intermediates:
            return ix.index(self.lanes // self.units[axis])
        return super().wanted_count(axis, for_grain)

    def hold(self, node: Node, box: Box) -> None:
        builder, row = self.builder, buffer_of(node.out)
        if (spent := self._spent_row(node)) is not None:
            builder.held[row] = builder.held[buffer_of(spent)]
            return
        if len(row.size.free) == 1:  # the kernel is launched only where a row fits
            builder.facts.append(self.budget // row.dtype.size - row.size)
        super().hold(node, box)

    def row_pitch(self, row: Buffer) -> Index:
        return self.aligned_pitch(row, self.lanes)

    def store(self, node: Node, point: Point, value: Expr) -> None:
        """A result that can replace a held row is put there first, so that whole rows leave at once."""
        spent = None if buffer_of(node.out).local else self._spent_row(node)
        if spent is not None and spent is not node.value:
            self.builder.map(point.axes, point.expr(spent), value)
            value = point.expr(spent)
        super().store(node, point, value)

    def _spent_row(self, node: Node) -> Load | None:
        """Returns an element of a held row that the node is the last to read, and can replace with its own."""
        inner, later = self.nest.inner(node), self.nest.nodes[self.nest.nodes.index(node) + 1 :]
        if self.nest.recurrence or len(inner) != 1 or ex.contains(node.value, Reduce):
            return None
        for row in self.nest.intermediates:
            reads = {read for other in (node, *later) for read in other.reads if read.stage is row}
            is_last = not any(read.stage is row for other in later for read in other.reads)
            is_alike = row.dtype is node.out.dtype and row.size is inner[0].size
            if is_last and is_alike and reads == {row.at(inner[0])}:
                return row.at(inner[0])
        return None
