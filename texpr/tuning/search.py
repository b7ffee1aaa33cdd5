"""Looks for faster plans. Each compile tries one change in every kernel, since kernels are timed apart.

A judge compares each compile with the first: by measuring where there is a device, and otherwise by the cost model.
"""

import abc
import collections
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from texpr.artifacts import txm
from texpr.artifacts.build import compile_whole
from texpr.checks.tolerance import differs
from texpr.errors import InvalidValue
from texpr.flow.parts import needs_host
from texpr.graph.precision import Rules, rules_for
from texpr.ir.dtypes import Array
from texpr.ir.index import Var
from texpr.ir.program import Program
from texpr.pipeline import planner_for
from texpr.runtime.artifact import Artifact
from texpr.runtime.module import Module, artifact_of
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest
from texpr.schedule.plan import UNLIMITED, Plan, check_plan, default_plan
from texpr.targets import registry
from texpr.targets.registry import Options
from texpr.tuning.profile import estimate_at
from texpr.tuning.stopwatch import Stopwatch, parts_called, stopwatch_for

_COMPARISON_SECONDS = 0.25


@dataclass
class Tuned:
    machine: str
    plans: dict[str, Plan] = field(default_factory=dict)  # for each kernel that runs
    speedups: dict[str, float] = field(default_factory=dict)  # for each whose plan changed
    tried: int = 0
    wrong: int = 0  # candidates that were dropped because a result differed

    def add(self, other: "Tuned") -> None:
        self.plans |= other.plans
        self.speedups |= other.speedups
        self.tried, self.wrong = self.tried + other.tried, self.wrong + other.wrong


def _neighbours(plan: Plan, nest: Nest, machine: Machine) -> Iterator[Plan]:
    def scaled(size: int, factor: float) -> int:
        return max(int((size if size < UNLIMITED else 512) * factor), 1)

    changes: list[dict[str, Any]] = []
    for factor in (2, 0.5, 4, 0.25):
        if not nest.contractions:
            changes.append({"grain": scaled(plan.grain, factor**2)})
        for axis in range(len(plan.tiles)) if nest.contractions or factor == 0.25 else ():
            changes.append({"tiles": tuple(scaled(n, factor) if a == axis else n for a, n in enumerate(plan.tiles))})
        if nest.contractions:
            changes.append({"depth": scaled(plan.depth, factor)})
            changes += [{"step": scaled(plan.step, factor)}] * (nest.roles.columns is None)
    changes += [{"block_rows": plan.block_rows - less} for less in (1, 2) if nest.contractions]
    for change in changes:
        try:
            check_plan(candidate := replace(plan, **change), nest, machine)
        except InvalidValue:
            continue
        yield candidate


def _speedups(old: Stopwatch, new: Stopwatch) -> dict[str, float]:
    """By kernel. The two take turns, so that a busy spell slows both."""
    ratios, end, rounds = collections.defaultdict(list), time.perf_counter() + _COMPARISON_SECONDS, 0
    while (rounds := rounds + 1) <= 5 or time.perf_counter() < end:
        before, after = old.by_kernel(), new.by_kernel()
        for name in before.keys() & after.keys():
            ratios[name].append(before[name] / max(after[name], 1e-9))
    return {name: statistics.median(values) for name, values in ratios.items()}


class Judge(abc.ABC):
    """Compares modules that were compiled with other plans to the one that the search starts from."""

    least_gain: float  # that a plan must bring over the best so far
    kernels: list[str]  # the names of those that run

    @abc.abstractmethod
    def speedups(self, candidate: Module) -> dict[str, float] | None:
        """Returns the speed-up of each kernel that both run, or None if the candidate gives a wrong result."""


class ByMeasuring(Judge):
    least_gain = 1.03  # a smaller one may be noise

    def __init__(self, start: Module, inputs: Mapping[str, Any], precision: Rules) -> None:
        self._inputs, self._precision = inputs, precision
        self._start, self._expected = stopwatch_for(start, inputs), self._results(start)
        self.kernels = [launch.kernel.name for launch in self._start.launches]

    def _results(self, module: Module) -> dict[str, Array]:
        """Runs a module on copies, since a call changes any state."""
        return module.run({name: np.array(value) for name, value in self._inputs.items()})

    def speedups(self, candidate: Module) -> dict[str, float] | None:
        if any(differs(x, self._expected[name], self._precision) for name, x in self._results(candidate).items()):
            return None
        # The fastest of many looks faster than it is, so a candidate must win twice.
        watch = stopwatch_for(candidate, self._inputs)
        first, second = _speedups(self._start, watch), _speedups(self._start, watch)
        return {name: min(first[name], second[name]) for name in first}


class ByPredicting(Judge):
    """Runs nothing, so it cannot check any result."""

    least_gain = 1.1  # a search would otherwise follow the model's errors

    def __init__(self, start: Module, dims: Mapping[Var, int]) -> None:
        self._dims = dims
        self._start = self._by_kernel(start)
        self.kernels = list(self._start)

    def _by_kernel(self, module: Module) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        for launch in estimate_at(module, self._dims).launches:
            totals[launch.kernel] += launch.seconds
        return totals

    def speedups(self, candidate: Module) -> dict[str, float]:
        times = self._by_kernel(candidate)
        return {name: self._start[name] / times[name] for name in self._start.keys() & times.keys()}


class Search:
    """Compiles a program with its starting plans, which gives `start`, and then with others."""

    def __init__(self, program: Program, target: str, options: Options) -> None:
        began = time.perf_counter()
        self.program, self._target, self._options = program, target, options
        self.machine = registry.find(target).machine
        # A program that runs in parts has no plans of its own.
        self._given = (
            default_plan if needs_host(program) else planner_for(program, target, txm.without_file(program, options)[1])
        )
        self._nests: dict[str, Nest] = {}
        self._first: dict[str, Plan] = {}
        self.start = self._compiled({})
        self._round_seconds = time.perf_counter() - began

    def _compiled(self, plans: Mapping[str, Plan]) -> Module:
        def planner(nest: Nest, machine: Machine) -> Plan:
            self._nests[nest.name] = nest
            return plans.get(nest.name) or self._first.setdefault(nest.name, self._given(nest, machine))

        return compile_whole(self.program, self._target, self._options, planner)

    def _of_part(self, part: Artifact) -> "Search":
        if part is artifact_of(self.start):
            return self
        options = txm.without_file(self.program, self._options)[1]
        return Search(
            part.program, self._target, replace(options, precision=rules_for(part.program, options.precision))
        )

    def by_predicting(self, dims: Mapping[Var, int]) -> list[tuple["Search", Judge]]:
        """Returns a search for each part of the program, with its judge."""
        searches = ((self._of_part(part), own) for part, own in dict(artifact_of(self.start).parts_at(dims)).items())
        return [(search, ByPredicting(search.start, own)) for search, own in searches]

    def by_measuring(self, inputs: Mapping[str, Any]) -> list[tuple["Search", Judge]]:
        """Returns a search for each part of the program, with its judge."""
        parts = {artifact_of(part): own for part, own in parts_called(self.start, inputs)}
        searches = ((self._of_part(part), own) for part, own in parts.items())
        return [(search, ByMeasuring(search.start, own, self._options.precision)) for search, own in searches]

    def run(self, judge: Judge, budget: float, progress: Callable[[Tuned], None] = lambda _: None) -> Tuned:
        """Starts no round that it does not expect to finish within `budget` seconds, but for the first."""
        end = time.perf_counter() + budget
        planned = (name for name in judge.kernels if name in self._first)  # a call of a library has no plan
        tuned = Tuned(self.machine.name, {name: self._first[name] for name in planned})
        seen = {name: {plan} for name, plan in tuned.plans.items()}
        while not tuned.tried or time.perf_counter() + self._round_seconds < end:
            started, trial = time.perf_counter(), {}
            for name, plan in tuned.plans.items():
                if fresh := [p for p in _neighbours(plan, self._nests[name], self.machine) if p not in seen[name]]:
                    trial[name] = fresh[0]
                    seen[name].add(fresh[0])
            if not trial:
                break
            tuned.tried += len(trial)
            if (speedups := judge.speedups(self._compiled(tuned.plans | trial))) is None:
                tuned.wrong += len(trial)
            else:
                for name in trial.keys() & speedups.keys():
                    if speedups[name] > judge.least_gain * tuned.speedups.get(name, 1):
                        tuned.plans[name], tuned.speedups[name] = trial[name], speedups[name]
            self._round_seconds = time.perf_counter() - started
            progress(tuned)
        return tuned
