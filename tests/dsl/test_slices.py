"""Slices and subscripts whose sign only the run knows, against NumPy at every small size."""

import itertools

import numpy as np
import pytest

import texpr as tx
from tests.support import build

SIZES = list(itertools.product(range(6), range(8)))


def assert_follows_numpy(function, target="reference"):
    """Checks the op, and the op that its text gives, wherever NumPy gives a value or an IndexError."""
    op = tx.op(x="f32[N]", w="f32[K]")(lambda x, w: function(x, x.shape[0], w.shape[0]))
    parsed = tx.parse(str(op))
    for module in (build(op, target), tx.compile(parsed, "reference")):
        for n, k in SIZES:
            x, w = np.arange(1, n + 1, dtype=np.float32), np.zeros(k, np.float32)
            try:
                expected = function(x, n, k)
            except IndexError:
                with pytest.raises(IndexError):
                    module(x, w)
            else:
                np.testing.assert_array_equal(module(x, w), expected, f"N = {n}, K = {k}", strict=True)
    return op, parsed


BOUNDS = {
    "": lambda n, k: None,
    "1-K": lambda n, k: 1 - k,
    "-K": lambda n, k: -k,
    "N-1": lambda n, k: n - 1,
    "N-3": lambda n, k: n - 3,
    "N-K": lambda n, k: n - k,
    "(N-K)//2": lambda n, k: (n - k) // 2,
    "N-K+2": lambda n, k: n - k + 2,
    "-2": lambda n, k: -2,
}


@pytest.mark.sampled
@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize("stop", BOUNDS)
@pytest.mark.parametrize("start", BOUNDS)
def test_bounds_of_either_sign(start, stop, step):
    assert_follows_numpy(lambda x, n, k: x[BOUNDS[start](n, k) : BOUNDS[stop](n, k) : step])


def test_the_state_of_a_causal_convolution(target):
    assert_follows_numpy(lambda x, n, k: x[-(k - 1) :], target)


@pytest.mark.parametrize("at", [name for name in BOUNDS if name])
def test_subscripts_of_either_sign(at):
    op, parsed = assert_follows_numpy(lambda x, n, k: x[BOUNDS[at](n, k)], "cpu")
    assert op == parsed


def test_a_slice_of_one_element_broadcasts():
    op = tx.op(x="f32[N]", w="f32[K]")(lambda x, w: w + x[w.shape[0] - 2 : w.shape[0] - 1])
    assert op([1, 2, 3, 4], [10, 20, 30]).tolist() == [12, 22, 32]


def test_a_loop_over_a_slice_fixes_the_sign_of_its_bound():
    op = tx.op(x="f32[N]")(lambda x: sum(x[x.shape[0] - 3 :]))
    assert op([1, 2, 3, 4]) == 9
    with pytest.raises(ValueError, match=r"N = 2.*needs a fixed length"):
        op([1, 2])


def test_a_scatter_counts_from_the_end_as_a_read_does():
    def written(x, n, k):
        if isinstance(x, tx.Tensor):
            return tx.scatter(x, 9, lambda: 2 - k)
        x = x.copy()
        x[2 - k] = 9
        return x

    assert_follows_numpy(written, "cpu")


def test_a_subscript_that_is_never_positive_may_be_zero():
    @tx.op(x="f32[N, D]")
    def first_three(x):
        return tx.ops.stack([x[tx.minimum(k, x.shape[0] - 1)] for k in range(3)])

    assert first_three(np.array([[5], [7]], np.float32)).tolist() == [[5], [7], [7]]


def test_a_place_that_reuses_its_parts_prints_and_compiles_in_linear_time():
    @tx.op(x="f32[8]", n="i64[1]")
    def f(x, n):
        def place():
            value = n[0]
            for _ in range(40):  # written out, it has 2^40 terms
                value = value ^ (value >> 1)
            return value

        return tx.scatter(x, 9, place)

    assert len(str(f)) < 2000
    assert tx.parse(str(f))(np.zeros(8, np.float32), np.array([5])).argmax() == 5


@pytest.mark.filterwarnings("error")
def test_comparing_the_shape_of_a_slice_fixes_the_sign_of_its_bound():
    @tx.op(x="f32[N]")
    def tail(x):
        last = x[x.shape[0] - 3 :]
        return last if last.shape == (3,) else -last

    assert tail([1, 2, 3, 4]).tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match=r"N = 2.*needs a fixed length"):
        tail([1, 2])


def test_asserting_the_shape_of_a_slice_fixes_the_sign_of_its_bound():
    @tx.op(x="f32[N]")
    def tail(x):
        last = x[x.shape[0] - 3 :]
        assert last.shape == (3,)
        return last

    assert tail([1, 2, 3, 4]).tolist() == [2, 3, 4]


def test_half_of_a_size_that_is_known_to_be_even_is_an_integer():
    def half(x, n, k):
        m = tx.ops if isinstance(x, tx.Tensor) else np
        twice = m.concatenate([x, x])
        return twice[: twice[2:].shape[0] // 2]

    assert_follows_numpy(half)
