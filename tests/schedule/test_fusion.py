"""What becomes one kernel, and that each variant of it is right."""

import dataclasses
import re

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_matches_reference, backend_of, normal, program_of
from texpr.artifacts.build import compile_whole
from texpr.runtime import report
from texpr.runtime.module import artifact_of
from texpr.schedule.plan import default_plan
from texpr.targets.registry import Options


def weight(*shape, seed=0):
    return tx.constant(normal(*shape, seed=seed) / 8)


def heads(x):
    return x.reshape(*x.shape[:2], 3, 16).transpose(0, 2, 1, 3)


def attention(x):
    q, k, v = (heads(x @ weight(48, 48, seed=seed) + weight(48)) for seed in range(3))
    scores = q @ k.transpose(0, 1, 3, 2) / 4
    causal = tx.compute(lambda b, h, s, t: tx.where(t <= s, scores[b, h, s, t], -np.inf))
    return (tx.ops.softmax(causal) @ v).transpose(0, 2, 1, 3).reshape(x.shape)


@pytest.mark.parametrize(
    ("formula", "kernels"),
    [
        (lambda x: tx.tanh(x * 2 + x[:, :1]).T[1:] + 1, 1),
        (lambda x: tx.ops.layer_norm(tx.exp(x) + x, weight(48), weight(48)), 1),
        (lambda x: tx.ops.softmax(x, 1), 1),
        (lambda x: (tx.mean(x, 2), tx.max(x * x, 2)), 1),
        (lambda x: tx.ops.gelu(x @ weight(48, 70) + weight(70)) * 2, 1),
        (lambda x: tx.ops.silu(x @ weight(48, 70)) * (x @ weight(48, 70, seed=1)), 1),
        (lambda x: tx.ops.softmax(tx.ops.rms_norm(x) @ weight(48, 20)), 1),
        (lambda x: x * tx.ops.softmax(weight(48, 48) @ weight(48)), 1),
        (attention, 2),
    ],
)
def test_kernel_counts(cpu, formula, kernels):
    cases = [[normal(*shape, 48)] for shape in [(1, 1), (2, 29), (0, 3), (1, 130)]]
    module = assert_matches_reference(tx.op(x="f32[B, S, 48]")(formula), cpu, *cases)
    assert len(module.kernels) == kernels


def test_a_tile_holds_a_vector_along_the_axis_that_a_reduction_reads():
    @tx.op(x="f32[N, 64]")
    def ranks(x):
        return tx.compute(lambda i, n: tx.sum(lambda k: tx.cast(x[n, k] < x[n, i], "i32")))

    module = assert_matches_reference(ranks, "cpu", [normal(3, 64)], [normal(125, 64)])
    tiles = report.level(None, artifact_of(tx.compile(ranks, "cpu:avx2")), "tile")
    assert len(module.kernels) == 1
    assert re.search(r"\bi_tile = .*maximum\(.*, 8\)", tiles), tiles


def test_equal_layers_share_their_code_and_their_memory():
    def layers(x, count):
        for seed in range(count):
            x = tx.ops.layer_norm(x @ weight(300, 300, seed=seed) + x)
        return x

    op = tx.op(layers)
    few, many = (tx.compile(op, "cpu:avx2", types={"x": "f32[M, 300]"}, params={"count": n}) for n in (2, 8))
    assert len({kernel.name for kernel in many.kernels}) == len({kernel.name for kernel in few.kernels}) == 2
    assert len(backend_of(many).host.slots) == 2


def test_each_size_regime_has_a_variant(target):
    op = tx.op(x="f32[B, H]")(lambda x: tx.ops.softmax(x))
    module = assert_matches_reference(op, target, [normal(9, 100)], [normal(1, 200_001)], [normal(3, 0)], threads=2)
    assert "1. when " in module.explain()
    assert " otherwise:" in module.explain()


def test_variants_share_one_packed_weight():
    w = weight(16, 40)
    op = tx.op(x="f32[B, 16]", y="f32[40, N]")(lambda x, y: tx.exp(x @ w) @ y)
    module = assert_matches_reference(op, "cpu", (normal(30, 16), normal(40, 9)), (normal(1, 16), normal(40, 9000)))
    assert len(backend_of(module).schedule.steps[0].variants) == 2
    assert [packed.name for packed in backend_of(module).host.weights] == ["constant.packed"]


def test_a_division_that_feeds_a_jump_stays_exact():
    op = tx.op(a="f32[M, K]", b="f32[K, N]")(lambda a, b: tx.floor(a @ b / 41))
    a, b = 41 * np.arange(500, dtype=np.float32)[:, None], np.ones((1, 16), np.float32)
    np.testing.assert_array_equal(op(a, b), np.floor(a @ b / 41))


def test_a_long_chain_needs_no_deep_recursion():
    def chain(x):
        for step in range(600):
            x = x * 0.999 + step % 3
        return x

    assert_matches_reference(tx.op(x="f32[N]")(chain), "cpu", [normal(20)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tiles": (1,)}, "1 tile sizes"),
        ({"depth": 0}, "at least 1"),
        ({"block_rows": 99}, "at most 8 rows"),
        ({"tiles": (2, 6, 16)}, "only rows and columns"),
    ],
)
def test_an_illegal_plan_is_refused(change, message):
    program = program_of(tx.op(a="f32[B, M, K]", b="f32[B, K, N]")(lambda a, b: a @ b))
    with pytest.raises(ValueError, match=message):
        compile_whole(program, "cpu", Options(), lambda *args: dataclasses.replace(default_plan(*args), **change))


def test_a_single_row_is_fused_too(target):
    op = tx.op(x="f32[1, N]")(lambda x: tx.ops.softmax(x))
    assert len(assert_matches_reference(op, target, [normal(1, 77)], [normal(1, 200_001)]).kernels) == 1


def test_a_constant_that_ignores_the_summed_axis_is_not_packed():
    w = tx.constant(np.arange(20, dtype=np.int32))
    op = tx.op(a="i32[M, K]")(lambda a: tx.compute(lambda m, n: tx.sum(lambda k: a[m, k] * w[n])))
    assert_matches_reference(op, "cpu", [np.arange(21, dtype=np.int32).reshape(3, 7)])
