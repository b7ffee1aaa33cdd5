"""Reads at places from data, in kernels that also do other work."""

import numpy as np

import texpr as tx
from tests.support import assert_close, build, normal


def test_a_kernel_gathers_at_places_that_it_has_just_computed(accelerator):
    """Two results read the same gathered row, which must not be copied ahead of its places."""

    @tx.op(keys="i32[2, N]", x="f32[2, 40]")
    def ranked(keys, x):
        places = tx.compute(lambda b, i: tx.sum(lambda k: tx.cast(keys[b, k] < keys[b, i], "i32")))

        def taken(b, i):
            return x[b, tx.minimum(tx.maximum(tx.cast(places[b, i], "i64"), 0), 39)]

        return places, *(tx.compute(lambda b, i: f(taken(b, i), 0.5)) for f in (tx.maximum, tx.minimum))

    keys, x = (normal(2, 40, seed=1) * 9).astype(np.int32), normal(2, 40)
    places = (keys[:, None] < keys[..., None]).sum(-1)
    taken = np.take_along_axis(x, places, 1)
    assert_close(build(ranked, accelerator)(keys, x), (places, np.maximum(taken, 0.5), np.minimum(taken, 0.5)))


def test_a_gather_follows_the_sibling_that_gives_its_places(target):
    @tx.op(x="f32[N]", ids="i32[N]")
    def looked_up(x, ids):
        places = (ids * 7 + 3) % 50
        return places, x[places] + ids

    x, ids = normal(300), np.arange(300, dtype=np.int32)
    assert_close(build(looked_up, target)(x, ids), ((ids * 7 + 3) % 50, x[(ids * 7 + 3) % 50] + ids))


def test_a_product_takes_rows_that_data_chooses(cpu):
    weights, x, ids = normal(40, 24), normal(30, 40), np.random.default_rng(0).integers(0, 30, 100)

    @tx.op(x="f32[M, 40]", ids="i64[N]")
    def product(x, ids):
        w = tx.constant(weights)
        return tx.compute(lambda n, j: tx.sum(lambda k: x[ids[n], k] * w[k, j]))

    assert_close(tx.compile(product, cpu)(x, ids), x[ids] @ weights)
