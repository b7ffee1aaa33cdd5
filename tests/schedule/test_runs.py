"""Products whose operand is chosen by data are tiled in runs of rows that choose alike."""

import numpy as np
import pytest

import texpr as tx
from benchmarks.kernels import formulas
from tests.support import assert_close, assert_matches_reference, normal


@tx.op(x="f32[T, K]", w="f32[E, K, N]", expert="i32[T]")
def routed(x, w, expert):
    return tx.compute(lambda t, n: tx.sum(lambda k: x[t, k] * w[expert[t], k, n]))


def test_runs_of_any_length(target):
    choices = [[0] * 150, [2, 0, 1, -1] * 9, [1] * 70 + [0] + [2] * 131, []]
    cases = [[normal(len(each), 40), normal(3, 40, 50), np.array(each, np.int32)] for each in choices]
    module = assert_matches_reference(routed, target, *cases)
    assert "in runs that the data decides" in module.explain()
    with pytest.raises(IndexError):
        module(normal(3, 40), normal(3, 40, 50), np.array([0, 3, 0], np.int32))


@tx.op(x="f32[S, K]", w="f32[E, K, N]", expert="i32[T]", token="i32[T]")
def gathered(x, w, expert, token):
    return tx.compute(lambda t, n: tx.sum(lambda k: x[token[t], k] * w[expert[t], k, n]))


def test_rows_that_are_gathered(target):
    expert, token = np.repeat(np.int32([0, 2, 1]), 30), np.arange(90, dtype=np.int32) * 7 % 20 - 10
    module = assert_matches_reference(
        gathered, target, *([normal(10, k), normal(3, k, 50), expert, token] for k in (1, 300))
    )
    with pytest.raises(IndexError):
        module(normal(9, 300), normal(3, 300, 50), expert, token)
    assert "token moves" not in str(module.estimate({"S": 1024, "T": 2048, "K": 1024, "N": 1024, "E": 8}))


def test_runs_that_offsets_give(target):
    given = [normal(200, 40), normal(4, 40, 50), np.array([0, 90, 90, 93, 200], np.int32)]
    assert "in runs that the data decides" in assert_matches_reference(formulas.grouped_gemm, target, given).explain()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_80", "bang"])
def test_grouped_rows_take_the_matrix_unit(target):
    types = {"x": "f16[T, K]", "w": "f16[E, K, N]"}
    x, w = normal(512, 256, dtype=np.float16), normal(4, 256, 256, dtype=np.float16)
    given = [x, w, np.array([0, 100, 250, 314, 512], np.int32)]
    module = tx.compile(formulas.grouped_gemm, target, simulate=True, types=types)
    assert_close(module(*given), tx.compile(formulas.grouped_gemm, "cpu", types=types)(*given), 2e-3)
    assert 512 * 256 * 256 <= module.counters.multiply_adds <= 1.5 * 512 * 256 * 256
