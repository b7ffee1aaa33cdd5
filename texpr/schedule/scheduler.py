"""The scheduler: from a graph and a machine to steps, each with the variants that are worth having.

For each fused group, `candidates.py` lists the ways to compute it. On an accelerator the cost model predicts each at
sampled sizes, and `selection.py` keeps those that win, with the conditions under which they do. Where the number of
cores is known only to the run, the strategy's own conditions decide.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from texpr import forks
from texpr.codegen.tile import Kernel
from texpr.errors import Unsupported
from texpr.graph.activations import stored_types
from texpr.graph.storage import Graph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.collector import collecting_rarely
from texpr.ir.dtypes import Array, DType
from texpr.ir.expr import Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import all_stages, formulas
from texpr.schedule.bulk_forms import bulk_conditions, families, with_bulk_forms
from texpr.schedule.candidates import Candidate, candidates, features, requirements, scatter_candidates, stored_elements
from texpr.schedule.chains.regions import streamed_regions
from texpr.schedule.column_totals import with_column_totals
from texpr.schedule.conditions import Condition, always_holds, margin_of, never_holds, still_open
from texpr.schedule.fusion import Group, LoopGroup, alone, fuse, loop_groups, passing_between
from texpr.schedule.handovers import save_launches
from texpr.schedule.joined import Joined
from texpr.schedule.joined_layers import joined_layers
from texpr.schedule.kernels import KernelMaker, LibraryPart, Lower, Part, Planner
from texpr.schedule.library import Product
from texpr.schedule.library_calls import Way, library_candidates
from texpr.schedule.machine import Dispatch, Machine
from texpr.schedule.nest import Nester
from texpr.schedule.plan import default_plan
from texpr.schedule.rates import Basis
from texpr.schedule.recurrences import in_one_kernel
from texpr.schedule.selection import decision_list_of_families
from texpr.schedule.sizes import sampled_sizes
from texpr.schedule.steps import HostLoop, Schedule, Step, Variant
from texpr.schedule.tiler import Tiled

_SAMPLES = 32  # of a kernel's work at each size; enough to rank kernels
# Bytes are counted, but times rest on rates that are partly assumed. So a candidate's cost is its time, multiplied by
# this power of its traffic: to move twice the bytes, it must gain a tenth, which is about the model's usual error.
# Where no measurement has checked the rates, it must gain a quarter.
_TRAFFIC_POWER, _TRAFFIC_POWER_UNCHECKED = 0.15, 0.33
_MOST_STORED = 1 << 24  # elements
_NOTHING = Variant((), ())
_Choices = Iterable[tuple[Way, list[Condition]]]  # candidates in order, each with where it is preferred


def _is_fused(part: Part) -> bool:
    """A lone reduction takes two nodes in a team, but saves no memory by that."""
    return len(part.nest.nodes) > 1 and len(part.group.parallel) > 1


class _Scheduler:
    def __init__(self, graph: Graph, machine: Machine, maker: KernelMaker, activations: Collection[Stage]) -> None:
        self.program, self.machine, self.maker = graph.program, machine, maker
        self.nester, self.activations = Nester(graph, machine), activations
        self.facts = self.nester.facts
        self.times: dict[Kernel, dict[tuple[int, ...], tuple[float, float]]] = {}  # by the values of its dims
        self.decisions: dict[tuple[tuple[object, ...], ...], list[tuple[int, list[Condition]]]] = {}
        self.narrowed: dict[tuple[Index, ...], _Scheduler] = {}

    def choices(self, group: Group) -> _Choices:
        if ways := scatter_candidates(group, self.nester):
            return self._by_rule(ways)
        if self.maker.lower is None:
            return self._by_rule(candidates(group, self.nester))
        return self._preferred_first(group)

    def _preferred_first(self, group: Group) -> Iterator[tuple[Way, list[Condition]]]:
        """Nothing is tiled or predicted after a way that runs at every size, since nobody asks for more."""
        taken: list[set[Condition]] = []  # where each preferred way runs
        for tier in self.machine.strategy.preferred_ways(group, self.nester):
            ways = list(filter(self.is_possible, tier))
            for way, preferences in self._by_cost([], ways) if ways else ():
                needs = [*preferences, *(need for part in way for need in self._requirements(part))]
                own = {need for need in needs if not always_holds(need.margin, self.facts)}
                if not any(own.issuperset(earlier) for earlier in taken):
                    taken.append(own)
                    yield way, preferences
        if isinstance(group, Joined):
            yield tuple(part for member in group.members for part in [*candidates(member, self.nester)][-1]), []
            return
        called = list(filter(self.is_possible, library_candidates(group, self.nester)))
        generated = list(filter(self.is_possible, candidates(group, self.nester)))
        # Nearly all the sampled sizes are aligned, so those must also speak for the sizes that are not.
        margins = (margin_of(sorted(own, key=str)) for own in taken)
        served = tuple(margin for margin in margins if all(call.op != "%" for call in margin.calls()))
        rest = self._beyond(served)
        if served and not rest.sizes:
            yield generated[-1], []
        else:
            yield from _Scheduler._by_cost(rest, called, with_bulk_forms(generated, self.maker, self.facts))

    def _beyond(self, margins: tuple[Index, ...]) -> "_Scheduler":
        """Returns a scheduler that compares ways only at the sizes where none of some conditions holds."""
        if margins and margins not in self.narrowed:
            is_left = np.all([self._at_each_size(margin) < 0 for margin in margins], axis=0)
            other = self.narrowed[margins] = copy.copy(self)
            other.decisions, other.sizes = {}, [*itertools.compress(self.sizes, is_left)]
        return self.narrowed.get(margins, self)

    def is_possible(self, candidate: Way) -> bool:
        needs = (need for part in candidate for need in self._requirements(part))
        return not any(never_holds(need.margin, self.facts) for need in needs)

    def _requirements(self, part: Part | LibraryPart) -> list[Condition]:
        return list(part.conditions) if isinstance(part, LibraryPart) else requirements(part, self.machine)

    def _by_rule(self, ways: Iterable[Candidate]) -> Iterator[tuple[Candidate, list[Condition]]]:
        for way in filter(self.is_possible, ways):
            nest = way[0].nest
            yield way, self.machine.strategy.fusion_conditions(nest, self.machine) if nest.is_fused else []

    def _by_cost(self, called: Sequence[Way], generated: Sequence[Candidate]) -> _Choices:
        """The ways that call the machine's library come first."""
        ways = [*called, *generated]
        if len(ways) == 1:
            return [(ways[0], [])]
        key = tuple(tuple(map(self._identity, way)) for way in ways)
        if key not in self.decisions:
            self.decisions[key] = self._decided(called, generated)
        return [(ways[way], conditions) for way, conditions in self.decisions[key]]

    def _identity(self, part: Part | LibraryPart) -> Kernel | tuple[Product, tuple[Condition, ...]]:
        return (part.product, part.conditions) if isinstance(part, LibraryPart) else self.maker.draft(part).kernel

    def _decided(self, called: Sequence[Way], generated: Sequence[Candidate]) -> list[tuple[int, list[Condition]]]:
        """Fusion also saves memory, so it is never given up where it saves very much."""
        ways, first = [*called, *generated], generated[0][0].nest
        fused = [number for number, way in enumerate(generated, len(called)) if _is_fused(way[0])]
        fused = [] if first.online or first.spread else fused  # those say for themselves where storing is allowed
        is_vital = stored_elements(first) - _MOST_STORED - 1
        is_checked = self.machine.rates is not None and self.machine.rates.basis is not Basis.ROOFLINE
        power = _TRAFFIC_POWER if is_checked else _TRAFFIC_POWER_UNCHECKED
        is_open, costs = np.ones(len(self.sizes), bool), []
        for number, way in enumerate(ways):
            margin = margin_of(need for part in way for need in self._needs(part, self.maker.draft))
            is_legal = is_open & (self._at_each_size(margin) >= 0)
            seconds, traffic = np.sum([self._of_launch(part, is_legal) for part in way], axis=0).T
            costs.append(seconds * traffic**power)
            if number in fused[-1:]:
                is_open = ~is_legal | (self._at_each_size(is_vital) < 0)
        compared = {size: self._at_each_size(size) for size in features(first)}
        alike = [range(len(ways))] if first.spread else families(ways)  # preferred ways leave some sizes to others
        margins = decision_list_of_families(np.array(costs), alike, compared, self._at_each_size)
        decided = {way: Condition(margin, "it is predicted to be fastest") for way, margin in margins.items()}
        # The sampled sizes do not speak for all others, so this is a part of the condition itself.
        if fused and margins.get(fused[-1]) is not ix.ZERO and not never_holds(is_vital, self.facts):
            margin = ix.maximum(margins[fused[-1]], is_vital) if fused[-1] in margins else is_vital
            decided[fused[-1]] = Condition(margin, "it is predicted to be fastest, or saves much memory")
        return [(way, [decided[way]]) for way in sorted(decided)]

    @forks.cached_property
    def sizes(self) -> list[dict[Var, int]]:
        return sampled_sizes(self.program, self.activations)

    def _at_each_size(self, x: Index) -> Array:
        return np.array([ix.evaluate(x, dims) for dims in self.sizes], float)

    def _of_launch(self, part: Part | LibraryPart, is_legal: Array) -> Array:
        if isinstance(part, LibraryPart):
            assert self.machine.rates is not None
            costs = [part.product.cost(self.machine.rates, dims) for dims in self.sizes]
            return np.where(is_legal[:, None], [(cost.seconds, cost.moving_seconds) for cost in costs], np.inf)
        if part.only_if is None:
            return self._predicted(part, is_legal)
        runs = self._at_each_size(part.only_if.margin) >= 0
        return np.where(runs[:, None], self._predicted(part, is_legal & runs), 0)

    def _predicted(self, part: Part, is_legal: Array) -> Array:
        """Returns two times at each sampled size: that of a part's draft, and that of just its launch and its traffic.

        Both are infinite where the part is not legal.
        """
        from texpr.schedule.cost import timing  # a start on the cpu would otherwise pay for importing it

        kernel = self.maker.draft(part).kernel
        known = self.times.setdefault(kernel, {})
        # The model also reads the sizes of the tensors, which may have dims that the kernel is not given.
        needed = {*kernel.dims}.union(*(tensor.size.free for tensor in kernel.parameters))
        used = [dim for dim in self.program.dims if dim in needed]
        points = [tuple(dims[dim] for dim in used) for dims in self.sizes]
        if part.nest.blocks and not part.nest.online and self.machine.dispatch is Dispatch.GRID and len(used) > 1:
            # Sizes that give a product the same extents, such as a batch and a length that trade places, cost the same.
            terms = (axis for form in part.nest.contractions.values() for axis in form.total.axes)
            extents = [*(axis.size for axis in (*part.nest.parallel, *terms)), *(x.size for x in kernel.parameters)]
            keys = zip(is_legal, *(self._at_each_size(extent) for extent in dict.fromkeys(extents) if extent.is_size))
            first: dict[tuple[float, ...], tuple[int, ...]] = {}
            points = [first.setdefault(key, point) for key, point in zip(keys, points)]
        if new := [point for point in dict.fromkeys(itertools.compress(points, is_legal)) if point not in known]:
            dims = dict(zip(used, np.array(new).T))
            found = timing.predict(kernel, self.maker.function(kernel), self.machine, dims, _SAMPLES)
            known.update(zip(new, zip(found.seconds, found.limits[timing.LAUNCH] + found.limits[timing.BANDWIDTH])))
        return np.array([known[point] if legal else (np.inf, np.inf) for point, legal in zip(points, is_legal)])

    def _needs(self, part: Part | LibraryPart, tiled: Callable[[Part], Tiled]) -> list[Condition]:
        """A single node has been cut to fit at every size."""
        needs = self._requirements(part)
        if isinstance(part, Part) and part.nest.is_fused:
            needs.insert(0, Condition(tiled(part).spare_bytes, "a row fits in local memory"))
        return [
            *needs,
            *(bulk_conditions(tiled(part), self.facts) if isinstance(part, Part) and part.nest.bulk else ()),
        ]

    def _cases(self, way: Way, conditions: list[Condition]) -> Iterator[tuple[Way, list[Condition]]]:
        """Yields a candidate with and without the launches that it needs only at some sizes, the fewest first."""
        optional = dict.fromkeys(part.only_if for part in way if part.only_if is not None)
        for count in range(len(optional), -1, -1):
            for idle in itertools.combinations(optional, count):
                absent = [Condition(-each.margin - 1, "there are tasks for every core") for each in idle]
                if not any(never_holds(each.margin, self.facts) for each in absent):
                    yield tuple(part for part in way if part.only_if not in idle), conditions + absent

    def variants(self, choices: _Choices) -> dict[Variant, Way]:
        """Returns those that can run at some size, each with its way."""
        variants = {}
        for way, preferences in (case for choice in choices for case in self._cases(*choice)):
            launches = tuple(map(self.maker.call, way))
            needs = [need for part in way for need in self._needs(part, self.maker.final)]
            conditions = still_open(needs + preferences, self.facts)
            if not any(never_holds(condition.margin, self.facts) for condition in conditions):
                variants[Variant(tuple(conditions), launches)] = way
            if not conditions:
                break
        return variants


def _refuse_dtypes(graph: Graph, machine: Machine) -> None:
    for stage in all_stages(graph.program):
        used = {stage.dtype, *(node.dtype for e in formulas(stage) for node in ex.walk(e))}
        if refused := [dtype for dtype in machine.unsupported if dtype in used]:
            raise Unsupported(f"{machine.name} has no {refused[0]}, which {stage.name} of {graph.program.name} uses")


def _groups(graph: Graph, machine: Machine) -> list[Group]:
    formed: list[Group] = list(streamed_regions(Nester(graph, machine)))
    if machine.strategy.joins_products:
        formed[:0] = joined_layers(graph, {stage for region in formed for stage in region.stages})
    formed += loop_groups(graph, {stage for group in formed for stage in group.stages})
    return machine.strategy.regrouped(fuse(graph, machine, formed), graph)


def _steps(graph: Graph, maker: KernelMaker, types: dict[Stage, DType]) -> tuple[Graph, list[Step]]:
    """Returns a graph with the types in which it stores its tensors, and its steps. It adds those types to `types`."""
    machine = maker.machine
    if machine.unsupported:
        _refuse_dtypes(graph, machine)
    groups = _groups(graph, machine)
    passing = passing_between(groups) if machine.strategy.stores_narrow else set()
    graph = replace(graph, rounded=stored_types(graph.program, passing)) if passing else graph
    scheduler = _Scheduler(graph, machine, maker, passing)
    if machine.dispatch is Dispatch.STRIDED:  # where a few tasks take all the rows in any case
        groups = with_column_totals(groups, graph)
    plain = {
        n: group for n, group in enumerate(groups) if group.collective is None and not isinstance(group, LoopGroup)
    }
    choices = {number: scheduler.choices(group) for number, group in plain.items()}
    variants = {number: scheduler.variants(own) for number, own in choices.items()}
    if machine.strategy.joins_products:
        save_launches(groups, variants, scheduler.nester, scheduler.variants)
    steps: list[Step] = []
    for number, group in enumerate(groups):
        if isinstance(group, LoopGroup):
            steps += _loop_steps(group, scheduler, types)
        else:
            steps.append(Step(tuple(variants.get(number, [_NOTHING])), group.collective))
    for stage in (*graph.program.inputs, *graph.program.stages, *(x for step in steps for x in step.arguments)):
        types.setdefault(stage, graph.element_type(stage))
    return graph, steps


def _loop_steps(group: LoopGroup, scheduler: _Scheduler, types: dict[Stage, DType]) -> list[Step]:
    """Returns one launch for the whole loop where that is possible and worthwhile, and a loop of the host elsewhere."""
    graph, loop = scheduler.nester.graph, group.loop
    part = in_one_kernel(group, scheduler.nester)
    ways: list[tuple[Way, list[Condition]]] = []
    if part is not None and scheduler.is_possible((part,)):
        forms = scheduler.machine.strategy.recurrence_forms(part.nest, scheduler.machine)
        ways = [*(((replace(part, nest=nest, word="teams"),), own) for nest, own in forms), ((part,), [])]
    whole = list(scheduler.variants(ways))
    if whole and not whole[-1].conditions:
        return [Step(tuple(whole))]
    margin = -functools.reduce(ix.maximum, (variant.margin for variant in whole)) - 1 if whole else ix.ZERO
    body = graph.steps[loop]
    once, repeated = HostLoop(margin), HostLoop(margin, loop.step, loop.extent)
    steps = [Step((*whole, _NOTHING))] if whole else []
    for node in group.parallel:
        steps.append(Step(tuple(scheduler.variants(scheduler.choices(alone(node, closed=True)))), within=(once,)))
    given = {inner: graph.element_type(home) for inner, home in body.memory.items()}
    _, inner_steps = _steps(replace(body.graph, given_types=given), scheduler.maker, types)
    return steps + [replace(step.using(body.memory), within=(repeated, *step.within)) for step in inner_steps]


@collecting_rarely()
def schedule(graph: Graph, machine: Machine, planner: Planner = default_plan, lower: Lower | None = None) -> Schedule:
    """With `lower`, which gives the loop IR that the cost model counts, that model chooses the variants."""
    maker, types = KernelMaker(graph.program.name, machine, planner, lower), dict[Stage, DType]()
    graph, steps = _steps(graph, maker, types)
    assert not any(step.variants[-1].conditions for step in steps), "the last variant must run at every size"
    kernels = [tiled.kernel for tiled in maker.finals.values()]
    for check in (check for kernel in kernels for check in kernel.checks()):
        maker.faults.number(check)
    result = Schedule(graph, machine, steps, maker.faults, {}, types)
    return replace(result, lowered={kernel: maker.function(kernel) for kernel in result.kernels}) if lower else result
