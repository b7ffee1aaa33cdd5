"""A model's inputs: the names of their dims, and initializers that are listed among them."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import texpr as tx
from tests.support import onnx_model
from texpr.onnx import backend

X, B = np.float32([1, 2]), np.float32([10, 20])


def relu(*dims):
    return onnx_model([make_node("Relu", ["x"], ["y"])], {"x": list(dims)})


@pytest.mark.parametrize("name", ["None", "none", "null", "?", "*", "-1", "-2", "unk", "unknown", "Dynamic", "<unk>"])
def test_each_use_of_a_placeholder_is_a_dim_of_its_own(name):
    assert tx.compile(relu(name, name, 3), "reference")(np.ones((2, 5, 3), np.float32)).shape == (2, 5, 3)


@pytest.mark.parametrize("name", ["N", "unk__7", "DynamicDimension.0", "company", "高"])
def test_any_other_name_is_one_size(name):
    with pytest.raises(ValueError, match="axis 1 has size 5, not 2"):
        tx.compile(relu(name, name), "reference")(np.ones((2, 5), np.float32))


def test_a_placeholder_is_fixed_by_its_name_or_one_use_at_a_time():
    assert tx.compile(relu("None", 3), "reference").inputs == {"x": "f32[None, 3]"}
    assert tx.compile(relu("None", "None"), "reference", dims={"None": 4}).inputs == {"x": "f32[4, 4]"}
    assert tx.compile(relu("None", "None"), "reference", dims={"x_0": 4}).inputs == {"x": "f32[4, x_1]"}


@pytest.mark.parametrize(
    "settings", [{"params": {"b": B}}, {"types": {"b": "f32[2]"}}, {"types": {"b": "f32[None]"}}], ids=str
)
def test_a_placeholder_is_fixed_when_one_of_its_inputs_is_replaced(settings):
    model = onnx_model([make_node("Add", ["x", "b"], ["y"])], {"x": ["None"], "b": ["None"]})
    assert set(tx.compile(model, "reference", dims={"None": 2}, **settings).inputs.values()) == {"f32[2]"}


def biased():
    return onnx_model([make_node("Add", ["x", "b"], ["y"])], {"b": [2], "x": [2]}, b=np.float32([1, 1]))


def test_an_input_with_an_initializer_is_a_constant_until_it_is_replaced(tmp_path):
    onnx.save(biased(), path := tmp_path / "model.onnx")
    assert tx.compile(path).inputs == {"x": "f32[2]"}
    assert_array_equal(tx.compile(path)(X), [2, 3])
    assert_array_equal(tx.compile(path, params={"b": B})(X), [11, 22])
    assert_array_equal(tx.compile(path, types={"b": "f32[2]"})(X, B), [11, 22])
    assert_array_equal(tx.compile(path)(X), [2, 3])


def test_the_backend_takes_a_value_for_an_initializer():
    prepared = backend.prepare(biased(), target="reference")
    assert_array_equal(prepared.run({"x": X, "b": B})[0], [11, 22])
    assert_array_equal(prepared.run([X])[0], [2, 3])


def test_a_replaced_initializer_may_decide_a_shape():
    inputs = {"x": ["N"], "shape": (onnx.TensorProto.INT64, ["rank"])}
    model = onnx_model([make_node("Reshape", ["x", "shape"], ["y"])], inputs, shape=[-1, 1])
    assert tx.compile(model, "reference", params={"shape": [1, 1, -1]})(X).shape == (1, 1, 2)
    assert tx.compile(model, "reference", types={"shape": "i64[2]"})(X, [1, 2]).shape == (1, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"params": {"b": [1, 2, 3]}}, r"b must have the shape \[2\], not \[3\]"),
        ({"params": {"b": "text"}}, "cannot fix the input b"),
        ({"params": {"c": 1}}, "no parameter 'c'"),
        ({"types": {"b": "i64[2]"}}, "f32 and i64"),
    ],
)
def test_a_bad_replacement_is_refused(settings, message):
    with pytest.raises(tx.TexprError, match=message):
        tx.compile(biased(), "reference", **settings)
