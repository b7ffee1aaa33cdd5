"""RMS norm, written once. Try: texpr compile examples/rms_norm.py --target bang"""

import numpy as np

import texpr as tx


@tx.op(x="f32[B, H]", w="f32[H]")
def rms_norm(x: tx.Tensor, w: tx.Tensor, eps: float = 1e-5) -> tx.Tensor:
    ms = tx.compute(lambda b: tx.mean(lambda h: x[b, h] * x[b, h]))
    return tx.compute(lambda b, h: x[b, h] * tx.rsqrt(ms[b] + eps) * w[h])


if __name__ == "__main__":
    rows = np.arange(6, dtype=np.float32).reshape(2, 3)
    print(rms_norm(rows, np.ones(3, np.float32)))
    print(tx.compile(rms_norm).explain())
