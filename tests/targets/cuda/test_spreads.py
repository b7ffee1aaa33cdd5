"""Kernels that memory bounds: rows in registers, long rows, thin products and scans."""

import re

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, assert_matches_reference, build, is_simulated, normal, program_of
from tests.variants import assert_runs_right, preferring, rotating_preferred_ways
from texpr.artifacts.build import compile_whole
from texpr.targets.cuda import nvrtc
from texpr.targets.registry import Options

BF16 = ml_dtypes.bfloat16


def forced(op, number):
    with rotating_preferred_ways(number):
        return compile_whole(program_of(op), "cuda:sm_80", Options(simulate=is_simulated("cuda")), None)


def typed(formula, *types):
    return tx.op(**dict(zip(formula.__code__.co_varnames, types)))(formula)


@pytest.mark.parametrize(("way", "launches"), [(0, 1), pytest.param(1, 3, marks=pytest.mark.slow)])
def test_an_online_sum_keeps_the_infinities_and_nans_of_a_long_row(way, launches):
    op = typed(lambda x: (tx.ops.softmax(x), tx.ops.logsumexp(x, 1)), "f32[7, 42000]")
    module, x = forced(op, way), normal(7, 42000)
    assert "rescaled online" in module.explain() and len(module.estimate({}).launches) == launches
    x[0, :30000], x[1], x[2, 20000], x[3, 5], x[4] = -np.inf, -np.inf, np.inf, np.nan, -3.4e38
    x[5] = np.linspace(-300, 300, 42000)  # the maximum grows in every tile
    for actual, expected in zip(module(x), tx.compile(op, "reference")(x)):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-30)


@pytest.mark.slow
def test_each_capacity_takes_rows_up_to_its_own_length():
    def add_and_norm(x, residual, w):
        return {"y": tx.ops.layer_norm(x + residual, w), "total": x + residual}

    op = typed(add_and_norm, "bf16[B, H]", "bf16[B, H]", "bf16[H]")
    shapes = [(5, 8), (19, 256), (5, 264), (2, 1032), (2, 4096), (1, 8200), (1, 32776), (3, 12), (0, 8), (2, 0)]
    cases = [[normal(*own, dtype=BF16, seed=seed) for seed, own in enumerate([s, s, s[1:]])] for s in shapes]
    assert_matches_reference(op, "cuda", *cases, tolerance=8e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "passes"), [(32_000, 1), (50_000, 1.35)])
def test_as_much_of_a_long_row_as_fits_stays_in_shared_memory(length, passes):
    op, x = typed(lambda x: tx.ops.rms_norm(x), "bf16[2, H]"), normal(2, length, dtype=BF16)
    module = preferring(lambda nest: bool(nest.spread and nest.spread.repeated_reads), op, "cuda:sm_80")
    assert_runs_right(module, op, [x], 8e-3)
    if is_simulated("cuda"):
        assert 1 <= module.counters.global_bytes / x.nbytes - 1 <= passes


def test_state_is_read_before_any_of_it_is_replaced():
    def step(a, b, w):
        return {"a": tx.ops.rms_norm(a + b, w), "b": a - b}

    op = typed(step, "inout f32[5, 520]", "inout f32[5, 520]", "f32[520]")
    module = build(op, "cuda") if is_simulated("cuda") else pytest.skip("needs arrays of the host")
    assert_runs_right(module, op, [normal(5, 520), normal(5, 520, seed=1), normal(520)])


def gathered(table, ids, test):
    return tx.compute(lambda t, c: tx.where(test(t, c), table[ids[t], c], 0.0))


def behind_two_conditions(table, ids):
    return gathered(table, ids, lambda t, c: t < 5) + gathered(table, ids, lambda t, c: ids[t] >= 2)


def behind_a_condition_on_each_lane(table, ids):
    return gathered(table, ids, lambda t, c: t < 5) + gathered(table, ids, lambda t, c: (c % 3 == 0) & (ids[t] >= 2))


def behind_a_total(table, ids):
    first = tx.sum(gathered(table, ids, lambda t, c: t < 5), 1) + tx.cast(ids, "f32")
    return gathered(table, ids, lambda t, c: (first[t] != 0) & (ids[t] >= 0))


def behind_a_condition_in_each_pass(table, ids):
    late = gathered(table, ids, lambda t, c: (t >= 5) & (ids[t] >= 0))
    return late - tx.max(gathered(table, ids, lambda t, c: t < 7), 1, keepdims=True)


def behind_another_condition_in_the_finish(table, ids):
    terms = tx.compute(lambda t, c: tx.where((c < 8) & (t < 5), table[ids[t], 0], table[0, c]))
    return tx.sum(terms, 1) + tx.compute(lambda t: tx.where(ids[t] >= 0, table[ids[t], 0], 0.0))


def behind_a_condition_on_the_row(table, ids):
    scale = tx.cast(ids, "f32")
    return tx.sum(tx.compute(lambda t, c: tx.where((c < 8) & (t < 7), table[ids[t], 0], table[1, c]) * scale[t]), 1)


@pytest.mark.quick(2)
@pytest.mark.parametrize("width", [64, 40_000])
@pytest.mark.parametrize(
    "formula",
    [
        behind_two_conditions,
        behind_a_condition_on_each_lane,
        behind_a_total,
        behind_a_condition_in_each_pass,
        behind_another_condition_in_the_finish,
        behind_a_condition_on_the_row,
    ],
)
def test_a_read_that_is_started_early_is_there_under_each_of_its_conditions(formula, width):
    op, ids = typed(formula, f"f32[9, {width}]", "i32[T]"), np.array([0, 3, 8, 1, 2, 7, 4, -99, 5, 1, -99], np.int32)
    module = forced(op, 0) if is_simulated("cuda") else build(op, "cuda")
    assert "fetch" in module.source
    assert_close(module(normal(9, width), ids), tx.compile(op, "reference")(normal(9, width), ids), 1e-4)


def test_a_gather_behind_a_test_of_data_moves_whole_vectors():
    op = typed(lambda table, ids: gathered(table, ids, lambda t, c: ids[t] >= 0), "f32[9, 64]", "i32[16]")
    assert re.search(r"fetch128\(table_v", forced(op, 0).source)


def product(weight):
    return lambda x, q, s: tx.compute(lambda m, n: tx.sum(lambda k: x[m, k] * weight(q, s, n, k)))


def _nibble(word, place):
    return (word.astype("i32") >> 4 * place) & 15


QUANTISED = {  # the codes' type and shape, the scales' shape, and a weight
    "bytes": ("i8", (24, 1280), (24, 10), lambda q, s, n, k: q[n, k] * s[n, k // 128]),
    "pairs": ("u8", (24, 640), (24, 10), lambda q, s, n, k: (_nibble(q[n, k // 2], k % 2) - 8) * s[n, k // 128]),
    "signed": ("i4", (1280, 24), (10, 24), lambda q, s, n, k: q[k, n] * s[k // 128, n]),
    "rows of pairs": ("u8", (640, 24), (10, 24), lambda q, s, n, k: _nibble(q[k // 2, n], k % 2) * s[k // 128, n]),
    "words": ("i32", (160, 24), (10, 24), lambda q, s, n, k: (_nibble(q[k // 8, n], k % 8) - 3) * s[k // 128, n]),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_weights_become_floats_exactly_and_with_no_conversion(name):
    dtype, codes, scales, weight = QUANTISED[name]
    op = typed(product(weight), "f32[3, 1280]", f"{dtype}{list(codes)}", f"f32{list(scales)}")
    rng, stage = np.random.default_rng(0), program_of(op).inputs[1]
    q = rng.integers(stage.dtype.lowest, stage.dtype.highest + 1, codes).astype(stage.dtype.numpy)
    x, s = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((3, 1280), scales))
    module = assert_matches_reference(op, "cuda", (x, q, s), tolerance=0)
    assert not re.search(r"cvt\.rn\.f32\.[su]", nvrtc.compile_source(module.source, 90).ptx)


@pytest.mark.quick(1)
@pytest.mark.parametrize(("shape", "axis", "way"), [((2, 20000), 1, 1), ((9, 72), 1, 0), ((1200, 12), 0, 2)])
def test_a_scan_and_its_casts_are_computed_together(shape, axis, way):
    op = typed(lambda x: tx.scan(2 * x, axis) - 1, f"f16{list(shape)}")
    module, x = forced(op, way), np.random.default_rng(0).integers(-1, 2, shape).astype(np.float16)
    assert len(module.estimate({}).launches) == (3 if way else 1)
    assert_close(module(x), 2 * np.cumsum(x, axis) - 1, 0)


@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.float64])
def test_a_scan_and_a_sum_of_each_wide_type(dtype):
    x = np.random.default_rng(0).integers(0, 1 << 20, (3, 72)).astype(dtype)
    op = typed(lambda x: (tx.scan(x, 1), tx.sum(x, 1)), f"{x.dtype.kind}{8 * x.itemsize}[3, 72]")
    module = assert_matches_reference(op, "cuda", (x,), tolerance=0)
    assert "before_sum" in module.source and nvrtc.compile_source(module.source, 90).ptx


@pytest.mark.quick(1)
@pytest.mark.parametrize("way", [1, 0])
def test_a_position_is_that_of_the_first_extreme_or_nan(way):
    op, x = typed(lambda x: (tx.argmax(x, 1), tx.argmin(x, 1)), "f16[4, 42000]"), normal(4, 42000, dtype=np.float16)
    x[0, [41000, 9000]], x[1, [30000, 20001]], x[2] = 9, np.nan, -np.inf
    assert_close(forced(op, way)(x), (np.argmax(x, 1), np.argmin(x, 1)))


def test_sums_that_are_read_at_other_places_are_not_taken_along_the_row():
    def chosen(x, ids):
        sums = tx.sum(x, 2)
        return tx.compute(lambda i, j: tx.where(ids[j] < 32, sums[i, ids[j]], 0.0)), tx.sum(x, 2) / tx.sum(sums, 1)[
            :, None
        ]

    x, ids = abs(normal(3, 32, 32)), np.array([5, 99, 31], np.int32)
    assert_matches_reference(typed(chosen, "f32[3, 32, 32]", "i32[3]"), "cuda", (x, ids))


def test_spare_threads_test_no_subscript():
    op = typed(lambda table, ids: tx.ops.rms_norm(table[ids]), "f32[5, 32]", "i32[B]")
    module = assert_matches_reference(op, "cuda", (normal(5, 32), np.array([4, -1, 0], np.int32)))
    with pytest.raises(IndexError):
        module(normal(5, 32), np.array([4, 5, 0], np.int32))


BOUND_BY_MEMORY = {  # the formula, its operands' shapes, and the barriers of its kernel
    "softmax": (lambda x: tx.ops.softmax(x), ["16384, 4096"], 2),
    "product": (lambda x, w: x @ w.T, ["1, 4096", "14336, 4096"], 1),
    "layer norm": (lambda x, w, b: tx.ops.layer_norm(x, w, b), ["65536, 1152", "1152", "1152"], 0),
    "gelu": (lambda x, b: tx.ops.gelu(x + b), ["32768, 3072", "3072"], 0),
    "gated": (lambda x, g, u: tx.ops.silu(x @ g.T) * (x @ u.T), ["1, 2048", "16384, 2048", "16384, 2048"], 1),
    "columns": (lambda x: tx.mean(x, 0), ["16384, 8192"], 1),
    "vector times matrix": (lambda x, w: x @ w, ["1, 8192", "8192, 16384"], 1),
    "long rows": (lambda x: tx.ops.softmax(x), ["1024, 128256"], 2),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", BOUND_BY_MEMORY)
def test_several_vectors_are_in_flight_before_any_arithmetic(name):
    formula, shapes, barriers = BOUND_BY_MEMORY[name]
    module = tx.compile(typed(formula, *(f"bf16[{shape}]" for shape in shapes)), "cuda:sm_90")
    estimate, binary = module.estimate({}), nvrtc.compile_source(module.source, 90)
    launch = estimate.launches[0]
    assert launch.seconds > 0.98 * estimate.seconds  # at most a small join follows
    assert launch.bound == "memory bandwidth" and not binary.usage[launch.kernel].spilled_bytes
    ptx = binary.ptx_of(launch.kernel)
    loads = [load.start() for load in re.finditer(r"ld\.global\.v4", ptx)]
    assert not re.search(r"\b(fma|add|mul|max)\S*\.f32", ptx[loads[0] : loads[1]])
    assert ptx.count("bar.sync") == barriers and ".f64" not in ptx
    assert ("ex2.approx.ftz" in ptx) == (name in ("softmax", "gelu", "gated", "long rows"))
