"""A node as a converter sees it, and the table of converters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from texpr.dsl.tensor import Tensor
from texpr.errors import ParseError
from texpr.onnx.values import Value, as_tensor, integers

_REQUIRED = object()


@dataclass(frozen=True)
class Node:
    op_type: str
    opset: int
    inputs: list[Value | None]
    attributes: dict[str, Any]

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def value(self, position: int) -> Value:
        if (found := self.optional(position)) is None:
            raise ParseError(f"its input {position} is missing")
        return found

    def tensor(self, position: int) -> Tensor:
        return as_tensor(self.value(position))

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self.attributes and default is _REQUIRED:
            raise ParseError(f"its attribute {name} is missing")
        return self.attributes.get(name, default)

    def axes(self) -> list[int] | None:
        """An attribute in old opsets, and the second input in new ones."""
        given = self.optional(1)
        return self.attribute("axes", None) if given is None else integers(given, "axes")


Converter = Callable[[Node], Value]
CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register
