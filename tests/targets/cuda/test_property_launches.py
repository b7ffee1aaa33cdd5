"""Random formulas go through the launcher again and again, with their arrays in random places and layouts."""

import random

import numpy as np
import pytest

import texpr as tx
from tests.flows import NUMPY, Flow
from tests.formulas import Formula
from tests.support import assert_close
from texpr.targets.cuda import driver
from texpr.targets.cuda.machine import GPUS

MACHINES = ["sm_90a", "sm_80"]
QUICK, LONG = 2, 200


def placed(cupy, array, where):
    if where == "host" or not array.ndim:
        return array.copy() if where == "host" else cupy.asarray(array)
    if where == "strided":
        return cupy.asarray(np.repeat(array, 2, -1))[..., ::2]
    # One more row before it moves an array off its alignment, unless a row is a multiple of 16 bytes.
    return cupy.asarray(np.concatenate([array[:1], array]))[1:] if where == "shifted" else cupy.asarray(array)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.long) for n in range(QUICK, LONG))]
)
def test_random_calls(cupy, seed):
    rng, formula, machine = random.Random(seed), Formula(seed), MACHINES[seed % len(MACHINES)]
    if lacks := driver.missing(GPUS[machine]):
        pytest.skip(f"needs {lacks}")
    module, reference = tx.compile(formula.op, f"cuda:{machine}"), tx.compile(formula.op, "reference")
    sizes, places = [formula.inputs(rng) for _ in range(2)], ["plain"] * 7 + ["host", "strided", "shifted"]
    for turn in range(12):
        inputs = {name: np.flip(x) if turn % 2 else x for name, x in zip(module.inputs, rng.choice(sizes))}
        given = {name: placed(cupy, np.array(x, order="C"), rng.choice(places)) for name, x in inputs.items()}
        expected = reference.run(inputs)
        supplied = [name for name in expected if rng.random() < 0.3]
        out = {name: placed(cupy, np.zeros_like(expected[name]), rng.choice(places)) for name in supplied}
        for name, result in module.run(given, out, check=rng.random() < 0.7).items():
            actual, wanted = result if isinstance(result, np.ndarray) else result.get(), expected[name]
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            tolerance = 0 if formula.dtype == "i32" else 2e-5 * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, err_msg=f"turn {turn}\n{formula.op}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.long) for n in range(QUICK, 60))])
def test_loops_and_parts(cupy, seed):
    """Each set of sizes comes several times, so that a graph is captured and replayed."""
    rng, flow = random.Random(seed), Flow(seed)
    module, sets = tx.compile(flow.op, "cuda:sm_80"), [flow.inputs(rng) for _ in range(2)]
    for turn in range(8):
        inputs, where = sets[turn % 2], "host" if turn == 5 else "plain"
        results = module.run({name: placed(cupy, x, where) for name, x in zip(module.inputs, inputs)}).values()
        assert all(isinstance(x, np.ndarray) == (where == "host") for x in results)
        assert_close(tuple(x if where == "host" else x.get() for x in results), flow.run(NUMPY, *inputs), 2e-4)
