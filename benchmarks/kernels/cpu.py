"""The operators of formulas.py on the cpu, beside torch eager, and what a mask saves attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import texpr as tx
from benchmarks import method
from benchmarks.kernels.workloads import BF16, WORKLOADS, Draw, as_arrays, check

# The operators that a server spends its time in, and whose mean is given apart.
SERVING = ["paged_decode", "varlen_attention", "varlen_attention_masked", "grouped_gemm", "causal_conv1d"]
MASKS: dict[str, Callable[[Any, Any], Any] | None] = {
    "none": None,
    "causal": lambda i, j: j <= i,
    "a window of 16": lambda i, j: (j <= i) & (i - j < 16),
    "chunks of 512": lambda i, j: i // 512 == j // 512,
}


def _tensor(array: np.ndarray) -> Any:
    import torch

    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def operators(rounds: int, names: Sequence[str] = ()) -> None:
    import torch

    from benchmarks.kernels import eager

    torch.set_num_threads(method.THREADS)
    rows, ratios = [], {}
    for name in names or WORKLOADS:
        method.progress(name)
        workload = WORKLOADS[name]
        tensors = {key: _tensor(array) for key, array in workload.inputs().items()}
        engines = {
            "texpr": functools.partial(tx.compile(workload.op, "cpu").run, workload.inputs()),
            "eager": functools.partial(getattr(eager, name), **tensors),
        }
        check(name, list(engines["texpr"]().values()), as_arrays(engines["eager"]()), workload.tolerance)
        ours, theirs = method.compare(engines, rounds).values()
        ratios[name] = theirs / ours
        rows.append([f"`{name}`", f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{ratios[name]:.2f}x"])
    head = ["Operator", "texpr, ms", "torch eager, ms", "Speed-up"]
    for is_serving in (True, False):
        chosen = [(row, ratio) for row, (name, ratio) in zip(rows, ratios.items()) if (name in SERVING) == is_serving]
        if chosen:
            method.report(head, [row for row, _ in chosen], [ratio for _, ratio in chosen])


def masked_attention(allows: Callable[[Any, Any], Any] | None) -> tx.Op:
    @tx.op(q="f32[B, H, S, D]", k="f32[B, H, S, D]", v="f32[B, H, S, D]")
    def attention(q: Any, k: Any, v: Any) -> Any:
        return tx.ops.attention(q, k, v, allows and tx.compute(allows, shape=(q.shape[2], k.shape[2])))

    return attention


def masks(rounds: int) -> None:
    """Torch is given `is_causal` where that says it, and else a tensor of the mask."""
    import torch

    torch.set_num_threads(method.THREADS)
    arrays = list(Draw().normals("q k v", 1, 8, 4096, 64).values())
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, *map(torch.from_numpy, arrays))
    places, engines = torch.arange(4096), {}
    for name, allows in MASKS.items():
        mask = {"is_causal": True} if name == "causal" else {"attn_mask": allows and allows(places[:, None], places)}
        engines[name] = functools.partial(masked_attention(allows), *arrays)
        engines[f"{name}, torch"] = functools.partial(attend, **mask)
        check(name, [engines[name]()], as_arrays(attend(**mask)), 1e-4)
    method.progress("masks")
    seconds, rows = method.compare(engines, rounds), []
    for name in MASKS:
        ours, theirs = seconds[name], seconds[f"{name}, torch"]
        rows.append([name, f"{ours * 1e3:.1f}", f"{ours / seconds['none']:.2f}", f"{theirs / ours:.2f}x"])
    method.report(["Mask, 8 heads of 4096 x 64", "texpr, ms", "Of the time with none", "Over torch"], rows)
