"""Random kernels of rows agree with the reference where cores share a row, and where they also reduce the columns.

A scheduler would not choose those at sizes this small, so each example forces them.
"""

import random

import numpy as np
import pytest

import texpr as tx
from tests.formulas import Formula, random_planner
from tests.support import program_of
from texpr.artifacts.build import compile_whole
from texpr.schedule.candidates import candidates
from texpr.targets.registry import Options

TARGETS = ["xpu", "bang", "xpu:xpu2", "xpu"]
QUICK, SLOW, LONG = 2, 12, 800


class Rows(Formula):
    def _build(self, x, y, w, ids):
        rng = self.rng = random.Random(self.seed)
        self.ids, self.pool = ids, [y, w, x]
        steps = [self.step_map, self.step_combine, self.step_normalise, self.step_slice, self.step_gather]
        for step in [*rng.choices(steps, [3, 3, 3, 1, 1], k=rng.randrange(3)), self.step_normalise]:
            self.pool.append(step(self.pool[-1], rng.randrange(x.ndim)))
        rows, totals = self.pool[-1], []
        for _ in range(rng.randrange(3)):
            terms = rng.choice([rows, self._other(lambda other: other.dims == rows.dims), self.step_combine(rows, 0)])
            # A sum of centred values would be nothing but its rounding errors.
            total = rng.choice([tx.sum, tx.sum, tx.max])(tx.abs(terms), tuple(range(x.ndim - 1)))
            totals.append(tx.maximum(total, 0))
        return rows, *totals

    def inputs(self, rng):
        """One dim is long, so that a row has several pieces or a task several tiles."""
        fixed, self.fixed = self.fixed, {rng.choice("BC"): rng.choice([130, 300, 700]), "A": 2} | self.fixed
        drawn, self.fixed = super().inputs(rng), fixed
        return drawn


def forcing(number):
    def choices(self, group):
        ways = [way for way in candidates(group, self.nester) if self.is_possible(way)]
        wanted = [way for way in ways if way[0].nest.shared is not None or way[0].nest.column_totals] or ways
        return [(way, []) for way in (wanted[number % len(wanted)], ways[-1])]

    return choices


def examples():
    for seed in range(LONG):
        yield pytest.param(seed, marks=[] if seed < QUICK else [pytest.mark.slow if seed < SLOW else pytest.mark.long])


@pytest.mark.parametrize("seed", list(examples()))
def test_random_rows(seed, monkeypatch):
    rng, formula = random.Random(f"inputs {seed}"), Rows(seed)
    monkeypatch.setattr("texpr.schedule.scheduler._Scheduler.choices", forcing(rng.randrange(6)))
    planner = random_planner(seed) if rng.random() < 0.25 else None
    module = compile_whole(program_of(formula.op), TARGETS[seed % len(TARGETS)], Options(simulate=True), planner)
    reference = tx.compile(formula.op, "reference")
    for _ in range(3):
        inputs = dict(zip(module.inputs, formula.inputs(rng)))
        actual, message = module.run(inputs), f"{[array.shape for array in inputs.values()]}\n{formula.op}"
        for name, wanted in reference.run(inputs).items():
            tolerance = 0 if formula.dtype == "i32" else 2e-5 * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance, err_msg=message)
