"""What has no instruction of its own on an XPU still runs in vectors, and gives the reference's values exactly."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import texpr as tx
from benchmarks.kernels import formulas
from tests.support import assert_matches_reference, normal, some_of
from texpr.ir.dtypes import dtype_of

CHIPS = ["xpu:xpu3", "xpu:xpu2"]
SHAPES = [(1, 1), (5, 33), (3, 700)]
LAST_DIVISORS = {"u32": 2**31 + 5, "i64": 10**15 + 3, "u64": 2**63 + 5}
SPECIAL = [0.0, -0.0, 0.5, -0.99, -1.5, 2.5, 127.9, -129.0, 300.7, 2.0**31, -(2.0**31), 3e9, -3e9, 5e9, np.inf, np.nan]


def vectorised(formula, types, *cases, chip="xpu", tolerance=0):
    module = assert_matches_reference(tx.op(**types)(formula), chip, *cases, tolerance=tolerance)
    assert "scalar loop" not in module.explain()
    return module


def integers(shape, name, seed=0):
    """Values of every magnitude, and the ends of the type's range."""
    dtype = dtype_of(name).numpy
    limits, rng = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    edges = np.array([limits.min, limits.max, 0, 1, 2, 7, limits.max - 1, limits.max // 2 + 1], dtype)
    spread = rng.integers(limits.min, limits.max, shape, dtype) >> rng.integers(0, limits.bits, shape).astype(dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(edges, shape), spread)


def stacked(*parts):
    """One tensor of all the parts, so that they share a kernel."""
    return tx.ops.stack(parts)


@pytest.mark.slow
@some_of(["i8", "i64"], long=["u8", "i16", "u16", "u64"], name="name")
def test_integers_of_every_width(name):
    def formula(a, b):
        count = b & 63
        sums = a + b, a - b, a * b, -a, ~a ^ b, tx.abs(a), tx.minimum(a, b), tx.maximum(a, b)
        others = a << count, a >> count, a >> 3, a << 5, a // 16, a % 8, tx.where(a <= b, a & b, a | b)
        return stacked(*sums, *others), stacked(a < b, a == b, a != 7), a.astype("i32"), a.astype("u8")

    cases = [(integers(shape, name), integers(shape, name, 1)) for shape in SHAPES]
    vectorised(formula, dict.fromkeys("ab", f"{name}[M, N]"), *cases, chip=CHIPS[name[0] == "u"])


@pytest.mark.slow
@some_of(["i32"], long=["u32", "i8", "i64", "u64"], name="name")
def test_division_by_a_constant(name):
    def formula(a):
        return stacked(*(a // d for d in (3, 7, 8, 100)), a % 10, a // LAST_DIVISORS.get(name, -3))

    vectorised(formula, {"a": f"{name}[M, N]"}, *((integers(shape, name),) for shape in SHAPES))


@some_of(CHIPS[1:], long=CHIPS[:1], name="chip")
def test_floats_saturate_into_integers(chip):
    def formula(x):
        return *(x.astype(name) for name in ("i8", "u8", "i16", "i32", "u32", "bool")), tx.rint(x).astype("i8")

    x = np.concatenate([SPECIAL, np.negative(SPECIAL), normal(200) * 10.0 ** np.arange(-2, 8).repeat(20)])
    vectorised(formula, {"x": "f32[N]"}, (x.astype(np.float32),), chip=chip)


def test_integers_round_once_into_floats():
    ties = np.array([(1 << n) + (1 << n - 24) + step for n in range(24, 63) for step in (-1, 0, 1)])
    longs = np.concatenate([ties, -ties, integers((300,), "i64")])
    cases = [(longs, *(integers(longs.shape, name) for name in ("u32", "i8", "u16")))]
    types = {"a": "i64[N]", "b": "u32[N]", "c": "i8[N]", "d": "u16[N]"}
    module = tx.compile(
        tx.op(**types)(lambda a, b, c, d: tuple(x.astype("f32") for x in (a, b, c, d))), "xpu", simulate=True
    )
    for got, given in zip(module(*cases[0]), cases[0]):
        np.testing.assert_array_equal(got, given.astype(np.float32))
    assert "scalar loop" not in module.explain()


MASKS = {
    "quotients": lambda i, j, w, N: (i // 4 == j // 24) | ((j - 5 * i) // 7 < i) ^ ((3 * j + i) // 1000 == 1),
    "remainders": lambda i, j, w, N: ((i - j) % 3 == 0) ^ (j % 64 < 9) ^ ((j * 77) % 1000 > 500),
    "sizes": lambda i, j, w, N: (j // (N // 5) == i) ^ (j % (N // 3) < i) ^ (j * N > 40 * i),
    "distances": lambda i, j, w, N: (tx.abs(9 * i - j) // 3 < 5) ^ (tx.maximum(j - 20, i) < tx.minimum(j, 30)),
    "data": lambda i, j, w, N: (j - i < w) ^ (tx.abs(i - j) <= w) ^ (j // 2 == w) ^ (j + w > 3),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", MASKS)
def test_masks_on_indices(name):
    def formula(x, w):
        return tx.compute(lambda i, j: tx.where(MASKS[name](i, j, w[i], x.shape[1]), x[i, j], 0.0))

    widths = np.array([3, -2, 17, 2**63 - 1, -(2**63), 2**32 + 4, 2**31, 0])
    cases = [(normal(8, length), widths) for length in (1, 4, 37, 700)]
    vectorised(formula, {"x": "f32[M, N]", "w": "i64[M]"}, *cases)


def test_indices_become_floats_at_any_size():
    def formula(x):
        return tx.compute(lambda i, j: tx.cast(j - 9 + (i - 2) * i**7 * 5**9, "f32") + tx.cast(i - j, "f32") * x[i, j])

    vectorised(formula, {"x": "f32[M, N]"}, (np.ones((14, 50), np.float32),))


def test_narrow_data_is_compared_with_wide_scalars():
    def formula(ids, limits):
        return tx.compute(lambda m, n: tx.cast(ids[n] < limits[m], "i32") + 2 * tx.cast(ids[n] == m - 1, "i32"))

    limits = np.array([0, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**63 - 1, -(2**63), 2**32])
    vectorised(formula, {"ids": "i32[N]", "limits": "i64[M]"}, (integers((100,), "i32"), limits))


@pytest.mark.quick(1)
@some_of(["f16 xpu2", "i8 xpu3"], long=["f32 xpu3", "f16 xpu3", "bf16 xpu2", "i16 xpu2", "i64 xpu3"], name="case")
def test_transposed_and_strided_reads(case):
    name, chip = case.replace("xpu", "xpu:xpu").split()

    def data(*shape):
        return (
            normal(*shape).astype(bfloat16 if name == "bf16" else dtype_of(name).numpy)
            if "f" in name
            else integers(shape, name)
        )

    def formula(x):
        return x.T, x[:, ::3], x[:, ::-1], tx.compute(lambda i, j: x[i, j // 3], shape=(x.shape[0], 3 * x.shape[1]))

    vectorised(formula, {"x": f"{name}[M, N]"}, *((data(*shape),) for shape in [(1, 1), (37, 50), (3, 300)]), chip=chip)


@some_of(["f32"], long=["f16"], name="name")
def test_a_transposed_operand_moves_in_whole_rows(name):
    op = tx.op(x=f"{name}[64, 64]", w=f"{name}[96, 64]")(lambda x, w: x @ w.T)
    dtype = dtype_of(name)
    module = assert_matches_reference(op, "xpu", [normal(n, 64, dtype=dtype.numpy) for n in (64, 96)], tolerance=2e-3)
    assert "scalar loop" not in module.explain()
    assert module.counters.global_bytes >= 16 * dtype.size * module.counters.transfers


def test_rows_that_data_chooses_are_transposed_and_checked():
    def formula(q, keys, table):
        shape = (q.shape[0], 5 * table.shape[0])
        return tx.compute(lambda i, t: tx.sum(lambda d: q[i, d] * keys[table[t // 5], t % 5, d]), shape=shape)

    q, keys, table = normal(40, 37), normal(11, 5, 37), np.array([3, -1, 0, 7, 7, 10, 2, 5, 1], np.int32)
    types = {"q": "f32[M, D]", "keys": "f32[P, 5, D]", "table": "i32[T]"}
    module = vectorised(formula, types, (q, keys, table), tolerance=1e-5)
    with pytest.raises(IndexError):
        module(q, keys, np.where(table == 2, 11, table))


@pytest.mark.slow
@pytest.mark.parametrize("along_rows", [False, True])
def test_packed_weights_are_unpacked_in_vectors(along_rows):
    def formula(x, packed, scales):
        def weight(k, n):
            at = (lambda *place: place[::-1]) if along_rows else (lambda *place: place)
            return ((packed[at((k + 3) // 6, n)] >> 5 * (k % 6)) & 31) * scales[at(k // 40, n)]

        return tx.compute(lambda m, n: tx.sum(lambda k: x[m, k] * weight(k, n)))

    order = slice(None, None, -1 if along_rows else 1)
    types = {"x": "f32[M, 120 * G]", "packed": "i32[20 * G + 1, N]", "scales": "f16[3 * G, N]"}
    types |= {"packed": "i32[N, 20 * G + 1]", "scales": "f16[N, 3 * G]"} if along_rows else {}
    weights = integers((61, 70)[order], "i32"), normal(*(9, 70)[order], dtype=np.float16)
    vectorised(formula, types, *((normal(rows, 360), *weights) for rows in (1, 19)), tolerance=1e-5)


def test_each_packed_word_is_transferred_once():
    module = tx.compile(formulas.w4a16, "xpu")
    least = 4096 * 4096 // 2 + 3 * 32 * 4096 + 2 * 2 * 4096
    assert module.estimate({"M": 1, "G": 32, "N": 4096}).global_bytes <= 1.3 * least


@pytest.mark.slow
def test_an_operand_that_rows_share_is_fetched_once_for_several():
    op = tx.op(w="f16[N, K]", x="f16[K]")(lambda w, x: w @ x)
    cases = [(normal(n, k, dtype=np.float16), normal(k, dtype=np.float16)) for n, k in [(2500, 1000), (3, 2000)]]
    module = assert_matches_reference(op, "xpu", *cases, tolerance=2e-3)
    assert module.estimate({"N": 4096, "K": 4096}).global_bytes <= 1.3 * 2 * 4096 * 4096


def test_a_stored_result_is_not_fetched_back():
    def formula(x):
        best = tx.argmax(x, axis=1)
        return best, tx.compute(lambda i, j: tx.where(j == best[i], 0.0, x[i, j]))

    x = normal(900, 50)
    module = vectorised(formula, {"x": "f32[M, 50]"}, (x,))
    assert module.counters.global_bytes == 2 * x.nbytes + 8 * len(x)


@pytest.mark.quick(1)
@pytest.mark.parametrize("across", [False, True])
def test_a_reduction_within_another_reads_whole_rows(across):
    def formula(a, b):
        def score(i, t):
            return tx.max(lambda d: (a[d, i] if across else a[i, d]) * b[t, d])

        return tx.compute(
            lambda i: tx.sum(lambda t: tx.tanh(score(i, t)), extent=b.shape[0] if across else tx.minimum(i, b.shape[0]))
        )

    types = {"a": "f32[D, M]" if across else "f32[M, D]", "b": "f32[T, D]"}
    a = normal(45, 40) / 6
    module = vectorised(formula, types, (a.T.copy() if across else a, normal(37, 40)), tolerance=1e-5)
    assert module.counters.global_bytes >= 32 * module.counters.transfers


@pytest.mark.slow
@some_of(CHIPS[1:], long=CHIPS[:1], name="chip")
def test_scans_along_memory(chip):
    def formula(x, n):
        return tx.scan(x, 1), tx.scan(x, 1, "max"), tx.scan(n, 1), tx.scan(n * 2 + 1, 1, "prod")

    cases = [(normal(*shape), integers(shape, "i32")) for shape in [(1, 1), (9, 33), (2, 5000), (2, 0)]]
    cases[1][0][3, 20], cases[1][0][4, 7] = np.nan, -np.inf
    vectorised(formula, {"x": "f32[M, N]", "n": "i32[M, N]"}, *cases, chip=chip, tolerance=2e-6)


@pytest.mark.slow
def test_reductions_of_bytes_and_bools():
    def formula(a):
        return tx.max(a, 1), tx.min(a, 0), tx.argmax(a, 1), tx.max(a == 7, 1), tx.min(a > -100, 0)

    vectorised(formula, {"a": "i8[M, N]"}, *((integers(shape, "i8"),) for shape in [(1, 1), (37, 20), (3, 700)]))


def test_a_held_row_is_read_under_a_condition():
    def formula(x):
        y = tx.ops.softmax(x)
        return tx.compute(lambda i, j: tx.where(j < 21, y[i, j + 29], y[i, j - 21]) / y[i, j], shape=x.shape)

    module = vectorised(formula, {"x": "f32[M, 50]"}, (normal(900, 50),), tolerance=1e-5)
    assert module.counters.launches == 1


def test_a_run_at_an_offset_from_data_is_checked_at_its_ends():
    def formula(x, starts):
        return tx.compute(lambda i, j: x[starts[i] + j], shape=(starts.shape[0], 40))

    x, types = normal(100), {"x": "f32[N]", "starts": "i64[M]"}
    module = vectorised(formula, types, (x, np.array([-3, -100, 7])), (x, np.array([0, 60, 31])))
    assert module.counters.transfers <= 9
    for start in (61, -101, 2**63 - 1):
        with pytest.raises(IndexError):
            module(x, np.array([0, start]))


def test_subscripts_are_checked_in_vectors():
    def formula(values, slots, target):
        return {"target": tx.scatter(target, values, lambda t, h: (slots[t] // 3, slots[t] % 3, h))}

    op = tx.op(values="f32[T, H]", slots="i64[T]", target="inout f32[P, 3, H]")(formula)
    module, target, values = tx.compile(op, "xpu", simulate=True), normal(40, 3, 20), normal(37, 20)
    assert "scatter.index0" in module.explain()
    assert "scatter.index0 takes a scalar loop" not in module.explain()
    slots, expected = np.arange(-18, 19) * 3 + 1, target.copy()
    expected[slots // 3, slots % 3] = values
    module(values, slots, target)
    np.testing.assert_array_equal(target, expected)
    for slot in (120, -121, 2**40, -(2**63)):
        with pytest.raises(IndexError):
            module(values, np.where(slots == 55, slot, slots), target)
