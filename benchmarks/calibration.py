"""Judges the cost model by times that were measured on cards. It needs no card, and times nothing itself.

Nothing is fitted for the MLU370, so all of its published times are predicted. For a GPU it reads the tables that
`benchmarks.gpu` printed, and predicts every row. It then fits two rates to the f32 rows, and predicts the others again.
"""

import argparse
import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import texpr as tx
from benchmarks.gpu import formulas
from benchmarks.gpu.workloads import OPERATORS, Dims, Workload
from benchmarks.method import table
from texpr.ir import index as ix
from texpr.ir.dtypes import F32
from texpr.ir.index import Var
from texpr.runtime.arguments import Binder
from texpr.runtime.estimate import launches_at
from texpr.runtime.module import artifact_of
from texpr.schedule.cost.counting import Counts, count
from texpr.schedule.cost.timing import THOROUGH, time_of
from texpr.schedule.machine import Machine
from texpr.schedule.steps import Variant
from texpr.targets import registry
from texpr.targets.cuda.costs import ISSUE


class Row(NamedTuple):
    workload: Workload
    dims: Dims
    target: str
    seconds: float  # measured


_ADD = Workload("Add", formulas.add, ["f16[B, H]"] * 2, [])
_NORM = Workload("Add and RMS norm", lambda x, y, w: tx.ops.rms_norm(x + y, w), [*_ADD.types, "f16[H]"], [])
_MATMUL = Workload("Matmul", formulas.matmul, ["f16[M, K]", "f16[K, N]"], [], lambda dims: math.prod(dims.values()))
# From ref/optimization_notes.md in PRO-2684/AICS-openoperator, for hand-written kernels on an MLU370-X4. Where it has
# several versions of a product, this is the one that repacks its second operand for every tile, as texpr does.
MLU370_ROWS = [
    Row(_ADD, {"B": 1024, "H": 4096}, "bang:mlu370", 91.6e-6),
    Row(_NORM, {"B": 4096, "H": 512}, "bang:mlu370", 52e-6),
    Row(_MATMUL, {"M": 2048, "K": 2048, "N": 2048}, "bang:mlu370", 960e-6),
    Row(_MATMUL, {"M": 16384, "K": 2048, "N": 768}, "bang:mlu370", 3015e-6),
    Row(_MATMUL, {"M": 256, "K": 131072, "N": 256}, "bang:mlu370", 6717e-6),
]


def gpu_rows(printed: str) -> Iterator[Row]:
    """Yields the operators' rows from what `benchmarks.gpu` printed."""
    workloads = [workload for part in OPERATORS.values() for workload in part]
    known = {tuple(workload.cells(dims)): (workload, dims) for workload in workloads for dims in workload.sizes}
    for line in printed.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if found := known.get(tuple(cells[:3])):
            yield Row(*found, cells[3], float(cells[4].replace(",", "")) * 1e-6)


def _has_no_panels(variant: Variant, dims: Mapping[Var, int]) -> bool:
    return not variant.launches[0].kernel.name.endswith("_panels") and ix.evaluate(variant.margin, dims) >= 0


def counts_of(row: Row) -> list[Counts]:
    """The published products share nothing among their cores, so they are compared with a variant that does not."""
    shapes = [shape for _, shape in row.workload.inputs(row.dims)]
    return counts_at(row.workload.compile(row.target), shapes, without_panels=row.workload is _MATMUL)


def counts_at(module: tx.Module, shapes: Sequence[tuple[int, ...]], without_panels: bool = False) -> list[Counts]:
    """Returns the cost model's counts for each launch of a call with these shapes."""
    backend: Any = artifact_of(module).backend
    dims = Binder(artifact_of(module).program).bind(shapes)
    launches = launches_at(backend, dims)
    if without_panels:
        (step,) = backend.schedule.steps
        launches = next(variant.launches for variant in step.variants if _has_no_panels(variant, dims))
    functions, machine = {function.name: function for function in backend.functions}, backend.schedule.machine
    return [count(each.kernel, functions[each.kernel.name], machine, dims, THOROUGH) for each in launches]


def predicted(launches: Sequence[Counts], machine: Machine) -> tuple[float, str]:
    """Returns the time of a call, and what bounds its longest launch."""
    found = [time_of(counts, machine) for counts in launches]
    return sum(float(one.seconds[0]) for one in found), max(found, key=lambda one: one.seconds[0]).bounds[0]


def with_rates(machine: Machine, streaming: float, issuing: float) -> Machine:
    rates: Any = machine.rates
    memory = dataclasses.replace(rates.memory, efficiency=streaming)
    units = {**rates.units, ISSUE: dataclasses.replace(rates.units[ISSUE], efficiency=issuing)}
    return dataclasses.replace(machine, rates=dataclasses.replace(rates, memory=memory, units=units))


def fit(calls: Sequence[tuple[Sequence[Counts], float]], machine: Machine) -> dict[str, float]:
    """Returns the rates that best give each call's measured time.

    It minimises the squares of the errors' logarithms, one rate at a time, starting from the middle of each range.
    """
    grids = {"streaming": np.arange(70, 101) / 100, "issuing": np.arange(30, 101) / 100}
    best = {name: float(np.median(grid)) for name, grid in grids.items()}

    def loss(values: dict[str, float]) -> float:
        changed = with_rates(machine, **values)
        return sum(math.log(predicted(counts, changed)[0] / seconds) ** 2 for counts, seconds in calls)

    while True:
        before = dict(best)
        for name, grid in grids.items():
            best[name] = float(min(grid, key=lambda value: loss(best | {name: value})))
        if best == before:
            return best


def report(title: str, rows: Sequence[Row], machine: Machine) -> None:
    errors, cells = [], []
    for row in rows:
        seconds, bound = predicted(counts_of(row), machine)
        errors.append(max(seconds / row.seconds, row.seconds / seconds))
        times = (f"{time * 1e6:.0f}" for time in (row.seconds, seconds))
        cells.append([*row.workload.cells(row.dims), *times, f"{seconds / row.seconds:.2f}", bound])
    print(f"{title}: off by {statistics.median(errors):.2f}x at the median, and {max(errors):.2f}x at worst.\n")
    print(table(["Operator", "Input", "Type", "Measured, µs", "Predicted, µs", "Ratio", "Bound by"], cells), end="\n\n")


def calibrate_gpu(rows: Sequence[Row]) -> None:
    """Fits and judges one machine."""
    machine = registry.find(rows[0].target).machine
    report(f"With the rates that {machine.name} has", rows, machine)
    fitted, held_out = ([row for row in rows if (row.workload.dtype is F32) == wide] for wide in (True, False))
    values = fit([(counts_of(row), row.seconds) for row in fitted], machine)
    print(f"Fitted for {machine.name}: {', '.join(f'{name}={value:.3g}' for name, value in values.items())}\n")
    for title, part in (("Fitted rows", fitted), ("Held-out rows", held_out)):
        report(title, part, with_rates(machine, **values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=Path, metavar="FILE", help="what `make bench-gpu` printed, at this commit")
    options = parser.parse_args()
    if options.gpu is None:
        report("MLU370", MLU370_ROWS, registry.find("bang:mlu370").machine)
        return
    rows = list(gpu_rows(options.gpu.read_text(encoding="utf-8")))
    if len({row.workload.dtype is F32 for row in rows}) < 2:
        parser.error(f"{options.gpu} needs rows of the GPU benchmark in f32, and others")
    for target in dict.fromkeys(row.target for row in rows):
        calibrate_gpu([row for row in rows if row.target == target])


if __name__ == "__main__":
    main()
