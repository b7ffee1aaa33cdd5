"""The elementwise functions of formulas, as operators that also take arrays."""

import operator
from collections.abc import Callable
from typing import Any

from texpr.dsl import functions as fn
from texpr.dsl.tensor import tensor
from texpr.operator import Op, op


def named(name: str, summary: str, function: Callable[..., Any]) -> Op:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return op(function)


def _operand(x: Any) -> Any:
    """Python's operators would take a list for a sequence."""
    return tensor(x) if isinstance(x, list | tuple) else x


def _unary(name: str) -> Op:
    function: Any = operator.neg if name == "negative" else fn.BY_NAME[name]
    return named(name, f"Elementwise {name}.", lambda x: function(_operand(x)))


def _binary(name: str) -> Op:
    arithmetic = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
    function: Any = arithmetic.get(name) or fn.BY_NAME[name]
    return named(name, f"Elementwise {name}, with broadcasting.", lambda x, y: function(_operand(x), _operand(y)))


abs, negative, sign, floor, ceil, round = map(_unary, ("abs", "negative", "sign", "floor", "ceil", "round"))
exp, log, sqrt, rsqrt, sin, cos = map(_unary, ("exp", "log", "sqrt", "rsqrt", "sin", "cos"))
tanh, erf, sigmoid = map(_unary, ("tanh", "erf", "sigmoid"))
add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
power, maximum, minimum = map(_binary, ("power", "maximum", "minimum"))
where = named("where", "`a` where `condition` holds, else `b`.", lambda condition, a, b: fn.where(condition, a, b))
clip = named("clip", "`x` limited to a range.", lambda x, min=None, max=None: fn.clip(x, min, max))
