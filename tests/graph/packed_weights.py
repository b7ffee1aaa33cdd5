"""Products with quantised weights, in the spellings that users have for them.

Each function takes `x` and then the weights, which a test passes either as inputs or as constants.
"""

import ml_dtypes
import numpy as np

import texpr as tx
from benchmarks.kernels.formulas import from_e4m3
from tests.support import normal

K, N, GROUP = 256, 192, 32
_LEVELS = np.tanh(np.linspace(-2, 2, 16)).astype(np.float16)


def _integers(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 1 << 32, shape).astype(dtype)


def _scales(*shape):
    return (np.abs(normal(*shape)) / 16).astype(np.float16)


def _bytes(*shape):
    return normal(*shape, dtype=ml_dtypes.float8_e4m3fn).view(np.uint8)


def by_element(x, words, scales, zeros):
    def weight(k, n):
        return (((words[k // 8, n] >> (4 * (k % 8))) & 15) - zeros[k // GROUP, n]) * scales[k // GROUP, n]

    return tx.compute(lambda m, n: tx.sum(lambda k: x[m, k] * weight(k, n)))


def by_tensor(x, words, scales, zeros):
    nibbles = (words[:, None] >> tx.compute(lambda i: tx.cast(4 * i, "i32"), shape=(8,))[:, None]) & 15
    return x @ ((nibbles.reshape(-1, GROUP, N) - zeros[:, None]) * scales[:, None]).reshape(K, N)


def by_halves(x, pairs, scales):
    nibbles = tx.ops.stack([pairs & 15, pairs >> 4], axis=-1).reshape(N, -1, GROUP)
    return x @ ((nibbles.astype("i8") - 8) * scales[..., None]).reshape(N, K).T


def by_table(x, codes, scales):
    return x @ (tx.constant(_LEVELS)[codes].reshape(N, -1, GROUP) * scales[..., None]).reshape(N, K).T


def in_blocks(x, q, scales, zeros):
    return x @ tx.ops.dequantize_linear(q, scales, zeros, axis=0, block_size=GROUP)


def in_rows(x, q, scales):
    return x @ tx.ops.dequantize_linear(q, scales, axis=1, block_size=GROUP).T


def weights_first(x, q, scales):
    return (tx.ops.dequantize_linear(q, scales, axis=1, block_size=GROUP) @ x.T).T


def plain(x, w):
    return x @ w.T


def decoded(x, w):
    return (x.astype("f32") @ from_e4m3(w).T).astype("f16")


_GPTQ = _integers(np.int32, K // 8, N), _scales(K // GROUP, N), _integers(np.uint8, K // GROUP, N) % 16
_ROW_SCALES = _scales(N, K // GROUP)
CASES = {
    "by_element": (by_element, _GPTQ),
    "by_tensor": (by_tensor, _GPTQ),
    "by_halves": (by_halves, (_integers(np.uint8, N, K // 2), _ROW_SCALES)),
    "by_table": (by_table, (_integers(ml_dtypes.uint4, N, K), _ROW_SCALES)),
    "u4_blocks": (in_blocks, (_integers(ml_dtypes.uint4, K, N), _GPTQ[1], _GPTQ[2].astype(ml_dtypes.uint4))),
    "u8_blocks": (in_blocks, (_integers(np.uint8, K, N), *_GPTQ[1:])),
    "i4_rows": (in_rows, (_integers(ml_dtypes.int4, N, K), _ROW_SCALES)),
    "f8_rows": (in_rows, (_bytes(N, K).view(ml_dtypes.float8_e4m3fn), _ROW_SCALES)),
    "i4_first": (weights_first, (_integers(ml_dtypes.int4, N, K), _ROW_SCALES)),
    "f8_plain": (plain, (normal(N, K, dtype=ml_dtypes.float8_e5m2),)),
    "f8_decoded": (decoded, (_bytes(N, K),)),
}


def product(name, constant):
    """Returns the op, and its arguments after `x`."""
    formula, weights = CASES[name]
    if constant:
        return tx.op(x=f"f16[M, {K}]")(lambda x: formula(x, *map(tx.constant, weights))), ()
    types = {f"w{number}": f"{w.dtype.name}{list(w.shape)}" for number, w in enumerate(weights)}
    takes = [
        lambda x, w0: formula(x, w0),
        lambda x, w0, w1: formula(x, w0, w1),
        lambda x, w0, w1, w2: formula(x, w0, w1, w2),
    ]
    return tx.op(x=f"f16[M, {K}]", **types)(takes[len(weights) - 1]), weights
