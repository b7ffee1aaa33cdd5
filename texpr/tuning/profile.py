"""The time of each kernel: measured where there is a device, and predicted where there is none."""

import collections
import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from texpr.checks.draws import random_inputs
from texpr.errors import InvalidType
from texpr.ir.index import Var
from texpr.ir.program import data_sizes
from texpr.runtime.arguments import Binder
from texpr.runtime.backend import Generated
from texpr.runtime.estimate import Estimate, LaunchEstimate, checked_dims, joined, works_at
from texpr.runtime.module import Module, artifact_of
from texpr.schedule.cost.work import Work
from texpr.tuning import roofline
from texpr.tuning.roofline import Roofline
from texpr.tuning.stopwatch import CpuStopwatch, GpuStopwatch, Stopwatch, host_copies, stopwatches_for, why_untimed

_FEWEST_CALLS, _MOST_CALLS = 5, 2000
_TICK = 1e-9  # stands for a time that is too short for the clock


@dataclass(frozen=True)
class LaunchTime:
    """One launch, in a typical call."""

    kernel: str
    stages: tuple[str, ...]
    start: float
    seconds: float


@dataclass(frozen=True)
class KernelTime:
    """The sums over a kernel's launches in one call."""

    name: str
    stages: tuple[str, ...]  # of its first launch
    calls: int
    seconds: float
    measured: bool
    flops: int
    bytes: int
    limit_seconds: float
    predicted_seconds: float  # this and the rest come from the cost model, even where the time is measured
    bound: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Profile:
    """Where the time of a call goes. Printing it gives the report of `texpr profile`."""

    estimate: Estimate
    why_predicted: str | None  # None if it was measured
    device: str  # for a reader: the one that was timed, or the one that the prediction is for
    threads: int  # or an accelerator's cores
    seconds: float  # of a whole call that is not watched
    roofline: Roofline
    kernels: list[KernelTime]  # the slowest first
    launches: list[LaunchTime]  # in order

    @property
    def measured(self) -> bool:
        return self.why_predicted is None

    def __str__(self) -> str:
        from texpr.tuning.reports import table  # which imports this module

        return table(self)


def profile(
    module: Module,
    inputs: Mapping[str, Any] | None = None,
    budget: float = 1.0,
    *,
    dims: Mapping[str, int] | None = None,
) -> Profile:
    """Profiles a call on `inputs`, which lie on the host, or else one on random inputs of the sizes in `dims`.

    It measures for about `budget` seconds if this host can time the module's target, and otherwise predicts.
    """
    program = artifact_of(module).program
    if not isinstance(inputs, Mapping | None) or (inputs is not None and dims is not None):
        raise InvalidType("profile takes either the inputs or dims=, as a dict by name")
    if inputs is None:
        sizes = checked_dims(program, {} if dims is None else dims)
    elif inputs.keys() != module.inputs.keys():
        raise InvalidType(f"{program.name} has the inputs {', '.join(module.inputs)}, not {', '.join(inputs)}")
    else:
        sizes = Binder(program).bind([array.shape for array in host_copies(module, inputs).values()])
    if reason := why_untimed(artifact_of(module).backend):
        return predicted(module, sizes, reason)
    return measured(module, random_inputs(program, sizes, {}, module.run)[0] if inputs is None else inputs, budget)


def estimate_at(module: Module, dims: Mapping[Var, int]) -> Estimate:
    program = artifact_of(module).program
    own = {*program.dims, *(size.dim for size in data_sizes(program))}
    return module.estimate({dim.name: size for dim, size in dims.items() if dim in own})


def predicted(module: Module, dims: Mapping[Var, int], reason: str) -> Profile:
    """Runs and allocates nothing, so the sizes may be far more than this host can hold."""
    estimate, backend = estimate_at(module, dims), artifact_of(module).backend
    assert isinstance(backend, Generated)
    works, rooflines = list[Work](), list[Roofline]()
    for part, own in artifact_of(module).parts_at(dims):
        assert isinstance(part.backend, Generated)
        works += (found := works_at(part.backend, own))
        rooflines.append(roofline.of_the_machine(part.backend, found))
    limits, times = roofline.joined(rooflines), [launch.seconds for launch in estimate.launches]
    kernels = _by_kernel(estimate.launches, works, limits, times, is_measured=False)
    timeline = _timeline(estimate.launches, times)
    return Profile(estimate, reason, estimate.machine, backend.workers, estimate.seconds, limits, kernels, timeline)


def measured(module: Module, inputs: Mapping[str, Any], budget: float = 1.0) -> Profile:
    """Each time is a median over the calls that fit in `budget` seconds. A program's parts are timed one by one."""
    watches, watched, whole = stopwatches_for(module, inputs), [], list[float]()
    end = time.perf_counter() + budget
    while len(whole) < _FEWEST_CALLS or (time.perf_counter() < end and len(whole) < _MOST_CALLS):
        watched.append([seconds for watch in watches for seconds in watch.launch_seconds()])
        whole.append(sum(watch.call_seconds() for watch in watches))
    times = [max(statistics.median(each), _TICK) for each in zip(*watched)]
    dims = {dim: size for watch in watches for dim, size in watch.dims.items()}
    parts = {watch: estimate_at(watch.module, watch.dims) for watch in watches}
    estimate = joined(artifact_of(module).program.name, dims, [parts[watch] for watch in watches])
    works = {watch: works_at(watch.backend, watch.dims) for watch in parts}
    devices = {watch: _device(watch, own) for watch, own in works.items()}
    limits = roofline.joined([devices[watch][1] for watch in watches])
    every = [work for watch in watches for work in works[watch]]
    kernels = _by_kernel(estimate.launches, every, limits, times, is_measured=True)
    device, workers, timeline = devices[watches[0]][0], watches[0].backend.workers, _timeline(estimate.launches, times)
    return Profile(estimate, None, device, workers, statistics.median(whole), limits, kernels, timeline)


def _device(watch: Stopwatch, works: Sequence[Work]) -> tuple[str, Roofline]:
    """Returns the name of the device that was timed, and its roofline."""
    if isinstance(watch, GpuStopwatch):
        return watch.timer.card, roofline.of_the_machine(watch.backend, works, watch.timer.bandwidth())
    assert isinstance(watch, CpuStopwatch)
    threads = watch.backend.workers
    return f"{threads} thread{'s' * (threads > 1)}", roofline.of_this_host(watch.backend, watch.launches, works)


def _timeline(launches: Sequence[LaunchEstimate], times: Sequence[float]) -> list[LaunchTime]:
    starts = itertools.accumulate(times, initial=0.0)
    return [LaunchTime(launch.kernel, launch.stages, *span) for launch, span in zip(launches, zip(starts, times))]


def _by_kernel(
    launches: Sequence[LaunchEstimate],
    works: Sequence[Work],
    limits: Roofline,
    times: Sequence[float],
    is_measured: bool,
) -> list[KernelTime]:
    firsts, figures = dict[str, LaunchEstimate](), collections.defaultdict(list)
    for launch, work, least, seconds in zip(launches, works, limits.seconds, times, strict=True):
        firsts.setdefault(launch.kernel, launch)
        figures[launch.kernel].append((seconds, work.flops, sum(work.bytes.values()), least, launch.seconds))
    rows = []
    for name, first in firsts.items():
        seconds, flops, size, least, expected = map(sum, zip(*figures[name]))
        count = len(figures[name])
        rows.append(
            KernelTime(
                name, first.stages, count, seconds, is_measured, flops, size, least, expected, first.bound, first.notes
            )
        )
    return sorted(rows, key=lambda row: -row.seconds)
