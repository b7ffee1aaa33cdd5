"""Reads at places from data, in kernels that also do other work."""

import numpy as np

import texpr as tx
from tests.support import assert_close, build, normal


def test_a_kernel_gathers_at_places_that_it_has_just_computed(accelerator):
    """Two results read the same gathered row, which must not be copied ahead of its places."""

    @tx.op(keys="i32[2, N]", x="f32[2, 40]")
    def ranked(keys, x):
        places = tx.compute(lambda b, i: tx.sum(lambda k: tx.cast(keys[b, k] < keys[b, i], "i32")))
        plain = tx.compute(lambda b, i: x[b, places[b, i] % 40])
        return places, plain, tx.compute(lambda b, i: x[b, places[b, i] % 40] * 2 + tx.sum(lambda k: places[b, k]))

    keys, x = (normal(2, 40, seed=1) * 9).astype(np.int32), normal(2, 40)
    places = (keys[:, None] < keys[..., None]).sum(-1)
    taken = np.take_along_axis(x, places, 1)
    assert_close(build(ranked, accelerator)(keys, x), (places, taken, taken * 2 + places.sum(1, keepdims=True)))


def test_a_gather_follows_the_sibling_that_gives_its_places(target):
    @tx.op(x="f32[N]", ids="i32[N]")
    def looked_up(x, ids):
        places = (ids * 7 + 3) % 50
        return places, x[places] + ids

    x, ids = normal(300), np.arange(300, dtype=np.int32)
    assert_close(build(looked_up, target)(x, ids), ((ids * 7 + 3) % 50, x[(ids * 7 + 3) % 50] + ids))
