"""Stores an operand of f16 or bf16 contractions in that type, for machines that multiply it so."""

from collections.abc import Collection

from texpr.ir import expr as ex
from texpr.ir.dtypes import DType
from texpr.ir.expr import Expr, Load, Reduce, Stage
from texpr.ir.index import Index
from texpr.ir.program import Compute, Program, StageRewriter, compute, formulas, transform


def is_contraction(node: Expr) -> bool:
    if not isinstance(node, Reduce) or node.combine != "sum" or not node.dtype.is_float:
        return False
    return len({factor.free for factor in ex.factors(node.body)}) > 1


def must_stay_wide(e: Expr) -> bool:
    """Whether it holds a reduction whose result may be far larger than the formula's own values."""
    return any(isinstance(node, Reduce) and not is_contraction(node) for node in ex.walk(e))


class _Widening(StageRewriter):
    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        return ex.cast(super().read(stage, subscripts), stage.dtype)


def store_operands_narrow(program: Program, dtypes: Collection[DType]) -> Program:
    wanted: dict[Stage, set[DType | None]] = {stage: {None} for stage in program.outputs.values()}
    for stage in program.stages:
        for formula in formulas(stage):
            products = {n.body: n.narrow for n in ex.walk(formula) if isinstance(n, Reduce) and is_contraction(n)}
            for user, part in [
                (None, formula),
                *((n, p) for n in ex.walk(formula) for p in (*n.operands(), *n.scoped())),
            ]:
                if isinstance(part, Load):
                    wanted.setdefault(part.stage, set()).add(products.get(user) if user else None)
    readers = program.consumers()

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = _Widening(new).stage(stage)
        dtype, *others = wanted.get(stage, {None})
        if dtype is None or others or dtype not in dtypes or not isinstance(result, Compute):
            return result
        if must_stay_wide(result.body) or not all(isinstance(reader, Compute) for reader in readers[stage]):
            return result
        return compute(result.name, result.axes, ex.cast(result.body, dtype))

    return transform(program, rebuild) if dtypes else program
