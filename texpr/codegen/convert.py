"""Conversions between f32 and the narrow floats, for machines with no instruction for them.

They round to nearest even, and a NaN stays a NaN.
"""

from texpr.codegen.vecmath import Value, select
from texpr.ir.dtypes import BF16, F16, F32, I32, U16, U32
from texpr.ir.expr import Expr

_REBIAS = (127 - 15) << 23  # the gap between the exponent biases of f32 and f16


def half_to_float(x: Expr) -> Expr:
    bits = Value(x).view(U16).cast(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude < 0x7C00, _REBIAS, 2 * _REBIAS, I32)
    # Scaling an integer keeps f32 subnormals, which can be very slow, out of the arithmetic.
    subnormal = (magnitude.cast(F32) * 2**-24).view(I32)
    return (select(magnitude < 0x400, subnormal, normal) | ((bits ^ magnitude) << 16)).view(F32).expr


def float_to_half(x: Expr) -> Expr:
    # 2^16 becomes infinity, like anything larger.
    size = abs(Value(x)).op("min", 2**16)
    bits = size.view(I32)
    normal = (bits + (0xFFF - _REBIAS) + ((bits >> 13) & 1)) >> 13
    # The floats just above 1/2 are spaced like f16's subnormals, so the addition does the rounding.
    subnormal = (size + 0.5).view(I32) - 0x3F000000
    magnitude = select(size.op("ne", size), 0x7E00, select(size < 2**-14, subnormal, normal), I32)
    return (magnitude | ((Value(x).view(I32) >> 16) & 0x8000)).cast(U16).view(F16).expr


def bfloat_to_float(x: Expr) -> Expr:
    return (Value(x).view(U16).cast(U32) << 16).view(F32).expr


def float_to_bfloat(x: Expr) -> Expr:
    value = Value(x)
    bits = value.view(U32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    # Rounding could carry a NaN into zero, and truncating it could leave infinity.
    return (select(value.op("ne", value), bits | 0x400000, rounded) >> 16).cast(U16).view(BF16).expr
