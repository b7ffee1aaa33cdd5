"""The importer against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import texpr as tx
from tests.support import assert_close, normal, onnx_model

END = np.iinfo(np.int64).max
WEIGHTS = {"zero": [0], "one": [1], "two": [2], "back": [-1], "far": [-99], "end": [END], "start": [-END], "first": 0}
WEIGHTS |= {"picks": [[2, -1]], "keep": [0, -1], "w": normal(4, 5), "half": np.float32(0.5), "three": 3}


def node(text, **attributes):
    """`node("y = Add x w")`."""
    output, _, kind, *inputs = text.split()
    return make_node(kind, inputs, [output], **attributes)


GRAPHS = [
    [node("a = Abs x"), node("b = Sqrt a"), node("c = Log b"), node("d = Erf c"), node("e = Exp d"), node("y = Neg e")],
    [node("a = Tanh x"), node("b = Sigmoid x"), node("c = Relu x"), node("d = Sub a b"), node("y = Mul d c")],
    [
        node("a = Pow x three"),
        node("b = Abs a"),
        node("c = Pow b half"),
        node("d = Identity c"),
        node("y = Div d half"),
    ],
    [node("a = MatMul x w"), node("b = Transpose a", perm=[2, 0, 1]), node("y = Softmax b", axis=1)],
    [node("a = ReduceMean x", axes=[0, -1], keepdims=0), node("b = ReduceSum x"), node("y = Add a b")],
    [node("a = Cast x", to=TensorProto.INT32), node("b = ReduceSum a one"), node("y = Cast b", to=TensorProto.FLOAT16)],
    [node("a = Gather x picks", axis=2), node("y = Gather a first")],
    [
        node("a = Unsqueeze x back"),
        node("b = Squeeze a back"),
        node("c = Reshape b keep"),
        node("y = Concat c c", axis=0),
    ],
    [node("a = Slice x one end one"), node("y = Slice a back start two back")],
    [node("y = Slice x far start one back")],
    [node("c = Constant", value_floats=[1.0, 2.0, 3.0, 4.0]), node("y = Add x c")],
    [  # shape arithmetic that ends in a reshape
        node("s = Shape x"),
        node("b = Gather s zero"),
        node("n = Slice s one two"),
        node("twice = Mul n two"),
        node("rows = Mul twice b"),
        node("halves = Div rows one"),
        node("target = Concat halves back", axis=0),
        node("y = Reshape x target"),
    ],
    [node("s = Shape x"), node("f = Cast s", to=TensorProto.FLOAT), node("y = Sqrt f")],  # and that is used as data
]


@pytest.mark.parametrize("nodes", GRAPHS, ids=lambda nodes: "-".join(n.op_type for n in nodes))
def test_against_onnxruntime(nodes):
    model = onnx_model(nodes, {"x": ["B", "S", 4]}, **WEIGHTS)
    module, peer = tx.compile(model), onnxruntime.InferenceSession(model.SerializeToString())
    for x in (3 * normal(1, 2, 4), 3 * normal(3, 7, 4)):
        (expected,) = peer.run(None, {"x": x})
        assert_close(module(x), expected)
        assert module(x).dtype == expected.dtype


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y = Add x missing", name="sum")], "Add node sum.*missing is used before"),
        ([node("y = MatMul w w")], "MatMul node y.*inner sizes"),
        ([node("y = Add x one")], "f32 and i64"),
        ([node("s = Cast x", to=TensorProto.INT64), node("y = Reshape x s")], "depends on an input's data"),
        ([node("y = Cast x", to=TensorProto.STRING)], "STRING is not supported"),
    ],
)
def test_a_bad_node_is_named(nodes, message):
    with pytest.raises(tx.TexprError, match=message):
        tx.compile(onnx_model(nodes, {"x": [2]}, **WEIGHTS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (onnx_model(GRAPHS[0], {"x": [2]}, **WEIGHTS).SerializeToString()[:90], "truncated"),
    ],
    ids=["empty", "pointer", "truncated"],
)
def test_a_bad_file_says_why(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tx.load(tmp_path / "model.onnx")
