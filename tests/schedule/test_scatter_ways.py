"""Scatters of many elements use the whole chip, and those of a few keep their one kernel."""

import functools

import numpy as np
import pytest

import texpr as tx
from benchmarks.kernels.formulas import embedding_backward, histogram
from tests.support import build, is_simulated, normal
from tests.test_scatter import on_each_target, write_cache
from texpr.targets import registry
from texpr.targets.cuda import nvrtc

built = functools.cache(build)
CACHE, EMBEDDING = {"T": 512, "H": 8, "D": 128, "P": 4096}, {"T": 4096, "H": 1024, "V": 8000}


def cores(target):
    return registry.find(target).machine.cores


def ways(module, dims):
    return [launch.kernel.removesuffix("_1").rsplit("_", 1)[1] for launch in module.estimate(dims).launches]


@pytest.mark.parametrize(
    ("op", "dims", "least"),
    [(write_cache, CACHE, 2 * 512 * 1024 * 2), (embedding_backward, EMBEDDING, 3 * 4096 * 1024 * 4)],
    ids=["cache", "embedding"],
)
def test_rows_move_once_on_all_cores(accelerator, op, dims, least):
    estimate = built(op, accelerator).estimate(dims)
    assert least <= estimate.global_bytes <= 1.3 * least
    assert estimate.launches[-1].tasks >= cores(accelerator)


def test_the_estimate_counts_each_row_for_one_owner(accelerator):
    module, dims = built(embedding_backward, accelerator), {"T": 80, "H": 256, "V": 900}
    dy, ids, dw = normal(80, 256), np.arange(80) ** 2 % 900, normal(900, 256)
    expected = dw.copy()
    np.add.at(expected, ids, dy)
    module(dy, ids, dw)
    np.testing.assert_array_equal(dw, expected)  # an owner adds its rows in order
    assert ways(module, dims)[-1] == "owned"
    if is_simulated(accelerator):
        assert module.counters.global_bytes == pytest.approx(module.estimate(dims).global_bytes, rel=0.1)


def test_a_histogram_is_counted_in_local_memory(accelerator):
    module, count = built(histogram, accelerator), 1 << 15
    estimate = module.estimate({"N": 1 << 22})
    assert max(launch.tasks for launch in estimate.launches) >= cores(accelerator)
    assert estimate.global_bytes <= 1.3 * (4 << 22)
    x = np.random.default_rng(0).random(count, np.float32)
    np.testing.assert_array_equal(module(x), np.bincount((x * 256).astype(int), minlength=256))
    assert not is_simulated(accelerator) or module.counters.transfers < count / 16
    for stray in (1, -1.01):
        x[-5] = stray
        with pytest.raises(IndexError):
            module(x)


def test_only_the_subscripts_that_are_written_are_checked(accelerator):
    @tx.op(ids="i64[N]", keep="bool[N]", counts="i32[B]")
    def count(ids, keep, counts):
        return tx.scatter(counts, 1, lambda i: ids[i], "sum", where=lambda i: keep[i])

    module, ids, counts = build(count, accelerator), np.arange(600) % 3 - 1, np.zeros(3, np.int32)
    ids[0] = 1 << 32
    assert module(ids, ids < 2, counts).tolist() == [200, 200, 199]
    with pytest.raises(IndexError):
        module(ids, np.ones(600, bool), counts)


@on_each_target
def test_one_token_is_checked_and_then_written(target):
    assert ways(built(write_cache, target), CACHE | {"T": 1}) == ["index0", "scatter"]


def test_a_bad_slot_among_many_writes_nothing(accelerator):
    k, cache, slot = np.ones((70, 2, 8), np.float16), np.zeros((20, 4, 2, 8), np.float16), np.arange(70)
    slot[60] = 80
    with pytest.raises(IndexError):
        built(write_cache, accelerator)(k, cache, slot)
    assert not cache.any()


def index_add(dtype, unordered):
    @tx.op(x=f"{dtype}[N]", ids="i32[N]", sums=f"{dtype}[B]")
    def add(x, ids, sums):
        return tx.scatter(sums, x, lambda i: ids[i], "sum", unordered=unordered)

    return add


@pytest.mark.parametrize(
    ("dtype", "unordered", "is_atomic"), [("f32", False, False), ("f32", True, True), ("i32", False, True)]
)
def test_atomics_are_used_only_where_order_does_not_matter(dtype, unordered, is_atomic):
    source = tx.compile(index_add(dtype, unordered), "cuda:sm_80").source
    assert ("atomicAdd" in source) == is_atomic
    assert nvrtc.compile_source(source, 80).warnings == []


def test_a_sum_on_a_processor_is_the_same_for_any_number_of_threads():
    op, x, ids = index_add("f32", False), normal(100_000), (np.arange(100_000) ** 2 % 7).astype(np.int32)
    one, three = (tx.compile(op, threads=count) for count in (1, 3))
    assert ways(three, {"N": x.size, "B": 7})[-2:] == ["copies", "join"]
    sums = one(x, ids, np.zeros(7, np.float32))
    np.testing.assert_array_equal(three(x, ids, np.zeros(7, np.float32)), sums)
    np.testing.assert_allclose(sums, np.bincount(ids, x, 7), atol=1e-3)
