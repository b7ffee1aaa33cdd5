"""The least time that the hardware allows for each launch: by its arithmetic, and by its bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from texpr.codegen import tile
from texpr.runtime.backend import Generated
from texpr.schedule.cost.counting import description_of
from texpr.schedule.cost.work import Work, least_seconds
from texpr.schedule.steps import KernelCall
from texpr.targets.cpu.backend import CpuBackend
from texpr.tuning import peaks


@dataclass(frozen=True)
class Roofline:
    peak_flops: float
    bandwidth: float
    seconds: list[float]  # for each launch, the longer of its two limits
    summary: str  # the two rates for a reader, with where each comes from


def _cpu_peak(backend: CpuBackend, launch: KernelCall) -> float:
    """Returns the peak of the kind of multiply-add that a launch uses."""
    processor = backend.processor
    assert isinstance(launch.kernel, tile.Kernel)
    for step in tile.statements(launch.kernel.body):
        if isinstance(step, tile.PanelContract):
            dot = next((dot for dot in processor.machine.dots if dot.name == step.dot), None)
            return peaks.peak_flops(processor, backend.workers, step.c.start.dtype, dot)
    return peaks.peak_flops(processor, backend.workers)


def of_this_host(backend: CpuBackend, launches: Sequence[KernelCall], works: Sequence[Work]) -> Roofline:
    """Measures both limits on this host's processor."""
    threads = backend.workers
    # Weights come from the level that holds them all; what a kernel before has just written is nearer.
    all_weights = sum(work.weight_bytes for work in works)
    seconds = [
        max(
            work.flops / _cpu_peak(backend, launch),
            work.weight_bytes / peaks.read_bandwidth(all_weights, threads),
            work.data_bytes / peaks.read_bandwidth(work.data_bytes, threads),
        )
        for launch, work in zip(launches, works)
    ]
    peak = peaks.peak_flops(backend.processor, threads)
    bandwidth = peaks.read_bandwidth(max([all_weights, *(work.data_bytes for work in works)]), threads)
    summary = f"{peak / 1e9:,.0f} GFLOP/s in f32, and {bandwidth / 1e9:,.0f} GB/s at this size"
    return Roofline(peak, bandwidth, seconds, summary)


def of_the_machine(backend: Generated, works: Sequence[Work], bandwidth: float | None = None) -> Roofline:
    """Takes the limits from the machine's description, but for a `bandwidth` that was measured."""
    graph, machine, cores = backend.schedule.graph, backend.schedule.machine, backend.workers
    rates, _ = description_of(machine)
    bandwidth = bandwidth or rates.memory.bandwidth
    seconds = [
        max(least_seconds(graph, [replace(work, bytes={})], machine, cores), sum(work.bytes.values()) / bandwidth)
        for work in works
    ]
    matrix_rates = [rates.multiply_adds.get(product.operands, 0) for work in works for product in work.products]
    peak = 2 * cores * max([rates.main_unit.rate, *matrix_rates])
    summary = f"{bandwidth / 1e9:,.0f} GB/s, beside a nominal {peak / 1e9:,.0f} GFLOP/s for {rates.card}"
    return Roofline(peak, bandwidth, seconds, summary)


def joined(parts: Sequence[Roofline]) -> Roofline:
    """Returns the roofline of some programs that run in turn, with the rates of the one that takes longest."""
    longest = max(parts, key=lambda part: sum(part.seconds))
    return replace(longest, seconds=[seconds for part in parts for seconds in part.seconds])
