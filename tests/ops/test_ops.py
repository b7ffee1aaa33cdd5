"""The operator library against NumPy."""

import math

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_close, normal, softmax

X, W, B, IDS = normal(3, 5, 21), normal(21), normal(21, seed=1), np.array([[2, -1], [0, 0]])
CENTRED = X - X.mean(-1, keepdims=True)
CASES = [
    ("relu", (X,), {}, np.maximum(X, 0)),
    ("silu", (X,), {}, X / (1 + np.exp(-X))),
    ("gelu", (X,), {}, X * (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2),
    ("gelu", (X,), {"approximate": "tanh"}, X * (1 + np.tanh(0.7978845608 * (X + 0.044715 * X**3))) / 2),
    ("softmax", (X,), {}, softmax(X)),
    ("softmax", (X,), {"axis": 0}, softmax(X, 0)),
    ("log_softmax", (X,), {"axis": 1}, np.log(softmax(X, 1))),
    ("layer_norm", (X, W, B), {}, CENTRED / np.sqrt(X.var(-1, keepdims=True) + 1e-5) * W + B),
    ("rms_norm", (X, X[0]), {"eps": 0.1}, X / np.sqrt((X * X).mean((1, 2), keepdims=True) + 0.1) * X[0]),
    ("matmul", (X, W), {}, X @ W),
    ("linear", (X, X[0], W[:5]), {}, X @ X[0].T + W[:5]),
    ("take", (X, IDS), {"axis": 1}, np.take(X, IDS, 1)),
    ("take", (X, IDS), {}, np.take(X, IDS)),
    ("embedding", (IDS, X[0]), {}, X[0][IDS]),
    ("concatenate", ([X, X[:, :0], X[:, :1], X[:, 2:]],), {"axis": 1}, np.concatenate([X, X[:, :1], X[:, 2:]], 1)),
    ("expand_dims", (X, (0, -1)), {}, X[None, ..., None]),
    ("squeeze", (X[:1, :, :1],), {}, X[0, :, 0]),
    ("broadcast_to", (X[:, :1], (2, 3, 4, 21)), {}, np.broadcast_to(X[:, :1], (2, 3, 4, 21))),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "expected"), CASES, ids=[case[0] for case in CASES])
def test_on_arrays(name, args, kwargs, expected):
    assert_close(getattr(tx.ops, name)(*args, **kwargs), expected)


def test_every_operator_has_a_case():
    assert {case[0] for case in CASES} == set(tx.ops.__all__)
