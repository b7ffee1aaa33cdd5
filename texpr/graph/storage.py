"""Decides whose memory each stored stage is written to: its own, an output's, or a state's."""

from dataclasses import dataclass, replace

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Check, Expr, Stage
from texpr.ir.index import Var
from texpr.ir.program import (
    Compute,
    Constant,
    Input,
    Program,
    Scatter,
    StageRewriter,
    compute,
    copy_of,
    formulas,
    transform,
)


@dataclass
class Graph:
    """A program in which every stage is stored."""

    program: Program
    homes: dict[Stage, Stage]  # stages that are written over another's memory
    write_backs: list[Compute]  # copies into state, to run after all else
    can_fault: bool
    fused: dict[str, list[str]]  # by stage name: the stages that were inlined into it

    def home(self, stage: Stage) -> Stage:
        return self.homes.get(stage, stage)

    def writes_state(self, stage: Stage) -> bool:
        return isinstance(self.home(stage), Input)

    @property
    def results(self) -> dict[str, Stage]:
        """The outputs that need memory of their own."""
        states = {stage.name for stage in self.program.inputs if stage.inout}
        return {name: stage for name, stage in self.program.outputs.items() if name not in states}


def _checks(stage: Stage) -> bool:
    return any(ex.contains(formula, Check) for formula in formulas(stage))


def _stored(e: Expr, axes: tuple[Var, ...], name: str) -> Expr:
    used = [axis for axis in axes if axis in e.free]
    fresh = [Var(axis.name, axis.size) for axis in used]
    body = ex.substitute(e, dict(zip(used, fresh)))
    nonempty = ex.compare("lt", 0, ix.product(axis.size for axis in axes if axis not in used))
    return ex.load(compute(name, fresh, ex.op("branch", nonempty, body, ex.const(0, e.dtype))), used)


def _checked_first(scatter: Scatter) -> Scatter:
    """Moves the checks into stages of their own, so that a bad index leaves the state as it was."""
    at = tuple(
        ex.index_of(_stored(ex.value_of(x), scatter.axes, f"{scatter.name}.index{axis}")) if x.data else x
        for axis, x in enumerate(scatter.subscripts)
    )
    value = scatter.value
    if ex.contains(value, Check):
        value = _stored(value, scatter.axes, f"{scatter.name}.value")
    return replace(scatter, subscripts=at, value=value)


def _base(stage: Stage) -> Stage:
    """What a chain of scatters starts from."""
    while isinstance(stage, Scatter):
        stage = stage.target
    return stage


def _prepare(program: Program) -> Program:
    """Adds copies, so that each scatter may overwrite its target and each output is a stage of its own."""
    readers, outputs = program.consumers(), set(program.outputs.values())

    def owns_target(scatter: Scatter) -> bool:
        rereads = any(read.stage is scatter.target for e in formulas(scatter) for read in ex.loads(e))
        return readers[scatter.target] == [scatter] and scatter.target not in outputs and not rereads

    updates: set[Stage] = set()
    for state in program.inputs:
        chain, stage = [], program.outputs[state.name] if state.inout else None
        while isinstance(stage, Scatter) and owns_target(stage):
            chain.append(stage)
            stage = stage.target
        if stage is state:
            updates.update(chain)

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = StageRewriter(new).stage(stage)
        if not isinstance(stage, Scatter) or not isinstance(result, Scatter):
            return result
        if stage in updates:
            return _checked_first(result)
        if isinstance(stage.target, Input | Constant) or not owns_target(stage):
            return replace(result, target=copy_of(result.target, f"{stage.name}.copy"))
        return result

    program = transform(program, rebuild)
    states = {stage.name: stage for stage in program.inputs if stage.inout}
    distinct: dict[str, Stage] = {}
    taken: set[Stage] = set()
    # Where outputs share a stage, the state that it updates in place has the first claim.
    claims = {
        name: (_base(stage) is not states.get(name), name not in states) for name, stage in program.outputs.items()
    }
    for name, stage in sorted(program.outputs.items(), key=lambda item: claims[item[0]]):
        shared = isinstance(stage, Input | Constant) or stage in taken
        taken.add(stage)
        distinct[name] = copy_of(stage, f"{name}.copy") if shared and stage is not states.get(name) else stage
    return replace(program, outputs={name: distinct[name] for name in program.outputs})


def assign_storage(program: Program, fused: dict[str, list[str]]) -> Graph:
    program = _prepare(program)
    graph = Graph(program, {}, [], any(map(_checks, program.stages)), fused)
    readers = program.consumers()
    for state in program.inputs:
        if not state.inout or (new := program.outputs[state.name]) is state:
            continue
        if _base(new) is state or (not graph.can_fault and _updates_elementwise(new, state, readers[state])):
            graph.homes[new] = state
        else:
            graph.write_backs.append(copy_of(new, f"{state.name}.update"))
            graph.homes[graph.write_backs[-1]] = state
    for stage in reversed(program.stages):
        if isinstance(stage, Scatter) and not isinstance(stage.target, Input):
            graph.homes[stage.target] = graph.home(stage)
    return graph


def _updates_elementwise(new: Stage, state: Input, readers: list[Stage]) -> bool:
    """Whether each element of `state` is read only to make the element that replaces it."""
    if not isinstance(new, Compute) or any(reader is not new for reader in readers):
        return False
    same = tuple(ix.ZERO if axis.size is ix.ONE else ix.index(axis) for axis in new.axes)
    return all(read.subscripts == same for read in ex.loads(new.body) if read.stage is state)
