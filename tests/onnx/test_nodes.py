"""onnx's node tests: all on cpu, and one for each operator under each simulator. The docs' table must agree."""

import collections

import pytest

import texpr as tx
from tests.onnx import support
from tests.onnx.node_tests import cases, compare, judge
from tests.support import some_of
from texpr.api import as_op

DOCUMENTED = support.documented()
SHARES = 32


def verdicts(group, target="cpu"):
    results = {case.name: judge(case, target) for case in group}
    assert {name: result for name, result in results.items() if result[0] not in ("pass", "refused", "random")} == {}
    return collections.Counter(verdict for verdict, _ in results.values())


@pytest.mark.quick(9)
@pytest.mark.parametrize("operator", DOCUMENTED)
def test_an_operator_on_cpu(operator):
    group = support.by_operator()[operator]
    assert f"{verdicts(group)['pass']} of {len(group)}" == DOCUMENTED[operator][0]


@pytest.mark.quick(9)
@pytest.mark.parametrize("target", support.SIMULATED)
@pytest.mark.parametrize("operator", DOCUMENTED)
@pytest.mark.sampled
def test_an_operator_on_an_accelerator(operator, target):
    refused = verdicts([support.sample(operator)], target)["refused"]
    assert ("no" if refused else "yes") == DOCUMENTED[operator][1 + support.SIMULATED.index(target)]


@pytest.mark.quick(1)
@some_of(range(0, SHARES, 2), long=range(1, SHARES, 2), name="share")
def test_the_other_cases(share):
    """Larger graphs, and operators that are refused."""
    others = [case for case in cases() if case.operator not in DOCUMENTED]
    assert verdicts(others[share::SHARES])["pass"] >= 8


@pytest.mark.quick(20)
@pytest.mark.parametrize("operator", DOCUMENTED)
def test_an_imported_operator_survives_printing_and_parsing(operator):
    case = support.sample(operator)
    if "?" not in tx.compile(case.model, "reference").outputs.values():
        op = as_op(case.model)
        (inputs, expected), module = case.data[0], tx.compile(tx.parse(str(op)), "reference")
        if case.is_random:  # the test's numbers are NumPy's, but the printed op must draw those of the model
            expected = [tx.compile(case.model, "reference")(*inputs)]
        compare(case, list(module.run(dict(zip(module.inputs, inputs))).values()), expected)


def test_the_table_lists_all_that_imports():
    assert [operator for operator in support.by_operator() if support.sample(operator)] == list(DOCUMENTED)
