"""Tiles for a processor: operands are read in place through the caches, and contractions run in register blocks."""

import contextlib
from dataclasses import dataclass

from texpr.codegen.accesses import step_of
from texpr.codegen.buffers import Buffer, buffer_of
from texpr.codegen.maps import SHORT_AXIS
from texpr.codegen.pipelining import pipelined
from texpr.codegen.placement import placed
from texpr.codegen.tile import NEIGHBOURS, WORKERS, Block, Kernel
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, F64, I32
from texpr.ir.expr import Expr
from texpr.ir.index import Index, Var
from texpr.schedule import ordered
from texpr.schedule.builder import Box
from texpr.schedule.chains.tiler import ChainTiler
from texpr.schedule.conditions import Condition
from texpr.schedule.fusion import Region
from texpr.schedule.machine import Machine, unwidened
from texpr.schedule.nest import Nest
from texpr.schedule.nodes import MatrixForm, Node
from texpr.schedule.packing import Packed, Packer
from texpr.schedule.plan import UNLIMITED, Plan, tiles_by_role
from texpr.schedule.strategies.cached.chains import PanelChainTiler
from texpr.schedule.strategies.cached.panels import CACHE_LINE, PanelTiler, RegisterBlocks, scaled_terms
from texpr.schedule.strategies.cached.prefix import prefix_of, tile_prefix
from texpr.schedule.strategy import Strategy
from texpr.schedule.tiler import Tiled, Tiler

_TASKS_PER_WORKER = 6  # enough that a slow core can be helped out
_THIN = 128  # with an operand this narrow, moving the other one costs more than the arithmetic
_MOST_ROWS, _MOST_COLUMNS, _MOST_DEPTH = 72, 256, 1024  # of a contraction's tile
_TURNED_TILE = 288, 256, 256  # rows, columns and terms, where both operands' tiles are copied
_CHAIN_ROWS, _CHAIN_SLAB = 384, 256
_LEAST_BLOCKS = 4  # of rows, in a tile that is cut down to give every core a task
_LEAST_TO_SPLIT = 8192  # terms
_SQUARE = 64  # the side of a tile that is transposed
_FEWEST_ROWS = 5  # that repay packing their second operand


def _turns_first_operand(nest: Nest) -> bool:
    """Returns whether each task transposes its first operand and packs its second, as for a gradient of weights."""
    forms = [form for node, form in nest.contractions.items() if node not in nest.packed and form.m is not None]
    reads = [(form.m, read) for form in forms if form.n in nest.parallel for read in ex.loads(form.a)]
    return not nest.online and any(m is not None and step_of(read, m) is ix.ONE for m, read in reads)


@dataclass(frozen=True, kw_only=True)
class Cached(Strategy):
    registers: RegisterBlocks

    thin_block = Block(8, 2048, 64)
    blocked_types = (F32, F64, I32)
    pads_on_reading = True
    uses_winograd = True
    shuffles_lanes = True

    def tiler(self, nest: Nest, plan: Plan, machine: Machine) -> Tiler:
        return _CachedTiler(nest, plan, machine, self.registers)

    @property
    def most_block_rows(self) -> int:
        return max(self.registers.rows)

    def default_plan(self, nest: Nest, machine: Machine) -> Plan:
        if not nest.contractions:
            return super().default_plan(nest, machine)
        rows, columns, depth = _MOST_ROWS, _MOST_COLUMNS, _MOST_DEPTH
        if _turns_first_operand(nest):
            rows, columns, depth = _TURNED_TILE
        elif len(nest.packed) < len(nest.contractions):
            # Each task packs its own panels: more rows repay that, and fewer columns keep them in cache.
            rows, columns = 16 * rows, columns // 4
        block_rows = min(self.registers.block(form, machine)[0] for form in nest.contractions.values())
        rows, step = (_CHAIN_ROWS, _CHAIN_SLAB) if nest.online else (rows, 4 * block_rows)
        tiles = tiles_by_role(nest, {nest.roles.rows: rows, nest.roles.columns: columns}, others=1)
        return Plan(tiles, self.grain, depth, step, block_rows)

    def streams(self, region: Region) -> bool:
        """Rows that lead to one wide result are held whole, in the cache, unless some of their terms can be skipped."""
        (first, *others), (last, *_) = region.passes, reversed(region.passes[0].parallel.items())
        return region.skips or bool(others) or len(last[0].axes) == len(last[1]) or len(first.stages) == 1

    def prepacked(self, packer: Packer, nest: Nest, form: MatrixForm, machine: Machine) -> Expr | None:
        """Weights stay as narrow as they are, and so does each scale that a run of terms shares."""
        if form.unit is not None:
            return None
        columns = self.registers.block(form, machine)[1]

        def in_panels(value: Expr, terms: tuple[Var, ...], narrows: bool = True) -> Expr:
            batch, group = [axis for axis in nest.parallel if axis in value.free and axis is not form.n], 1
            if narrows and (dot := machine.dot(form.a, value)):
                value, group = ex.cast(unwidened(value), dot.b), dot.group
            elif narrows and value.dtype is F32:
                value = unwidened(value)
            return packer.pack(nest.arguments, value, batch, terms, form.n, columns, group)

        *outer, k = form.total.axes
        if outer or (scaled := scaled_terms(form.b, k)) is None:
            return ex.cast(in_panels(form.b, form.total.axes), form.b.dtype)
        values, scale, run = scaled
        runs = Var(k.name, ix.ceildiv(k.size, run))
        weights = in_panels(values, (k,))
        scales = in_panels(ex.substitute(scale, {k: runs * run}), (runs,), narrows=False)
        return ex.op("mul", ex.cast(weights, form.b.dtype), ex.substitute(scales, {runs: k // run}))

    def splitting_conditions(self, nest: Nest, machine: Machine) -> tuple[Condition, ...]:
        """Tiles shrink to a few blocks of registers before that, and only very long sums repay a second launch."""
        (form,) = nest.contractions.values()
        rows, columns = self.registers.block(form, machine)
        steps = {form.m: _LEAST_BLOCKS * rows, form.n: columns}
        tasks = ix.product(ix.ceildiv(axis.size, steps.get(axis, 1)) for axis in nest.parallel)
        is_long = Condition(form.depth - _LEAST_TO_SPLIT, "the sums are long")
        return Condition(machine.workers - tasks - 1, "there are few tiles"), is_long

    def worth_holding(self, form: MatrixForm, machine: Machine) -> Index:
        """The second operand must stay in a core's own cache, or be thin."""
        n, k = form.n.size, form.depth
        cache = max((m.capacity or 0 for m in machine.memories if m.space is None and m.per_core), default=0)
        return ix.maximum(cache // 2 - n * k * form.b.dtype.size, _THIN - ix.minimum(n, k))

    def fusion_conditions(self, nest: Nest, machine: Machine) -> list[Condition]:
        if nest.chain is not None:
            rows = nest.chain.rows if nest.contractions else None
            return [Condition(rows.size - _FEWEST_ROWS, "enough rows share their operands")] if rows else []
        whole_rows = [form for form in nest.contractions.values() if form.n not in nest.parallel]
        conditions = [
            Condition(self.worth_holding(form, machine), "the weights are small or thin") for form in whole_rows
        ]
        if any(map(nest.inner, nest.nodes)):
            # The fewest points that make a task: a block of rows, or some vectors of columns.
            has_columns = nest.roles.columns is not None
            each = self.registers.rows[-1] if whole_rows else machine.vector_bytes if has_columns else 1
            enough = points(nest.parallel) - machine.workers * each
            small = 16 * self.grain - nest.work * (each if has_columns else 1)
            conditions.append(Condition(ix.maximum(enough, small), "rows are short or there are some for each core"))
        return conditions


class _CachedTiler(Tiler):
    def __init__(self, nest: Nest, plan: Plan, machine: Machine, registers: RegisterBlocks) -> None:
        super().__init__(nest, plan, machine)
        self.registers, in_panels = registers, () if nest.blocks or nest.online else nest.contractions
        self.panels = {node: PanelTiler(self.builder, node, plan, registers) for node in in_panels}

    def scheduled(self, kernel: Kernel) -> Tiled:
        """No two buffers share memory, because panels carry their sums from one iteration of a loop to the next."""
        kernel = placed(pipelined(kernel, self.alignment), self.alignment, reuse=False)
        return Tiled(kernel, self.fit(kernel.local_bytes))

    def chain_tiler(self) -> ChainTiler:
        if self.nest.blocks or not self.nest.contractions:
            return super().chain_tiler()
        return PanelChainTiler(self.builder, self.plan, self.registers)

    def describe_work(self) -> list[str]:
        if not self.panels:
            return super().describe_work()
        first = next(iter(self.panels.values()))
        parts = [f"blocks of {first.rows} x {first.columns}, {self.plan.depth * first.group} terms at a time"]
        parts += [f"{dot.a} by {dot.b} dot products into {dot.sums}"] if (dot := first.dot) else []
        parts += [f"whole rows, {self.plan.step} at a time"] if self.roles.columns is None else []
        return parts + (["weights packed ahead of time"] if self.nest.packed else [])

    def size_tiles(self) -> None:
        """For a contraction the columns are divided first, so that each weight is read by one core only."""
        if not self.panels:
            super().size_tiles()
            return
        builder, (rows, columns) = self.builder, self.roles.axes
        tasks = ix.product(axis.size for axis in self.nest.parallel if axis not in (rows, columns))
        wanted, is_turned = WORKERS * _TASKS_PER_WORKER, _turns_first_operand(self.nest)
        panels = ix.ONE
        if columns is not None:
            self.units[columns] = next(iter(self.panels.values())).columns
            panels = ix.ceildiv(columns.size, self.units[columns])
        if rows is not None and self.nest.recurrence:  # a task is long, so each core gets one however few rows it has
            parts = ix.round_up(ix.ceildiv(rows.size, self.limits[rows]), WORKERS)
            self.set_count(rows, ix.ceildiv(rows.size, builder.size(f"{rows.name}_parts", ix.maximum(parts, 1))))
        elif rows is not None:
            self.units[rows] = self.plan.block_rows
            blocks = ix.ceildiv(rows.size, self.units[rows])
            needed = ix.ceildiv(blocks, max(self.limits[rows] // self.units[rows], 1))
            if is_turned and columns is not None:  # it is copied again for each tile of columns, so those stay wide
                wanted, across = (
                    ix.index(WORKERS),
                    ix.ceildiv(panels, max(self.limits[columns] // self.units[columns], 1)),
                )
                needed = ix.round_up(needed, ix.ceildiv(WORKERS, self.positive(tasks * across)))
            useful = ix.minimum(ix.ceildiv(wanted, ix.maximum(tasks * panels, 1)), ix.ceildiv(blocks, _LEAST_BLOCKS))
            parts = builder.size(f"{rows.name}_parts", ix.maximum(ix.maximum(needed, useful), 1))
            self.set_count(rows, ix.ceildiv(blocks, parts))
            tasks = tasks * parts
        if columns is not None:
            # As many tiles as the limit asks for, rounded up so that every core gets the same number.
            needed = ix.ceildiv(panels, max(self.limits[columns] // self.units[columns], 1))
            parts = ix.maximum(needed, ix.ceildiv(wanted, self.positive(tasks)))
            parts = parts if is_turned else ix.round_up(parts, WORKERS)
            self.set_count(columns, ix.ceildiv(panels, builder.size(f"{columns.name}_parts", ix.maximum(parts, 1))))

    def wanted_count(self, axis: Var, for_grain: Index) -> Index:
        """The rows of a sliding window come in groups of neighbours, which share their reads."""
        if self.roles.transposes and axis in self.roles.axes:  # both sides then use whole lines of the cache
            return ix.index(max(_SQUARE // self.units[axis], 1))
        if self.roles.columns not in (None, axis) and (axis.size.const or UNLIMITED) <= SHORT_AXIS:
            if any(read.operands() for node in self.nest.nodes for read in node.reads):  # they may share addresses
                return axis.size
        if self._reads_along(axis):
            return ix.maximum(for_grain, self.machine.vector_bytes // 4)
        slides = any(node.reduction and len(node.reduction.axes) > 1 for node in self.nest.nodes)
        if axis is not self.roles.rows or self.roles.columns is None or not slides:
            return super().wanted_count(axis, for_grain)
        self.units[axis] = NEIGHBOURS if self.limits[axis] >= NEIGHBOURS else 1
        return ix.maximum(for_grain // self.units[axis], 4)

    def _reads_along(self, axis: Var) -> bool:
        """Returns whether a reduction's vectors would lie along this axis, since the last one strides what it reads."""
        reads = [read for node in self.nest.nodes if node.reduction for read in ex.loads(node.reduction.body)]
        moving, last = [read for read in reads if axis in read.free], self.nest.parallel[-1]
        is_strided = any(step_of(read, last) not in (ix.ZERO, ix.ONE) for read in moving)
        return is_strided and all(step_of(read, axis) is ix.ONE for read in moving)

    def task(self, box: Box) -> None:
        """Where contractions cover whole rows, their second operands are packed once, and rows go a few at a time."""
        builder, rows = self.builder, self.roles.rows
        with contextlib.ExitStack() as loops:
            if self.panels and self.roles.columns is None and rows is not None:
                for panels in self.panels.values():
                    panels.hold(box)
                step = ix.index(self.plan.step)
                number = loops.enter_context(builder.loop("step", ix.ceildiv(box[rows].length, step)))
                box = {**box, rows: builder.span(f"{rows.name}_step", number, step, 1, box[rows])}
            super().task(box)

    def row_pitch(self, row: Buffer) -> Index:
        """Rows start on cache lines, and an odd count of those keeps them in different sets."""
        if ix.nonneg(8 - row.size):
            return row.size
        line = CACHE_LINE // row.dtype.size
        return self.builder.size(f"{row.name}.pitch", row.size // (2 * line) * 2 * line + 3 * line)

    def contraction(self, node: Node, box: Box) -> None:
        if node not in self.panels:
            super().contraction(node, box)
            return
        # A short run reads its operand as it lies, which is quicker than packing it.
        is_packed = any(isinstance(self.nest.arguments.get(buffer_of(read)), Packed) for read in node.reads)
        rows = box[self.nest.runs.rows].length if self.nest.runs and not is_packed else None
        is_short = ex.FALSE if rows is None else ex.compare("lt", rows, _FEWEST_ROWS - 1)
        with self.builder.when(is_short):
            if rows is not None:
                self.map(node, box)
        with self.builder.when(ex.op("not", is_short)):
            self.panels[node].emit(self.with_terms(node, box))

    def in_order(self, node: Node, box: Box) -> None:
        if node.scan is None:
            super().in_order(node, box)
        else:
            ordered.tile_scan(self.builder, node, node.scan, box)

    def map(self, node: Node, box: Box) -> None:
        if (prefix := prefix_of(node)) is None:
            super().map(node, box)
        else:
            tile_prefix(self.builder, node, prefix, box)

    def finishes_apart(self, node: Node) -> bool:
        return not self.nest.inner(node)
