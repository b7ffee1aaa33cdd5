"""How every benchmark measures: engines take turns, and a result is a ratio from one run."""

import ctypes
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import texpr as tx

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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


def session(model: str | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _multiply_add_loop(lanes: int, chains: int) -> str:
    """LLVM IR for a loop of independent multiply-adds that never touches memory."""
    kind = f"<{lanes} x float>"
    steps = [f"%s{n} = phi {kind} [ splat (float {n}.0), %entry ], [ %t{n}, %loop ]" for n in range(chains)]
    steps += [
        f"%t{n} = call {kind} @llvm.fmuladd.v{lanes}f32({kind} %s{n}, {kind} %x, {kind} %x)" for n in range(chains)
    ]
    stores = [f"store volatile {kind} %t{n}, ptr %slot" for n in range(chains)]
    return "\n".join(
        [
            "define void @spin(ptr %count) #0 {",
            f"entry: %slot = alloca {kind} store {kind} splat (float 0.5), ptr %slot",
            f"%x = load volatile {kind}, ptr %slot %n = load i64, ptr %count br label %loop",
            "loop: %i = phi i64 [ 0, %entry ], [ %j, %loop ]",
            *steps,
            "%j = add i64 %i, 1 %more = icmp ult i64 %j, %n br i1 %more, label %loop, label %done",
            "done:",
            *stores,
            "ret void }",
            f'attributes #0 = {{ "min-legal-vector-width"="{32 * lanes}" }}',
        ]
    )


def _on_every_core(call: Callable[[int], Any]) -> float:
    """The best of several times for each thread to make the call once."""
    times = []
    for _ in range(9):
        threads = [threading.Thread(target=call, args=(n,)) for n in range(THREADS)]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_flops() -> float:
    from texpr.targets.cpu import jit, machine

    processor = machine.PROCESSORS[machine.host_name()]
    lanes, chains, count = processor.machine.vector_bytes // 4, 12, 10_000_000
    library = jit.Library(jit.object_code(_multiply_add_loop(lanes, chains), processor), "spin")
    return 2 * lanes * chains * count * THREADS / _on_every_core(lambda _: library.entry(bytes(ctypes.c_int64(count))))


def read_bandwidth(size: int) -> float:
    """Bytes a second when `size` bytes are read again and again, from whichever cache holds them."""
    total = tx.compile(tx.parse("op total(x: i32[R, 4096]) -> y { y[r] = sum[k](x[r, k]) }"), threads=THREADS)
    data = np.ones((max(size // 16384, THREADS), 4096), np.int32)
    return data.nbytes / min(_turn(lambda: total(data)) for _ in range(3))


def hardware(peak: float) -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = next(
        (line.split(": ")[1] for line in info.splitlines() if line.startswith("model name")), platform.processor()
    )
    return f"{name}, {THREADS} threads, measured peak {peak / 1e9:.0f} GFLOP/s, onnxruntime {onnxruntime.__version__}"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))
