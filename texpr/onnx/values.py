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
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidType, Unsupported
from texpr.ir import expr as ex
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

    @property
    def dims(self) -> tuple[Index, ...]:
        return tuple(map(ix.index, self.array.shape))


Value: TypeAlias = Tensor | Known


def element_type(code: int) -> DType:
    with contextlib.suppress(InvalidType, KeyError):
        # ONNX saturates its 8-bit floats and packs its 4-bit integers, which the converters do not know.
        if not (dtype := dtype_of(onnx.helper.tensor_dtype_to_np_dtype(code))).is_emulated:
            return dtype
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


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not value.is_symbolic:
        return Tensor(program.constant(value.name, value.array))
    flat = list(value.array.flat)

    def element(point: Any) -> Any:
        position, result = ix.flat(point, value.dims), Scalar(flat[-1])
        for number, item in enumerate(flat[:-1]):
            result = apply("select", apply("eq", position, number), Scalar(item), result)
        return result

    return define(trace.stage_name("shape"), value.dims, element)
