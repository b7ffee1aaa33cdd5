"""The gradient of every operator of the library."""

import numpy as np
import pytest

import texpr as tx
from tests.gradients.checking import assert_gradient, assert_gradient_on
from tests.ops.cases import CASES, Case, X
from tests.support import normal

MORE = [
    Case("topk", (X, 3), {}, None),
    Case("topk", (normal(2, 300), 70), {"largest": False}, None),
    Case("unique", (X[0, 0],), {}, None),
    Case(
        "cached_attention",
        (
            *(normal(2, heads, 3, 8, seed=n) for n, heads in enumerate((4, 2, 2))),
            normal(2, 2, 9, 8),
            normal(2, 2, 9, 8, seed=1),
            np.array([1, 5]),
        ),
        {},
        None,
    ),
]
# The first rounds in f32 whatever it is given, and the others have no float input or no float output.
NO_GRADIENT = {"dynamic_quantize_linear", "quantize_linear", "argmax", "argmin", "argsort", "nonzero"}
each_case = pytest.mark.parametrize(
    "case", [case for case in (*CASES, *MORE) if case.name not in NO_GRADIENT], ids=lambda case: case.name
)


@pytest.mark.quick(25)
@each_case
def test_against_finite_differences(case):
    op, arrays = case.op()
    assert_gradient(op, arrays)


@pytest.mark.long
@each_case
@pytest.mark.parametrize("target", ["cpu", "cuda", "bang", "xpu"])
def test_on_a_target(case, target):
    op, arrays = case.op()
    assert_gradient_on(target, op, arrays)


@pytest.mark.parametrize("name", ["quantize_linear", "argmax", "argsort"])
def test_an_operator_without_a_float_output_has_no_gradient(name):
    op, _ = next(case for case in CASES if case.name == name).op()
    with pytest.raises(TypeError, match="has no float output"):
        tx.vjp(op)
