"""Runs onnx's node tests through the backend.

    python -m tests.onnx.node_tests [OPERATOR or part of a test's name ...] [--target bang] [-v]

A case passes, is refused (`Unsupported`), is wrong, or crashes (any other error). One that expects the draws of NumPy's
own generator cannot be judged by its values, and counts as random if its types and shapes are right.
"""

import argparse
import collections
import functools
import hashlib
import os
import pickle
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from tests.support import is_simulated
from texpr.errors import Unsupported
from texpr.onnx import backend

ULPS = 4  # for f16 and bf16, whose expected values were rounded step by step


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    data: list  # pairs of inputs and outputs
    rtol: float
    atol: float

    @property
    def operator(self):
        """The operator that it tests alone, or None for a larger graph."""
        nodes = self.model.graph.node
        return nodes[0].op_type if len(nodes) == 1 and "_expanded" not in self.name else None

    @property
    def is_random(self):
        return any(node.op_type.startswith(("Bernoulli", "Random")) for node in self.model.graph.node)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    arrays = [[[list(map(_array, side)) for side in pair] for pair in test.data_sets] for test in tests]
    return [(test.name, test.model, data, test.rtol, test.atol) for test, data in zip(tests, arrays)]


@functools.cache
def cases():
    """Making them takes seconds, so they are kept beside the compile cache."""
    key = hashlib.sha256(f"{onnx.__version__} {np.__version__} {ml_dtypes.__version__}".encode()).hexdigest()[:16]
    if not (folder := os.environ.get("TEXPR_CACHE_DIR")):
        return [Case(*row) for row in _generate()]
    path = Path(folder) / f"onnx-node-tests-{key}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            pickle.dump(_generate(), file)
        os.replace(file.name, path)
    return [Case(*row) for row in pickle.loads(path.read_bytes())]


def compare(case, actual, expected):
    assert len(actual) == len(expected), f"{len(actual)} outputs for {len(expected)}"
    for got, wanted in zip(actual, map(np.asarray, expected)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
        )
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted)
            continue
        rtol, atol = case.rtol, case.atol
        if wanted.dtype.itemsize == 2:
            limits = ml_dtypes.finfo(wanted.dtype)
            rtol, atol = ULPS * float(limits.eps), max(atol, ULPS * float(limits.smallest_subnormal))
        np.testing.assert_allclose(got.astype(np.float64), wanted.astype(np.float64), rtol, atol)


def judge(case, target="cpu"):
    """The verdict, and what was said."""
    try:
        prepared = backend.prepare(case.model, target=target, simulate=is_simulated(target))
        results = [prepared.run(inputs) for inputs, _ in case.data]
    except Unsupported as error:
        return "refused", str(error)
    except Exception:
        return "crash", traceback.format_exc(limit=-4)
    try:
        for actual, (_, expected) in zip(results, case.data):
            compare(case, *([*map(np.zeros_like, side)] if case.is_random else side for side in (actual, expected)))
    except AssertionError as error:
        return "wrong", str(error)
    return "random" if case.is_random else "pass", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="operators such as Conv, or parts of names such as _expanded")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("-v", "--verbose", action="store_true", help="print whole messages")
    arguments = parser.parse_args()
    counts = collections.Counter()
    for case in cases():
        if not arguments.words or any(word == case.operator or word in case.name for word in arguments.words):
            verdict, message = judge(case, arguments.target)
            counts[verdict] += 1
            if verdict != "pass":
                short = " ".join((message.splitlines()[-1] if verdict == "crash" else message).split())[:240]
                print(verdict, case.name, message if arguments.verbose else short, flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in ("pass", "random", "refused", "wrong", "crash")))
    return bool(counts["wrong"] or counts["crash"])


if __name__ == "__main__":
    raise SystemExit(main())
