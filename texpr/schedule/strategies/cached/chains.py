"""A chain on a processor. Each slab's second operands are packed once, and the rows then go a few at a time."""

import contextlib
from collections.abc import Iterator

from texpr.codegen.buffers import Buffer
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Load
from texpr.ir.index import Index
from texpr.schedule.builder import Box, Span, TileBuilder
from texpr.schedule.chains.extremes import Extremes
from texpr.schedule.chains.masks import Range
from texpr.schedule.chains.tiler import ChainTiler
from texpr.schedule.matmul import MatmulTiler
from texpr.schedule.nodes import Node
from texpr.schedule.plan import Plan
from texpr.schedule.strategies.cached.panels import PanelTiler, RegisterBlocks

_BLOCKS_IN_A_STEP = 4


class PanelChainTiler(ChainTiler):
    def __init__(self, builder: TileBuilder, plan: Plan, registers: RegisterBlocks) -> None:
        super().__init__(builder, plan, MatmulTiler)
        self.panels = {node: PanelTiler(builder, node, plan, registers) for node in self.nest.contractions}
        self.height = ix.index(_BLOCKS_IN_A_STEP * plan.block_rows)
        self.lanes = builder.machine.vector_bytes // 4
        self.tiles: dict[Node, Buffer] = {}
        self.whole: Box = {}  # the slab, with all the rows of the run

    def _tile(self, name: str, like: Load, rows: Index, columns: Index) -> Buffer:
        """An odd number of vectors between rows keeps them in different sets of the cache."""
        pitch = self.builder.size(f"{name}.pitch", (ix.ceildiv(columns, 2 * self.lanes) * 2 + 1) * self.lanes)
        return self.builder.matrix(name, like.dtype, (rows, pitch))

    def new_tile(self, placeholder: Load, box: Box, width: int | None) -> Buffer:
        if width is None:
            return super().new_tile(placeholder, box, width)
        return self._tile(placeholder.stage.name, placeholder, self.rows_of(box), ix.index(width))

    def _sums(self, node: Node, box: Box, columns: Index) -> Buffer:
        panels = self.panels[node]
        rows = ix.maximum(self.rows_of(box), panels.rows)
        return self._tile(node.stage.name, node.out, rows, ix.round_up(columns, panels.columns))

    def start_sums(self, node: Node, box: Box) -> Buffer:
        self.tiles[node] = self._sums(node, box, ix.minimum(self.panels[node].form.n.size, self.chain.width))
        return self.tiles[node]

    def finished_sums(self, node: Node) -> Buffer:
        return self.tiles[node]

    def add_slab(self, node: Node, box: Box) -> None:
        assert self.rows is not None
        first = box[self.rows].start - self.whole[self.rows].start
        self.panels[node].add_held(box, self.whole, self.tiles[node], first, overwrites=False)

    def multiply(self, node: Node, box: Box) -> None:
        """The product starts with the panel that has the first live term."""
        terms, slab, panels = box[self.axis], self.whole[self.axis], self.panels[node]
        start = (
            slab.start + self.builder.let("panel_start", (terms.start - slab.start) // panels.columns) * panels.columns
        )
        aligned = {**box, self.axis: Span(start, terms.start + terms.length - start)}
        sums = self._sums(node, box, ix.index(self.slab))
        panels.add_held(aligned, self.whole, sums, ix.ZERO, overwrites=True)
        self.view(node.out, sums, aligned)

    @contextlib.contextmanager
    def _each_step(self, box: Box) -> Iterator[Box]:
        assert self.rows is not None
        rows = box[self.rows]
        with self.builder.loop("step", ix.ceildiv(rows.length, self.height)) as number:
            yield {**box, self.rows: self.builder.span(f"{self.rows.name}_step", number, self.height, 1, rows)}

    def inner_range(self, extremes: Extremes) -> Range | None:
        return None  # each step finds its own

    @contextlib.contextmanager
    def steps(self, box: Box, inner: Range | None) -> Iterator[Box]:
        """A step takes just the part of the slab that is live for its own rows."""
        builder, slab, live = self.builder, box[self.axis], self.chain.live.range
        self.whole = box
        for panels in self.panels.values():
            panels.hold(box)
        with self._each_step(box) as step:
            extremes, terms = Extremes(builder, step, self.rows), slab
            if self.rows in live.begin.free:
                skipped = ix.maximum(extremes.of(live.begin, "min") - slab.start, 0) // self.lanes
                skipped = builder.let("dead_vectors", skipped) * self.lanes
                terms = Span(slab.start + skipped, slab.length - skipped)
            if self.rows in live.end.free:
                terms = Span(terms.start, ix.minimum(extremes.of(live.end, "max") - terms.start, terms.length))
            if terms is not slab:
                terms = Span(terms.start, builder.bounded("step_keys", ix.maximum(terms.length, 0), self.slab, True))
            with builder.when(ex.compare("lt", 0, terms.length, tuple(builder.facts))):
                self.interior = self.is_within(terms, super().inner_range(extremes))
                yield {**step, self.axis: terms}

    @contextlib.contextmanager
    def first_rows(self, box: Box) -> Iterator[Index]:
        assert self.rows is not None
        with self._each_step(box) as step:
            yield step[self.rows].start
