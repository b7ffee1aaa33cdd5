"""Unsigned and wide integers, shifts, divisions and index arithmetic give NumPy's values in vector instructions."""

import numpy as np
import pytest

import texpr as tx
from tests.support import build, normal, some_of
from tests.targets.bang.test_vector import SPECIAL, grid, integers, vectorised

SHAPES = [(1, 1), (5, 33), (3, 2100)]


def exact(formula, types, *cases, chip="bang"):
    return vectorised(formula, types, *cases, chip=chip, tolerance=0)


@pytest.mark.quick(1)
@some_of(["uint32", "int64"], ["uint16", "uint64"], "dtype")
def test_arithmetic_and_casts(dtype):
    def formula(x, y):
        arithmetic = x + y, x - y[0], x * y[:, :1], -x, abs(x), tx.maximum(x, y), tx.minimum(5, x), x * 0x7EBC
        bits = x & y, x | 9, x ^ y, ~x, x << 3, x >> 2, x >> 33, x << 40, x // 8, x % 4
        choices = x <= y, x > 3, x < y[0, 0], x == y, x != y[:, :1], tx.where(x < y, x, 7)
        casts = [x.astype(name) for name in ("i8", "u16", "u32", "i64", "bool", *["f32"] * (dtype != "uint64"))]
        return *arithmetic, *bits, *choices, *casts

    cases = [(integers(shape, dtype), integers(shape, dtype, 1)) for shape in SHAPES]
    x = cases[1][0]
    exact(
        formula,
        {"x": f"{dtype}[B, H]", "y": f"{dtype}[B, H]"},
        *cases,
        (x, x ^ integers(x.shape, dtype, 2) >> 5 * x.itemsize),
    )


def test_floats_saturate_in_unsigned_and_wide_types():
    edges = [sign * 2.0**power for sign in (1, -1) for power in (16, 31, 32, 63, 64)]
    x = np.array([*SPECIAL, *edges, *np.nextafter(np.float32(edges), 0), 1.2345e15, -7.7e12], np.float32)
    exact(lambda x: tuple(x.astype(name) for name in ("u16", "u32", "i64", "u64")), {"x": "f32[N]"}, [x])


@pytest.mark.slow
@some_of(["int64"], ["uint32", "uint64"], "dtype")
def test_reductions(dtype):
    def formula(x):
        running = tx.scan(x, 1, "max" if dtype == "uint32" else "sum")
        return tx.max(x, 0), tx.min(x, 0), tx.sum(x, 1), tx.sum(x > 5, 1), running

    cases = [integers(shape, dtype) for shape in [*SHAPES, (1, 70000)]]
    exact(formula, {"x": f"{dtype}[B, H]"}, *([x] for x in cases), [cases[1] >> 31])


def test_small_tables_are_looked_up_in_vectors():
    def formula(codes, levels, wide):
        nibbles = tx.compute(
            lambda i, j: levels[codes[i, j // 2] >> 4 * (j % 2) & 15], (codes.shape[0], 2 * codes.shape[1])
        )
        return nibbles, grid(codes, lambda i, j: wide[codes[i, j], 1] + j)

    tables = normal(16, dtype=np.float16), integers((256, 2), "int32")
    types = {"codes": "u8[B, H]", "levels": "f16[16]", "wide": "i32[256, 2]"}
    exact(formula, types, *((integers(shape, "uint8"), *tables) for shape in SHAPES))


def test_a_code_beyond_a_table_is_still_a_fault():
    module = build(tx.op(codes="u8[N]", levels="f32[16]")(lambda codes, levels: levels[codes]), "bang")
    with pytest.raises(IndexError):
        module(np.array([3, 16], np.uint8), normal(16))


@pytest.mark.quick(1)
@some_of(["int32"], ["uint32", "int8", "uint16"], "dtype")
def test_shifts_and_divisions_by_amounts_that_only_the_run_knows(dtype):
    def formula(x, amounts, d):
        shifts = x << amounts, x >> amounts, (x >> amounts) & 7, (x >> (amounts & 12)) & 15, x >> d, x << d
        return *shifts, x // d, x % d, tx.fmod(x, d), x // 7, x % 100

    limits = np.iinfo(dtype)
    x = integers((40, 80), dtype)
    amounts = np.array([*range(-6, 72), limits.min, limits.max]).astype(dtype)
    divisors = np.array([0, 1, -1, 2, 3, -7, 31, 32, 100, limits.min, limits.max, limits.max // 2 + 2]).astype(dtype)
    types = {"x": f"{dtype}[B, H]", "amounts": f"{dtype}[H]", "d": dtype}
    exact(formula, types, *((x, amounts, d) for d in divisors), chip="bang:mlu590")


def test_masks_and_values_from_index_arithmetic():
    def formula(x, sizer, targets, window):
        size, columns = sizer.shape[0], x.shape[1]
        masks = (
            lambda i, j: i // 64 == j // 64,
            lambda i, j: j <= i % size,
            lambda i, j: (j + 5) // size < (i - 3) // 7,
            lambda i, j: abs(i - j) < window,
            lambda i, j: ((i - j) % 3 == 0) | (tx.minimum(i, 9) >= tx.maximum(j - columns + 20, 0)),
            lambda i, j: targets[i] == j,
            lambda i, j: i * columns + j < targets[0],
        )
        values = (
            lambda i, j: x[i, j] * abs(i - j),
            lambda i, j: x[i, j] * (j // 5 - i % 3),
            lambda i, j: tx.cast(i * columns + j, "u32") * 0x85EBCA6B,
            lambda i, j: tx.cast(j * 3_000_000_000 - i * j, "i64"),
        )
        chosen = (grid(x, lambda i, j, mask=mask: tx.where(mask(i, j), x[i, j], 0)) for mask in masks)
        return *chosen, *(grid(x, value) for value in values)

    def case(rows, columns, size, window):
        targets = integers((rows,), "int32") % (columns + 9) + (np.arange(rows) % 4 == 3) * (1 << 32)
        return normal(rows, columns), normal(size, 0), targets, np.int32(window)

    cases = (
        case(1, 1, 1, 1),
        case(300, 131, 50, 7),
        case(3, 20000, 1, 9000),
        case(700, 40, 1 << 20, -1),
        case(9, 9, 0, 2),
    )
    exact(formula, {"x": "f32[B, H]", "sizer": "f32[S, Z]", "targets": "i64[B]", "window": "i32"}, *cases)
