"""Plans: the few numbers that say how a nest is tiled, and their defaults for a machine."""

from dataclasses import dataclass, replace

from texpr.codegen.tile import Block
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.ir.index import Var
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest, stride

UNLIMITED = 1 << 30


@dataclass(frozen=True)
class Plan:
    """Upper limits. At run time tiles shrink to the sizes at hand and to keep every core busy."""

    tiles: tuple[int, ...]  # elements per task along each shared axis
    grain: int  # elements of work per task, where there is no contraction
    depth: int  # terms of a reduction that are taken at a time
    step: int  # rows that are in flight at once where a contraction keeps them whole; or columns, where they stream
    block_rows: int  # rows of a contraction that are computed together

    def halved(self) -> "Plan":
        tiles = tuple(max(tile // 2, 1) for tile in self.tiles)
        depth = self.depth if self.depth >= UNLIMITED else max(self.depth // 2, 1)
        return replace(self, tiles=tiles, grain=max(self.grain // 2, 1), depth=depth, step=max(self.step // 2, 1))

    def block(self, nest: Nest) -> Block:
        """For contractions on an engine."""
        roles, tiles = roles_of(nest), dict(zip(nest.shared, self.tiles))
        assert roles.rows is not None
        return Block(tiles[roles.rows], self.step if roles.columns is None else tiles[roles.columns], self.depth)


@dataclass(frozen=True)
class Roles:
    """What the shared axes of a nest are for."""

    rows: Var | None  # the axis whose tile is cut down to fit local memory
    columns: Var | None  # the axis along which memory is contiguous, if tasks divide it
    turns: bool = False  # whether an operand runs along the rows instead


def roles_of(nest: Nest) -> Roles:
    if nest.contractions:
        first = next(iter(nest.contractions.values()))
        return Roles(first.m, first.n if first.n in nest.shared else None)
    if not nest.shared:
        return Roles(None, None)
    last = nest.shared[-1]
    # With loops inside the tile, the last shared axis is a column only if memory runs along it there.
    deep = [(node, read) for node in nest.nodes for read in (node.out, *node.reads) if read.stage in nest.arguments]
    deep = [(node, read) for node, read in deep if any(not v.is_dim and v not in nest.shared for v in read.free)]
    strides = [stride(read.subscripts[0], last) for _, read in deep]
    if deep and not any(step is not None and step.const == 1 for step in strides):
        return Roles(last, None)
    for read in () if deep else (read for node in nest.nodes for read in node.reads if last in read.free):
        steps = {axis: stride(read.subscripts[0], axis) for axis in nest.shared}
        if steps[last] not in (None, ix.ONE) and (along := [axis for axis in steps if steps[axis] is ix.ONE]):
            return Roles(along[-1], last, turns=True)
    return Roles(nest.shared[-2] if len(nest.shared) > 1 else None, last)


def default_plan(nest: Nest, machine: Machine) -> Plan:
    roles, unit = roles_of(nest), machine.matrix
    if not nest.contractions:
        limit = machine.grain if machine.staged else UNLIMITED
        tiles = [limit if not machine.staged or axis in (roles.rows, roles.columns) else 1 for axis in nest.shared]
        if roles.turns and not machine.cache_bytes:  # a square tile is contiguous enough on both sides
            side = 1 << (machine.grain.bit_length() - 1) // 2
            tiles = [side if axis is roles.columns else tile for axis, tile in zip(nest.shared, tiles)]
        elif machine.streams and roles.rows is not None and roles.columns is not None:
            # A tile is one chunk wide, so its rows follow each other through, past the operands that they share.
            tiles = [3 * machine.vector_bytes if axis is roles.columns else t for axis, t in zip(nest.shared, tiles)]
        elif machine.streams and nest.rows:  # what is known of each row then takes one vector
            tiles = [machine.vector_bytes // 4 if axis is roles.rows else t for axis, t in zip(nest.shared, tiles)]
        return Plan(tuple(tiles), machine.grain, limit, 1, 1)
    if blocks := nest.blocks(machine):
        block = blocks[nest.regime]
        tiles = [
            block.rows if axis is roles.rows else block.columns if axis is roles.columns else 1 for axis in nest.shared
        ]
        return Plan(tuple(tiles), machine.grain, block.depth, block.columns, 1)
    rows, columns = unit.most_rows, unit.most_columns
    if unit.prepacks and len(nest.packed) < len(nest.contractions):
        # Each task packs its own panels: more rows repay that, and fewer columns keep them in cache.
        rows, columns = 16 * rows, columns // 4
    tiles = [rows if axis is roles.rows else columns if axis is roles.columns else 1 for axis in nest.shared]
    block_rows = min(unit.block(form.n.size, form.total.dtype)[0] for form in nest.contractions.values())
    return Plan(tuple(tiles), machine.grain, unit.most_depth, 4 * block_rows, block_rows)


def check_plan(plan: Plan, nest: Nest, machine: Machine) -> None:
    roles = roles_of(nest)
    if len(plan.tiles) != len(nest.shared):
        raise InvalidValue(f"the plan has {len(plan.tiles)} tile sizes, but the kernel has {len(nest.shared)} axes")
    if min(*plan.tiles, plan.grain, plan.depth, plan.step, plan.block_rows) < 1:
        raise InvalidValue(f"every size in a plan must be at least 1: {plan}")
    if plan.block_rows > max(machine.matrix.rows):
        raise InvalidValue(f"{machine.name} computes at most {max(machine.matrix.rows)} rows together")
    if blocks := nest.blocks(machine):
        block = plan.block(nest)
        if block.rows > max(b.rows for b in blocks) or block.columns > max(b.columns for b in blocks):
            raise InvalidValue(f"{block.rows} rows of {block.columns} sums are more than {machine.name} can hold")
    for axis, tile in zip(nest.shared, plan.tiles):
        if tile > 1 and (nest.contractions or machine.staged) and axis not in (roles.rows, roles.columns):
            raise InvalidValue(f"only rows and columns can be tiled in this kernel, not {axis}")
