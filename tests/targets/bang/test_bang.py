import numpy as np
import pytest

import texpr as tx
from tests.support import assert_matches_reference, build, normal

CHIPS = ["bang:mlu370", "bang:mlu590"]


@pytest.mark.parametrize("chip", CHIPS)
def test_rms_norm(chip):
    cases = [(normal(b, h), normal(h)) for b, h in [(1, 1), (7, 33), (301, 769), (3, 18001), (2, 70001), (0, 5)]]
    module = assert_matches_reference("examples/rms_norm.py", chip, *cases)
    assert "scalar loop" not in module.explain()
    fused = module.source.split("__mlu_global__")[1]
    in_tasks = fused.partition("for (int64_t task")[2]
    assert in_tasks.count("GDRAM2NRAM") == 1  # w is there already, and x stays in NRAM between the two passes
    assert all(word in fused for word in ("taskId", "__bang_mul(", "__bang_rsqrt(", "__bang_cycle_mul(", "NRAM2GDRAM"))


@pytest.mark.parametrize("chip", CHIPS)
def test_matmul(chip):
    sizes = [(1, 1, 1), (37, 65, 17), (129, 257, 131), (300, 63, 515), (5, 3000, 16), (2, 3, 9001), (3, 4, 0)]
    module = assert_matches_reference("examples/matmul.tx", chip, *((normal(m, k), normal(k, n)) for m, n, k in sizes))
    assert "__bang_matmul(" in module.source
    assert "scalar loop" not in module.explain()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: tx.ops.softmax(x),
        lambda x: tx.ops.layer_norm(x, x[0], x[-1]),
        lambda x: tx.ops.gelu(x @ x.T / 50 + x[:, 0]),
        lambda x: tx.where((x > 0.5) | (x != x[0]), tx.minimum(x, x[:, :1]), 2 - tx.sigmoid(x)),
        lambda x: (tx.min(x, 0), x.astype("f16") * 3, x < 0),
    ],
)
def test_common_formulas_are_vectorised(formula):
    cases = [[normal(*shape)] for shape in [(1, 1), (45, 131), (3, 40001)]]
    module = assert_matches_reference(tx.op(x="f32[B, H]")(formula), "bang", *cases, tolerance=2e-5)
    assert "scalar loop" not in module.explain()


def test_explain_says_where_a_scalar_loop_is_used():
    module = assert_matches_reference(tx.op(x="i64[N]")(lambda x: x // 3), "bang", [np.arange(-9, 9)])
    assert "takes a scalar loop" in module.explain()


def test_what_the_chip_cannot_do_is_refused():
    with pytest.raises(tx.TexprError, match="bang:mlu370 has no f64, which wide"):
        tx.compile(tx.parse("op f(x: f32[N]) -> wide { wide[i] = cast(x[i], f64) }"), "bang")
    with pytest.raises(tx.TexprError, match="2 GiB"):
        build(tx.op(x="u8[N]")(lambda x: x[-1]), "bang")(np.zeros(1 << 31, np.uint8))
    with pytest.raises(tx.TexprError, match="simulate=True"):
        tx.compile("examples/matmul.tx", "bang")(normal(1, 1), normal(1, 1))


def test_offsets_have_32_bits_and_indices_keep_64():
    """The index passes 2 ** 32 on its way to a small offset."""
    op = tx.op(x="f32[B, H]")(lambda x: tx.compute(lambda i, j: x[i * 5_000_000_011 % x.shape[0], j] * 2, x.shape))
    module = assert_matches_reference(op, "bang", [normal(37, 50)])
    assert "x + (int)(" in module.source
    assert "tested_mod(" in module.source
