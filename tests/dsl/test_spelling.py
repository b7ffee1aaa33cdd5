"""`==` on shapes compares their spelling, and warns where sizes could make that wrong."""

import copy
import math
import operator
import pickle

import numpy as np
import pytest
import sympy

import texpr as tx
from tests.support import normal
from texpr.dsl.dims import to_sympy


def answer(question):
    answers = []

    @tx.op(x="f32[N, 3]", y="f32[M, 3]", z="f32[M, 4]")
    def ask(x, y, z):
        answers.append(question(x, y, z))
        return x

    return answers[0]


@pytest.mark.parametrize(
    "question",
    [
        lambda x, y, z: x.shape == y.shape,
        lambda x, y, z: not x.shape != y.shape,  # noqa: SIM202
        lambda x, y, z: x.shape[:1] == z.shape[:-1],
        lambda x, y, z: x.shape[0] == y.shape[0],
        lambda x, y, z: not x.shape[0] != 5,  # noqa: SIM202
        lambda x, y, z: (5, 3) == x.shape,  # noqa: SIM300
        lambda x, y, z: x.shape[0] * 2 + 1 == y.shape[0] // 2,
        lambda x, y, z: x[1:].shape == (x.shape[0] - 1, 3),
        lambda x, y, z: list(x.shape) == list(y.shape),
    ],
)
def test_a_difference_in_spelling_warns_at_the_line(question):
    with pytest.warns(UserWarning, match=r"tx\.equal") as caught:
        assert answer(question) is False
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, question.__code__.co_firstlineno)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (lambda x, y, z: x.shape == (x + 1).shape, True),
        (lambda x, y, z: x.shape == z.shape, False),
        (lambda x, y, z: x.shape == y.shape[:1], False),
        (lambda x, y, z: x.shape[0] == x.shape[0] + 1, False),
        (lambda x, y, z: x.shape[0] in (None, "N", -1), False),
        (
            lambda x, y, z: sympy.Max(x.shape[0], y.shape[0], 2).subs(x.shape[0], y.shape[0]).args == (2, y.shape[0]),
            True,
        ),
        (lambda x, y, z: isinstance(x.shape, tuple) and isinstance(x.shape[0], sympy.Symbol), True),
        (lambda x, y, z: {x.shape: 1}.get((sympy.Symbol("N", integer=True, nonnegative=True), 3)), 1),
        (lambda x, y, z: pickle.loads(pickle.dumps(x[1:].shape)) == copy.deepcopy(x[1:].shape), True),
        (lambda x, y, z: str((x.shape, x[1:].shape[0] % 2)), "((N, 3), Mod(Max(0, N - 1), 2))"),
    ],
)
def test_other_uses_of_shapes_are_silent(question, expected):
    assert answer(question) == expected


USES = [
    *(str, repr, abs, operator.neg, operator.pos, copy.copy, copy.deepcopy),
    *(sympy.sqrt, sympy.expand, sympy.simplify, sympy.factor, sympy.srepr, sympy.latex),
    lambda n: -(-n // 4) * 4,
    lambda n: (n / 2, 2 / n, n**2, n**-0.5, 2**n, n * 0.5, 3 - n, divmod(n, 3)),
    lambda n: (n > 2, n <= 7, sympy.Max(n, 3), sympy.Eq(n, 4), sympy.ceiling(n / 3)),
    lambda n: (n.as_coeff_Mul(), n.as_coeff_Add(), n.args, n.func(*n.args) if n.args else n.name, n.is_integer),
    lambda n: n.subs(dict.fromkeys(n.free_symbols, 7)),
    lambda n: (math.prod([n, n, 2]), sum([n, n, 1]), np.prod([n, 3]), np.int64(2) * n, len({n, n + 0})),
    lambda n: pickle.loads(pickle.dumps(-n)),
]


@pytest.mark.filterwarnings("error")
def test_a_dim_behaves_as_its_sympy_expression_does():
    def compare(x, y, z):
        twice, both = tx.ops.concatenate([x, x]), tx.ops.concatenate([x, y])
        for tensor in (x, twice, both, x[1:], x[:3], x[::2], twice[: y.shape[0] % 3], (x @ y.T).reshape(-1)):
            for use in USES:
                assert str(use(tensor.shape[0])) == str(use(to_sympy(tensor.dims[0])))

    answer(compare)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (lambda n, m: n.subs(n, 2), "2"),
        (lambda n, m: (n * m + 1).subs(n, 2), "2*M + 1"),
        (lambda n, m: (n / m).subs({n: 6, m: 2}), "3"),
        (lambda n, m: (-n).replace(n, m), "-M"),
        (lambda n, m: sympy.Max(n + 1, m).subs(n + 1, 3), "Max(3, M)"),
        (lambda n, m: sympy.solve(2 * n - m, m), "[2*N]"),
    ],
)
def test_sympy_finds_a_dim_within_an_expression(question, expected):
    assert str(answer(lambda x, y, z: question(x.shape[0], y.shape[0]))) == expected


def test_what_sympy_deduces_of_one_dim_is_not_taken_for_another():
    def ask(x, y, z):
        return (x.shape[0] + y.shape[0] + 11).is_positive, (x.shape[0] - y.shape[0] - 11).is_positive

    assert answer(ask) == (True, None)


def test_untyped_arrays_of_one_shape():
    with pytest.warns(UserWarning, match=r"tx\.equal"):
        tx.op(lambda x, y: x if x.shape == y.shape else y)(normal(3), normal(3))


@pytest.mark.filterwarnings("error")
def test_an_untyped_axis_is_known_not_to_be_one():
    tx.op(lambda x: x if x.shape[0] == 1 else -x)(normal(3))


@pytest.mark.filterwarnings("error")
def test_a_tensor_made_with_a_shape_has_that_shape():
    def compare(x, y, z):
        chosen = tx.ops.where(x > 0, x, y[:1])
        return tx.compute(lambda *point: 0.0, chosen.shape).shape == chosen.shape

    assert answer(compare) is True
