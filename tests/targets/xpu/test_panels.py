"""Products whose operands a cluster shares: their values, their barriers and their traffic."""

import re

import numpy as np
import pytest

import texpr as tx
from tests import test_property_chains, test_property_contractions
from tests.support import normal, some_of
from tests.targets.products import CASES, dense, matmul
from tests.variants import assert_runs_right, with_panels, with_source
from texpr.errors import SimulationError
from texpr.schedule.candidates import candidates

SIZES = [(1, 1, 1), (37, 70, 45), (5, 600, 530), (300, 17, 20), (3, 0, 5), (0, 4, 4)]  # M, K and N


@pytest.mark.slow
@some_of(["xpu:xpu3"], long=["xpu:xpu2"], name="chip")
@some_of(
    ["dense", "with_prologues"], long=[name for name in CASES if name not in ("dense", "with_prologues")], name="name"
)
def test_values(name, chip):
    op, inputs, tolerance = CASES[name]
    module = with_panels(op, chip)
    assert "panels of each operand in SM" in module.explain()
    for sizes in SIZES:
        assert_runs_right(module, op, inputs(*sizes), tolerance)


@pytest.mark.long
def test_one_cluster_takes_many_tiles_and_needs_each_barrier():
    module, inputs = with_panels(matmul, "xpu"), [normal(9, 1100), normal(1100, 600)]
    source = re.sub(r"clusters = [^;]+", "clusters = 1", module.source)
    assert_runs_right(with_source(module, source), matmul, inputs)
    barriers = list(re.finditer(r"tx_barrier\(\);", source))
    assert len(barriers) == 2
    for barrier in barriers:
        with pytest.raises(SimulationError, match=r"uninitialised|R8"):
            with_source(with_panels(matmul, "xpu"), f"{source[: barrier.start()]}mfence();{source[barrier.end() :]}")(
                *inputs
            )


def test_no_fence_ends_a_panel_s_overlap_with_the_arithmetic():
    kernel = tx.compile(dense, "xpu").source.split("_panels_kernel(")[1]
    step = kernel[kernel.rindex("tx_load_rows_sm", 0, kernel.index("tx_multiply")) : kernel.index("tx_multiply")]
    assert re.findall(r"mfence\w*|tx_barrier", step) == ["mfence_lm"]


@pytest.mark.long
@pytest.mark.parametrize("chip", ["xpu:xpu3", "xpu:xpu2"])
def test_a_large_product_is_fetched_once_for_each_cluster(chip):
    module, inputs = tx.compile(dense, chip, simulate=True), CASES["dense"][1](256, 1024, 1024)
    assert_runs_right(module, dense, inputs, 2e-3)
    assert module.counters.global_bytes <= 8 * (2 * inputs[0].nbytes + inputs[1].nbytes)
    predicted = module.estimate({"M": 256, "K": 1024, "N": 1024})
    assert predicted.global_bytes == pytest.approx(module.counters.global_bytes, rel=0.02)


def attending(keeps, **types):
    def attention(q, k, v):
        scores = q @ k.transpose(0, 2, 1) / 8
        kept = tx.compute(lambda h, s, t: tx.where(keeps(s, t), scores[h, s, t], -np.inf), shape=scores.shape)
        return tx.ops.softmax(kept) @ v

    return tx.op(**types)(attention)


HEADS_OF_64 = {"q": "f16[H, S, 64]", "k": "f16[H, T, 64]", "v": "f16[H, T, 64]"}
ANY_HEADS = {"q": "f32[H, S, D]", "k": "f32[H, T, D]", "v": "f32[H, T, E]"}
# Each has sizes for H, S, T, D and E. A panel holds 512 keys of 64 elements, and a cluster takes 256 rows.
ATTENTIONS = {
    "causal": (attending(lambda s, t: t <= s, **HEADS_OF_64), [(1, 1, 1, 64, 64), (2, 67, 70, 64, 64)]),
    "late keys": (attending(lambda s, t: t <= s + 500, **HEADS_OF_64), [(1, 30, 600, 64, 64)]),
    "window": (
        attending(lambda s, t: (s - 50 < t) & (t <= s), **ANY_HEADS),
        [(1, 600, 600, 5, 7), (2, 255, 300, 70, 130), (1, 9, 9, 128, 1), (1, 9, 9, 129, 3)],
    ),
    "fixed": (
        attending(lambda s, t: t >= 0, q="f32[1, 254, 24]", k="f32[1, 90, 24]", v="f32[1, 90, 40]"),
        [(1, 254, 90, 24, 40)],
    ),
}


@pytest.mark.slow
@some_of(["xpu:xpu3"], long=["xpu:xpu2"], name="chip")
@some_of(["causal"], long=[name for name in ATTENTIONS if name != "causal"], name="name")
def test_queries_share_their_keys_and_values(name, chip):
    op, sizes = ATTENTIONS[name]
    module, dtype, tolerance = with_panels(op, chip), *((np.float16, 2e-3) if "f16" in str(op) else (np.float32, 1e-5))
    assert "panels of their terms in SM" in module.explain()
    for h, s, t, d, e in sizes:
        shapes = (h, s, d), (h, t, d), (h, t, e)
        inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
        assert_runs_right(module, op, inputs, tolerance)
        if d <= 64 and s <= 256:
            assert module.counters.global_bytes <= sum(x.nbytes for x in inputs) * 1.5 + h * s * e * inputs[0].itemsize


def panels_first(self, group):
    ways = [way for way in candidates(group, self.nester) if self.is_possible(way)]
    return [(way, []) for way in ways if way is ways[-1] or any(part.nest.shares_panels for part in way)]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(120))
def test_random_formulas_with_panels(seed, monkeypatch):
    chip, planners = ["xpu", "xpu:xpu2"][seed % 2], test_property_contractions.PLANNERS
    monkeypatch.setattr(test_property_chains, "forcing", lambda _: panels_first)
    test_property_chains.check(seed, chip)
    monkeypatch.setattr("texpr.schedule.scheduler._Scheduler.choices", panels_first)
    test_property_contractions.check_contraction(seed, chip, planners[seed % len(planners)])
