"""The generated source of representative operators. After an intended change, run pytest --update-golden."""

import json
import os
import subprocess
import sys

import pytest

import texpr as tx
from tests.golden.operators import INPUTS, OPERATORS
from tests.support import assert_close
from texpr.targets import registry

TARGETS = ["cpu:avx2", "bang"]

EVERY_SOURCE = """
import json, os, sys
if sys.argv[1] == "other":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    from texpr.ir.index import dim
    held = [dim(name) for name in "VTSNMKHDB"]  # dims that an earlier program made, in another order
import texpr as tx
from tests.golden.operators import OPERATORS
pairs = [(name, target) for name in OPERATORS for target in sys.argv[2:]]
order, threads = (pairs[::-1], 7) if sys.argv[1] == "other" else (pairs, None)
print(json.dumps({f"{n} on {t}": tx.compile(OPERATORS[n], t, threads=threads).source for n, t in order}))
"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OPERATORS)
def test_source(golden, name, target):
    golden(OPERATORS[name], target, name)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OPERATORS)
def test_the_same_source_gives_the_right_answer(name, target):
    simulate = not target.startswith("cpu")
    if not simulate and (lacks := registry.find(target).missing()):
        pytest.skip(f"needs {lacks}")
    op = OPERATORS[name]
    module = tx.compile(op, target, simulate=simulate)
    assert module.source == tx.compile(op, target).source
    tolerance = 1e-3 if name == "dense_f16" else 1e-5  # an f16 result may round the other way
    assert_close(module(*INPUTS[name]()), tx.compile(op, "reference")(*INPUTS[name]()), tolerance)


def test_sources_do_not_depend_on_the_process(tmp_path):
    def sources(kind, seed):
        variables = os.environ | {"PYTHONHASHSEED": seed, "TEXPR_CACHE_DIR": str(tmp_path / kind)}
        command = [sys.executable, "-c", EVERY_SOURCE, kind, *TARGETS]
        return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)

    usual, other = sources("usual", "1"), sources("other", "2")
    assert len(usual) == len(OPERATORS) * len(TARGETS)
    assert [key for key in usual if usual[key] != other[key]] == []
