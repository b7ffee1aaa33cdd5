"""Times each launch of a module, by linking its machine code again with a pool that keeps a clock."""

import collections
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from texpr.codegen.tile import WORKERS
from texpr.errors import Unsupported
from texpr.ir import index as ix
from texpr.runtime.module import Module
from texpr.targets.cpu.backend import CpuBackend


class Stopwatch:
    def __init__(self, module: Module, inputs: Mapping[str, Any]) -> None:
        if not isinstance(backend := module._backend, CpuBackend):
            raise Unsupported("only the cpu target can be timed; a simulator's speed says nothing of a card's")
        self.module, self.backend = module, backend
        self._inputs = {name: np.array(value) for name, value in inputs.items()}
        module.run(self._inputs)  # it reports any mistake in the inputs
        assert backend.executable is not None
        self.threads, self._times = backend.executable.threads, list[float]()
        self._watched = Module(module._program, backend.executable.watched(self._time), lambda: module)
        self.dims = module._binder.bind([self._inputs[name].shape for name in module.inputs])
        self.dims[WORKERS] = self.threads
        for let in backend.host.interface.sizes:
            self.dims[let.var] = ix.evaluate(let.value, self.dims)
        chosen = (
            next(variant for variant in step.variants if ix.evaluate(variant.margin, self.dims) >= 0)
            for step in backend.schedule.steps
        )
        self.launches = [launch for variant in chosen for launch in variant.launches]

    def _time(self, launch: Callable[[], None]) -> None:
        start = time.perf_counter()
        launch()
        self._times.append(time.perf_counter() - start)

    def run(self) -> list[float]:
        """The seconds of each of `launches`."""
        self._times = []
        self._watched.run(self._inputs)
        assert len(self._times) == len(self.launches)
        return self._times

    def by_kernel(self) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        for launch, seconds in zip(self.launches, self.run()):
            totals[launch.kernel.name] += seconds
        return totals
