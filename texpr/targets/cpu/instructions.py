"""How LLVM IR spells types, constants and the primitives."""

import struct

import numpy as np

from texpr.ir.dtypes import BOOL, F16, F32, F64, DType
from texpr.ir.expr import Const

BINARY = {  # for floats, signed and unsigned integers
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "fmod": ("frem", "", ""),
    "quotient": ("", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
INTRINSICS = {
    "max": ("", "smax", "umax"),
    "min": ("", "smin", "umin"),
    "abs": ("fabs", "", ""),
    "round": ("rint", "", ""),
    **{name: (name, "", "") for name in ("sqrt", "floor", "ceil", "trunc", "copysign", "fma")},
}


def dot_intrinsic(op: str, lanes: int) -> tuple[str, str, int]:
    """Its name, and the type and count of its operands' elements."""
    if op == "dot_bytes":
        return f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", "i8", 4 * lanes
    if op == "dot_pairs":
        return "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd", "i16", 2 * lanes
    return f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", "bfloat", 2 * lanes


def column(dtype: DType) -> int:
    return {"f": 0, "i": 1}.get(dtype.kind, 2)


def type_of(dtype: DType, lanes: int = 1) -> str:
    """Narrow floats travel as integers: only a conversion looks inside them."""
    element = "i1" if dtype is BOOL else {F32: "float", F64: "double"}.get(dtype, f"i{dtype.bits}")
    return vector_of(element, lanes)


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(dtype: DType, lanes: int) -> str:
    """The part of an overloaded intrinsic's name that gives a type."""
    element = f"f{dtype.bits}" if dtype in (F32, F64) else type_of(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def constant(value: Const, lanes: int) -> str:
    if value.dtype in (F32, F64):
        text = "0x" + struct.pack(">d", value.value).hex().upper()
    elif value.dtype is BOOL:
        text = "true" if value.value else "false"
    else:
        text = str(np.array(value.value, value.dtype.numpy).view(f"i{value.dtype.size}"))
    return text if lanes == 1 else f"splat ({type_of(value.dtype)} {text})"


def conversion(source: DType, target: DType) -> str:
    """The instruction for a cast that is not to bool, nor from a float to an integer."""
    if source.is_float:
        return "fpext" if source is F16 or (target is not F16 and target.size > source.size) else "fptrunc"
    if target.is_float:
        return "sitofp" if source.kind == "i" else "uitofp"
    if source is BOOL or target.size > source.size:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if target.size < source.size else "bitcast"
