"""Whole models beside onnxruntime and OpenVINO, and the time to compile them."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino

import texpr as tx
from benchmarks import method, zoo

Shape = tuple[int, ...]
MODELS: dict[str, tuple[Callable[[], Path], list[Shape]]] = {
    "MiniLM": (zoo.minilm, [(1, 16), (1, 128), (8, 128), (1, 512)]),
    "BERT-base": (zoo.bert, [(1, 16), (1, 128), (1, 384)]),
    "ResNet-50": (zoo.resnet, [(1, 3, 224, 224)]),
    "Detector": (zoo.detector, [(1, 3, 640, 640)]),
}


def start_times(path: Path) -> list[float]:
    """Seconds for a new process to import texpr and compile the model: with an empty cache, then again."""
    with tempfile.TemporaryDirectory() as cache:
        times = []
        for _ in range(2):
            start = time.perf_counter()
            command = [sys.executable, "-c", "import sys, texpr; texpr.compile(sys.argv[1])", str(path)]
            subprocess.run(command, check=True, env={**os.environ, "TEXPR_CACHE_DIR": cache})
            times.append(time.perf_counter() - start)
    return times


def inputs(module: tx.Module, shape: Shape) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    if len(shape) == 4:
        return {"x": rng.standard_normal(shape, np.float32)}
    ids = rng.integers(1000, 30000, shape)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {name: feed[name] for name in module.inputs}


def request(path: Path, precision: str) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": method.THREADS,
        "PERFORMANCE_HINT": "LATENCY",
    }
    return (
        openvino.Core().compile_model(path, "CPU", settings | {"ENABLE_HYPER_THREADING": True}).create_infer_request()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    rows, starts, ratios = [], [], []
    for name in options.models or MODELS:
        path = MODELS[name][0]()
        starts.append([name, *(f"{seconds:.1f}" for seconds in start_times(path))])
        module, session, infer = (
            tx.compile(path, threads=method.THREADS),
            method.session(str(path)),
            request(path, "f32"),
        )
        for shape in MODELS[name][1]:
            print(f"timing {name} at {shape}", file=sys.stderr)
            feed = inputs(module, shape)
            error = np.abs(module(**feed) - session.run(None, feed)[0]).max()
            assert error < 2e-4, f"texpr differs from onnxruntime by {error}"
            calls = (module.run, functools.partial(session.run, None), infer.infer)
            engines = {str(n): functools.partial(call, feed) for n, call in enumerate(calls)}
            ours, *theirs = method.compare(engines, options.rounds).values()
            ratios.append(min(theirs) / ours)
            times = [f"{seconds * 1e3:.1f}" for seconds in (ours, *theirs)]
            rows.append([name, " x ".join(map(str, shape)), *times, f"{theirs[0] / ours:.2f}x", f"{ratios[-1]:.2f}x"])
    print(f"{method.hardware(method.peak_flops())}, OpenVINO {openvino.__version__}", end="\n\n")
    head = [
        "Model, f32",
        "Input",
        "texpr, ms",
        "onnxruntime, ms",
        "OpenVINO, ms",
        "Over onnxruntime",
        "Over the faster",
    ]
    print(method.table(head, rows), end="\n\n")
    print(f"Geometric mean over the faster peer: {statistics.geometric_mean(ratios):.2f}x", end="\n\n")
    print(method.table(["Model", "Start with an empty cache, s", "From the cache, s"], starts))


if __name__ == "__main__":
    main()
