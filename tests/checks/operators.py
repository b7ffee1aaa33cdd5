"""Operators whose inputs have structure, each of which can be written with one plausible mistake."""

import texpr as tx


@tx.op(q="f32[B, KH * 4, D]", kc="f32[NB, 16, KH, D]", vc="f32[NB, 16, KH, D]", table="i32[B, MB]", lens="i32[B]")
def paged_attention(q, kc, vc, table, lens, mistake=None):
    """One query for each sequence, grouped heads, and pages of 16."""
    B, H, D = q.shape
    scale = {"no scale": 1.0, "scale 1 / D": 1 / tx.cast(D, "f32")}.get(mistake, tx.rsqrt(tx.cast(D, "f32")))

    def read(cache, b, h, t, d):
        pages = {"page 0": 0, "first page": table[b, 0], "first row's table": table[0, t // 16]}
        head = h % kc.shape[2] if mistake == "heads interleaved" else h // 4
        return cache[pages.get(mistake, table[b, t // 16]), t % 16, head, d]

    def length(b):
        lengths = {"last key dropped": tx.maximum(lens[b] - 1, 1), "whole pages": (lens[b] + 15) // 16 * 16}
        return lengths.get(mistake, lens[b])

    def score(b, h, t):
        return tx.sum(lambda d: q[b, h, d] * read(kc, b, h, t, d)) * scale

    m = tx.compute(lambda b, h: tx.max(lambda t: score(b, h, t), extent=length(b)), shape=(B, H))
    z = tx.compute(lambda b, h: tx.sum(lambda t: tx.exp(score(b, h, t) - m[b, h]), extent=length(b)), shape=(B, H))

    def out(b, h, d):
        return tx.sum(lambda t: tx.exp(score(b, h, t) - m[b, h]) * read(vc, b, h, t, d), extent=length(b)) / z[b, h]

    return tx.compute(out, shape=(B, H, D))


@tx.op(x="f16[M, G * 128]", qw="i32[G * 16, N]", scales="f16[G, N]", zeros="u8[G, N]")
def four_bit_product(x, qw, scales, zeros, mistake=None):
    """Eight 4-bit weights in an i32, with a scale and a zero point for each 128."""

    def weight(k, n):
        word = qw[k // 8, n] & 0x7FFFFFFF if mistake == "sign bit dropped" else qw[k // 8, n]
        place = {"upper nibbles ignored": k % 8 // 2 * 2, "nibbles reversed": 7 - k % 8}.get(mistake, k % 8)
        nibble = (word >> (4 * place)) & (7 if mistake == "three bits" else 15)
        nibble = (nibble ^ 8) - 8 if mistake == "signed nibbles" else nibble
        zero = zeros[k // 128, n] + tx.cast(mistake == "zero point off by one", "i32")
        scale = scales[0 if mistake == "first group's scale" else k // 128, n]
        return (nibble - zero) * (abs(scale) if mistake == "scale's sign dropped" else scale)

    return tx.compute(lambda m, n: tx.sum(lambda k: x[m, k] * weight(k, n)))


@tx.op(p="inout f32[N]", m="inout f32[N]", v="inout f32[N]", g="f32[N]", lr="f32", step="f32")
def adamw(p, m, v, g, lr, step, mistake=None, b1=0.9, b2=0.999, eps=1e-8, decay=0.01):
    old = m
    m = b1 * m + (1 - b1) * (abs(g) if mistake == "gradient's sign dropped" else g)
    v = b2 * v + (1 - b2) * g * (1 if mistake == "gradient not squared" else g)
    step = step + 1 if mistake == "step off by one" else step
    first = (old if mistake == "stale moment" else m) / (1 if mistake == "no bias correction" else 1 - b1**step)
    second = v / (1 - b2**step)
    roots = {"epsilon under the root": tx.sqrt(second + eps), "no epsilon": tx.sqrt(second)}
    kept = {"no decay": 1, "decay without the rate": 1 - decay}.get(mistake, 1 - lr * decay)
    return {"p": p * kept - lr * first / roots.get(mistake, tx.sqrt(second) + eps), "m": m, "v": v}


MISTAKES = {
    paged_attention: [
        *("page 0", "first page", "first row's table", "no scale", "scale 1 / D"),
        *("heads interleaved", "last key dropped", "whole pages"),
    ],
    four_bit_product: [
        *("upper nibbles ignored", "nibbles reversed", "three bits", "signed nibbles", "sign bit dropped"),
        *("zero point off by one", "first group's scale", "scale's sign dropped"),
    ],
    adamw: [
        *("epsilon under the root", "no epsilon", "no bias correction", "step off by one", "stale moment"),
        *("no decay", "decay without the rate", "gradient's sign dropped", "gradient not squared"),
    ],
}
