"""MiniLM beside onnxruntime, and the time to compile it. Run: python -m benchmarks.minilm [ROUNDS]"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from huggingface_hub import hf_hub_download

import texpr as tx
from benchmarks import method

SHAPES = [(1, 16), (1, 128), (8, 128), (1, 512)]
LAYERS, WIDTH, INNER = 6, 384, 1536
WEIGHTS = LAYERS * (4 * WIDTH * WIDTH + 2 * WIDTH * INNER)


def start_times(path: str) -> tuple[float, float]:
    """Seconds for a new process to import texpr and compile the model: with an empty cache, then again."""
    with tempfile.TemporaryDirectory() as cache:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            command = [sys.executable, "-c", "import sys, texpr; texpr.compile(sys.argv[1])", path]
            subprocess.run(command, check=True, env={**os.environ, "TEXPR_CACHE_DIR": cache})
            times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:])


def main(rounds: int = 31) -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    cold, warm = start_times(path)
    module, peer = tx.compile(path, threads=method.THREADS), method.session(path)
    rng, peak, bandwidth, rows = np.random.default_rng(0), method.peak_flops(), method.read_bandwidth(4 * WEIGHTS), []
    for batch, length in SHAPES:
        print(f"timing {batch} x {length}", file=sys.stderr)
        ids = rng.integers(1000, 30000, (batch, length))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        error = np.abs(module(**feed) - peer.run(None, feed)[0]).max()
        assert error < 1e-4, f"texpr differs from onnxruntime by {error}"
        engines = {"texpr": functools.partial(module.run, feed), "peer": functools.partial(peer.run, None, feed)}
        ours, theirs = method.compare(engines, rounds).values()
        flops = 2 * batch * length * (WEIGHTS + LAYERS * 2 * length * WIDTH)
        times = [f"{seconds * 1e3:.1f}" for seconds in (ours, theirs, max(flops / peak, 4 * WEIGHTS / bandwidth))]
        rows.append([f"{batch} x {length}", *times, f"{error:.0e}", f"{theirs / ours:.2f}x"])
    print(method.hardware(peak), end="\n\n")
    print(method.table(["Batch x length", "texpr, ms", "onnxruntime, ms", "Limit, ms", "Difference", "Speed-up"], rows))
    print(f"\n{len(module.kernels)} kernels. Start: {cold:.1f} s with an empty cache, {warm:.2f} s from the cache.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
