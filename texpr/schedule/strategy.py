"""Strategies: what differs in kind between chips, where a machine's numbers say only how they differ in degree.

The scheduler asks a machine's strategy, and never tests which one it is. `strategies/` has the four that exist.
"""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from texpr.codegen.tile import Block
from texpr.graph.axes import points
from texpr.graph.storage import Graph
from texpr.ir import index as ix
from texpr.ir.dtypes import DType
from texpr.ir.expr import Expr
from texpr.ir.index import Index, Var
from texpr.schedule.conditions import Condition
from texpr.schedule.fusion import Group, Region
from texpr.schedule.kernels import Part
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest, Nester
from texpr.schedule.nodes import MatrixForm
from texpr.schedule.packing import Packer
from texpr.schedule.plan import UNLIMITED, Plan, default_plan
from texpr.schedule.split import PRODUCT_PART, Split, parts_for, split_contraction
from texpr.schedule.tiler import Tiler


@dataclass(frozen=True, kw_only=True)
class Strategy(abc.ABC):
    grain: int  # the elements of work that are worth a task
    least_grain: int | None = None  # how far the grain may shrink to give every core a task
    splits: tuple[int, int] | None = None  # the terms in one part of a split reduction: along memory, and across it

    # For a chain with no matrix products: the rows of a task, the results of each, and the terms of a slab.
    thin_block: ClassVar[Block] = Block(8, 128, 64)
    # The sums that it contracts in blocks of vector registers, where no matrix unit takes them.
    blocked_types: ClassVar[tuple[DType, ...]] = ()
    pads_on_reading: ClassVar[bool] = False  # whether padding is evaluated where it is read, and never stored
    uses_winograd: ClassVar[bool] = False
    shuffles_lanes: ClassVar[bool] = False  # whether a read may repeat elements across a vector at little cost
    # Whether each kernel's result makes a round trip through memory that costs as much as its arithmetic. Activations
    # and weights are then stored in 16 bits where they may be, and maps go with the contraction before them.
    stores_narrow: ClassVar[bool] = False
    joins_products: ClassVar[bool] = False  # whether products of one operand become one, with a store for each
    # Whether each piece of a product's operand is found by itself. Padding is then read in place, and one tile may take
    # terms from several runs.
    gathers_operands: ClassVar[bool] = False
    joins_row_axes: ClassVar[bool] = True  # whether a contraction's rows may lie at uneven strides

    @abc.abstractmethod
    def tiler(self, nest: Nest, plan: Plan, machine: Machine) -> Tiler:
        """Returns the object that writes the nest's tile IR."""

    def default_plan(self, nest: Nest, machine: Machine) -> Plan:
        """Returns the plan for a nest that does not use a matrix unit."""
        return Plan((UNLIMITED,) * len(nest.parallel), self.grain, UNLIMITED, 1, 1)

    def default_block(self, nest: Nest) -> Block:
        """Returns the block for a nest that does use one. It is no larger than the unit's."""
        return nest.blocks[nest.regime]

    def regimes(self, nest: Nest, machine: Machine) -> list[int]:
        """Returns the numbers of a nest's blocks that are worth a candidate. The last block is always among them."""
        return list(range(len(nest.blocks)))

    def tileable_axes(self, nest: Nest) -> tuple[Var | None, ...]:
        """Returns the parallel axes along which a task may take more than one element."""
        return nest.roles.axes if nest.contractions or nest.online else nest.parallel

    @property
    def most_block_rows(self) -> int:
        """The highest legal value of `Plan.block_rows`."""
        return 1

    def nonempty_sizes(self, nest: Nest) -> list[Index]:
        """Returns the sizes that a fused kernel takes to be positive. It is not launched where one of them is 0."""
        return []

    def requirements(self, nest: Nest, machine: Machine) -> list[Condition]:
        """Returns what its tiler takes for granted about a nest's sizes, beyond what every tiler does."""
        return []

    def preferred_ways(self, group: Group, nester: Nester) -> Iterable[Sequence[tuple[Part, ...]]]:
        """Yields sets of ways that go before a group's other candidates. The cost model chooses within each set."""
        return ()

    def regrouped(self, groups: list[Group], graph: Graph) -> list[Group]:
        """Returns the groups, with those joined that only its preferred ways can compute together."""
        return groups

    def rewritten(self, nest: Nest) -> Nest:
        """Returns the form in which a nest of several nodes is best computed."""
        return nest

    def chain_join(self, nest: Nest, machine: Machine) -> Nest:
        """Returns the form, legal at every size, of a nest that joins the parts of a chain."""
        return nest

    def with_shared_rows(self, nest: Nest) -> Nest | None:
        """Returns a form of a nest of several nodes in which teams of cores share each row, if there is one."""
        return None

    def with_shared_terms(self, nest: Nest) -> Nest | None:
        """Returns a form of a lone reduction in which teams of cores share the terms of each result, if any."""
        return None

    def with_shared_panels(self, nest: Nest) -> Nest | None:
        """Returns a form of a nest in which a cluster fetches its contractions' operands once, if there is one."""
        return None

    def recurrence_forms(self, nest: Nest, machine: Machine) -> Iterable[tuple[Nest, list[Condition]]]:
        """Returns the forms of a recurrence's nest that come before the nest itself, each with its conditions."""
        return ()

    def tasks_to_fill_a_core(self, nest: Nest, machine: Machine) -> int:
        """Returns how many tasks of a chain each core should have, if its terms are split to make them."""
        return 2

    def row_parts(self, nest: Nest, machine: Machine) -> Index:
        """Returns how many parts of a nest's rows keep totals of their own for its columns."""
        return parts_for(points(nest.parallel), machine.workers)

    def prepacked(self, packer: Packer, nest: Nest, form: MatrixForm, machine: Machine) -> Expr | None:
        """Returns a read of a constant second operand as it is packed ahead of time, or None to leave it as it is."""
        return None

    def streams(self, region: Region) -> bool:
        """Returns whether a region should run as a chain, and not in the groups that fusion would make of it."""
        return True

    def with_stored_operands(self, nest: Nest, machine: Machine) -> Iterable[tuple[Nest, ...]]:
        """Returns ways to run a nest's products after kernels that store their operands in a faster form."""
        return ()

    def split_products(self, nest: Nest, machine: Machine) -> list[Split]:
        """Returns the ways to split the terms of a lone contraction."""
        nests = split_contraction(nest)
        return [Split(*nests, self.splitting_conditions(nest, machine))] if nests else []

    def splitting_conditions(self, nest: Nest, machine: Machine) -> tuple[Condition, ...]:
        """Returns where a contraction has so few tiles that its terms may be split."""
        tiles = zip(nest.parallel, default_plan(nest, machine).tiles)
        tasks = ix.product(ix.ceildiv(axis.size, tile) for axis, tile in tiles)
        (form,) = nest.contractions.values()
        is_long = Condition(form.depth - 2 * PRODUCT_PART, "the sums are long")
        return Condition(machine.workers - tasks, "there are few tiles"), is_long

    def worth_holding(self, form: MatrixForm, machine: Machine) -> Index:
        """Returns an index that is at least 0 where a task should cover all the columns of a contraction."""
        return ix.index(-1)

    def fusion_conditions(self, nest: Nest, machine: Machine) -> list[Condition]:
        """Returns where a fused kernel is the better one, for a target whose variants no cost model chooses."""
        return []
