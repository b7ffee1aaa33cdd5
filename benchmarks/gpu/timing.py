"""Times engines on a GPU through captured graphs, so that no time of the host is counted."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], Any]
ROUNDS = 5
TURN = 0.01  # seconds that an engine is timed for in each round
ROTATED_BYTES = 200e6  # that pass before an input is used again, which is several times any L2 cache
_LEAST_CALLS = 8  # in a graph, which spreads the cost of its own launch


class _Graph:
    """Makes the calls in turn, each of which has its own inputs."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.graph, self.count, self.replays = torch.cuda.CUDAGraph(), max(len(calls), _LEAST_CALLS), 1
        # A library sets up its workspace in its first call on a stream, which cannot be captured.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for call in calls:
                call()
        with torch.cuda.graph(self.graph, stream=stream):
            for call in itertools.islice(itertools.cycle(calls), self.count):
                call()
        self.replays = math.ceil(TURN / (self.count * self.seconds()))

    def seconds(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):  # as many replays come first, so that the GPU is busy from the start
            for _ in range(self.replays):
                self.graph.replay()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / (self.count * self.replays)


def compare(engines: Mapping[Any, Sequence[Call]]) -> dict[Any, float]:
    """Returns the median time of one call for each engine. They take turns."""
    graphs = {name: _Graph(calls) for name, calls in engines.items()}
    turns = [{name: graph.seconds() for name, graph in graphs.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in graphs}


def busy_seconds(calls: Sequence[Call]) -> float:
    """Returns the mean time of a call's kernels and copies, without the gaps between them.

    It serves an engine that reads data on the host, which no graph can hold.
    """
    calls[-1]()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
    return sum(event.duration_ns() for event in on_gpu) / 1e9 / len(calls)


def copy_bandwidth() -> float:
    """Returns the bytes that a device copy reads and writes in a second."""
    source, target = (torch.empty(1 << 28, dtype=torch.uint8, device="cuda").random_() for _ in range(2))
    return 2 * source.nbytes / compare({"copy": [lambda: target.copy_(source)]})["copy"]
