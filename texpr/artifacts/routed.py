"""The artifact of a program that has sizes from data, or loops that the host must steer. It runs in parts."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from texpr.artifacts import txm
from texpr.artifacts.compiled import Built, Recipe
from texpr.errors import InvalidValue
from texpr.flow.parts import HostRounds, Part, Route, route_of
from texpr.flow.routes import parts_at, route_text
from texpr.graph.precision import check_patterns, rules_for
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.expr import Stage
from texpr.ir.index import Var
from texpr.ir.program import Guard, Program
from texpr.ir.text import identifier
from texpr.runtime.arguments import Binder, shapes_of
from texpr.runtime.artifact import Artifact, Call
from texpr.runtime.backend import Backend, Files
from texpr.runtime.counters import RunCounters
from texpr.targets.registry import Options

Build = Callable[[Program, str, Options], Artifact]
_MOST_REMEMBERED = 4096


class _Run:
    """One call. `dims` gains each size from data as it becomes known."""

    def __init__(self, routed: "Routed", dims: dict[Var, int], check: bool) -> None:
        self.routed, self.dims, self.check = routed, dims, check
        self.counted: list[RunCounters] = []
        self.calls: list[tuple[Artifact, Sequence[Any]]] | None = None  # the parts that ran, if someone asks

    def route(self, route: Route, inputs: Sequence[Any], out: Mapping[str, Any]) -> Sequence[Any]:
        values: dict[Stage, Any] = dict(zip(route.program.inputs, inputs))
        self.routed.check_guards(route.guards, self.dims)
        for leg in route.legs:
            arrays = [values[stage] for stage in leg.reads]
            if isinstance(leg, HostRounds):
                values.update(self._rounds(leg, arrays))
                self.routed.check_guards(leg.guards, self.dims)
            else:
                results = self._part(leg, arrays, out if leg is route.legs[-1] else {})
                values.update(zip(leg.writes, results))
        return results[: len(route.program.outputs)]

    def _part(self, part: Part, arrays: list[Any], out: Mapping[str, Any]) -> list[Any]:
        artifact, dims, counted = self.routed.artifacts[part.program], self.dims, {size.dim for size in part.sizes}
        arrays += [np.empty((0, dims[dim]), np.uint8) for dim in part.given]
        shapes = dict(zip(part.program.outputs, (stage.shape for stage in part.writes)))
        trimmed = {name for name, shape in shapes.items() if any(not counted.isdisjoint(size.free) for size in shape)}
        if self.calls is not None:
            self.calls.append((artifact, [np.array(array) for array in arrays]))
        found = artifact.call(arrays, {name: array for name, array in out.items() if name not in trimmed}, self.check)
        self.counted += filter(None, [artifact.counters])
        for size, count in zip(part.sizes, found[len(found) - len(part.sizes) :]):
            dims[size.dim] = size.checked(int(count), self.routed.program.name, dims)
        self.routed.check_guards(part.guards, dims)
        return [
            self._trimmed(name, array, [ix.evaluate(size, dims) for size in shapes[name]], out)
            if name in trimmed
            else array
            for name, array in zip(shapes, found)
        ]

    def _trimmed(self, name: str, array: Any, shape: list[int], out: Mapping[str, Any]) -> Any:
        view = array[tuple(slice(size) for size in shape)]
        if name not in out:
            return view.copy() if hasattr(view, "copy") else view.contiguous()
        if (given := tuple(out[name].shape)) != tuple(shape) or out[name].dtype != view.dtype:
            wanted = f"{view.dtype} of shape {tuple(shape)}, but its buffer is {out[name].dtype} of shape {given}"
            raise InvalidValue(f"{self.routed.program.name}: with this data, the output {name} is {wanted}")
        out[name][...] = view
        return out[name]

    def _rounds(self, rounds: HostRounds, arrays: list[Any]) -> dict[Stage, Any]:
        loop, dims, step = rounds.loop, self.dims, 0
        kept: list[Sequence[Any]] = []
        while bool(arrays[0]) if loop.stops else step < ix.evaluate(loop.extent, dims):
            dims[loop.step] = step
            for state, array in zip(loop.body.inputs[: loop.states], arrays):
                dims.update((x.var, size) for x, size in zip(state.shape, np.shape(array)) if x.var in loop.varying)
            results = self.route(rounds.body, arrays, {})
            arrays[: loop.states] = results[: loop.states]
            kept.append(results[loop.states :])
            step += 1
        if loop.stops and loop.extent.var is not None:
            dims[loop.extent.var] = step
        values: dict[Stage, Any] = {}
        for outcome in rounds.outcomes:
            if outcome.number < loop.states:
                values[outcome] = arrays[outcome.number]
                pairs = zip(outcome.shape, loop.body.inputs[outcome.number].shape, np.shape(values[outcome]))
                dims.update((x.var, size) for x, inner, size in pairs if x.var and inner.var in loop.varying)
            elif kept:
                parts = [each[outcome.number - loop.states] for each in kept]
                values[outcome] = sys.modules[type(parts[0]).__module__.partition(".")[0]].stack(parts)
            else:
                values[outcome] = np.empty([ix.evaluate(size, dims) for size in outcome.shape], outcome.dtype.numpy)
        return values


class Routed(Built):
    def __init__(self, recipe: Recipe, program: Program, build: Build) -> None:
        self.recipe, self.program, self._build, options = recipe, program, build, recipe.options
        check_patterns(program, options.precision)
        self.route = route_of(program, keeps_counts=recipe.target != "reference")
        self.artifacts = {
            each: build(each, recipe.target, replace(options, precision=rules_for(each, options.precision)))
            for each in (part.program for part in self.route.parts())
        }
        self.weight_bytes = sum(artifact.weight_bytes for artifact in self.artifacts.values())
        self.launcher = next(iter(self.artifacts.values())).launcher
        self._binder, self._bound = Binder(program), dict[Any, dict[Var, int]]()
        self._passed: set[tuple[Guard, tuple[int, ...]]] = set()
        self._counted: list[RunCounters] = []

    @property
    def call(self) -> Call:
        return self._run

    def _run(self, values: Sequence[Any], out: Mapping[str, Any], check: bool) -> Sequence[Any]:
        run = self._started(values, check)
        self._counted = run.counted
        return run.route(self.route, values, out)

    def _started(self, values: Sequence[Any], check: bool) -> _Run:
        if (dims := self._bound.get(shapes := shapes_of(self.program, values))) is None:
            if len(self._bound) >= _MOST_REMEMBERED:
                self._bound.clear()
            dims = self._bound[shapes] = self._binder.bind(shapes)
        return _Run(self, dict(dims), check)

    def parts_called(self, values: Sequence[Any]) -> list[tuple[Artifact, Sequence[Any]]]:
        run = self._started(values, True)
        run.calls = []
        run.route(self.route, values, {})
        return run.calls

    def parts_at(self, dims: Mapping[Var, int]) -> list[tuple[Artifact, Mapping[Var, int]]]:
        return [(self.artifacts[part], sizes) for part, sizes in parts_at(self.route, dict(dims))]

    def check_guards(self, guards: Iterable[Guard], dims: Mapping[Var, int]) -> None:
        for guard in guards:
            if (key := (guard, tuple(map(dims.__getitem__, guard.condition.free)))) not in self._passed:
                if not reference.holds(guard.condition, dims):
                    raise guard.failure(self.program.name, dims)
                if len(self._passed) >= _MOST_REMEMBERED:
                    self._passed.clear()
                self._passed.add(key)

    @property
    def backend(self) -> Backend:
        return self.parts[-1].backend

    @property
    def parts(self) -> list[Artifact]:
        return list(self.artifacts.values())

    @property
    def outline(self) -> str:
        return route_text(self.route)

    @property
    def counters(self) -> RunCounters | None:
        return RunCounters(*map(sum, zip(*map(astuple, self._counted)))) if self._counted else None

    def exported(self, machines: Sequence[str], glue: Sequence[str]) -> Files:
        """Each part has a folder of its own, and a text says how a caller strings them together."""
        self.recipe.origin.check()
        files: dict[str, Sequence[bytes | memoryview]] = {"README.txt": [f"{self.outline}\n".encode()]}
        for program, part in self.artifacts.items():
            assert isinstance(part, Built)
            own = part.exported(machines, glue)
            files |= {f"{identifier(program.name)}/{name}": pieces for name, pieces in own.items()}
        return files

    def save(self, path: Path, native: bool) -> None:
        """The file has no machine code: each part is found in the cache, or compiled again."""
        self.recipe.origin.check()
        txm.write(self.program, self.recipe.target, self.recipe.options, None, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Routed, (self.recipe, self.program, self._build)
