"""Tiles for a GPU: the threads of a block share each operation, and read global memory directly."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from texpr.codegen.buffers import Buffer
from texpr.codegen.tile import Block
from texpr.graph.storage import Graph
from texpr.ir.index import Index
from texpr.schedule import ordered
from texpr.schedule.builder import Box
from texpr.schedule.chains.shapes import shallow_conditions
from texpr.schedule.conditions import Condition
from texpr.schedule.fusion import Group
from texpr.schedule.joined import Joined
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest, Nester
from texpr.schedule.nodes import Node
from texpr.schedule.operand_rows import hold_operands
from texpr.schedule.plan import UNLIMITED, Plan, default_plan, square_side, tiles_by_role
from texpr.schedule.split import Split
from texpr.schedule.strategies.simt import auxiliary, blocks, product_ways
from texpr.schedule.strategies.simt.chain_shapes import shape_of
from texpr.schedule.strategies.simt.chain_tasks import ChainTasks, unsplit_conditions
from texpr.schedule.strategies.simt.matmul import SimtMatmul
from texpr.schedule.strategies.simt.products import ProductTiler
from texpr.schedule.strategies.simt.scan_groups import with_maps_in_scans
from texpr.schedule.strategies.simt.spread_tiler import SpreadTiler
from texpr.schedule.strategies.simt.spreads import Way, spread_ways
from texpr.schedule.strategies.simt.team_loops import TeamLoopTiler, team_forms
from texpr.schedule.strategies.simt.thread_loops import ThreadLoopTiler, suits_threads
from texpr.schedule.strategy import Strategy
from texpr.schedule.tiler import ScratchpadTiler, Tiler


@dataclass(frozen=True, kw_only=True)
class Simt(Strategy):
    stores_narrow = True
    joins_products = True
    gathers_operands = True

    def tiler(self, nest: Nest, plan: Plan, machine: Machine) -> Tiler:
        if nest.spread is not None:
            return SpreadTiler(nest, plan, machine)
        if nest.recurrence is not None and nest.recurrence.team is not None:
            return TeamLoopTiler(nest, plan, machine)
        if suits_threads(nest):
            return ThreadLoopTiler(nest, plan, machine)
        if (shape := shape_of(nest, plan, machine)) is not None:
            return ChainTasks(nest, plan, machine, shape)
        return (ProductTiler if _is_plain_product(nest) else _SimtTiler)(nest, plan, machine)

    def default_block(self, nest: Nest) -> Block:
        return blocks.default_block(nest, nest.regime) if _is_plain_product(nest) else super().default_block(nest)

    def requirements(self, nest: Nest, machine: Machine) -> list[Condition]:
        return [*shallow_conditions(nest, machine), *unsplit_conditions(nest, machine)] if nest.online else []

    def tasks_to_fill_a_core(self, nest: Nest, machine: Machine) -> int:
        shape = shape_of(nest, default_plan(nest, machine), machine)
        if shape is not None and shape.is_asynchronous and machine.copy_engine is not None:
            return 1  # its form with bulk copies spends all of a multiprocessor's shared memory on its rings
        return max(super().tasks_to_fill_a_core(nest, machine), shape.resident if shape else 1)

    def recurrence_forms(self, nest: Nest, machine: Machine) -> Iterable[tuple[Nest, list[Condition]]]:
        return team_forms(nest, machine)

    def chain_join(self, nest: Nest, machine: Machine) -> Nest:
        return auxiliary.chain_join(nest, machine)

    def with_stored_operands(self, nest: Nest, machine: Machine) -> Iterable[tuple[Nest, ...]]:
        return product_ways.with_stored_operands(nest, machine)

    def split_products(self, nest: Nest, machine: Machine) -> list[Split]:
        return list(product_ways.splits(nest, machine))

    def regimes(self, nest: Nest, machine: Machine) -> list[int]:
        return blocks.regimes(nest, machine)

    def default_plan(self, nest: Nest, machine: Machine) -> Plan:
        columns = square_side(self.grain) if nest.roles.transposes else UNLIMITED
        return Plan(tiles_by_role(nest, {nest.roles.columns: columns}, UNLIMITED), self.grain, UNLIMITED, 1, 1)

    def preferred_ways(self, group: Group, nester: Nester) -> Iterable[Sequence[Way]]:
        return spread_ways(group, nester) if type(group) in (Group, Joined) else ()

    def regrouped(self, groups: list[Group], graph: Graph) -> list[Group]:
        return with_maps_in_scans(groups, graph)

    def rewritten(self, nest: Nest) -> Nest:
        return hold_operands(nest, self.nonempty_sizes(nest))


def _is_plain_product(nest: Nest) -> bool:
    return bool(nest.blocks) and not nest.online


class _SimtTiler(ScratchpadTiler):
    matmul = SimtMatmul

    def row_pitch(self, row: Buffer) -> Index:
        """Each row starts on a vector, even one of the narrowest floats."""
        return self.aligned_pitch(row, self.machine.vector_bytes // 2)

    def in_order(self, node: Node, box: Box) -> None:
        """The order is left to the target, because a barrier for each step would be too slow."""
        ordered.tile_sweep(self.builder, node, box)
