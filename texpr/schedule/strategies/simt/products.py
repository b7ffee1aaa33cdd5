"""Tiles the plain contractions of a nest for a GPU: one pipeline over all their terms, and one epilogue.

    map gate = 0; map up = 0
    for k_tile, stages:                 over every run of terms, such as a convolution's taps
      copy x.tile; copy w.tile; copy v.tile
      contract gate += x.tile @ w.tile
      contract up += x.tile @ v.tile    siblings share their first operand
    map out = epilogue(gate, up)

`ProductTiler.legalized` then leaves products in flight across iterations, and lays out the epilogue.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from texpr.codegen import tile
from texpr.codegen.accesses import quotients
from texpr.codegen.buffers import Buffer, Space, buffer_of
from texpr.codegen.layouts import WARP, Fragment, WarpTiles
from texpr.codegen.long_sums import LONG_CONTRACTION
from texpr.codegen.pipelining import movable_copies
from texpr.codegen.tile import AwaitProducts, Contract, For, Kernel, Map, Statement
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32
from texpr.ir.expr import Expr, Load, Stage
from texpr.ir.index import Index, Var
from texpr.schedule.builder import Box, Span, TileBuilder
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest
from texpr.schedule.nodes import Node
from texpr.schedule.plan import Plan
from texpr.schedule.strategies.simt.bands import band_height, in_bands
from texpr.schedule.strategies.simt.blocks import Shape, holds, shape_of
from texpr.schedule.strategies.simt.epilogues import Epilogues, suits_registers
from texpr.schedule.strategies.simt.matmul import SimtMatmul
from texpr.schedule.strategies.simt.prologues import from_shared_memory
from texpr.schedule.tiler import ScratchpadTiler

_STAGES_TO_OVERLAP = 4  # two that are being multiplied, and two that are on their way


def _footprint(own: Buffer) -> int:
    return -(-(own.bytes.const or 0) // 128) * 128


class Product(SimtMatmul):
    """One plain contraction. The first of some siblings runs the loop over the terms for them all."""

    def __init__(self, builder: TileBuilder, node: Node, shape: Shape, box: Box) -> None:
        self.shape = shape
        self.siblings = [self]
        super().__init__(builder, node, shape.block, box)

    def prepare(self) -> None:
        super().prepare()
        self.unit, self.block = self.shape.unit, self.shape.block

    def sums_layout(self) -> Fragment:
        layout = super().sums_layout()
        if not isinstance(layout, WarpTiles):
            return layout
        across = self.shape.warps_across
        counts = self.block.rows * across * WARP // self.shape.threads // 8, self.block.columns // across // 4
        return replace(layout, counts=counts, warps_across=across)

    def shares_operand(self, other: "Product") -> bool:
        """Returns whether another product has the same terms, and the same first operand."""
        ours, theirs = self.form.total.axes, other.form.total.axes
        if [axis.size for axis in ours] != [axis.size for axis in theirs]:
            return False
        return ex.substitute(other.form.a, dict(zip(theirs, ours))) is self.form.a

    def _shared(self, side: int, value: Expr, axis: Var, k: Var) -> Load:
        if self.unit.stages > 2:  # otherwise no copy is asynchronous
            room = {axis: (self.block.rows, self.block.columns)[side], k: self.block.depth}
            value = from_shared_memory(self.builder, value, room)
        return super()._shared(side, value, axis, k)

    def _with_stages(self, loop: For) -> For:
        """Returns the loop over the terms with as many stages as there is room for."""
        if self.unit.threads == 1:
            return loop
        moving = movable_copies(loop, collections.Counter(tile.accessed(loop.body)), is_parallel=False)
        tiles = {own: _footprint(own) for own in tile.written(loop.body) if own.space is Space.LOCAL}
        stage = sum(tiles[own] for own in moving)
        fitting = (self.shape.room - sum(tiles.values()) + stage) // max(stage, 1)
        return replace(loop, stages=min(max(fitting, 2), self.unit.stages))

    def may_be_long(self) -> bool:
        """The terms of a part of a split differ from task to task, but are never too many."""
        depth = self.form.depth
        return self.dtype is F32 and depth.is_size and not ix.nonneg(LONG_CONTRACTION - depth, self.builder.nest.facts)

    def accumulate(self, may_be_long: bool) -> None:
        if may_be_long and self.may_be_long():
            super().accumulate(may_be_long)
            return
        for each in self.siblings:
            each.clear()
        with self._each_step(self.box.get(self.k, Span(ix.ZERO, self.k.size))) as spans:
            self._multiply(spans)

    @contextlib.contextmanager
    def _each_step(self, terms: Span) -> Iterator[list[Span]]:
        """Opens one loop over the tiles of all the runs of terms. Gives the span of each axis of the terms."""
        builder, depth, runs = self.builder, self.block.depth, points(self.outer)
        tiles = ix.ceildiv(terms.length, depth)
        if runs is ix.ONE and ix.nonneg(1 - builder.capacity(tiles)) and self._is_positive(terms.length):
            yield [*(Span(ix.ZERO, ix.ONE) for _ in self.outer), terms]
            return
        tiles = builder.named("k_tiles", tiles)
        count = builder.named("steps", runs * tiles)
        if self.dtype is F32 and count.var is not None:  # longer sums are taken in runs
            builder.facts.append(LONG_CONTRACTION - count)
        with builder.loop("k_tile", count, self.stages()) as step:
            run, number = ix.divide(step, tiles) if self.outer else (ix.ZERO, step)
            outer = [Span(builder.let(axis.name, run), ix.ONE) for axis in self.outer]
            number = builder.let("k_number", number)
            length = builder.span("k", number, ix.index(depth), 1, terms).length
            # The start has no name, so that the simplifier sees in it a multiple of the depth.
            yield [*outer, Span(terms.start + number * depth, length)]
        if count is not ix.ONE and isinstance(loop := builder.body[-1], For):
            builder.body[-1] = self._with_stages(loop)

    def _multiply(self, spans: Sequence[Span]) -> None:
        builder, axes = self.builder, (*self.plane, self.k)
        point = builder.point({**self.box, **dict(zip(self.form.total.axes, spans))}, axes, keep=axes)
        i, j, k = point.axes
        left = self.first_operand(ex.cast(point.expr(self.form.a), self.unit.operands.stored), i, k)
        products = []
        for each in self.siblings:
            b = ex.substitute(each.form.b, dict(zip(each.form.total.axes, self.form.total.axes)))
            right = each._shared(1, ex.cast(point.expr(b), self.unit.operands.stored), j, k)  # noqa: SLF001
            is_ragged = builder.nest.runs is not None
            products.append(Contract((i, j, k), each.at((i, j)), left, right, self.unit.name, is_ragged=is_ragged))
        builder.body += products


def is_elementwise(nest: Nest) -> bool:
    """Returns whether all of a nest but its products can be one epilogue, which reads no result at another place."""
    written: dict[Stage, Load | None] = {}  # None for state, whose old and new values are the same read
    read_so_far: set[Stage] = set()
    for node in nest.nodes:
        total = nest.contractions[node].total if node in nest.contractions else None
        reductions = [each for each in ex.walk(node.value) if isinstance(each, ex.Reduce)]
        if nest.inner(node) or any(each is not total for each in reductions):
            return False
        if any(read.stage in written for e in (*node.out.operands(), total) if e for read in ex.loads(e)):
            return False
        if any(written.get(read.stage, read) is not read for read in node.reads):
            return False
        read_so_far.update(read.stage for read in node.reads)
        written[node.stage] = None if node.stage in read_so_far else node.out
    return len({form.unit for form in nest.contractions.values()}) == 1


def _most_bytes(body: Sequence[Statement]) -> int:
    """Returns a bound on the shared memory that some statements take, once their loops have rings."""
    tiles = {own for step in body if isinstance(step, Map) for own in tile.written([step]) if own.space is Space.LOCAL}
    inner = (step for step in body if isinstance(step, For | tile.If))
    nested = (_most_bytes(step.body) * (step.stages if isinstance(step, For) else 1) for step in inner)
    return sum(map(_footprint, tiles)) + max(nested, default=0)


class ProductTiler(ScratchpadTiler):
    def __init__(self, nest: Nest, plan: Plan, machine: Machine) -> None:
        super().__init__(nest, plan, machine)
        self.is_joint = is_elementwise(nest)
        self.shape = shape_of(nest, plan.block(nest), machine, len(nest.contractions) if self.is_joint else 1)
        self.builder.threads = self.shape.threads
        self.wave = (machine.cores or 1) * self.shape.resident  # the tasks that run at once
        self.height = band_height(self.shape.block, self.wave)

    def rebuilt(self, kernel: Kernel) -> Kernel:
        return replace(super().rebuilt(kernel), sharers=max(min(self.height, self.wave // self.height), 1))

    def row_pitch(self, row: Buffer) -> Index:
        return self.aligned_pitch(row, self.machine.vector_bytes // 2)

    def box_of(self, rest: Index, tiles: dict[Var, Index]) -> Box:
        """Takes the tiles of each matrix in bands, unless a wave of tasks covers several rows of them anyway."""
        rows, columns = self.roles.axes
        assert rows is not None and columns is not None
        down, across = tiles[rows], tiles[columns]
        height = max(self.height // max(self.nest.bulk, 1), 1)  # a cluster's tiles lie one above another
        others = {axis: count for axis, count in tiles.items() if axis not in (rows, columns)}
        batch, number = ix.divide(rest, down * across, tuple(self.builder.facts)) if others else (ix.ZERO, rest)
        if ix.nonneg(2 * self.wave - height * across):
            row, column = ix.divide(number, across)
        else:
            row, column = in_bands(self.builder, self.builder.let("tile", number), down, across, height)
        box = dict(super().box_of(batch, others))
        for axis, place in ((columns, column), (rows, row)):
            box[axis] = self.builder.span(axis.name, place, self.counts[axis], 1, Span(ix.ZERO, axis.size))
        return box

    def with_terms(self, node: Node, box: Box) -> Box:
        k = self.nest.contractions[node].total.axes[-1]
        return {**box, k: Span(ix.ZERO, self.builder.point(box, []).index(k.size))}

    def product(self, node: Node, box: Box) -> Product:
        return Product(self.builder, node, self.shape, self.with_terms(node, box))

    @property
    def takes_long_sums(self) -> bool:
        return self.nest.regime == len(self.nest.blocks) - 1

    def contraction(self, node: Node, box: Box) -> None:
        self.product(node, box).emit(self.takes_long_sums)

    def task(self, box: Box) -> None:
        products = [self.product(node, box) for node in self.nest.contractions] if self.is_joint else []
        layouts = {buffer_of(each.sums).layout for each in products}
        if len(layouts) != 1 or not (len(products) == 1 or holds(self.nest, self.shape.block, len(products))):
            super().task(box)
            return
        leaders: list[Product] = []
        for each in products:
            is_alone = self.takes_long_sums and each.may_be_long()
            if leader := next((other for other in leaders if not is_alone and other.shares_operand(each)), None):
                leader.siblings.append(each)
            else:
                leaders.append(each)
        for leader in leaders:
            leader.accumulate(self.takes_long_sums)
        self._finish(products, box)

    def _finish(self, products: Sequence[Product], box: Box) -> None:
        """Writes a map for each stored result. One that cannot run in registers reads the sums from shared memory."""
        plane = products[0].plane
        point, maps = self.builder.point(box, plane, keep=plane), dict[Expr, list[Map]]()  # by their conditions
        axes = tuple(point.axes)
        point.done |= {each.form.total: each.at(axes) for each in products}
        for node in self.nest.nodes:
            value, out = point.expr(node.write.value), point.expr(node.out)
            assert isinstance(out, Load)
            if not buffer_of(out).local:
                maps.setdefault(point.expr(node.write.where), []).append(Map(axes, out, value))
            point.done[node.out] = value
        tiles: dict[Expr, Expr] = {}
        if not all(suits_registers(own, self.machine.local_bytes) for own in maps.values()):
            tiles = {each.at(axes): each.finished(axes) for each in products}
        for where, own in maps.items():
            with self.builder.when(where):
                self.builder.body += [replace(op, value=ex.replace(op.value, tiles)) if tiles else op for op in own]

    def legalized(self, kernel: Kernel) -> Kernel:
        uses = collections.Counter(tile.accessed(kernel.body))
        spare = self.shape.room - _most_bytes(kernel.body)
        body = Epilogues(self.builder, spare).block(self._overlapped(kernel.body, uses))
        return replace(self.rebuilt(kernel), body=body, resident=self.shape.resident if self._is_lean() else 1)

    def _is_lean(self) -> bool:
        """Returns whether no operand waits in registers: neither as a unit's fragments nor gathered from short runs."""
        lanes, forms = self.machine.vector_bytes // self.shape.unit.operands.size, self.nest.contractions.values()
        for form in forms:
            *outer, k = form.total.axes
            runs = (call.b for read in ex.loads(form.total) for call in quotients(read.subscripts[0], k))
            if outer or any(run % lanes is not ix.ZERO for run in runs):
                return False
        return self.shape.unit.threads > WARP

    def _may_overlap(self, loop: For) -> bool:
        """A warp carries operands in its registers, while a group of warps holds on to their slots of the rings."""
        if self.shape.unit.threads == 1 or loop.stages == 1 or ix.nonneg(loop.stages - loop.var.size):
            return False
        return loop.stages >= _STAGES_TO_OVERLAP if self.shape.unit.threads > WARP else self.nest.runs is None

    def _overlapped(self, body: Sequence[Statement], uses: dict[Buffer, int]) -> list[Statement]:
        """Lets each iteration's products finish during the next."""
        result: list[Statement] = []
        for step in body:
            own = [op for op in step.body if isinstance(op, Contract)] if isinstance(step, For) else []
            if not isinstance(step, For) or not own or not self._may_overlap(step):
                result.append(tile.with_body(step, lambda inner: self._overlapped(inner, uses)))
                continue
            rotating = movable_copies(step, uses, is_parallel=False)
            if not all(buffer_of(side) in rotating for op in own for side in (op.a, op.b)):
                result.append(step)
                continue
            steps = [replace(op, in_flight=True) if isinstance(op, Contract) else op for op in step.body]
            lag = int(self.shape.unit.threads > WARP)
            result.append(replace(step, body=[*steps, AwaitProducts(len(own), ())], lag=lag))
            result.append(AwaitProducts(0, tuple(buffer_of(op.sums).at(0) for op in own)))
        return result
