"""The operator library against NumPy and torch, and on every target."""

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.ops.cases import AGAINST_NUMPY, AGAINST_TORCH, CASES, FUSED, IDS, IMAGE, K, Q, V, X, layer_norm
from tests.support import assert_close, assert_matches_reference, build, normal, one_machine_of_each_target


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case.name for case in cases])


def call(case):
    return getattr(tx.ops, case.name)(*case.args, **case.kwargs)


@pytest.mark.quick(15)
@each(AGAINST_NUMPY)
def test_against_numpy(case):
    assert_close(call(case), tuple(case.expected) if isinstance(case.expected, list) else case.expected)


@pytest.mark.models
@each(AGAINST_TORCH)
def test_against_torch(case):
    import torch

    tensors = [torch.from_numpy(arg) if isinstance(arg, np.ndarray) else arg for arg in case.args]
    assert_close(call(case), case.expected(torch.nn.functional, tensors))


def test_every_operator_has_a_case():
    elsewhere = {"all_reduce", "all_gather", "broadcast", "send", "recv", "cached_attention", "sampling_id"}
    elsewhere |= {"topk", "unique", "nms", "uniform", "normal", "zeros", "ones", "arange"}
    assert {case.name for case in CASES} == set(tx.ops.__all__) - elsewhere


@pytest.mark.quick(6)
@each([case for case in CASES if case not in FUSED])
def test_on_cpu(case):
    op, arrays = case.op()
    assert_matches_reference(op, "cpu", arrays)


@pytest.mark.quick(6)
@pytest.mark.sampled
@each([case for case in CASES if case not in FUSED])
def test_on_an_accelerator(case, accelerator):
    op, arrays = case.op()
    assert_matches_reference(op, accelerator, arrays)


@pytest.mark.quick(6)
@each(FUSED)
@one_machine_of_each_target
@pytest.mark.sampled
def test_a_fused_operator_is_one_kernel(case, target):
    op, arrays = case.op()
    module = build(op, target)
    assert_close(module(*arrays), case.expected)
    assert len(module.kernels) == 1


def test_adaptive_layer_norm_in_bf16(target):
    x, scale, shift = (
        normal(*shape, dtype=ml_dtypes.bfloat16, seed=n) for n, shape in enumerate([(2, 3, 2560), *[(2, 2560)] * 2])
    )
    op = tx.op(x="bf16[B, S, 2560]", scale="bf16[B, 2560]", shift="bf16[B, 2560]")(
        lambda x, scale, shift: tx.ops.adaptive_layer_norm(x, None, None, scale, shift)
    )
    module = build(op, target)
    x64, scale64, shift64 = (array.astype(np.float64) for array in (x, scale, shift))
    expected = layer_norm(x64, 1 + scale64[:, None], shift64[:, None])
    np.testing.assert_allclose(module(x, scale, shift).astype(np.float64), expected, rtol=2**-8, atol=1e-5)
    assert len(module.kernels) == 1


def test_embedding_layer_norm_in_f16_sums_in_f32(target):
    tables = [(300 * normal(5, 64, seed=seed)).astype(np.float16) for seed in range(4)]
    op = tx.op(ids="i64[B, S]")(lambda ids: tx.ops.embedding_layer_norm([ids] * 4, list(map(tx.constant, tables))))
    result = build(op, target)(IDS)
    assert result.dtype == np.float16
    assert_close(result, layer_norm(sum(table[IDS].astype(np.float64) for table in tables), 1, 0), 1e-3)


def test_a_query_with_no_key_gives_zero():
    mask = np.arange(7)[:, None] > np.arange(9)
    assert not tx.ops.attention(Q, K, V, mask)[:, :, 0].any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tx.ops.conv2d(IMAGE, normal(4, 5, 3, 3)), "does not fit"),
        (lambda: tx.ops.conv2d(IMAGE, normal(4, 12, 10, 3)), "must fit in an axis"),
        (lambda: tx.ops.conv2d(IMAGE, normal(4, 12, 3, 3), stride=0), "stride must be"),
        (lambda: tx.ops.attention(Q, normal(2, 4, 9, 16), normal(2, 4, 9, 16)), "must be a multiple"),
        (lambda: tx.ops.rope(X), "must be even"),
        (lambda: tx.ops.rope(Q, normal(5, 8), normal(5, 8)), "too few rows"),
        (lambda: tx.ops.einsum("ij->k", X[0]), "must occur once"),
        (lambda: tx.ops.pad(X, 1, "mean"), "mode must be"),
        (lambda: tx.ops.gather(X, np.full((1, 1, 1), 3)), "out of range"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(tx.TexprError, match=message):
        mistake()


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.stack([x[1], x[0]]),
        lambda m, x: m.stack([[x[0], -x[1]], [x[1], x[2]]], -1),
        lambda m, x: m.concatenate([x, [x[0] * 2]]),
        lambda m, x: m.add([x[0], x[1]], [x[2], x[0]]),
        lambda m, x: m.tile(x[1], 2) + m.broadcast_to(x[2], (2,)) + m.expand_dims(x[0], 0),
        lambda m, x: m.sum(x[1]) + m.squeeze(x[0]) + m.flip(x[2]),
    ],
)
def test_elements_are_tensors(function):
    x = np.float32([1, 2, 3])
    assert_close(tx.op(x="f32[3]")(lambda x: function(tx.ops, x))(x), function(np, x))


def test_stacked_numbers_take_the_type_of_the_elements():
    result = tx.op(x="f16[N]")(lambda x: tx.ops.stack([x[0], 0.5, x.shape[0]]))(np.float16([7, 8]))
    np.testing.assert_array_equal(result, np.float16([7, 0.5, 2]), strict=True)


def test_constructors_take_symbolic_sizes():
    @tx.op(x="f32[N]")
    def made(x):
        (n,) = x.shape
        return tx.ops.zeros((n, 2)), tx.ops.ones(n, "i8"), tx.ops.arange(n), tx.ops.arange(n, 1, -2, "f32")

    expected = np.zeros((6, 2), "f"), np.ones(6, np.int8), np.arange(6), np.arange(6, 1, -2, "f")
    for got, wanted in zip(made(normal(6)), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
