"""Attention, however it is spelled, streams through one kernel on the machines with small memories."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_matches_reference, normal

TYPES = {"q": "f32[H, S, D]", "k": "f32[H, T, D]", "v": "f32[H, T, E]", "mask": "f32[S, T]"}


def scores(q, k, mask):
    return q @ k.transpose(0, 2, 1) * 0.25 + mask


def inputs(h, s, t, d, e, dtype=np.float32):
    shapes = [(h, s, d), (h, t, d), (h, t, e), (s, t)]
    return [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def is_streamed(module):
    return len(module.kernels) == 1 and "rescaled online" in module.kernels[0].plan


@pytest.mark.quick(1)
def test_attention_is_one_kernel_at_any_size(accelerator):
    op = tx.op(**TYPES)(lambda q, k, v, mask: tx.ops.softmax(scores(q, k, mask)) @ v)
    sizes = [(1, 1, 1, 1, 1), (2, 37, 300, 40, 24), (1, 5, 70, 130, 300), (3, 70, 33, 8, 64), (1, 3, 0, 4, 4)]
    cases = [inputs(*size) for size in [*sizes, (1, 3, 5, 0, 4), (1, 6, 700, 16, 16)]]
    mask = cases[-1][3]
    mask[0, :650] = -np.inf  # its first slabs have no finite score
    mask[1] = -np.inf  # NaN, in this row only
    mask[2] = -3.4e38
    mask[3, 690] = 500  # the maximum grows at the very end
    mask[4, 300] = np.nan
    assert is_streamed(assert_matches_reference(op, accelerator, *cases))


def causal(q, k, v, mask):
    s = scores(q, k, mask)
    return tx.ops.softmax(tx.compute(lambda h, i, j: tx.where(j <= i, s[h, i, j], -np.inf))) @ v


def with_a_sink(q, k, v, mask):
    s = scores(q, k, mask)
    top = tx.max(s, -1, keepdims=True)
    weights = tx.exp(s - top)
    return (weights * mask) @ v / (tx.sum(weights, -1, keepdims=True) + tx.exp(-top)) + tx.mean(s, -1, keepdims=True)


@pytest.mark.quick(1)
@pytest.mark.parametrize("formula", [causal, with_a_sink])
def test_other_formulas_stream_too(accelerator, formula):
    assert is_streamed(assert_matches_reference(tx.op(**TYPES)(formula), accelerator, inputs(2, 70, 300, 16, 24)))


@pytest.mark.quick(1)
def test_narrow_floats(accelerator):
    types = {name: text.replace("f32", "f16") for name, text in TYPES.items()}
    op = tx.op(**types)(lambda q, k, v, mask: tx.ops.softmax(scores(q, k, mask)) @ v)
    module = assert_matches_reference(op, accelerator, inputs(2, 37, 300, 64, 64, np.float16), tolerance=2e-3)
    assert is_streamed(module)


@pytest.mark.parametrize(
    "weights",
    [
        lambda s, top: tx.exp(s - top) * tx.exp(s - top),
        lambda s, top: tx.exp(s - top) + 1,
        lambda s, top: tx.exp(s - top) * (s - top),
        lambda s, top: tx.exp(2 * (s - top)),
        lambda s, top: tx.minimum(tx.ops.softmax(s), 0.01),
    ],
)
def test_what_rescaling_would_get_wrong_is_not_streamed(weights):
    def formula(q, k, v, mask):
        s = scores(q, k, mask)
        return weights(s, tx.max(s, -1, keepdims=True)) @ v

    sizes = {"H": 1, "S": 9, "T": 200, "D": 8, "E": 8}
    assert not is_streamed(
        assert_matches_reference(tx.op(**TYPES)(formula), "cuda", inputs(*sizes.values()), dims=sizes)
    )
