"""The index algebra against Python's integers."""

import itertools
import operator
import random

import pytest

from texpr.ir import index as ix
from texpr.ir.index import Var

N, M = ix.dim("N"), ix.dim("M")
OPERATIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul)] + [(ix.minimum, min), (ix.maximum, max)]


def random_index(rng, leaves, depth):
    """An index, and a function that computes it from the variables without simplifying."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*leaves, *leaves, rng.randint(-6, 12)])
        return ix.index(leaf), lambda values: values.get(leaf, leaf)
    a, value_a = random_index(rng, leaves, depth - 1)
    if rng.random() < 0.4:
        function = rng.choice([operator.floordiv, operator.mod])
        divisor = rng.choice([ix.index(d) for d in (2, 3, 4, 6, -2, N)] + [2 * N, N * M, N + M])
        return function(a, divisor), lambda values: function(value_a(values), ix.evaluate(divisor, values))
    (b, value_b), (symbolic, plain) = random_index(rng, leaves, depth - 1), rng.choice(OPERATIONS)
    return symbolic(a, b), lambda values: plain(value_a(values), value_b(values))


@pytest.mark.parametrize("seed", range(8))
def test_simplification_and_proofs_are_sound(seed):
    rng = random.Random(seed)
    i, j, k = Var("i", N), Var("j", 4), Var("k", N * M)
    sizes = [(1, 1), (2, 3), (5, 2)]
    points = [
        dict(zip((N, M, i, j, k), (n, m, *at)))
        for n, m in sizes
        for at in itertools.product(range(n), range(4), range(n * m))
    ]
    for _ in range(150):
        x, value = random_index(rng, [i, j, k, N], 4)
        fact, holds = random_index(rng, [i, j, N], 2)
        proved, given_fact, recombined = ix.nonneg(x), ix.nonneg(x, (fact,)), ix.recombine(x)
        for point in rng.sample(points, 40):
            assert ix.evaluate(x, point) == ix.evaluate(recombined, point) == value(point), (x, point)
            assert not (proved or (given_fact and holds(point) >= 0)) or value(point) >= 0, (x, fact, point)


def test_reshapes_cancel():
    b, s, flat = Var("b", M), Var("s", N), Var("flat", 6 * M * N)
    assert ((b * N + s) // N, (b * N + s) % N) == (ix.index(b), ix.index(s))
    assert ix.recombine(flat // (6 * N) * 6 * N + flat // 6 % N * 6 + flat % 6) is ix.index(flat)


def test_a_divisor_of_several_terms_cancels():
    rows = (N // 320 - 1) * M
    assert (32 * rows) // (16 * rows) is ix.index(2)
    assert (32 * rows) % rows is ix.ZERO


def test_a_strided_window_is_proved_in_range():
    i, k = Var("i", (N - M) // 2 + 1), Var("k", M)
    assert ix.in_range(2 * i + k, ix.index(N))
    assert not ix.in_range(2 * i + k + 1, ix.index(N))


def test_guards_remove_a_clamp():
    assert ix.minimum(N, 512, (512 - N,)) is ix.index(N)
    assert ix.nonneg(1 - ix.ceildiv(N, 1024), (512 - N,))
