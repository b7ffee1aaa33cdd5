"""The importer against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto
from onnx.helper import make_function, make_graph, make_node, make_opsetid

import texpr as tx
from tests.support import assert_close, normal, onnx_model
from texpr.operator import tracer_of
from texpr.runtime.module import artifact_of

END = np.iinfo(np.int64).max
WEIGHTS = {"zero": [0], "one": [1], "two": [2], "back": [-1], "far": [-99], "end": [END], "start": [-END], "first": 0}
WEIGHTS |= {"picks": [[2, -1]], "keep": [0, -1], "w": normal(4, 5), "half": np.float32(0.5), "three": 3}
WEIGHTS |= {"zeros": [0] * 3, "five": [5], "widths": [0, 2, 1, 1, 0, 3], "scales": np.float32([1, 1, 2.5])}
WEIGHTS |= {"none": np.float32([])}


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
    [  # through floats, as torch computes the size of an interpolation
        node("s = Shape x"),
        node("f = Cast s", to=TensorProto.FLOAT),
        node("h = Mul f half"),
        node("g = Ceil h"),
        node("e = Cast g", to=TensorProto.INT64),
        node("y = Slice x zeros e"),
    ],
    [  # through i32 and a choice, as exporters expand
        node("s = Shape x"),
        node("n = Cast s", to=TensorProto.INT32),
        node("l = Cast n", to=TensorProto.INT64),
        node("c = Concat back l", axis=0),
        node("q = Equal c back"),
        node("t = Where q two c"),
        node("y = Expand x t"),
    ],
    [node("n = Size x"), node("r = Range first n three"), node("y = Cast r", to=TensorProto.FLOAT)],
    [node("s = Shape x"), node("p = ReduceProd s"), node("f = Reshape x p"), node("y = Tile f two")],
    [node("s = Shape x"), node("n = Slice s one two"), node("m = Sub n five"), node("y = Slice x m end one")],
    [node("p = Pad x widths", mode="edge"), node("y = Trilu p")],
    [node("y = Resize x none scales", mode="linear")],
    [make_node("TopK", ["x", "two"], ["y", "at"], axis=1)],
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
        (
            [
                node("a = Cast x", to=TensorProto.STRING),
                node("b = Foo x"),
                node("y = Cast x", to=TensorProto.COMPLEX64),
            ],
            r"(?s)(?=.*STRING)(?=.*Foo)(?=.*COMPLEX64)",
        ),
        ([node("y = Pad x keep", mode="mean")], "mode must be"),
        ([node("y = LRN x", size=-5)], "size is -5, but must be at least 1"),
        ([node("y = Constant", value=3)], "attribute value must be of type TENSOR"),
        ([node("y = SoftmaxCrossEntropyLoss w two", ignore_index=[1, 2])], "ignore_index must be of type INT"),
        ([node("a = Unsqueeze x one"), node("y = DeformConv a a half")], "DeformConv node y"),
        ([node("y = Cast x", to=TensorProto.STRING)], "STRING is not supported"),
        ([node("y = Cast x", to=TensorProto.FLOAT8E5M2FNUZ)], "FLOAT8E5M2FNUZ is not supported"),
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


def peer(model, **feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


def branch(*nodes):
    return make_graph(nodes, "branch", [], [onnx.helper.make_empty_tensor_value_info(nodes[-1].output[0])])


@pytest.mark.parametrize("name", [b"Relu", b"rows", b"label", b"result"])
def test_a_name_that_is_not_text(tmp_path, name):
    content = onnx_model([node("result = Relu x", name="label")], {"x": ["rows"]}, ["result"]).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(content.replace(name, b"\xff" + name[1:]))
    with pytest.raises(tx.TexprError, match="is not UTF-8 text"):
        tx.load(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["m", "mm", "mmm", "mmmm"])  # moves the weights to each alignment
def test_large_weights_are_read_where_they_lie(tmp_path, name):
    weights = {"table": normal(300, 64), "small": normal(64), "w": normal(64, 300)}
    nodes = [node("a = Gather table ids"), node("b = Add a small"), node("y = MatMul b w")]
    model = onnx_model(nodes, {"ids": (TensorProto.INT64, ["n"])}, **weights)
    model.producer_name = name
    onnx.save(model, path := tmp_path / "m.onnx")
    op, ids = tx.load(path), np.array([299, 0, 7])
    assert np.shares_memory(tracer_of(op).importer.graph.weights["w"].array, tracer_of(op).content.data)
    for target in ("cpu", "reference"):
        assert_close(tx.compile(op, target)(ids), (weights["table"][ids] + weights["small"]) @ weights["w"])
    model.graph.initializer[0].dims[0] = 301
    onnx.save(model, path)
    with pytest.raises(tx.TexprError, match="damaged weight, table"):
        tx.load(path)


def test_a_constant_that_no_memory_holds():
    nodes = [node("c = ConstantOfShape size"), node("d = Add c half"), node("y = CumSum d first")]
    with pytest.raises(tx.TexprError, match=r"not enough memory|cannot allocate"):
        tx.compile(onnx_model(nodes, {}, size=[2**50], half=np.float32(0.5), first=0), "reference")()


def test_a_branch_on_the_dims_compiles_each_side_once():
    choose = node("y = If c", then_branch=branch(node("a = Squeeze x one")), else_branch=branch(node("b = Neg x")))
    nodes = [node("s = Shape x"), node("n = Gather s one"), node("c = Equal n one"), choose]
    model = onnx_model(nodes, {"x": ["B", "S"]}, **WEIGHTS)
    module = tx.compile(model)
    for shape in [(3, 1), (3, 2), (5, 1), (1, 7)]:
        assert_close(module(normal(*shape)), peer(model, x=normal(*shape)))
    assert len(artifact_of(module).found) == 2
    with pytest.raises(tx.TexprError, match="fix those dims"):
        module.explain()
    assert tx.compile(model, dims={"S": 1}).outputs == {"y": "f32[B]"}


def test_a_shape_from_an_input_is_compiled_for_each_value(tmp_path):
    model = onnx_model([node("r = Reshape x s"), node("y = Relu r")], {"x": ["N"], "s": (TensorProto.INT64, [2])})
    onnx.save(model, path := tmp_path / "model.onnx")
    module = tx.compile(path)
    for size, shape in [(6, [2, -1]), (10, [2, -1]), (6, [-1, 1])]:
        assert_close(module(normal(size), shape), np.maximum(normal(size), 0).reshape(shape))
    assert len(artifact_of(module).found) == 2
    assert tx.load(path)(normal(6), np.array([3, 2])).shape == (3, 2)
    assert tx.compile(path, params={"s": [-1, 2]}).inputs == {"x": "f32[N]"}
    with pytest.raises(ValueError, match="cannot reshape"):
        module(normal(7), [2, -1])


def test_a_shape_may_come_from_data():
    nodes = [
        node("c = Cast x", to=TensorProto.INT64),
        node("s = ReduceMax c", axes=[0], keepdims=0),
        node("y = Reshape x s"),
    ]
    module = tx.compile(onnx_model(nodes, {"x": [2, 2]}))
    assert module(np.float32([[4, 1], [0, 0]])).tolist() == [[4], [1], [0], [0]]
    assert module(np.float32([[1, 0], [0, 4]])).tolist() == [[1, 0, 0, 4]]
    with pytest.raises(ValueError, match="cannot reshape"):
        module(np.float32([[3, 1], [0, 0]]))


def test_a_function_of_the_model_takes_its_attributes():
    leaky = node("b = LeakyRelu a")
    leaky.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT))
    model = onnx_model([node("h = Twice x", domain="own", slope=0.5), node("y = Twice h", domain="own")], {"x": ["N"]})
    model.opset_import.append(make_opsetid("own", 1))
    model.functions.append(
        make_function("own", "Twice", ["a"], ["c"], [leaky, node("c = Add b b")], model.opset_import[:1], ["slope"])
    )
    assert_close(tx.compile(model)(np.float32([-1, 2])), [-0.02, 8])


def test_the_custom_nodes_of_infinitensor():
    nodes = [node("a = RMSNorm x g"), node("b = Silu a"), node("y = RoPE p b", domain="infini")]
    model = onnx_model(nodes, {"x": ["B", "S", 256], "p": (TensorProto.INT32, ["B", "S"])}, g=normal(256))
    x, positions = normal(2, 3, 256), np.int32([[5, 6, 7], [0, 1, 2]])
    a = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * normal(256)
    first, second = np.moveaxis((a / (1 + np.exp(-a))).reshape(2, 3, 2, 2, 64), 3, 0)
    turned = (first + 1j * second) * np.exp(1j * positions[..., None, None] * 10000.0 ** (-np.arange(64) / 64))
    assert_close(tx.compile(model)(x, positions), np.stack([turned.real, turned.imag], 3).reshape(x.shape))


IMAGE_WEIGHTS = {
    "k": normal(6, 4, 3, 2),
    "t": normal(4, 3, 3, 3),
    "c": normal(4),
    "v": normal(4) ** 2,
    "none": np.float32([]),
}
IMAGE_WEIGHTS |= {
    "up": np.float32([1, 1, 2, 1.5]),
    "down": np.float32([1, 1, 0.5, 0.75]),
    "box": np.float32([[0, 1, 0, 5.4, 3]]),
}


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("opset", "layer"),
    [
        (7, node("y = Upsample x", scales=[1.0, 1.0, 2.0, 3.0])),
        (7, node("y = Pad x", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0)),
        (7, node("y = Softmax x", axis=2)),
        (7, node("y = Clip x", max=0.5)),
        (7, node("y = BatchNormalization x c c c v")),
        (9, node("y = Upsample x up", mode="linear")),
        (9, node("y = Slice x", starts=[1], ends=[-1], axes=[3])),
        (9, make_node("TopK", ["x"], ["y", "at"], k=3)),
        (10, node("y = Resize x down")),
        (11, node("y = Resize x none down", mode="cubic")),
        (11, node("y = Hardmax x", axis=2)),
        (11, node("y = Conv x k", auto_pad="SAME_LOWER", strides=[2, 3])),
        (11, node("y = ConvTranspose x t", auto_pad="SAME_UPPER", strides=[2, 2])),
        (11, node("y = MaxPool x", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)),
        (11, node("y = AveragePool x", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1)),
        (11, node("y = MaxRoiPool x box", pooled_shape=[2, 3])),
        (13, node("y = LRN x", size=3)),
        (13, node("y = DepthToSpace x", blocksize=2, mode="CRD")),
    ],
    ids=lambda value: getattr(value, "op_type", value),
)
def test_each_opset_on_images_of_any_size(opset, layer):
    model = onnx_model([layer], {"x": ["N", 4, "H", "W"]}, opset=opset, **IMAGE_WEIGHTS)
    module = tx.compile(model)
    for x in (normal(1, 4, 8, 12), normal(2, 4, 11, 7)):
        assert_close(module(x), peer(model, x=x))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_with_lengths(kind, gates):
    weights = {"w": normal(2, 3 * gates, 4), "r": normal(2, 3 * gates, 3), "b": normal(2, 6 * gates)}
    layer = node(f"y = {kind} x w r b n", direction="bidirectional", hidden_size=3, clip=2.0)
    model = onnx_model([layer], {"x": ["T", "B", 4], "n": (TensorProto.INT32, ["B"])}, **weights)
    feed = {"x": normal(4, 2, 4), "n": np.int32([4, 2])}
    assert_close(tx.compile(model, dims={"T": 4})(**feed), peer(model, **feed))
    module = tx.compile(model)
    for given in (feed, {"x": normal(9, 3, 4), "n": np.int32([1, 9, 5])}):
        assert_close(module(**given), peer(model, **given))


def saved_with_external_data(folder, location="data.bin"):
    model = onnx_model([node("y = MatMul x w")], {"x": ["B", 4]}, w=WEIGHTS["w"])
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="data.bin", size_threshold=0)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_afresh_and_through_a_hubs_links(tmp_path):
    path = saved_with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "data.bin"):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name))
    assert_close(tx.compile(tmp_path / "snapshot/model.onnx")(normal(2, 4)), normal(2, 4) @ WEIGHTS["w"])
    path.with_name("data.bin").write_bytes(bytes(80))
    assert not tx.compile(path)(normal(2, 4)).any()


@pytest.mark.parametrize(
    ("location", "content", "message"),
    [
        ("gone.bin", None, "gone.bin', which is missing"),
        ("../data.bin", None, "outside the model's folder"),
        ("link.bin", None, "outside the model's folder"),
        ("data.bin", b"short", "truncated"),
        ("data.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_bad_external_data_says_why(tmp_path, location, content, message):
    path = saved_with_external_data(tmp_path / "model", location)
    (tmp_path / "data.bin").write_bytes(bytes(80))
    path.with_name("link.bin").symlink_to(tmp_path / "data.bin")
    if content:
        path.with_name("data.bin").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tx.compile(path)
    with pytest.raises(FileNotFoundError, match="was not loaded"):
        tx.compile(onnx.load(path, load_external_data=False))
