"""The operators of formulas.py on the accelerators. Nothing here is timed: each figure is counted or predicted."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

import texpr as tx
from benchmarks import method
from benchmarks.calibration import counts_at
from benchmarks.kernels.workloads import F16, WORKLOADS, Arrays, check, dims_of
from texpr.ir.text import input_types
from texpr.runtime.estimate import duration
from texpr.runtime.module import artifact_of
from texpr.schedule.cost.outline import BOOKKEEPING, Quantity
from texpr.schedule.rates import SCALAR

CUDA, BANG, XPU = "cuda:sm_80", "bang:mlu370", "xpu:xpu3"
MEMORY_BOUND = [
    "paged_decode",
    "paged_decode_padded",
    "reshape_and_cache",
    "moe_route",
    "moe_route_topk",
    "swiglu",
    "add_rms_norm",
    "rms_norm_backward",
    "adamw",
    "dropout",
    "w4a16_gemv",
    "per_token_int8",
    "causal_conv1d",
    "gated_delta_step",
    "histogram",
    "embedding_backward",
]


def scalar_share(module: tx.Module, inputs: Arrays) -> float:
    """Returns the share of the operations on data that the scalar unit does, where each lane of a vector counts."""
    done = collections.Counter[bool]()
    for counts in counts_at(module, [inputs[name].shape for name in module.inputs]):
        for item, amounts in counts.items.items():
            if item.quantity is Quantity.ELEMENTS and item.instruction != BOOKKEEPING:
                done[item.subject == SCALAR] += round(counts.total(amounts)[0])
    return done[True] / done.total()


def arena_bytes(module: tx.Module, inputs: Arrays) -> int:
    """Returns the memory that a call takes for what passes between its kernels."""
    backend: Any = artifact_of(module).backend
    dims, interface = dims_of(module, inputs), backend.host.interface
    return interface.arena_size([dims[dim] for dim in interface.dims], backend.workers)


def predictions(names: Sequence[str] = ()) -> None:
    rows = []
    for name in names or WORKLOADS:
        inputs, row = WORKLOADS[name].inputs(), [f"`{name}`"]
        for target in (CUDA, BANG, XPU):
            module = tx.compile(WORKLOADS[name].op, target)
            estimate = module.estimate({dim.name: size for dim, size in dims_of(module, inputs).items()})
            cell = f"{duration(estimate.seconds)}, {len(estimate.launches)}, {arena_bytes(module, inputs) / 1e6:.1f}"
            row += [cell] if target == CUDA else [cell, f"{scalar_share(module, inputs):.1%}"]
        rows.append(row)
    method.report(["Predicted time, launches, MB between them", CUDA, BANG, "Scalar", XPU, "Scalar"], rows)


def simulated(name: str, target: str, in_f16: bool = False) -> tuple[Any, Arrays, Arrays]:
    """Returns the counters, inputs and outputs of a run whose results agree with the cpu's."""
    workload, types = WORKLOADS[name], {}
    if in_f16:
        declared = input_types(artifact_of(tx.compile(workload.op, "reference")).program)
        types = {key: text.replace("f32", "f16") for key, text in declared.items()}

    def run(module: tx.Module) -> tuple[Any, Arrays, Arrays]:
        inputs = {key: x.astype(F16) if in_f16 and x.dtype == np.float32 else x for key, x in workload.inputs().items()}
        return module, inputs, module.run(inputs)

    module, inputs, outputs = run(tx.compile(workload.op, target, simulate=True, types=types))
    expected = run(tx.compile(workload.op, "cpu", types=types))[2]
    check(name, list(outputs.values()), list(expected.values()), max(workload.tolerance, 4e-3 * in_f16))
    return module.counters, inputs, outputs


def traffic(names: Sequence[str] = ()) -> None:
    rows = []
    for name in (name for name in MEMORY_BOUND if not names or name in names):
        runs = [simulated(name, target) for target in (BANG, XPU)]
        minimum = WORKLOADS[name].minimum(*runs[0][1:])
        moved = (f"{counters.global_bytes / minimum:.2f}x" for counters, _, _ in runs)
        rows.append([f"`{name}`", f"{minimum / 1e6:.1f}", *moved])
    method.report(["Bytes moved, counted", "Minimum, MB", BANG, XPU], rows)


def _causal_products(q: Any, cu: Any, **_: Any) -> int:
    lengths = np.diff(cu)
    return int((lengths * (lengths + 1)).sum()) * q[0].size


def _dense_attention(q: Any, cu: Any, **_: Any) -> tuple[tx.Op, list[tuple[int, ...]]]:
    """Returns unmasked attention over as many sequences, each of the mean length."""
    (tokens, heads, width), count = q.shape, len(cu) - 1
    return tx.op(lambda q, k, v: tx.ops.attention(q, k, v)), [(count, heads, tokens // count, width)] * 3


def _dense_product(x: Any, w: Any, **_: Any) -> tuple[tx.Op, list[tuple[int, ...]]]:
    """Returns a batched product that gives each expert the mean number of rows."""
    return tx.op(lambda x, w: x @ w), [(len(w), len(x) // len(w), x.shape[1]), w.shape]


def _dense_bytes(op: tx.Op, shapes: list[tuple[int, ...]], target: str, dtype: str) -> int:
    names = op.__wrapped__.__code__.co_varnames  # type: ignore[attr-defined]
    types = {name: f"{dtype}[{', '.join(f'N{size}' for size in shape)}]" for name, shape in zip(names, shapes)}
    module = tx.compile(op, target, simulate=True, types=types)
    module(*(np.zeros(shape, F16 if dtype == "f16" else np.float32) for shape in shapes))
    return module.counters.global_bytes  # type: ignore[union-attr]


# For each, the multiply-adds that it needs, and the dense operator of its size.
PRODUCTS: dict[str, tuple[Any, Any]] = {
    "varlen_attention": (_causal_products, _dense_attention),
    "varlen_attention_masked": (_causal_products, _dense_attention),
    "grouped_gemm": (lambda x, w, **_: len(x) * w[0].size, _dense_product),
    "grouped_gemm_blocked": (lambda x, w, **_: len(x) * w[0].size, _dense_product),
    "w8a8": (lambda a, b, **_: len(a) * b.size, None),
    "w4a16_gemm": (lambda x, qw, **_: x.size * qw.shape[1], None),
    "fp8_matmul": (lambda a, b, **_: len(a) * b.size, None),
}


def products(names: Sequence[str] = ()) -> None:
    rows = []
    for name, (needed, dense) in ((name, x) for name, x in PRODUCTS.items() if not names or name in names):
        rows.append([f"`{name}`"])
        for target in (BANG, CUDA):
            in_f16 = bool(dense) and target == CUDA
            counters, inputs, _ = simulated(name, target, in_f16)
            peer = dense and _dense_bytes(*dense(**inputs), target, "f16" if in_f16 else "f32")
            rows[-1].append(f"{counters.multiply_adds / needed(**inputs):.2f}x")
            rows[-1].append(f"{counters.global_bytes / peer:.2f}x" if peer else "")
    method.report(
        ["On the matrix unit, counted", *(x for t in (BANG, CUDA) for x in (f"{t}, products", "Bytes"))], rows
    )
