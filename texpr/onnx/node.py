"""A node as a converter sees it, and the table of converters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from texpr.dsl import shapes
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidType, ParseError, Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import Array
from texpr.ir.index import Index
from texpr.onnx.folding import as_size
from texpr.onnx.values import Known, Value, as_tensor

_REQUIRED = object()
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class Node:
    op_type: str
    opset: int  # of its own domain
    inputs: list[Value | None]
    attributes: dict[str, Any]  # text is str, and a tensor is Known
    outputs: tuple[str, ...]  # "" for one that is left out
    evaluate: Callable[[Value, str], Known]
    read: set[str] = field(default_factory=set)  # the attributes that the converter has looked at

    def wants(self, position: int) -> bool:
        """Whether the model names this output."""
        return position < len(self.outputs) and bool(self.outputs[position])

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int) -> Value:
        if position >= len(self.inputs) or (found := self.inputs[position]) is None:
            raise ParseError(f"its input {position} is missing")
        return found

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

    # Operands that shapes depend on. If one comes from an input of the model, each value gets a compilation.

    def array(self, position: int, what: str) -> Array:
        found = self.evaluate(self.value(position), what)
        if found.is_symbolic:
            raise Unsupported(f"its {what} must be constant, but it depends on a dim")
        return found.array

    def integers(self, position: int, what: str) -> list[int]:
        return [int(item) for item in self.array(position, what).flat]

    def number(self, position: int, what: str) -> Any:
        array = self.array(position, what)
        if array.size != 1:
            raise ParseError(f"its {what} must be one number")
        return array.astype(float).item() if array.dtype.kind not in "iub" else array.item()

    def sizes(self, position: int, what: str) -> list[Index]:
        found = self.evaluate(self.value(position), what)
        sizes = [as_size(item) if found.is_symbolic else ix.index(int(item)) for item in found.array.flat]
        if any(size is None for size in sizes):
            raise Unsupported(f"its {what} is not a polynomial, quotient, min or max of the dims; fix them with dims=")
        return [size for size in sizes if size is not None]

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
