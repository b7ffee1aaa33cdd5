"""Inputs of real sizes for the operators of formulas.py, and the least work that each needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

import texpr as tx
from benchmarks.kernels import formulas
from texpr.runtime.arguments import Binder
from texpr.runtime.module import artifact_of

Arrays: TypeAlias = dict[str, np.ndarray]
F16, BF16 = np.float16, ml_dtypes.bfloat16


@dataclass(frozen=True)
class Workload:
    op: tx.Op
    draw: Callable[["Draw"], Arrays]
    tolerance: float = 1e-4  # as a share of each output's largest value
    # The bytes that must move, where that is not all of every input and output.
    least_bytes: Callable[..., int] | None = None

    def inputs(self) -> Arrays:
        return self.draw(Draw())

    def minimum(self, inputs: Arrays, outputs: Arrays) -> int:
        if self.least_bytes:
            return self.least_bytes(**inputs)
        return sum(array.nbytes for array in (*inputs.values(), *outputs.values()))


class Draw:
    """Random arrays, which are the same in every run."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def uniform(self, *shape: int) -> np.ndarray:
        return self.rng.random(shape, np.float32)

    def integers(self, low: int, high: int, *shape: int, dtype: Any = np.int32) -> np.ndarray:
        return self.rng.integers(low, high, shape, dtype)

    def normals(self, names: str, *shape: int, dtype: Any = np.float32) -> Arrays:
        return {name: self.normal(*shape, dtype=dtype) for name in names.split()}


def _offsets(counts: list[int]) -> np.ndarray:
    return np.cumsum([0, *counts], dtype=np.int32)


def _logsumexp(scores: np.ndarray) -> np.ndarray:
    return np.log(np.exp(scores, dtype=np.float64).sum(-1)).astype(np.float32)


def _paged(draw: Draw) -> Arrays:
    table = draw.rng.permutation(514)[:512].reshape(8, 64).astype(np.int32)
    caches = draw.normals("kc vc", 514, 16, 8, 128)
    return dict(q=draw.normal(8, 32, 128), **caches, table=table, lens=draw.integers(512, 1024, 8))


def _live_pages(q: Any, kc: Any, vc: Any, table: Any, lens: Any) -> int:
    return 2 * q.nbytes + lens.nbytes + table.nbytes + 2 * int(lens.sum()) * kc[0, 0].nbytes


def _new_keys(draw: Draw) -> Arrays:
    cache = draw.normal(1024, 16, 8, 128, dtype=F16)
    return {"k": draw.normal(512, 8, 128, dtype=F16), "cache": cache, "slot": draw.rng.permutation(1024 * 16)[:512]}


def _sequences(draw: Draw) -> Arrays:
    return dict(**draw.normals("q k v", 2048, 8, 64), cu=_offsets([100, 400, 256, 300, 200, 312, 180, 300]))


def _window(draw: Draw) -> Arrays:
    slopes = 2 ** -np.arange(1, 9, dtype=np.float32)
    return dict(**draw.normals("q k v", 1, 8, 2048, 64), slopes=slopes, window=np.array(256, np.int32))


def _latent(draw: Draw) -> Arrays:
    queries = {"q": draw.normal(4, 16, 512), "q_pe": draw.normal(4, 16, 64)}
    keys = {"latent": draw.normal(4, 2048, 512), "k_pe": draw.normal(4, 2048, 64)}
    return dict(**queries, **keys, lens=draw.integers(1024, 2048, 4))


def _saved_attention(draw: Draw) -> Arrays:
    q, k, v, do = draw.normals("q k v do", 1, 8, 1024, 64).values()
    scores = q @ k.swapaxes(2, 3) * np.float32(0.125)
    lse = _logsumexp(scores)
    return {"q": q, "k": k, "v": v, "o": np.exp(scores - lse[..., None]) @ v, "do": do, "lse": lse}


def _experts(draw: Draw) -> Arrays:
    offsets = _offsets([100, 150, 64, 200, 128, 126, 56, 200])
    return {"x": draw.normal(1024, 1024), "w": draw.normal(8, 1024, 1024), "offsets": offsets}


def _blocks(draw: Draw) -> Arrays:
    return {"x": draw.normal(1024, 1024), "w": draw.normal(8, 1024, 1024), "expert": np.arange(16, dtype=np.int32) // 2}


def _residual(draw: Draw) -> Arrays:
    return dict(**draw.normals("x residual", 1024, 4096, dtype=BF16), w=draw.normal(4096, dtype=BF16))


def _norm_gradient(draw: Draw) -> Arrays:
    return {"x": draw.normal(1024, 4096), "w": draw.normal(4096), "dy": draw.normal(1024, 4096)}


def _vocabulary(draw: Draw) -> Arrays:
    target = draw.integers(0, 32000, 512, dtype=np.int64)
    target[2] = -100
    return {"x": draw.normal(512, 512), "w": draw.normal(32000, 512) / math.sqrt(512), "target": target}


def _saved_vocabulary(draw: Draw) -> Arrays:
    inputs = _vocabulary(draw)
    return inputs | {"lse": _logsumexp(inputs["x"] @ inputs["w"].T)}


def _optimiser(draw: Draw) -> Arrays:
    scalars = {"lr": np.array(0.01, np.float32), "step": np.array(3, np.float32)}
    return dict(**draw.normals("p m", 1 << 22), v=draw.uniform(1 << 22), g=draw.normal(1 << 22), **scalars)


def _nibbles(rows: int) -> Callable[[Draw], Arrays]:
    return lambda draw: {
        "x": draw.normal(rows, 4096, dtype=F16),
        "qw": draw.integers(-(2**31), 2**31, 512, 4096),
        "scales": (draw.uniform(32, 4096) / 64).astype(F16),
        "zeros": draw.integers(0, 16, 32, 4096, dtype=np.uint8),
    }


def _float_bytes(draw: Draw) -> Arrays:
    a, b = (draw.normal(rows, 2048, dtype=ml_dtypes.float8_e4m3fn).view(np.uint8) for rows in (128, 2048))
    return {"a": a, "b": b, "sa": draw.uniform(128), "sb": draw.uniform(2048)}


def _integer_bytes(draw: Draw) -> Arrays:
    a, b = (draw.integers(-128, 128, rows, 2048, dtype=np.int8) for rows in (128, 2048))
    return {"a": a, "b": b, "sa": draw.uniform(128) / 100, "sb": draw.uniform(2048) / 100}


def _channels(draw: Draw) -> Arrays:
    return {"x": draw.normal(1, 2048, 2048), "w": draw.normal(2048, 4), "bias": draw.normal(2048)}


def _state_space(draw: Draw) -> Arrays:
    decays = np.tile(-np.arange(1, 17, dtype=np.float32), (512, 1))
    steps = {"u": draw.normal(1, 512, 512), "dt": draw.uniform(1, 512, 512) / 10}
    return dict(**steps, A=decays, **draw.normals("Bm C", 1, 512, 16))


def _delta_rule(draw: Draw) -> Arrays:
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in draw.normals("q k", 8, 32, 128).values())
    gates = {"g": -draw.uniform(8, 32), "beta": draw.uniform(8, 32)}
    return dict(q=q, k=k, v=draw.normal(8, 32, 128), **gates, S=draw.normal(8, 32, 128, 128))


def _sampling(draw: Draw) -> Arrays:
    return {"logits": draw.normal(4, 32000) * 3, "k": np.full(4, 50, np.int32), "p": np.full(4, 0.9, np.float32)}


def _regions(draw: Draw) -> Arrays:
    corner = 1 + draw.uniform(256, 2) * 100 / 3
    rois = np.column_stack([np.arange(256) // 128, corner, corner + 1 + draw.uniform(256, 2) * 100 / 3])
    return {"image": draw.normal(2, 100, 152, 256), "rois": rois.astype(np.float32)}


def _points(draw: Draw) -> Arrays:
    sizes = np.array([(64, 64), (32, 32), (16, 16), (8, 8)], np.int32)
    ends = _offsets(list(sizes.prod(1)))
    points = {"at": draw.uniform(2, 900, 8, 4, 4, 2) * 1.2 - 0.1, "w": draw.uniform(2, 900, 8, 4, 4)}
    return dict(value=draw.normal(2, ends[-1], 8, 32), sizes=sizes, starts=ends[:-1], **points)


def _boxes(draw: Draw) -> Arrays:
    corner = draw.uniform(4000, 2) * 200
    return {"boxes": np.hstack([corner, corner + 20 + draw.uniform(4000, 2) * 10]), "scores": draw.uniform(4000)}


def _embedding(draw: Draw) -> Arrays:
    ids = draw.integers(0, 8000, 4096, dtype=np.int64)
    return {"dy": draw.normal(4096, 1024), "ids": ids, "dw": draw.normal(8000, 1024)}


def _touched_rows(dy: Any, ids: Any, dw: Any) -> int:
    return dy.nbytes + ids.nbytes + 2 * len(np.unique(ids)) * dw[0].nbytes


WORKLOADS = {
    "paged_decode": Workload(formulas.paged_decode, _paged, least_bytes=_live_pages),
    "paged_decode_padded": Workload(formulas.paged_decode_padded, _paged, least_bytes=_live_pages),
    "reshape_and_cache": Workload(
        formulas.reshape_and_cache, _new_keys, least_bytes=lambda k, cache, slot: 2 * k.nbytes + slot.nbytes
    ),
    "varlen_attention": Workload(formulas.varlen_attention, _sequences),
    "varlen_attention_masked": Workload(formulas.varlen_attention_masked, _sequences),
    "window_attention": Workload(formulas.window_attention, _window),
    "mla_decode": Workload(formulas.mla_decode, _latent),
    "attention_backward": Workload(formulas.attention_backward, _saved_attention),
    "moe_route": Workload(formulas.moe_route, lambda draw: {"logits": draw.normal(4096, 128)}),
    "moe_route_topk": Workload(formulas.moe_route_topk, lambda draw: {"logits": draw.normal(4096, 128)}),
    "moe_align": Workload(formulas.moe_align, lambda draw: {"ids": draw.integers(0, 64, 32768)}),
    "grouped_gemm": Workload(formulas.grouped_gemm, _experts),
    "grouped_gemm_blocked": Workload(formulas.grouped_gemm_blocked, _blocks),
    "swiglu": Workload(formulas.swiglu, lambda draw: {"x": draw.normal(512, 2 * 11008, dtype=BF16)}, 1e-2),
    "add_rms_norm": Workload(formulas.add_rms_norm, _residual, 1e-2),
    "rms_norm_backward": Workload(formulas.rms_norm_backward, _norm_gradient),
    "linear_cross_entropy": Workload(formulas.linear_cross_entropy, _vocabulary),
    "linear_cross_entropy_backward": Workload(formulas.linear_cross_entropy_backward, _saved_vocabulary),
    "adamw": Workload(formulas.adamw, _optimiser),
    "dropout": Workload(formulas.dropout, lambda draw: {"x": draw.normal(1 << 22), "seed": np.array(1234, np.uint32)}),
    "w4a16_gemv": Workload(formulas.w4a16, _nibbles(1), 4e-3),
    "w4a16_gemm": Workload(formulas.w4a16, _nibbles(128), 4e-3),
    "fp8_matmul": Workload(formulas.fp8_matmul, _float_bytes, 1e-2),
    "per_token_int8": Workload(formulas.per_token_int8, lambda draw: {"x": draw.normal(1024, 4096, dtype=F16)}),
    "w8a8": Workload(formulas.w8a8, _integer_bytes, 4e-3),
    "causal_conv1d": Workload(formulas.causal_conv1d, _channels),
    "selective_scan": Workload(formulas.selective_scan, _state_space, 1e-3),
    "gated_delta_step": Workload(formulas.gated_delta_step, _delta_rule),
    "top_k_top_p": Workload(formulas.top_k_top_p, _sampling),
    "roi_align": Workload(formulas.roi_align, _regions),
    "deformable_attention": Workload(formulas.deformable_attention, _points),
    "nms": Workload(formulas.nms, _boxes),
    "histogram": Workload(formulas.histogram, lambda draw: {"x": draw.uniform(1 << 22)}),
    "embedding_backward": Workload(formulas.embedding_backward, _embedding, least_bytes=_touched_rows),
}


def dims_of(module: tx.Module, inputs: Arrays) -> dict[Any, int]:
    return Binder(artifact_of(module).program).bind([inputs[name].shape for name in module.inputs])


def as_arrays(results: Any) -> list[np.ndarray]:
    """Returns one torch tensor or a tuple of them as arrays for `check`."""
    tensors = results if isinstance(results, tuple) else [results]
    return [(x.double() if x.is_floating_point() else x).cpu().numpy() for x in tensors]


def check(name: str, results: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> None:
    """Raises unless integers are equal, and floats are as near as the tolerance asks."""
    for result, wanted in zip(results, expected, strict=True):
        allowed = 0 if np.issubdtype(wanted.dtype, np.integer) else tolerance * float(np.abs(wanted).max())
        np.testing.assert_allclose(np.float64(result), np.float64(wanted), rtol=0, atol=allowed, err_msg=name)
