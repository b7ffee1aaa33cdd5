"""The 8-bit floats and the 4-bit integers have the bits that ml_dtypes gives them, wherever a tensor can be."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, backend_of, build, normal, program_of
from texpr.errors import InvalidType, InvalidValue
from texpr.ir.text import program_text
from texpr.targets.registry import Options
from texpr.testing.verify import check_for, verify

E4M3, E5M2, INT4, UINT4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, ml_dtypes.uint4
BYTES = np.arange(256, dtype=np.uint8)
everywhere = pytest.mark.parametrize("target", ["reference", "cpu", "cuda", "bang", "xpu"])
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered in cast")


def assert_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), wanted.view(f"u{got.itemsize}"))


def edges(dtype=np.float32):
    """Returns each 8-bit float, each point halfway between two, their neighbours, and the values beyond them all."""
    grids = [
        np.append(BYTES[:count].view(t).astype(dtype), end) for t, count, end in ((E4M3, 127, 480), (E5M2, 124, 65536))
    ]
    points = np.concatenate([part for grid in grids for part in (grid, (grid[1:] + grid[:-1]) / 2)]).astype(dtype)
    others = np.array([1e-45, 1e-38, 1e9, 3e38, np.inf, np.nan], dtype)
    sizes = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf)), others])
    return np.concatenate([sizes, -sizes])


def nibbles(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 16, shape).astype(dtype)


@tx.op(a="f8e4m3[N]", b="f8e5m2[N]", c="i4[N]", d="u4[N]", x="f32[M]", n="i32[L]")
def casts(a, b, c, d, x, n):
    widened = a.astype("f32"), b.astype("f32"), c.astype("i32"), d.astype("f32")
    return *widened, x.astype("f8e4m3"), x.astype("f8e5m2"), x.astype("i4"), x.astype("u4"), n.astype("i4")


@pytest.mark.quick(3)
@everywhere
def test_casts_have_the_bits_of_ml_dtypes(target):
    narrow, x, n = [BYTES.view(t) for t in (E4M3, E5M2, INT4, UINT4)], edges(), np.arange(-40, 40, dtype=np.int32)
    widened = [values.astype(wide) for values, wide in zip(narrow, ("f4", "f4", "i4", "f4"))]
    saturated = [
        np.clip(np.nan_to_num(x), low, low + 15).astype(np.int8).astype(t) for t, low in ((INT4, -8), (UINT4, 0))
    ]
    expected = *widened, x.astype(E4M3), x.astype(E5M2), *saturated, n.astype(INT4)
    assert_same_bits(build(casts, target)(*narrow, x, n), expected)


def test_an_f64_is_rounded_once():
    op = tx.op(x="f64[N]")(lambda x: (x.astype("f8e4m3"), x.astype("f8e5m2")))
    a, b = build(op, "cpu")(np.array([1.0625, 1.0625 + 1e-12, 1.1875 - 1e-12, 1.125 + 1e-12, -1e300, 1e-300]))
    np.testing.assert_array_equal(a.astype(np.float32), [1, 1.125, 1.125, 1.125, np.nan, 0])
    np.testing.assert_array_equal(b.astype(np.float32), [1, 1, 1.25, 1.25, -np.inf, 0])


@pytest.mark.quick(2)
@everywhere
def test_bitcast_keeps_every_bit(target):
    @tx.op(byte="u8[N]", q="i4[N]", half="f16[N]")
    def op(byte, q, half):
        small = tx.bitcast(byte, "f8e5m2")
        return small, small.astype("f16") * 2, tx.bitcast(q, "u4") + 0, tx.bitcast(half * 3, "bf16")

    half = normal(256, dtype=np.float16)
    small, doubled, unsigned, word = build(op, target)(BYTES, BYTES.astype(INT4), half)
    expected = BYTES.view(E5M2), BYTES.astype(UINT4), (half * 3).view(ml_dtypes.bfloat16)
    assert_same_bits((small, unsigned, word), expected)
    assert_close(doubled, (BYTES.view(E5M2).astype(np.float32) * 2).astype(np.float16), 0)


@pytest.mark.parametrize(("source", "dtype"), [("f32", "f16"), ("u8", "u4"), ("u8", "bool")])
def test_bitcast_needs_numbers_of_one_width(source, dtype):
    with pytest.raises(InvalidType, match="one width"):
        tx.op(x=f"{source}[N]")(lambda x: tx.bitcast(x, dtype))


@pytest.mark.parametrize(
    ("a", "b", "elementwise", "product"),
    [
        ("f8e4m3", "f8e4m3", "f8e4m3", "f32"),
        ("f8e4m3", "f8e5m2", "f32", "f32"),
        ("f8e5m2", "f16", "f16", "f16"),
        ("f8e4m3", "bf16", "bf16", "bf16"),
        ("u4", "u4", "u4", "i32"),
        ("i4", "u4", "i8", "i32"),
        ("u4", "u8", "u8", "i32"),
        ("i4", "u8", "i16", "i32"),
        ("i4", "f16", "f16", "f16"),
    ],
)
def test_promotion(a, b, elementwise, product):
    program = program_of(tx.op(x=f"{a}[N, N]", y=f"{b}[N, N]")(lambda x, y: (x * y, y * x, x @ y)))
    assert [stage.dtype.name for stage in program.outputs.values()] == [elementwise, elementwise, product]


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_values_are_rounded_only_when_they_are_stored(target):
    @tx.op(q="u4[N]", x="f8e4m3[N]")
    def op(q, x):
        return (q - 8) * 0.5, abs(q - 8), q - 8, x * 4 / 8, x < 1000, tx.isfinite(x)

    q, x = np.array([1, 15], UINT4), np.array([448, np.nan], E4M3)
    expected = [-3.5, 3.5], [7, 7], [9, 7], [224, np.nan], [1, 0], [1, 0]
    for got, wanted in zip(build(op, target)(q, x), expected, strict=True):
        np.testing.assert_array_equal(got.astype(np.float32), wanted)


@pytest.mark.quick(2)
@everywhere
def test_state_is_updated(target):
    @tx.op(cache="inout f8e4m3[S, 24]", top="inout f8e5m2[S, 24]", count="inout u4[S]", new="f32[T, 24]", at="i32[T]")
    def op(cache, top, count, new, at):
        return {
            "cache": tx.scatter(cache, new, lambda t, d: (at[t], d)),
            "top": tx.scatter(top, new, lambda t, d: (at[t], d), combine="max"),
            "count": tx.scatter(count, at.astype("u4"), lambda t: (at[t],), combine="sum"),
        }

    state = [normal(9, 24, dtype=E4M3), normal(9, 24, dtype=E5M2), nibbles(UINT4, 9)]
    new, at = normal(4, 24), np.array([8, 2, 8, 5], np.int32)
    cache, top, count = (values.astype(np.float32) for values in state)
    cache[at] = new
    np.maximum.at(top, at, new)
    np.add.at(count, at, at)
    build(op, target)(*state, new, at)
    assert_same_bits(state, (cache.astype(E4M3), top.astype(E5M2), count.astype(np.int32).astype(UINT4)))


@pytest.mark.parametrize("shape", [(), (5,), (67,), (17, 9), (3, 40), (4, 3, 7)])
def test_constants_of_any_shape_keep_their_values(shape):
    arrays = [nibbles(dtype, *shape) for dtype in (INT4, UINT4)] + [normal(*shape, dtype=E4M3)]
    op = tx.op(x="f32[]")(lambda x: [y for c in map(tx.constant, arrays) for y in (c, c * x)])
    expected = [np.asarray(y) for array in arrays for y in (array, array.astype(np.float32) * 2)]
    assert_same_bits(build(op, "cpu")(2.0), expected)
    assert_same_bits(build(tx.parse(program_text(program_of(op))), "reference")(2.0), expected)


def test_a_saved_constant_takes_half_a_byte(tmp_path):
    table = nibbles(INT4, 512, 256)
    op = tx.op(ids="i32[N]", scale="f8e4m3[]")(lambda ids, scale: tx.constant(table)[ids] * scale)
    build(op, "cpu").save(tmp_path / "table.txm", native=False)
    assert (tmp_path / "table.txm").stat().st_size < 0.6 * table.size
    ids = np.array([511, 0, 6], np.int32)
    assert_same_bits(
        [build(tmp_path / "table.txm", "cpu")(ids, 2.0)], [(table[ids].astype(np.float32) * 2).astype(E4M3)]
    )


def test_a_constant_that_is_quantised_at_compile_time_takes_half_a_byte():
    table, x = normal(64, 32) * 4, normal(3, 64, 32)
    module = build(tx.op(x="f32[N, 64, 32]")(lambda x: x + tx.rint(tx.constant(table)).astype("i4")), "cpu")
    assert sum(array.nbytes for array in backend_of(module).load_weights()) == table.size // 2
    assert_close(module(x), x + np.clip(np.rint(table), -8, 7), 0)


def test_text_has_the_types_and_reads_them_from_safetensors(tmp_path):
    weight = normal(3, dtype=E4M3)
    header = b'{"w": {"dtype": "F8_E4M3", "shape": [3], "data_offsets": [0, 3]}}'
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + weight.tobytes())
    (tmp_path / "op.tx").write_text("""
        op scaled(q: i4[3]) -> y {
          w = constant("w.safetensors", "w")
          zero = constant([1, 2, 15], u4)
          y[i4] = cast(cast(q[i4] - zero[i4], f32) * w[i4], f8e5m2)
        }""")
    expected = (np.array([-9, -2, -8], np.float32) * weight.astype(np.float32)).astype(E5M2)
    assert_same_bits([build(tmp_path / "op.tx", "cpu")([-8, 0, 7])], [expected])


def test_the_command_reads_what_it_writes(texpr, tmp_path):
    source, first, second = (tmp_path / name for name in ("op.tx", "first.npy", "second.npy"))
    source.write_text("op doubled(x: f8e5m2[N]) -> y { y = x * 2 }")
    assert texpr("run", source, "--input", "x=[1, 2.5]", "--output", first)[0] == 0
    assert texpr("run", source, "--input", f"x={first}", "--output", second)[0] == 0
    assert np.load(second).view(E5M2).tolist() == [4, 10]


def test_arguments_are_never_reinterpreted():
    module = build(tx.op(q="i4[N]")(lambda q: q + 1), "reference")
    with pytest.raises(InvalidType, match=r"must be i4 \(int4\), but is uint4 \(u4\)"):
        module(nibbles(UINT4, 3))
    with pytest.raises(InvalidValue, match="outside -8 to 7"):
        module([1, 8])


def test_quantize_linear_saturates():
    x = np.array([-1e6, -0.3, 1.25, 1e6], np.float32)
    op = tx.op(x="f32[N]")(lambda x: [tx.ops.quantize_linear(x, 0.5, dtype=t) for t in ("f8e4m3", "i4")])
    expected = np.array([-448, -0.625, 2.5, 448], E4M3), np.array([-8, -1, 2, 7], INT4)
    assert_same_bits(build(op, "cpu")(x), expected)


@tx.op(x="f8e4m3[M, N]", q="i4[M, N]", zero="u4[N]")
def mixed(x, q, zero):
    y = x.astype("f32") * (q - zero) / 3
    return y.astype("f8e4m3"), y.astype("f8e5m2"), q + 1


def test_verify_draws_every_value_and_judges_single_steps():
    check = check_for(program_of(mixed), (), {}, {})
    assert check.weaknesses == []
    assert not any(trial.failure for trial in verify(build(mixed, "cpu"), "cpu", Options(), check))
    sample = max(check.samples, key=lambda sample: sample.inputs["q"].size)
    assert set(sample.inputs["q"].astype(np.int8).flat) == set(range(-8, 8))
    wrong = {name: (values.view(np.uint8) ^ 1).view(values.dtype) for name, values in sample.expected.items()}
    assert sample.wrong(wrong) == list(wrong)


@pytest.mark.slow
def test_an_exported_folder_checks_itself(tmp_path):
    build(mixed, "cpu").export(tmp_path / "mixed")
    result = subprocess.run(["make", "-C", tmp_path / "mixed", "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
