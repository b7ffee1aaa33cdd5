"""Operators as a user would write them, with every size symbolic."""

import texpr as tx


@tx.op(x="f32[B, H]")
def softmax(x):
    top = tx.compute(lambda b: tx.max(lambda h: x[b, h]))
    e = tx.compute(lambda b, h: tx.exp(x[b, h] - top[b]))
    total = tx.compute(lambda b: tx.sum(lambda h: e[b, h]))
    return tx.compute(lambda b, h: e[b, h] / total[b])


@tx.op(x="f32[B, H]", w="f32[H]")
def rms_norm(x, w):
    ms = tx.compute(lambda b: tx.mean(lambda h: x[b, h] * x[b, h]))
    return tx.compute(lambda b, h: x[b, h] * tx.rsqrt(ms[b] + 1e-5) * w[h])


def _normed(x):
    mean = tx.compute(lambda b, s: tx.mean(lambda h: x[b, s, h]))
    variance = tx.compute(lambda b, s: tx.mean(lambda h: (x[b, s, h] - mean[b, s]) ** 2))
    return tx.compute(lambda b, s, h: (x[b, s, h] - mean[b, s]) * tx.rsqrt(variance[b, s] + 1e-5))


@tx.op(x="f32[B, S, H]", scale="f32[B, H]", shift="f32[B, H]")
def adaptive_layer_norm(x, scale, shift):
    y = _normed(x)
    return tx.compute(lambda b, s, h: y[b, s, h] * (1 + scale[b, h]) + shift[b, h])


@tx.op(ids="i64[3, B, S]", words="f32[V, H]", places="f32[P, H]", kinds="f32[K, H]", w="f32[H]", bias="f32[H]")
def embedding_layer_norm(ids, words, places, kinds, w, bias):
    y = _normed(tx.compute(lambda b, s, h: words[ids[0, b, s], h] + places[ids[1, b, s], h] + kinds[ids[2, b, s], h]))
    return tx.compute(lambda b, s, h: y[b, s, h] * w[h] + bias[h])


@tx.op(x="f32[B, H]", bias="f32[H]")
def bias_gelu(x, bias):
    y = tx.compute(lambda b, h: x[b, h] + bias[h])
    return tx.compute(lambda b, h: 0.5 * y[b, h] * (1 + tx.erf(y[b, h] * 0.5**0.5)))


@tx.op(q="f32[N, S, D]", k="f32[N, T, D]", v="f32[N, T, D]")
def attention(q, k, v):
    scores = tx.compute(lambda n, s, t: tx.sum(lambda d: q[n, s, d] * k[n, t, d]) * tx.rsqrt(q.shape[2]))
    top = tx.compute(lambda n, s: tx.max(lambda t: scores[n, s, t]))
    e = tx.compute(lambda n, s, t: tx.exp(scores[n, s, t] - top[n, s]))
    total = tx.compute(lambda n, s: tx.sum(lambda t: e[n, s, t]))
    return tx.compute(lambda n, s, d: tx.sum(lambda t: e[n, s, t] / total[n, s] * v[n, t, d]))


@tx.op(a="f32[N]", b="f32[N]")
def add(a, b):
    return tx.compute(lambda i: a[i] + b[i])
