"""The bang target: generates BANG C, and runs it under the simulator."""

import functools
from collections.abc import Sequence

import numpy as np

from texpr.codegen.loop import Function
from texpr.codegen.tile import Kernel
from texpr.errors import Unavailable, Unsupported
from texpr.ir.dtypes import Array
from texpr.runtime.backend import Generated, Run
from texpr.runtime.buffers import allocate
from texpr.schedule.host import host_program
from texpr.schedule.scheduler import Schedule
from texpr.targets.bang.lower import lower_kernel
from texpr.targets.bang.machine import Chip
from texpr.targets.bang.simulator import Simulator
from texpr.targets.bang.source import print_source
from texpr.targets.simulation import find_compiler

_LARGEST_BUFFER = (1 << 31) - 1  # sizes and strides of copies have 32 bits


def missing() -> str:
    return "a launcher for MLU cards, which texpr does not have yet"


def missing_to_simulate() -> str | None:
    try:
        find_compiler()
    except Unavailable as error:
        return str(error)
    return None


class BangBackend(Generated):
    def __init__(self, schedule: Schedule, chip: Chip, simulate: bool, reuse_memory: bool = True) -> None:
        super().__init__(schedule, host_program(schedule, pooled=False, reuse=reuse_memory))
        self.chip = chip
        self.lowered = {kernel: lower_kernel(kernel, self.host) for kernel in schedule.kernels}
        self.simulator = Simulator(self.source, chip.arch) if simulate else None
        self.weights = self.load_weights() if simulate else []

    @functools.cached_property
    def functions(self) -> list[Function]:
        return [*(function for function, _ in self.lowered.values()), self.host.function]

    @functools.cached_property
    def source(self) -> str:
        return print_source(self.schedule.graph.program.name, self.functions, self.chip)

    def remarks(self, kernel: Kernel) -> list[str]:
        return self.lowered[kernel][1]

    def prepare(self, dims: Sequence[int]) -> Run:
        simulator, name = self.simulator, self.schedule.machine.name
        if simulator is None:
            raise Unavailable(f"running on {name} needs {missing()}; simulate=True (--simulate) runs its source here")
        size = self.host.interface.arena_size(dims, 1)
        inputs = len(self.schedule.graph.program.inputs)

        def run(arrays: Sequence[Array]) -> int:
            if max(size, *(array.nbytes for array in (*arrays, *self.weights))) > _LARGEST_BUFFER:
                raise Unsupported(f"{name} cannot address a tensor, or intermediates, of 2 GiB or more")
            fault = np.zeros(1, np.int32)
            buffers = [*arrays, *self.weights, allocate(size), fault]
            simulator.run(self.host.function.name, dims, buffers, [*range(inputs, len(arrays)), len(buffers) - 2])
            return int(fault[0])

        return run
