"""Lets one vector hold several groups of a grouped sum, where a group has too few results to fill it.

    y[c] = sum[k](x[4 * (c // 4) + k] * w[k, c % 4 + 4 * (c // 4)])

would be one small matrix product for each group. With `w[k, c]` it is a plain sum, whose read of `x` is a shuffle.
"""

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32
from texpr.ir.expr import Expr, Stage
from texpr.ir.index import Index
from texpr.ir.program import Compute, Program, StageRewriter, relinked, transform


class _Joiner(StageRewriter):
    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        return super().read(stage, tuple(map(ix.recombine, subscripts)))


def join_narrow_groups(program: Program, vector_bytes: int) -> Program:
    lanes = vector_bytes // F32.size

    def is_narrow(stage: Stage) -> bool:
        totals = ex.reductions(stage.body) if isinstance(stage, Compute) and stage.axes else []
        if not isinstance(stage, Compute) or len(totals) != 1 or totals[0].dtype is not F32 or totals[0].narrow:
            return False
        calls = (call for read in ex.loads(totals[0]) for x in read.subscripts[-1:] for call in x.calls())
        widths = {call.b.const or lanes for call in calls if call.op == "%" and call.a.var is stage.axes[-1]}
        return bool(widths) and all(width < lanes and lanes % width == 0 for width in widths)

    if not (narrow := set(filter(is_narrow, program.stages))):
        return program
    return transform(program, lambda stage, new: _Joiner(new).stage(stage) if stage in narrow else relinked(stage, new))
