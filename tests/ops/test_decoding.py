"""The operators of a decode step."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, build, normal, one_machine_of_each_target, softmax

CACHE = "inout f32[B, 2, T, D]"


@tx.op(q="f32[B, 6, S, D]", k="f32[B, 2, S, D]", v="f32[B, 2, S, D]", keys=CACHE, values=CACHE, position="i64[B]")
def step(q, k, v, keys, values, position):
    return dict(zip(("out", "keys", "values"), tx.ops.cached_attention(q, k, v, keys, values, position)))


def arguments(positions, length, size, capacity=40):
    """Rows that are not yet written hold NaN, which any read of them would spread."""
    new = [normal(len(positions), heads, length, size, seed=seed) for seed, heads in enumerate((6, 2, 2))]
    caches = [normal(len(positions), 2, capacity, size, seed=seed) for seed in (3, 4)]
    for cache in caches:
        for row, position in zip(cache, positions):
            row[:, max(position, 0) :] = np.nan
    return *new, *caches, np.array(positions)


@pytest.mark.quick(2)
@one_machine_of_each_target
def test_each_batch_entry_appends_at_its_own_position(target):
    module = build(step, target)
    for positions, length, size in [([0], 1, 8), ([0, 17, 39], 1, 20), ([3, 21], 19, 64), ([0], 40, 5)]:
        q, k, v, keys, values, position = arguments(positions, length, size)
        out = module(q, k, v, keys, values, position)[0]
        for b, start in enumerate(positions):
            for cache, new in ((keys, k), (values, v)):
                np.testing.assert_array_equal(cache[b, :, start : start + length], new[b])
                assert np.isnan(cache[b, :, start + length :]).all()
            known_keys, known_values = (cache[b, :, : start + length].repeat(3, 0) for cache in (keys, values))
            hidden = np.triu(np.full((length, start + length), -np.inf), start + 1)
            assert_close(out[b], softmax(q[b] @ known_keys.swapaxes(1, 2) / size**0.5 + hidden) @ known_values)


@pytest.mark.quick(3)
@pytest.mark.parametrize("positions", [[0, 39], [-1, 0], [2**62, 0]])
@one_machine_of_each_target
@pytest.mark.sampled
def test_a_full_cache_is_an_error_and_stays_as_it_was(positions, target):
    given = arguments(positions, 2, 8)
    before = [cache.copy() for cache in given[3:5]]
    with pytest.raises(IndexError, match="the KV cache is full"):
        build(step, target)(*given)
    np.testing.assert_array_equal(given[3:5], before)


def test_sampling_id_draws_each_position_at_its_probability(target):
    shares, count = np.array([0.1, 0, 0.45, 0.05, 0.4, 0], np.float32), 4000
    module = build(tx.op(p="f32[B, W]", u="f32[B]")(lambda p, u: tx.ops.sampling_id(p, u)), target)
    drawn = module(np.tile(shares, (count, 1)), np.random.default_rng(0).random(count, np.float32))
    spread = np.sqrt(count * shares * (1 - shares))
    assert (np.abs(np.bincount(drawn, minlength=6) - count * shares) <= 4 * spread).all()
    edges = module(np.tile(np.float32([0, 0.25, 0.25]), (3, 1)), np.float32([0, 0.25, 0.9]))
    assert edges.tolist() == [1, 2, 2]


def test_a_narrow_position_does_not_wrap():
    q, k, v, keys, values, _ = arguments([120], 10, 8, capacity=200)
    _, new_keys, _ = tx.ops.cached_attention(q, k, v, keys, values, np.int8([120]))
    np.testing.assert_array_equal(new_keys[:, :, 120:130], k)
