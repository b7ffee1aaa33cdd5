"""On a GPU, a team of threads shares the state that a recurrence has at one point."""

import numpy as np
import pytest

import texpr as tx
from benchmarks.kernels import formulas
from tests.support import assert_close, assert_matches_reference, build, normal
from texpr.ir.dtypes import dtype_of

SCAN = {"B": 1, "L": 1024, "D": 1536}


def has_teams(module, dims):
    return any("_teams" in launch.kernel for launch in module.estimate(dims).launches)


@tx.op(x="f32[L, B, N]", start="f32[B, N]")
def normalised(x, start):
    """It keeps a vector and a scalar of each step, and its state has one of each."""

    def step(t, state):
        h, scale = state
        h = h * scale[:, None] + x[t] - tx.max(x[t] + h, axis=1, keepdims=True) / 4
        return (h, 1 / (1 + tx.sum(h * h, axis=1))), (h, tx.min(h, axis=1))

    (last, scale), (every, least) = tx.recur(step, (start, tx.ops.ones(start.shape[:1])), x.shape[0])
    return last, scale, every, least


def inputs(length, batch, width):
    return normal(length, batch, width), normal(batch, width)


def test_a_symbolic_width_is_right_on_both_sides_of_each_capacity():
    widths = 1, 7, 16, 17, 64, 65, 128, 129, 256, 257
    module = assert_matches_reference(normalised, "cuda", inputs(0, 2, 5), *(inputs(3, 9, n) for n in widths))
    assert [has_teams(module, {"L": 3, "B": 9, "N": n}) for n in widths] == [n <= 256 for n in widths]


@pytest.mark.quick(1)
@pytest.mark.parametrize("width", [37, 2, 3, 16, 128, 500])
def test_a_fixed_width(width):
    module = assert_matches_reference(normalised, "cuda", inputs(20, 11, width), inputs(1, 1, width), dims={"N": width})
    assert has_teams(module, {"L": 20, "B": 11})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["i8", "u32", "i64", "f16", "bf16", "f64"])
def test_each_type_and_way_of_combining(dtype):
    @tx.op(x=f"{dtype}[L, B, 21]")
    def combined(x):
        def step(t, h):
            is_large = tx.max(h > 2, axis=1, keepdims=True)
            h = tx.where(is_large, x[t], h + x[t]).astype(dtype)
            return h, (tx.sum(h, axis=1), tx.prod(tx.minimum(h, 1), axis=1), tx.min(h, axis=1))

        return tx.recur(step, x[0], x.shape[0])[1]

    x = np.random.default_rng(0).integers(1, 3, (6, 5, 21)).astype(dtype_of(dtype).numpy)
    assert has_teams(assert_matches_reference(combined, "cuda", [x], tolerance=0), {"L": 6, "B": 5})


@pytest.mark.slow
def test_spare_threads_neither_fault_nor_hide_a_fault():
    @tx.op(table="f32[V]", ids="i32[L, B, N]")
    def looked_up(table, ids):
        def step(t, h):
            return h + tx.compute(lambda b, n: table[ids[t, b, n]]) - tx.sum(h, axis=1, keepdims=True) / 8, None

        return tx.recur(step, tx.ops.zeros(ids.shape[1:]), ids.shape[0])[0]

    table, ids = normal(9), np.random.default_rng(0).integers(0, 9, (4, 3, 11), np.int32)
    module = assert_matches_reference(looked_up, "cuda", (table, ids))
    assert has_teams(module, {"V": 9, "L": 4, "B": 3, "N": 11})
    ids[-1, -1, -1] = 9
    with pytest.raises(IndexError):
        module(table, ids)


def test_a_step_that_mixes_the_elements_has_no_teams():
    @tx.op(x="f32[L, B, 16]")
    def mirrored(x):
        return tx.recur(lambda t, h: (tx.ops.flip(h, 1) / 2 + x[t], None), x[0], x.shape[0])[0]

    module, x, h = build(mirrored, "cuda"), normal(3, 2, 16), normal(3, 2, 16)[0]
    for row in x:
        h = h[:, ::-1] / 2 + row
    assert_close(module(x), h)
    assert not has_teams(module, {"L": 3, "B": 2})


def test_many_points_with_a_small_state_each_keep_one_thread():
    module = tx.compile(formulas.selective_scan, "cuda:sm_90a", dims={"N": 16})
    assert has_teams(module, SCAN) and not has_teams(module, SCAN | {"B": 256})
    assert "cudaLaunchKernelEx" not in module.source and "const float* __restrict__ dt" in module.source
