"""Range inference for the indices of formulas that users write."""

from collections.abc import Sequence

from texpr.dsl import trace
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir.expr import Expr
from texpr.ir.index import Index, Var


def infer_extent(axis: Var, formulas: Sequence[Expr], keyword: str) -> Index:
    """The size of the axes that `axis` subscripts bare, which must all agree."""
    uses = [
        (read.stage, position)
        for formula in formulas
        for read in ex.loads(formula)
        for position, subscript in enumerate(read.subscripts)
        if subscript.var is axis
    ]
    if not uses:
        raise InvalidValue(f"cannot infer the range of {axis}, which is never a bare subscript; give {keyword}")
    (first, at), *others = uses
    extent = first.shape[at]
    for stage, position in others:
        extent = trace.require_equal(
            extent,
            stage.shape[position],
            f"index {axis} runs over axis {at} of {first.name}, of size {first.shape[at]}, "
            f"and over axis {position} of {stage.name}, of size {stage.shape[position]}",
        )
    return extent
