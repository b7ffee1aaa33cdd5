"""The scheduler: from a graph and a machine to steps, each with a kernel for every size regime."""

import collections
from collections.abc import Callable
from dataclasses import dataclass

from texpr.codegen.tile import FAULT, WORKERS, Kernel
from texpr.errors import Unsupported
from texpr.graph.axes import points
from texpr.graph.storage import Graph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Stage
from texpr.ir.index import Index
from texpr.ir.program import formulas
from texpr.ir.text import Names, Printer, identifier
from texpr.schedule.fusion import Group, alone, fuse, worth_holding
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest, Nester
from texpr.schedule.plan import UNLIMITED, Plan, check_plan, default_plan, roles_of
from texpr.schedule.tiling import Tiled, nonempty_sizes, tile_nest

Planner = Callable[[Nest, Machine], Plan]
_HUGE = 1 << 24


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[Stage, ...]
    stages: tuple[Stage, ...]  # those that it computes
    reasons: tuple[str, ...]  # why they are together


@dataclass(frozen=True)
class Variant:
    margin: Index  # it runs where this is at least 0
    when: str  # the same in words
    launches: tuple[Launch, ...]


@dataclass(frozen=True)
class Step:
    """One fused group. The first variant that applies runs, and the last applies to every size."""

    variants: tuple[Variant, ...]


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    machine: Machine
    steps: list[Step]

    @property
    def kernels(self) -> list[Kernel]:
        launches = (launch for step in self.steps for variant in step.variants for launch in variant.launches)
        return list(dict.fromkeys(launch.kernel for launch in launches))


class _Scheduler:
    def __init__(self, graph: Graph, machine: Machine, planner: Planner) -> None:
        self.graph, self.machine, self.planner = graph, machine, planner
        self.nester = Nester(graph, machine)
        self.tiled: dict[str, Tiled] = {}
        self.names = Names()

    def step(self, group: Group) -> Step:
        nest = self.nester.nest(group)
        launch, spare = self._launch(group, nest)
        if len(group.shared) == 1:
            return Step((Variant(ix.ZERO, "always", (launch,)),))
        needs = {need: why for need, why in self._needs(nest, spare) if not ix.nonneg(need, nest.facts)}
        margin = ix.ZERO
        for need in needs:
            margin = ix.minimum(margin, need)
        variants = [Variant(margin, " and ".join(needs.values()) or "always", (launch,))]
        if needs:
            parts = [alone(node) for node in group.shared]
            apart = tuple(self._launch(part, self.nester.nest(part))[0] for part in parts)
            variants = [] if ix.nonneg(-margin - 1) else variants
            variants.append(Variant(ix.ZERO, "otherwise" if variants else "always", apart))
        return Step(tuple(variants))

    def _needs(self, nest: Nest, spare: Index) -> list[tuple[Index, str]]:
        """What must be at least 0 for the fused kernel to be the better one."""
        needs = [(spare, "a row fits in local memory")]
        needs += [(size - 1, f"{size} is not 0") for size in nonempty_sizes(nest, self.machine)]
        whole_rows = [form for form in nest.contractions.values() if form.n not in nest.shared]
        needs += [(worth_holding(form, self.machine), "the weights are small or thin") for form in whole_rows]
        if any(map(nest.inner, nest.nodes)) and not self.machine.staged:
            enough = points(nest.shared) - WORKERS * (self.machine.matrix.rows if whole_rows else 1)
            small = 16 * self.machine.grain - nest.work
            needs.append((ix.maximum(enough, small), "rows are short or there are some for each core"))
        return needs

    def _launch(self, group: Group, nest: Nest) -> tuple[Launch, Index]:
        key = nest.key()
        if key not in self.tiled:
            self.tiled[key] = self._tile(group, nest)
        tiled = self.tiled[key]
        fault = (FAULT,) if FAULT in tiled.kernel.parameters else ()
        stages = tuple(node.stage for node in group.shared)
        return Launch(tiled.kernel, (*nest.arguments.values(), *fault), stages, tuple(group.reasons)), tiled.spare_bytes

    def _tile(self, group: Group, nest: Nest) -> Tiled:
        stages = [node.stage for node in group.shared]
        name = self.names.fresh(f"{identifier(self.graph.program.name)}_{identifier(stages[-1].name)}")
        plan = self.planner(nest, self.machine)
        check_plan(plan, nest, self.machine)
        while True:
            notes = (*map(Printer().definition, stages), _describe(plan, nest, self.machine))
            tiled = tile_nest(nest, plan, self.machine, name, notes)
            # A node by itself is the last resort, so its tiles must fit at every size.
            bounded = len(stages) == 1 or not any(nest.inner(node) or node.reduction for node in nest.nodes)
            at_most = collections.defaultdict(lambda: _HUGE, {WORKERS: 1})
            if not bounded or ix.evaluate(tiled.spare_bytes, at_most) >= 0:
                return tiled
            if plan == (plan := plan.halved(self.machine)):
                if len(stages) > 1:
                    return tiled
                raise Unsupported(f"{stages[0].name} does not fit in the local memory of {self.machine.name}")


def _describe(plan: Plan, nest: Nest, machine: Machine) -> str:
    limits = [
        f"{axis.name} < {axis.size}"
        + ("" if tile >= UNLIMITED else f" by {tile}" if tile == 1 else f" by at most {tile}")
        for axis, tile in zip(nest.shared, plan.tiles)
    ]
    parts = [f"tasks divide {', '.join(limits)}" if limits else "one task"]
    if nest.contractions:
        columns = machine.matrix.columns(next(iter(nest.contractions.values())).total.dtype)
        parts.append(f"blocks of {plan.block_rows} x {columns}, {plan.depth} terms at a time")
        parts += [f"whole rows, {plan.step} at a time"] if roles_of(nest).columns is None else []
        parts += ["weights packed ahead of time"] if nest.packed else []
    else:
        parts.append(f"about {plan.grain} elements a task")
    parts += [f"{', '.join(row.name for row in nest.rows)} in local memory"] if nest.rows else []
    return "plan: " + "; ".join(parts)


def _refuse_dtypes(graph: Graph, machine: Machine) -> None:
    for stage in graph.program.stages:
        used = {stage.dtype, *(node.dtype for e in formulas(stage) for node in ex.walk(e))}
        if refused := [dtype for dtype in machine.unsupported if dtype in used]:
            raise Unsupported(f"{machine.name} has no {refused[0]}, which {stage.name} of {graph.program.name} uses")


def schedule(graph: Graph, machine: Machine, planner: Planner = default_plan) -> Schedule:
    if machine.unsupported:
        _refuse_dtypes(graph, machine)
    scheduler = _Scheduler(graph, machine, planner)
    return Schedule(graph, machine, [scheduler.step(group) for group in fuse(graph, machine)])
