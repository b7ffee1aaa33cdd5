"""Any byte but 0 is true, wherever a bool comes from and however it is used."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import texpr as tx
from tests.support import build

BYTES = np.random.default_rng(0).choice(np.uint8([0, 0, 0, 1, 2, 128, 254, 255]), (3, 4, 48))
IDS = np.int32([3, 0, 3])
FAMILIES = ["reference", "cpu", "cuda", "bang", "xpu"]


def logic(a, b, c, ids):
    return tx.sum(a), ~a, a & b, a ^ b, a == b, a + 1, tx.where(a, 2.0, 3.0), a, a ^ c


def others(a, b, c, ids):
    casts = (a.astype(dtype) for dtype in ("f32", "f16", "u8", "i64"))
    reductions = tx.max(a, 0), tx.min(a, 1), tx.argmax(a, 1), tx.scan(a, 1), a.astype("f32") @ c.astype("f32").T
    scattered = tx.scatter(a, b[:3], lambda k, d: (ids[k], d))
    return *casts, *reductions, a < b, a | b, tx.sum(a[ids], 1), tx.sum(a.T, 0), scattered, ~scattered, c[1, 2] ^ a


def compiled(uses, constant, target):
    op = tx.op(a="bool[4, N]", b="bool[4, N]", ids="i32[3]")(lambda a, b, ids: uses(a, b, tx.constant(constant), ids))
    return build(op, target)


@pytest.mark.parametrize("target", FAMILIES)
@pytest.mark.parametrize("uses", [logic, pytest.param(others, marks=pytest.mark.long)])
def test_inputs_and_constants(uses, target):
    (a, b, c), plain = BYTES.view(bool), BYTES != 0
    expected = compiled(uses, plain[2], "reference")(*plain[:2], IDS)
    for got, wanted in zip(compiled(uses, c, target)(a, b, IDS), expected, strict=True):
        assert_array_equal(got, wanted)


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(t, marks=pytest.mark.long) for t in FAMILIES if t != "cpu")])
def test_state(target):
    @tx.op(s="inout bool[4, N]", t="inout bool[4, N]", a="bool[4, N]", ids="i32[3]")
    def step(s, t, a, ids):
        new = tx.scatter(s, a[:3], lambda k, d: (ids[k], d), "min")
        return {"s": new, "t": ~t, "count": tx.sum(new)}

    (s, t, a), plain = BYTES.copy().view(bool), BYTES != 0
    np.logical_and.at(plain[0], IDS, plain[2, :3])
    assert build(step, target)(s, t, a, IDS)[2] == plain[0].sum()
    assert_array_equal([s, t], [plain[0], ~plain[1]])
