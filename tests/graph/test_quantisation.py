"""Integer contractions are exact, and `precision=` lowers only what it is asked to."""

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, assert_matches_reference, backend_of, build, normal
from texpr.targets.cpu import machine

PROCESSORS = [f"cpu:{name}" for name, processor in machine.PROCESSORS.items() if not machine.missing(processor)]


def extreme(dtype, *shape):
    """Mostly the ends of the range, at which a saturating instruction would go wrong."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).choice([limits.min, limits.max, limits.max, 3], shape).astype(dtype)


@pytest.mark.quick(3)
@pytest.mark.parametrize("target", PROCESSORS)
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8"), ("int16", "int8")])
def test_integer_products_are_exact(target, left, right):
    weight = extreme(right, 4099, 70)
    op = tx.op(a=f"{left}[M, K]", b=f"{right}[K, N]", c=f"{left}[R, 4099]")(
        lambda a, b, c: (a @ b, c @ tx.constant(weight))
    )
    module = build(op, target)
    for m, k, n in [(13, 67, 33), (1, 1, 1), (7, 0, 5), (2, 9001, 64)]:
        a, b, c = extreme(left, m, k), extreme(right, k, n), extreme(left, m, 4099)
        assert_close(module(a, b, c), (a.astype(np.int32) @ b, c.astype(np.int32) @ weight))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avx512bf16", "avxvnni", "avx512", "avx2"])
def test_each_processor_gets_its_instruction(name):
    from texpr.targets.cpu import jit

    op = tx.op(a="i8[M, K]", b="i8[K, N]", x="bf16[M, K]", y="bf16[K, N]")(lambda a, b, x, y: (a @ b, x @ y))
    code = jit.assembly(tx.compile(op, f"cpu:{name}").source, machine.PROCESSORS[name])
    assert ("vpdpbusd" if name in ("avx512bf16", "avxvnni") else "vpmaddwd") in code
    assert ("vdpbf16ps" in code) == (name == "avx512bf16")


def test_bf16_products_at_odd_sizes():
    op = tx.op(a="bf16[M, K]", b="bf16[K, N]")(lambda a, b: (a @ b).astype("f32"))
    cases = [[normal(*shape, dtype=ml_dtypes.bfloat16) for shape in ((9, k), (k, 35))] for k in (1, 67, 4098)]
    assert_matches_reference(op, "cpu", *cases)


@pytest.mark.quick(1)
@pytest.mark.sampled
@pytest.mark.parametrize("groups", [1, 2, 10])
def test_quantise_and_dequantise_fold_into_a_convolution(target, groups):
    weight, steps = extreme("int8", 20, 10 // groups, 3, 3), np.abs(normal(20)) / 100

    @tx.op(x="f32[N, 10, H, W]")
    def layer(x):
        zero = tx.constant(np.uint8(100))
        x = tx.ops.dequantize_linear(tx.ops.quantize_linear(x, 0.03, zero), 0.03, zero)
        filters = tx.ops.dequantize_linear(
            tx.constant(weight), tx.constant(steps), tx.constant(weight[:, 0, 0, 0] // 9), 0
        )
        return tx.ops.conv2d(x, filters, padding=1, groups=groups), tx.ops.conv2d(
            x, filters, stride=2, padding=1, groups=groups
        )

    module = assert_matches_reference(layer, target, [normal(2, 10, 5, 7)])
    if target == "cpu:avx2" and groups == 1:
        assert sum("dot products into i32" in kernel.plan for kernel in module.kernels) == 2
        assert sum(weight.name.endswith(".packed") for weight in backend_of(module).host.weights) == 1


FIRST, SECOND, FILTERS = normal(40, 96) / 6, normal(96, 40) / 9, normal(16, 8, 3, 3)


@tx.op(x="f32[B, 40]", image="f32[N, 8, H, W]")
def network(x, image):
    w1, w2 = tx.constant(FIRST), tx.constant(SECOND)
    up = x @ w1
    down = tx.ops.relu(up) @ w2
    return down, tx.ops.conv2d(image, tx.constant(FILTERS), padding=1)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("precision", "least", "most"), [("f16", 1e-5, 1e-3), ("bf16", 1e-4, 1e-2), ("i8", 1e-3, 3e-2)]
)
@pytest.mark.sampled
def test_precision_costs_what_it_should(target, precision, least, most):
    inputs = normal(9, 40) * np.float32([[100], [0], *[[1]] * 7]), normal(2, 8, 5, 6)
    exact, lowered = tx.compile(network)(*inputs), build(network, target, precision=precision)(*inputs)
    for wanted, got in [*zip(exact, lowered), (exact[0][2:], lowered[0][2:])]:
        assert least < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < most


def test_later_patterns_win():
    module = tx.compile(network, "cpu:avx2", precision={"*": "i8", "do*": "f32"})
    plans = {name: kernel.plan for kernel in module.kernels for name in kernel.stages}
    assert "into i32" in plans["conv"] and "into i32" in plans["up"]
    assert "down.scale" not in module.explain() and "maximum.i8" not in module.explain()


@pytest.mark.parametrize(
    ("precision", "message"), [("i3", "unknown dtype"), ("i32", "must be f32"), ({"dwn": "i8"}, "down")]
)
def test_a_wrong_precision_is_refused(precision, message):
    with pytest.raises(tx.TexprError, match=message):
        tx.compile(network, precision=precision)
