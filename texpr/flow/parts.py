"""Cuts a program into parts that each compile whole, between which the host reads sizes and decides on loops.

A size from data that has a capacity stays on the device while only light work depends on it. Before heavy work, or if
it has no capacity, a part ends. The host then reads the size, and gives it to the later parts as a dim like any other.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from texpr.dsl.loops import holds_between_ends
from texpr.flow.capacity import Bounds, capacity, extents_of, step_bounds, with_counts
from texpr.flow.hoisting import fixed_weights, is_view
from texpr.graph.axes import estimate
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.bodies import closed_body
from texpr.ir.dtypes import U8
from texpr.ir.expr import Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Collective,
    Compute,
    DataSize,
    Guard,
    Input,
    Loop,
    Outcome,
    Program,
    Scan,
    Scatter,
    all_stages,
    dims_used,
    formulas,
    producers,
    relinked,
    transform,
)
from texpr.ir.text import Names

_LIGHT = 256  # the most work, for each element that a size counts, that is done at its capacity


@dataclass(frozen=True)
class Part:
    """A program with no size from data. Its last inputs are empty, and their second axes give it some dims."""

    program: Program
    reads: tuple[Stage, ...]  # the stage of the whole program that each other input stands for
    given: tuple[Var, ...]  # those dims
    writes: tuple[Stage, ...]  # the stage that each output is, once it is trimmed to that stage's shape
    sizes: tuple[DataSize, ...]  # those that it computes
    guards: tuple[Guard, ...]  # those that can be checked once it has run


@dataclass(frozen=True)
class HostRounds:
    """A loop whose steps the host takes one by one, since it must read a condition or a size at each."""

    loop: Loop
    reads: tuple[Stage, ...]  # what the inputs of `body` stand for
    body: "Route"
    outcomes: tuple[Outcome, ...]
    guards: tuple[Guard, ...]  # those that can be checked once it has run


@dataclass(frozen=True)
class Route:
    """How a program runs. The last leg is a part, which gives all of its outputs."""

    program: Program
    guards: tuple[Guard, ...]  # those on the dims that it is given
    legs: tuple[Part | HostRounds, ...]

    def parts(self) -> Iterator[Part]:
        for leg in self.legs:
            yield from leg.body.parts() if isinstance(leg, HostRounds) else [leg]


def compiles_whole(loop: Loop) -> bool:
    """Returns whether a loop can run without the host reading anything."""
    body, step = loop.body, loop.step
    if loop.stops or needs_host(body) or not all(holds_between_ends(guard.condition, step) for guard in body.guards):
        return False
    inner = [stage for stage in body.stages if isinstance(stage, Loop)]
    shapes = (size for each in inner for x in (*each.body.inputs, *all_stages(each.body)) for size in extents_of(x))
    extents = (x.extent for x in all_stages(body) if isinstance(x, Loop))
    if any(step in size.free for size in (*shapes, *extents)):
        return False
    return all(capacity(size, step_bounds(loop)) is not None for stage in body.stages for size in extents_of(stage))


def needs_host(program: Program) -> bool:
    return bool(program.sizes) or any(isinstance(x, Loop) and not compiles_whole(x) for x in program.stages)


def _is_light(stage: Stage, bounds: Bounds) -> bool:
    """Returns whether a stage may run at the capacities of some sizes, with little to lose if they are far less."""
    if not isinstance(stage, Compute | Scan | Scatter):
        return False
    totals = [node for formula in formulas(stage) for node in ex.walk(formula) if isinstance(node, Reduce)]
    own = [axis.size for axis in stage.axes] if isinstance(stage, Scatter) else list(stage.shape)
    if any(capacity(size, bounds) is None for x in (stage, *producers(stage)) for size in extents_of(x)):
        return False
    for loops in (own, *([*own, *(axis.size for axis in total.axes)] for total in totals)):
        counted = [size for size in loops if not size.free.isdisjoint(bounds)]
        others = math.prod(estimate(size) for size in loops if size.free.isdisjoint(bounds))
        if counted and (len(counted) > 1 or _degree(counted[0], bounds) > 1 or others > _LIGHT):
            return False
    return True


def _degree(size: Index, bounds: Bounds) -> int:
    return max(sum(not atom.free.isdisjoint(bounds) for atom in monomial) for monomial, _ in size.terms)


class _Router:
    """Gives each stage the number of the part that computes it. A loop of the host runs after that part."""

    def __init__(self, program: Program, names: Names, outer: Sequence[Guard], keeps_counts: bool) -> None:
        self.program, self.names, self.keeps_counts = program, names, keeps_counts
        self.guards = (*outer, *program.guards)
        self.hosted = {x for x in program.stages if isinstance(x, Loop) and not compiles_whole(x)}
        self.weights = fixed_weights(program)
        self.found: dict[Var, int] = {}  # the part after which each size is known
        self.number: dict[Stage, int] = {}
        self._number_early()
        self.last = max(self.number.values())
        self._number_late()

    def _number_early(self) -> None:
        sizes = collections.defaultdict(list)
        for size in self.program.sizes:
            sizes[size.source].append(size)
        limits: dict[Var, Index] = {}
        for stage in self.program.stages:
            number = max([0, *(self.number[x] + (x in self.hosted) for x in producers(stage))])
            used = [dim for dim in dims_used(stage) if dim in self.found]
            number = max([number, *(self.found[dim] for dim in used)])
            if stage not in self.hosted and (unread := [dim for dim in used if self.found[dim] == number]):
                bounds = {dim: most for dim, most in limits.items() if self.found[dim] == number}
                number += not (self.keeps_counts and bounds.keys() >= {*unread} and _is_light(stage, bounds))
            self.number[stage] = number
            for size in sizes[stage]:
                # A loop of the host gives its sizes itself, before the part that takes its outcomes.
                self.found[size.dim] = number - bool(stage.shape)
                needs = [] if size.most is None else [dim for dim in size.most.free if dim in self.found]
                if size.most is not None and all(self.found[dim] < number or dim in limits for dim in needs):
                    limits[size.dim] = size.most

    def _number_late(self) -> None:
        """A stage waits for its first reader, since more sizes are known by then. But sizes are found early."""
        pinned = {*self.hosted, *(size.source for size in self.program.sizes)}
        readers = self.program.consumers()
        for stage in reversed(self.program.stages):
            if stage not in pinned and not self._is_hosted_outcome(stage):
                self.number[stage] = min((self.number[reader] for reader in readers[stage]), default=self.last)
        # The results of a loop that compiles whole are made with it.
        self.number |= {
            x: self.number[x.loop] for x in self.program.stages if isinstance(x, Outcome) and x.loop not in self.hosted
        }

    def _is_hosted_outcome(self, stage: Stage) -> bool:
        return isinstance(stage, Outcome) and stage.loop in self.hosted

    def route(self) -> Route:
        """Works backwards, so that each part knows what the later ones need of it."""
        program, legs = self.program, list[Part | HostRounds]()
        wanted: dict[Stage, None] = {}
        for number in range(self.last, -1, -1):
            for loop in reversed([x for x in program.stages if x in self.hosted and self.number[x] == number]):
                legs.append(self._rounds(loop))
                wanted |= dict.fromkeys(legs[-1].reads)
            own = [x for x in wanted if not self._is_given(x) and (self.number[x] == number or self._is_repeated(x))]
            for stage in own:
                del wanted[stage]
            if (part := self._part(number, own)) is not None:
                legs.append(part)
                wanted |= dict.fromkeys(part.reads)
        known, checked = set(program.dims), list[tuple[Guard, ...]]()
        for leg in (None, *reversed(legs)):
            sources = () if leg is None else leg.writes if isinstance(leg, Part) else (leg.loop, *leg.outcomes)
            known.update(size.dim for size in program.sizes if size.source in sources)
            earlier = {guard for guards in checked for guard in guards}
            checked.append(tuple(g for g in program.guards if g.condition.free <= known and g not in earlier))
        return Route(program, checked[0], tuple(replace(x, guards=g) for x, g in zip(reversed(legs), checked[1:])))

    def _is_given(self, stage: Stage) -> bool:
        return isinstance(stage, Input) or self._is_hosted_outcome(stage)

    def _is_repeated(self, stage: Stage) -> bool:
        """Returns whether each part that needs a stage computes it again."""
        return stage in self.weights or (is_view(stage) and dims_used(stage).isdisjoint(self.found))

    def _rounds(self, loop: Loop) -> HostRounds:
        """Weights move into the body, where they can be folded and packed."""
        pairs = list(zip(loop.body.inputs, loop.sources))
        weights: dict[Stage, Stage] = {inner: x for inner, x in pairs[loop.states :] if x in self.weights}
        body = transform(loop.body, lambda stage, new: weights.get(stage) or relinked(stage, new))
        reads = tuple(source for inner, source in pairs if inner not in weights)
        guards = [guard for guard in self.guards if guard.condition.free <= set(body.dims)]
        inner = _Router(replace(body, name=self.program.name), self.names, guards, self.keeps_counts).route()
        outcomes = tuple(x for x in self.program.stages if isinstance(x, Outcome) and x.loop is loop)
        return HostRounds(loop, reads, inner, outcomes, ())

    def _part(self, number: int, wanted: Sequence[Stage]) -> Part | None:
        program, is_last = self.program, number == self.last
        sizes = [x for x in program.sizes if self.found[x.dim] == number and not self._is_from_loop(x)]
        writes = [*(program.outputs.values() if is_last else ()), *wanted, *(size.source for size in sizes)]
        if not writes:
            return None

        def is_outside(stage: Stage) -> bool:
            return self._is_given(stage) or (self.number[stage] < number and not self._is_repeated(stage))

        effects = [program.collective] if program.collective and is_last else []
        # The last part takes every input, so that its results are of the caller's library.
        roots = [*writes, *effects, *(program.inputs if is_last else ())]
        body, reads = closed_body(program.name, (), roots, is_outside, (), sizes)
        names = Names(program.outputs if is_last else ())
        for inner, stage in zip(body.inputs, reads):
            inner.inout = is_last and isinstance(stage, Input) and stage.inout
            inner.name = stage.name if inner.inout else names.fresh(stage.name)
        keys = [*(program.outputs if is_last else ())]
        labels = {size.source: size.dim.name for size in sizes}
        keys += [names.fresh(labels.get(stage, stage.name)) for stage in writes[len(keys) :]]
        bare = {size.var for inner in body.inputs for size in inner.shape}
        given = tuple(dim for dim in body.dims if dim not in bare)
        inputs = (
            *body.inputs,
            *(Input(names.fresh(f"{dim.name}.size"), U8, (ix.ZERO, ix.index(dim))) for dim in given),
        )
        guards = tuple(guard for guard in self.guards if guard.condition.free <= set(body.dims))
        last = next((x for x in reversed(body.stages) if isinstance(x, Collective)), None)
        name = self.names.fresh(program.name)
        part = Program(name, inputs, dict(zip(keys, body.outputs.values())), guards, (), last, body.sizes)
        return Part(with_counts(part) if sizes else part, tuple(reads), given, tuple(writes), tuple(sizes), ())

    def _is_from_loop(self, size: DataSize) -> bool:
        return size.source in self.hosted or bool(size.source.shape)


def route_of(program: Program, keeps_counts: bool = True) -> Route:
    """Without `keeps_counts`, the host reads every size before anything depends on it."""
    return _Router(program, Names(), (), keeps_counts).route()
