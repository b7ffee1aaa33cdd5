"""Turns a power of two whose exponent is a field of a byte, as in a float that is decoded by hand, into a shift."""

import numpy as np

from texpr.ir import expr as ex
from texpr.ir.dtypes import F32, I32
from texpr.ir.expr import Apply, Const, Expr, Stage
from texpr.ir.program import Program, StageRewriter, formulas, transform
from texpr.ir.values import byte_table

_FRACTION, _BIAS = 23, 127  # of f32


def _small_exponent(node: Expr) -> Expr | None:
    """Returns the exponent of a power of two, if it is always an integer and the power a normal f32."""
    if not isinstance(node, Apply) or node.dtype is not F32:
        return None
    if node.op != "exp2" and not (node.op == "pow" and isinstance(node.args[0], Const) and node.args[0].value == 2):
        return None
    table = byte_table(node.args[-1])
    return node.args[-1] if table is not None and np.isin(table, range(1 - _BIAS, _BIAS + 1)).all() else None


class _Shifting(StageRewriter):
    def visit(self, node: Expr) -> Expr:
        if (exponent := _small_exponent(node)) is None:
            return super().visit(node)
        # The floats from 2^23 on are spaced by 1, so the sum has the biased exponent in its lowest bits.
        biased = ex.bitcast(ex.op("add", self.expr(exponent), ex.const(2**_FRACTION + _BIAS, F32)), I32)
        return ex.bitcast(ex.op("shl", biased, ex.const(_FRACTION, I32)), F32)


def shift_powers_of_two(program: Program) -> Program:
    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        return _Shifting(new).stage(stage)

    nodes = (node for stage in program.stages for formula in formulas(stage) for node in ex.walk(formula))
    has_bytes = any(stage.dtype.size == 1 for stage in program.stages)
    return transform(program, rebuild) if has_bytes and any(map(_small_exponent, nodes)) else program
