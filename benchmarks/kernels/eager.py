"""The operators of formulas.py in eager torch. Each has the name of its workload."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional as F

INF = float("inf")


def paged_decode(q, kc, vc, table, lens):
    rows = []
    for b, n in enumerate(lens.tolist()):
        k, v = (c[table[b, : -(-n // 16)].long()].flatten(0, 1)[:n].transpose(0, 1) for c in (kc, vc))
        rows.append(F.scaled_dot_product_attention(q[b].view(1, len(k), 4, -1), k[None], v[None]).flatten(0, 2))
    return torch.stack(rows)


def paged_decode_padded(**inputs):
    return paged_decode(**inputs)


def reshape_and_cache(k, cache, slot):
    cache.flatten(0, 1)[slot] = k
    return cache


def varlen_attention(q, k, v, cu):
    parts = [[x[a:b].transpose(0, 1)[None] for x in (q, k, v)] for a, b in itertools.pairwise(cu) if b > a]
    return torch.cat([F.scaled_dot_product_attention(*p, is_causal=True)[0].transpose(0, 1) for p in parts])


def varlen_attention_masked(**inputs):
    return varlen_attention(**inputs)


def window_attention(q, k, v, slopes, window):
    gap = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    s = 30 * torch.tanh(q @ k.mT / math.sqrt(q.shape[3]) / 30) - slopes[:, None, None] * gap
    return s.masked_fill((gap < 0) | (gap >= window), -INF).softmax(-1) @ v


def mla_decode(q, q_pe, latent, k_pe, lens):
    s = (q @ latent.mT + q_pe @ k_pe.mT) * 0.07
    return s.masked_fill(torch.arange(s.shape[2]) >= lens[:, None, None], -INF).softmax(-1) @ latent


def attention_backward(q, k, v, o, do, lse):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(  # noqa: SLF001
        do, q, k, v, o, lse, 0.0, False, scale=0.125
    )


def moe_route(logits):
    weights, ids = logits.softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), ids.int()


moe_route_topk = moe_route


def moe_align(ids):
    return ids.argsort(stable=True).int(), F.pad(torch.bincount(ids, minlength=64).cumsum(0), (1, 0)).int()


def grouped_gemm(x, w, offsets):
    return torch.cat([x[a:b] @ m for a, b, m in zip(offsets[:-1], offsets[1:], w)])


def grouped_gemm_blocked(x, w, expert):
    return torch.cat([rows @ w[e] for rows, e in zip(x.split(64), expert)])


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def add_rms_norm(x, residual, w):
    residual += x
    return F.rms_norm(residual, w.shape, w, 1e-6), residual


def rms_norm_backward(x, w, dy):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    return torch.autograd.grad(F.rms_norm(x, w.shape, w, 1e-6), (x, w), dy)


def linear_cross_entropy(x, w, target):
    logits = x @ w.T
    return F.cross_entropy(logits, target, reduction="none"), logits.logsumexp(1)


def linear_cross_entropy_backward(x, w, target, lse):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(x @ w.T, target, reduction="sum"), (x, w))


def adamw(p, m, v, g, lr, step):
    m.lerp_(g, 0.1), v.mul_(0.999).addcmul_(g, g, value=0.001), p.mul_(1 - float(lr) * 0.01)
    p.addcdiv_(m, (v / (1 - 0.999 ** float(step))).sqrt_().add_(1e-8), value=-float(lr) / (1 - 0.9 ** float(step)))
    return p, m, v


def dropout(x, seed):
    h = np.arange(len(x), dtype=np.uint32) ^ seed.numpy()
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return x * torch.from_numpy((h ^ (h >> 16)) >= 2**30) / 0.75


def w4a16_gemv(x, qw, scales, zeros):
    nibbles = (qw[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32)[:, None]) & 15
    w = (nibbles.view(len(scales), 128, -1) - zeros[:, None]) * scales[:, None].float()
    return (x.float() @ w.flatten(0, 1)).half()


def w4a16_gemm(**inputs):
    return w4a16_gemv(**inputs)


def fp8_matmul(a, b, sa, sb):
    a, b = (x.view(torch.float8_e4m3fn).float() for x in (a, b))
    return (a @ b.T * sa[:, None] * sb).bfloat16()


def per_token_int8(x):
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / 127
    return (x / scale).round().to(torch.int8), scale


def w8a8(a, b, sa, sb):
    return (a.float() @ b.float().T * sa[:, None] * sb).half()


def causal_conv1d(x, w, bias):
    return F.silu(F.conv1d(x, w[:, None], bias, padding=3, groups=len(w))[..., :-3])


def selective_scan(u, dt, A, Bm, C):
    h, ys = 0, []
    for t in range(u.shape[1]):
        h = torch.exp(dt[:, t, :, None] * A) * h + (dt[:, t] * u[:, t])[..., None] * Bm[:, t, None]
        ys.append((h * C[:, t, None]).sum(-1))
    return torch.stack(ys, 1)


def gated_delta_step(q, k, v, g, beta, S):
    S *= g.exp()[..., None, None]
    delta = (v - (k[:, :, None] @ S)[:, :, 0]) * beta[..., None]
    S.addcmul_(k[..., None], delta[:, :, None])
    return (q[:, :, None] @ S)[:, :, 0], S


def top_k_top_p(logits, k, p):
    ordered, order = logits.sort(descending=True)
    ordered = ordered.masked_fill(torch.arange(logits.shape[1]) >= k[:, None], -INF)
    probs = ordered.softmax(-1)
    ordered = ordered.masked_fill(probs.cumsum(-1) - probs >= p[:, None], -INF)
    return torch.empty_like(logits).scatter_(1, order, ordered.softmax(-1))


def roi_align(image, rois):
    N, H, W, C = image.shape
    steps = (torch.arange(14) + 0.5) / 14
    x = (rois[:, 1:2] + steps * (rois[:, 3:4] - rois[:, 1:2])) * 2 / W - 1
    y = (rois[:, 2:3] + steps * (rois[:, 4:5] - rois[:, 2:3])) * 2 / H - 1
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
    grids = [grid[rois[:, 0] == n].reshape(1, -1, 14, 2) for n in range(N)]
    parts = [F.grid_sample(image[n : n + 1].permute(0, 3, 1, 2), g, align_corners=False) for n, g in enumerate(grids)]
    return F.avg_pool2d(torch.cat(parts, 2), 2).view(C, -1, 7, 7).permute(1, 2, 3, 0)


def deformable_attention(value, sizes, starts, at, w):
    (B, _, M, C), total = value.shape, 0
    for level, ((H, W), start) in enumerate(zip(sizes.tolist(), starts.tolist())):
        image = value[:, start : start + H * W].permute(0, 2, 3, 1).reshape(B * M, C, H, W)
        points = F.grid_sample(image, 2 * at[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1, align_corners=False)
        total = total + (points * w[:, :, :, level].transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return total.view(B, M, C, -1).permute(0, 3, 1, 2)


def nms(boxes, scores):
    area, picks = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for _ in range(20):
        best = scores.argmax()
        picks.append(int(best) if scores[best] > -INF else -1)
        both = (boxes[:, 2:].minimum(boxes[best, 2:]) - boxes[:, :2].maximum(boxes[best, :2])).clamp(min=0).prod(1)
        scores = scores.masked_fill(both > 0.5 * (area + area[best] - both), -INF)
    return torch.tensor(picks)


def histogram(x):
    return torch.histc(x, 256, 0, 1).int()


def embedding_backward(dy, ids, dw):
    return dw.index_add_(0, ids, dy)
