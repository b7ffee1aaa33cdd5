"""Subscripts that wrap, reflect, skip or repeat are read as whole vectors, and give NumPy's values."""

import random

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, normal

WITHOUT_GATHERS = {
    "tile": lambda x: tx.ops.tile(x, (2, 3)),
    "reflect": lambda x: tx.ops.pad(x, 3, "reflect"),
    "edge": lambda x: tx.ops.pad(x, 3, "edge"),
    "roll": lambda x: tx.compute(lambda i, j: x[i, (j + 5) % x.shape[1]], shape=x.shape),
    "flip": lambda x: tx.ops.flip(x, 1),
    "every other": lambda x: x[:, ::2],
    "repeat": lambda x: tx.compute(lambda i, j: x[i, j // 2], shape=(x.shape[0], 2 * x.shape[1])),
    "records": lambda x: tx.compute(lambda i, j, c: x[i, j] * (c + 1), shape=(*x.shape, 3)),
}


@pytest.mark.parametrize("name", WITHOUT_GATHERS)
def test_no_element_is_moved_by_itself(name):
    source = tx.compile(tx.op(x="f32[M, N]")(WITHOUT_GATHERS[name]), "cpu:avx512").source
    assert "x float>" in source
    assert "masked.gather" not in source
    assert "masked.scatter" not in source


def _subscript(rng, m, j, n):
    """Returns a position below n."""
    shift, step = rng.randint(-40, 40), rng.choice([1, 1, 1, -1, 2, 3, -2, 4])
    at = rng.choice([j * step + shift, (j + shift) // rng.choice([2, 3, 4, 8, 16, 20]) * rng.choice([1, 4]), j])
    if rng.random() < 0.3:
        at = rng.choice([m.minimum, m.maximum])(at, rng.choice([n - j, 2 * j - 9, 11]))
    turn = at % (2 * n)
    return rng.choice([at % n, m.maximum(m.minimum(at, n - 1), 0), m.minimum(turn, 2 * n - 1 - turn)])


@pytest.mark.quick(6)
@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(n, marks=pytest.mark.long) for n in range(24, 1500))])
def test_random_subscripts(seed):
    dtype = random.Random(seed).choice(["float32", "float32", "int8", "float64", "bool"])
    fields, is_turned = 1 + seed % 5, seed % 3 == 0

    def element(m, read, j, c, n):
        rng = random.Random(seed)
        first, second = (read(_subscript(rng, m, j + c * rng.choice([0, 1]), n)) for _ in range(2))
        return rng.choice([first, m.where((j >= 5) & (j % 7 != 3), first, second), m.maximum(first, second)])

    def formula(x):
        def at(i, j, c):
            return element(tx, lambda k: x[k, i] if is_turned else x[i, k], j, c, x.shape[not is_turned])

        return tx.compute(at, shape=(x.shape[is_turned], 2 * x.shape[not is_turned] + 3, fields))

    module = tx.compile(tx.op(x=f"{dtype}[M, N]")(formula), ["cpu", "cpu:baseline", "cpu:wide"][seed % 7 % 3])
    for rows, length in ((3, 1), (2, 16), (19, 37), (1, 5000)):
        x = (normal(rows, length) * 40 * (normal(rows, length, seed=1) > -0.5)).astype(dtype)
        j, c = np.ix_(range(2 * length + 3), range(fields))
        expected = element(np, lambda k: x[:, np.broadcast_to(k, (len(j), fields))], j, c, length)
        assert_close(module(x.T.copy() if is_turned else x), expected, 0)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.quick(3)
def test_a_vector_of_floats_saturates(source, name, cpu):
    limits = np.iinfo(name)
    values = [np.nan, np.inf, -np.inf, -0.9, 0.9, 100.7, -1, 1e30, -1e30, limits.max, limits.min, limits.max / 2]
    x = np.tile(np.array(values, source), 7)
    expected = [0 if v != v else int(max(min(float(v), limits.max), limits.min)) for v in x]
    assert tx.compile(tx.op(x=f"{source}[N]")(lambda x: x.astype(name)), cpu)(x).tolist() == expected
