"""Bytes and packed weights on the matrix unit, and values that repeat along an axis."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_matches_reference, normal, some_of
from tests.targets.bang.test_vector import integers, vectorised


@pytest.mark.quick(1)
@pytest.mark.parametrize(("chip", "is_turned"), [("bang:mlu370", True), ("bang:mlu590", False)])
def test_products_of_bytes_are_exact_at_any_depth(chip, is_turned):
    op = tx.op(a="i8[M, K]", b="i8[N, K]" if is_turned else "i8[K, N]")(lambda a, b: a @ (b.T if is_turned else b))
    sizes = [(1, 1, 1), (3, 4, 0), (37, 65, 17), (300, 520, 300)]
    cases = [(integers((m, k), "int8"), integers((n, k), "int8", 1)) for m, n, k in sizes]
    # These sums are odd, and far beyond the integers that f32 holds.
    extreme = np.full((70, 20001), -128, np.int8)
    extreme[:, ::3] = 127
    cases.append((extreme[:33], extreme))
    module = assert_matches_reference(op, chip, *((a, b if is_turned else b.T) for a, b in cases))
    assert module.counters.multiply_adds >= 33 * 70 * 20001
    assert module.estimate({"M": 33, "N": 70, "K": 20001}).multiply_adds == module.counters.multiply_adds


# The type and shape of the packed tensor, and the field that holds a weight.
PACKINGS = {
    "words of terms": ("int32", "G * 16, N * 8", lambda q, k, n: q[k // 8, n] >> 4 * (k % 8)),
    "words of columns": ("int32", "G * 128, N", lambda q, k, n: q[k, n // 8] >> 4 * (n % 8)),
    "bytes of terms": ("uint8", "N * 8, G * 64", lambda q, k, n: q[n, k // 2] >> 4 * (k % 2)),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("packing", "chip"),
    [
        ("words of terms", "bang:mlu370"),
        ("words of columns", "bang:mlu590"),
        pytest.param("bytes of terms", "bang:mlu370", marks=pytest.mark.long),
    ],
)
def test_packed_weights_are_unpacked_on_their_way_to_the_unit(packing, chip):
    dtype, shape, field = PACKINGS[packing]

    def formula(x, q, scales, zeros):
        def weight(k, n):
            return ((field(q, k, n) & 15) - zeros[k // 128, n]) * scales[k // 128, n]

        return tx.compute(lambda m, n: tx.sum(lambda k: x[m, k] * weight(k, n)))

    def inputs(rows, groups, words):
        sides = {"G * 16": groups * 16, "G * 64": groups * 64, "G * 128": groups * 128, "N": words, "N * 8": words * 8}
        q = integers(tuple(sides[side] for side in shape.split(", ")), dtype)
        scales, zeros = normal(groups, words * 8, dtype=np.float16), integers((groups, words * 8), "uint8") % 16
        return normal(rows, groups * 128, dtype=np.float16), q, scales, zeros

    types = {"x": "f16[M, G * 128]", "q": f"{dtype}[{shape}]", "scales": "f16[G, N * 8]", "zeros": "u8[G, N * 8]"}
    module = vectorised(formula, types, inputs(19, 1, 3), inputs(1, 9, 1), inputs(64, 3, 33), chip=chip, tolerance=3e-3)
    assert module.counters.multiply_adds >= 64 * 384 * 264
    assert "f16 products" in module.explain()
    module(*(single := inputs(1, 5, 64)))
    assert module.counters.global_bytes <= 1.15 * sum(array.nbytes for array in single)


@pytest.mark.quick(1)
@some_of([3, None], [40, 300], "length")
def test_values_that_repeat_along_an_axis(length):
    """The runs start in the middle of a tile. Without a length, that is a dim."""

    def formula(x, sizer):
        (rows, columns), run = x.shape, length or sizer.shape[0] + 1
        return (
            tx.compute(lambda i, j: x[i, (j + 1) // run] * 2, (rows, columns * run - 1)),
            tx.compute(lambda i, j: x[(i + 2) // run, j] + i, (rows * run - 2, columns)),
            tx.compute(lambda i: tx.sum(lambda k: x[i, k // run] * (k % 2), extent=columns * run), (rows,)),
        )

    cases = [
        (normal(*shape), normal(size)) for shape, size in [((1, 1), 1), ((5, 33), 6), ((2, 700), 20), ((90, 3), 200)]
    ]
    vectorised(formula, {"x": "f32[B, H]", "sizer": "f32[R]"}, *cases)
