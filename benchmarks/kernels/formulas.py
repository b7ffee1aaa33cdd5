"""Operators of language and vision models, as their users write them. No size is fixed."""

import texpr as tx

INF = float("inf")
QKV = "f32[B, H, S, D]"


@tx.op(q="f32[B, KH * 4, D]", kc="f32[NB, 16, KH, D]", vc="f32[NB, 16, KH, D]", table="i32[B, MB]", lens="i32[B]")
def paged_decode(q, kc, vc, table, lens):
    """vLLM's paged attention: one query for each sequence, grouped heads, pages of 16."""
    B, H, D = q.shape

    def score(b, h, t):
        return tx.sum(lambda d: q[b, h, d] * kc[table[b, t // 16], t % 16, h // 4, d]) * tx.rsqrt(tx.cast(D, "f32"))

    m = tx.compute(lambda b, h: tx.max(lambda t: score(b, h, t), extent=lens[b]), shape=(B, H))
    z = tx.compute(lambda b, h: tx.sum(lambda t: tx.exp(score(b, h, t) - m[b, h]), extent=lens[b]), shape=(B, H))

    def out(b, h, d):
        def term(t):
            return tx.exp(score(b, h, t) - m[b, h]) * vc[table[b, t // 16], t % 16, h // 4, d]

        return tx.sum(term, extent=lens[b]) / z[b, h]

    return tx.compute(out, shape=(B, H, D))


@tx.op(q="f32[B, KH * 4, D]", kc="f32[NB, 16, KH, D]", vc="f32[NB, 16, KH, D]", table="i32[B, MB]", lens="i32[B]")
def paged_decode_padded(q, kc, vc, table, lens):
    """The same over the table's whole width, with a mask, through the library's attention."""
    (B, _, D), KH, T = q.shape, kc.shape[2], 16 * table.shape[1]
    k = tx.compute(lambda b, h, t, d: kc[table[b, t // 16], t % 16, h, d], shape=(B, KH, T, D))
    v = tx.compute(lambda b, h, t, d: vc[table[b, t // 16], t % 16, h, d], shape=(B, KH, T, D))
    mask = tx.compute(lambda b, h, s, t: t < lens[b], shape=(B, 1, 1, T))
    return tx.ops.attention(q[:, :, None], k, v, mask)[:, :, 0]


@tx.op(k="f16[T, H, D]", cache="inout f16[NB, 16, H, D]", slot="i64[T]")
def reshape_and_cache(k, cache, slot):
    """vLLM's write to the paged cache. vLLM's slot -1, 'skip this token', cannot be said."""
    return {"cache": tx.scatter(cache, k, lambda t, h, d: (slot[t] // 16, slot[t] % 16, h, d))}


@tx.op(q="f32[T, H, D]", k="f32[T, H, D]", v="f32[T, H, D]", cu="i32[B + 1]")
def varlen_attention(q, k, v, cu):
    """flash_attn_varlen_func, causal."""
    T, _, D = q.shape
    start = tx.compute(lambda t: tx.max(lambda b: tx.where(cu[b] <= t, cu[b], 0)), shape=(T,))

    def score(t, h, j):
        return tx.sum(lambda d: q[t, h, d] * k[start[t] + j, h, d]) * tx.rsqrt(tx.cast(D, "f32"))

    m = tx.compute(lambda t, h: tx.max(lambda j: score(t, h, j), extent=t - start[t] + 1))
    z = tx.compute(lambda t, h: tx.sum(lambda j: tx.exp(score(t, h, j) - m[t, h]), extent=t - start[t] + 1))

    def out(t, h, d):
        def term(j):
            return tx.exp(score(t, h, j) - m[t, h]) * v[start[t] + j, h, d]

        return tx.sum(term, extent=t - start[t] + 1) / z[t, h]

    return tx.compute(out)


@tx.op(q="f32[T, H, D]", k="f32[T, H, D]", v="f32[T, H, D]", cu="i32[B + 1]")
def varlen_attention_masked(q, k, v, cu):
    """The same as one dense T x T attention with a block-diagonal mask."""
    T = q.shape[0]
    start = tx.compute(lambda t: tx.max(lambda b: tx.where(cu[b] <= t, cu[b], 0)), shape=(T,))
    mask = tx.compute(lambda t, j: (j >= start[t]) & (j <= t), shape=(T, T))
    q, k, v = (x.transpose(1, 0, 2) for x in (q, k, v))
    return tx.ops.attention(q, k, v, mask).transpose(1, 0, 2)


@tx.op(q="f32[B, H, S, D]", k="f32[B, H, S, D]", v="f32[B, H, S, D]", slopes="f32[H]", window="i32")
def window_attention(q, k, v, slopes, window, cap=30.0):
    """A causal sliding window, ALiBi and Gemma's soft cap."""
    scale = tx.rsqrt(tx.cast(q.shape[3], "f32"))
    s = tx.compute(lambda b, h, i, j: tx.sum(lambda d: q[b, h, i, d] * k[b, h, j, d]) * scale)

    def biased(b, h, i, j):
        return cap * tx.tanh(s[b, h, i, j] / cap) - slopes[h] * (i - j)

    masked = tx.compute(lambda b, h, i, j: tx.where((j <= i) & (i - j < window), biased(b, h, i, j), -INF))
    return tx.ops.softmax(masked) @ v


@tx.op(q="f32[B, H, C]", q_pe="f32[B, H, R]", latent="f32[B, T, C]", k_pe="f32[B, T, R]", lens="i32[B]")
def mla_decode(q, q_pe, latent, k_pe, lens, scale=0.07):
    """DeepSeek's absorbed MLA: all heads share one latent cache, which is both key and value."""
    s = (q @ latent.transpose(0, 2, 1) + q_pe @ k_pe.transpose(0, 2, 1)) * scale
    return tx.ops.softmax(tx.compute(lambda b, h, t: tx.where(t < lens[b], s[b, h, t], -INF))) @ latent


@tx.op(q=QKV, k=QKV, v=QKV, o=QKV, do=QKV, lse="f32[B, H, S]")
def attention_backward(q, k, v, o, do, lse, scale=0.125):
    """Flash attention's backward, from the saved log-sum-exp."""

    def T(x):
        return x.transpose(0, 1, 3, 2)

    p = tx.exp(q @ T(k) * scale - lse[..., None])
    ds = p * (do @ T(v) - tx.sum(o * do, axis=-1, keepdims=True)) * scale
    return ds @ k, T(ds) @ q, T(p) @ do


@tx.op(logits="f32[T, E]")
def moe_route(logits, k=8):
    """vLLM's topk_softmax, renormalised, as k rounds of argmax that Python unrolls."""
    x, values, ids = tx.ops.softmax(logits), [], []
    for _ in range(k):
        best = tx.argmax(x, axis=-1)
        values.append(tx.max(x, axis=-1))
        ids.append(best)
        x = tx.compute(lambda t, e, x=x, best=best: tx.where(e == best[t], -INF, x[t, e]))
    weights = tx.ops.stack(values, axis=-1)
    return weights / tx.sum(weights, axis=-1, keepdims=True), tx.ops.stack(ids, axis=-1).astype("i32")


@tx.op(logits="f32[T, E]")
def moe_route_topk(logits, k=8):
    """The same, with the library's top-k."""
    tx.require(logits.shape[1] <= 1024)
    weights, ids = tx.ops.topk(tx.ops.softmax(logits), k)
    return weights / tx.sum(weights, axis=-1, keepdims=True), ids.astype("i32")


@tx.op(ids="i32[N]")
def moe_align(ids, experts=64):
    """moe_align_block_size without the padding: a counting sort of tokens by expert."""
    (N,) = ids.shape
    seen = tx.scan(tx.compute(lambda e, n: tx.cast(ids[n] == e, "i32"), shape=(experts, N)), 1)
    offsets = tx.compute(lambda e: tx.sum(lambda n: tx.cast(ids[n] < e, "i32")), shape=(experts + 1,))
    token = tx.compute(lambda n: tx.cast(n, "i32"), shape=(N,))
    return tx.scatter(token * 0, token, lambda n: (offsets[ids[n]] + seen[ids[n], n] - 1,)), offsets


@tx.op(x="f32[T, K]", w="f32[E, K, N]", offsets="i32[E + 1]")
def grouped_gemm(x, w, offsets):
    """Rows offsets[e] to offsets[e + 1] are multiplied by w[e]."""
    T, E = x.shape[0], w.shape[0]
    expert = tx.compute(lambda t: tx.sum(lambda e: tx.cast(offsets[e + 1] <= t, "i32"), extent=E), shape=(T,))
    return tx.compute(lambda t, n: tx.sum(lambda k: x[t, k] * w[expert[t], k, n]))


@tx.op(x="f32[NB * 64, K]", w="f32[E, K, N]", expert="i32[NB]")
def grouped_gemm_blocked(x, w, expert):
    """vLLM's layout: rows are padded to blocks of 64, and each block has one expert."""
    shape = (expert.shape[0], 64, w.shape[2])
    y = tx.compute(lambda b, m, n: tx.sum(lambda k: x[64 * b + m, k] * w[expert[b], k, n]), shape=shape)
    return y.reshape(x.shape[0], w.shape[2])


@tx.op(x="bf16[T, 2 * I]")
def swiglu(x):
    """vLLM's silu_and_mul."""
    half = x.shape[1] // 2
    return tx.ops.silu(x[:, :half]) * x[:, half:]


@tx.op(x="bf16[T, H]", residual="inout bf16[T, H]", w="bf16[H]")
def add_rms_norm(x, residual, w):
    """vLLM's fused_add_rms_norm."""
    total = x + residual
    return {"out": tx.ops.rms_norm(total, w, eps=1e-6), "residual": total}


@tx.op(x="f32[T, H]", w="f32[H]", dy="f32[T, H]")
def rms_norm_backward(x, w, dy, eps=1e-6):
    r = tx.rsqrt(tx.mean(x * x, axis=1, keepdims=True) + eps)
    normed, g = x * r, dy * w
    return r * (g - normed * tx.mean(g * normed, axis=1, keepdims=True)), tx.sum(dy * normed, axis=0)


@tx.op(x="f32[T, H]", w="f32[V, H]", target="i64[T]")
def linear_cross_entropy(x, w, target, ignore=-100):
    """Liger's fused linear cross entropy, whose point is never to hold the T x V logits."""
    logits = x @ w.T
    lse = tx.ops.logsumexp(logits, axis=1)
    return tx.compute(lambda t: tx.where(target[t] != ignore, lse[t] - logits[t, target[t]], 0.0)), lse


@tx.op(x="f32[T, H]", w="f32[V, H]", target="i64[T]", lse="f32[T]")
def linear_cross_entropy_backward(x, w, target, lse, ignore=-100):
    p = tx.exp(x @ w.T - lse[:, None])
    g = tx.compute(lambda t, v: tx.where(target[t] != ignore, p[t, v] - tx.cast(target[t] == v, "f32"), 0.0))
    return g @ w, g.T @ x


@tx.op(p="inout f32[N]", m="inout f32[N]", v="inout f32[N]", g="f32[N]", lr="f32", step="f32")
def adamw(p, m, v, g, lr, step, b1=0.9, b2=0.999, eps=1e-8, decay=0.01):
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    update = m / (1 - b1**step) / (tx.sqrt(v / (1 - b2**step)) + eps)
    return {"p": p * (1 - lr * decay) - lr * update, "m": m, "v": v}


@tx.op(x="f32[N]", seed="u32")
def dropout(x, seed, p=0.25):
    """There are no random numbers: murmur3's finaliser of the position stands in for Philox."""

    def element(i):
        h = tx.cast(i, "u32") ^ seed
        h = (h ^ (h >> 16)) * 0x85EBCA6B
        h = (h ^ (h >> 13)) * 0xC2B2AE35
        return tx.where((h ^ (h >> 16)) >= int(p * 2**32), x[i] / (1 - p), 0.0)

    return tx.compute(element)


@tx.op(x="f16[M, G * 128]", qw="i32[G * 16, N]", scales="f16[G, N]", zeros="u8[G, N]")
def w4a16(x, qw, scales, zeros):
    """GPTQ's layout: eight 4-bit weights along K in an i32, and a scale and a zero for each 128."""

    def weight(k, n):
        nibble = (qw[k // 8, n] >> (4 * (k % 8))) & 15
        return (nibble - zeros[k // 128, n]) * scales[k // 128, n]

    return tx.compute(lambda m, n: tx.sum(lambda k: x[m, k] * weight(k, n)))


def from_e4m3(byte):
    """There is no fp8 type, so its bytes are decoded by hand. NaN is not handled."""
    exponent, mantissa = tx.cast((byte >> 3) & 15, "f32"), tx.cast(byte & 7, "f32")
    size = tx.where(exponent == 0, mantissa / 512, (1 + mantissa / 8) * tx.exp2(exponent - 7))
    return tx.where(byte >= 128, -size, size)


@tx.op(a="u8[M, K]", b="u8[N, K]", sa="f32[M]", sb="f32[N]")
def fp8_matmul(a, b, sa, sb):
    return (from_e4m3(a) @ from_e4m3(b).T * sa[:, None] * sb).astype("bf16")


@tx.op(x="f16[T, H]")
def per_token_int8(x):
    x = x.astype("f32")
    scale = tx.maximum(tx.max(tx.abs(x), axis=1, keepdims=True), 1e-10) / 127
    return tx.rint(x / scale).astype("i8"), scale


@tx.op(a="i8[M, K]", b="i8[N, K]", sa="f32[M]", sb="f32[N]")
def w8a8(a, b, sa, sb):
    """vLLM's cutlass_scaled_mm."""
    return ((a @ b.T) * sa[:, None] * sb).astype("f16")


@tx.op(x="f32[B, D, L]", w="f32[D, 4]", bias="f32[D]")
def causal_conv1d(x, w, bias):
    def tap(b, d, t, k):
        return tx.where(t + k >= 3, x[b, d, t + k - 3], 0.0) * w[d, k]

    return tx.ops.silu(tx.compute(lambda b, d, t: tx.sum(lambda k: tap(b, d, t, k)) + bias[d], shape=x.shape))


@tx.op(u="f32[B, L, D]", dt="f32[B, L, D]", A="f32[D, N]", Bm="f32[B, L, N]", C="f32[B, L, N]")
def selective_scan(u, dt, A, Bm, C):
    """Mamba's recurrence."""

    def step(t, h):
        h = tx.exp(dt[:, t, :, None] * A) * h + (dt[:, t] * u[:, t])[..., None] * Bm[:, t, None]
        return h, tx.sum(h * C[:, t, None], axis=-1)

    _, y = tx.recur(step, tx.ops.zeros((u.shape[0], *A.shape), u.dtype), extent=u.shape[1])
    return y.transpose(1, 0, 2)


@tx.op(q="f32[B, L, H, K]", k="f32[B, L, H, K]", v="f32[B, L, H, V]", g="f32[B, L, H]", beta="f32[B, L, H]")
def gated_delta_rule(q, k, v, g, beta):
    """The gated delta rule over a prompt."""

    def step(t, S):
        S = S * tx.exp(g[:, t])[..., None, None]
        delta = (v[:, t] - tx.sum(S * k[:, t, :, :, None], axis=2)) * beta[:, t, :, None]
        S = S + k[:, t, :, :, None] * delta[:, :, None]
        return S, tx.sum(S * q[:, t, :, :, None], axis=2)

    B, L, H, K = q.shape
    _, y = tx.recur(step, tx.ops.zeros((B, H, K, v.shape[3]), v.dtype), extent=L)
    return y.transpose(1, 0, 2, 3)


@tx.op(q="f32[B, H, K]", k="f32[B, H, K]", v="f32[B, H, V]", g="f32[B, H]", beta="f32[B, H]", S="inout f32[B, H, K, V]")
def gated_delta_step(q, k, v, g, beta, S):
    """One decode step of the gated delta rule."""
    S = S * tx.exp(g)[..., None, None]
    delta = (v - tx.sum(S * k[..., None], axis=2)) * beta[..., None]
    S = S + k[..., None] * delta[:, :, None]
    return {"o": tx.sum(S * q[..., None], axis=2), "S": S}


@tx.op(logits="f32[B, V]", k="i32[B]", p="f32[B]")
def top_k_top_p(logits, k, p):
    """vLLM's apply_top_k_top_p. Each limit is the least logit that it keeps."""
    ordered = tx.ops.sort(logits, descending=True)
    probs = tx.ops.softmax(tx.where(tx.ops.arange(logits.shape[1]) < k[:, None], ordered, -INF))
    is_kept = (probs > 0) & (tx.scan(probs, 1) - probs < p[:, None])
    least = tx.min(tx.where(is_kept, ordered, INF), axis=1, keepdims=True)
    return tx.ops.softmax(tx.where(logits >= least, logits, -INF))


def bilinear(read, y, x, height, width):
    """`read(row, column)` at a float position; outside the image is 0."""
    y0, x0 = tx.floor(y), tx.floor(x)
    total = 0.0
    for dy, dx in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        row, column = tx.cast(y0, "i32") + dy, tx.cast(x0, "i32") + dx
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        weight = (y - y0 if dy else 1 - (y - y0)) * (x - x0 if dx else 1 - (x - x0))
        total = total + weight * tx.where(inside, read(row, column), 0.0)
    return total


@tx.op(image="f32[N, H, W, C]", rois="f32[R, 5]")
def roi_align(image, rois, size=7, samples=2):
    """Aligned, channels-last as in mlu-ops, for boxes within the image."""
    _, H, W, C = image.shape

    def cell(r, i, j, c):
        def sample(a, b):
            y = rois[r, 2] - 0.5 + (i + (a + 0.5) / samples) * (rois[r, 4] - rois[r, 2]) / size
            x = rois[r, 1] - 0.5 + (j + (b + 0.5) / samples) * (rois[r, 3] - rois[r, 1]) / size
            return bilinear(lambda row, column: image[tx.cast(rois[r, 0], "i32"), row, column, c], y, x, H, W)

        return tx.sum(sample, extent=(samples, samples)) / samples**2

    return tx.compute(cell, shape=(rois.shape[0], size, size, C))


@tx.op(value="f32[B, S, M, C]", sizes="i32[L, 2]", starts="i32[L]", at="f32[B, Q, M, L, P, 2]", w="f32[B, Q, M, L, P]")
def deformable_attention(value, sizes, starts, at, w):
    """mlu-ops' ms_deform_attn_forward."""

    def out(b, q, m, c):
        def point(n, p):
            H, W = sizes[n, 0], sizes[n, 1]
            y, x = at[b, q, m, n, p, 1] * H - 0.5, at[b, q, m, n, p, 0] * W - 0.5
            return w[b, q, m, n, p] * bilinear(lambda i, j: value[b, starts[n] + i * W + j, m, c], y, x, H, W)

        return tx.sum(point)

    return tx.compute(out)


@tx.op(boxes="f32[N, 4]", scores="f32[N]")
def nms(boxes, scores, keep=20, threshold=0.5):
    """Greedy NMS for a fixed number of picks; -1 pads the result."""
    area = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])

    def pick(_, scores):
        best = tx.argmax(scores, axis=0)
        box = boxes[best]
        sides = tx.maximum(tx.minimum(boxes[:, 2:], box[2:]) - tx.maximum(boxes[:, :2], box[:2]), 0.0)
        both = sides[:, 0] * sides[:, 1]
        left = tx.where(both > threshold * (area + area[best] - both), -INF, scores)
        return left, tx.where(tx.max(scores, axis=0) > -INF, best, -1)

    return tx.recur(pick, scores, extent=keep)[1]


@tx.op(x="f32[N]")
def histogram(x, bins=256):
    """torch.histc over [0, 1)."""
    ones = tx.compute(lambda i: tx.cast(1, "i32"), shape=x.shape)
    zeros = tx.compute(lambda b: tx.cast(0, "i32"), shape=(bins,))
    return tx.scatter(zeros, ones, lambda i: (tx.cast(x[i] * bins, "i32"),), combine="sum")


@tx.op(dy="f32[T, H]", ids="i64[T]", dw="inout f32[V, H]")
def embedding_backward(dy, ids, dw):
    return {"dw": tx.scatter(dw, dy, lambda t, h: (ids[t], h), combine="sum")}
