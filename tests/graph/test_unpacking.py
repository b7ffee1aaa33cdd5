"""Quantised weights are unpacked on their way into a product, and are never stored widened."""

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from benchmarks.kernels.formulas import fp8_matmul, from_e4m3
from tests.graph.packed_weights import CASES, K, N, product
from tests.support import assert_matches_reference, backend_of, build, is_simulated, normal, program_of
from texpr import pipeline
from texpr.ir import expr as ex
from texpr.ir.contraction import operand_choices
from texpr.ir.dtypes import BF16, F16, F32, I8, I32, dtype_of
from texpr.ir.program import Compute
from texpr.targets import registry


def stored(op, target):
    """Returns the stages that are computed at each call."""
    program = pipeline.optimise(program_of(op), registry.find(target).machine).program
    return [stage for stage in program.stages if isinstance(stage, Compute)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_only_the_product_is_stored(name, target):
    assert len(stored(product(name, constant=False)[0], target)) == 1


def weight_bytes(module):
    return sum(array.nbytes for array in backend_of(module).load_weights())


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["cpu", "cuda", "bang", "xpu"])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.quick(3)
def test_the_product_is_right_and_constants_do_not_grow(target, name, constant):
    op, weights = product(name, constant)
    module = assert_matches_reference(op, target, (normal(33, K, dtype=np.float16), *weights), tolerance=2e-3)
    if target in ("cuda", "bang") and is_simulated(target):
        assert module.counters.multiply_adds >= 33 * K * N
    bits = sum(array.size * dtype_of(array.dtype).bits for array in CASES[name][1])
    assert weight_bytes(module) <= 1.15 * bits / 8  # a processor may hold the scales in f32


@pytest.mark.quick(2)
@pytest.mark.parametrize("target", ["cpu", pytest.param("bang", marks=pytest.mark.slow)])
def test_constants_of_odd_sizes_and_other_widths(target):
    rng = np.random.default_rng(0)
    nibbles, crumbs = rng.integers(-8, 8, (75, 67)).astype(ml_dtypes.int4), rng.integers(0, 256, (75, 17), np.uint8)
    first, second = (rng.integers(-128, 128, (67, n), np.int8) for n in (40, 35))

    @tx.op(x="f32[M, 67]", q="i8[M, 67]")
    def op(x, q):
        fields = tx.constant(crumbs)
        two_bits = tx.compute(lambda k, n: (fields[n, k // 4] >> (k % 4 * 2)) & 3, shape=(67, 75))
        joined = tx.ops.concatenate([tx.constant(first) * 0.5, tx.constant(second) * 0.25], axis=1)
        return q @ tx.constant(nibbles).T, x @ (two_bits - 1.5), x @ joined

    module = assert_matches_reference(op, target, (normal(9, 67), rng.integers(-128, 128, (9, 67), np.int8)))
    assert weight_bytes(module) < 2.2 * 67 * 75


def test_bytes_with_f16_scales_are_widened_in_registers():
    q, scales = np.random.default_rng(0).integers(-128, 128, (K, N), np.int8), normal(K // 32, N, dtype=np.float16)
    op = tx.op(x=f"f32[M, {K}]")(lambda x: x @ tx.ops.dequantize_linear(tx.constant(q), scales, axis=0, block_size=32))
    module = assert_matches_reference(op, "cpu", (normal(3, K),))
    assert "texpr.block.f32.i8.32" in module.source


@pytest.mark.parametrize(("target", "dtype"), [("cpu", F32), ("cuda:sm_80", F16), ("bang", F16)])
def test_a_costly_decode_of_the_activations_is_done_once(target, dtype):
    activations, _ = stored(fp8_matmul, target)
    assert repr(activations).endswith(f": {dtype}[M, K]")


def test_a_power_of_two_is_a_shift_only_if_that_is_exact():
    def powers(byte):
        x = byte.astype("f32")
        return tx.exp2(tx.minimum(x, 253) - 126), 2 ** (x // 2 - 60), tx.exp2(x - 127), tx.exp2(x / 2)

    op, every = tx.op(byte="u8[N]")(powers), np.arange(256, dtype=np.uint8)
    operations = [{getattr(node, "op", "") for node in ex.walk(stage.body)} for stage in stored(op, "cpu")[-4:]]
    assert ["shl" in each for each in operations] == [True, True, False, False]
    for got, wanted in zip(build(op, "cpu")(every)[:2], build(op, "reference")(every)):
        np.testing.assert_array_equal(got, wanted)


def test_floats_are_quantised_once():
    op = tx.op(x="f32[M, K]", w="f8e4m3[K, N]")(lambda x, w: x.astype("f8e4m3") @ w)
    quantised, result = stored(op, "cuda:sm_80")
    assert quantised.dtype.size == 1
    assert operand_choices(*ex.reductions(result.body))[0] is F16


def test_a_window_does_not_repeat_the_work_on_its_data():
    @tx.op(q="u8[1, 8, H, W]", w="f32[16, 8, 3, 3]")
    def op(q, w):
        return tx.ops.conv2d(tx.tanh(tx.ops.dequantize_linear(q, 0.5)), w)

    assert not any(
        "tanh" in {getattr(node, "op", "") for node in ex.walk(total)}
        for stage in stored(op, "cpu")
        for total in ex.reductions(stage.body)
    )


@pytest.mark.parametrize(
    ("a", "b", "formula", "narrowest"),
    [
        ("i8", "i8", lambda a, b: a @ b, I8),
        ("i8", "i16", lambda a, b: a @ ((b & 15) - 8), I8),
        ("i8", "i16", lambda a, b: a @ ((b & 255) - 8), I32),
        ("i8", "i16", lambda a, b: a @ b, I32),
        ("f16", "i16", lambda a, b: a @ (b & 2047), F16),
        ("f16", "i16", lambda a, b: a @ (b >> 3), F32),
        ("bf16", "i16", lambda a, b: a @ (b >> 8), BF16),
        ("bf16", "i16", lambda a, b: a @ (b >> 6), F32),
        ("f8e4m3", "f8e5m2", lambda a, b: a @ b, F16),
        ("f8e4m3", "u8", lambda a, b: a @ from_e4m3(b), F16),
        ("f8e4m3", "u8", lambda a, b: a @ tx.exp2((b & 127).astype("f32") - 64), BF16),
        ("f8e4m3", "u8", lambda a, b: a @ tx.sqrt(b), F32),
        ("f32", "f8e4m3", lambda a, b: a @ b, F32),
    ],
)
def test_operands_are_narrowed_only_if_their_values_fit(a, b, formula, narrowest):
    op = tx.op(a=f"{a}[M, K]", b=f"{b}[K, N]")(formula)
    assert operand_choices(*ex.reductions(stored(op, "cuda:sm_80")[-1].body))[0] is narrowest


@pytest.mark.quick(1)
@pytest.mark.parametrize("target", ["cuda", "bang"])
def test_a_product_of_8_bit_floats_loses_nothing_on_a_narrow_unit(target):
    values = np.arange(124, dtype=np.uint8).view(ml_dtypes.float8_e5m2)  # the subnormals too
    op = tx.op(a="f8e5m2[124, 124]", b="f8e5m2[124, 124]")(lambda a, b: a @ b)
    a, b = np.diag(values), np.broadcast_to(values, (124, 124))
    module = assert_matches_reference(op, target, (a, b), tolerance=0)
    assert not is_simulated(target) or module.counters.multiply_adds > 0
