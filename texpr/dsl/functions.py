"""Elementwise functions, under NumPy's names. Each takes scalars in a formula, or whole tensors."""

import math
from collections.abc import Callable
from typing import Any

from texpr.dsl import trace
from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.dsl.tensor import Tensor, elementwise
from texpr.errors import InvalidType


def _function(name: str, arity: int, formula: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        if len(operands) != arity:
            raise InvalidType(f"tx.{name} takes {arity} operands, not {len(operands)}")
        return elementwise(name, formula, operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise {name}, of scalars in a formula or of whole tensors."
    return function


def _primitive(name: str, arity: int = 1, op: str | None = None) -> Callable[..., Any]:
    return _function(name, arity, lambda *operands: apply(op or name, *operands))


def _sign(x: Scalar) -> Scalar:
    return apply("select", x > 0, 1, apply("select", x < 0, -1 if x.dtype.computed.kind in "fi" else 0, x))


exp, exp2, expm1, sqrt, rsqrt, cbrt = map(_primitive, ("exp", "exp2", "expm1", "sqrt", "rsqrt", "cbrt"))
log, log2, log10, log1p = map(_primitive, ("log", "log2", "log10", "log1p"))
sin, cos, tan, sinh, cosh, tanh = map(_primitive, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
arcsin, arccos, arctan = map(_primitive, ("arcsin", "arccos", "arctan"))
arcsinh, arccosh, arctanh = map(_primitive, ("arcsinh", "arccosh", "arctanh"))
erf, sigmoid, abs = map(_primitive, ("erf", "sigmoid", "abs"))
floor, ceil, round, trunc = map(_primitive, ("floor", "ceil", "round", "trunc"))
arctan2, hypot, copysign, fmod = (_primitive(name, 2) for name in ("arctan2", "hypot", "copysign", "fmod"))
maximum, minimum = _primitive("maximum", 2, "max"), _primitive("minimum", 2, "min")
power, rint = _primitive("power", 2, "pow"), _primitive("rint", 1, "round")
sign = _function("sign", 1, _sign)
square = _function("square", 1, lambda x: x * x)
reciprocal = _function("reciprocal", 1, lambda x: 1 / x)
isnan = _function("isnan", 1, lambda x: x != x)
isinf = _function("isinf", 1, lambda x: apply("abs", x) == math.inf)
isfinite = _function("isfinite", 1, lambda x: apply("abs", x) < math.inf)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` holds, otherwise `b`. A read in the arm that is not chosen may be out of range."""
    whole = any(isinstance(operand, Tensor) and operand.ndim for operand in (condition, a, b))
    name = "select" if whole else "branch"
    return elementwise("where", lambda *operands: apply(name, *operands), [condition, a, b])


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x` limited to a range. Either end may be None."""
    if trace.current().is_differentiated:  # at either end, the whole gradient goes to `x`
        x = x if low is None else where((x < low) | isnan(low), low, x)
        return x if high is None else where((x > high) | isnan(high), high, x)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def cast(x: Any, dtype: Any) -> Any:
    """`x` converted to `dtype`. A float becomes an integer by truncation, saturating, with NaN giving 0."""
    return x.astype(dtype) if isinstance(x, Tensor) else elementwise("cast", lambda v: scalar(v).astype(dtype), [x])


BY_NAME: dict[str, Callable[..., Any]] = {
    name: value
    for name, value in dict(globals()).items()
    if name[0] != "_" and getattr(value, "__module__", None) == __name__
}
