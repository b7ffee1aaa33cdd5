"""Reductions and scans."""

from typing import Any

from texpr.dsl import build, trace
from texpr.dsl import functions as fn
from texpr.dsl.tensor import Tensor, tensor
from texpr.ir import expr as ex
from texpr.ir.expr import Expr, Load, Reduce
from texpr.ir.program import Compute, StageRewriter, compute
from texpr.operator import Op, op
from texpr.ops.elementwise import named


def _reduction(name: str) -> Op:
    function = build.REDUCTIONS[name]
    return named(name, f"NumPy's {name}.", lambda x, axis=None, keepdims=False: function(x, axis, keepdims))


sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))
argmax, argmin = map(_reduction, ("argmax", "argmin"))


@op
def var(x: Tensor, axis: Any = None, keepdims: bool = False) -> Any:
    return build.mean(fn.square(x - build.mean(x, axis, keepdims=True)), axis, keepdims)


def precise_log(x: Tensor) -> Any:
    """The logarithm. Of a sum of exponentials it counts the terms that are 1 apart, which would swamp the others."""
    stage = x.stage
    if trace.current().is_differentiated:
        return fn.log(x)
    if not isinstance(stage, Compute) or not isinstance(total := stage.body, Reduce) or total.combine != "sum":
        return fn.log(x)
    source = total.body.stage if isinstance(total.body, Load) else None
    if not isinstance(source, Compute) or not isinstance(source.body, ex.Apply) or source.body.op != "exp":
        return fn.log(x)
    # The parts are continuous in the terms. A comparison would be a jump, and keep Winograd from all that precedes it.
    zero, one = ex.const(0, total.dtype), ex.const(1, total.dtype)
    high = ex.op("min", ex.op("max", ex.op("sub", ex.op("add", total.body, total.body), one), zero), one)

    def part(term: Expr) -> Tensor:
        summed = compute(stage.name, stage.axes, ex.reduce("sum", total.axes, term))
        return Tensor(StageRewriter({}).stage(summed), x.dtype)

    ones, rest = part(high), part(ex.op("sub", total.body, high))
    whole = ones + rest
    lost = (ones - whole + rest) / whole
    return fn.log(whole) + fn.where(fn.isfinite(lost), lost, 0)


@op
def logsumexp(x: Tensor, axis: Any = None, keepdims: bool = False) -> Any:
    top = build.max(x, axis, keepdims=True)
    shift = fn.where(fn.isinf(top), 0, top)
    total = build.sum(fn.exp(x - shift), axis, keepdims)
    return fn.log(total) + shift.reshape(total.dims)


@op
def cumsum(x: Tensor, axis: int | None = None) -> Any:
    return build.scan(tensor(x).reshape(-1) if axis is None else x, axis or 0)


@op
def sampling_id(probabilities: Tensor, uniform: Tensor) -> Any:
    """For each row, the first position whose running sum exceeds that row's `uniform`, or else the last.

    With `uniform` drawn from [0, 1), this draws from rows that add up to 1.
    """
    passed = build.scan(probabilities, -1) <= tensor(uniform)[..., None]
    return fn.minimum(build.sum(passed, -1), tensor(probabilities).dims[-1] - 1)


@op
def cumprod(x: Tensor, axis: int | None = None) -> Any:
    return build.scan(tensor(x).reshape(-1) if axis is None else x, axis or 0, "prod")
