"""Builds models whose shapes come from arithmetic on the dims, and compares them with onnxruntime."""

import numpy as np
import onnxruntime
from onnx import TensorProto
from onnx.helper import make_node
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.support import onnx_model

_TYPES = {"f16": "FLOAT16", "f32": "FLOAT", "f64": "DOUBLE", "i8": "INT8", "i32": "INT32", "i64": "INT64"}
_TYPES |= {"u8": "UINT8", "bool": "BOOL"}
_CONSTANTS = {"INT_MAX": 2**63 - 1, "INT_MIN": -(2**63), "double": np.float64, "int32": np.int32}


class _Graph(dict):
    """The names that an expression uses. Any that it does not hold is an operator, or a cast to that type."""

    def __init__(self):
        self.nodes, self.weights = [], {}
        super().__init__(_CONSTANTS, x="x")

    def __missing__(self, name):
        if name in ("N", "M"):
            return self["Gather"](self["Shape"]("x"), "MN".index(name))
        if name in _TYPES:
            return lambda value: self["Cast"](value, to=getattr(TensorProto, _TYPES[name]))

        def add(*operands, **attributes):
            inputs = [self._operand(operand) for operand in operands]
            self.nodes.append(make_node(name, inputs, [f"v{len(self.nodes)}"], **attributes))
            return self.nodes[-1].output[0]

        return add

    def _operand(self, value):
        if isinstance(value, list):
            return self["Concat"](*(self["Unsqueeze"](item, np.array([0])) for item in value), axis=0)
        if isinstance(value, str):
            return value
        self.weights[name := f"c{len(self.weights)}"] = np.float32(value) if type(value) is float else value
        return name


def model_of(text):
    """Returns the model that an expression such as `Slice(x, [0], [Div(N, 2)], [1])` describes.

    Its input is `x: f32[M, N]`. A list is a vector of scalars, and a Python float is an f32.
    """
    graph = _Graph()
    result = eval(text, {}, graph)
    model = onnx_model(graph.nodes, {"x": ["M", "N"]}, [result], opset=18, **graph.weights)
    return model


def data(rows, columns):
    return np.arange(1, rows * columns + 1, dtype=np.float32).reshape(rows, columns)


def assert_matches(module, model, shapes):
    """Checks each shape of `x` that onnxruntime accepts, and there must be some."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    peer, checked = onnxruntime.InferenceSession(model.SerializeToString(), options), 0
    for shape in shapes:
        try:
            (expected,) = peer.run(None, {"x": data(*shape)})
        except (Fail, InvalidArgument, RuntimeException):
            continue
        actual, checked = module(data(*shape)), checked + 1
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), shape
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=str(shape))
    assert checked
