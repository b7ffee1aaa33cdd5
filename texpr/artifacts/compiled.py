"""The artifact of one program on one target."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from texpr import forks, pipeline
from texpr.artifacts import txm
from texpr.artifacts.origin import Origin
from texpr.ir import index as ix
from texpr.ir.program import Program
from texpr.runtime.artifact import Artifact, Call, SteadyCall
from texpr.runtime.backend import Backend, Files, Loaded, Runner
from texpr.runtime.calls import Caller
from texpr.runtime.counters import RunCounters
from texpr.schedule.kernels import Planner
from texpr.store.export_folders import write_folders
from texpr.targets.registry import Options


@dataclass(frozen=True)
class Compilation:
    """All that one run of the compiler made."""

    traced: Program  # as the origin gave it
    program: Program  # this rank's share of it, which is all of it unless it is sharded
    backend: Backend


@dataclass(frozen=True)
class Recipe:
    """All that is needed to run the compiler."""

    origin: Origin
    target: str
    options: Options
    planner: Planner | None = None

    def compile(self, traced: Program | None = None) -> Compilation:
        """`traced` is the origin's program, if the caller has it already."""
        traced = traced or self.origin.program()
        program, backend = pipeline.compile_program(traced, self.target, self.options, self.planner)
        ix.forget_proofs()  # they are about this program's variables, and would only hold memory
        return Compilation(traced, program, backend)


class Built(Artifact):
    """An artifact that was made from one recipe."""

    recipe: Recipe

    @abc.abstractmethod
    def exported(self, machines: Sequence[str], glue: Sequence[str]) -> Files:
        """Returns the files that `export` writes."""

    def export(self, folder: Path, machines: Sequence[str], glue: Sequence[str]) -> None:
        write_folders({folder: self.exported(machines, glue)})


class Compiled(Built):
    """Holds a whole compilation, or only what runs. In that case it compiles again to describe or save itself."""

    def __init__(self, recipe: Recipe, program: Program, runner: Runner, whole: Compilation | None = None) -> None:
        self.recipe, self.program, self._kept = recipe, program, whole
        self.caller, self._runner = Caller(program, runner), runner
        self.launcher = runner.launcher
        loaded = runner.snapshot() if isinstance(runner, Backend) else runner
        self.weight_bytes = sum(array.nbytes for array in loaded.weights) if isinstance(loaded, Loaded) else 0

    @staticmethod
    def whole(recipe: Recipe, traced: Program | None = None) -> "Compiled":
        """Runs the compiler, and keeps all that it makes."""
        made = recipe.compile(traced)
        return Compiled(recipe, made.program, made.backend, made)

    @forks.cached_property
    def _compilation(self) -> Compilation:
        return self._kept or self.recipe.compile()

    @property
    def call(self) -> Call:
        return self.caller.run

    def call_like(self, values: Sequence[Any]) -> SteadyCall:
        return self.caller.call_like(values)

    @property
    def backend(self) -> Backend:
        return self._compilation.backend

    @property
    def counters(self) -> RunCounters | None:
        return self._runner.run_counters()

    def exported(self, machines: Sequence[str], glue: Sequence[str]) -> Files:
        self.recipe.origin.check()
        if not machines and not glue:
            return self.backend.exported(self._compilation.program)
        from texpr.artifacts.bundles import bundle  # every start would otherwise pay for importing the exporter

        def compile_for(target: str) -> tuple[Program, Backend]:
            made = replace(self.recipe, target=target, options=replace(self.recipe.options, simulate=False)).compile()
            return made.program, made.backend

        return bundle(self._compilation.program, self.backend, machines, glue, compile_for)

    def save(self, path: Path, native: bool) -> None:
        self.recipe.origin.check()
        backend = self.backend if native else None
        txm.write(self._compilation.traced, self.recipe.target, self.recipe.options, backend, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled.whole, (self.recipe,)
