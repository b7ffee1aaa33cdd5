"""Checks one operator against torch on a GPU, and times it beside torch's engines."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import texpr as tx
from benchmarks.gpu import peers, timing
from benchmarks.gpu.workloads import Dims, Workload

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_TOLERANCES = {"f32": 1e-4, "f16": 1e-3, "bf16": 8e-3}  # of the norm of the result


def draw(workload: Workload, dims: Dims, device: str) -> list[torch.Tensor]:
    """Returns random inputs. Products of zeros would run faster than real ones."""
    return [
        torch.randn(shape, device=device, dtype=_DTYPES[str(dtype)])
        if dtype.is_float
        else torch.randint(workload.indexed, shape, device=device)
        for dtype, shape in workload.inputs(dims)
    ]


def call(module: tx.Module, *arrays: torch.Tensor) -> Any:
    """Runs a module without waiting for its checks of indices, which no graph could hold."""
    return module.run(dict(zip(module.inputs, arrays)), check=False)


def check(workload: Workload, module: tx.Module, arrays: Sequence[torch.Tensor]) -> None:
    """Asserts that texpr gives what torch does in f32."""
    wide = [array.to(torch.float32, copy=True) if array.is_floating_point() else array for array in arrays]
    expected = peers.EAGER[workload.formula.__name__](*wide)
    results = call(module, *arrays).values()
    for found, wanted in zip(results, expected if len(results) > 1 else [expected], strict=True):
        error = float((found.float() - wanted).norm() / wanted.norm())
        assert error < _TOLERANCES[str(workload.dtype)], f"{workload.title} is off by {error:.1e}"


class OperatorJob:
    """Everything is compiled and checked when the job is made, so that timing takes little time."""

    HEADER = ("Operator", "Input", "Type", "Machine", "µs", "Of a copy", "TFLOP/s", "Over eager", "Over compiled")

    def __init__(self, workload: Workload, machines: Sequence[str], with_compile: bool, device: str = "cuda") -> None:
        self.workload, self.machines, self.device = workload, machines, device
        self.modules = [workload.compile(machine) for machine in machines]
        self.peers = []
        for dims in workload.sizes:
            arrays = draw(workload, dims, device)
            for module in self.modules:
                check(workload, module, arrays)
            self.peers.append(peers.engines(workload.formula.__name__, arrays, with_compile))
            for engine in self.peers[-1].get("compiled", ()):
                engine(*arrays)

    def rows(self, bandwidth: float) -> Iterator[list[str]]:
        """Yields a row for each size and machine."""
        workload = self.workload
        for dims, others in zip(workload.sizes, self.peers):
            least_bytes = workload.least_bytes(self.modules[0], dims)
            inputs = [draw(workload, dims, self.device) for _ in range(math.ceil(timing.ROTATED_BYTES / least_bytes))]
            groups = {"texpr": [functools.partial(call, module) for module in self.modules], **others}
            engines = {(name, n): engine for name, group in groups.items() for n, engine in enumerate(group)}
            times = timing.compare(
                {key: [functools.partial(engine, *arrays) for arrays in inputs] for key, engine in engines.items()}
            )
            best = {name: min(times[name, n] for n in range(len(group))) for name, group in others.items()}
            for n, machine in enumerate(self.machines):
                seconds = times["texpr", n]
                flops = 2 * workload.multiply_adds(dims) / seconds
                yield [
                    *workload.cells(dims),
                    machine,
                    f"{seconds * 1e6:,.1f}",
                    f"{least_bytes / seconds / bandwidth:.0%}",
                    f"{flops / 1e12:.0f}" if flops else "",
                    *(f"{best[name] / seconds:.2f}x" if name in best else "" for name in ("eager", "compiled")),
                ]
