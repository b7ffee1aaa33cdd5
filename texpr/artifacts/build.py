"""Gets a program ready to run. This is the one place that decides when a snapshot is used, and when one is cached."""

from collections.abc import Iterable

from texpr import progress
from texpr.artifacts import snapshot, txm
from texpr.artifacts.compiled import Compiled, Recipe
from texpr.artifacts.origin import Origin, Traced
from texpr.artifacts.routed import Routed
from texpr.flow.parts import needs_host
from texpr.ir.dtypes import Array
from texpr.ir.expr import Stage
from texpr.ir.program import Constant, Program
from texpr.runtime.artifact import Artifact
from texpr.runtime.backend import Generated
from texpr.runtime.buffers import address
from texpr.runtime.module import Module, artifact_of
from texpr.schedule.kernels import Planner
from texpr.store import cache
from texpr.targets.registry import Options

_SPARE_BYTES = 16 << 20


@progress.doing("compiling")
def compile_whole(program: Program, target: str, options: Options, planner: Planner | None = None) -> Module:
    """Always runs the compiler. The module keeps all that it made."""
    program, options = txm.without_file(program, options)
    recipe = Recipe(Traced(program), target, options, planner)
    return Module(Routed(recipe, program, _whole_part) if needs_host(program) else Compiled.whole(recipe))


def _whole_part(program: Program, target: str, options: Options) -> Artifact:
    return artifact_of(compile_whole(program, target, options))


def _part(program: Program, target: str, options: Options) -> Artifact:
    return artifact_of(build(program, target, options))


def build(program: Program, target: str, options: Options) -> Module:
    """Starts from a snapshot if there is one that fits: in the program's own file, or in the cache."""
    shortcut = program.shortcut if isinstance(program, txm.SavedProgram) else None
    program, options = txm.without_file(program, options)
    if shortcut is None or shortcut.key != snapshot.key(target, options):
        return build_from(Traced(program), target, options)
    recipe = Recipe(Traced(program), target, options)
    return Module(Compiled(recipe, *snapshot.restore(shortcut.snapshot, target, options, shortcut.lent)))


@progress.doing("compiling")
def build_from(origin: Origin, target: str, options: Options) -> Module:
    """Starts from the cache, without asking for the program. Failing that, compiles it and caches a snapshot."""
    recipe, machine_key = Recipe(origin, target, options), snapshot.key(target, options)
    identity = None if machine_key is None else origin.identity()
    key = f"snapshot {identity and identity.key} {machine_key}"
    if identity and (found := cache.load(key)) is not None:
        return Module(Compiled(recipe, *snapshot.restore(found, target, options, identity.lent)))
    if needs_host(program := _traced(origin)):
        return Module(Routed(recipe, program, _part))
    whole = Compiled.whole(recipe, program)
    if (
        identity
        and origin.is_self_contained()
        and (taken := snapshot.take(whole.program, whole.backend, identity.lent))
    ):
        cache.store(key, taken)
    return Module(_lightened(whole))


@progress.doing("reading the formulas")
def _traced(origin: Origin) -> Program:
    return origin.program()


def _lightened(whole: Compiled) -> Compiled:
    """Keeps only what runs, if the compiler holds a second form of many weights, as it does after quantising them."""
    if not isinstance(backend := whole.backend, Generated) or (runner := backend.snapshot()) is None:
        return whole
    needed = set(map(address, _weights((*whole.program.stages, *backend.host.weights))))
    made = _weights(backend.schedule.graph.program.stages)
    spare = sum(array.nbytes for array in made if address(array) not in needed)
    return Compiled(whole.recipe, whole.program, runner) if spare > _SPARE_BYTES else whole


def _weights(stages: Iterable[Stage]) -> list[Array]:
    return [stage.array for stage in stages if isinstance(stage, Constant)]
