"""Builds the formulas of an FX graph's nodes, inside the op that is being traced."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from texpr.dsl import trace
from texpr.dsl.shapes import Shape
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue, TexprError, Unsupported
from texpr.ir import expr as ex
from texpr.ir.dtypes import DType
from texpr.ir.index import Index
from texpr.ir.program import Input
from texpr.torch.aten import CONVERTERS, Call
from texpr.torch.aten.table import typed
from texpr.torch.sizes import SYMBOLIC, Symbols, dtype_from


def value_of(node: Node) -> Any:
    """Returns the fake tensor, the symbolic number or the sequence of those that torch traced for a node."""
    return node.meta.get("val")


def tensors_of(node: Node) -> list[Any]:
    value = value_of(node)
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if isinstance(x, torch.Tensor)]


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), (*SYMBOLIC, int, float))


def is_part(node: Node) -> bool:
    """Returns whether a node picks one of another's results."""
    return node.target is operator.getitem


def name_of(node: Node) -> str:
    """Returns the name of a node's operator as torch's manual has it, such as `aten.fft_r2c`."""
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))


def require_ranges(symbols: Symbols) -> None:
    """States what torch knows of each dim, which it has checked before any call."""
    for dim, (least, most) in symbols.ranges.items():
        size = symbols.values.get(dim, dim)
        trace.require(ex.compare("le", least, size), "torch traced the graph for such sizes")
        if most is not None:
            trace.require(ex.compare("le", size, most), "torch traced the graph for such sizes")


class Translator:
    """Holds the symbolic value of each node so far."""

    def __init__(self, symbols: Symbols, draw_seed: Callable[[], Tensor]) -> None:
        self.symbols, self.draw_seed = symbols, draw_seed
        self.values: dict[Node, Any] = {}
        self.failures: dict[Node, str] = {}  # why some nodes have no formula

    def add(self, node: Node) -> None:
        """Translates a node. If that fails, its value is a stand-in, so that one pass finds all the failures."""
        if is_part(node):
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        value = value_of(node)
        results = list(value) if isinstance(value, list | tuple) else [value]
        shapes = [None if x is None else self.symbols.shape(x.shape) for x in results]
        dtypes = [None if x is None else dtype_from(x.dtype) for x in results]
        state = trace.current()
        before = dict(state.guards), state.facts
        try:
            with trace.at(node.name, node.name):
                made = self._converted(node, Call(node, shapes, dtypes, self.draw_seed))
                made = list(made) if isinstance(made, list | tuple) else [made]
                found = [dtype and _fitted(x, shape or (), dtype) for x, shape, dtype in zip(made, shapes, dtypes)]
        except TexprError as error:
            self.failures[node], (state.guards, state.facts) = str(error), before
            found = [dtype and Tensor(Input(node.name, dtype, shape or ())) for shape, dtype in zip(shapes, dtypes)]
        self.values[node] = found if isinstance(value, list | tuple) else found[0]

    def _converted(self, node: Node, call: Call) -> Any:
        if node.target not in CONVERTERS:
            raise Unsupported("")
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.argument)
        return CONVERTERS[node.target](call, *_by_position(node, args, dict(kwargs)), **_keywords(node, kwargs))

    def argument(self, node: Node) -> Any:
        if not is_number(node):
            return self.values[node]
        value = value_of(node)
        if isinstance(value, torch.SymBool):
            raise Unsupported("an argument is a symbolic bool")
        number = self.symbols.number(value) if isinstance(value, SYMBOLIC) else value
        return number.const if isinstance(number, Index) and number.const is not None else number


def _by_position(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that may be given by position, so that a converter need not use torch's names for them."""
    later = [each for each in node.target._schema.arguments[len(args) :] if not each.kwarg_only]
    count = max((number + 1 for number, each in enumerate(later) if each.name in kwargs), default=0)
    return [*args, *(kwargs.get(each.name, each.default_value) for each in later[:count])]


def _keywords(node: Node, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        each.name: kwargs[each.name]
        for each in node.target._schema.arguments
        if each.kwarg_only and each.name in kwargs
    }


def _fitted(result: Any, shape: Shape, dtype: DType) -> Tensor:
    """Returns a result with torch's type and with torch's spelling of its sizes."""
    x = tensor(result)
    if x.dims == shape and x.dtype is dtype and x.weak is None:
        return x
    reason = f"its formula gives {x!r}, but torch expects the shape {list(shape)}"
    if x.ndim != len(shape):
        raise InvalidValue(reason)
    for own, wanted in zip(x.dims, shape):
        trace.require_equal(own, wanted, reason)
    return define(x.stage.name, shape, lambda point: typed(x.at(point), dtype))
