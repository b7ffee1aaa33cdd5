"""Makes the body of a loop from stages that read the program around it, and opens one again."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from texpr.ir.expr import Stage
from texpr.ir.program import DataSize, Guard, Input, Loop, Program, producers, relinked, transform, with_own_dims


def closed_body(
    name: str,
    states: Sequence[Input],
    outputs: Sequence[Stage],
    is_outside: Callable[[Stage], bool],
    guards: Sequence[Guard] = (),
    sizes: Sequence[DataSize] = (),
) -> tuple[Program, list[Stage]]:
    """Returns the body that computes some outputs, and the stages outside it that its further inputs stand for."""
    inside: dict[Stage, Stage] = {stage: stage for stage in states}
    captured: dict[Stage, Input] = {}
    pending = [*reversed(outputs), *(size.source for size in reversed(sizes))]
    while pending:
        if (stage := pending[-1]) in inside:
            pending.pop()
        elif is_outside(stage):
            inside[stage] = captured[stage] = Input(stage.name, stage.dtype, stage.shape)
        elif waiting := [source for source in producers(stage) if source not in inside]:
            pending += reversed(waiting)
        else:
            inside[stage] = relinked(stage, inside)
    results = {str(number): inside[stage] for number, stage in enumerate(outputs)}
    own = tuple(replace(size, source=inside[size.source]) for size in sizes)
    return with_own_dims(Program(name, (*states, *captured.values()), results, tuple(guards), sizes=own)), [*captured]


def with_bodies(program: Program, change: Callable[[Loop], Program]) -> Program:
    """Returns a program in which each loop has the body that `change` gives it. That must keep the body's inputs."""
    if not any(isinstance(stage, Loop) for stage in program.stages):
        return program

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = relinked(stage, new)
        return replace(result, body=with_own_dims(change(result))) if isinstance(result, Loop) else result

    return transform(program, rebuild)
