"""The values that flow between nodes as a model is imported.

A value is a symbolic tensor, or an array that is known now. An array of dtype object holds
expressions in the dims: that is how shape arithmetic is evaluated with the dims left symbolic.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from texpr.dsl import trace
from texpr.dsl.scalar import Scalar, apply
from texpr.dsl.tensor import Tensor, define, joined, stacked
from texpr.errors import InvalidType, Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import program
from texpr.ir.dtypes import I64, Array, DType, dtype_of
from texpr.ir.index import Index
from texpr.ir.nibbles import is_worth_packing, packed_constant


@dataclass(frozen=True)
class Known:
    array: Array
    dtype: DType
    name: str = "constant"

    @property
    def is_symbolic(self) -> bool:
        return self.array.dtype == object

    @property
    def dims(self) -> tuple[Index, ...]:
        return tuple(map(ix.index, self.array.shape))


Value: TypeAlias = Tensor | Known


@dataclass(frozen=True)
class TensorList:
    """A sequence: some items, and then perhaps a symbolic number of others, which lie along a tensor's first axis."""

    items: tuple[Value, ...]
    stack: Tensor | None = None
    is_open: bool = False  # whether these are just what one step of a loop appends to a sequence that it carries

    def with_stack(self, more: Tensor) -> "TensorList":
        if self.is_open:
            raise Unsupported("a loop cannot append a symbolic number of items at each step")
        return TensorList(self.items, more if self.stack is None else joined([self.stack, more], 0))

    def stacked(self) -> Tensor:
        """Returns all its items along a new first axis."""
        parts = [stacked(list(map(as_tensor, self.items)), 0)] if self.items else []
        return joined([*parts, *([] if self.stack is None else [self.stack])], 0)


def element_type(code: int) -> DType:
    with contextlib.suppress(InvalidType, KeyError):
        return dtype_of(onnx.helper.tensor_dtype_to_np_dtype(code))
    name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else code
    raise Unsupported(f"the ONNX element type {name} is not supported")


def known(array: Any, dtype: DType | None = None, name: str = "constant") -> Known:
    """Expressions that turn out to be plain numbers become an ordinary array."""
    array = np.asarray(array)
    if array.dtype == object:
        assert dtype is not None
        if not all(isinstance(item, ex.Const) for item in array.flat):
            return Known(array, dtype, name)
        array = np.array([item.value for item in array.flat], dtype.numpy).reshape(array.shape)
    return Known(array, dtype_of(array.dtype), name)


def known_sizes(sizes: Sequence[Index] | Index) -> Known:
    return known(
        np.array(ex.value_of(sizes) if isinstance(sizes, Index) else [*map(ex.value_of, sizes)], object), I64, "shape"
    )


def as_tensor(value: Value | TensorList) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, TensorList):
        raise Unsupported("a sequence cannot stand where a tensor must: in an operand, a branch's or a model's outputs")
    if not value.is_symbolic and is_worth_packing(value.array):
        return Tensor(packed_constant(value.name, value.array))
    if not value.is_symbolic:
        return Tensor(program.constant(value.name, value.array))
    flat = list(value.array.flat)

    def element(point: Any) -> Any:
        position, result = ix.flat(point, value.dims), Scalar(flat[-1])
        for number, item in enumerate(flat[:-1]):
            result = apply("select", apply("eq", position, number), Scalar(item), result)
        return result

    return define(trace.stage_name("shape"), value.dims, element)
