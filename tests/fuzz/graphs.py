"""Random ONNX graphs from a seed. onnxruntime runs each node as it is added, which gives the expected values."""

import random
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import TensorProto
from onnx.helper import make_node, np_dtype_to_tensor_dtype
from onnxruntime.capi import onnxruntime_pybind11_state as state

from tests.support import onnx_model

REJECTIONS = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented, state.RuntimeException)
ROUNDS = {"Tanh", "Sigmoid", "Erf", "Sin", "Softplus", "Softsign", "Elu", "HardSigmoid", "LeakyRelu", "Selu"}
ROUNDS |= {"Softmax", "LogSoftmax", "LayerNormalization", "InstanceNormalization", "BatchNormalization", "Mean", "Div"}
ROUNDS |= {"ReduceMean", "ReduceL2", "ReduceLogSumExp", "AveragePool", "GlobalAveragePool", "Resize"}
END = np.iinfo(np.int64).max


@dataclass
class Value:
    name: str
    arrays: list  # one for each set of sizes
    exact: bool = True  # nothing was rounded, so a comparison of it has one right answer

    @property
    def shape(self):
        """None for a size that follows the dims."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(a.shape for a in self.arrays))]

    @property
    def least(self):
        return [min(sizes) for sizes in zip(*(a.shape for a in self.arrays))]

    @property
    def ndim(self):
        return self.arrays[0].ndim


def run_peer(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, feed) for feed in feeds]


class _Rejected(Exception):
    pass


class RandomGraph:
    def __init__(self, seed):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.rng.choice([11, 13, 17, 18, 21])
        self.nodes, self.weights = [], {}
        fixed = [self.rng.choice([1, 2, 3, 4, 6, 8, 17]) for _ in range(3)]
        shape = self.rng.choice([["B", fixed[0]], ["B", "S", fixed[0]], ["B", fixed[0], "S", "W"], ["B", *fixed]])
        shape = self.rng.choice([shape, shape, shape, fixed, ["B", fixed[0], "S"]])
        sizes = [dict(zip("BSW", point)) for point in [(1, 5, 9), (3, 18, 4), (2, 7, 7)]]
        inputs = [Value(name, [self._values([at.get(n, n) for n in shape]) for at in sizes]) for name in "xz"]
        self.pool = inputs[::-1]
        steps = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("step_")]
        count = self.rng.randint(2, 8)
        while len(self.pool) < 2 + count:
            x = self.pool[-1] if self.rng.random() < 0.75 else self.rng.choice(self.pool)
            before = len(self.nodes)
            try:
                self.pool.append(self.rng.choice(steps)(x, self.rng.randrange(-x.ndim, x.ndim)))
            except _Rejected:
                del self.nodes[before:]
        outputs = {value.name: value for value in (self.pool[-1], self.rng.choice(self.pool[2:]))}
        used = {name for node in self.nodes for name in node.input}
        weights = {name: array for name, array in self.weights.items() if name in used}
        self.model = onnx_model(self.nodes, dict.fromkeys("xz", shape), outputs, self.opset, **weights)
        self.feeds = [{value.name: value.arrays[n] for value in inputs} for n in range(len(sizes))]
        self.expected = [{name: value.arrays[n] for name, value in outputs.items()} for n in range(len(sizes))]
        self.scale = max(np.abs(array).max() for value in self.pool for array in value.arrays)

    def _values(self, shape):
        return np.asarray(self.data.integers(-6, 7, shape) / 4, np.float32)

    def weight(self, *shape):
        self.need(None not in shape)
        return self._values(shape)

    @staticmethod
    def need(condition):
        if not condition:
            raise _Rejected

    def add(self, kind, *operands, outputs=1, **attributes):
        """An operand is a value, a weight, or None to leave it out. Returns one of the outputs."""
        values, names, weights = {x.name: x for x in operands if isinstance(x, Value)}, [], {}
        for x in operands:
            names.append(x.name if isinstance(x, Value) else "" if x is None else f"w{len(self.weights)}")
            if names[-1] and not isinstance(x, Value):
                weights[names[-1]] = self.weights[names[-1]] = np.asarray(x)
        made = [f"{kind}{len(self.nodes)}_{n}" for n in range(outputs)]
        node, chosen = make_node(kind, names, made, **attributes), self.rng.randrange(outputs)
        types = {n: (np_dtype_to_tensor_dtype(x.arrays[0].dtype), [None] * x.ndim) for n, x in values.items()}
        feeds = [dict(zip(values, arrays)) for arrays in zip(*(x.arrays for x in values.values()))]
        try:
            arrays = [y[chosen] for y in run_peer(onnx_model([node], types, made, self.opset, **weights), feeds)]
        except REJECTIONS:
            raise _Rejected from None
        self.need(all(0 < a.size < 20_000 and 0 < a.ndim < 6 and np.abs(a).max() < 1000 for a in arrays))
        self.nodes.append(node)
        exact = kind not in ROUNDS and all(x.exact for x in values.values())
        return Value(made[chosen], arrays, exact and not any((a * 64 % 1).any() for a in arrays))

    def along(self, kind, x, axes, since, **attributes):
        """Axes are an attribute in old opsets and an input in new ones."""
        if self.opset >= since:
            return self.add(kind, x, axes, **attributes)
        return self.add(kind, x, axes=axes, **attributes)

    def pick(self, words):
        return self.rng.choice(words.split())

    def other(self, x):
        """A value or a weight that broadcasts to `x` at every size, and not only at those that are tried."""
        like = [y for y in self.pool if [a.shape for a in y.arrays] == [a.shape for a in x.arrays]]
        shape = [self.rng.choice([n or 1, n or 1, 1]) for n in x.shape[self.rng.randint(0, x.ndim) :]]
        return self.rng.choice([self.rng.choice(like), self.weight(*shape)])

    def step_unary(self, x, axis):
        return self.add(self.pick("Abs Neg Relu Tanh Sigmoid Erf Sin Softplus Softsign Elu HardSigmoid Selu"), x)

    def step_binary(self, x, axis):
        return self.add(self.pick("Add Sub Mul Max Min Mean Sum"), *self.rng.sample([x, self.other(x)], 2))

    def step_scale(self, x, axis):
        if self.rng.random() < 0.5:
            return self.add("Clip", x, self.rng.choice([None, np.float32(-0.5)]), np.float32(1))
        return self.add("Div", x, np.abs(self.weight(x.shape[-1] or 1)) + 1)

    def step_choose(self, x, axis):
        y = self.other(x)
        self.need(x.exact and getattr(y, "exact", True))
        return self.add("Where", self.add(self.pick("Less Greater Equal"), x, y), self.other(x), x)

    def step_integers(self, x, axis):
        self.need(x.exact)
        whole = self.add("Cast", self.add(self.pick("Floor Ceil Round Sign Identity"), x), to=TensorProto.INT32)
        whole = self.add(self.pick("Div Mod Mul"), whole, np.int32([self.rng.choice([-3, 2, 5])]))
        return self.add("Cast", whole, to=TensorProto.FLOAT)

    def step_quantise(self, x, axis):
        self.need(x.exact)
        scale, zero = np.float32(0.5), self.rng.choice([np.uint8(100), np.int8(-3)])
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, scale, zero), scale, zero)

    def step_reduce(self, x, axis):
        kind = "Reduce" + self.pick("Sum Mean Max Min L1 L2 LogSumExp SumSquare")
        axes = sorted({axis % x.ndim, self.rng.randrange(x.ndim)})
        return self.along(kind, x, axes, 13 if kind == "ReduceSum" else 18, keepdims=self.rng.randrange(2))

    def step_centre(self, x, axis):
        return self.add("Sub", x, self.along(self.pick("ReduceMean ReduceMax"), x, [axis], 18))

    def step_position(self, x, axis):
        self.need(x.exact)
        found = self.add(self.pick("ArgMax ArgMin"), x, axis=axis)
        if self.rng.random() < 0.5:
            return self.add("GatherElements", x, found, axis=axis)
        return self.add("Cast", found, to=TensorProto.FLOAT)

    def step_softmax(self, x, axis):
        return self.add(self.pick("Softmax LogSoftmax"), x, axis=axis)

    def step_normalise(self, x, axis):
        kind = self.pick("LayerNormalization InstanceNormalization BatchNormalization")
        if kind == "LayerNormalization":
            self.need(self.opset >= 17)
            return self.add(kind, x, *(self.weight(*x.shape[axis:]) for _ in "wb"), axis=axis, epsilon=0.5)
        self.need(x.ndim > 2)
        weights = [np.abs(self.weight(x.shape[1])) for _ in range(4 if kind == "BatchNormalization" else 2)]
        return self.add(kind, x, *weights, epsilon=0.5)

    def step_matmul(self, x, axis):
        width = self.rng.choice([1, 3, 8, 17, 33])
        if x.ndim == 2 and self.rng.random() < 0.5:
            return self.add("Gemm", x, self.weight(width, x.shape[1]), self.weight(width), transB=1, alpha=0.5)
        if x.ndim > 1 and self.rng.random() < 0.3:
            return self.add("MatMul", self.weight(width, x.shape[-2]), x)
        return self.add("MatMul", x, self.weight(x.shape[-1], width))

    def step_attend(self, x, axis):
        self.need(x.ndim > 1)
        keys = self.add("Transpose", self.add("Tanh", x), perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
        scores = self.add("MatMul", self.add("Softsign", x), keys)
        return self.add("MatMul", self.add("Softmax", scores, axis=-1), x)

    def _window(self, x):
        self.need(x.ndim in (3, 4))
        kernel = [self.rng.randint(1, min(3, n)) for n in x.least[2:]]
        pads = [self.rng.randrange(k) for k in kernel * 2]
        return {"kernel_shape": kernel, "pads": pads, "strides": [self.rng.randint(1, 2) for _ in kernel]}

    def step_convolve(self, x, axis):
        window, channels = self._window(x), x.shape[1]
        self.need(channels)
        group = self.rng.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
        each = self.rng.choice([1, 2, 5, 16])
        if self.rng.random() < 0.25:
            weight = self.weight(channels, each, *window["kernel_shape"])
            return self.add("ConvTranspose", x, weight, group=group, **window)
        weight = self.weight(group * each, channels // group, *window["kernel_shape"])
        return self.add("Conv", x, weight, self.weight(group * each), group=group, **window)

    def step_pool(self, x, axis):
        window, kind = self._window(x), self.pick("MaxPool AveragePool GlobalAveragePool")
        extra = {"count_include_pad": self.rng.randrange(2)} if kind == "AveragePool" else {}
        return self.add(kind, x) if kind.startswith("Global") else self.add(kind, x, **window, **extra)

    def step_resize(self, x, axis):
        self.need(x.ndim == 4)
        scales = np.float32([1, 1, *(self.rng.choice([1, 2, 3]) for _ in "hw")])
        mode = self.rng.choice([{"mode": "linear"}, {"coordinate_transformation_mode": "asymmetric"}])
        return self.add("Resize", x, np.float32([]), scales, **mode)

    def step_transpose(self, x, axis):
        return self.add("Transpose", x, perm=self.rng.sample(range(x.ndim), x.ndim))

    def step_reshape(self, x, axis):
        axis %= x.ndim
        match self.rng.randrange(4):
            case 0:
                return self.add("Flatten", x, axis=axis)
            case 1:
                return self.along("Unsqueeze", x, [axis], 13)
            case 2:
                self.need(axis and x.shape[-1] and x.shape[-1] % 2 == 0)
                kept = self.add("Slice", self.add("Shape", x), [0], [axis])
                return self.add("Reshape", x, self.add("Concat", kept, [-1, 2], axis=0))
        return self.add("Reshape", x, [0] * axis + [-1])

    def step_slice(self, x, axis):
        parts = [(1, END, 1), (0, -1, 1), (0, END, 2), (-1, -END, -1), (-3, 9, 1), (4, 0, -2)]
        start, end, step = self.rng.choice(parts)
        return self.add("Slice", x, [start], [end], [axis], [step])

    def step_split(self, x, axis):
        self.need((x.shape[axis] or 0) > 1)
        parts = [first := self.rng.randrange(1, x.shape[axis]), x.shape[axis] - first]
        if self.opset < 13:
            return self.add("Split", x, outputs=2, axis=axis, split=parts)
        return self.add("Split", x, parts, outputs=2, axis=axis)

    def step_repeat(self, x, axis):
        if self.rng.random() < 0.5:
            return self.add("Concat", x, self.add("Relu", x), axis=axis)
        return self.add("Tile", x, [self.rng.choice([1, 1, 2]) for _ in x.shape])

    def step_expand(self, x, axis):
        return self.add("Expand", self.along("ReduceMin", x, [axis], 18), self.add("Shape", x))

    def step_pad(self, x, axis):
        mode = self.pick("constant edge reflect")
        widths = [self.rng.randrange(min(n, 3) if mode == "reflect" else 3) for n in x.least * 2]
        return self.add("Pad", x, widths, mode=mode)

    def step_gather(self, x, axis):
        at = self.data.integers(-x.least[axis], x.least[axis], self.rng.choice([(), (3,), (2, 2)]))
        return self.add("Gather", x, at, axis=axis)

    def step_scatter(self, x, axis):
        self.need(x.ndim > 1)
        return self.add("ScatterND", x, [[0]], self.add("Neg", self.add("Slice", x, [-1], [END])))

    def step_scan(self, x, axis):
        return self.add("CumSum", x, axis, exclusive=self.rng.randrange(2), reverse=self.rng.randrange(2))

    def step_triangle(self, x, axis):
        self.need(self.opset >= 14 and x.ndim > 1)
        return self.add("Trilu", x, self.rng.randint(-1, 1), upper=self.rng.randrange(2))
