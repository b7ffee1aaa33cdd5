"""Launches, copies and arithmetic that a formula does not need."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import texpr as tx
from benchmarks.kernels import formulas
from tests.support import arena_bytes, assert_close, assert_matches_reference, build, normal, program_of
from texpr.artifacts.build import compile_whole
from texpr.schedule.plan import default_plan
from texpr.targets.registry import Options


def assert_updates_match(op, target, inputs, tolerance):
    module = build(op, target)
    ours, theirs = ({name: x.copy() for name, x in zip(module.inputs, inputs)} for _ in range(2))
    actual, expected = module.run(ours), tx.compile(op, "reference").run(theirs)
    assert_close((*actual.values(), *ours.values()), (*expected.values(), *theirs.values()), tolerance)
    return module


def test_adamw_is_one_launch_in_place(target):
    vectors = [normal(3000), normal(3000, seed=1), normal(3000, seed=2) ** 2, normal(3000, seed=3)]
    module = assert_updates_match(formulas.adamw, target, [*vectors, np.float32(0.01), np.float32(3)], 1e-5)
    estimate = module.estimate({"N": 1 << 22})
    assert len(estimate.launches) == 1 and arena_bytes(module, {"N": 1 << 22}) < 1 << 20
    if target.startswith(("bang", "xpu")):
        assert estimate.global_bytes <= 1.01 * 7 * 4 * 2**22


def test_a_residual_of_16_bits_is_updated_in_place(target):
    inputs = [normal(5, 700, dtype=bfloat16), normal(5, 700, dtype=bfloat16, seed=1), normal(700, dtype=bfloat16)]
    module, dims = assert_updates_match(formulas.add_rms_norm, target, inputs, 1e-2), {"T": 1024, "H": 4096}
    assert len(module.estimate(dims).launches) == 1


def test_states_that_need_each_others_old_values(target):
    @tx.op(a="inout f32[N]", b="inout f32[N]", c="inout f32[N]")
    def rotate(a, b, c):
        return {"a": b + 1, "b": a * c, "c": c[::-1] - a}

    assert_updates_match(rotate, target, [normal(2500, seed=seed) for seed in range(3)], 1e-6)


def test_a_filter_along_time_is_not_transposed(target):
    cases = [[normal(2, 5, length), normal(5, 4), normal(5)] for length in (1, 3, 70, 1100)]
    module, dims = assert_matches_reference(formulas.causal_conv1d, target, *cases), {"B": 1, "D": 2048, "L": 2048}
    estimate = module.estimate(dims)
    assert len(estimate.launches) == 1
    if target.startswith(("bang", "xpu")):
        assert estimate.global_bytes <= 1.3 * 2 * 2048 * 2048 * 4


def test_a_repeated_sum_is_computed_once():
    def repeated(a, b):
        def dot(i, j):
            return tx.sum(lambda k: a[i, k] * b[k, j])

        return tx.compute(lambda i, j: dot(i, j) * tx.sigmoid(dot(i, j)))

    module = tx.compile(tx.op(a="f16[M, K]", b="f16[K, N]")(repeated), "bang")
    assert module.estimate(dict.fromkeys("MKN", 512)).multiply_adds == 512**3


def test_a_product_with_few_tiles_splits_its_terms(target):
    op = tx.op(a="f32[32, K]", b="f32[K, 32]")(lambda a, b: tx.maximum(a @ b, 0))
    module = assert_matches_reference(op, target, *([normal(32, k), normal(k, 32)] for k in (0, 100, 9001)))
    if not target.startswith("cpu"):
        assert module.estimate({"K": 65536}).launches[0].tasks >= 32


@pytest.mark.parametrize("depth", [1, 300])
def test_the_last_part_of_a_split_product_is_short(depth):
    program = program_of(tx.op(a="f32[8, K]", b="f32[K, 16]")(lambda a, b: a @ b))
    a, b = normal(8, 9001), normal(9001, 16)
    module = compile_whole(program, "cpu", Options(threads=4), lambda *args: replace(default_plan(*args), depth=depth))
    assert len(module.estimate({"K": 9001}).launches) == 2
    assert_close(module(a, b), a @ b)


@pytest.mark.parametrize("target", ["cuda:sm_80", "bang"])
def test_a_cached_prompt_uses_the_matrix_unit(target):
    @tx.op(**dict.fromkeys("qkv", "f16[1, 4, S, 64]"), cache="f16[2, 1, 4, 512, 64]", position="i32[1]")
    def prompt(q, k, v, cache, position):
        return tx.ops.cached_attention(q, k, v, cache[0], cache[1], position)[0]

    inputs = [normal(1, 4, 200, 64, dtype=np.float16, seed=seed) for seed in range(3)]
    inputs += [normal(2, 1, 4, 512, 64, dtype=np.float16), np.int32([30])]
    module = tx.compile(prompt, target, simulate=True)
    assert_close(module(*inputs), tx.compile(prompt, "reference")(*inputs), 2e-3)
    needed = 2 * 4 * 64 * sum(range(31, 231))
    assert needed <= module.counters.multiply_adds <= 3 * needed  # a tile is larger than this prompt can fill
