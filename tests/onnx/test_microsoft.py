"""The operators that onnxruntime's optimiser and quantisers write give what onnxruntime does."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from tests.support import assert_close, build, normal, onnx_model
from texpr.onnx.converters import CONVERTERS

RNG, DOMAIN = np.random.default_rng(0), "com.microsoft"


def codes(*shape, dtype=np.uint8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)


def weights(*shape):
    """Bytes of 7 bits, whose products onnxruntime sums exactly on every processor."""
    return codes(*shape, dtype=np.int8) // 2


def case(kind, data, *others, outputs=1, tolerance=2e-5, **attributes):
    """`data` are the model's inputs, which come first. The others are weights, or None for an input left out."""
    return pytest.param(kind, data, others, outputs, tolerance, attributes, id=kind)


X, Y, W, B = normal(2, 5, 32), normal(2, 5, 32, seed=1), normal(32), normal(32, seed=1)
QKV, BIAS, MASK = normal(32, 96) / 5, normal(96), np.int32([[1, 1, 1, 0, 0], [1] * 5])
PAST, SHARED, IDS = normal(2, 4, 3, 8), normal(2, 5, 32)[..., :16].copy(), np.int32([[1, 4, 0, 2, 6], [3, 3, 5, 0, 1]])
COS, SIN = (f(normal(12, 8)) for f in (np.cos, np.sin))
CACHE, ONE = normal(2, 1, 9, 16), normal(2, 1, 32)
Q, IMAGE = (np.float32(0.05), np.uint8(120)), codes(2, 6, 7, 9)
GROUPED = {"num_heads": 2, "kv_num_heads": 1, "outputs": 1}
CASES = [
    case("Gelu", [X]),
    case("BiasGelu", [X], W),
    case("FastGelu", [X], W),
    case("QuickGelu", [X], alpha=1.5),
    case("SkipLayerNormalization", [X, Y], W, B, W, epsilon=1e-5),
    case("SkipSimplifiedLayerNormalization", [X, Y], W, B, epsilon=1e-5),
    case("EmbedLayerNormalization", [IDS, IDS % 2], normal(7, 32), normal(9, 32), normal(2, 32), W, B, MASK, outputs=2),
    case("FusedMatMul", [X, Y], transB=1, alpha=0.5),
    case("FusedGemm", [X[0]], QKV, BIAS, activation="LeakyRelu", activation_alpha=0.2),
    case("FusedConv", [normal(2, 6, 7, 9)], normal(32, 6, 3, 3), W, activation="Clip", activation_params=[-1.0, 2.0]),
    case("Attention", [X], QKV, BIAS, MASK, num_heads=4),
    case("Attention", [X], QKV, BIAS, np.int32([3, 5]), num_heads=2, scale=0.2),
    case("Attention", [X], QKV, BIAS, None, np.stack([PAST, -PAST]), outputs=2, num_heads=4, unidirectional=1),
    case("MultiHeadAttention", [X, Y, -X], BIAS, MASK, normal(1, 4, 5, 5), num_heads=4),
    case("MultiHeadAttention", [X, Y, -X], *[None] * 3, PAST, -PAST, outputs=3, num_heads=4, unidirectional=1),
    case("RotaryEmbedding", [X, IDS.astype(np.int64)], COS, SIN),
    case(
        "RotaryEmbedding",
        [normal(2, 3, 5, 24), np.array([2])],
        COS,
        SIN,
        interleaved=1,
        rotary_embedding_dim=16,
        num_heads=3,
    ),
    case(
        "GroupQueryAttention",
        [X, SHARED, -SHARED],
        None,
        None,
        np.int32([4, 4]),
        np.int32(5),
        **GROUPED | {"outputs": 3},
    ),
    case(
        "GroupQueryAttention",
        [X, SHARED, -SHARED],
        None,
        None,
        np.int32([4, 4]),
        np.int32(5),
        local_window_size=2,
        softcap=1.5,
        **GROUPED,
    ),
    case(
        "GroupQueryAttention",
        [ONE, SHARED[:, :1], SHARED[:, 1:2], CACHE, -CACHE, np.int32([6, 3]), np.array(7, np.int32)],
        COS,
        SIN,
        do_rotary=1,
        **GROUPED,
    ),
    case("QuantizeLinear", [X], *Q),
    case("DequantizeLinear", [IMAGE], *Q),
    *(case(kind, [IMAGE], *Q, codes(9), *Q, np.float32(0.21), Q[1]) for kind in ("QLinearAdd", "QLinearMul")),
    case("QLinearWhere", [IMAGE > 99, IMAGE], *Q, codes(9), *Q, np.float32(0.07), Q[1]),
    case("QLinearConcat", [], np.float32(0.07), Q[1], IMAGE, *Q, IMAGE, np.float32(0.03), Q[1], axis=1),
    case("QLinearSigmoid", [IMAGE], *Q, np.float32(1 / 256), np.uint8(0)),
    case("QLinearSoftmax", [IMAGE], *Q, np.float32(1 / 256), np.uint8(0), axis=-1, opset=13),
    case("QLinearLeakyRelu", [IMAGE], *Q, *Q, alpha=0.13),
    case("QLinearAveragePool", [IMAGE], *Q, *Q, kernel_shape=[3, 3], strides=[2, 1]),
    case("QLinearGlobalAveragePool", [IMAGE], *Q, *Q, channels_last=1),
    case(
        "QGemm",
        [codes(5, 32)],
        *Q,
        weights(9, 32),
        np.float32(0.01),
        np.int8(0),
        np.arange(9, dtype=np.int32),
        transB=1,
    ),
    case("MatMulIntegerToFloat", [codes(2, 5, 32)], weights(32, 32), Q[0], np.abs(W), Q[1], np.zeros(32, np.int8), B),
    case("DynamicQuantizeMatMul", [X], weights(32, 32), np.abs(W), np.zeros(32, np.int8), B),
    case(
        "QAttention",
        [codes(2, 5, 32)],
        weights(32, 96),
        BIAS,
        Q[0],
        np.float32(0.002),
        MASK,
        Q[1],
        np.int8(0),
        num_heads=4,
    ),
    case(
        "QEmbedLayerNormalization",
        [IDS, IDS % 2],
        *(codes(*s) for s in ((7, 32), (9, 32), (2, 32), (32,), (32,))),
        MASK,
        *[Q[0]] * 5,
        *[Q[1]] * 5,
        outputs=2,
    ),
    # onnxruntime rounds this one's activations to bytes, and texpr does not.
    case(
        "DynamicQuantizeLSTM",
        [X],
        weights(1, 32, 32),
        weights(1, 8, 32),
        *[None] * 5,
        *[np.float32([0.003]), np.int8([0])] * 2,
        hidden_size=8,
        tolerance=0.03,
    ),
    case("MatMulNBits", [X], codes(20, 2, 8), normal(40), K=32, N=20, bits=4, block_size=16),
    case("MatMulNBits", [normal(3, 40)], codes(20, 3, 8), normal(60), codes(40), K=40, N=20, bits=4, block_size=16),
    case("MatMulNBits", [X], codes(20, 1, 32), normal(20), K=32, N=20, bits=8, block_size=32),
    case("GatherBlockQuantized", [], codes(7, 16), IDS.astype(np.int64), normal(7, 2), block_size=16, bits=4),
]


@pytest.mark.parametrize(("kind", "data", "others", "outputs", "tolerance", "attributes"), CASES)
@pytest.mark.sampled
def test_against_onnxruntime(kind, data, others, outputs, tolerance, attributes, target):
    feed = {f"x{number}": np.ascontiguousarray(x).reshape(x.shape) for number, x in enumerate(data)}
    names = [*feed, *("" if value is None else f"w{number}" for number, value in enumerate(others))]
    fixed = {name: value for name, value in zip(names[len(feed) :], others) if name}
    types = {name: (helper.np_dtype_to_tensor_dtype(x.dtype), list(x.shape)) for name, x in feed.items()}
    results = [f"y{number}" for number in range(3 if kind == "GroupQueryAttention" else outputs)]
    node = helper.make_node(kind, names, results, domain=DOMAIN, **attributes)
    model = onnx_model([node], types, results[:outputs], **fixed)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for got, wanted in zip(build(model, target).run(feed).values(), expected, strict=True):
        assert got.dtype == wanted.dtype
        if wanted.dtype == np.uint8:  # a value halfway between two codes may round either way
            assert np.abs(got.astype(int) - wanted).max() <= 1
            assert (got != wanted).mean() < 0.02
        else:
            assert_close(got, wanted, tolerance)


def test_every_operator_has_a_case():
    assert {each.id for each in CASES} == {name for domain, name in CONVERTERS if domain == DOMAIN}
