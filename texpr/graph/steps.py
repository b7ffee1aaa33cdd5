"""Turns the body of a loop into a program that updates its state in place, and gives it the loop's memory."""

from dataclasses import replace

from texpr.graph.jumps import feeding_jumps
from texpr.graph.storage import Graph, StepGraph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I64, U64
from texpr.ir.expr import Expr, Load, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Compute,
    Input,
    Loop,
    Outcome,
    Program,
    StageRewriter,
    axes_for,
    compute,
    transform,
)
from texpr.ir.text import Names


def opaque(step: Var) -> Expr:
    """Returns a loop's step as a value that the index algebra takes for data.

    So no tile size, variant or arena offset depends on it, and the host repeats the same launches for every step.
    """
    return ex.cast(ex.cast(ex.value_of(step), U64), I64)


def step_program(loop: Loop, outer: Program) -> Program:
    """Returns a loop's body with `inout` states. Its other outputs are the values that the loop keeps."""
    body, names = loop.body, Names()
    states = body.inputs[: loop.states]
    values = {loop.step: ex.index_of(opaque(loop.step))}

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        if isinstance(stage, Input):
            return replace(stage, name=names.fresh(stage.name), inout=stage in states)
        return StageRewriter(new, values).stage(stage)

    program = transform(body, rebuild)
    keys = [*(state.name for state in program.inputs[: loop.states]), *(names.fresh("kept") for _ in body.outputs)]
    guards = (*outer.guards, *(guard for guard in body.guards if loop.step not in guard.condition.free))
    outputs = dict(zip(keys, program.outputs.values()))
    dims, feeds_jump = (*outer.dims, loop.step), loop in feeding_jumps(outer)
    return replace(program, name=outer.name, outputs=outputs, guards=guards, dims=dims, feeds_jump=feeds_jump)


def _only_turned_by(outcome: Outcome, graph: Graph, readers: list[Stage]) -> Compute | None:
    """Returns the one reader of some kept values, if it just stores them with their axes in another order."""
    if len(readers) != 1 or outcome in graph.program.outputs.values() or not isinstance(reader := readers[0], Compute):
        return None
    if not isinstance(reader.body, Load) or reader in graph.homes or reader in graph.waits:
        return None
    own = {axis: axis.size for axis in reader.axes if axis.size is not ix.ONE}
    read = [(x.var, size) for x, size in zip(reader.body.subscripts, outcome.shape) if size is not ix.ONE]
    return reader if len(read) == len(own) and dict(read) == own else None


def add_step(graph: Graph, loop: Loop, step: Graph) -> None:
    """Notes in a graph the graph of one of its loops' steps, and where that reads and writes."""
    readers = graph.program.consumers()
    outcomes = {stage.number: stage for stage in readers[loop] if isinstance(stage, Outcome)}
    memory: dict[Stage, Stage] = {inner: graph.home(source) for inner, source in zip(step.program.inputs, loop.sources)}
    for number, kept in enumerate(step.results.values(), loop.states):
        outcome, axes = outcomes[number], axes_for(kept.shape)
        target: Stage = outcome
        at: list[Index] = [ex.index_of(opaque(loop.step)), *map(ix.index, axes)]
        if (turned := _only_turned_by(outcome, graph, readers[outcome])) is not None:
            places = {x.var: own for x, own in zip(ex.loads(turned.body)[0].subscripts, at)}
            target, at = turned, [places.get(axis, ix.ZERO) for axis in turned.axes]
            graph.written_by_loops.add(turned)
        stored = Stage(target.name, target.dtype, target.shape)  # it has no formula that the step could look into
        memory[stored] = graph.home(target)
        step.slices[kept] = compute(kept.name, axes, ex.load(stored, at))
    graph.steps[loop] = StepGraph(step, memory, outcomes)
    graph.fused |= step.fused
