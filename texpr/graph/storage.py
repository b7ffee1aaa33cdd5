"""Decides whose memory each stored stage is written to: its own, an output's, or a state's."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from texpr.forks import cached_property
from texpr.graph.approximations import has_approximation, needing_all_bits
from texpr.graph.duplicates import share_duplicates
from texpr.graph.jumps import feeding_jumps
from texpr.graph.state import has_checks, must_follow, only_writing, order_updates, updates_of
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, U8, DType
from texpr.ir.expr import Apply, Expr, Stage
from texpr.ir.program import (
    Collective,
    Compute,
    Constant,
    Input,
    Loop,
    Outcome,
    Program,
    Scatter,
    StageRewriter,
    copy_of,
    formulas,
    relinked,
    transform,
)


@dataclass
class Graph:
    """A program in which every stage is stored."""

    program: Program
    homes: dict[Stage, Stage]  # stages that are written over another's memory
    write_backs: list[Compute]  # copies into state, to run after all else
    waits: dict[Stage, list[Stage]]  # for an update of state: what must run before it, besides its producers
    can_fault: bool
    fused: dict[str, list[str]]  # by stage name: the stages that were inlined into it
    rounded: dict[Stage, DType] = field(default_factory=dict)  # f32 stages that are kept in 16 bits between kernels
    steps: dict[Loop, "StepGraph"] = field(default_factory=dict)
    written_by_loops: set[Stage] = field(default_factory=set)  # transposes that a loop stores as it goes
    # These two are for the graph of a loop's step.
    slices: dict[Stage, Compute] = field(default_factory=dict)  # where each kept value lies among those of all steps
    given_types: dict[Stage, DType] = field(default_factory=dict)  # of the memory that each input stands for

    def home(self, stage: Stage) -> Stage:
        return self.homes.get(stage, stage)

    def writes_state(self, stage: Stage) -> bool:
        return isinstance(self.home(stage), Input)

    def element_type(self, home: Stage) -> DType:
        """Returns the type of a stage's memory. Bools from a caller or another rank are bytes, true unless 0."""
        if home in self.given_types:
            return self.given_types[home]
        return U8 if home in self._foreign_bools else self.rounded.get(home, home.dtype)

    @cached_property
    def _foreign_bools(self) -> set[Stage]:
        stages = (*self.program.inputs, *self.program.stages)
        return {self.home(stage) for stage in stages if isinstance(stage, Input | Collective) and stage.dtype is BOOL}

    def must_be_exact(self, stage: Stage) -> bool:
        """Returns whether arithmetic in a stage reaches a jump, so that a target may not approximate a division."""
        return any(
            isinstance(node, Apply) and node in self._feeding_jumps for e in formulas(stage) for node in ex.walk(e)
        )

    def may_approximate(self, stages: Iterable[Stage]) -> bool:
        """Returns whether some stages have math, and all of it is rounded to 16 bits before it matters."""
        found = {node for stage in stages for e in formulas(stage) for node in ex.walk(e) if has_approximation(node)}
        return bool(found) and found.isdisjoint(self._feeding_jumps) and found.isdisjoint(self._needing_all_bits)

    @cached_property
    def _needing_all_bits(self) -> set[Stage | Expr]:
        return needing_all_bits(self.program)

    @cached_property
    def _feeding_jumps(self) -> set[Stage | Expr]:
        return feeding_jumps(self.program)

    @property
    def results(self) -> dict[str, Stage]:
        """The outputs that need memory of their own."""
        states = {stage.name for stage in self.program.inputs if stage.inout}
        return {name: stage for name, stage in self.program.outputs.items() if name not in states}


@dataclass(frozen=True)
class StepGraph:
    """The step of a loop, as a part of the graph around it."""

    graph: Graph
    memory: dict[Stage, Stage]  # the stage of the outer graph that holds each input and each stack of kept values
    outcomes: dict[int, Outcome]  # those that are used, by their numbers


def _base(stage: Stage) -> Stage:
    """What a chain of scatters starts from."""
    while isinstance(stage, Scatter):
        stage = stage.target
    return stage


def _distinct_outputs(program: Program) -> Program:
    """Adds copies, so that each output is a stage of its own that no update of state overwrites."""
    states = {stage.name: stage for stage in program.inputs if stage.inout}
    distinct: dict[str, Stage] = {}
    taken = {update.target for update in updates_of(program)}
    # Where outputs share a stage, the state that it updates in place has the first claim.
    claims = {
        name: (_base(stage) is not states.get(name), name not in states) for name, stage in program.outputs.items()
    }
    for name, stage in sorted(program.outputs.items(), key=lambda item: claims[item[0]]):
        shared = isinstance(stage, Input | Constant) or stage in taken
        taken.add(stage)
        distinct[name] = copy_of(stage, f"{name}.copy") if shared and stage is not states.get(name) else stage
    return replace(program, outputs={name: distinct[name] for name in program.outputs})


def _owned_targets(program: Program) -> Program:
    """Adds copies, so that each scatter may overwrite its target. An update of state needs none."""
    readers, outputs, updates = program.consumers(), set(program.outputs.values()), set(updates_of(program))

    def owns_target(scatter: Scatter) -> bool:
        rereads = any(read.stage is scatter.target for e in formulas(scatter) for read in ex.loads(e))
        return readers[scatter.target] == [scatter] and scatter.target not in outputs and not rereads

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = StageRewriter(new).stage(stage)
        if not isinstance(stage, Scatter) or not isinstance(result, Scatter):
            return result
        if stage in updates:
            return only_writing(result)
        if isinstance(stage.target, Input | Constant) or not owns_target(stage):
            return replace(result, target=copy_of(result.target, f"{stage.name}.copy"))
        return result

    return transform(program, rebuild)


def with_own_starts(program: Program) -> Program:
    """Adds copies, so that each loop may overwrite its initial state."""
    if not any(isinstance(stage, Loop) for stage in program.stages):
        return program
    readers, outputs = program.consumers(), set(program.outputs.values())

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = relinked(stage, new)
        if not isinstance(stage, Loop) or not isinstance(result, Loop):
            return result
        starts = [
            new[start]
            if isinstance(start, Compute) and readers[start] == [stage] and [*outputs, *stage.sources].count(start) == 1
            else copy_of(new[start], f"{stage.name}.start")
            for start in stage.sources[: stage.states]
        ]
        return replace(result, sources=(*starts, *result.sources[stage.states :]))

    return transform(program, rebuild)


def _with_copied_results(program: Program) -> Program:
    """Makes each value that a loop keeps a plain copy, which any kernel can write into a part of a larger tensor."""
    states = {stage.name for stage in program.inputs if stage.inout}
    outputs = {name: x if name in states else copy_of(x, f"{x.name}.kept") for name, x in program.outputs.items()}
    return replace(program, outputs=outputs)


def assign_storage(program: Program, fused: dict[str, list[str]], is_step: bool = False) -> Graph:
    """The state of a loop's step is nobody else's, so a bad index need not leave it as it was."""
    program = with_own_starts(_with_copied_results(program) if is_step else program)
    program, waits = order_updates(share_duplicates(_owned_targets(_distinct_outputs(program))))
    graph = Graph(program, {}, [], waits, not is_step and any(map(has_checks, program.stages)), fused)
    for state in program.inputs:
        if not state.inout or (new := program.outputs[state.name]) is state:
            continue
        if _base(new) is state or (not graph.can_fault and _may_overwrite(new, state, program, waits)):
            graph.homes[new] = state
        else:
            graph.write_backs.append(copy_of(new, f"{state.name}.update"))
            graph.homes[graph.write_backs[-1]] = state
    for stage in reversed(program.stages):
        if isinstance(stage, Scatter) and not isinstance(stage.target, Input):
            graph.homes[stage.target] = graph.home(stage)
        elif isinstance(stage, Outcome) and stage.number < stage.loop.states:
            graph.homes[stage.loop.sources[stage.number]] = graph.home(stage)
    return graph


def _may_overwrite(new: Stage, state: Input, program: Program, waits: dict[Stage, list[Stage]]) -> bool:
    """Returns whether a state's new value can be written in place, and if so makes it wait for the other readers.

    It may read only the element that it replaces, and no other reader of the old values may need it first.
    """
    if not isinstance(new, Compute):
        return False
    same = tuple(ix.ZERO if axis.size is ix.ONE else ix.index(axis) for axis in new.axes)
    others = [reader for reader in program.consumers()[state] if reader is not new]
    if any(read.subscripts != same for read in ex.loads(new.body) if read.stage is state):
        return False
    if not must_follow(new, program, waits).isdisjoint(others):
        return False
    waits |= {new: others} if others else {}
    return True
