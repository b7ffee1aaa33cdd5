"""Linear quantisation, as ONNX defines it: `x` is about `(q - zero_point) * scale`.

A scale or a zero point is one number, one for each position along `axis`, or one for each block of that axis.
"""

from typing import Any

from texpr.dsl import build, shapes
from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar
from texpr.dsl.tensor import Tensor, define, elementwise, tensor
from texpr.errors import InvalidType, InvalidValue
from texpr.ir import index as ix
from texpr.ir.dtypes import F8E4M3, F8E5M2, I32, U8, dtype_of
from texpr.operator import op

LARGEST_FLOATS = {F8E4M3: 448.0, F8E5M2: 57344.0}  # with their largest numbers


def spread(given: Any, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against `x`."""
    values = tensor(given)
    if all(extent is ix.ONE for extent in values.dims):
        return values.reshape(())
    axis = shapes.axis_number(axis, x.ndim)
    if block_size > 0 and values.ndim == x.ndim:
        return define("blocks", x.dims, lambda p: values.at([*p[:axis], p[axis] // block_size, *p[axis + 1 :]]))
    if values.ndim != 1:
        raise InvalidValue(f"{values!r} must be one number, one for each place along an axis, or come with block_size")
    return define("axis", x.dims[axis:][:1] + (ix.ONE,) * (x.ndim - axis - 1), lambda p: values.at(p[:1]))


def centred(q: Tensor, zero_point: Tensor | None) -> Tensor:
    """`q - zero_point`, which cannot wrap."""
    if q.dtype in LARGEST_FLOATS:
        return q if zero_point is None else tensor(q - zero_point)
    if not q.dtype.is_int:
        raise InvalidType(f"{q!r} must hold integers or 8-bit floats")
    return q.astype(I32) if zero_point is None else tensor(q.astype(I32) - zero_point.astype(I32))


@op
def quantize_linear(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = 1, block_size: int = 0, dtype: Any = None
) -> Any:
    """Rounds to even, and saturates. The result has `dtype`, or the type of the zero point, or u8."""
    x = tensor(x)
    is_typed = getattr(zero_point, "dtype", None) is not None
    result = dtype_of(dtype) if dtype is not None else tensor(zero_point).dtype if is_typed else U8
    if not result.is_int and result not in LARGEST_FLOATS:
        raise InvalidType(f"quantize_linear gives integers or 8-bit floats, not {result}")

    def element(value: Scalar, step: Scalar, zero: Scalar) -> Any:
        if result in LARGEST_FLOATS:
            shifted = value / step if zero_point is None else value / step + zero
            return fn.clip(shifted, -LARGEST_FLOATS[result], LARGEST_FLOATS[result]).astype(result)
        return (fn.round(value / step) + zero).astype(result)

    operands = (spread(t, x, axis, block_size) for t in (scale, 0 if zero_point is None else zero_point))
    return elementwise("quantize", element, [x, *operands])


@op
def dequantize_linear(
    q: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = 1, block_size: int = 0
) -> Any:
    """The result has the type of the scale."""
    q = tensor(q)
    zero = None if zero_point is None else spread(zero_point, q, axis, block_size)
    return centred(q, zero) * spread(scale, q, axis, block_size)


@op
def dynamic_quantize_linear(x: Tensor) -> Any:
    """`x` as u8 over its own range, which is widened to hold 0; the scale; and the zero point."""
    low, high = fn.minimum(build.min(x), 0), fn.maximum(build.max(x), 0)
    scale = fn.where(high == low, 1, (high - low) / 255)
    zero_point = fn.round(-low / scale).astype(U8)
    return quantize_linear(x, scale, zero_point), scale, zero_point
