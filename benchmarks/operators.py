"""The operators of formulas.py beside torch eager and torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import texpr as tx
from benchmarks import formulas, method


def cases() -> list[tuple[str, tx.Op, list[np.ndarray], Callable[..., Any]]]:
    import torch
    from torch.nn import functional as f

    rng = np.random.default_rng(0)

    def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    def adaptive(x: Any, scale: Any, shift: Any) -> Any:
        return f.layer_norm(x, x.shape[-1:], eps=1e-5) * (1 + scale[:, None]) + shift[:, None]

    def embedded(ids: Any, words: Any, places: Any, kinds: Any, w: Any, bias: Any) -> Any:
        x = f.embedding(ids[0], words) + f.embedding(ids[1], places) + f.embedding(ids[2], kinds)
        return f.layer_norm(x, x.shape[-1:], w, bias, 1e-5)

    def attend(q: Any, k: Any, v: Any) -> Any:
        return f.scaled_dot_product_attention(q[None], k[None], v[None])[0]

    ids = np.stack([rng.integers(0, rows, (4, 128)) for rows in (30522, 512, 2)])
    tables = normal((30522, 768), (512, 768), (2, 768), (768,), (768,))
    return [
        ("softmax, 1536 x 128", formulas.softmax, normal((1536, 128)), lambda x: torch.softmax(x, -1)),
        (
            "RMS norm, 512 x 768",
            formulas.rms_norm,
            normal((512, 768), (768,)),
            lambda x, w: f.rms_norm(x, w.shape, w, 1e-5),
        ),
        (
            "adaptive layer norm, 2 x 256 x 1152",
            formulas.adaptive_layer_norm,
            normal((2, 256, 1152), (2, 1152), (2, 1152)),
            adaptive,
        ),
        ("three embeddings, add, layer norm, 4 x 128 x 768", formulas.embedding_layer_norm, [ids, *tables], embedded),
        ("bias and erf GELU, 128 x 3072", formulas.bias_gelu, normal((128, 3072), (3072,)), lambda x, b: f.gelu(x + b)),
        ("attention, 12 heads of 512 x 64", formulas.attention, normal(*[(12, 512, 64)] * 3), attend),
        ("add, 8", formulas.add, normal((8,), (8,)), lambda a, b: a + b),
    ]


def main(rounds: int) -> None:
    import torch

    torch.set_num_threads(method.THREADS)
    rows, ratios = [], []
    for name, op, arrays, eager in cases():
        method.progress(name)
        tensors = list(map(torch.from_numpy, arrays))
        exact = eager(*(x.double() if x.is_floating_point() else x for x in tensors))
        np.testing.assert_allclose(op(*arrays), exact, atol=2e-5)
        engines = {
            "texpr": functools.partial(op, *arrays),
            "eager": functools.partial(eager, *tensors),
            "compiled": functools.partial(torch.compile(eager, dynamic=True), *tensors),
        }
        with torch.inference_mode():
            engines["compiled"]()
            ours, *theirs = method.compare(engines, rounds).values()
        ratios.append(min(theirs) / ours)
        rows.append([name, *(f"{seconds * 1e6:.1f}" for seconds in (ours, *theirs)), f"{ratios[-1]:.2f}x"])
    head = ["Operator, f32", "texpr, µs", "torch eager, µs", "`torch.compile`, µs", "Over the faster"]
    method.report(head, rows, ratios[:-1])  # the last shows the cost of a call
