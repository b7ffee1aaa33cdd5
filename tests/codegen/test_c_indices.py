"""Indices in C keep their values when parts of them are computed in 32 bits."""

import random
import re
import subprocess

import texpr as tx
from texpr.codegen.bounds import Bounds
from texpr.codegen.c_indices import HELPERS, IndexPrinter
from texpr.ir import index as ix
from texpr.ir.index import Var

LIMITS = [2, 300, 46341, 1 << 20, (1 << 31) - 1, 1 << 31, 1 << 33, None]
CONSTANTS = [1, 2, 3, 16, 100, 46341, 1 << 20, (1 << 31) - 1, 1 << 31]


def printer(tests_divisions=False):
    return IndexPrinter(
        (), lambda var: var.name, lambda name, *args: f"{name}({', '.join(args)})", True, tests_divisions
    )


def random_index(rng, variables, depth):
    if not depth:
        return ix.index(rng.choice(variables if rng.random() < 0.7 else CONSTANTS))
    a, b = (random_index(rng, variables, rng.randrange(depth)) for _ in range(2))
    op = rng.choice(["+", "+", "-", "-", "*", "//", "%", "min", "max"])
    return a + b if op == "+" else a - b if op == "-" else a * b if op == "*" else ix.call(op, a, b)


def stays_in_64_bits(x, values):
    parts = [x, *(side for call in x.calls() for side in (call.a, call.b))]
    terms = ([c, *(ix.evaluate(ix.index(atom), values) or 1 for atom in m)] for part in parts for m, c in part.terms)
    return all(abs(ix.product(factors).const) < 1 << 58 for factors in terms)


def test_no_spelling_overflows(tmp_path):
    rng, blocks, expected = random.Random(0), [], []
    while len(blocks) < 1200:
        variables = [Var(name, rng.choice(LIMITS)) for name in "abcd"]
        ends = [var.extent.const - 1 if var.extent else 1 << 34 for var in variables]
        values = {var: rng.choice([0, end, end, rng.randint(0, end)]) for var, end in zip(variables, ends)}
        x, indices = random_index(rng, variables, 4), printer(len(blocks) % 2 == 0)
        if x.const is None and stays_in_64_bits(x, values):
            declared = "".join(f"volatile {indices.declare(var)} {var.name} = {values[var]}; " for var in variables)
            kind = indices.declare(Var("x", signed=True), x)
            blocks.append(f"{{ {declared}{kind} x = 1LL + {indices.spelled(x).text} - 1; show(x); }}")
            expected.append(ix.evaluate(x, values))
    lines = ["#include <stdint.h>", "#include <stdio.h>", *(text.replace("$", "") for text in HELPERS.values())]
    lines += ['void show(long long x) { printf("%lld\\n", x); }', "int main() {", *blocks, "}"]
    (tmp_path / "main.cc").write_text("\n".join(lines))
    subprocess.run(["g++", "-ftrapv", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout.split()
    assert [block for block, got, wanted in zip(blocks, printed, expected, strict=True) if int(got) != wanted] == []


def test_an_address_is_a_wide_base_and_one_short_offset():
    indices, (task, row, column) = printer(), (Var("task", 1 << 30), Var("row", 128), Var("column", 64))
    assert [indices.declare(var) for var in (task, row, column)] == ["int"] * 3
    assert indices.spelled(8192 * task + 64 * row + column).text == "8192 * (int64_t)task + (64 * row + column)"


def test_a_mask_can_be_added_to_a_pointer():
    indices, at = printer(), Var("at", signed=True)
    assert [indices.spelled(x).text for x in (at % 16, at // 16)] == ["(at & 15)", "(at >> 4)"]


def test_only_the_loop_over_tasks_counts_in_64_bits_on_xpu():
    source = tx.compile(tx.op(x="f32[M, N]", w="f32[N]")(lambda x, w: x * w), "xpu").source
    kernels = source[source.index("__global__") : source.index('extern "C"')]
    assert set(re.findall(r"for \(int64_t (\w+)", kernels)) == {"task"}
    assert "tx_tested_mod(task, " in kernels


def test_a_loop_that_never_runs_bounds_its_products_by_zero():
    bounds, step = Bounds(), ix.Var("step")
    bounds.learn(step, ix.index(-1))
    assert bounds.most(step * ix.dim("N") + 3) == 3
