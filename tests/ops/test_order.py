"""Sorting, selection and random numbers, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, build, normal, one_machine_of_each_target
from texpr.dsl.scalar import scalar
from texpr.ir.dtypes import U32
from texpr.ops.random import threefry


def with_ties(*shape, dtype="float32"):
    """Returns many equal values, the type's extremes, and for floats both zeros and NaNs of both signs."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(shape)
    if dtype.kind in "iu":
        odd = [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 1]
    else:
        odd = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-30]
    return rng.choice(np.concatenate([np.array(odd, dtype), rng.integers(-50, 50, 60).astype(dtype)]), shape)


def order_of(x, descending):
    """NumPy has no stable sort from the top, so this sorts the ranks."""
    ranks = np.unique(x if x.dtype.kind in "iub" else x.astype(np.float64), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, stable=True)


@pytest.mark.parametrize("descending", [False, True])
@one_machine_of_each_target
@pytest.mark.sampled
def test_a_sort_is_stable_and_puts_nan_last(descending, target):
    module = build(tx.op(x="f32[B, N]")(lambda x: tx.ops.argsort(x, -1, descending)), target)
    for shape in ((3, 5), (1, 64), (2, 65), (3, 700), (2, 0), (0, 9)):
        assert_close(module(x := with_ties(*shape)), order_of(x, descending))


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "dtype", ["float64", "float16", ml_dtypes.bfloat16, "int8", "uint32", "int64", "uint64", "bool"]
)
def test_every_type_sorts(dtype):
    x = with_ties(150, 2, dtype=dtype)
    expected = np.take_along_axis(x, order_of(x.T, True).T, 0)
    assert tx.ops.sort(x, 0, descending=True).tobytes() == expected.tobytes()


def test_a_long_sort():
    x = normal(300_001)
    np.testing.assert_array_equal(tx.ops.sort(x), np.sort(x))


@pytest.mark.parametrize(("count", "largest"), [(5, True), (50, False), (100, True)])
@one_machine_of_each_target
@pytest.mark.sampled
def test_top_k_takes_the_earlier_of_equals(count, largest, target):
    module = build(tx.op(x="f32[B, N]")(lambda x: tx.ops.topk(x, count, largest=largest)), target)
    for x in (with_ties(2, count), with_ties(3, 1300), normal(1, 4000), np.full((1, 700), np.nan, "f")):
        values, places = module(x)
        assert_close(places, order_of(x, largest)[:, :count])
        np.testing.assert_array_equal(values, np.take_along_axis(x, places, 1))


def test_top_k_needs_enough_elements():
    with pytest.raises(ValueError, match="fewer than 4"):
        tx.ops.topk(normal(3), 4)


@pytest.mark.parametrize("name", ["cuda:sm_80", "bang", "xpu"])
@pytest.mark.quick(1)
def test_a_sort_is_parallel_and_takes_n_log_n(name):
    module = tx.compile(tx.op(x="f32[N]")(lambda x: tx.ops.sort(x)), name)
    small, large = (module.estimate({"N": 1 << bits}) for bits in (20, 24))
    assert large.seconds < 16 * 1.5 * small.seconds
    assert max(large.launches, key=lambda launch: launch.seconds).tasks >= 32


@one_machine_of_each_target
def test_unique(target):
    module = build(tx.op(x="i32[N]")(lambda x: tx.ops.unique(x, True, True, True)), target)
    for x in (with_ties(200, dtype="int32"), np.zeros(3, np.int32), np.zeros(0, np.int32)):
        assert_close(module(x), np.unique(x, True, True, True))


def suppressed(boxes, scores, threshold):
    kept, area = [], (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for box in np.argsort(-scores, stable=True):
        sides = np.minimum(boxes[kept, 2:], boxes[box, 2:]) - np.maximum(boxes[kept, :2], boxes[box, :2])
        both = np.maximum(sides, 0).prod(1)
        kept += [box] * (not (both / (area[kept] + area[box] - both) > threshold).any())
    return np.array(kept, np.int64)


@one_machine_of_each_target
def test_non_maximum_suppression(target):
    module = build(
        tx.op(boxes="f32[N, 4]", scores="f32[N]")(lambda boxes, scores: tx.ops.nms(boxes, scores, 0.3)), target
    )
    for count in (90, 1, 0):
        corners = np.random.default_rng(0).random((2, count, 2), np.float32)
        boxes, scores = np.concatenate([corners[0], corners[0] + corners[1]], 1), normal(count).round(1)
        assert_close(module(boxes, scores), suppressed(boxes, scores, 0.3))


@pytest.mark.parametrize(("word", "expected"), [(0, (0x6B200159, 0x99BA4EFE)), (0xFFFFFFFF, (0x1CB996FC, 0xBB002BE7))])
def test_the_generator_is_threefry(word, expected):
    """The expected words are Random123's known answers."""
    pair = (scalar(word).astype(U32),) * 2
    assert tuple(result.expr.value for result in threefry(pair, pair)) == expected


@one_machine_of_each_target
def test_random_numbers_are_the_same_on_every_target(target):
    op = tx.op(seed="i64[]", x="f32[M, N]")(
        lambda seed, x: (tx.ops.uniform(seed, x.shape), tx.ops.normal(seed, x.shape))
    )
    inputs = np.array(-7 << 33), normal(3, 211)
    (uniform, bell), expected = build(op, target)(*inputs), tx.compile(op, "reference")(*inputs)
    np.testing.assert_array_equal(uniform, expected[0])
    assert_close(bell, expected[1])


def test_random_numbers_have_their_distributions():
    uniform, other, bell = tx.ops.uniform(1, (100_000,)), tx.ops.uniform(2, (100_000,)), tx.ops.normal(1, (100_000,))
    assert 0 <= uniform.min() < uniform.max() < 1
    assert np.abs(np.sort(uniform) - np.linspace(0, 1, len(uniform))).max() < 0.006
    assert np.abs(np.corrcoef([uniform[1:], uniform[:-1], other[1:]]) - np.eye(3)).max() < 0.015
    np.testing.assert_allclose([bell.mean(), bell.var(), (bell**4).mean() / 3], [0, 1, 1], atol=0.03)
    np.testing.assert_array_equal(tx.ops.uniform(1, (5, 20)).ravel(), uniform[:100])
