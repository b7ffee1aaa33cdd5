"""Random scatters, with conditions, every combiner and elements that meet, agree with the reference."""

import random

import numpy as np
import pytest

import texpr as tx
from tests.formulas import random_planner
from tests.support import is_simulated, program_of
from texpr.artifacts.build import compile_whole
from texpr.ir.dtypes import dtype_of
from texpr.schedule.plan import default_plan
from texpr.targets.registry import Options

TARGETS = ["cpu", "cuda", "bang", "xpu", "cpu:baseline", "cuda:sm_75", "bang:mlu590", "xpu:xpu2"]
COMBINERS = [None, "sum", "max", "min", "prod"]
QUICK, LONG = 8, 1000

# For each: the shapes of the target and of the values, and the subscripts. The element `t` takes its place from `ids`.
LAYOUTS = {
    "scalars": ("V", "T", lambda ids, t: (ids[t],)),
    "rows": ("V, H", "T, H", lambda ids, t, h: (ids[t], h)),
    "columns": ("H, V", "H, T", lambda ids, h, t: (h, ids[t])),
    "pages": ("V, 2, 3, H", "T, 3, H", lambda ids, t, g, h: (ids[t] // 2, ids[t] % 2, g, h)),
    "heads": ("2, V, H", "2, T, H", lambda ids, g, t, h: (g, ids[t], h)),
    "elements": ("V, H", "T, H", lambda ids, t, h: (ids[t] // (h % 3 + 1), h)),
    "bins": ("V", "T, H", lambda ids, t, h: (ids[t] // (h % 3 + 1),)),
}


class RandomScatter:
    """Its values are small whole numbers, so that sums and products are exact in any order."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.combine = COMBINERS[seed % len(COMBINERS)]
        self.dtype = rng.choice(["f32", "f32", "i32", "i32", "f16", "bf16", "i64", "u8", "u32", "bool", "f8e5m2", "i4"])
        self.shapes = LAYOUTS[rng.choice(["scalars", "rows", *LAYOUTS])]
        self.condition = rng.choice([None, "mask", "mask", "range", "value"])
        self.is_state, self.id_type = rng.random() < 0.5, rng.choice(["i32", "i64"])
        unordered = self.combine == "sum" and rng.random() < 0.4
        target_shape, value_shape, place = self.shapes
        along = value_shape.split(", ").index("T")

        def scatter(target, values, ids, mask):
            conditions = {
                "mask": lambda *i: mask[i[along]],
                "range": lambda *i: (ids[i[along]] >= 0) & (ids[i[along]] < target.shape[self._axis()]),
                "value": lambda *i: mask[i[along]] & (tx.cast(values[i], "f32") < 2),
            }
            where = conditions.get(self.condition)
            result = tx.scatter(target, values, lambda *i: place(ids, *i), self.combine, where, unordered=unordered)
            return {"target" if self.is_state else "result": result}

        self.op = tx.op(
            target=f"{'inout ' * self.is_state}{self.dtype}[{target_shape}]",
            values=f"{self.dtype}[{value_shape}]",
            ids=f"{self.id_type}[T]",
            mask="bool[T]",
        )(scatter)

    def _axis(self):
        return self.shapes[0].split(", ").index("V")

    def inputs(self, dims):
        rng, dtype = np.random.default_rng(self.rng.randrange(1 << 30)), dtype_of(self.dtype).numpy
        shapes = [[dims[word] if word in dims else int(word) for word in text.split(", ")] for text in self.shapes[:2]]
        choices = [1, 1, -1] if self.combine == "prod" else [-2, -1, 0, 1, 2, 3]
        target, values = rng.integers(-3, 4, shapes[0]), rng.choice(choices, shapes[1])
        ids, mask = rng.integers(-dims["V"], dims["V"], dims["T"]), rng.random(dims["T"]) < 0.8
        if self.condition:
            ids = np.where(mask, ids, rng.choice([-1 << 30, 1 << 30], dims["T"]))
        ids = ids.astype(dtype_of(self.id_type).numpy)
        return {"target": target.astype(dtype), "values": values.astype(dtype), "ids": ids, "mask": mask}


def sizes_for(target, rng):
    """Returns a few elements; many for a small target; many for a large one; and none."""
    many = 70_000 if target.startswith("cpu") else 700
    wide = rng.choice([32, 37])
    return [
        {"T": rng.randint(1, 9), "V": rng.randint(1, 4), "H": rng.choice([1, 5, 16])},
        {"T": many * 3 + rng.randint(0, 99), "V": rng.randint(2, 9), "H": rng.choice([1, 2, 3])},
        {"T": many // 4 + rng.randint(90, 99), "V": many // 3 + rng.randint(0, 9), "H": wide},
        {"T": many, "V": rng.choice([550, 3000]), "H": 1},
        {"T": 0, "V": 1, "H": 2},
    ]


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "seed",
    [*range(QUICK), *(pytest.param(n, marks=pytest.mark.long) for n in range(QUICK, LONG))],
    ids=lambda seed: f"{seed}-{TARGETS[seed % len(TARGETS)]}",
)
def test_random_scatter(seed):
    scatter, target = RandomScatter(seed), TARGETS[seed % len(TARGETS)]
    options = Options(simulate=is_simulated(target), threads=scatter.rng.choice([2, 3]))
    planner = default_plan if seed % 3 else random_planner(seed)
    module = compile_whole(program_of(scatter.op), target, options, planner)
    reference = tx.compile(tx.parse(str(scatter.op)), "reference")
    for dims in sizes_for(target, scatter.rng):
        inputs = scatter.inputs(dims)
        (actual,), (expected,) = (
            each.run({name: array.copy() for name, array in inputs.items()}).values() for each in (module, reference)
        )
        np.testing.assert_array_equal(actual, expected, strict=True, err_msg=f"{dims}\n{scatter.op}")
