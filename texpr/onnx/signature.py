"""The inputs of a model: their types, the names of their dims, and the initializers that stand for some of them."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from texpr.dsl.definition import Parameter
from texpr.errors import InvalidType, InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.index import Index
from texpr.ir.masked import refuse_masked
from texpr.ir.program import TensorType
from texpr.ir.text import Names
from texpr.onnx.values import Known, element_type, known

_UNNAMED = ("", "?", "-1")
# Exporters write these for any size, so two dims of such a name need not be equal. `unk__7` names one size.
_PLACEHOLDER = re.compile(
    r"[\W_]*(-\d+|none|null|nil|nan|unk|unknown|undefined|unspecified|dyn|dynamic|dynamic_?dim(ension)?|any)?[\W_]*",
    re.IGNORECASE,
)


class Signature:
    """An input that has an initializer is a constant, unless the user gives it a type or another value."""

    def __init__(self, graph: onnx.GraphProto, weights: Mapping[str, Known], states: Container[str]) -> None:
        self._defaults = {value.name: weights[value.name] for value in graph.input if value.name in weights}
        required = [value for value in graph.input if value.name not in weights]
        self._uses = Counter(dim.dim_param for value in required for dim in value.type.tensor_type.shape.dim)
        self._names = Names(self._uses)
        self._placeholders: dict[str, list[str]] = {}  # the dims that stand where the model repeats a placeholder
        self._types: dict[str, TensorType | None] = {}
        self.obstacles: list[tuple[str, str]] = []  # why texpr cannot take an input, and its name
        for value in required:
            try:
                self._types[value.name] = self._type(value, value.name in states)
            except Unsupported as error:
                self.obstacles.append((str(error), value.name))
        # The sizes that another value for an initializer must have, with None for any.
        self._declared = {
            value.name: [dim.dim_value if _is_fixed(dim) else None for dim in value.type.tensor_type.shape.dim]
            for value in graph.input
            if value.name in weights and value.type.tensor_type.HasField("shape")
        }

    def _type(self, value: onnx.ValueInfoProto, inout: bool) -> TensorType | None:
        if not value.type.HasField("tensor_type"):
            raise Unsupported("an input must be a tensor")
        declared = value.type.tensor_type
        shape = tuple(self._size(dim, f"{value.name}_{axis}") for axis, dim in enumerate(declared.shape.dim))
        return TensorType(element_type(declared.elem_type), shape, inout) if declared.HasField("shape") else None

    def _size(self, dim: onnx.TensorShapeProto.Dimension, own_name: str) -> Index:
        if _is_fixed(dim):
            return ix.index(dim.dim_value)
        name = dim.dim_param
        if name in _UNNAMED:
            name = self._names.fresh(own_name)
        elif self._uses[name] > 1 and _PLACEHOLDER.fullmatch(name):
            name = self._names.fresh(own_name)
            self._placeholders.setdefault(dim.dim_param, []).append(name)
        return ix.index(ix.dim(name))

    def parameters(self, typed: Container[str] = ()) -> list[Parameter]:
        """Returns the inputs that have no initializer, and then those with one that are in `typed`."""
        replaced = [Parameter(name) for name in self._defaults if name in typed]
        return [Parameter(name, declared) for name, declared in self._types.items()] + replaced

    def dims(
        self, given: Mapping[str, Any], parameters: Sequence[Parameter], types: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Returns the dims that a user fixes. A placeholder's name fixes every dim of the parameters that has it."""
        if self._placeholders.keys().isdisjoint(given):
            return dict(given)
        from texpr.dsl.syntax import parse_type  # builds the parser, which most models never need

        declared = [parse_type(types[p.name], p.name) if p.name in types else p.type for p in parameters]
        present = {var.name for each in declared if each is not None for size in each.shape for var in size.free}
        uses = {name: [dim for dim in self._placeholders.get(name, ()) if dim in present] for name in given}
        shared = {dim: size for name, size in given.items() for dim in uses[name]}
        return shared | {name: size for name, size in given.items() if name in present or not uses[name]}

    def constant(self, name: str, value: Any) -> Known:
        """Returns the constant that replaces an input or its initializer."""
        if name not in self._types and name not in self._defaults:
            raise InvalidType(f"the model has no parameter {name!r}; it has {', '.join(self._types) or 'none'}")
        declared = self._defaults.get(name) or self._types[name]
        refuse_masked(value, name)
        try:
            array = np.array(value, declared.dtype.numpy if declared else None)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidValue(f"cannot fix the input {name} at {value!r}: {error}") from None
        sizes = self._declared.get(name, array.shape)
        if len(sizes) != array.ndim or any(size not in (None, actual) for size, actual in zip(sizes, array.shape)):
            wanted = ", ".join("?" if size is None else str(size) for size in sizes)
            raise InvalidValue(f"the input {name} must have the shape [{wanted}], not {list(array.shape)}")
        return known(array, name=name)


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0
