"""A call of each operator, and the same in NumPy or torch."""

import math
from dataclasses import dataclass

import numpy as np

import texpr as tx
from tests.support import normal, softmax


@dataclass(eq=False)
class Case:
    name: str
    args: tuple
    kwargs: dict
    expected: object  # an array, or a function of torch.nn.functional that gives it

    def op(self):
        """The call as an op of its arrays, with every size above 1 symbolic; its types; and those arrays."""
        arrays = [
            x for arg in self.args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, np.ndarray)
        ]
        names = [f"x{number}" for number in range(len(arrays))]

        def call(tensors):
            def fill(arg):
                return (
                    list(map(fill, arg))
                    if isinstance(arg, list)
                    else next(tensors)
                    if isinstance(arg, np.ndarray)
                    else arg
                )

            return getattr(tx.ops, self.name)(*map(fill, self.args), **self.kwargs)

        sizes = [", ".join(str(n) if n == 1 else f"N{n}" for n in array.shape) for array in arrays]
        types = {name: f"{array.dtype}[{size}]" for name, array, size in zip(names, arrays, sizes)}
        return tx.op(
            eval(f"lambda {', '.join(names)}: call(iter([{', '.join(names)}]))", {"call": call}), **types
        ), arrays


X, W, B, IDS = normal(3, 5, 21), normal(21), normal(21, seed=1), np.array([[2, -1], [0, 0]])
POSITIVE, PICKS = np.abs(X) + 0.5, np.random.default_rng(0).permuted(np.tile(np.arange(21), (3, 5, 1)), axis=2)[..., :4]
Q, K, V, MASK = normal(2, 6, 7, 16), normal(2, 3, 9, 16), normal(2, 3, 9, 20), normal(2, 1, 7, 9)
BYTES = np.random.default_rng(0).integers(-128, 128, X.shape, np.int8)
STEPS, ZEROS = POSITIVE[0, :, 0] / 50, BYTES[0, :, 0] // 4


def layer_norm(x, weight=W, bias=B):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def attention(bias=0, scale=0.25):
    return softmax(Q @ K.repeat(2, 1).swapaxes(2, 3) * scale + bias) @ V.repeat(2, 1)


def rope(positions, interleaved=False):
    angles = positions[..., None] * 10000.0 ** (-np.arange(8) / 8)
    first, second = (Q[..., ::2], Q[..., 1::2]) if interleaved else (Q[..., :8], Q[..., 8:])
    parts = first * np.cos(angles) - second * np.sin(angles), second * np.cos(angles) + first * np.sin(angles)
    return np.stack(parts, -1 if interleaved else -2).reshape(Q.shape)


def scattered():
    result = X.copy()
    np.put_along_axis(result, PICKS, POSITIVE[..., :4], 2)
    return result


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


ANGLES = (np.arange(12)[:, None] * 10000.0 ** (-np.arange(8) / 8)).astype(np.float32)
PLACES = np.array([[3, 4, 5, 6, 7, 8, 11], [0, 0, 1, 2, 3, 4, 5]])
W1, W2, SPAN = normal(21, 53), normal(53, 21), np.float32((X.max() - X.min()) / 255)
_AS_NUMPY = [
    *((name, (X,), {}) for name in ["abs", "negative", "sign", "floor", "ceil", "round", "exp", "sin", "cos", "tanh"]),
    *((name, (POSITIVE,), {}) for name in ("log", "sqrt")),
    *((name, (POSITIVE, W), {}) for name in ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum"]),
    *((name, (X,), {"axis": 1}) for name in ["sum", "mean", "prod", "max", "min", "argmax", "argmin", "var", "flip"]),
    *((name, (X,), {"axis": axis}) for name, axis in [("cumsum", None), ("cumsum", 2), ("cumprod", 1)]),
    *((name, (X, k), {}) for name, k in [("tril", 2), ("triu", -1), ("tile", (2, 1, 1, 3)), ("expand_dims", (0, -1))]),
    *(("pad", (X, ((0, 1), (7, 2), (3, 0))), {"mode": mode}) for mode in ["edge", "reflect", "symmetric", "wrap"]),
    ("pad", (X, 2), {"constant_values": 3}),
    ("sum", (X,), {"axis": (0, 2), "keepdims": True}),
    ("where", (X > 0, X, W), {}),
    ("clip", (X, -0.5, 1), {}),
    ("matmul", (X, W), {}),
    ("einsum", ("bij,kj->ibk", X, X[0]), {}),
    ("einsum", ("...ii,j", X[..., :5], W), {}),
    ("einsum", ("ij,jk,kl->li", X[0], W1, W2), {}),
    ("take", (X, IDS), {"axis": 1}),
    ("take", (X, IDS), {}),
    ("take_along_axis", (X, PICKS[:1], 2), {}),
    ("concatenate", ([X, X[:, :0], X[:, :1], X[:, 2:]],), {"axis": 1}),
    ("stack", ([X, POSITIVE],), {"axis": -1}),
    ("split", (X, 3, 2), {}),
    ("split", (X, (1, 3), 1), {}),
    ("squeeze", (X[:1, :, :1],), {}),
    ("broadcast_to", (X[:, :1], (2, 3, 4, 21)), {}),
    ("sort", (X, 1), {}),
    ("argsort", (X,), {}),
    ("nonzero", (X > 1,), {}),
    ("compress", (W > 0, X, 2), {}),
    ("full", ((2, 21), W), {}),
]
FUSED = [
    Case("layer_norm", (X, W, B), {}, layer_norm(X)),
    Case("rms_norm", (X, W), {}, X / np.sqrt((X * X).mean(2, keepdims=True) + 1e-5) * W),
    Case("skip_layer_norm", (X, POSITIVE, W, B), {}, layer_norm(X + POSITIVE)),
    Case("adaptive_layer_norm", (X, W, B, X[:, 0], X[:, 1]), {}, layer_norm(X) * (1 + X[:, :1]) + X[:, 1:2]),
    Case(
        "embedding_layer_norm",
        ([IDS, IDS.T, IDS], [X[0], X[1], W2], W, B),
        {},
        layer_norm(X[0][IDS] + X[1][IDS.T] + W2[IDS]),
    ),
    Case("rope", (Q,), {}, rope(np.arange(7))),
    Case("rope", (Q, np.cos(ANGLES), np.sin(ANGLES)), {"interleaved": True}, rope(np.arange(7), True)),
    Case("rope", (Q, *(f(np.tile(ANGLES, 2))[None, None] for f in (np.cos, np.sin))), {}, rope(np.arange(7))),
    Case("rope", (Q, np.cos(ANGLES), np.sin(ANGLES), PLACES), {}, rope(PLACES[:, None])),
    Case("attention", (Q, K, V), {}, attention()),
    Case("attention", (Q, K, V, MASK), {"scale": 0.1}, attention(MASK, 0.1)),
    Case("attention", (Q, K, V, MASK > -1), {}, attention(np.where(MASK > -1, 0, -np.inf))),
    Case("attention", (Q, K, V), {"causal": True}, attention(np.triu(np.full((7, 9), -np.inf), 3))),
]
AGAINST_NUMPY = [
    *(Case(name, args, kwargs, getattr(np, name)(*args, **kwargs)) for name, args, kwargs in _AS_NUMPY),
    *FUSED,
    Case("relu", (X,), {}, np.maximum(X, 0)),
    Case("silu", (X,), {}, X / (1 + np.exp(-X))),
    Case("sigmoid", (X,), {}, 1 / (1 + np.exp(-X))),
    Case("rsqrt", (POSITIVE,), {}, POSITIVE**-0.5),
    Case("erf", (X,), {}, np.vectorize(math.erf)(X)),
    Case("gelu", (X,), {}, gelu(X)),
    Case("gelu", (X,), {"approximate": "tanh"}, X * (1 + np.tanh(0.7978845608 * (X + 0.044715 * X**3))) / 2),
    Case("softmax", (X,), {}, softmax(X)),
    Case("softmax", (X,), {"axis": 0}, softmax(X, 0)),
    Case("log_softmax", (X,), {"axis": 1}, np.log(softmax(X, 1))),
    Case("logsumexp", (X + 100,), {"axis": 1}, np.log(np.exp(X).sum(1)) + 100),
    Case("rms_norm", (X, X[0]), {"eps": 0.1}, X / np.sqrt((X * X).mean((1, 2), keepdims=True) + 0.1) * X[0]),
    Case("linear", (X, X[0], W[:5]), {}, X @ X[0].T + W[:5]),
    Case("ffn", (X, W1, W1[0], W2, B), {}, gelu(X @ W1 + W1[0]) @ W2 + B),
    Case("embedding", (IDS, X[0]), {}, X[0][IDS]),
    Case("gather", (X, PICKS[:2], 2), {}, np.take_along_axis(X[:2], PICKS[:2], 2)),
    Case("scatter", (X, PICKS, POSITIVE, 2), {}, scattered()),
    Case(
        "quantize_linear",
        (X, STEPS, ZEROS),
        {},
        np.clip(np.rint(X / STEPS[:, None]) + ZEROS[:, None], -128, 127).astype(np.int8),
    ),
    Case("dequantize_linear", (BYTES, STEPS, ZEROS), {}, (BYTES.astype(int) - ZEROS[:, None]) * STEPS[:, None]),
    Case(
        "dequantize_linear",
        (BYTES, X[..., :3]),
        {"axis": 2, "block_size": 8},
        BYTES * X[..., :3].repeat(8, 2)[..., :21],
    ),
    Case(
        "dynamic_quantize_linear",
        (X,),
        {},
        (
            (np.rint(X / SPAN) + np.rint(-X.min() / SPAN)).clip(0, 255).astype(np.uint8),
            SPAN,
            np.rint(-X.min() / SPAN).astype(np.uint8),
        ),
    ),
]

IMAGES = {1: normal(2, 12, 19), 2: normal(2, 12, 9, 11), 3: normal(2, 12, 5, 7, 6)}
IMAGE, CHANNELS = IMAGES[2], [normal(12, seed=seed) for seed in range(3)]


def _like_torch(name, *args, **kwargs):
    return Case(name, args, kwargs, lambda functional, tensors: getattr(functional, name)(*tensors, **kwargs))


AGAINST_TORCH = [
    *(_like_torch(name, 3 * X) for name in ["elu", "hardsigmoid", "hardswish", "leaky_relu", "mish", "softplus"]),
    _like_torch("prelu", X, W[:5]),
    *(
        _like_torch(f"conv{n}d", x, normal(20, 12, *[3] * n), normal(20), stride=2, padding=1)
        for n, x in IMAGES.items()
    ),
    *(_like_torch(f"conv_transpose{n}d", x, normal(12, 8, *[3] * n), stride=2, padding=1) for n, x in IMAGES.items()),
    _like_torch("conv2d", IMAGE, normal(20, 12, 1, 1)),
    _like_torch("conv2d", IMAGE[0], normal(20, 12, 2, 3), padding="same", dilation=(1, 2)),
    _like_torch("conv2d", IMAGE, normal(15, 4, 3, 3), padding=(0, 2), groups=3),
    _like_torch("conv2d", IMAGE, normal(12, 1, 3, 3), CHANNELS[0], padding=1, groups=12),
    _like_torch("conv2d", IMAGE, normal(24, 1, 3, 3), stride=(2, 1), groups=12),
    _like_torch(
        "conv_transpose2d", IMAGE, normal(12, 4, 2, 3), normal(8), stride=(3, 2), output_padding=1, groups=2, dilation=2
    ),
    *(_like_torch(f"max_pool{n}d", x, 3, 2, 1, ceil_mode=True, return_indices=n == 2) for n, x in IMAGES.items()),
    *(_like_torch(f"avg_pool{n}d", x, 3, 2, 1, True, n != 2) for n, x in IMAGES.items()),
    *(_like_torch(f"adaptive_{kind}_pool{n}d", x, 4 - n) for n, x in IMAGES.items() for kind in ("avg", "max")),
    *(
        _like_torch("interpolate", IMAGE, (13, 7), mode=mode)
        for mode in ["nearest", "nearest-exact", "bilinear", "bicubic"]
    ),
    _like_torch("interpolate", IMAGE, scale_factor=2, mode="bilinear", align_corners=True),
    _like_torch("interpolate", IMAGE, scale_factor=0.5, mode="bilinear", antialias=True),
    Case("batch_norm", (IMAGE, *CHANNELS, CHANNELS[0] ** 2), {}, lambda f, t: f.batch_norm(t[0], *t[3:], *t[1:3])),
    Case("instance_norm", (IMAGE, *CHANNELS[:2]), {}, lambda f, t: f.instance_norm(t[0], None, None, *t[1:])),
    Case("group_norm", (IMAGE, *CHANNELS[:2], 3), {}, lambda f, t: f.group_norm(t[0], 3, *t[1:3])),
]
CASES = AGAINST_NUMPY + AGAINST_TORCH
