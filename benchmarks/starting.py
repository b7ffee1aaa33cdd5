"""The time to compile, and the memory of a running model. Each figure comes from a new process."""

import statistics
import tempfile

from benchmarks import method
from benchmarks.models import MODELS

_RUN = """
feed = {name: np.ones(shape, np.float32 if len(shape) == 4 else np.int64) for name in names}
for _ in range(3):
    run(feed)
print(int(pathlib.Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024 / 1e6)
"""
_HEAD = """
import functools, pathlib, sys, time
import numpy as np
path, threads, shape = sys.argv[1], int(sys.argv[2]), tuple(map(int, sys.argv[3:]))
"""
_TEXPR = f"""{_HEAD}
import texpr as tx
start = time.perf_counter()
module = tx.compile(path, threads=threads)
print(time.perf_counter() - start)
run, names = module.run, module.inputs
{_RUN}"""
_PEER = f"""{_HEAD}
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path, options)
run, names = functools.partial(session.run, None), [x.name for x in session.get_inputs()]
{_RUN}"""
_OPERATOR = """
import time
import texpr as tx
from benchmarks.formulas import rms_norm
start = time.perf_counter()
tx.compile(rms_norm)
print(time.perf_counter() - start)
"""


def main(rounds: int) -> None:
    seconds = statistics.median(method.in_new_process(_OPERATOR)[0] for _ in range(rounds))
    rows = [["RMS norm", "", f"{seconds:.2f}", "", "", ""]]
    for name, (path, shapes) in MODELS.items():
        method.progress(f"the start of {name}")
        shape = shapes[min(1, len(shapes) - 1)]
        given = (path(), method.THREADS, *shape)
        with tempfile.TemporaryDirectory() as cache:
            (cold, fresh), (warm, held) = (method.in_new_process(_TEXPR, *given, cache=cache) for _ in range(2))
        (theirs,) = method.in_new_process(_PEER, *given)
        sizes = [f"{fresh:.0f}, {held:.0f}", f"{theirs:.0f}"]
        rows.append([name, " x ".join(map(str, shape)), f"{cold:.1f}", f"{warm:.1f}", *sizes])
    head = ["Program", "Input", "Cold compile, s", "From the cache, s", "Memory after each, MB", "onnxruntime's, MB"]
    method.report(head, rows)
