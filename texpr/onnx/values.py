"""The values that flow between nodes as a model is imported.

A value is a symbolic tensor, or an array that is known now. An array of dtype object holds
indices: that is how shape arithmetic is evaluated with the dims left symbolic.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from texpr.dsl import trace
from texpr.dsl.scalar import apply, scalar
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidType, Unsupported
from texpr.ir import index as ix
from texpr.ir import program
from texpr.ir.dtypes import I64, Array, DType, dtype_of
from texpr.ir.index import Index


@dataclass(frozen=True)
class Known:
    array: Array
    dtype: DType
    name: str = "constant"

    @property
    def is_symbolic(self) -> bool:
        return self.array.dtype == object


Value: TypeAlias = Tensor | Known


def element_type(code: int) -> DType:
    try:
        return dtype_of(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (InvalidType, KeyError):
        name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
        raise Unsupported(f"the ONNX element type {name} is not supported") from None


def known(array: Any, dtype: DType | None = None, name: str = "constant") -> Known:
    """Sizes that turn out to be plain integers become an ordinary array."""
    array = np.asarray(array)
    if array.dtype == object:
        sizes = [ix.index(item) for item in array.flat]
        if any(size.const is None for size in sizes):
            return Known(np.array(sizes, object).reshape(array.shape), dtype or I64, name)
        array = np.array([size.const for size in sizes], (dtype or I64).numpy).reshape(array.shape)
    return Known(array, dtype_of(array.dtype), name)


def is_sizes(value: Value | None) -> bool:
    """Whether it is a small array of integers, as shapes and axes are."""
    return isinstance(value, Known) and value.dtype.is_int and value.array.size <= 64


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not value.is_symbolic:
        return Tensor(program.constant(value.name, value.array))
    flat = list(value.array.flat)

    def element(point: Any) -> Any:
        result = scalar(flat[-1])
        for position, size in enumerate(flat[:-1]):
            result = apply("select", apply("eq", point[0], position), size, result)
        return result.astype(value.dtype)

    return define(trace.stage_name("shape"), [ix.index(len(flat))], element).reshape(value.array.shape)


def shape_of(value: Value) -> tuple[Index, ...]:
    return value.dims if isinstance(value, Tensor) else tuple(map(ix.index, value.array.shape))


def sizes(value: Value, what: str) -> list[Index]:
    if not isinstance(value, Known):
        raise Unsupported(f"its {what} must follow from constants and shapes, but it depends on an input's data")
    return [ix.index(item) for item in value.array.flat]


def integers(value: Value, what: str) -> list[int]:
    numbers = [size.const for size in sizes(value, what)]
    if None in numbers:
        raise Unsupported(f"its {what} must be constant, but it depends on a dim")
    return [number for number in numbers if number is not None]


def concrete(value: Value, what: str) -> Array:
    if not isinstance(value, Known) or value.is_symbolic:
        raise Unsupported(f"its {what} must be constant")
    return value.array
