"""Masked arrays are refused wherever an array can enter."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import texpr as tx
from texpr.onnx import backend

X = np.array([1, -999, 3], np.float32)
M = np.ma.masked_equal(X, -999)

double = tx.op(lambda x: x * 2)
typed = tx.op(x="f32[N]")(lambda x: x * 2)
rows = tx.op(x="f32[B, N]")(lambda x: x * 2)
step = tx.op(s="inout f32[N]")(lambda s: {"s": s + 1})

NEGATE = helper.make_node("Neg", ["x"], ["y"])
VALUES = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [3])] for name in "xy"]
MODEL = helper.make_model(helper.make_graph([NEGATE], "negate", *VALUES))

ENTRANCES = {
    "an untyped op": double,
    "a typed op": typed,
    "a keyword": lambda x: double(x=x),
    "a list of arrays": lambda x: tx.ops.concatenate([X, x]),
    "a list for one tensor": lambda x: rows([X, x]),
    "an element": lambda x: rows([[1.0, x[1]]]),
    "run": lambda x: tx.compile(typed).run({"x": x}),
    "out": lambda x: tx.compile(typed).run({"x": X}, out={"out": x.copy()}),
    "inout": lambda x: step(x.copy()),
    "the reference": lambda x: tx.compile(typed, "reference")(x),
    "a constant": tx.constant,
    "a nested constant": lambda x: tx.constant([(x, X)]),
    "an operand": lambda x: tx.op(y="f32[3]")(lambda y: x * y),
    "a scalar operand": lambda x: tx.op(y="f32[3]")(lambda y: y + x[1:2].reshape(())),
    "a parameter": lambda x: tx.compile(tx.op(y="f32[3]")(lambda y, w: y * w), params={"w": x}),
    "a fixed input of a model": lambda x: tx.compile(MODEL, params={"x": x}),
    "the backend": lambda x: backend.run_model(MODEL, [x]),
    "a node": lambda x: backend.run_node(NEGATE, [x]),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_a_masked_array_is_refused_after_plain_ones(entrance):
    for _ in range(2):  # the second call takes the fast path
        ENTRANCES[entrance](X)
    with pytest.raises(tx.TexprError, match=r"a masked array.*\.filled"):
        ENTRANCES[entrance](M)


def test_other_subclasses_are_arrays(tmp_path):
    (mapped := np.memmap(tmp_path / "x", np.float32, "w+", shape=3))[:] = X
    assert double(mapped).tolist() == (X * 2).tolist()
