"""Describes a compiled program to its user."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from texpr.codegen import loop, tile_text
from texpr.codegen.tile import WORKERS
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.ir.index import IndexLike, Var
from texpr.ir.program import Program
from texpr.ir.text import Printer, program_text
from texpr.runtime.artifact import Artifact
from texpr.runtime.backend import Backend, Generated
from texpr.schedule.conditions import Condition, in_words, never_holds, still_open
from texpr.schedule.library import Product
from texpr.schedule.library_calls import advice
from texpr.schedule.steps import KernelCall, Step, Variant

LEVELS = ("formulas", "fused", "tile", "pipelined", "loop", "source")


@dataclass(frozen=True)
class KernelInfo:
    name: str  # in the generated source; equal kernels share one
    stages: tuple[str, ...]  # the user's stages that it computes
    plan: str


def stage_names(backend: Generated, launch: KernelCall) -> tuple[str, ...]:
    fused = backend.schedule.graph.fused
    return tuple(dict.fromkeys(name for stage in launch.stages for name in (*fused.get(stage.name, ()), stage.name)))


def _info(backend: Generated, launch: KernelCall) -> KernelInfo:
    kernel = launch.kernel
    plan = kernel.describe() if isinstance(kernel, Product) else kernel.notes[-1].removeprefix("plan: ")
    return KernelInfo(kernel.name, stage_names(backend, launch), plan)


def kernels(artifact: Artifact, dims: Mapping[Var, int] | None = None) -> list[KernelInfo]:
    """Returns the launches of the first variant of each step that can run at these sizes. A loop's stand once."""
    found = []
    for backend in (part.backend for part in artifact.parts):
        if isinstance(backend, Generated):
            found += [_info(backend, call) for _, ways in _open_steps(backend, dims) for call in ways[0].launches]
    return found


def _open_steps(backend: Generated, dims: Mapping[Var, int] | None) -> list[tuple[Step, list[Variant]]]:
    """Returns the steps that can run where some dims are known, each with such variants."""
    known = _known(backend, dims)
    return [
        (step, _possible(step, known))
        for step in backend.schedule.steps
        if not any(never_holds(ix.substitute(loop.margin, known), ()) for loop in step.within)
    ]


def _possible(step: Step, known: Mapping[Var, int]) -> list[Variant]:
    """Returns the variants that can run where some dims are known, with just the conditions that are still open."""
    found = []
    for variant in step.variants:
        conditions = [Condition(ix.substitute(margin, known), why) for margin, why in variant.conditions]
        conditions = still_open(conditions, ()) if known else conditions
        if not any(never_holds(condition.margin, ()) for condition in conditions):
            found.append(Variant(tuple(conditions), variant.launches))
        if not conditions:
            break
    return found


def _counted(number: int | str, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def _heading(variant: Variant) -> list[str]:
    reasons: dict[str, list[str]] = {}
    for margin, why in variant.conditions:
        reasons.setdefault(why, []).append(in_words(margin, "and" if len(variant.conditions) > 1 else ""))
    parts = [f"{' and '.join(dict.fromkeys(tests))}, where {why}" for why, tests in reasons.items()]
    return [f"{'and ' if number else 'when '}{part}" for number, part in enumerate(parts)] or ["otherwise"]


def _step(backend: Generated, number: int, step: Step, variants: Sequence[Variant]) -> Iterator[str]:
    text, label = Printer(), f"{number}. "
    indent = " " * len(label)
    inner = indent + "  " * (len(variants) > 1)
    if repeats := [f"{loop.counter} < {loop.extent}" for loop in step.within if loop.counter]:
        unless = "" if all(loop.margin is ix.ZERO for loop in step.within) else ", unless one kernel runs the loop"
        yield f"{label}for each {' and '.join(repeats)}{unless}:"
        label = indent
    if step.collective:
        yield label + text.definition(step.collective)
    for variant in variants:
        if len(variants) > 1:
            first, *others = _heading(variant)
            start = label if variant is variants[0] else indent + "else " * bool(variant.conditions)
            yield f"\n{indent}".join([start + first, *others]) + ":"
        if len(variants) > 1 and not variant.launches and not step.collective:
            yield f"{inner}the host repeats the steps that follow"
        for position, launch in enumerate(variant.launches):
            info = _info(backend, launch)
            yield (inner if len(variants) > 1 or position else label) + info.name
            definitions = map(text.definition, launch.stages) if variant is variants[0] else ()
            remarks = [] if isinstance(launch.kernel, Product) else backend.remarks(launch.kernel)
            notes = [*definitions, *launch.reasons, info.plan, *remarks]
            yield from (f"{inner}  {line}" for line in (f"computes {', '.join(info.stages)}", *notes))


def _memory(backend: Generated, known: Mapping[Var, int]) -> Iterator[str]:
    host = backend.host
    weights = sum(weight.dtype.size * (ix.product(weight.shape).const or 0) for weight in host.weights)
    yield f"weights: {weights:,} bytes in {len(host.weights)} tensors"
    values = dict[Var, IndexLike](known)
    for let in host.interface.sizes:
        value = ix.substitute(let.value, values)
        values[let.var] = let.var if value.const is None else value
    # A slot's size has a factor that is 1 where the variant that needs it runs, and otherwise 0.
    values = {var: value if ix.index(value).const is not None else 1 for var, value in values.items()}
    slots = [size for slot in host.slots if (size := ix.substitute(slot, values)) is not ix.ZERO]
    yield f"arena: {_counted(len(slots), 'slot')} for the tensors that pass between kernels"
    yield from (f"  {size.const:,} bytes" if size.const else f"  up to {size} bytes" for size in slots)


def _known(backend: Generated, dims: Mapping[Var, int] | None) -> dict[Var, int]:
    return {} if dims is None else {**dims, WORKERS: backend.workers}


def explain(artifact: Artifact, dims: Mapping[Var, int] | None = None) -> str:
    """With some or all of the `dims`, it shows just what can run at those sizes."""
    parts = (_explained(part.program, part.backend, dims) for part in artifact.parts)
    return "\n\n".join(filter(None, [artifact.outline, *parts]))


def _explained(program: Program, backend: Backend, dims: Mapping[Var, int] | None) -> str:
    if not isinstance(backend, Generated):
        return f"{program.name} is interpreted by NumPy, stage by stage:\n{program_text(program)}"
    schedule, known = backend.schedule, _known(backend, dims)
    steps = _open_steps(backend, dims)
    counts = [[len(variant.launches) for variant in variants] for _, variants in steps]
    fewest, most = (sum(map(end, counts)) for end in (min, max))
    distinct = {launch.kernel for _, variants in steps for variant in variants for launch in variant.launches}
    launches = _counted(most if fewest == most else f"{fewest} to {most}", "launch")
    launches += ", some of them repeated," * any(step.within for step, _ in steps)
    sizes = f" with {', '.join(f'{dim} = {size}' for dim, size in dims.items())}" if dims else ""
    lines = [f"{program.name} on {schedule.machine.name}{sizes}: {launches} of {_counted(len(distinct), 'kernel')}"]
    lines += [f"requires {guard.reason}" for guard in program.guards]
    for number, (step, variants) in enumerate(steps, 1):
        lines += ["", *_step(backend, number, step, variants)]
    hints = [f"\nhint: {text}" for text in advice(schedule, dims or {})]
    return "\n".join([*lines, "", *_memory(backend, known), *hints])


def level(program: Program, artifact: Artifact, name: str) -> str:
    """Returns the program at one level of the compiler."""
    if name not in LEVELS:
        raise InvalidValue(f"there is no level {name!r}; the levels are {', '.join(LEVELS)}")
    if name == "formulas":
        return program_text(program)
    return "\n\n".join(_level(part.backend, name) for part in artifact.parts)


def _level(backend: Backend, name: str) -> str:
    if name == "source":
        return backend.source
    if not isinstance(backend, Generated):
        raise InvalidValue(f"the reference target has no {name} level")
    if name == "fused":
        return program_text(backend.schedule.graph.program)
    if name == "tile":
        return "\n\n".join(tile_text.show(kernel.as_tiled or kernel) for kernel in backend.schedule.kernels)
    if name == "pipelined":
        return "\n\n".join(map(tile_text.show, backend.schedule.kernels))
    return "\n\n".join(map(loop.show, backend.functions))
