"""Rewrites the 8-bit floats and the 4-bit integers as bytes, so that no scheduler or target has to know them.

A value of such a type is only ever read, written, cast or reinterpreted. Its stage becomes one of u8, and each cast
becomes arithmetic in i32 and f32, which every target has vectors of. The casts round as ml_dtypes does.
"""

from dataclasses import dataclass, replace

import numpy as np

from texpr.ir import expr as ex
from texpr.ir.dtypes import F8E4M3, F8E5M2, F32, F64, I4, I8, I32, U8, DType
from texpr.ir.expr import Apply, Const, Expr, Stage
from texpr.ir.index import Index
from texpr.ir.nibbles import is_worth_packing, packed_constant
from texpr.ir.program import (
    Compute,
    Constant,
    Program,
    Scatter,
    StageRewriter,
    axes_for,
    compute,
    formulas,
    transform,
)

_FRACTION, _BIAS = 23, 127  # of f32
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


@dataclass(frozen=True)
class _Format:
    fraction: int  # bits
    bias: int
    overflow: int  # the code after the largest number, which is infinity if there is one
    nan: int

    @property
    def shift(self) -> int:
        return _FRACTION - self.fraction

    @property
    def rebias(self) -> int:
        return (_BIAS - self.bias) << _FRACTION


_FORMATS = {F8E4M3: _Format(3, 7, 0x7F, 0x7F), F8E5M2: _Format(2, 15, 0x7C, 0x7E)}


def _op(name: str, a: Expr, b: Expr | float) -> Expr:
    return ex.op(name, a, b if isinstance(b, Expr) else ex.const(b, a.dtype))


def _decoded_float(byte: Expr, form: _Format) -> Expr:
    code, sign = _op("and", byte, 0x7F), _op("shl", _op("and", byte, 0x80), 24)
    normal = _op("add", _op("shl", code, form.shift), form.rebias)
    special: Expr = ex.const(_NAN, I32)
    if form.overflow != form.nan:
        special = ex.op("select", _op("eq", code, form.overflow), ex.const(_INFINITY, I32), special)
    bits = _op("or", ex.op("select", _op("lt", code, form.overflow), normal, special), sign)
    # A subnormal lacks the leading 1, and has the next exponent. No f32 on the way is subnormal, which would be slow.
    signed_two = ex.bitcast(_op("or", sign, ex.bitcast(ex.const(2, F32), I32)), F32)
    subnormal = _op("mul", _op("sub", ex.bitcast(normal, F32), 2.0**-form.bias), signed_two)
    return ex.op("select", _op("lt", code, 1 << form.fraction), subnormal, ex.bitcast(bits, F32))


def _rounded_to_odd(value: Expr) -> Expr:
    """Returns the bits of an f64 as an f32 whose last bit says if anything was lost, so that it can round again."""
    single = ex.cast(value, F32)
    bits, back = ex.bitcast(single, I32), ex.cast(single, F64)
    truncated = _op("sub", bits, ex.cast(_op("lt", ex.op("abs", value), ex.op("abs", back)), I32))
    return _op("or", truncated, ex.cast(_op("ne", value, back), I32))


def _encoded_float(value: Expr, form: _Format) -> Expr:
    bits = _rounded_to_odd(value) if value.dtype is F64 else ex.bitcast(value, I32)
    magnitude = _op("and", bits, 0x7FFFFFFF)
    size = _op("min", magnitude, (form.overflow << form.shift) + form.rebias)
    is_odd = _op("and", _op("shr", size, form.shift), 1)
    normal = _op("shr", _op("sub", _op("add", size, is_odd), form.rebias + 1 - (1 << form.shift - 1)), form.shift)
    # The floats just above this one are spaced like the subnormals, so the addition does the rounding.
    anchor = ex.const(2.0 ** (form.shift + 1 - form.bias), F32)
    subnormal = _op("sub", ex.bitcast(_op("add", ex.bitcast(size, F32), anchor), I32), ex.bitcast(anchor, I32))
    code = ex.op("select", _op("lt", size, form.rebias + (1 << _FRACTION)), subnormal, normal)
    if form.overflow != form.nan:
        code = ex.op("select", _op("le", magnitude, _INFINITY), code, ex.const(form.nan, I32))
    return _op("or", code, _op("and", _op("shr", bits, 24), 0x80))


def _decoded(word: Expr, source: DType, target: DType) -> Expr:
    """Converts the low bits of an i32, which are a value of the type `source`."""
    if source.is_float:
        return ex.cast(_decoded_float(word, _FORMATS[source]), target)
    value = _op("shr", _op("shl", word, 28), 28) if source is I4 else _op("and", word, 15)
    return ex.cast(value, target)


def _encoded(value: Expr, dtype: DType) -> Expr:
    """Returns an i32 whose low bits are a value in a storage type. An integer wraps, and a float saturates."""
    if dtype.is_float:
        return _encoded_float(value, _FORMATS[dtype])
    if not value.dtype.is_float:
        return ex.cast(value, I32)
    return _op("max", _op("min", ex.cast(value, I32), dtype.highest), dtype.lowest)


def _is_cast(e: Expr) -> bool:
    return isinstance(e, Apply) and e.op == "cast"


class _AsBytes(StageRewriter):
    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Const) and node.dtype.is_emulated:
            return ex.const(np.array(node.value, node.dtype.numpy).view(U8.numpy), U8)
        if isinstance(node, Apply) and node.op == "bitcast" and node.dtype.is_emulated:
            return ex.bitcast(self.expr(node.args[0]), U8)
        if _is_cast(node) and node.dtype.is_emulated:
            word = self._word(node)
            return ex.cast(word if node.dtype.is_float else _op("and", word, 15), U8)
        if _is_cast(node) and node.operands()[0].dtype.is_emulated:
            return self._value(node.operands()[0], node.dtype)
        if isinstance(node, Apply) and node.op == "mul" and node.dtype is I32:
            return ex.op("mul", *map(self._factor, node.args))
        return super().visit(node)

    def _factor(self, e: Expr) -> Expr:
        """A 4-bit factor passes through i8, so that an instruction for products of bytes can take it."""
        is_nibble = _is_cast(e) and e.operands()[0].dtype.bits < 8
        return ex.cast(ex.cast(self.expr(e), I8), I32) if is_nibble else self.expr(e)

    def _word(self, e: Expr) -> Expr:
        """Returns the bits of a value of a storage type, in an i32."""
        if not _is_cast(e):
            return ex.cast(self.expr(e), I32)
        (source,) = e.operands()
        value = self._value(source, source.dtype.computed) if source.dtype.is_emulated else self.expr(source)
        return _encoded(value, e.dtype)

    def _value(self, e: Expr, dtype: DType) -> Expr:
        return _decoded(self._word(e), e.dtype, dtype)


def _combined_wide(scatter: Scatter) -> list[Stage]:
    """Returns the stages of a scatter that combines in a wide copy, since the order of bytes is not that of values."""
    wide, value = scatter.dtype.computed, scatter.value
    before, after = axes_for(scatter.shape), axes_for(scatter.shape)
    copy = compute(f"{scatter.name}.copy", before, ex.cast(ex.load(scatter.target, before), wide))
    value = ex.cast(value.operands()[0] if _is_cast(value) else value, wide)
    combined = replace(scatter, name=f"{scatter.name}.wide", dtype=wide, target=copy, value=value)
    return [copy, combined, compute(scatter.name, after, ex.cast(ex.load(combined, after), scatter.dtype))]


def _rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
    if isinstance(stage, Scatter) and stage.dtype.is_emulated and stage.combine is not None:
        for part in _combined_wide(stage):
            new[part] = _rebuild(part, new)
        return new[part]
    result = _AsBytes(new).stage(stage)
    if isinstance(result, Compute) or not result.dtype.is_emulated:
        return result
    if isinstance(result, Constant):
        return replace(result, dtype=U8, array=result.array.view(U8.numpy))
    return replace(result, dtype=U8)


class _ThroughPairs(StageRewriter):
    def __init__(self, new: dict[Stage, Stage], packed: dict[Stage, Compute]) -> None:
        super().__init__(new)
        self.packed = packed

    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        return self.packed[stage].at(subscripts) if stage in self.packed else super().read(stage, subscripts)


def _with_packed_constants(program: Program) -> Program:
    """Holds two to a byte the 4-bit integers that constant folding has made."""
    constants = (stage for stage in program.stages if isinstance(stage, Constant) and is_worth_packing(stage.array))
    packed: dict[Stage, Compute] = {stage: packed_constant(stage.name, stage.array) for stage in constants}
    return transform(program, lambda stage, new: _ThroughPairs(new, packed).stage(stage)) if packed else program


def lower_storage_types(program: Program) -> Program:
    """Returns a program that reads and writes the same bytes, in the types that machines have."""
    stages = (*program.inputs, *program.stages)
    nodes = (node for stage in stages for formula in formulas(stage) for node in ex.walk(formula))
    has_any = any(stage.dtype.is_emulated for stage in stages) or any(node.dtype.is_emulated for node in nodes)
    return transform(_with_packed_constants(program), _rebuild) if has_any else program
