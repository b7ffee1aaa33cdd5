"""Operators that make a tensor from its shape alone."""

from typing import Any

from texpr.dsl import shapes
from texpr.dsl.scalar import Scalar, apply, common_type, scalar, size
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F64, dtype_of
from texpr.operator import op
from texpr.ops.movement import broadcast_to


def extents(shape: Any) -> list[ix.Index]:
    return [shapes.extent_of(extent, "a size") for extent in (shape if isinstance(shape, tuple | list) else [shape])]


@op
def full(shape: Any, value: Any, dtype: Any = None) -> Any:
    """A tensor of one value, which may be a tensor that broadcasts. A Python float gives f32, and an int i64."""
    if isinstance(value, Tensor | list | tuple) or getattr(value, "ndim", 0) > 0:
        return broadcast_to(tensor(value) if dtype is None else tensor(value).astype(dtype), extents(shape))
    number = scalar(value)
    return define("full", extents(shape), lambda _: number.settled() if dtype is None else number.astype(dtype))


@op
def zeros(shape: Any, dtype: Any = "f32") -> Any:
    return define("zeros", extents(shape), lambda _: scalar(0).astype(dtype))


@op
def ones(shape: Any, dtype: Any = "f32") -> Any:
    return define("ones", extents(shape), lambda _: scalar(1).astype(dtype))


@op
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """NumPy's arange. The ends may be dims; a range of floats needs fixed numbers."""
    first, last, stride = map(scalar, (0, start, step) if stop is None else (start, stop, step))
    kind = common_type([first, last, stride])
    if not isinstance(stride.expr, ex.Const) or not stride.expr.value:
        raise InvalidValue(f"the step of arange must be a fixed number other than 0, not {stride}")
    if kind.is_float:
        wide = [ex.cast(number.expr, F64) for number in (first, last, stride)]
        steps = ex.op("ceil", ex.op("div", ex.op("sub", wide[1], wide[0]), wide[2]))
        if not isinstance(steps, ex.Const):
            raise InvalidValue("a range of floats needs fixed ends; scale an integer arange instead")
        count = ix.index(int(steps.value))
    else:
        distance = size(last, "the end of a range") - size(first, "the start of a range")
        count = ix.ceildiv(distance if stride.expr.value > 0 else -distance, abs(int(stride.expr.value)))

    def element(point: shapes.Point) -> Scalar:
        value = apply("add", first, apply("mul", point[0], stride))
        result = kind if dtype is None else dtype_of(dtype)
        return Scalar(value.to(F64)) if result is F64 else value.astype(result)

    return define("arange", [shapes.extent_of(ix.maximum(count, 0), "the length of a range")], element)
