"""The gradients of random formulas agree with finite differences, and every target gives the reference's."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import texpr as tx
from tests.chains import Chain
from tests.flows import TEXPR, Flow
from tests.formulas import Formula
from tests.gradients.checking import assert_gradient, assert_gradient_on

TARGETS = ["cpu", "cuda", "bang", "xpu"]


def seeds(quick, slow, long, chosen=lambda seed: True):
    marks = ([] if seed < quick else pytest.mark.slow if seed < slow else pytest.mark.long for seed in range(long))
    return pytest.mark.parametrize("seed", [pytest.param(n, marks=mark) for n, mark in enumerate(marks) if chosen(n)])


def is_float(seed):
    return random.Random(seed).choice(["f32", "f32", "f32", "i32"]) == "f32"


def formula_cases(seed):
    rng, formula = random.Random(seed), Formula(seed)
    return formula.op, *(formula.inputs(rng) for _ in range(4))


@seeds(20, 100, 2000, is_float)
def test_random_formula(seed):
    op, *cases = formula_cases(seed)
    assert_gradient(op, *cases)
    assert_gradient_on("reference", tx.parse(str(op)), cases[0])
    tx.parse(str(tx.vjp(op)))


@seeds(2, 8, 1000, is_float)
def test_random_formula_on_a_target(seed):
    assert_gradient_on(TARGETS[seed % 4], *formula_cases(seed), tolerance=1e-4)


def flow_cases(seed):
    rng, flow = random.Random(seed), Flow(seed)
    typed = SimpleNamespace(**vars(TEXPR))

    def formula(x, h, ids):
        typed.zeros = lambda shape: tx.ops.zeros(shape, x.dtype)
        return flow.run(typed, x, h, ids)

    return tx.op(**tx.compile(flow.op, "reference").inputs)(formula), *(flow.inputs(rng) for _ in range(2))


@seeds(5, 16, 400)
def test_random_flow(seed):
    assert_gradient(*flow_cases(seed))


@seeds(0, 1, 200)
def test_random_flow_on_a_target(seed):
    assert_gradient_on(TARGETS[seed % 4], *flow_cases(seed), tolerance=1e-3)


def chain_case(seed):
    """Returns attention of some kind, and inputs without NaN in which every query has a key."""
    chain, rng = Chain(seed), random.Random(seed)
    forward = tx.compile(chain.op, "reference")
    for _ in range(40):
        sizes, inputs = chain.inputs(rng)
        inputs = [np.nan_to_num(x) if np.asarray(x).dtype.kind == "f" else x for x in map(inputs.get, forward.inputs)]
        if sizes["S"] * sizes["P"] * sizes["E"] * sizes["D"] < 40_000:
            if all(np.isfinite(x).all() for x in forward.run(dict(zip(forward.inputs, inputs))).values()):
                return chain.op, inputs
    return (chain.op,)


@seeds(3, 10, 400)
def test_random_attention(seed):
    assert_gradient(*chain_case(seed))


@seeds(0, 1, 200)
def test_random_attention_on_a_target(seed):
    assert_gradient_on(TARGETS[seed % 4], *chain_case(seed), tolerance=1e-2 if Chain(seed).dtype == "f16" else 2e-4)
