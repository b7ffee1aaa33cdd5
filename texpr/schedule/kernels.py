"""Makes the kernel for a nest: it takes a plan, tiles the nest, and halves the plan until the tiles fit."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from texpr import forks
from texpr.codegen.buffers import FAULT, buffer_of
from texpr.codegen.loop import Function
from texpr.codegen.symbols import SYSTEM_SYMBOLS
from texpr.codegen.tile import WORKERS, Kernel
from texpr.codegen.vectorize import FaultNumber
from texpr.errors import InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.expr import Stage
from texpr.ir.index import Index
from texpr.ir.text import Names, Printer, identifier
from texpr.schedule.conditions import Condition
from texpr.schedule.fusion import Group
from texpr.schedule.library import Product
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest
from texpr.schedule.plan import Plan, check_plan, default_plan
from texpr.schedule.steps import Faults, KernelCall
from texpr.schedule.tiler import Tiled

Planner = Callable[[Nest, Machine], Plan]
Lower = Callable[[Kernel, FaultNumber], Function]
_HUGE = 1 << 24


@dataclass(frozen=True, eq=False)
class Part:
    """What one launch computes."""

    group: Group
    nest: Nest
    conditions: tuple[Condition, ...] = ()  # outside these it is not to be considered
    only_if: Condition | None = None  # elsewhere its candidate runs without it
    word: str = ""  # what its kernel's name ends in, if it is one of several that compute a stage

    @forks.cached_property
    def key(self) -> str:
        return self.nest.key()


@dataclass(frozen=True, eq=False)
class LibraryPart:
    """A launch that the machine's library makes."""

    stage: Stage  # the one whose contraction it computes
    product: Product
    arguments: tuple[Stage, ...]
    conditions: tuple[Condition, ...]
    only_if: None = None


class KernelMaker:
    """Nests that differ only in their names share one kernel.

    A *draft* has the default plan and no name. Variants are chosen among drafts, so a user's plans change neither
    which kernels there are nor what they are called.
    """

    def __init__(self, program: str, machine: Machine, planner: Planner, lower: Lower | None) -> None:
        self.prefix, self.machine, self.planner, self.lower = identifier(program), machine, planner, lower
        self.names = Names([*SYSTEM_SYMBOLS, f"{self.prefix}_launch"])  # that is the host program
        self.faults = Faults()
        self.drafts: dict[str, tuple[Nest, Tiled]] = {}
        self.finals: dict[str, Tiled] = {}
        self.lowered: dict[Kernel, Function] = {}
        self.products: dict[Product, Product] = {}  # each with its name

    def draft(self, part: Part) -> Tiled:
        if (key := part.key) not in self.drafts:
            self.drafts[key] = part.nest, self._fitted(part, default_plan(part.nest, self.machine), "draft")
        return self.drafts[key][1]

    def function(self, kernel: Kernel) -> Function:
        assert self.lower is not None
        if kernel not in self.lowered:
            self.lowered[kernel] = self.lower(kernel, self.faults.number)
        return self.lowered[kernel]

    def final(self, part: Part) -> Tiled:
        if (key := part.key) not in self.finals:
            name = self._name(part)
            plan = self._plan(replace(part.nest, name=name))
            if key in self.drafts and plan == default_plan(part.nest, self.machine):
                self.finals[key] = self._named(self.drafts[key][1], name)
            else:
                self.finals[key] = self._fitted(part, plan, name)
        return self.finals[key]

    def call(self, part: Part | LibraryPart) -> KernelCall:
        if isinstance(part, LibraryPart):
            if part.product not in self.products:
                name = self.names.fresh(f"{self.prefix}_{identifier(f'{part.stage.name}.product')}")
                self.products[part.product] = replace(part.product, name=name)
            return KernelCall(self.products[part.product], part.arguments, (part.stage,), ())
        kernel, stages = self.final(part).kernel, part.group.stages
        fault = (FAULT,) if FAULT in kernel.parameters else ()
        return KernelCall(kernel, (*part.nest.arguments.values(), *fault), stages, tuple(part.group.reasons))

    def _name(self, part: Part) -> str:
        """The parts of a split reduction have a name of their own. Any other kernel takes that of its last stage."""
        last = part.nest.arguments.get(buffer_of(part.nest.nodes[-1].out))
        word = last.name if type(last) is Stage and not part.word else list(part.group.parallel)[-1].stage.name
        return self.names.fresh(f"{self.prefix}_{identifier(f'{word}.{part.word}')}")

    def _named(self, draft: Tiled, name: str) -> Tiled:
        as_tiled = draft.kernel.as_tiled
        kernel = replace(draft.kernel, name=name, as_tiled=as_tiled and replace(as_tiled, name=name))
        if draft.kernel in self.lowered:
            self.lowered[kernel] = replace(self.lowered[draft.kernel], name=name)
        return replace(draft, kernel=kernel)

    def _plan(self, nest: Nest) -> Plan:
        """Another release may have given this name to another variant. A plan that suits one is no mistake."""
        try:
            return self._checked_plan(nest)
        except InvalidValue as error:
            if not any(self._suits(replace(other, name=nest.name)) for other, _ in self.drafts.values()):
                raise
            warnings.warn(f"{error}; it seems to be for another variant, and is not used", stacklevel=2)
            return default_plan(nest, self.machine)

    def _checked_plan(self, nest: Nest) -> Plan:
        check_plan(plan := self.planner(nest, self.machine), nest, self.machine)
        return plan

    def _suits(self, nest: Nest) -> bool:
        try:
            self._checked_plan(nest)
        except InvalidValue:
            return False
        return True

    def _fitted(self, part: Part, plan: Plan, name: str) -> Tiled:
        nest, stages = part.nest, part.group.stages
        # A node by itself is the last resort, so its tiles must fit at every size.
        has_rows = any(nest.inner(node) or node.reduction for node in nest.nodes)
        must_fit = (
            not nest.is_fused
            or not (has_rows or nest.online)
            or bool(nest.blocks)
            or (nest.online and not nest.contractions)
        )
        while True:
            tiler = self.machine.strategy.tiler(nest, plan, self.machine)
            tiled = tiler.tiled(name, (*map(Printer().definition, stages), "plan: " + "; ".join(tiler.describe())))
            if not must_fit or _least(tiled.spare_bytes, nest) >= 0:
                return tiled
            if plan == (plan := plan.smaller(nest)):
                if nest.is_fused:
                    return tiled
                raise Unsupported(f"{stages[0].name} does not fit in the local memory of {self.machine.name}")


def _least(spare: Index, nest: Nest) -> int:
    """Tiles are widest where each size is huge or 1: a tile with few terms has more columns."""
    dims = [var for var in spare.free if var is not WORKERS]
    corners: Sequence[Sequence[int]] = [[_HUGE] * len(dims)]
    if len(dims) <= 6:
        corners = list(itertools.product((_HUGE, 1), repeat=len(dims)))
    # A corner may give a loop a negative extent, as a huge window over a short axis does. No call has such sizes.
    loops = (axis for node in nest.nodes for axis in (*node.axes, *(node.reduction.axes if node.reduction else ())))
    extents = [axis.size for axis in loops if axis.size.is_size and axis.size.free.issubset(dims)]
    points = [{WORKERS: 1, **dict(zip(dims, corner))} for corner in corners]
    possible = [point for point in points if all(ix.evaluate(extent, point) >= 0 for extent in extents)]
    return min(ix.evaluate(spare, point) for point in possible or points)
