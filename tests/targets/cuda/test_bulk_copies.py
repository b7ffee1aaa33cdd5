"""The kernels of `cuda:sm_90a`: bulk copies, a producer and consumers, persistent tiles, and clusters."""

import re

import numpy as np
import pytest

import texpr as tx
from tests.bulk import MACHINE, in_bulk, preferring_bulk, random_inputs
from tests.support import ON_GPU, assert_close, backend_of, program_of
from tests.targets.cuda.test_nvrtc import assert_clean
from tests.targets.exported import make_sim
from tests.variants import assert_runs_right
from texpr.artifacts.build import compile_whole
from texpr.targets.cuda import nvrtc
from texpr.targets.registry import Options


@tx.op(x="bf16[M, K]", w="bf16[N, K]")
def linear(x, w):
    return x @ w.transpose(1, 0)


@tx.op(x="f16[B, K, M]", w="f16[B, K, N]")
def batched(x, w):
    return x.transpose(0, 2, 1) @ w


@tx.op(q="f16[B, M, H, 80]", k="f16[B, N, H, 80]")
def heads(q, k):
    return q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)


@tx.op(x="bf16[M, 336]", w="bf16[2, 320, 264]")
def sliced(x, w):
    return x[3:, 16:] @ w[1]


@tx.op(x="bf16[M, 320]", w="bf16[320, 264]", bias="bf16[264]", r="bf16[M, 264]")
def residual(x, w, bias, r):
    return tx.ops.gelu(x @ w + bias) + r


@tx.op(x="bf16[M, 320]", w="bf16[320, 264]", scale="f32[M, 1]", r="f32[M, 264]")
def wide_result(x, w, scale, r):
    return (x @ w).astype("f32") * scale + r


@tx.op(x="bf16[M, 320]", w="bf16[320, 264]", v="bf16[320, 264]")
def gated(x, w, v):
    return tx.ops.silu(x @ w) * (x @ v)


@tx.op(x="bf16[M, 320]", w="bf16[320, 128]", z="bf16[M, 192]", v="bf16[192, 128]")
def two_sums(x, w, z, v):
    return x @ w + z @ v


@tx.op(x="bf16[M, 320]", w="bf16[320, 256]")
def prologue(x, w):
    return tx.ops.relu(x) @ w


@tx.op(x="f16[B, H, W, 64]", w="f16[3, 3, 64, 256]")
def window(x, w):
    padded = tx.ops.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])

    def element(b, i, j, n):
        return tx.sum(lambda r, s, c: padded[b, i + r, j + s, c] * w[r, s, c, n])

    return tx.compute(element, shape=(*x.shape[:3], 256))


@tx.op(x="i8[M, 640]", w="i8[256, 640]", scale="f32[256]")
def of_bytes(x, w, scale):
    return ((x.astype("i32") @ w.astype("i32").transpose(1, 0)).astype("f32") * scale).astype("bf16")


# Each has tails, more terms than a ring has slots, and more tiles than the simulated card has multiprocessors.
PRODUCTS = [
    (linear, {"M": 450, "N": 264, "K": 328}),
    (residual, {"M": 450}),
    (batched, {"B": 3, "M": 136, "N": 72, "K": 100}),
    (heads, {"B": 2, "H": 3, "M": 130, "N": 72}),
    (sliced, {"M": 453}),
    (wide_result, {"M": 450}),
    (gated, {"M": 450}),
    (two_sums, {"M": 700}),
    (prologue, {"M": 700}),
    (window, {"B": 2, "H": 14, "W": 17}),
    (of_bytes, {"M": 450}),
]


def run(module, op, dims):
    """Compares with the reference, and returns the simulator's counters. A card has none."""
    assert_runs_right(module, op, random_inputs(op, dims), 2e-2)
    return backend_of(module).counters


def assert_compiles_well(module):
    """A kernel that trades registers counts on starting with all that its threads can have."""
    result = nvrtc.compile_source(module.source, 90)
    assert_clean(result)
    assert "Performance Loss" not in result.log and "setmaxnreg" not in result.log
    for kernel in backend_of(module).schedule.kernels:
        if "setmaxnreg" in result.ptx_of(kernel.name):
            assert result.usage[kernel.name].registers == 65536 // (kernel.threads + kernel.producers) // 8 * 8
    return result


@pytest.mark.quick(2)
@pytest.mark.parametrize("cluster", [2, 1])
@pytest.mark.parametrize(("op", "dims"), PRODUCTS, ids=lambda x: getattr(x, "name", ""))
def test_products_move_boxes_and_the_model_counts_their_bytes(op, dims, cluster):
    module = in_bulk(op, cluster)
    counted, predicted = run(module, op, dims), module.estimate(dims)
    assert max(kernel.cluster for kernel in backend_of(module).schedule.kernels) == cluster
    if not ON_GPU:
        assert counted.bulk_copies > 0
        assert predicted.global_bytes == pytest.approx(counted.global_bytes, rel=0.02)
        assert predicted.multiply_adds == pytest.approx(counted.multiply_adds, rel=0.02)
    assert_compiles_well(module)


@pytest.mark.slow
def test_other_sizes_fall_back():
    module = in_bulk(linear)
    odd_pitches = [{"M": 130, "N": 72, "K": 68}, {"M": 130, "N": 68, "K": 72}]
    others = [*odd_pitches, *({"M": 8, "N": 8, "K": 8, empty: 0} for empty in "MNK")]
    counted = [run(module, linear, dims) for dims in (*others, {"M": 5, "N": 8, "K": 8})]
    assert ON_GPU or [each.bulk_copies > 0 for each in counted] == [False] * len(others) + [True]


@pytest.mark.slow
def test_a_tail_does_not_read_the_next_batch():
    x, w = random_inputs(batched, {"B": 2, "M": 8, "N": 8, "K": 70})
    x[1], w[1] = np.nan, np.nan
    assert np.isfinite(in_bulk(batched)(x, w)[0]).all()


@tx.op(x="bf16[M, 64]", w="bf16[64, 136]", v="bf16[136, 72]")
def layers(x, w, v):
    """The first product's result lies in the arena, after another tensor."""
    return tx.scan(tx.scan(x, 0, "max") @ w, 0, "max") @ v


@pytest.mark.slow
def test_the_launcher_encodes_maps_of_the_arena_and_of_views(cupy):
    with preferring_bulk(cluster=1):
        module = compile_whole(program_of(layers), MACHINE, Options(), None)
    x, w, v = random_inputs(layers, {"M": 140})
    expected, weights = tx.compile(layers, "reference")(x, w, v), [cupy.asarray(w), cupy.asarray(v)]
    for skipped in (0, 1, 3):
        weights[0] = cupy.asarray(np.concatenate([w[:skipped], w]))[skipped:]
        assert_close(module(cupy.asarray(x), *weights).get(), expected, 2e-2)
    assert sum(bool(kernel.maps) for kernel in backend_of(module).schedule.kernels) == 2


@pytest.mark.slow
def test_an_exported_folder_passes_its_check_under_the_simulator(tmp_path):
    in_bulk(layers).export(tmp_path)
    result = make_sim(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def attention(head, causal):
    shapes = {name: f"bf16[B, 2, {length}, {head}]" for name, length in zip("qkv", "STT")}
    return tx.op(**shapes)(lambda q, k, v: tx.ops.attention(q, k, v, causal=causal))


@pytest.mark.quick(1)
@pytest.mark.parametrize(("head", "causal", "cluster"), [(64, True, 1), (128, False, 2), (80, False, 1)])
def test_attention_has_a_producer_and_groups_that_do_not_wait_for_each_other(head, causal, cluster):
    op, dims = attention(head, causal), {"B": 1, "S": 450, "T": 300 if not causal else 460}
    module = in_bulk(op, cluster)
    counted, kernel = run(module, op, dims), backend_of(module).schedule.kernels[0]
    assert {view.tensor.name for view in kernel.maps} >= {"q", "k", "v"} and kernel.threads == (
        384 if head == 64 else 256
    )
    assert ON_GPU or module.estimate(dims).global_bytes == pytest.approx(counted.global_bytes, rel=0.02)
    assert (kernel.cluster, kernel.is_persistent) == (cluster, not causal)
    result = assert_compiles_well(module)
    # A causal tile's last values may need clearing, which is the only barrier of the consumers.
    assert set(re.findall(r"bar\.sync\s+(\d)", result.ptx_of(kernel.name))) <= ({"0", "2"} if causal else {"0"})


@tx.op(q="f16[B, S, 64]", k="f16[B, T, 64]", v="f16[B, T, 64]", lengths="i32[B]")
def ragged(q, k, v, lengths):
    """A length from data ends the keys and the values."""

    def weight(b, i, j):
        return tx.exp(tx.sum(lambda d: q[b, i, d] * k[b, j, d]) / 8)

    def element(b, i, e):
        return tx.sum(lambda j: weight(b, i, j) * v[b, j, e], extent=lengths[b])

    return tx.compute(element, shape=q.shape).astype("f16")


@pytest.mark.slow
def test_bounds_from_data_reach_the_producer_and_what_lies_beyond_them_is_cleared():
    q, k, v, _ = random_inputs(ragged, {"B": 3, "S": 140, "T": 400})
    lengths = np.array([333, 0, 70], np.int32)
    for number, length in enumerate(lengths):
        k[number, length:] = v[number, length:] = np.nan
    module = in_bulk(ragged)
    assert "messages[" in module.source and "sync_consumers<2>" in module.source
    assert_runs_right(module, ragged, [q, k, v, lengths], 2e-2)
    assert ON_GPU or backend_of(module).counters.bulk_copies > 0
    assert_compiles_well(module)
    with pytest.raises(IndexError, match="out of range"):
        module(q, k, v, np.array([5, 5, 401], np.int32))


@tx.op(x="bf16[M, 64]", w="bf16[V, 64]")
def log_sum(x, w):
    return tx.log(tx.sum(tx.exp(x @ w.transpose(1, 0)), -1))


@pytest.mark.slow
def test_a_chain_with_wide_slabs_keeps_to_the_groups_that_ptxas_accepts():
    module = in_bulk(log_sum)
    counted = run(module, log_sum, {"M": 200, "V": 600})
    assert ON_GPU or counted.bulk_copies > 0
    assert_compiles_well(module)


def test_large_products_are_what_the_plan_promised():
    module = tx.compile(residual, MACHINE)
    result = assert_compiles_well(module)
    (launch,) = module.estimate({"M": 1 << 16}).launches
    ptx = result.ptx_of(launch.kernel)
    promised = ["cp.async.bulk.tensor.2d.shared::cluster", "cp.async.bulk.tensor.2d.global", "stmatrix", "mbarrier."]
    assert [word for word in [*promised, "wgmma.wait_group.sync.aligned 1"] if word not in ptx] == []
    assert "cp.async.cg" not in ptx and len(re.findall(r"\bbar(rier)?\.(sync|cluster\.wait)", ptx)) == 1


def test_the_usual_machine_has_no_bulk_copies():
    assert "cp.async.bulk" not in tx.compile(residual, "cuda:sm_90").source
