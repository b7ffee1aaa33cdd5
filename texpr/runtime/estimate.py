"""Predicts what a compiled program costs at given sizes, without running it."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from texpr.codegen.tile import WORKERS, Kernel
from texpr.errors import InvalidType, InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.index import Var
from texpr.ir.program import Program, data_sizes
from texpr.runtime.arguments import Binder
from texpr.runtime.artifact import Artifact
from texpr.runtime.backend import Backend, Generated
from texpr.runtime.report import stage_names
from texpr.schedule.cost.counting import description_of
from texpr.schedule.cost.notes import notes_on
from texpr.schedule.cost.timing import THOROUGH, predict
from texpr.schedule.cost.work import Work, least_seconds, works_of
from texpr.schedule.library import Product
from texpr.schedule.library_calls import advice
from texpr.schedule.machine import Dispatch
from texpr.schedule.steps import KernelCall, Step

_NAMES_WIDTH = 72


@dataclass(frozen=True)
class LaunchEstimate:
    """The prediction for one launch of a kernel."""

    kernel: str
    stages: tuple[str, ...]  # the user's stages that it computes
    seconds: float
    bound: str  # what limits it most
    tasks: int
    global_bytes: int  # those that its cores ask for, whether or not a cache serves them
    transfers: int
    multiply_adds: int  # in the matrix unit
    notes: tuple[str, ...]  # what fell off the fast path, and why


def _seconds(launches: Sequence[LaunchEstimate]) -> float:
    return sum((launch.seconds for launch in launches), 0.0)


@dataclass(frozen=True)
class Estimate:
    """The prediction for one call. It leaves out the host's time, and copies to and from the card."""

    program: str
    machine: str
    basis: str  # the card that the rates describe, and where they come from
    dims: dict[str, int]
    launches: tuple[LaunchEstimate, ...]  # in order
    least_seconds: float  # the least that the hardware allows for the formulas
    collectives: int = 0  # how many there are; their time is left out
    advice: tuple[str, ...] = ()  # on the program as a whole

    @property
    def seconds(self) -> float:
        return _seconds(self.launches)

    @property
    def global_bytes(self) -> int:
        return sum(launch.global_bytes for launch in self.launches)

    @property
    def transfers(self) -> int:
        return sum(launch.transfers for launch in self.launches)

    @property
    def multiply_adds(self) -> int:
        return sum(launch.multiply_adds for launch in self.launches)

    @property
    def notes(self) -> list[str]:
        """The notes on the kernels that take at least a hundredth of the time, the slowest first."""
        groups = sorted(self._by_kernel(), key=lambda group: -_seconds(group))
        least = self.seconds / 100
        slow = (group[0] for group in groups if _seconds(group) >= least)
        found = [f"{launch.kernel}: {note}" for launch in slow for note in launch.notes]
        return [*self.advice, *found, *["the time of collectives is left out"] * bool(self.collectives)]

    def _by_kernel(self) -> list[list[LaunchEstimate]]:
        groups: dict[str, list[LaunchEstimate]] = {}
        for launch in self.launches:
            groups.setdefault(launch.kernel, []).append(launch)
        return list(groups.values())

    @property
    def title(self) -> str:
        sizes = f" with {', '.join(f'{name} = {size}' for name, size in self.dims.items())}" if self.dims else ""
        return f"{self.program} on {self.machine}{sizes}"

    def __str__(self) -> str:
        """Each line with a figure says that it is predicted, so that none can be quoted as a measurement."""
        rows = [["", "time", "calls", "tasks", "global bytes", "bound by", "kernel", "computes"]]
        for group in self._by_kernel():
            first, time = group[0], duration(_seconds(group))
            figures = (f"{n:,}" for n in (len(group), first.tasks, sum(launch.global_bytes for launch in group)))
            rows.append(["predicted", time, *figures, first.bound, first.kernel, stage_list(first.stages)])
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join(map("{:{}{}}".format, row, "<>>>><<<", widths)).rstrip() for row in rows]
        count = len(self.launches)
        lines = [
            f"{self.title}: predicted, not measured",
            f"For {self.basis}.",
            "",
            *table,
            "",
            f"Predicted: {duration(self.seconds)} in {count} launch{'es' * (count != 1)}. "
            f"The hardware allows no less than {duration(self.least_seconds)}.",
        ]
        return "\n".join([*lines, *(f"Predicted: {note}" for note in self.notes)])


def stage_list(stages: Sequence[str]) -> str:
    """Returns the names of a kernel's stages, or as many of the last ones as fit in a table."""
    text = ", ".join(stages)
    return text if len(text) <= _NAMES_WIDTH else f"...{text[3 - _NAMES_WIDTH :]}"


def duration(seconds: float) -> str:
    """Returns a time with about three significant digits."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    value = seconds * scale
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def checked_dims(program: Program, given: Any) -> dict[Var, int]:
    """Returns a user's sizes by dim, or raises what a call with such sizes would. They may name sizes from data."""
    if not isinstance(given, Mapping):
        raise InvalidType(f"{program.name} takes its dims as a dict by name, not {type(given).__name__}")
    sizes, names = {str(name): size for name, size in given.items()}, [dim.name for dim in program.dims]
    counted = {size.dim.name: size.dim for size in data_sizes(program)}
    problems = [f"has no dim {name!r}" for name in sizes if name not in names and name not in counted]
    problems += [f"needs a size for {name}" for name in names if name not in sizes]
    if problems:
        known = f"its symbolic dims are {', '.join(names)}" if names else "all its sizes are fixed"
        raise InvalidValue(f"{program.name} {' and '.join(problems)}; {known}")
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise InvalidType(f"{program.name}: {name} must be an integer, not {size!r}")
        if int(size) < 0:
            raise InvalidValue(f"{program.name}: {name} must be at least 0, not {size}")
    dims = {dim: int(sizes[dim.name]) for dim in program.dims}
    shapes = [tuple(ix.evaluate(extent, dims) for extent in stage.shape) for stage in program.inputs]
    for stage, shape in zip(program.inputs, shapes):
        if min(shape, default=0) < 0:
            raise InvalidValue(f"{program.name}: with these dims, {stage.name} would have the shape {shape}")
    return Binder(program).bind(shapes) | {dim: int(sizes[n]) for n, dim in counted.items() if n in sizes}


def launches_at(backend: Generated, dims: Mapping[Var, int]) -> list[KernelCall]:
    """Returns the launches that a call makes, in order."""
    values = {**dims, WORKERS: backend.workers}
    for let in backend.host.interface.sizes:
        values[let.var] = ix.evaluate(let.value, values)
    skips_empty = backend.schedule.machine.dispatch is Dispatch.GRID

    def runs(kernel: Kernel | Product) -> bool:
        if isinstance(kernel, Product):
            return ix.evaluate(kernel.results, values) > 0
        return not skips_empty or ix.evaluate(kernel.task.size, values) > 0

    def launches_of(steps: Iterable[Step], depth: int) -> list[KernelCall]:
        found = []
        for around, run in itertools.groupby(steps, lambda step: step.within[depth : depth + 1]):
            if not around:
                chosen = (next(v for v in step.variants if ix.evaluate(v.margin, values) >= 0) for step in run)
                found += [launch for variant in chosen for launch in variant.launches if runs(launch.kernel)]
            elif ix.evaluate(around[0].margin, values) >= 0:
                found += launches_of(run, depth + 1) * ix.evaluate(around[0].extent, values)
        return found

    return launches_of(backend.schedule.steps, 0)


def with_steps(backend: Generated, dims: Mapping[Var, int]) -> dict[Var, int]:
    """Returns the dims, and the middle step of each loop of the host, which stands for all of its steps."""
    loops = (loop for step in backend.schedule.steps for loop in step.within)
    return {**dims, **{loop.counter: ix.evaluate(loop.extent, dims) // 2 for loop in loops if loop.counter}}


def works_at(backend: Generated, dims: Mapping[Var, int]) -> list[Work]:
    """Returns the work of each launch that a call makes."""
    return works_of(launches_at(backend, dims), backend.schedule.graph, with_steps(backend, dims))


def estimate(artifact: Artifact, given: Any) -> Estimate:
    dims = checked_dims(artifact.program, given)
    known: dict[tuple[Artifact, tuple[int, ...]], Estimate] = {}
    parts = []
    for part, own in artifact.parts_at(dims):
        if (key := (part, tuple(own[dim] for dim in part.program.dims))) not in known:
            known[key] = _of_part(part.program, part.backend, dict(zip(part.program.dims, key[1])))
        parts.append(known[key])
    return joined(artifact.program.name, dims, parts)


def joined(program: str, dims: Mapping[Var, int], parts: Sequence[Estimate]) -> Estimate:
    """Returns the estimate of some parts that run in turn."""
    return replace(
        parts[0],
        program=program,
        dims={dim.name: size for dim, size in dims.items()},
        launches=tuple(launch for part in parts for launch in part.launches),
        least_seconds=sum(part.least_seconds for part in parts),
        collectives=sum(part.collectives for part in parts),
        advice=tuple(dict.fromkeys(text for part in parts for text in part.advice)),
    )


def _of_part(program: Program, backend: Backend, dims: Mapping[Var, int]) -> Estimate:
    if not isinstance(backend, Generated):
        raise Unsupported("the reference has no machine to estimate for; choose cpu, cuda, bang or xpu")
    graph, machine = backend.schedule.graph, backend.schedule.machine
    rates, _ = description_of(machine)
    functions = {function.name: function for function in backend.functions if function.kind == "kernel"}
    known: dict[Kernel | Product, LaunchEstimate] = {}
    launches, works, values = [], works_at(backend, dims), {**with_steps(backend, dims), WORKERS: backend.workers}
    for launch, work in zip(launches_at(backend, dims), works):
        if isinstance(kernel := launch.kernel, Product):
            cost = kernel.cost(rates, dims)
            known[kernel] = LaunchEstimate(
                kernel.name, (), cost.seconds, cost.bound, 1, cost.global_bytes, 0, cost.multiply_adds, ()
            )
        elif kernel not in known:
            found = predict(kernel, functions[kernel.name], machine, values, THOROUGH)
            known[kernel] = LaunchEstimate(
                kernel.name,
                (),
                float(found.seconds[0]),
                found.bounds[0],
                int(found.counts.tasks[0]),
                round(found.global_bytes[0]),
                round(found.transfers[0]),
                round(found.multiply_adds[0]),
                tuple(notes_on(found, machine, work, backend.remarks(kernel))),
            )
        launches.append(replace(known[kernel], stages=stage_names(backend, launch)))
    return Estimate(
        program.name,
        machine.name,
        f"{rates.card}, with {rates.basis.value}",
        {dim.name: dims[dim] for dim in program.dims},
        tuple(launches),
        least_seconds(graph, works, machine, backend.workers),
        sum(step.collective is not None for step in backend.schedule.steps),
        tuple(advice(backend.schedule, dims)),
    )
