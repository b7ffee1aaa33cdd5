"""Products on the matrix unit: tiles of one operand stay in NRAM, and those of the other are packed into WRAM."""

from texpr.codegen.accesses import runs_along
from texpr.codegen.buffers import Space, buffer, buffer_of
from texpr.codegen.tile import Argument, Contract, Copy, Intrinsic, Pointer
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BF16, F32, I16, I32
from texpr.ir.expr import Load
from texpr.schedule.strategies.whole_tiles.legalize import Legalizer, Selector
from texpr.schedule.strategies.whole_tiles.matmul import EXACT_BYTE_TERMS

UNIT_BYTES = 64  # the terms of a row fill whole units of this size
UNIT_COLUMNS = 64
WRAM = buffer("wram", F32, 0, Space.WEIGHTS)  # it holds one tile at a time, at its start


def _call(legalizer: Legalizer, name: str, out: Pointer, *args: Argument) -> None:
    sources = tuple(arg.at for arg in args if isinstance(arg, Pointer))
    legalizer.emit(Intrinsic(name, (out, *args), out.at, sources, (), legalizer.note))


def load_weights(selector: Selector, op: Copy) -> None:
    """Packing goes through __bang_reshape_filter, which knows how WRAM is banked."""
    assert isinstance(op.value, Load)
    legalizer, weights, rows = selector.legalizer, buffer_of(op.out), buffer_of(op.value).at(0)
    dtype, columns, terms = weights.dtype, weights.shape[0], weights.strides[0]
    if not runs_along(op.value, op.axes[1]):
        selector.transpose(transposed := legalizer.buffer("temp", dtype, columns * terms).at(0), rows, terms, columns)
        rows = transposed
    word = I16 if dtype is BF16 else dtype
    packed = Pointer(legalizer.buffer("temp", dtype, columns * terms).at(0), word)
    _call(legalizer, "__bang_reshape_filter", packed, Pointer(rows, word), columns, ix.ONE, ix.ONE, terms)
    size = columns * terms * dtype.size
    _call(legalizer, "__memcpy", Pointer(WRAM.at(0), F32), Pointer(packed.at, dtype), size, "NRAM2WRAM")


def multiply(legalizer: Legalizer, op: Contract) -> None:
    weights, rows = buffer_of(op.b), op.loops[0].size
    columns, terms = weights.shape[0], weights.strides[0]
    sums, a = (Pointer(buffer_of(side).at(0), side.dtype) for side in (op.sums, op.a))
    b = Pointer(WRAM.at(0), weights.dtype)
    if weights.dtype.is_int:
        # The unit has no i32 result, so each tile's exact f32 product is converted, and added by the vector unit.
        assert ix.nonneg(EXACT_BYTE_TERMS - weights.shape[1])
        product, count = legalizer.buffer("product", F32, rows * columns).at(0), rows * columns
        reals, integers = Pointer(product, F32), Pointer(product, I32)
        _call(legalizer, "__bang_matmul", reals, a, b, rows, terms, columns, ix.ZERO)
        with legalizer.builder.when(op.first):
            _call(legalizer, "__bang_float2int32_tz", sums, reals, count, ix.ZERO)
        with legalizer.builder.when(ex.op("not", op.first)):
            _call(legalizer, "__bang_float2int32_tz", integers, reals, count, ix.ZERO)
            _call(legalizer, "__bang_add", sums, sums, integers, count)
        return
    with legalizer.builder.when(op.first):
        _call(legalizer, "__bang_matmul", sums, a, b, rows, terms, columns)
    with legalizer.builder.when(ex.op("not", op.first)):  # a 1 x 1 convolution is the product that adds to its result
        _call(legalizer, "__bang_conv_partial", sums, a, b, sums, terms, rows, *[ix.ONE] * 5, columns)
