"""Turns a nest and its plan into a kernel of tile IR. Each strategy has a subclass, for what its chips do otherwise."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from texpr.codegen import tile
from texpr.codegen.boxes import Needs
from texpr.codegen.buffers import FAULT, Buffer, Space, buffer_of
from texpr.codegen.pipelining import pipelined
from texpr.codegen.placement import placed
from texpr.codegen.specialise import specialised
from texpr.codegen.tile import WORKER, WORKERS, Block, For, Kernel, Let
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS
from texpr.schedule import ordered
from texpr.schedule.builder import Box, Point, Span, TileBuilder
from texpr.schedule.chains.tiler import ChainTiler
from texpr.schedule.halos import window_along, with_halo
from texpr.schedule.machine import Dispatch, Machine
from texpr.schedule.matmul import MatmulTiler
from texpr.schedule.nest import Nest
from texpr.schedule.nodes import Node
from texpr.schedule.plan import UNLIMITED, Plan
from texpr.schedule.run_loops import RunLoop
from texpr.schedule.running_totals import RunningTotals
from texpr.schedule.sharing import Owners, PrivateCopies


@dataclass(frozen=True)
class Tiled:
    kernel: Kernel
    spare_bytes: Index  # local memory left with the smallest tiles; negative where they do not fit
    needs: Needs = field(default_factory=Needs)  # what its bulk copies need of the dims


class Tiler:
    """Sizes the tiles, divides the parallel axes among tasks, and writes the operations of one task."""

    matmul: type[MatmulTiler] = MatmulTiler

    def __init__(self, nest: Nest, plan: Plan, machine: Machine) -> None:
        self.nest, self.plan, self.machine = nest, plan, machine
        self.builder = TileBuilder(nest, machine, plan.depth)
        self.roles, self.alignment = nest.roles, machine.memory(Space.LOCAL).alignment
        self.limits = dict(zip(nest.parallel, plan.tiles))
        self.limits |= {axis: 1 for node in nest.nodes for axis in node.write.where.free}
        self.units = dict.fromkeys(nest.parallel, 1)  # a tile is `counts` times `units` long
        self.counts = dict.fromkeys(nest.parallel, ix.ONE)
        self.totals, self.needs = RunningTotals(self.builder), Needs()
        self.builder.facts += [size - 1 for size in machine.strategy.nonempty_sizes(nest)]

    def tiled(self, name: str, notes: tuple[str, ...]) -> Tiled:
        self.size_tiles()
        task, chain = self.tasks(), self.nest.chain
        as_tiled = self.rebuilt(Kernel(name, tuple(self.nest.arguments), (), task, (), (), notes=notes))
        tiled = self.scheduled(as_tiled)
        sizes = tuple(self.builder.sizes)  # by now the tiles have been cut to fit
        kernel = replace(tiled.kernel, sizes=sizes, exact=self.nest.exact, data_bound=chain.longest if chain else None)
        kernel = self.with_parameters(replace(kernel, approximate=self.nest.approximate)).without_idle_sizes()
        as_tiled = replace(as_tiled, parameters=kernel.parameters, dims=kernel.dims, sizes=sizes)
        kernel.as_tiled = as_tiled.without_idle_sizes()
        tile.verify(kernel)
        return replace(tiled, kernel=kernel)

    def scheduled(self, kernel: Kernel) -> Tiled:
        """Runs the passes that lead from operations on tiles to a kernel that a target can lower."""
        engine = self.machine.copy_engine if self.nest.bulk else None
        in_roles = engine and specialised(kernel, engine, self.nest.bulk, self.budget, self.alignment)
        if in_roles:
            kernel, needs = in_roles
            self.builder.sizes = list(kernel.sizes)
            self.needs.add(needs)
        else:
            kernel = self.legalized(kernel)
        kernel = placed(pipelined(kernel, self.alignment), self.alignment)
        return Tiled(kernel, self.fit(kernel.local_bytes), self.needs)

    def legalized(self, kernel: Kernel) -> Kernel:
        """Returns the kernel in terms of the operations that the machine has."""
        return kernel

    def rebuilt(self, kernel: Kernel) -> Kernel:
        """Returns the kernel with the statements, buffers, sizes and facts that the builder now has."""
        builder = self.builder
        return replace(
            kernel,
            body=builder.body,
            locals=tuple(builder.locals),
            sizes=tuple(builder.sizes),
            facts=tuple(builder.facts),
            threads=builder.threads,
        )

    def with_parameters(self, kernel: Kernel) -> Kernel:
        """Returns the kernel with the dims that it uses, and the fault word if it needs that."""
        used: list[Expr | Index] = [let.value for let in kernel.sizes]
        used += [
            kernel.task.size,
            kernel.local_bytes,
            kernel.data_bound or ix.ZERO,
            *(axis.size for axis in self.nest.parallel),
        ]
        used += [local.bytes for local in self.builder.locals]
        used += [self.nest.recurrence.step.size] if self.nest.recurrence else []
        for node in self.nest.nodes:
            used += [node.out, node.value, *(axis.size for axis in (*node.axes, *node.ordered))]
        dims = sorted({var for part in used for var in part.free if var.is_dim}, key=lambda var: var.name)
        fault = (FAULT,) if self.nest.guarded or kernel.checks() else ()
        return replace(kernel, parameters=(*kernel.parameters, *fault), dims=tuple(dims))

    def describe(self) -> list[str]:
        """Returns the plan in words."""
        nest, plan = self.nest, self.plan
        limits = [
            f"{axis.name} < {axis.size}"
            + ("" if size >= UNLIMITED else f" by {size}" if size == 1 else f" by at most {size}")
            for axis, size in self.limits.items()
        ]
        parts = [f"tasks divide {', '.join(limits)}" if limits else "one task", *self.describe_work()]
        if nest.runs is not None and nest.runs.ends is not ex.FALSE:
            parts.append("rows are taken in runs that the data decides")
        if (chain := nest.chain) is not None:
            rescaled = ", rescaled online" * any(total.weight for total in chain.totals)
            parts.append(f"rows stream past {plan.step} elements at a time{rescaled}")
            parts += ["dead terms are skipped"] * chain.live.skips
            parts += [f"up to {chain.width} results of each row"] * bool(chain.columns)
        parts += [f"each task loops over {loop.step} < {loop.step.size}"] if (loop := nest.recurrence) else []
        parts += ["each task keeps totals for the columns"] * bool(nest.column_totals)
        parts += ["bulk copies" + f", shared by clusters of {nest.bulk}" * (nest.bulk > 1)] * bool(nest.bulk)
        return parts + self.describe_memory()

    def describe_memory(self) -> list[str]:
        held = self.nest.intermediates
        return [f"{', '.join(row.name for row in held)} in local memory"] if held else []

    def describe_work(self) -> list[str]:
        if self.nest.online and not self.nest.blocks:
            return []
        if not self.nest.blocks:
            return [f"about {self.plan.grain} elements a task"]
        unit = next(reversed(self.nest.contractions.values())).unit
        assert unit is not None
        return [f"{unit.operands} products, {self.plan.block(self.nest).rounded_to(unit.shape).depth} terms at a time"]

    # The sizes of tiles.

    def size_tiles(self) -> None:
        if isinstance(self.nest.nodes[0].sharing, Owners | PrivateCopies):  # their one parallel axis counts tasks
            return
        if self.nest.blocks or self.nest.online:
            self.counts = {axis: ix.index(min(limit, axis.size.const or limit)) for axis, limit in self.limits.items()}
            return
        # From the inside out, each tile grows until a task has enough work.
        if self.roles.columns is not None:
            self.units[self.roles.columns] = self.column_unit(self.roles.columns, self.machine.vector_bytes)
        work = self.builder.size("work", ix.substitute(self.nest.work, {}, tuple(self.builder.facts)))
        grain = self._grain(work)
        for axis in self.growth_order():
            wanted = self.wanted_count(axis, grain // self.positive(work * self.units[axis]))
            work = work * self.set_count(axis, wanted) * self.units[axis]

    def _grain(self, work: Index) -> Index:
        least = 1 if self.nest.recurrence else self.machine.strategy.least_grain  # its work is done at every step
        if least is None or least >= self.plan.grain:
            return ix.index(self.plan.grain)
        share = points(self.nest.parallel) * work // (self.machine.workers * least)
        return self.builder.size("grain", ix.minimum(ix.maximum(share, 1) * least, self.plan.grain))

    def column_unit(self, columns: Var, lanes: int) -> int:
        """Returns what the width of a tile is a multiple of. By default that is four vectors of four-byte elements."""
        return 1 if ix.nonneg(lanes - columns.size) or self.limits[columns] < lanes else lanes

    def growth_order(self) -> Sequence[Var]:
        return self.nest.parallel[::-1]

    def wanted_count(self, axis: Var, for_grain: Index) -> Index:
        """Returns the units that a tile should take along an axis, given those that would make a grain of work."""
        if axis is self.roles.columns:
            return ix.maximum(for_grain, self.machine.vector_bytes * 2 // self.units[axis])
        return for_grain

    def set_count(self, axis: Var, wanted: Index) -> Index:
        """Sizes an axis's tile within the plan's limit. Returns the count that the other tiles should expect."""
        unit = self.units[axis]
        if self.limits[axis] < UNLIMITED:
            wanted = ix.minimum(wanted, max(self.limits[axis] // unit, 1))
        name = f"{axis.name}_tile" + ("_blocks" if unit > 1 else "")
        return self.name_count(axis, name, ix.minimum(wanted, ix.ceildiv(axis.size, unit)))

    def name_count(self, axis: Var, name: str, count: Index) -> Index:
        self.counts[axis] = self.builder.size(name, ix.maximum(count, 1))
        return self.counts[axis]

    def positive(self, size: Index) -> Index:
        return ix.maximum(size, 1, tuple(self.builder.facts))

    def fit(self, held: Index) -> Index:
        """Returns the local memory that is left of `held` bytes when the tiles are as small as they can be."""
        return self.spare_bytes(held, [count.var for count in self.counts.values()])

    @property
    def budget(self) -> int:
        """The local memory that a task's tiles may take."""
        return self.machine.local_bytes

    def spare_bytes(self, held: Index, shrinking: Sequence[Var | None]) -> Index:
        for let in reversed(self.builder.sizes):
            held = ix.substitute(held, {let.var: 1 if let.var in shrinking else let.value})
        return self.budget - held

    # The operations of a task.

    def tile_counts(self) -> dict[Var, Index]:
        """Returns how many tiles there are along each axis that tasks divide."""
        nest, builder = self.nest, self.builder
        tiles = {
            axis: builder.size(f"{axis.name}_tiles", ix.ceildiv(axis.size, self.counts[axis] * self.units[axis]))
            for axis in nest.parallel
        }
        for axis in filter(None, (nest.chain.part, nest.chain.column_part) if nest.chain else ()):
            tiles[axis] = builder.size(f"{axis.name}s", axis.size)
        builder.facts += [count - 1 for count in tiles.values() if count.const is None]  # in any task
        return tiles

    def box_of(self, rest: Index, tiles: dict[Var, Index]) -> Box:
        """Returns the tile that has the number `rest`, where the last axis counts fastest."""
        builder, box = self.builder, dict[Var, Span]()
        for position, axis in reversed(list(enumerate(tiles))):
            rest, number = ix.divide(rest, tiles[axis]) if position else (ix.ZERO, rest)
            if axis in self.nest.parallel:
                whole = Span(ix.ZERO, axis.size)
                box[axis] = builder.span(axis.name, number, self.counts[axis], self.units[axis], whole)
            else:
                box[axis] = Span(builder.let(axis.name, ix.ZERO if axis.size is ix.ONE else number), ix.ONE)
        return box

    def box_in_cluster(self, number: Index, tiles: dict[Var, Index]) -> Box:
        """Returns a task's share of the rows of its cluster's tile. There must be a share for each task."""
        rows, size, builder = self.roles.rows, self.nest.bulk, self.builder
        assert rows is not None
        own, down = self.counts[rows], builder.size(f"{rows.name}_clusters", tiles[rows] // size)
        self.needs.aligned.append(-(ix.ceildiv(rows.size, own) % size))
        builder.facts += [down - 1] * (down.const is None)
        self.counts[rows] = own * size
        box = self.box_of(builder.let("cluster", number // size), {**tiles, rows: down})
        self.counts[rows] = own
        return {**box, rows: builder.span(rows.name, number % size, own, 1, box[rows])}

    @property
    def is_sound(self) -> Expr:
        """The condition under which the nest may run."""
        return ex.op("eq", FAULT.at(0), ex.const(0, FAULT.dtype)) if self.nest.guarded else ex.TRUE

    def tasks(self) -> Var:
        """Writes the loop over the tasks, and returns its variable."""
        nest, builder, tiles = self.nest, self.builder, self.tile_counts()
        count = builder.size("tiles" if nest.column_totals else "tasks", ix.product(tiles.values()))
        task = Var(builder.names.fresh("task"), nest.sizes[0].var if nest.column_totals else count)
        with builder.nested() as body, builder.when(self.is_sound), self._tiles_of(task, count) as number:
            box = self.box_in_cluster(number, tiles) if nest.bulk > 1 else self.box_of(number, tiles)
            if nest.online:
                self.chain_tiler().emit(box)
            elif nest.runs is not None:
                with RunLoop(builder, nest.runs, box).each() as run:
                    self.task(run)
            else:
                self.task(box)
        if self.machine.dispatch is Dispatch.STRIDED:
            builder.facts.append(WORKERS - 1)
            builder.body.append(For(task, body, start=ix.index(WORKER), step=ix.index(WORKERS)))
        else:
            builder.body.append(For(task, body))
        return task

    @contextlib.contextmanager
    def _tiles_of(self, task: Var, count: Index) -> Iterator[Index]:
        """Yields the number of a task's tile. One that keeps totals for the columns takes several tiles in turn."""
        if not self.nest.column_totals:
            yield ix.index(task) if task.size is not ix.ONE else ix.ZERO
            return
        builder = self.builder
        self.totals.clear({row: (Span(ix.ZERO, row.size), self.row_pitch(row)) for row in self.nest.column_totals})
        with builder.loop("turn", builder.let("turns", ix.ceildiv(count - task, task.size))) as turn:
            yield builder.let("tile", task + turn * task.size)
        self.totals.store(ix.index(task))

    def chain_tiler(self) -> ChainTiler:
        return ChainTiler(self.builder, self.plan, self.matmul)

    def task(self, box: Box) -> None:
        self.builder.by_column = self.roles.columns is not None and not self.nest.contractions
        nodes, loop = self.nest.nodes, self.nest.recurrence
        for node in {node.stage: node for node in nodes}.values():
            if buffer_of(node.out).local and node.stage not in self.nest.column_totals:
                self.hold(node, box)
        if loop is None:
            self.nodes(nodes, box)
            return
        self.nodes(nodes[: loop.first], box)
        with self.builder.over(loop.step):
            self.nodes(self.nest.repeated_nodes, box)
        self.nodes(nodes[loop.first + loop.count :], box)

    def nodes(self, nodes: Sequence[Node], box: Box) -> None:
        for node in nodes:
            if node.stage in self.nest.column_totals:
                (column,) = self.nest.inner(node)
                self.totals.add(node, self.builder.point(box, node.axes, keep=[column]), column)
            elif node in self.nest.contractions:
                self.contraction(node, box)
            elif node.ordered:
                self.in_order(node, box)
            else:
                self.map(node, box)

    def hold(self, node: Node, box: Box) -> None:
        """Makes room in local memory for a node's result."""
        row = buffer_of(node.out)
        self.builder.hold(row, box, row.size if self.builder.by_column else self.row_pitch(row))

    def row_pitch(self, row: Buffer) -> Index:
        """Returns how far apart the held rows of an intermediate start."""
        return row.size

    def contraction(self, node: Node, box: Box) -> None:
        is_last = self.nest.regime == len(self.nest.blocks) - 1
        self.matmul(self.builder, node, self._block(), self.with_terms(node, box)).emit(may_be_long=is_last)

    def with_terms(self, node: Node, box: Box) -> Box:
        """Returns the box with a contraction's terms in it, if their number differs from task to task."""
        k = self.nest.contractions[node].total.axes[-1]
        if k.size.is_size:
            return box
        count = self.builder.point(box, []).index(k.size)
        return {**box, k: Span(ix.ZERO, self.builder.bounded(f"{k.name}_terms", count, node.work))}

    def _block(self) -> Block:
        """Returns the plan's block, cut down to the result where that has a fixed size."""
        block = self.plan.block(self.nest)
        rows, columns = (self.counts[axis].const if axis else None for axis in self.roles.axes)
        return Block(rows or block.rows, columns or block.columns, block.depth)

    def in_order(self, node: Node, box: Box) -> None:
        """Tiles a scan, or a scatter whose elements may meet."""
        if node.scan is None:
            ordered.tile_scatter(self.builder, node, box)
        else:
            ordered.tile_sweep(self.builder, node, box)

    def map(self, node: Node, box: Box) -> None:
        builder, total = self.builder, node.reduction
        point = builder.point(box, node.axes)
        if total is not None and self.tiles_terms(total):
            point.done[total] = ordered.tile_reduction(builder, node, total, box).at(point.axes)
        elif total is not None:
            point.done[total] = point.expr(total)
            if len(self.nest.nodes) == 1:
                point.done[total] = with_halo(builder, point.axes, point.done[total])
            if total is not node.value and self.finishes_apart(node):
                partial = builder.dense(f"{node.stage.name}.{total.combine}", total.dtype, point.axes)
                builder.map(point.axes, partial, point.done[total])
                point.done[total] = partial
        with builder.when(point.expr(node.write.where)):
            self.store(node, point, point.expr(node.write.value))

    def store(self, node: Node, point: Point, value: Expr) -> None:
        self.builder.map(point.axes, point.expr(node.out), value)

    def finishes_apart(self, node: Node) -> bool:
        """Returns whether what follows a reduction runs across the rows of the tile, and not once for each."""
        return False

    def tiles_terms(self, total: Reduce) -> bool:
        """Returns whether a reduction is taken `plan.depth` terms at a time."""
        if len(self.nest.nodes) > 1 or total.combine not in COMBINERS or ex.contains(total.body, Reduce):
            return False
        sizes = [axis.size for axis in total.axes]
        fits = ix.nonneg(self.plan.depth - ix.product(sizes)) or self.plan.depth >= UNLIMITED
        return all(size.is_size for size in sizes) and not fits


class ScratchpadTiler(Tiler):
    """A tiler for a small local memory, which takes as many rows as turn out to fit once the task is written."""

    fitted: Var | None = None  # the number of those rows

    @property
    def fitted_axis(self) -> Var | None:
        return self.roles.rows

    @property
    def _holds_tiles(self) -> bool:
        """Whether a task's local memory grows with each axis of its tile, as that of a held row or a halo does."""
        total = self.nest.nodes[0].reduction if len(self.nest.nodes) == 1 else None
        has_halo = total is not None and any(window_along(axis, total) is not None for axis in self.nest.parallel)
        return has_halo or bool(self.nest.intermediates)

    def growth_order(self) -> Sequence[Var]:
        order = super().growth_order()
        return sorted(order, key=lambda axis: axis not in self.roles.axes) if self.roles.transposes else order

    def wanted_count(self, axis: Var, for_grain: Index) -> Index:
        is_cut_to_fit = axis in self.roles.axes or not self._holds_tiles
        return super().wanted_count(axis, for_grain) if is_cut_to_fit else ix.ONE

    def name_count(self, axis: Var, name: str, count: Index) -> Index:
        if axis is not self.fitted_axis or ix.nonneg(1 - count):
            return super().name_count(axis, name, count)
        self.fitted = Var(self.builder.names.fresh(name))
        self.builder.sizes.append(Let(self.fitted, count))
        self.builder.facts.append(self.fitted - 1)
        self.counts[axis] = ix.index(self.fitted)
        return count  # the other tiles decide how many rows fit, so they cannot depend on that

    def fit(self, held: Index) -> Index:
        builder = self.builder
        if self.fitted is not None:
            per_row, fixed = held.split(self.fitted)
            room = None if per_row is ix.ZERO else (self.budget - fixed) // self.positive(per_row)
            builder.sizes = [
                Let(let.var, ix.maximum(ix.minimum(let.value, room or let.value), 1)) if let.var is self.fitted else let
                for let in self._in_order_of_use()
            ]
        return self.spare_bytes(held, [self.fitted])

    def aligned_pitch(self, row: Buffer, lanes: int) -> Index:
        if row.size is ix.ONE:
            return ix.ONE
        return self.builder.size(f"{row.name}.vectors", ix.ceildiv(row.size, lanes)) * lanes

    def _in_order_of_use(self) -> list[Let]:
        """The fitted tile depends on the other sizes, so it goes after them, with all that follows from it."""
        dependent = {self.fitted}
        for let in self.builder.sizes:
            if not let.value.free.isdisjoint(dependent):
                dependent.add(let.var)
        return sorted(self.builder.sizes, key=lambda let: let.var in dependent)
