"""The habits of NumPy and torch get a message that says what to write."""

import numpy as np
import pytest

import texpr as tx


def reads_itself(x):
    h = tx.compute(lambda t: h[t - 1] + x[t])
    return h


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: np.exp(x), TypeError, r"tx\.exp\(x\)"),
        (lambda x: tx.compute(lambda i: np.exp(x[i])), TypeError, r"tx\.exp\(x\)"),
        (lambda x: x.sum(), AttributeError, r"Write tx\.sum\(x"),
        (lambda x: x.softmax(-1), AttributeError, r"Write tx\.ops\.softmax\(x"),
        (lambda x: np.where(x > 0, x, 0), TypeError, r"write tx\.where"),
        (lambda x: np.sort(x), TypeError, r"write tx\.ops\.sort"),
        (lambda x: x[x > 0], TypeError, r"tx\.ops\.compress"),
        (reads_itself, NameError, r"tx\.recur"),
    ],
)
def test_a_message_says_what_to_write(function, kind, message):
    with pytest.raises(kind, match=f"test_hints.py.*{message}"):
        tx.compile(tx.op(x="f32[N]")(function))


def test_a_formula_in_text_cannot_read_itself():
    with pytest.raises(tx.TexprError, match="recur"):
        tx.compile(tx.parse("op f(x: f32[N]) -> (h) { h[t] = h[t - 1] + x[t] }"))


def test_what_numpy_does_through_attributes_works():
    op = tx.op(x="f32[M, N]")(lambda x: x.T.reshape(np.shape(x)[0] * np.shape(x)[1]) * np.ndim(x))
    assert op(np.float32([[1, 2], [3, 4]])).tolist() == [2, 6, 4, 8]
