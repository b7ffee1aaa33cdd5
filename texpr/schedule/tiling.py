"""Turns a nest and its plan into a kernel of tile IR."""

import contextlib
from dataclasses import dataclass

from texpr.codegen import tile
from texpr.codegen.tile import FAULT, NEIGHBOURS, WORKERS, Block, Kernel, Let, buffer_of
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS
from texpr.schedule import ordered, staging
from texpr.schedule.contract import ContractionTiler
from texpr.schedule.machine import CACHE_LINE, Machine
from texpr.schedule.nest import Nest
from texpr.schedule.nodes import Node
from texpr.schedule.online import OnlineTiler
from texpr.schedule.plan import UNLIMITED, Plan, roles_of
from texpr.schedule.prefix import prefix_of, tile_prefix
from texpr.schedule.product import ProductTiler
from texpr.schedule.tiles import Box, Span, TileBuilder

_TASKS_PER_WORKER = 6  # enough that a slow core can be helped out


@dataclass(frozen=True)
class Tiled:
    kernel: Kernel
    spare_bytes: Index  # local memory left with the smallest tiles; negative where they do not fit


def nonempty_sizes(nest: Nest, machine: Machine) -> list[Index]:
    """Sizes that a fused kernel may take to be positive. Intrinsics refuse a count of 0."""
    if not (machine.staged or machine.streams) or len(nest.nodes) == 1:
        return []
    plain = [node for node in nest.nodes if node not in nest.contractions]
    axes = [axis for node in plain for axis in (*nest.inner(node), *(node.reduction.axes if node.reduction else ()))]
    return list(dict.fromkeys(axis.size for axis in axes if axis.size.is_size))


class _Tiler:
    def __init__(self, nest: Nest, plan: Plan, machine: Machine) -> None:
        self.nest, self.plan, self.machine = nest, plan, machine
        self.builder = TileBuilder(nest, machine, plan.depth)
        self.roles = roles_of(nest)
        self.limits = dict(zip(nest.shared, plan.tiles))
        self.units = dict.fromkeys(nest.shared, 1)  # a tile is `counts` times `units` long
        self.counts = dict.fromkeys(nest.shared, ix.ONE)
        self.blocks = nest.blocks(machine)
        panelled = () if self.blocks else nest.contractions
        self.contractions = {node: ContractionTiler(self.builder, node, plan) for node in panelled}
        self.fitted: Var | None = None
        self.builder.facts += [size - 1 for size in nonempty_sizes(nest, machine)]

    def _count(self, axis: Var, wanted: Index) -> None:
        unit, name = self.units[axis], f"{axis.name}_tile" + ("_blocks" if self.units[axis] > 1 else "")
        if self.limits[axis] < UNLIMITED:
            wanted = ix.minimum(wanted, max(self.limits[axis] // unit, 1))
        count = ix.minimum(wanted, ix.ceildiv(axis.size, unit))
        if not self.machine.cache_bytes and axis is self.roles.rows and not ix.nonneg(1 - count):
            self.fitted = Var(self.builder.names.fresh(name))
            self.builder.sizes.append(Let(self.fitted, count))
            self.builder.facts.append(self.fitted - 1)
            self.counts[axis] = ix.index(self.fitted)
        else:
            self.counts[axis] = self.builder.size(name, ix.maximum(count, 1))

    def _positive(self, size: Index) -> Index:
        return ix.maximum(size, 1, tuple(self.builder.facts))

    def _size_by_grain(self) -> None:
        """From the inside out, each tile grows until a task has enough work."""
        narrow = self.machine.streams and bool(self.nest.rows)
        if self.roles.columns is not None:
            # Four vectors of four-byte elements; or one, where each column takes up local memory.
            lanes = self.machine.vector_bytes // (4 if narrow else 1)
            short = ix.nonneg(lanes - self.roles.columns.size) or self.limits[self.roles.columns] < lanes
            self.units[self.roles.columns] = 1 if short or self.machine.staged else lanes
        work = self.builder.size("work", ix.substitute(self.nest.work, {}, tuple(self.builder.facts)))
        grain, least = ix.index(self.plan.grain), self.machine.least_grain
        if least is not None and least < self.plan.grain:
            share = points(self.nest.shared) * work // (self.machine.workers * least)
            grain = self.builder.size("grain", ix.minimum(ix.maximum(share, 1) * least, grain))
        order = list(reversed(self.nest.shared))
        if self.roles.turns and not self.machine.cache_bytes:
            order.sort(key=lambda axis: axis not in (self.roles.columns, self.roles.rows))
        for axis in order:
            wanted = grain // self._positive(work * self.units[axis])
            if axis is self.roles.columns:
                wanted = ix.maximum(wanted, self.machine.vector_bytes * 2 // self.units[axis])
                wanted = ix.index(self.machine.vector_bytes // 4 // self.units[axis]) if narrow else wanted
            elif axis is self.roles.rows and self.roles.columns and self.machine.cache_bytes and self._slides():
                self.units[axis] = NEIGHBOURS if self.limits[axis] >= NEIGHBOURS else 1
                wanted = ix.maximum(wanted // self.units[axis], 4)
            elif axis is not self.roles.rows and self.nest.rows and not self.machine.cache_bytes:
                wanted = ix.ONE  # only the tile of rows is cut down to fit
            self._count(axis, wanted)
            # The other tiles decide how many rows fit, so they follow from the rows that were wanted.
            count = self.counts[axis]
            if count.var is not None and count.var is self.fitted:
                count = self.builder.sizes[-1].value
            work = work * count * self.units[axis]

    def _slides(self) -> bool:
        return any(node.reduction and len(node.reduction.axes) > 1 for node in self.nest.nodes)

    def _size_for_contraction(self) -> None:
        """Columns are divided first, so that each weight is read by one core only."""
        builder, rows, columns = self.builder, self.roles.rows, self.roles.columns
        tasks = ix.product(axis.size for axis in self.nest.shared if axis not in (rows, columns))
        wanted = WORKERS * _TASKS_PER_WORKER
        panels = ix.ONE
        if columns is not None:
            self.units[columns] = next(iter(self.contractions.values())).columns
            panels = ix.ceildiv(columns.size, self.units[columns])
        if rows is not None:
            self.units[rows] = self.plan.block_rows
            blocks = ix.ceildiv(rows.size, self.units[rows])
            needed = ix.ceildiv(blocks, max(self.limits[rows] // self.units[rows], 1))
            useful = ix.minimum(ix.ceildiv(wanted, ix.maximum(tasks * panels, 1)), ix.ceildiv(blocks, 4))
            parts = builder.size(f"{rows.name}_parts", ix.maximum(ix.maximum(needed, useful), 1))
            self._count(rows, ix.ceildiv(blocks, parts))
            tasks = tasks * parts
        if columns is not None:
            # As many tiles as the limit asks for, rounded up so that every core gets the same number.
            needed = ix.ceildiv(panels, max(self.limits[columns] // self.units[columns], 1))
            parts = ix.maximum(needed, ix.ceildiv(wanted, self._positive(tasks)))
            parts = ix.round_up(parts, WORKERS)
            self._count(columns, ix.ceildiv(panels, builder.size(f"{columns.name}_parts", ix.maximum(parts, 1))))

    def kernel(self, name: str, notes: tuple[str, ...]) -> Tiled:
        nest, builder = self.nest, self.builder
        if self.blocks:
            self.counts = {axis: ix.index(min(limit, axis.size.const or limit)) for axis, limit in self.limits.items()}
        elif nest.contractions:
            self._size_for_contraction()
        else:
            self._size_by_grain()
        tiles = {
            axis: builder.size(f"{axis.name}_tiles", ix.ceildiv(axis.size, self.counts[axis] * self.units[axis]))
            for axis in nest.shared
        }
        builder.facts += [count - 1 for count in tiles.values() if count.const is None]  # in any task
        task = Var(builder.names.fresh("task"), builder.size("tasks", ix.product(tiles.values())))
        with builder.when(ex.op("eq", FAULT.at(0), ex.const(0, FAULT.dtype)) if nest.guarded else ex.TRUE):
            box: dict[Var, Span] = {}
            rest = ix.index(task) if task.size is not ix.ONE else ix.ZERO
            for axis in reversed(nest.shared):
                rest, number = (ix.ZERO, rest) if axis is nest.shared[0] else ix.divide(rest, tiles[axis])
                box[axis] = builder.span(
                    axis.name, number, self.counts[axis], self.units[axis], Span(ix.ZERO, axis.size)
                )
            self._task(box)
        if self.machine.staged:
            staging.stage(builder, task, self.fitted)
        if not self.machine.cache_bytes:
            builder.sizes = self._in_order_of_use()
        spare = self._fit()
        used: list[Expr | Index] = [let.value for let in builder.sizes]
        used += [task.size, *(local.bytes for local in builder.locals), *(axis.size for axis in nest.shared)]
        for node in nest.nodes:
            used += [node.out, node.value, *(axis.size for axis in (*node.axes, *node.ordered))]
        dims = sorted({var for part in used for var in part.free if var.is_dim}, key=lambda var: var.name)
        kernel = Kernel(
            name,
            tuple(nest.arguments),
            tuple(builder.sizes),
            task,
            tuple(builder.locals),
            builder.body,
            tuple(dims),
            notes,
            tuple(builder.facts),
            tuple(builder.registers),
            nest.exact,
        )
        if nest.guarded or kernel.checks():
            kernel.parameters += (FAULT,)
        tile.verify(kernel)
        return Tiled(kernel, spare)

    def _in_order_of_use(self) -> list[Let]:
        """The fitted tile depends on the other sizes, so it goes after them, with all that follows from it."""
        dependent = {self.fitted}
        for let in self.builder.sizes:
            if not let.value.free.isdisjoint(dependent):
                dependent.add(let.var)
        return sorted(self.builder.sizes, key=lambda let: let.var in dependent)

    def _fit(self) -> Index:
        """Cuts the rows of a tile down to what local memory holds, and says what one row leaves."""
        builder = self.builder
        held = ix.total(map(self._footprint, builder.locals))
        if self.fitted is not None:
            per_row, fixed = held.split(self.fitted)
            room = (self.machine.local_bytes - fixed) // self._positive(per_row)
            if per_row is ix.ZERO:
                room = next(let.value for let in builder.sizes if let.var is self.fitted)
            builder.sizes = [
                Let(var, ix.maximum(ix.minimum(value, room), 1)) if var is self.fitted else Let(var, value)
                for var, value in ((let.var, let.value) for let in builder.sizes)
            ]
        smallest = [count.var for count in self.counts.values()] if self.machine.cache_bytes else [self.fitted]
        for let in reversed(builder.sizes):
            held = ix.substitute(held, {let.var: 1 if let.var in smallest else let.value})
        return self.machine.local_bytes - held

    def _footprint(self, local: tile.Buffer) -> Index:
        """Its bytes, and the most that aligning the next buffer can cost."""
        if not self.machine.streams:
            return local.bytes + tile.LOCAL_ALIGNMENT
        unit = self.machine.vector_bytes
        rest = (local.bytes % unit).const
        return local.bytes + (unit if rest is None else -rest % unit)

    def _task(self, box: Box) -> None:
        builder, rows = self.builder, self.roles.rows
        if self.nest.online:
            OnlineTiler(builder, self._block(), box).emit()
            return
        with contextlib.ExitStack() as loops:
            if self.contractions and self.roles.columns is None and rows is not None:
                for contraction in self.contractions.values():
                    contraction.hold(box)
                step = ix.index(self.plan.step)
                number = loops.enter_context(builder.loop("step", ix.ceildiv(box[rows].length, step)))
                box = {**box, rows: builder.span(f"{rows.name}_step", number, step, 1, box[rows])}
            self._allocate_rows(box)
            for node in self.nest.nodes:
                if node in self.contractions:
                    self.contractions[node].emit(box)
                elif node in self.nest.contractions:
                    is_last = self.nest.regime == len(self.blocks) - 1
                    ProductTiler(builder, node, self._block(), box).emit(may_be_long=is_last)
                elif node.ordered and (self.machine.threads > 1 or (self.machine.streams and node.scan)):
                    ordered.tile_sweep(builder, node, box)
                elif node.scan is not None:
                    ordered.tile_scan(builder, node, node.scan, box)
                elif node.ordered:
                    ordered.tile_scatter(builder, node, box)
                else:
                    self._map(node, box)

    def _block(self) -> Block:
        """No larger than the result, where its size is fixed."""
        block, roles = self.plan.block(self.nest), self.roles
        rows, columns = (self.counts[axis].const if axis else None for axis in (roles.rows, roles.columns))
        return Block(rows or block.rows, columns or block.columns, block.depth)

    def _allocate_rows(self, box: Box) -> None:
        builder = self.builder
        builder.by_column = self.roles.columns is not None and not self.nest.contractions
        for node in self.nest.nodes:
            if not (row := buffer_of(node.out)).local:
                continue
            if (spent := self._spent_row(node)) is not None:
                builder.rows[row] = builder.rows[buffer_of(spent)]
                continue
            pitch = row.shape[0]
            if self.machine.streams and pitch.var is not None:  # or the kernel would not have been chosen
                builder.facts.append(self.machine.local_bytes // row.dtype.size - pitch)
            if not self.machine.cache_bytes:
                if not self.machine.staged and not builder.by_column and pitch is not ix.ONE:
                    # Each row starts on a vector: of the narrowest floats too, unless lanes are always four bytes.
                    whole = self.machine.vector_bytes // (4 if self.machine.streams else 2)
                    pitch = builder.size(f"{row.name}.vectors", ix.ceildiv(pitch, whole)) * whole
            elif not builder.by_column and not ix.nonneg(8 - pitch):
                # Rows start on cache lines, and an odd count of those keeps them in different sets.
                line = CACHE_LINE // row.dtype.size
                pitch = builder.size(f"{row.name}.pitch", pitch // (2 * line) * 2 * line + 3 * line)
            builder.hold(row, box, pitch)

    def _spent_row(self, node: Node) -> Load | None:
        """Where memory is scarce: an element of a held row that the node reads last, and can replace with its own."""
        inner, later = self.nest.inner(node), self.nest.nodes[self.nest.nodes.index(node) + 1 :]
        if not self.machine.streams or len(inner) != 1 or ex.contains(node.value, ex.Reduce):
            return None
        for row in self.nest.rows:
            reads = {read for other in (node, *later) for read in other.reads if read.stage is row}
            is_last = not any(read.stage is row for other in later for read in other.reads)
            is_alike = row.dtype is node.out.dtype and row.shape[0] is inner[0].size
            if is_last and is_alike and reads == {row.at(inner[0])}:
                return row.at(inner[0])
        return None

    def _map(self, node: Node, box: Box) -> None:
        builder, total = self.builder, node.reduction
        if self.machine.cache_bytes and (prefix := prefix_of(node)) is not None:
            tile_prefix(builder, node, prefix, box)
            return
        point = builder.point(box, node.axes)
        if total is not None and self._streams(node):
            point.done[total] = ordered.tile_slabs(builder, node, total, box).at(point.axes)
        elif total is not None and total is not node.value and self._finishes_apart(node):
            # What follows a reduction then runs across the rows of the tile, not once for each.
            partial = builder.dense(f"{node.stage.name}.{total.combine}", total.dtype, point.axes)
            builder.map(point.axes, partial, point.expr(total))
            point.done[total] = partial
        value = point.expr(node.value)
        spent = None if buffer_of(node.out).local else self._spent_row(node)
        if spent is not None and spent is not node.value:  # then whole rows leave at once
            builder.map(point.axes, point.expr(spent), value)
            value = point.expr(spent)
        builder.map(point.axes, point.expr(node.out), value)

    def _finishes_apart(self, node: Node) -> bool:
        machine = self.machine
        return machine.threads == 1 and not machine.streams and (machine.staged or not self.nest.inner(node))

    def _streams(self, node: Node) -> bool:
        """Whether its reduction is cut into slabs, because its terms may not fit in local memory."""
        total = node.reduction
        assert total is not None
        if self.machine.staged:  # staging cuts every reduction as it needs to
            return False
        if len(self.nest.nodes) > 1 or total.combine not in COMBINERS or ex.contains(total.body, ex.Reduce):
            return False
        sizes = [axis.size for axis in total.axes]
        fits = ix.nonneg(self.plan.depth - ix.product(sizes)) or self.plan.depth >= UNLIMITED
        return all(size.is_size for size in sizes) and not fits


def tile_nest(nest: Nest, plan: Plan, machine: Machine, name: str, notes: tuple[str, ...]) -> Tiled:
    return _Tiler(nest, plan, machine).kernel(name, notes)
