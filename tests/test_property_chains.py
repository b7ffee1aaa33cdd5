"""Random ragged, masked, paged and grouped operators agree with the reference, NaN for NaN.

A scheduler would choose few of its kernels at sizes this small, so each example forces one of them in its turn.
A failure names the call of `check` that repeats it.
"""

import random

import numpy as np
import pytest

import texpr as tx
from tests.bulk import MACHINE, counting_boxes
from tests.chains import Chain, Grouped
from tests.formulas import random_planner
from tests.support import ON_GPU, is_simulated, program_of
from texpr.artifacts.build import compile_whole
from texpr.schedule.bulk_forms import with_bulk_forms
from texpr.schedule.candidates import candidates
from texpr.targets.registry import Options

TARGETS = ["cpu", "cuda", "bang", "xpu", "cpu:wide", "cuda:sm_90", "bang:mlu590", "xpu:xpu2"]
GPUS = ["cuda:sm_90", "cuda:sm_80", "cuda:sm_90", "cuda:sm_75"]
QUICK, SLOW, LONG = 4, 24, 1200


def forcing(number):
    """Returns a scheduler's choices in which one candidate comes first, and the one for every size after it."""

    def choices(self, group):
        ways = [way for way in candidates(group, self.nester) if self.is_possible(way)]
        forms = with_bulk_forms(ways, self.maker, self.facts)
        ways = [*(way for way in forms if any(part.nest.bulk for part in way)), *ways]
        return [(way, []) for way in (ways[number % len(ways)], ways[-1])]

    return choices


def check(seed, target, is_narrow=False):
    rng = random.Random(f"inputs {seed}")
    formula = Grouped(seed) if seed % 7 == 6 and not is_narrow else Chain(seed, is_narrow)
    options = Options(simulate=is_simulated(target), threads=rng.choice([1, 2, 5]))
    planner = random_planner(seed) if rng.random() < 0.25 else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("texpr.schedule.scheduler._Scheduler.choices", forcing(rng.randrange(2 if is_narrow else 12)))
        module = compile_whole(program_of(formula.op), target, options, planner)
    reference, tolerance = tx.compile(formula.op, "reference"), 2e-5 if formula.dtype == "f32" else 4e-3
    for _ in range(3):
        sizes, inputs = formula.inputs(rng)
        actual, case = module.run(inputs), f"check{seed, target, is_narrow}: {formula}, {sizes}"
        for name, wanted in reference.run(inputs).items():
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance * float(scale), err_msg=case)
    return module


def examples():
    for seed in range(LONG):
        marks = [] if seed < QUICK else [pytest.mark.slow if seed < SLOW else pytest.mark.long]
        yield pytest.param(seed, TARGETS[seed % len(TARGETS)], marks=marks)


@pytest.mark.parametrize(("seed", "machine"), list(examples()))
def test_random_chains(seed, machine):
    check(seed, machine)


def narrow_examples():
    for seed in range(LONG // 4):
        marks = [] if seed < 1 else [pytest.mark.slow if seed < 4 else pytest.mark.long]
        yield pytest.param(seed, GPUS[seed % len(GPUS)], marks=marks)


@pytest.mark.parametrize(("seed", "machine"), list(narrow_examples()))
def test_random_chains_on_tensor_cores(seed, machine):
    check(seed, machine, is_narrow=True)


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(3, 303, 30))])
def test_random_narrow_chains_on_cuda_with_bulk_copies(first):
    with counting_boxes() as counts:
        for seed in range(first, first + (30 if first else 3)):
            check(seed, MACHINE, is_narrow=True)
    assert ON_GPU or sum(map(bool, counts)) >= (30 if first else 1), counts
