"""Small inputs, for the simulators, to the operators of language and vision models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import texpr as tx
from benchmarks.kernels import formulas
from tests.support import program_of
from texpr.ir import index as ix


@dataclass(frozen=True)
class Case:
    op: tx.Op
    small: dict[str, int]
    larger: dict[str, int]  # enough for several tiles, and still quick to simulate
    given: Callable[..., dict] = lambda **dims: {}  # the inputs that random numbers would not suit
    depends_on_data: Sequence[str] = ()  # the targets on which the data decides how many bytes move

    def inputs(self, module, dims):
        rng, given, arrays = np.random.default_rng(0), self.given(**dims), {}
        for stage in program_of(module).inputs:
            shape = [ix.evaluate(size, {dim: dims[dim.name] for dim in size.free}) for size in stage.shape]
            drawn = rng.random(shape) if stage.dtype.is_float else rng.integers(0, 16, shape)
            arrays[stage.name] = np.array(np.broadcast_to(given.get(stage.name, drawn), shape), stage.dtype.numpy)
        return arrays


def _scattered(count, among):
    return np.random.default_rng(0).permutation(max(count, among))[:count] % among


def _pages(B, MB, NB, **_):
    return {"table": _scattered(B * MB, NB).reshape(B, MB), "lens": 16 * MB}


def _one_run(T, count):
    """Returns offsets that give all the rows to one owner, since an estimate counts one run for each tile."""
    return np.minimum(np.arange(count + 1), 1) * T


def _boxes(N, H, R, **_):
    corner = 1 + np.random.default_rng(0).random((R, 2)) * H / 3
    return {"rois": np.column_stack([np.arange(R) * N // R, corner, corner + H / 3])}


def _sizes(text):
    return {name: int(size) for name, size in (part.split("=") for part in text.split())}


def _case(op, small, larger, *rest, **options):
    return Case(op, _sizes(small), _sizes(larger), *rest, **options)


ALL = ("cuda", "bang", "xpu")
_PAGED = "B=3 KH=2 D=16 NB=11 MB=3", "B=4 KH=2 D=64 NB=40 MB=9", _pages
_RAGGED = "T=30 H=2 D=64 B=4", "T=200 H=2 D=64 B=4", lambda T, B, **_: {"cu": _one_run(T, B)}
_ROWS = "T=5 H=37", "T=300 H=1000"
_ENTROPY = "T=7 H=20 V=131", "T=70 H=96 V=700"
_PRODUCT = "M=7 N=24 K=40", "M=70 N=200 K=192"
CASES = {
    case.op.__name__: case
    for case in [
        _case(formulas.paged_decode, *_PAGED),  # its lengths are at their bound
        _case(formulas.paged_decode_padded, *_PAGED),
        _case(
            formulas.reshape_and_cache,
            "T=5 H=2 D=16 NB=3",
            "T=100 H=4 D=128 NB=9",
            lambda T, NB, **_: {"slot": _scattered(T, 16 * NB)},
        ),
        _case(formulas.varlen_attention, *_RAGGED, depends_on_data=ALL),
        _case(formulas.varlen_attention_masked, *_RAGGED, depends_on_data=ALL),
        _case(formulas.window_attention, "B=2 H=2 S=37 D=16", "B=1 H=3 S=200 D=64", depends_on_data=ALL),
        _case(
            formulas.mla_decode,
            "B=2 H=4 T=37 C=32 R=8",
            "B=2 H=16 T=300 C=128 R=16",
            lambda T, **_: {"lens": T},
            depends_on_data=["cuda"],
        ),
        _case(formulas.attention_backward, "B=1 H=2 S=19 D=16", "B=1 H=2 S=150 D=64"),
        _case(formulas.moe_route, "T=5 E=19", "T=300 E=128"),
        _case(formulas.moe_route_topk, "T=5 E=19", "T=300 E=128"),
        _case(formulas.moe_align, "N=41", "N=2000"),
        _case(
            formulas.grouped_gemm,
            "T=12 K=20 N=24 E=3",
            "T=100 K=128 N=96 E=4",
            lambda T, E, **_: {"offsets": _one_run(T, E)},
        ),
        _case(
            formulas.grouped_gemm_blocked,
            "NB=3 E=2 K=20 N=24",
            "NB=4 E=3 K=128 N=160",
            lambda NB, E, **_: {"expert": _scattered(NB, E)},
        ),
        _case(formulas.swiglu, "T=5 I=37", "T=100 I=1376"),
        _case(formulas.add_rms_norm, *_ROWS),
        _case(formulas.rms_norm_backward, *_ROWS),
        _case(formulas.linear_cross_entropy, *_ENTROPY),
        _case(formulas.linear_cross_entropy_backward, *_ENTROPY),
        _case(formulas.adamw, "N=131", "N=200000"),
        _case(formulas.dropout, "N=131", "N=200000"),
        _case(formulas.w4a16, "M=19 G=2 N=24", "M=1 G=6 N=512"),
        _case(formulas.fp8_matmul, *_PRODUCT),
        _case(formulas.per_token_int8, *_ROWS),
        _case(formulas.w8a8, *_PRODUCT),
        _case(formulas.causal_conv1d, "B=2 D=5 L=37", "B=1 D=100 L=1000"),
        _case(formulas.selective_scan, "B=2 L=19 D=5 N=4", "B=1 L=60 D=40 N=16", lambda **_: {"A": -1}),
        _case(formulas.gated_delta_step, "B=2 H=3 K=16 V=20", "B=2 H=6 K=128 V=128"),
        _case(formulas.top_k_top_p, "B=3 V=131", "B=2 V=700"),
        _case(formulas.roi_align, "N=2 H=12 W=15 C=5 R=3", "N=2 H=30 W=40 C=64 R=8", _boxes, depends_on_data=["cuda"]),
        _case(
            formulas.deformable_attention,
            "B=2 S=36 M=2 C=8 L=2 Q=5 P=2",
            "B=2 S=36 M=4 C=32 L=2 Q=30 P=4",
            lambda **_: {"sizes": [[5, 6], [3, 2]], "starts": [0, 30]},
            depends_on_data=ALL,
        ),
        _case(formulas.nms, "N=31", "N=1000"),
        _case(formulas.histogram, "N=1000", "N=20000"),
        _case(
            formulas.embedding_backward,
            "T=19 H=37 V=7",
            "T=200 H=256 V=50",
            lambda T, V, **_: {"ids": _scattered(T, V)},
        ),
    ]
}
