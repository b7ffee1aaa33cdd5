"""Times each launch of a module on its device: this host's processor, or a GPU."""

import abc
import collections
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from texpr import ranks
from texpr.ir.dtypes import Array
from texpr.runtime.arguments import Binder
from texpr.runtime.backend import Backend, Generated
from texpr.runtime.calls import Caller, host_input
from texpr.runtime.estimate import launches_at
from texpr.runtime.module import Module, artifact_of
from texpr.targets.cpu import machine
from texpr.targets.cpu.backend import CpuBackend
from texpr.targets.cuda import driver
from texpr.targets.cuda.backend import CudaBackend
from texpr.targets.cuda.timer import Timer


def why_untimed(backend: Backend, simulate: bool = False) -> str | None:
    """Returns why a backend's kernels cannot be timed here, or None if they can."""
    if isinstance(backend, CpuBackend):
        lacks = machine.missing(backend.processor)
    elif not isinstance(backend, CudaBackend):
        return "texpr can time kernels only on cpu and cuda"
    elif simulate or backend.launcher is None:
        return "a simulator's speed says nothing of a card's"
    elif backend.host.interface.exchanges and ranks.count() > 1:
        return "texpr cannot time GPUs that exchange data"
    else:
        lacks = driver.missing(backend.gpu)
    return lacks and f"timing needs {lacks}"


def host_copies(module: Module, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Returns copies of the inputs, which repeated calls are free to change, as NumPy arrays of the declared types."""
    program = artifact_of(module).program
    return {
        stage.name: host_input(program, number, inputs[stage.name]).copy()
        for number, stage in enumerate(program.inputs)
        if stage.name in inputs
    }


class Stopwatch(abc.ABC):
    """Calls a module again and again, on its own copies of some inputs."""

    backend: Generated

    def __init__(self, module: Module, inputs: Mapping[str, Any]) -> None:
        self.module, self.program = module, artifact_of(module).program
        self.inputs = {**inputs, **host_copies(module, inputs)}
        self.outputs = module.run(self.inputs)  # it reports any mistake in the inputs
        self.arguments: list[Array] = [self.inputs[stage.name] for stage in self.program.inputs]
        self.dims = Binder(self.program).bind([array.shape for array in self.arguments])
        self.launches = launches_at(self.backend, self.dims)

    @abc.abstractmethod
    def launch_seconds(self) -> list[float]:
        """Makes a call, and returns the time of each of `launches`."""

    @abc.abstractmethod
    def call_seconds(self) -> float:
        """Returns the time of a whole call whose launches are not watched."""

    def by_kernel(self) -> dict[str, float]:
        """Makes a call, and returns the total time of each kernel."""
        totals: dict[str, float] = collections.defaultdict(float)
        for launch, seconds in zip(self.launches, self.launch_seconds(), strict=True):
            totals[launch.kernel.name] += seconds
        return totals


class CpuStopwatch(Stopwatch):
    """Links the machine code again, with a thread pool that keeps a clock."""

    backend: CpuBackend

    def __init__(self, module: Module, backend: CpuBackend, inputs: Mapping[str, Any]) -> None:
        self.backend, self._times = backend, list[float]()
        super().__init__(module, inputs)
        assert backend.executable is not None
        self._watched = Caller(self.program, backend.executable.watched(self._time))

    def _time(self, launch: Callable[[], None]) -> None:
        start = time.perf_counter()
        launch()
        self._times.append(time.perf_counter() - start)

    def launch_seconds(self) -> list[float]:
        self._times = []
        self._watched.run(self.arguments, {}, True)
        return self._times

    def call_seconds(self) -> float:
        start = time.perf_counter()
        self.module.run(self.inputs)
        return time.perf_counter() - start


class GpuStopwatch(Stopwatch):
    """Reads the GPU's clock through CUDA events. The arrays stay on the GPU, so no time includes a transfer."""

    backend: CudaBackend

    def __init__(self, module: Module, backend: CudaBackend, inputs: Mapping[str, Any]) -> None:
        self.backend = backend
        super().__init__(module, inputs)
        assert backend.launcher is not None
        results = [self.outputs[name] for name in backend.schedule.graph.results]
        self.timer = Timer(backend.launcher, [self.dims[dim] for dim in self.program.dims], [*self.arguments, *results])

    def launch_seconds(self) -> list[float]:
        return self.timer.launch_seconds()

    def call_seconds(self) -> float:
        return self.timer.call_seconds()


def stopwatch_for(module: Module, inputs: Mapping[str, Any]) -> Stopwatch:
    """Returns the stopwatch for a module against which `why_untimed` has nothing."""
    if isinstance(backend := artifact_of(module).backend, CpuBackend):
        return CpuStopwatch(module, backend, inputs)
    assert isinstance(backend, CudaBackend)
    return GpuStopwatch(module, backend, inputs)


def parts_called(module: Module, inputs: Mapping[str, Any]) -> list[tuple[Module, Mapping[str, Any]]]:
    """Returns the parts that a call runs, in order, each with its inputs."""
    artifact = artifact_of(module)
    if not artifact.outline:
        return [(module, inputs)]
    module.run(host_copies(module, inputs))  # it reports any mistake in the inputs
    calls = artifact.parts_called(list(host_copies(module, inputs).values()))
    return [(Module(part), dict(zip((x.name for x in part.program.inputs), values))) for part, values in calls]


def stopwatches_for(module: Module, inputs: Mapping[str, Any]) -> list[Stopwatch]:
    """Returns a stopwatch for each part that a call runs. Calls of one part at equal sizes share theirs."""
    made: dict[Any, Stopwatch] = {}
    found = []
    for part, own in parts_called(module, inputs):
        if (key := (artifact_of(part), *map(np.shape, own.values()))) not in made:
            made[key] = stopwatch_for(part, own)
        found.append(made[key])
    return found
