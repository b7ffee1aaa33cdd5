"""A node as a converter sees it, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from texpr.dsl.tensor import Tensor
from texpr.errors import ParseError
from texpr.ir.dtypes import Array
from texpr.onnx.values import Value, as_tensor, concrete, integers

_REQUIRED = object()


@dataclass(frozen=True)
class Node:
    op_type: str
    opset: int  # of its own domain
    inputs: list[Value | None]
    attributes: dict[str, Any]  # text is str
    outputs: tuple[str, ...]  # "" for one that is left out

    def wants(self, position: int) -> bool:
        """Whether the model names this output."""
        return position < len(self.outputs) and bool(self.outputs[position])

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def value(self, position: int) -> Value:
        if (found := self.optional(position)) is None:
            raise ParseError(f"its input {position} is missing")
        return found

    def tensor(self, position: int) -> Tensor:
        return as_tensor(self.value(position))

    def optional_tensor(self, position: int) -> Tensor | None:
        return None if self.optional(position) is None else self.tensor(position)

    def tensors(self) -> list[Tensor]:
        return [self.tensor(position) for position in range(max(len(self.inputs), 1))]

    def array(self, position: int, what: str) -> Array:
        """An operand that shapes depend on. If it is an input of the model, each value gets a compilation."""
        return concrete(self.value(position), what)

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self.attributes and default is _REQUIRED:
            raise ParseError(f"its attribute {name} is missing")
        return self.attributes.get(name, default)

    def axes(self) -> list[int] | None:
        """An attribute in old opsets, and the second input in new ones."""
        given = self.optional(1)
        return self.attribute("axes", None) if given is None else integers(given, "axes")


# One output, or all of them in order. Those that the node does not want may be None or missing.
Converter = Callable[[Node], Value | Sequence[Value | None]]
ANY_DOMAIN = "*"
CONVERTERS: dict[tuple[str, str], Converter] = {}  # by domain and type
_Function = TypeVar("_Function", bound=Converter)


def converts(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    def register(converter: _Function) -> _Function:
        CONVERTERS.update({(domain, op_type): converter for op_type in op_types})
        return converter

    return register
