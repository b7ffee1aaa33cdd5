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


def cases() -> Iterator[tuple[str, Callable[[], Any], dict[str, Callable[[], Any]]]]:
    """Yields a name, texpr's call and those of the peers. Every size is symbolic."""
    import torch

    from benchmarks.kernels import eager

    def with_loop(op: tx.Op, loop: Callable[..., Any], *tensors: Any) -> tuple[Callable[[], Any], dict[str, Any]]:
        return functools.partial(op, *(x.numpy() for x in tensors)), {"torch": functools.partial(loop, *tensors)}

    torch.manual_seed(0)
    u, dt, b, c = torch.randn(1, 1024, 1536), torch.rand(1, 1024, 1536) / 10, *torch.randn(2, 1, 1024, 16)
    scan = with_loop(formulas.selective_scan, eager.selective_scan, u, dt, -torch.rand(1536, 16) * 8, b, c)
    yield "selective scan, 1,024 steps of 1,536 x 16", *scan
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 1, 512, 16, 128), dim=-1)
    rule = with_loop(
        formulas.gated_delta_rule, _gated_delta_rule, q, k, v, -torch.rand(1, 512, 16), torch.rand(1, 512, 16)
    )
    yield "gated delta rule, 512 steps of 16 x 128 x 128", *rule
    x = torch.randn(151936)
    peers = {"torch": functools.partial(torch.topk, x, 50), "onnxruntime": _top_k_session(x.numpy(), 50)}
    yield "top 50 of 151,936", functools.partial(tx.op(x="f32[N]")(lambda x: tx.ops.topk(x, 50)), x.numpy()), peers
    x = torch.randn(1000000)
    peers = {"torch": functools.partial(torch.sort, x), "onnxruntime": _top_k_session(-x.numpy(), len(x))}
    yield "sort of a million", functools.partial(tx.op(x="f32[N]")(lambda x: tx.ops.sort(x)), x.numpy()), peers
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
