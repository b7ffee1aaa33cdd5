"""What runs in vector instructions gives the reference's values, and what does not is reported."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import texpr as tx
from tests.support import assert_close, assert_matches_reference, build, normal

SHAPES = [(1, 1), (5, 33), (700, 3), (3, 9001), (0, 4)]
SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, 3e9, -3e9, 300.7, -129.0, np.inf, -np.inf, np.nan]


def vectorised(formula, types, *cases, chip="bang", tolerance=2e-5):
    module = assert_matches_reference(tx.op(**types)(formula), chip, *cases, tolerance=tolerance)
    assert "scalar loop" not in module.explain()
    return module


def integers(shape, dtype, seed=0):
    limits, rng = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    edges = np.array([limits.min, limits.max, 0, 1, 2, 6, 7, limits.max - 1], dtype)
    spread = rng.integers(limits.min, limits.max, shape, dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(edges, shape), spread)


def grid(x, element):
    return tx.compute(element, x.shape)


@pytest.mark.parametrize("dtype", ["int32", "int16", "int8", "uint8"])
def test_integers(dtype):
    def formula(x, y):
        arithmetic = x + y, x - y[0], x * y[:, :1], 3 - x, -x, abs(x), tx.maximum(x, y), tx.minimum(5, x)
        bits = x & y, x | 9, x ^ y, ~x, x << 3, x >> 2, x // 8, x % 4, x // 7, x % 100
        choices = (
            x <= y,
            x > 3,
            x <= 3,
            x != y,
            tx.where(x < y, x, 7),
            x.astype("i8"),
            x.astype("f32"),
            x.astype("bool"),
        )
        return *arithmetic, *bits, *choices, x.astype("i64")

    cases = [(integers(shape, dtype), integers(shape, dtype, 1)) for shape in SHAPES[:3]]
    vectorised(formula, {"x": f"{dtype}[B, H]", "y": f"{dtype}[B, H]"}, *cases, tolerance=0)


def test_division_of_any_integer_by_a_constant():
    x = np.concatenate([integers((4000,), "int32"), np.arange(-70000, 70000, dtype=np.int32)])
    vectorised(
        lambda x: tuple(x // d for d in (3, 1000, 65535)), {"x": "i32[N]"}, [x], [x // 65535 * 65535], [x // 3 * 3 - 1]
    )


def test_special_values_are_exact():
    def formula(x, y):
        a, b = x[:, None], y[None, :]
        pairs = (
            tx.maximum(a, b),
            tx.minimum(a + 0 * 0, b),
            a != b,
            a <= b,
            tx.where(a < b, a, b),
            tx.where(b > 1, 2.0, a),
        )
        logic = (a < b) ^ (a > 1), ~(a < b) | (b > 0), tx.copysign(a, b), tx.where(y[0] > 1, a, b)
        return *pairs, *logic, *(x.astype(t) for t in ("i32", "i8", "u8", "bool")), tx.round(x), tx.trunc(x), tx.ceil(x)

    values = np.array(SPECIAL, np.float32)
    vectorised(
        formula, {"x": "f32[N]", "y": "f32[M]"}, (values, values), (values, np.tile(values[::-1], 4)), tolerance=0
    )


def test_math_functions():
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh erf sigmoid sqrt cbrt"

    def formula(x):
        return *(getattr(tx, name)(x) for name in names.split()), x**x, tx.arctan2(x, 2), tx.hypot(x, 3)

    vectorised(formula, {"x": "f32[N]"}, [np.linspace(0.01, 0.99, 300, dtype=np.float32)])


def test_indices_as_values_and_conditions():
    def formula(x, lengths):
        return (
            grid(x, lambda i, j: tx.where(j <= i, x[i, j], -np.inf)),
            grid(x, lambda i, j: tx.where((j < lengths[i]) & (i != j), x[i, j], 0)),
            grid(x, lambda i, j: x[i, j] + (i - 2 * j)),
            grid(x, lambda i, j: tx.cast(i * 3 - j, "i32")),
        )

    cases = [(normal(*shape), integers(shape[:1], "int32") % 40) for shape in SHAPES]
    vectorised(formula, {"x": "f32[B, H]", "lengths": "i32[B]"}, *cases)


def test_wide_integers_as_masks_and_limits():
    def formula(x, y):
        far = grid(y, lambda i: (y[i] < i + x.shape[0] * 1_000_000) ^ (5 - i <= y[i]))
        return far, x.astype("f32"), x.astype("i32"), x.astype("bool"), x == 0, x > 1, y == x[1], y < x[0]

    small = integers((2500,), "int32")
    cases = [
        (x, small)
        for x in (integers((2500,), "int64"), small.astype(np.int64), np.full(2500, 1 << 31), np.full(2500, -1 << 31))
    ]
    vectorised(formula, {"x": "i64[N]", "y": "i32[N]"}, *cases, tolerance=0)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_movement(dtype):
    def formula(x):
        rows, columns = x.shape

        def padded(i, j):
            return tx.where((i >= 1) & (i <= rows) & (j >= 2) & (j < columns + 2), x[i - 1, j - 2], 1)

        joined = tx.ops.concatenate([x, -x, x[:, 1:]], 1), tx.ops.concatenate([x * 2, x], 0)
        return tx.compute(padded, (rows + 2, columns + 5)), *joined, x.T + 1, x[::-1], x[:, ::2] * 2

    cases = [[normal(*shape, dtype=dtype)] for shape in [*SHAPES, (130, 257)]]
    module = vectorised(formula, {"x": f"{np.dtype(dtype).name}[B, H]"}, *cases, tolerance=0)
    assert "__bang_transpose(" in module.source


def test_a_reshaped_transpose_moves_in_runs():
    cases = [[normal(*shape)] for shape in [(2, 3, 5, 7), (3, 4, 50, 32), (1, 1, 1, 1)]]

    def formula(x):
        b, h, s, d = x.shape
        return x.transpose(0, 2, 1, 3).reshape(b * s, h * d) @ tx.compute(
            lambda k, n: x[0, k // d, 0, k % d] + n, (h * d, 5)
        )

    assert_matches_reference(tx.op(x="f32[B, H, S, D]")(formula), "bang", *cases)


@pytest.mark.quick(1)
@pytest.mark.parametrize(("chip", "axis"), [("bang", 0), ("bang:mlu590", 1), ("bang", 2), ("bang:mlu590", (0, 2))])
def test_reductions(chip, axis):
    def formula(x):
        whole = (x * 3).astype("i32")
        floats = tx.sum(x, axis), tx.max(x * 2, axis), tx.prod(x / 50 + 1, axis)
        return *floats, tx.min(whole, axis), *([tx.argmax(x, axis)] if isinstance(axis, int) else [])

    cases = [[normal(*shape)] for shape in [(1, 1, 1), (3, 40, 33), (900, 2, 3), (2, 1100, 5), (2, 3, 20001)]]
    with_nan = normal(4, 70, 45)
    with_nan[1, 50, 40] = with_nan[2, 0, 0] = np.nan
    vectorised(formula, {"x": "f32[A, B, C]"}, *cases, [with_nan])


def test_long_sums_do_not_drift():
    module = build(tx.op(x="f32[N, C]")(lambda x: (tx.sum(x, 0), tx.scan(x, 0, "sum")[-1])), "bang")
    for total in module(np.full((1_000_000, 2), 0.1, np.float32)):
        assert_close(total, np.full(2, 1e5))


@pytest.mark.parametrize("axis", [0, 1])
def test_scans(axis):
    def formula(x):
        return tx.scan(x, axis, "sum"), tx.scan(x, axis, "max"), tx.scan((x * 9).astype("i32"), axis, "sum")

    with_nan = normal(40, 50)
    with_nan[20, 30] = np.nan
    vectorised(formula, {"x": "f32[B, H]"}, *([normal(*shape)] for shape in [*SHAPES, (1, 40001)]), [with_nan])


def test_rows_chosen_by_data():
    def formula(x, ids):
        ragged = tx.compute(lambda i: tx.sum(lambda k: x[i, k], extent=tx.minimum(ids[i], x.shape[1])), ids.shape)
        return x[ids] * 2, ragged

    cases = [(normal(*shape), integers(shape[:1], "int32") % max(shape[0], 1)) for shape in SHAPES]
    vectorised(formula, {"x": "f32[B, H]", "ids": "i32[B]"}, *cases)


def test_a_scatter_of_rows_takes_only_its_subscripts_one_by_one():
    op = tx.op(x="f32[B, H]", ids="i32[B]")(lambda x, ids: tx.scatter(x, x + 1, lambda i, j: (ids[i], j), "sum"))
    cases = [(normal(*shape), integers(shape[:1], "int32") % max(shape[0], 1)) for shape in SHAPES]
    remarks = [line for line in assert_matches_reference(op, "bang", *cases).explain().splitlines() if "scalar" in line]
    assert all(line.endswith("its subscripts are checked one by one") for line in remarks)


def test_a_range_that_starts_where_data_says():
    op = tx.op(x="f32[B, H]", at="i32[B]")(lambda x, at: tx.compute(lambda b, j: x[b, at[b] + j] * 2, (x.shape[0], 40)))
    module, x = build(op, "bang"), normal(3, 100)
    assert "scalar loop" not in module.explain()
    starts = np.array([0, 60, -7], np.int32)  # the last wraps from the end to the start
    assert_close(module(x, starts), np.take_along_axis(x, starts[:, None] + np.arange(40), 1) * 2)
    for bad in (61, -101, (1 << 31) - 1):
        with pytest.raises(IndexError):
            module(x, np.array([0, bad, 0], np.int32))


def test_more_rows_than_one_transfer_takes():
    """A fused kernel holds every other byte of a row, which is more segments than a copy may have."""
    module = build(tx.op(x="u8[B, H]")(lambda x: x[:, ::2] - tx.max(x[:, ::2], 1, keepdims=True)), "bang")
    x = integers((1, 140_000), "uint8")
    assert_close(module(x), x[:, ::2] - x[:, ::2].max(1, keepdims=True))
    assert "+= 65536" in module.source


@pytest.mark.parametrize(
    ("dtype", "formula", "reason"),
    [
        ("int64", lambda x: x // 3, "there is no vector floordiv of i64"),
        ("int64", lambda x: tx.prod(x), "there is no vector prod of i64"),
        ("int32", lambda x: 100 // x, "there is no vector floordiv of integers"),
        ("int32", lambda x: x[x], "it gathers single elements"),
        ("int32", lambda x: tx.scatter(x, x, lambda i: (x[i],), "sum"), "its elements are taken in order"),
    ],
)
def test_explain_says_where_and_why_a_loop_is_scalar(dtype, formula, reason):
    module = assert_matches_reference(tx.op(x=f"{dtype}[N]")(formula), "bang", [np.arange(-9, 9, dtype=dtype)])
    assert f"takes a scalar loop: {reason}" in module.explain()


def test_both_operands_may_be_one_tile():
    x = np.arange(30, dtype=np.int32)
    op = tx.op(x="i32[N]")(lambda x: tx.maximum(both := (x + 1) & (x + 1), both))
    np.testing.assert_array_equal(tx.compile(op, "bang", simulate=True)(x), x + 1)
