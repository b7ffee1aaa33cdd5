"""A node as a converter sees it, and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from texpr.dsl import shapes, trace
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidType, ParseError, Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import Array
from texpr.ir.expr import Const, Expr, Reduce
from texpr.ir.index import Index
from texpr.ir.program import Collective, Input, Loop, dims_used, formulas, toposort
from texpr.onnx import folding
from texpr.onnx.decisions import Decisions
from texpr.onnx.graphs import Graph
from texpr.onnx.sizes import sizes_of
from texpr.onnx.values import Known, Value, as_tensor

_REQUIRED = object()
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class Node:
    op_type: str
    opset: int  # of its own domain
    inputs: list[Any]  # each is a value, a sequence, or None
    attributes: dict[str, Any]  # text is str, and a tensor is Known
    outputs: tuple[str, ...]  # "" for one that is left out
    decisions: Decisions
    run: Callable[[Graph, Sequence[Any]], list[Any]]  # imports one of its graphs, for some values of that one's inputs
    read: set[str] = field(default_factory=set)  # the attributes that the converter has looked at

    def wants(self, position: int) -> bool:
        """Whether the model names this output."""
        return position < len(self.outputs) and bool(self.outputs[position])

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int) -> Value:
        if position >= len(self.inputs) or (found := self.inputs[position]) is None:
            raise ParseError(f"its input {position} is missing")
        if not isinstance(found, Tensor | Known):
            raise InvalidType(f"its input {position} must be a tensor, not a sequence")
        return found

    def refuse_inputs_from(self, first: int) -> None:
        if given := [position for position in range(first, len(self.inputs)) if self.has(position)]:
            raise Unsupported(f"its input {given[0]} is not supported")

    def tensor(self, position: int) -> Tensor:
        return as_tensor(self.value(position))

    def optional(self, position: int) -> Tensor | None:
        return self.tensor(position) if self.has(position) else None

    def single(self, position: int) -> Tensor | None:
        """An optional operand with one element, which exporters often give an axis."""
        return self.tensor(position).reshape(()) if self.has(position) else None

    def tensors(self) -> list[Tensor]:
        """All of its inputs, which must have one type."""
        found = [self.tensor(position) for position in range(max(len(self.inputs), 1))]
        if any(x.dtype is not found[0].dtype for x in found):
            raise InvalidType(f"its inputs are {' and '.join(str(x.dtype) for x in found)}, but must have one type")
        return found

    # Operands that shapes depend on. If one comes straight from an input of the model, each value gets a compilation.
    # One that is computed from data gives sizes from data.

    def can_ask(self, position: int) -> bool:
        """Returns whether an operand follows from short inputs of the model, which a call can be asked for."""
        value = self.value(position)
        if isinstance(value, Known):
            return not any(self.decisions.needs_the_run(item) for item in value.array.flat if isinstance(item, Expr))
        stages, given = toposort([value.stage]), self.decisions.inputs
        if any(isinstance(x, Collective) or not dims_used(x).isdisjoint(trace.current().own_dims) for x in stages):
            return False
        inputs = (stage for stage in stages if isinstance(stage, Input))
        return all(x in given and len(x.shape) <= 1 and (folding.is_small(x.shape) or x.shape[0].free) for x in inputs)

    def _is_computed(self, position: int) -> bool:
        """Returns whether an operand takes a reduction of many values, or a loop, and so is not a mere argument."""
        stages = toposort([self.tensor(position).stage])
        totals = (node for x in stages for e in formulas(x) for node in ex.walk(e) if isinstance(node, Reduce))
        is_long = any(not folding.is_small(total.indices()) for total in totals)
        return is_long or any(isinstance(stage, Loop) for stage in stages)

    def known(self, position: int, what: str) -> Known:
        """Returns an operand's elements as numbers, or as expressions in the dims."""
        if isinstance(value := self.value(position), Known):
            return value
        if not self.can_ask(position):
            raise Unsupported(f"its {what} must follow from constants and shapes, but it depends on data")
        arrays = {stage.name: self.decisions.ask(stage.name, what) for stage in folding.inputs_of(value)}
        found = folding.evaluated(value, arrays)
        if found is None:
            dims = {var: self.decisions.value(ex.value_of(var), what) for var in folding.dims_of(value)}
            found = folding.evaluated(value, arrays, dims)
        if found is None:
            raise Unsupported(f"its {what} must follow from constants and shapes, but it comes from a loop")
        return found

    def expressions(self, position: int, what: str, asks: bool | None = None) -> list[Expr]:
        """Returns an operand's elements. They read data, unless the operand is known or `asks` a call for it."""
        value = self.value(position)
        if isinstance(value, Tensor) and folding.is_small(value.dims):
            if not (self.can_ask(position) and not self._is_computed(position) if asks is None else asks):
                return folding.elements(value)
        found = self.known(position, what)
        return [item if isinstance(item, Expr) else ex.const(item, found.dtype) for item in found.array.flat]

    def array(self, position: int, what: str) -> Array:
        """Returns an operand that must be constant. If it depends on the dims, each value gets a compilation."""
        found = self.known(position, what)
        if not found.is_symbolic:
            return found.array
        if found.dtype.is_float:
            items = [e.value if isinstance(e, Const) else self.decisions.ask(e, what) for e in found.array.flat]
        else:
            items = [self.decisions.value(ex.value_of(size), what) for size in self.sizes(position, what, signed=True)]
        return np.array(items, found.dtype.numpy).reshape(found.array.shape)

    def integers(self, position: int, what: str) -> list[int]:
        return [int(item) for item in self.array(position, what).flat]

    def number(self, position: int, what: str) -> Any:
        array = self.array(position, what)
        if array.size != 1:
            raise ParseError(f"its {what} must be one number")
        return array.astype(float).item() if array.dtype.kind not in "iub" else array.item()

    def sizes(self, position: int, what: str, signed: bool = False, asks: bool | None = None) -> list[Index]:
        """Returns an operand's elements as indices. `signed` says that negative ones are nothing unusual."""
        if isinstance(value := self.value(position), Known) and not value.is_symbolic:
            return [ix.index(int(item)) for item in value.array.flat]
        return [self.size_of(item, what, signed) for item in self.expressions(position, what, asks)]

    def size_of(self, item: Expr, what: str, signed: bool = False) -> Index:
        return (
            ix.index(int(item.value)) if isinstance(item, Const) else sizes_of([item], self.decisions, what, signed)[0]
        )

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self.attributes and default is _REQUIRED:
            raise ParseError(f"its attribute {name} is missing")
        self.read.add(name)
        return self.attributes.get(name, default)

    def choice(self, name: str, default: Any, options: Mapping[Any, _Choice]) -> _Choice:
        if (value := self.attribute(name, default)) not in options:
            raise Unsupported(f"its {name} is {value!r}, but texpr knows only {', '.join(map(repr, options))}")
        return options[value]

    def axis(self, default: Any = _REQUIRED) -> int:
        """An axis of its first input."""
        return shapes.axis_number(self.attribute("axis", default), len(self.value(0).dims))

    def axes(self, position: int = 1) -> list[int] | None:
        """An attribute in old opsets, and an input in new ones."""
        return self.integers(position, "axes") if self.has(position) else self.attribute("axes", None)


# One output, or all of them in order. Those that the node does not want may be None or missing.
Converter = Callable[[Node], Any]
Outputs = Sequence[Value | None]
ANY_DOMAIN = "*"
CONVERTERS: dict[tuple[str, str], Converter] = {}  # by domain and type
_Function = TypeVar("_Function", bound=Converter)


def converts(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    def register(converter: _Function) -> _Function:
        CONVERTERS.update({(domain, op_type): converter for op_type in op_types})
        return converter

    return register
