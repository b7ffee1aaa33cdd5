"""How every benchmark measures: engines take turns, and a result is a ratio from one run."""

import contextlib
import ctypes
import importlib.metadata
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from texpr.runtime.resources import affinity
from texpr.targets.cpu.machine import PROCESSORS, host_name
from texpr.tuning import peaks

THREADS = affinity()
PAUSE = 0.2  # seconds between engines, for the idle one's threads to stop spinning
TURN = 0.15  # seconds that an engine is timed for in each round


def _turn(call: Callable[[], Any]) -> float:
    time.sleep(PAUSE)
    warm = time.perf_counter() + TURN / 3
    while time.perf_counter() < warm:
        call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < TURN:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(engines: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each engine's median time in seconds for the whole Python call."""
    turns = [{name: _turn(call) for name, call in engines.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in engines}


def session(model: str | bytes) -> Any:
    import onnxruntime  # not before, so that it is not counted in texpr's memory

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def peak_flops(target: str = "cpu") -> float:
    return peaks.peak_flops(PROCESSORS[target.partition(":")[2] or host_name()], THREADS)


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = next(
        (line.split(": ")[1] for line in info.splitlines() if line.startswith("model name")), platform.processor()
    )
    peers = ("onnxruntime", "openvino", "torch")
    versions = ", ".join(f"{peer} {importlib.metadata.version(peer)}" for peer in peers)
    return f"{name}, {THREADS} threads, measured peak {peak_flops() / 1e9:.0f} GFLOP/s; {versions}"


def in_new_process(code: str, *arguments: object, cache: str | None = None) -> list[float]:
    """The numbers that `code` prints. Its compile cache is empty, unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-c", code, *map(str, arguments)]
        environment = os.environ | {"TEXPR_CACHE_DIR": cache or empty, "PYTHONDONTWRITEBYTECODE": ""}
        return list(
            map(float, subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout.split())
        )


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TEXPR_CACHE_DIR=empty):
        yield


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, or a peer's time would be mostly that of page faults."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def megabytes(field: str) -> float:
    """VmRSS is this process's resident memory, and VmHWM the most that it has been."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def progress(text: str) -> None:
    print(f"timing {text}", file=sys.stderr)


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def report(header: list[str], rows: list[list[str]], ratios: Sequence[float] = ()) -> None:
    print(table(header, rows), end="\n\n", flush=True)
    if ratios:
        print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x", end="\n\n", flush=True)
