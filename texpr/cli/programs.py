"""From a command's FILE and options to programs, and to inputs for them."""

import random
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from texpr.api import load, load_all
from texpr.checks.draws import random_inputs
from texpr.checks.sizes import Dims, complete_dims, typical_dims
from texpr.cli import files
from texpr.cli import options as opt
from texpr.errors import InvalidValue, UnusualSize
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.dtypes import Array
from texpr.ir.program import Program, data_sizes
from texpr.ir.solve import known_dims
from texpr.operator import Op, tracer_of
from texpr.runtime.arguments import Binder
from texpr.runtime.estimate import checked_dims
from texpr.runtime.module import Module


def _ops(file: str | None, every: bool, native: bool) -> list[Op]:
    if not file:
        return list(load_all(Path(__file__).with_name("examples.tx")).values())
    found = list(load_all(file, native).values())
    return found if every or len(found) == 1 else [load(file)]  # which asks for a name


def programs(
    file: str | None,
    types: list[str] | None,
    dims: list[str] | None,
    params: list[str] | None,
    every: bool = False,
    native: bool = False,
) -> list[Program]:
    """The op that `file` names; with `every`, or for the examples, all of them.

    Only a command that runs a saved module has any use for its `native` code.
    """
    given = (
        opt.pairs("--type", types),
        *(
            {k: opt.literal(v) for k, v in opt.pairs(flag, items).items()}
            for flag, items in (("--dim", dims), ("--param", params))
        ),
    )
    ops = list(map(tracer_of, _ops(file, every, native)))
    if len(ops) == 1:
        return [op.program(*given) for op in ops]
    # Among several ops, each takes the options that apply to it.
    if unused := [name for option in given for name in option if not any(name in op.names() for op in ops)]:
        raise InvalidValue(f"no op has a parameter or a dim called {unused[0]}")
    chosen = []
    for op in ops:
        own = [{k: v for k, v in option.items() if k in op.names()} for option in given]
        if op.is_complete() or any(own) or not any(other.is_complete() for other in ops):
            chosen.append(op.program(*own))
        else:
            print(f"skipping {op.name}, whose parameters have no types", file=sys.stderr)
    return chosen


def _is_unusual(program: Program, sizes: Dims) -> bool:
    """Returns whether the sizes break an assumption of an imported model, which must then be compiled for them."""
    assumptions = (guard.condition for guard in program.guards if guard.error is UnusualSize)
    return any(each.free <= sizes.keys() and not reference.holds(each, sizes) for each in assumptions)


def with_inputs(
    file: str | None,
    inputs: list[str] | None,
    types: list[str] | None,
    dims: list[str] | None,
    params: list[str] | None,
    every: bool = False,
    native: bool = False,
) -> Iterator[tuple[Program, dict[str, Array], Dims]]:
    """Yields each program, the inputs that the user gave it, and the dims that follow from those."""
    for program in programs(file, types, dims, params, every and not inputs, native):
        given, known = files.read_inputs(program, inputs)
        if _is_unusual(program, known):
            fixed = [*(dims or ()), *(f"{var.name}={size}" for var, size in known.items())]
            (program,), known = programs(file, types, fixed, params, native=native), {}
        yield program, given, known


def report_random(values: Mapping[str, Any], given: Collection[str]) -> None:
    if drawn := [f"{name}{list(values[name].shape)}" for name in values if name not in given]:
        print(f"random inputs: {', '.join(drawn)}", file=sys.stderr)


@dataclass(frozen=True)
class Workload:
    """A program and the sizes to time it at. --dim does not fix those, so the code is what a user's compile gives."""

    program: Program
    dims: Dims
    given: dict[str, Array]

    def inputs(self, module: Module) -> dict[str, Any]:
        """Returns the given inputs, and random values for the others."""
        values, _ = random_inputs(self.program, self.dims, self.given, module.run)
        report_random(values, self.given)
        return values


def at_sizes(sized: Program, file: str, *settings: list[str] | None) -> tuple[Program, Dims]:
    """Returns the program that a call at the sizes of --dim would compile, and those of its dims that they settle.

    `sized` is the file's program with those dims fixed.
    """
    types, dims, params = settings
    (program,) = programs(file, types, None, params)
    given = opt.pairs("--dim", dims)
    known = {dim: opt.literal(given[dim.name]) for dim in program.dims if dim.name in given}
    return (sized, {}) if _is_unusual(program, known) else (program, known)


def workload(file: str, inputs: list[str] | None, *settings: list[str] | None) -> Workload:
    types, dims, params = settings
    (program,) = programs(file, types, None, params)
    counted = {size.dim.name for size in data_sizes(program)}
    counts = {name: opt.literal(value) for name, value in opt.pairs("--dim", dims).items() if name in counted}
    dims = [pair for pair in dims or () if pair.partition("=")[0].strip() not in counted]
    ((sized, given, known),) = with_inputs(file, inputs, types, dims, params)
    sizes = complete_dims(sized, known, typical_dims(sized, known), random.Random(0))
    shapes = [tuple(ix.evaluate(size, sizes) for size in stage.shape) for stage in sized.inputs]
    if _is_unusual(program, known_dims([x.shape for x in program.inputs], [list(map(ix.index, x)) for x in shapes])):
        program = sized
    bound = {dim.name: size for dim, size in Binder(program).bind(shapes).items()}
    return Workload(program, checked_dims(program, bound | counts), given)
