"""The cuda target beside cuBLAS, torch eager and torch.compile, on the GPU that is present.

A time is that of the whole Python call, queued back to back. Engines take turns, and each is compiled with its
dims symbolic. Memory-bound operators are far larger than the L2 cache, and are judged against a device copy.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as functional

import texpr as tx
from benchmarks.method import table

ROUNDS, TURN = 5, 0.04
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def _seconds(call: Callable[[], Any], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def compare(engines: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    counts = {}
    for name, call in engines.items():
        _seconds(call, 5)
        counts[name] = max(int(TURN / _seconds(call, 5)), 5)
    turns = [{name: _seconds(call, counts[name]) for name, call in engines.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in engines}


def attention(q: tx.Tensor, k: tx.Tensor, v: tx.Tensor) -> tx.Tensor:
    return tx.ops.softmax(q @ k.transpose(0, 1, 3, 2) * 0.125) @ v


# A name, the shapes of the inputs, the formula, and the same in torch.
Case = tuple[str, list[tuple[int, ...]], Callable[..., Any], Callable[..., Any]]
MEMORY_BOUND: list[Case] = [
    ("add", [(16384, 4096)] * 2, lambda x, y: x + y, lambda x, y: x + y),
    ("bias and GELU", [(32768, 3072), (3072,)], lambda x, b: tx.ops.gelu(x + b), lambda x, b: functional.gelu(x + b)),
    *(
        ("softmax", [shape], lambda x: tx.ops.softmax(x), lambda x: x.softmax(-1))
        for shape in [(524288, 128), (16384, 4096)]
    ),
    *(
        (
            "RMS norm",
            [shape, shape[1:]],
            lambda x, w: tx.ops.rms_norm(x, w),
            lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
        )
        for shape in [(131072, 768), (16384, 4096)]
    ),
    (
        "layer norm",
        [(65536, 1152), (1152,), (1152,)],
        lambda x, w, b: tx.ops.layer_norm(x, w, b),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    ),
    ("transpose", [(8192, 8192)], lambda x: x.T, lambda x: x.T.contiguous()),
    ("column mean", [(16384, 8192)], lambda x: tx.mean(x, 0), lambda x: x.mean(0)),
    ("vector times matrix", [(1, 8192), (8192, 16384)], lambda x, w: x @ w, lambda x, w: x @ w),
]
PRODUCTS: list[Case] = [
    *(("matmul", [(n, n)] * 2, lambda a, b: a @ b, lambda a, b: a @ b) for n in (4096, 1024)),
    ("attention", [(8, 12, 1024, 64)] * 3, attention, functional.scaled_dot_product_attention),
]


def measure(case: Case, dtype: torch.dtype, with_compile: bool, extra: Mapping[str, Callable[[], Any]]) -> Any:
    name, shapes, formula, peer = case
    arrays = [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]
    op = tx.op(formula)
    result, expected = op(*arrays), peer(*(array.float() for array in arrays))
    error = float((result.float() - expected).abs().max() / expected.abs().max())
    assert error < TOLERANCES[dtype], f"{name} in {dtype} is off by {error}"
    engines = {"texpr": lambda: op(*arrays), "eager": lambda: peer(*arrays), **extra}
    if with_compile:
        compiled = torch.compile(peer, dynamic=True)
        engines["compile"] = lambda: compiled(*arrays)
    times = compare(engines)
    torch.compiler.reset()
    label = [name, " x ".join(map(str, max(shapes, key=np.prod))), NAMES[dtype], f"{times['texpr'] * 1e6:.0f}"]
    ratios = [f"{times[peer] / times['texpr']:.2f}x" if peer in times else "" for peer in ("eager", "compile")]
    return label, ratios, times, sum(array.nbytes for array in (*arrays, result))


def memory_bound(with_compile: bool) -> Iterator[list[str]]:
    source, target = (torch.zeros(1 << 28, dtype=torch.uint8, device="cuda").random_() for _ in range(2))
    for dtype in (torch.float32, torch.float16):
        for case in MEMORY_BOUND:
            label, ratios, times, size = measure(case, dtype, with_compile, {"copy": lambda: target.copy_(source)})
            share = size / times["texpr"] / (2 * source.nbytes / times["copy"])
            yield [*label, f"{size / times['texpr'] / 1e9:.0f}", f"{share:.0%}", *ratios]


def products(with_compile: bool) -> Iterator[list[str]]:
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for case in PRODUCTS:
            label, ratios, times, _ = measure(case, dtype, with_compile, {})
            flops = 2 * np.prod(case[1][0]) * (case[1][0][-1] if len(case[1]) == 2 else 2 * case[1][0][-2])
            yield [*label, f"{flops / times['texpr'] / 1e12:.0f}", *ratios]


def minilm(path: str | None, with_compile: bool) -> Iterator[list[str]]:
    """The peers run the same architecture with random weights, which take the same time."""
    from huggingface_hub import hf_hub_download
    from transformers import BertConfig, BertModel

    path = path or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    module, reference = tx.compile(path, "cuda"), onnxruntime.InferenceSession(path)
    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    peer = BertModel(config, add_pooling_layer=False).eval().cuda()
    compiled = torch.compile(peer, dynamic=True)
    for shape in [(1, 16), (1, 128), (8, 128), (1, 512)]:
        ids = np.random.default_rng(0).integers(0, 30522, shape)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        tensors = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
        engines = {"texpr": lambda: module(**tensors), "eager": lambda: peer(**tensors)}
        times = compare(engines | ({"compile": lambda: compiled(**tensors)} if with_compile else {}))
        error = np.abs(module(**tensors).cpu().numpy() - reference.run(None, feed)[0]).max()
        assert error < 1e-3, f"MiniLM at {shape} is off by {error}"
        ratios = [f"{times[peer] / times['texpr']:.2f}x" if peer in times else "" for peer in ("eager", "compile")]
        yield [" x ".join(map(str, shape)), f"{times['texpr'] * 1e6:.0f}", f"{error:.0e}", *ratios]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="any of memory, products and minilm; by default all")
    parser.add_argument("--model", help="MiniLM's model.onnx, where it cannot be downloaded")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    options = parser.parse_args()
    with_compile, head, peers = not options.no_compile, ["Operator", "Input", "Type", "µs"], ["torch.compile"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Ratios are the peer's time over texpr's.\n")
    parts = {
        "memory": ([*head, "GB/s", "Of a copy", "torch eager"], memory_bound(with_compile)),
        "products": ([*head, "TFLOP/s", "torch eager (cuBLAS, SDPA)"], products(with_compile)),
        "minilm": (["MiniLM, f32", "µs", "Error", "torch eager"], minilm(options.model, with_compile)),
    }
    for name in options.parts or parts:
        print(table(parts[name][0] + peers, list(parts[name][1])), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
