"""Random programs with loops, sorts and sizes from data agree with NumPy: compiled, interpreted, printed and saved."""

import random
import tempfile
from pathlib import Path

import pytest

import texpr as tx
from tests.flows import NUMPY, Flow
from tests.support import assert_close, build, program_of
from texpr.ir import reference
from texpr.runtime.arguments import Binder

TARGETS = ["cpu", "cuda", "bang", "xpu", "cpu:baseline", "cuda:sm_90", "cpu"]
QUICK, LONG = 14, 700


def check_flow(seed):
    rng, flow = random.Random(seed), Flow(seed)
    module, program = build(flow.op, TARGETS[seed % len(TARGETS)]), program_of(flow.op)
    with tempfile.TemporaryDirectory() as folder:
        tx.compile(tx.parse(str(flow.op)), "reference").save(path := Path(folder, "flow.txm"))
        reloaded = tx.compile(path, "reference")
    for _ in range(3):
        inputs = flow.inputs(rng)
        expected, named = flow.run(NUMPY, *inputs), dict(zip(module.inputs, inputs))
        whole = reference.run(program, inputs, Binder(program).bind([x.shape for x in inputs]))
        for results in (whole, reloaded.run(named), module.run(named)):
            assert_close(tuple(results.values()), expected, 2e-4)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "seed",
    [*range(QUICK), *(pytest.param(n, marks=pytest.mark.long) for n in range(QUICK, LONG))],
    ids=lambda seed: f"{seed}-{TARGETS[seed % len(TARGETS)]}",
)
def test_random_flow(seed):
    check_flow(seed)
