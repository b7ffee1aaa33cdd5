"""Finds where a value of the forward pass is 0 because of a mask, so that the terms it multiplies can be left out.

The weights of masked attention are `exp(where(mask, score, -inf) - top) / total`. The gradient of the values is a sum
over those weights, and with the mask in that sum the scheduler can skip the tiles that it rules out.
"""

import math

from texpr.gradients.terms import conjuncts
from texpr.ir import expr as ex
from texpr.ir.expr import Apply, Const, Expr, Load
from texpr.ir.program import Compute

_FURTHEST = 12  # operations and stages between a mask and the value


def support(e: Expr, outside: float = 0.0, reach: int = _FURTHEST) -> list[Expr]:
    """Returns tests without which a value is `outside`, or is NaN because its whole row is masked.

    Each test may need those before it to be safe.
    """
    if reach and isinstance(e, Load) and isinstance(e.stage, Compute) and not ex.contains(e.stage.body, ex.Reduce):
        return support(e.stage.at(e.subscripts), outside, reach - 1)
    if not reach or not isinstance(e, Apply) or not e.dtype.is_float:
        return []
    first, *others = e.args
    if e.op in ("select", "branch"):
        for holds, (chosen, other) in ((True, others), (False, others[::-1])):
            if isinstance(other, Const) and other.value == outside:
                return [*conjuncts(first, holds), *support(chosen, outside, reach - 1)]
        return []
    if outside:
        return support(first, outside, reach - 1) if e.op in ("sub", "cast") else []
    if e.op in ("exp", "exp2"):
        return support(first, -math.inf, reach - 1)
    return support(first, outside, reach - 1) if e.op in ("div", "cast") else []
