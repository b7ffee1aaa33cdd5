"""Checks an operator of `benchmarks.kernels` or `benchmarks.sequences` on a GPU, and times it beside torch eager."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

import texpr as tx
from benchmarks import networks, sequences
from benchmarks.gpu import timing
from benchmarks.kernels import eager, formulas
from benchmarks.kernels.workloads import WORKLOADS, Workload, as_arrays, check, dims_of

_MOST_COPIES = 32  # of the inputs. Those that are small enough to need more would be in the cache in a real program too
_PEER_CALLS = 2


class Fused(NamedTuple):
    title: str
    workload: Workload
    expected: Callable[..., Any]  # runs on a processor
    peer: Callable[..., Any]  # runs on a GPU
    dims: Mapping[str, int] | None = None  # those that are fixed


def _attention_backward(q: Any, k: Any, v: Any, o: Any, do: Any, lse: Any) -> Any:
    seed = torch.zeros((), dtype=torch.int64)
    backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward  # noqa: SLF001
    return backward(do, q, k, v, None, o, lse, seed, seed, 0.0, [True, True, True, False], scale=0.125)


_GPU_PEERS = {"attention_backward": _attention_backward, "dropout": lambda x, seed: torch.dropout(x, 0.25, True)}
FUSED = [
    *(
        Fused(f"`{name}`", workload, getattr(eager, name), _GPU_PEERS.get(name, getattr(eager, name)))
        for name, workload in WORKLOADS.items()
    ),
    *(Fused(name, workload, peer, peer) for name, (workload, peer) in sequences.WORKLOADS.items()),
]
_STATES = {formulas.selective_scan: {"D": 1536, "N": 16}, formulas.gated_delta_rule: {"H": 16, "K": 128, "V": 128}}
FUSED += [
    Fused(f"{name}, fixed state", workload, peer, peer, _STATES[workload.op])
    for name, (workload, peer) in sequences.WORKLOADS.items()
    if workload.op in _STATES
]


class FusedJob:
    """Everything is compiled and checked when the job is made."""

    HEADER = ("Operator", "Machine", "µs", "Predicted, µs", "Over eager's kernels")

    def __init__(self, fused: Fused, machines: Sequence[str], with_compile: bool, device: str = "cuda") -> None:
        self.fused, self.device, self.inputs = fused, device, fused.workload.inputs()
        self.modules = {machine: tx.compile(fused.workload.op, machine, dims=fused.dims) for machine in machines}
        with torch.enable_grad():
            expected = as_arrays(fused.expected(**networks.tensors(self.inputs, "cpu")))
        self.predicted = {}
        for machine, module in self.modules.items():
            results = module.run(networks.tensors(self.inputs, device))
            check(fused.title, as_arrays(tuple(results.values())), expected, fused.workload.tolerance)
            dims = dims_of(module, self.inputs)
            self.predicted[machine] = module.estimate({dim.name: size for dim, size in dims.items()}).seconds

    def rows(self, bandwidth: float) -> Iterator[list[str]]:
        count = math.ceil(timing.ROTATED_BYTES / sum(array.nbytes for array in self.inputs.values()))
        copies = [networks.tensors(self.inputs, self.device) for _ in range(min(count, _MOST_COPIES))]
        times = timing.compare(
            {
                machine: [functools.partial(module.run, tensors, check=False) for tensors in copies]
                for machine, module in self.modules.items()
            }
        )
        with torch.device(self.device), torch.enable_grad():
            peer = timing.busy_seconds([functools.partial(self.fused.peer, **each) for each in copies[:_PEER_CALLS]])
        for machine, seconds in times.items():
            cells = (f"{time * 1e6:,.1f}" for time in (seconds, self.predicted[machine]))
            yield [self.fused.title, machine, *cells, f"{peer / seconds:.2f}x"]
