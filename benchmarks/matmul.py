"""Matrix products beside onnxruntime. Run: python -m benchmarks.matmul [ROUNDS]"""

import functools
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import texpr as tx
from benchmarks import method

# M, N, K, and whether the second operand is a constant.
SHAPES = [
    (1, 3072, 768, True),
    (16, 3072, 768, True),
    (37, 1536, 384, True),
    (128, 768, 768, True),
    (128, 3072, 768, True),
    (128, 768, 3072, True),
    (512, 3072, 768, True),
    (1024, 1024, 1024, True),
    (1024, 1024, 1024, False),
]


def model_of(b: np.ndarray, constant: bool) -> onnx.ModelProto:
    """Both engines get this model, in which every size that a weight does not fix is symbolic."""
    shapes = {"a": ["M", b.shape[0]]} if constant else {"a": ["M", "K"], "b": ["K", "N"]}
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["a", "b"], ["c"])],
        "matmul",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()],
        [helper.make_tensor_value_info("c", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(b, "b")] if constant else [],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main(rounds: int = 15) -> None:
    rng, peak, rows = np.random.default_rng(0), method.peak_flops(), []
    for m, n, k, constant in SHAPES:
        print(f"timing {m} x {n} x {k}", file=sys.stderr)
        a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
        model, feed = model_of(b, constant), {"a": a} if constant else {"a": a, "b": b}
        module, peer = tx.compile(model, threads=method.THREADS), method.session(model.SerializeToString())
        for result in (module.run(feed)["c"], peer.run(None, feed)[0]):
            np.testing.assert_allclose(result, a.astype(np.float64) @ b, atol=1e-3)
        engines = {"texpr": functools.partial(module.run, feed), "peer": functools.partial(peer.run, None, feed)}
        ours, theirs = method.compare(engines, rounds).values()
        flops, size = 2 * m * n * k, a.nbytes + b.nbytes
        limit = max(flops / peak, size / method.read_bandwidth(size))
        times = [f"{seconds * 1e3:.3f}" for seconds in (ours, theirs, limit)]
        label = f"{m} x {n} x {k}" + ("" if constant else ", both variable")
        rows.append([label, *times, f"{flops / ours / 1e9:.0f}", f"{theirs / ours:.2f}x"])
    print(method.hardware(peak), end="\n\n")
    print(method.table(["M x N x K", "texpr, ms", "onnxruntime, ms", "Limit, ms", "GFLOP/s", "Speed-up"], rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
