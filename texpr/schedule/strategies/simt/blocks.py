"""Fits a plain product's block to a GPU: its unit, its threads, and its share of a multiprocessor."""

import math
from dataclasses import dataclass, replace

from texpr.codegen.layouts import WARP
from texpr.codegen.tile import Block
from texpr.ir import expr as ex
from texpr.ir.dtypes import TF32
from texpr.ir.expr import Apply
from texpr.ir.index import Var
from texpr.schedule.machine import Machine, MatrixUnit
from texpr.schedule.nest import Nest
from texpr.schedule.strategies.simt.matmul import lie_along_terms

_GROUP_ROWS = 64  # that the warps take which issue an instruction together
_WARP_SUMS = 64 * 64  # the most that leave a warp registers for its operands
_MOST_SUMS_BYTES = 128 << 10  # half of a multiprocessor's registers
_SHORT_LOOP = 4  # tiles of terms
_FEWEST_WARPS = 4  # one for each of a multiprocessor's schedulers


@dataclass(frozen=True)
class Shape:
    unit: MatrixUnit
    block: Block
    threads: int
    resident: int  # how many such tasks should share a multiprocessor
    room: int  # the bytes of shared memory that leave space for those

    @property
    def warps_across(self) -> int:
        """Returns how many warps lie side by side. The squarest part of the sums needs the fewest operands."""
        warps, (rows, columns) = self.threads // WARP, (self.block.rows, self.block.columns)
        width = 16 if self.unit.operands.size == 1 else 8
        fitting = [n for n in (1, 2, 4, 8) if n <= warps and not rows % (16 * warps // n) and not columns % (width * n)]
        return 1 if self.unit.threads > WARP else min(fitting, key=lambda n: rows * n // warps + columns // n)


def _area(block: Block) -> int:
    return block.rows * block.columns


def holds(nest: Nest, block: Block, products: int) -> bool:
    """Returns whether the registers hold the sums of several products at once."""
    return products * _area(block) * _unit_of(nest).sums.size <= _MOST_SUMS_BYTES


def _copies_of_sums(nest: Nest) -> int:
    """Returns for how many sets of sums the registers need room.

    Under a test that all elements pass alike, the compiler keeps an epilogue's results beside the sums. The operands of
    multiply-adds leave no registers for that.
    """
    parts = (part for node in nest.nodes for part in ex.walk(node.value, scopes=False))
    tests = (part.args[0] for part in parts if isinstance(part, Apply) and part.op == "select")
    is_doubled = _unit_of(nest).threads == 1 and any(test.free.isdisjoint(nest.roles.axes) for test in tests)
    return max(len(nest.contractions), 1 + is_doubled)


def default_block(nest: Nest, regime: int) -> Block:
    """Products keep their sums side by side, so several take smaller blocks."""
    block = nest.blocks[regime]
    copies = _copies_of_sums(nest)
    while copies > 1 and not holds(nest, block, copies) and _area(block) > _area(nest.blocks[-1]):
        if block.columns < block.rows:
            block = replace(block, rows=block.rows // 2)
        else:
            block = replace(block, columns=1 << (block.columns - 1).bit_length() - 1)
    return block


def _unit_of(nest: Nest) -> MatrixUnit:
    unit = next(iter(nest.contractions.values())).unit
    assert unit is not None
    return unit


def wider_unit(unit: MatrixUnit, machine: Machine) -> MatrixUnit | None:
    """Returns the unit for the same operands whose instructions several warps issue together."""
    units = (other for other in machine.matrix_units if other.operands is unit.operands and other.threads > WARP)
    return next(units, None)


def _takes_operands(wider: MatrixUnit, nest: Nest) -> bool:
    """It reads shared memory itself, and can neither round tf32 on the way nor turn any but 16-bit operands."""
    are_along_terms = all(all(lie_along_terms(form)) for form in nest.contractions.values())
    return wider.operands is not TF32 and (wider.operands.size == 2 or are_along_terms)


def _cut(size: int, *axes: Var | None) -> int:
    return min(size, max((axis.size.const or size) if axis else size for axis in axes))


def shape_of(nest: Nest, wanted: Block, machine: Machine, products: int) -> Shape:
    """Returns the shape for a plan's block, cut down to the sizes that are fixed. So many `products` share it."""
    unit, (rows, columns) = _unit_of(nest), nest.roles.axes
    terms = [form.total.axes[-1] for form in nest.contractions.values()]
    block = Block(_cut(wanted.rows, rows), _cut(wanted.columns, columns), _cut(wanted.depth, *terms))
    if (wider := wider_unit(unit, machine)) is not None and wanted in wider.blocks and _takes_operands(wider, nest):
        unit = wider
    block = block.rounded_to(unit.shape)
    sums = _area(block) * (products if holds(nest, block, products) else 1)
    if unit.threads == 1:
        threads = machine.threads
    elif unit.threads > WARP:
        threads = block.rows // _GROUP_ROWS * unit.threads
    else:
        threads = _FEWEST_WARPS * WARP * (1 if sums <= _FEWEST_WARPS * _WARP_SUMS else 2)
    core = machine.rates.occupancy if machine.rates else None
    # One task's epilogue and waits hide behind another's products, if the registers have room for two.
    if core is None or 4 * sums * unit.sums.size > core.register_bytes:
        return Shape(unit, block, threads, 1, machine.local_bytes)
    return Shape(unit, block, threads, 2, min(core.local_bytes // 2 - core.reserved_local_bytes, machine.local_bytes))


def regimes(nest: Nest, machine: Machine) -> list[int]:
    """Returns the numbers of the blocks that are worth a kernel: the last of those that come to the same shape.

    A width that is no power of two serves only to fill the last wave of tasks, so it must divide the columns. A task
    that has its multiprocessor to itself needs a long loop, since nothing hides its start and its epilogue.
    """
    columns, count = nest.roles.columns, len(nest.contractions)
    width = columns.size.const if columns else None
    blocks = {regime: default_block(nest, regime) for regime in range(len(nest.blocks))}
    shapes = {
        shape_of(nest, block, machine, count): regime
        for regime, block in blocks.items()
        if block.columns.bit_count() == 1 or (width and width % block.columns == 0)
    }
    depth = max(form.depth.const or math.inf for form in nest.contractions.values())
    is_short = {shape: shape.resident == 1 and depth <= _SHORT_LOOP * shape.block.depth for shape in shapes}
    return sorted(regime for shape, regime in shapes.items() if not is_short[shape] or regime == len(blocks) - 1)
