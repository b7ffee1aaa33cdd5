"""What the scheduler gives: steps in order, each with variants of which one runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from texpr.codegen.loop import Function
from texpr.codegen.tile import Kernel
from texpr.graph.storage import Graph
from texpr.ir import index as ix
from texpr.ir.dtypes import DType
from texpr.ir.expr import Check, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Collective
from texpr.schedule.conditions import Condition, margin_of
from texpr.schedule.library import Product
from texpr.schedule.machine import Machine


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel | Product
    arguments: tuple[Stage, ...]
    stages: tuple[Stage, ...]  # those that it computes
    reasons: tuple[str, ...]  # why they are together


@dataclass(frozen=True)
class Variant:
    conditions: tuple[Condition, ...]  # it runs where all of them hold
    launches: tuple[KernelCall, ...]

    @property
    def margin(self) -> Index:
        """An index that is at least 0 just where the conditions hold."""
        return margin_of(self.conditions)


@dataclass(frozen=True, eq=False)
class HostLoop:
    """Some steps that the host repeats. With an extent of 1 and no counter, it is only a condition."""

    margin: Index  # they run where this is at least 0, because no one kernel takes the whole loop
    counter: Var | None = None  # a dim of their kernels
    extent: Index = ix.ONE


@dataclass(frozen=True)
class Step:
    """One fused group. The first variant that applies runs, and the last applies to every size."""

    variants: tuple[Variant, ...]
    collective: Collective | None = None  # then its one variant launches nothing
    within: tuple[HostLoop, ...] = ()  # the outermost first

    @property
    def arguments(self) -> list[Stage]:
        return [stage for variant in self.variants for launch in variant.launches for stage in launch.arguments]

    def using(self, memory: Mapping[Stage, Stage]) -> "Step":
        """Returns the step with other tensors in the place of some arguments."""

        def moved(launch: KernelCall) -> KernelCall:
            return replace(launch, arguments=tuple(memory.get(stage, stage) for stage in launch.arguments))

        return replace(self, variants=tuple(replace(v, launches=tuple(map(moved, v.launches))) for v in self.variants))


class Faults(dict[tuple[str, Index], int]):
    """Numbers the subscripts that are checked at run time, by what each reads and that axis's size."""

    def number(self, check: Check) -> int:
        """Returns what a kernel writes to the fault word when `check` fails."""
        return self.setdefault((check.site, check.extent), len(self) + 1)


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    machine: Machine
    steps: list[Step]
    faults: Faults
    lowered: Mapping[Kernel, Function]  # the loop IR of each kernel, where the cost model has needed that
    types: Mapping[Stage, DType]  # of the memory of each tensor that a launch or a collective takes

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel in self._launched if isinstance(kernel, Kernel)]

    @property
    def products(self) -> list[Product]:
        """The calls of the machine's library."""
        return [product for product in self._launched if isinstance(product, Product)]

    @property
    def _launched(self) -> list[Kernel | Product]:
        launches = (launch for step in self.steps for variant in step.variants for launch in variant.launches)
        return list(dict.fromkeys(launch.kernel for launch in launches))
