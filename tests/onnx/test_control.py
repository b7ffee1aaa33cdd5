"""Loops, branches on data, recurrent layers of any length and transforms agree with onnxruntime, from one compile."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

import texpr as tx
from tests.support import assert_close, build, normal, onnx_model

GRAPHS = {
    "counted loop": """
        n = Size(k)
        go = Constant<value = bool {1}>()
        start = ReduceSum<keepdims = 0>(x, first)
        last, y = Loop(n, go, start) <body = b (int64 t, bool c, float[D] h) => (bool c2, float[D] h2, float[D] o) {
            row = Gather(x, t)  sum = Add(h, row)  h2 = Tanh(sum)  o = Mul(h2, row)  c2 = Identity(c) }>""",
    "loop that stops": """
        go = Constant<value = bool {1}>()
        limit = ReduceSum<keepdims = 0>(k)
        last, y = Loop("", go, x) <body = b (int64 t, bool c, float[L, D] h) => (bool c2, float[L, D] h2, float[D] o) {
            h2 = Sin(h)  o = ReduceMax<axes = [0], keepdims = 0>(h2)  c2 = Less(t, limit) }>""",
    "state that grows": """
        n = ReduceSum<keepdims = 0>(k)
        y = Loop(n, "", x) <body = b (int64 t, bool c, float[?, D] h) => (bool c2, float[?, D] h2) {
            mean = ReduceMean<axes = [0]>(h)  row = Cos(mean)  h2 = Concat<axis = 0>(h, row)  c2 = Identity(c) }>""",
    "sequence": """
        n = Size(k)
        empty = SequenceEmpty()
        rows = Loop(n, "", empty) <body = b (int64 t, bool c, seq(float[D]) s) => (bool c2, seq(float[D]) s2) {
            row = Gather(x, t)  e = Exp(row)  s2 = SequenceInsert(s, e)  c2 = Identity(c) }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(rows)""",
    "scan": """
        start = ReduceSum<keepdims = 0>(x, first)
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[D] h, float[D] row) => (float[D] h2, float[D] o) { h2 = Max(h, row)  o = Sub(h2, row) }>""",
    "branch of two shapes": """
        total = ReduceSum<keepdims = 0>(k)
        three = Constant<value = int64 {3}>()
        many = Greater(total, three)
        y = If(many) <then_branch = a () => (float[?, ?] r) { t = Transpose(x)  r = MatMul(t, x) },
                      else_branch = b () => (float[?, ?] r) { r = Neg(x) }>""",
    "selection": """
        chosen = Cast<to = 9>(k)
        rows = Compress<axis = 0>(x, chosen)
        count = Shape<end = 1>(rows)
        y, places = TopK<axis = 0>(x, count)""",
}


def assert_matches(model, target, feeds, tolerance=2e-5):
    module, session = build(model, target), onnxruntime.InferenceSession(model.SerializeToString())
    assert "?" not in module.outputs.values()
    for feed in feeds:
        assert_close(tuple(module.run(feed).values()), tuple(session.run(None, feed)), tolerance)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.sampled
def test_control_flow(name, target):
    head = '<ir_version: 8, opset_import: ["" : 17]> g (float[L, D] x, int64[L] k) => (float[?, ?] y)'
    model = onnx.parser.parse_model(f"{head} <int64[1] first = {{0}}> {{ {GRAPHS[name]} }}")
    counts = ([1, 0, 1], [1], [2, 0, 0, 1, 3, 1])
    assert_matches(model, target, [{"x": normal(len(k), 4 + 9 * len(k)), "k": np.array(k)} for k in counts])


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
@pytest.mark.sampled
def test_a_recurrent_layer_takes_any_length(kind, gates, target):
    weights = {"w": normal(2, gates * 24, 10) / 3, "r": normal(2, gates * 24, 24) / 5, "b": normal(2, gates * 48)}
    layer = make_node(kind, ["x", *weights, "lengths"], ["y", "h"], hidden_size=24, direction="bidirectional")
    model = onnx_model([layer], {"x": ["L", "B", 10], "lengths": (onnx.TensorProto.INT32, ["B"])}, "yh", **weights)
    lengths = ([9, 4, 1], [1], [30, 17])
    assert_matches(model, target, [{"x": normal(n[0], len(n), 10), "lengths": np.int32(n)} for n in lengths])


@pytest.mark.quick(3)
@pytest.mark.parametrize("length", [256, 400, 441, 2048, 257])
@pytest.mark.parametrize("kind", ["half", "whole", "complex", "inverse"])
@pytest.mark.sampled
def test_a_long_fourier_transform(length, kind):
    terms = length // 2 + 1 if kind == "inverse" else length - 3
    x = normal(3, terms, 2, 1 + (kind in ("complex", "inverse")))
    settings = {"onesided": int(kind in ("half", "inverse")), "inverse": int(kind == "inverse"), "axis": 1}
    model = onnx_model([make_node("DFT", ["x", "n"], ["y"], **settings)], {"x": ["B", *x.shape[1:]]}, n=length)
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    y = {"half": np.fft.rfft, "inverse": np.fft.irfft}.get(kind, np.fft.fft)(signal, length, 1)
    assert_close(tx.compile(model)(x), y[..., None] if kind == "inverse" else np.stack([y.real, y.imag], -1))


def test_a_spectrogram(target):
    model = onnx_model([make_node("STFT", ["x", "hop", "w"], ["y"])], {"x": ["B", "L", 1]}, hop=100, w=normal(400))
    frames = np.lib.stride_tricks.sliding_window_view(normal(2, 1000), 400, 1)[:, ::100]
    expected = np.fft.rfft(frames * normal(400))
    assert_close(build(model, target)(normal(2, 1000)[..., None]), np.stack([expected.real, expected.imag], -1))


def test_random_nodes_follow_their_seeds():
    nodes = [make_node("RandomNormalLike", ["x"], [y], seed=seed, mean=3.0) for y, seed in zip("abc", (1.0, 1.0, 2.0))]
    a, b, c = tx.compile(onnx_model(nodes, {"x": ["N"]}, "abc"))(normal(50_000))
    np.testing.assert_array_equal(a, b)
    np.testing.assert_allclose([a.mean(), a.std(), np.corrcoef(a, c)[0, 1]], [3, 1, 0], atol=0.02)
