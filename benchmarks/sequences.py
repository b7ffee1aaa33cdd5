"""Recurrences and sorting, beside torch eager and onnxruntime."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

import texpr as tx
from benchmarks import awkward, method
from benchmarks.kernels import formulas
from benchmarks.kernels.workloads import Arrays, Draw, Workload


def _gated_delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
    import torch

    state, ys = q.new_zeros(q.shape[0], q.shape[2], q.shape[3], v.shape[3]), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        delta = (v[:, t, :, None] - k[:, t, :, None] @ state) * beta[:, t, :, None, None]
        state = torch.addcmul(state, k[:, t, :, :, None], delta)
        ys.append((q[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(ys, 1)


def _top_k_session(x: Any, count: int) -> Callable[[], Any]:
    given, k = helper.make_tensor_value_info("x", 1, ["N"]), helper.make_tensor("k", 7, [1], [count])
    results = [helper.make_tensor_value_info(name, kind, None) for name, kind in (("values", 1), ("places", 7))]
    graph = helper.make_graph(
        [helper.make_node("TopK", ["x", "k"], ["values", "places"])], "top", [given], results, [k]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return functools.partial(method.session(model.SerializeToString()).run, None, {"x": x})


def _scanned(draw: Draw) -> Arrays:
    steps = {"u": draw.normal(1, 1024, 1536), "dt": draw.uniform(1, 1024, 1536) / 10}
    return dict(**steps, A=-8 * draw.uniform(1536, 16), **draw.normals("Bm C", 1, 1024, 16))


def _prompt(draw: Draw) -> Arrays:
    heads = draw.normals("q k v", 1, 512, 16, 128)
    heads = {name: x / np.linalg.norm(x, axis=-1, keepdims=True) for name, x in heads.items()}
    return dict(**heads, g=-draw.uniform(1, 512, 16), beta=draw.uniform(1, 512, 16))


def _selective_scan(**inputs: Any) -> Any:
    from benchmarks.kernels import eager

    return eager.selective_scan(**inputs)


_TOP, _SORT = "top 50 of 151,936", "sort of a million"
# Each has its peer in torch. Every size is symbolic.
WORKLOADS: dict[str, tuple[Workload, Callable[..., Any]]] = {
    "selective scan, 1,024 steps of 1,536 x 16": (Workload(formulas.selective_scan, _scanned, 1e-5), _selective_scan),
    "gated delta rule, 512 steps of 16 x 128 x 128": (
        Workload(formulas.gated_delta_rule, _prompt, 1e-5),
        _gated_delta_rule,
    ),
    _TOP: (
        Workload(tx.op(x="f32[N]")(lambda x: tx.ops.topk(x, 50)), lambda draw: {"x": draw.normal(151936)}, 0),
        lambda x: x.topk(50),
    ),
    _SORT: (
        Workload(tx.op(x="f32[N]")(lambda x: tx.ops.sort(x)), lambda draw: {"x": draw.normal(1000000)}, 0),
        lambda x: x.sort().values,
    ),
}


def cases() -> Iterator[tuple[str, Callable[[], Any], dict[str, Callable[[], Any]]]]:
    """Yields a name, texpr's call and those of the peers."""
    import torch

    for name, (workload, peer) in WORKLOADS.items():
        inputs = workload.inputs()
        peers = {"torch": functools.partial(peer, **{key: torch.from_numpy(x) for key, x in inputs.items()})}
        if name in (_TOP, _SORT):
            x = inputs["x"]
            peers["onnxruntime"] = _top_k_session(x, 50) if name == _TOP else _top_k_session(-x, len(x))
        yield name, functools.partial(workload.op, *inputs.values()), peers
    torch.manual_seed(0)
    for width, batch in ((128, 1), (256, 1), (256, 16), (512, 1)):
        layers, x = torch.nn.LSTM(width, width, 2), torch.randn(200, batch, width)
        model = awkward.exported(layers, [x], fixed=2)
        peers = {"torch": functools.partial(layers, x)}
        peers["onnxruntime"] = functools.partial(method.session(model).run, None, {"x0": x.numpy()})
        ours = functools.partial(tx.compile(onnx.load_from_string(model), threads=method.THREADS), x.numpy())
        yield f"two-layer LSTM, 200 steps of {batch} x {width}", ours, peers


def main(rounds: int, words: str = "") -> None:
    import torch

    torch.set_num_threads(method.THREADS)
    method.keep_freed_memory()
    rows = []
    for name, ours, peers in (case for case in cases() if words in case[0]):
        method.progress(name)
        with torch.inference_mode():
            got, expected = (x[0] if isinstance(x, tuple) else x for x in (ours(), peers["torch"]()))
            np.testing.assert_allclose(got, expected, atol=1e-5 * float(expected.abs().max()))
            times = method.compare({"texpr": ours, **peers}, rounds)
        cells = (
            f"{times[engine] * 1e3:.3g}" if engine in times else "" for engine in ("texpr", "torch", "onnxruntime")
        )
        rows.append([name, *cells, f"{min(map(times.__getitem__, peers)) / times['texpr']:.2f}x"])
    method.report(["Workload", "texpr, ms", "torch eager, ms", "onnxruntime, ms", "Over the faster"], rows)
