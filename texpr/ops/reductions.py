"""Reductions and scans."""

from typing import Any

from texpr.dsl import build
from texpr.dsl import functions as fn
from texpr.dsl.tensor import Tensor, tensor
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
def cumprod(x: Tensor, axis: int | None = None) -> Any:
    return build.scan(tensor(x).reshape(-1) if axis is None else x, axis or 0, "prod")
