"""Damaged inputs end in a TexprError or work, and random programs and graphs give the right values.

    TEXPR_FUZZ_SECONDS=1200 TEXPR_FUZZ_SEED=5000 pytest -s -m long tests/fuzz

prints each kind of failure as it is found. `check_text(seed)` and the like repeat one.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import onnx
import pytest

import texpr as tx
from tests.formulas import Formula
from tests.fuzz.graphs import RandomGraph
from tests.fuzz.mutations import mutated_bytes, mutated_model, mutated_text
from tests.onnx.node_tests import cases
from tests.support import build, program_of
from tests.test_property import TARGETS, check_formula
from tests.test_property_flows import check_flow
from texpr.checks.draws import random_inputs
from texpr.checks.intervals import with_own_sizes
from texpr.checks.sizes import complete_dims
from texpr.ir import index as ix
from texpr.ir.program import Loop

TEXTS = Path(__file__).with_name("seeds.tx").read_text().split("\n\n")
PATIENCE = 300  # seconds of CPU time, after which a case of the long mode counts as a hang


@contextlib.contextmanager
def showing(subject):
    try:
        yield
    except Exception as error:
        error.add_note(subject())
        raise


def works(load, rng):
    """Whether what `load` gives compiles and runs. Any error but a TexprError is a fault."""
    try:
        module = tx.compile(op := load(), "reference")
        program = program_of(module)
        dims = complete_dims(program, {}, {var: rng.choice([1, 2, 4, 6]) for var in program.dims}, rng)
        every = with_own_sizes(program, dims)
        sizes = [abs(ix.evaluate(ix.product(s.shape), every)) for s in (*program.inputs, *program.stages)]
        sizes += [ix.evaluate(s.extent, every) << 8 for s in program.stages if isinstance(s, Loop)]
        if rng.random() < 0.25:
            module = tx.compile(op)
        if max(sizes) < 1 << 16:
            random_inputs(program, dims, {}, module.run)
    except tx.TexprError:
        return False
    return True


def check_text(seed):
    rng = random.Random(seed)
    text = str(Formula(seed).op) if seed % 4 == 0 else rng.choice(TEXTS)
    name, text = text.rpartition("op ")[2].partition("(")[0], mutated_text(text, rng)
    with showing(lambda: ascii(text)):
        return works(lambda: tx.parse(text, name), rng)


@functools.cache
def _node_models():
    by_operator = collections.defaultdict(list)
    for case in cases():
        if case.operator:
            by_operator[case.operator].append(case)
    return [by_operator[operator] for operator in sorted(by_operator)]


def _sound_model(seed, rng):
    """A random graph, or one of onnx's node tests with its small integer inputs as weights."""
    if seed % 5 == 0:
        return RandomGraph(seed).model
    case = rng.choice(rng.choice(_node_models()))
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, array in list(zip(model.graph.input, case.data[0][0]))[1:]:
        if isinstance(array, np.ndarray) and array.ndim < 2 and array.dtype.kind in "if":
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return model


def check_model(seed):
    rng = random.Random(seed)
    model = mutated_model(_sound_model(seed, rng), rng)
    with showing(lambda: onnx.printer.to_text(model)[-1500:]):
        return works(lambda: model, rng)


def check_file(seed):
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(mutated_bytes(_sound_model(seed, rng).SerializeToString(), rng))
        return works(lambda: tx.load(path), rng)


def check_graph(seed):
    graph, target = RandomGraph(seed), TARGETS[seed % len(TARGETS)]
    with showing(lambda: f"{target}\n{onnx.printer.to_text(graph.model)[-3000:]}"):
        module = build(graph.model, target)
        for feed, expected in zip(graph.feeds, graph.expected):
            for name, actual in module.run(feed).items():
                np.testing.assert_allclose(actual, expected[name], rtol=0, atol=2e-5 * graph.scale, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_text, check_model, check_file])
def test_damaged_input_works_or_is_refused(check):
    assert {check(seed) for seed in range(120)} == {True, False}


@pytest.mark.quick(2)
@pytest.mark.parametrize("seed", range(len(TARGETS)), ids=lambda seed: f"{seed}-{TARGETS[seed % len(TARGETS)]}")
def test_random_graph(seed):
    check_graph(seed)


def _hang(*_):
    pytest.fail("it hangs")


@pytest.mark.long
def test_for_as_long_as_the_budget_allows():
    """Each check gets an equal share of the time."""
    first, budget = int(os.environ.get("TEXPR_FUZZ_SEED", 3000)), float(os.environ.get("TEXPR_FUZZ_SECONDS", 300))
    checks = [check_text, check_model, check_file, check_graph, check_formula, check_flow]
    seeds, spent, failures = {check: itertools.count(first) for check in checks}, dict.fromkeys(checks, 0.0), {}
    previous = signal.signal(signal.SIGVTALRM, _hang)
    while sum(spent.values()) < budget:
        check = min(checks, key=spent.get)
        seed, start = next(seeds[check]), time.monotonic()
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        try:
            check(seed)
        except (Exception, pytest.fail.Exception) as error:
            place = [frame for frame in traceback.extract_tb(error.__traceback__) if "texpr" in frame.filename][-1:]
            kind = (type(error), str(place), seed if check in (check_graph, check_formula, check_flow) else None)
            if kind not in failures:
                failures[kind] = f"{check.__name__}({seed})"
                print(f"\n{failures[kind]}", "".join(traceback.format_exception(error, limit=-8)), sep="\n", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        spent[check] += time.monotonic() - start
    signal.signal(signal.SIGVTALRM, previous)
    print({check.__name__: next(seeds[check]) - first for check in checks})
    assert not failures, list(failures.values())
