"""The cuda target beside cuBLAS, SDPA, FlexAttention and torch.compile, on the GPU that is present.

Compiling takes far longer than timing, so several processes first compile and check the workloads. When all have
finished, each times its own in turn, with nothing else on the GPU.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.gpu import timing
from benchmarks.gpu.fused import FUSED, FusedJob
from benchmarks.gpu.models import ModelJob
from benchmarks.gpu.operators import OperatorJob
from benchmarks.gpu.workloads import MODELS, OPERATORS
from benchmarks.method import THREADS, report
from texpr.targets.cuda import driver

# The last part's peers are timed by a profiler, which may slow whatever the process launches afterwards.
PARTS = {**OPERATORS, "models": MODELS, "fused": FUSED}
Job = FusedJob | ModelJob | OperatorJob
_PROCESS_BYTES = 8 << 30  # of the GPU's memory, for one that checks the largest workload
Key = tuple[str, int]  # a part, and a place in it
_prepared: dict[Key, Job] = {}  # in each process of the pool


def _kind(part: str) -> type[Job]:
    return {"models": ModelJob, "fused": FusedJob}.get(part, OperatorJob)


@torch.no_grad()
def _prepare(key: Key, machines: list[str], with_compile: bool) -> None:
    part, number = key
    _prepared[key] = _kind(part)(PARTS[part][number], machines, with_compile)
    torch.cuda.empty_cache()


@torch.no_grad()
def _time(key: Key, bandwidth: float) -> list[list[str]]:
    rows = list(_prepared.pop(key).rows(bandwidth))
    torch.cuda.empty_cache()
    return rows


def dealt(keys: list[Key], processes: int) -> dict[Key, int]:
    """Deals the workloads out. A model compiles for longest, so it has a process to itself if there are enough."""
    models = [key for key in keys if key[0] == "models"]
    first = len(models) if processes > len(models) else 0
    operators = [key for key in keys if key not in models]
    owners = {key: n % processes for n, key in enumerate(models)}
    return owners | {key: first + n % (processes - first) for n, key in enumerate(operators)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--machine", action="append", help="by default the one that suits this GPU best")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile and FlexAttention")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    if lacks := driver.missing():
        parser.error(f"this needs {lacks}; python -m benchmarks.gpu.predicted needs no card")

    start, parts = time.perf_counter(), options.parts or list(PARTS)
    machines = options.machine or [f"cuda:{driver.default_machine()}"]
    keys = [(part, number) for part in parts for number in range(len(PARTS[part]))]
    processes = max(min(THREADS // 2, torch.cuda.mem_get_info()[0] // _PROCESS_BYTES), 1)
    owners, failures = dealt(keys, processes), 0
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # or each process starts one for every core
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(processes)]
        jobs = {
            key: pools[owner].submit(_prepare, key, machines, not options.no_compile) for key, owner in owners.items()
        }
        errors = {key: job.exception() for key, job in jobs.items()}
        bandwidth = timing.copy_bandwidth()
        print(f"Measured on {torch.cuda.get_device_name()}, with torch {torch.__version__}.", end=" ")
        print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s. A ratio is the peer's time over texpr's.\n")
        for part in parts:
            rows = []
            for key in (key for key in keys if key[0] == part):
                # One failure should not cost the other rows, since time on a card is scarce.
                job = jobs[key] if errors[key] else pools[owners[key]].submit(_time, key, bandwidth)
                if error := job.exception():
                    failures += 1
                    print(f"{PARTS[part][key[1]].title} failed: {error!r}{error.__cause__ or ''}", file=sys.stderr)
                else:
                    rows += job.result()
            report(list(_kind(part).HEADER), rows)
    print(f"This took {time.perf_counter() - start:.0f} s.")
    sys.exit(f"{failures} workloads failed" if failures else 0)


if __name__ == "__main__":
    main()
