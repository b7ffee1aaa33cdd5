"""Converters for recurrent layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from texpr import ops
from texpr.dsl import functions as fn
from texpr.dsl.loops import counted_loop
from texpr.dsl.scalar import scalar
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.onnx.node import Node, converts

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (fn.tanh, ()),
    "sigmoid": (fn.sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, a: fn.where(x > a, x, 0), (1.0,)),
    "scaledtanh": (lambda x, a, b: a * fn.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (ops.hardsigmoid, (0.2, 0.5)),
    "elu": (ops.elu, (1.0,)),
    "softsign": (lambda x: x / (1 + fn.abs(x)), ()),
    "softplus": (ops.softplus, ()),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(node: Node, directions: int) -> Iterator[Callable[[Any], Any]]:
    settings = [iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
    names, wanted = node.attribute("activations", _USUAL[node.op_type] * directions), len(_USUAL[node.op_type])
    if len(names) < wanted * directions or not all(name.lower() in _ACTIVATIONS for name in names):
        raise InvalidValue(f"{names} are not {wanted} known activations for each direction")
    for function, defaults in (_ACTIVATIONS[name.lower()] for name in names):
        values = [next(given, default) for given, default in zip(settings, defaults)]
        yield lambda x, function=function, values=values: function(x, *values)  # type: ignore[misc]


@dataclass(frozen=True)
class _Cell:
    """One direction. A step takes its share of the input, which is already projected."""

    node: Node
    weights: Any
    bias: Any
    peepholes: Any
    functions: Sequence[Callable[[Any], Any]]

    def gate(self, number: int, x: Any) -> Any:
        limit = self.node.attribute("clip", None)
        return self.functions[number](x if limit is None else fn.clip(x, -limit, limit))

    def rnn(self, x: Any, h: Any) -> list[Any]:
        return [self.gate(0, x + ops.linear(h, self.weights, self.bias))]

    def gru(self, x: Any, h: Any) -> list[Any]:
        inputs, weights = ops.split(x, 3, -1), ops.split(self.weights, 3)
        biases = [None] * 3 if self.bias is None else ops.split(self.bias, 3)
        update, reset = (self.gate(0, inputs[n] + ops.linear(h, weights[n], biases[n])) for n in (0, 1))
        if self.node.attribute("linear_before_reset", 0):
            carried = reset * ops.linear(h, weights[2], biases[2])
        else:
            carried = ops.linear(reset * h, weights[2], biases[2])
        return [(1 - update) * self.gate(1, inputs[2] + carried) + update * h]

    def lstm(self, x: Any, h: Any, c: Any) -> list[Any]:
        into, out, forget, new = ops.split(x + ops.linear(h, self.weights, self.bias), 4, -1)
        peep = None if self.peepholes is None else ops.split(self.peepholes, 3)
        into = self.gate(0, into + peep[0] * c if peep else into)
        forget = self.gate(0, forget + peep[2] * c if peep else forget)
        c = (1 - into if self.node.attribute("input_forget", 0) else forget) * c + into * self.gate(1, new)
        return [self.gate(0, out + peep[1] * c if peep else out) * self.functions[2](c), c]


@converts("RNN", "GRU", "LSTM")
def recurrent(node: Node) -> Any:
    def time_first(t: Tensor) -> Tensor:
        return t.transpose(1, 0, 2) if node.attribute("layout", 0) else t

    x, lengths = time_first(node.tensor(0)), node.optional(4)
    steps = x.dims[0]
    orders = node.choice("direction", "forward", {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]})
    functions, each = list(_activations(node, len(orders))), len(_USUAL[node.op_type])
    zeros = define("zeros", [x.dims[1], node.tensor(2).dims[-1]], lambda _: scalar(0).astype(x.dtype))
    sequences, finals = [], []
    for side, order in enumerate(orders):
        weights, recurrence, bias, peepholes = (node.tensor(n)[side] if node.has(n) else None for n in (1, 2, 3, 7))
        biases = [None, None] if bias is None else ops.split(bias, 2)
        cell = _Cell(node, recurrence, biases[1], peepholes, functions[side * each :])
        state = [time_first(node.tensor(n))[side] if node.has(n) else zeros for n in (5, 6)[: 1 + (each == 3)]]
        projected = ops.flip(ops.linear(x, weights, biases[0]), [0] if order < 0 else [])

        def step(t: ix.Index, old: list[Tensor]) -> list[Any]:
            new = getattr(cell, node.op_type.lower())(projected[t], *old)
            if lengths is None:
                return [*new, new[0]]
            is_live = (lengths > (t if order > 0 else steps - 1 - t))[:, None]
            return [*(fn.where(is_live, a, b) for a, b in zip(new, old)), fn.where(is_live, new[0], 0)]

        *last, outputs = counted_loop(step, state, steps)
        sequences.append(ops.flip(outputs, [0] if order < 0 else []))
        finals.append(last)
    y = ops.stack(sequences, 1)
    y = y.transpose(2, 0, 1, 3) if node.attribute("layout", 0) else y
    return y, *(time_first(ops.stack(list(parts))) for parts in zip(*finals))
