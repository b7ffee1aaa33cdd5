"""Finds the dims of a signature from the sizes of its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass

from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.ir.index import Index, Var


@dataclass(frozen=True)
class Step:
    """`dim` is `(size - rest) // scale`, where size is that of an axis of an argument."""

    dim: Var
    argument: int
    axis: int
    scale: Index
    rest: Index


def _steps(shapes: Sequence[Sequence[Index]]) -> dict[Var, Step]:
    axes = [(a, b, extent) for a, shape in enumerate(shapes) for b, extent in enumerate(shape)]
    axes.sort(key=lambda axis: axis[2].var is None)
    steps: dict[Var, Step] = {}
    progress = True
    while progress:
        progress = False
        for argument, axis, extent in axes:
            unknown = extent.free - steps.keys()
            if len(unknown) == 1:
                (var,) = unknown
                if (scale := extent.stride(var)) is not None:
                    steps[var] = Step(var, argument, axis, scale, extent - scale * var)
                    progress = True
    return steps


def solvable(shapes: Sequence[Sequence[Index]]) -> set[Var]:
    """Returns the dims that arguments of these shapes determine."""
    return set(_steps(shapes))


def solution_steps(shapes: Sequence[Sequence[Index]]) -> list[Step]:
    """One step for each dim, each using only the dims before it. Bare dims come first."""
    steps = _steps(shapes)
    missing = sorted({var.name for shape in shapes for extent in shape for var in extent.free - steps.keys()})
    if missing:
        raise InvalidValue(
            f"no call could determine {', '.join(missing)}: "
            "each dim needs an axis that is linear in it and has no other unknown dim"
        )
    return list(steps.values())


def solve(steps: Sequence[Step], sizes: Sequence[Sequence[Index]]) -> dict[Var, Index]:
    """The dims for arguments of these sizes. The caller checks that the sizes fit them."""
    values: dict[Var, Index] = {}
    for step in steps:
        size = sizes[step.argument][step.axis]
        values[step.dim] = (size - ix.substitute(step.rest, values)) // ix.substitute(step.scale, values)
    return values


def known_dims(shapes: Sequence[Sequence[Index]], sizes: Sequence[Sequence[Index]]) -> dict[Var, int]:
    """The dims that follow from some of a program's arguments."""
    usable = [shape if len(shape) == len(actual) else () for shape, actual in zip(shapes, sizes)]
    return {var: max(ix.evaluate(value, {}), 0) for var, value in solve(list(_steps(usable).values()), sizes).items()}
