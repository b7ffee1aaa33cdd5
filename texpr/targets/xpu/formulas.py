"""Functions of f32 as straight-line arithmetic, each of which is printed once, as a helper.

The chips have no vector division, root or exponential, and the accuracy of their scalar functions is not documented.
Scalar code uses the same formulas as vector code, so that two copies of one value agree.
"""

import math
from collections.abc import Callable

from texpr.codegen import rare_math, vecmath
from texpr.codegen.expand import Expander
from texpr.codegen.quotients import corrected_quotient, remainder
from texpr.codegen.vecmath import Value, select
from texpr.ir import expr as ex
from texpr.ir import primitives
from texpr.ir.dtypes import F32, I32, U32
from texpr.ir.expr import Apply, Const, Expr
from texpr.targets.xpu.pairs import Pair

_SIGN = -(1 << 31)
_WHOLE = 2.0**23  # from here on every float is an integer


def _number(value: float) -> Value:
    return Value(ex.const(value, F32))


def _reciprocal(b: Value) -> Value:
    """Subtracting the bits from a constant is right to 13%, and each step of Newton's method squares the error."""
    r = (Value(ex.const(0x7EF311C7, I32)) - b.view(I32)).view(F32)
    for _ in range(3):
        r = r * (-b).op("fma", r, 2)
    return r


def _ratio(a: Value, b: Value) -> Value:
    """`a / b` for ordinary numbers."""
    r = b.op("reciprocal")
    return remainder(a, a * r, b).op("fma", r, a * r)


def _leveller(b: Value) -> Value:
    """A power of two that takes a divisor to where its reciprocal is a normal number."""
    return select(abs(b) < 2.0**-64, 2.0**64, select(abs(b) > 2.0**64, 2.0**-64, 1))


def _div(a: Value, b: Value) -> Value:
    scale = b.op("leveller")
    b = b * scale
    is_special = b.op("eq", 0) | abs(b).op("eq", math.inf)
    r = select(is_special, (b.view(I32) ^ 0x7F800000).view(F32), b.op("reciprocal"))
    return (a * scale).op("corrected", b, r)


def divided_by_scalar(top: Expr, bottom: Expr, exact: bool) -> Expr:
    scale = _leveller(Value(bottom)) if isinstance(bottom, Const) else Value(bottom).op("leveller")
    a, b = Value(top) * scale, Value(bottom) * scale
    return (a.op("corrected", b, _number(1) / b) if exact else a * (_number(1) / b)).expr


def _sqrt(x: Value) -> Value:
    tiny, huge = x < 2.0**-64, x > 2.0**64
    y = x * select(tiny, 2.0**64, select(huge, 2.0**-64, 1))
    r = (Value(ex.const(0x5F375A86, I32)) - (y.view(I32) >> 1)).view(F32)
    for _ in range(3):
        r = r * (y * -0.5 * r).op("fma", r, 1.5)
    root = remainder(y, y * r, y * r).op("fma", r * 0.5, y * r) * select(tiny, 2.0**-32, select(huge, 2.0**32, 1))
    return select((x > 0) & (x < math.inf), root, select(x < 0, math.nan, x))


def _round(x: Value) -> Value:
    """The sum has no bits for a fraction, and the adder rounds ties to even."""
    return select(abs(x) < _WHOLE, ((abs(x) + _WHOLE) - _WHOLE).op("copysign", x), x)


def _floor(x: Value) -> Value:
    nearest = x.op("round")
    return select(x < nearest, nearest - 1, nearest)


def _from_int(x: Value) -> Value:
    """Each half becomes a float in the low bits of 2^23, so only their sum rounds."""
    high, low = (((half + 0x4B400000).view(F32) - 1.5 * _WHOLE) for half in (x >> 16, x & 0xFFFF))
    return high.op("fma", 2.0**16, low)


def _whole_part(x: Value) -> Value:
    """Returns the magnitude of a float from 1 to 2^32 as a u32, by shifting its mantissa into place."""
    bits = x.view(U32)
    count = (Value(ex.const(158, I32)) - ((bits >> 23) & 0xFF).view(I32)).op("max", 0).op("min", 31)
    return ((bits << 8) | 1 << 31).op("shr", count.view(U32))


def _to_int32(x: Value) -> Value:
    size = _whole_part(x).view(I32)
    inside = select(x < 0, -size, size)
    saturated = select(abs(x) < 2.0**31, inside, select(x < 0, I32.lowest, I32.highest, I32))
    return select(_number(1).op("le", abs(x)), saturated, 0, I32)


def _to_uint32(x: Value) -> Value:
    return select(_number(1).op("le", x), select(x < 2.0**32, _whole_part(x), U32.highest, U32), 0, U32)


def _arctan2(y: Value, x: Value) -> Value:
    small, large = abs(x).op("min", abs(y)), abs(x).op("max", abs(y))
    t = select(small.op("eq", large), select(large > 0, 1, 0), small / large)
    folds = t > math.tan(math.pi / 8)
    t = select(folds, (t - 1) / (t + 1), t)
    series = _number(-1 / 19)
    for n in range(17, 1, -2):
        series = series.op("fma", t * t, (-1) ** (n // 2) / n)
    angle = (t * t * t).op("fma", series, t) + select(folds, math.pi / 4, 0)
    angle = select(abs(x) < abs(y), _number(math.pi / 2) - angle, angle)
    return select(x.view(I32) < 0, _number(math.pi) - angle, angle).op("copysign", y)


def _cosine_of_arcsine(x: Value) -> Value:
    return ((_number(1) - x) * (x + 1)).op("sqrt")


def _sinh(x: Value) -> Value:
    t, root = abs(x).op("expm1"), (abs(x) * 0.5).op("exp")
    return select(abs(x) < 20, (t + t / (t + 1)) * 0.5, root * 0.5 * root).op("copysign", x)


def _cosh(x: Value) -> Value:
    is_small = abs(x) < 20
    e = select(is_small, abs(x), abs(x) * 0.5).op("exp")
    return select(is_small, (e + _number(1) / e) * 0.5, e * 0.5 * e)


def _pow(x: Value, y: Value) -> Value:
    is_one = y.op("eq", 0) | x.op("eq", 1) | (x.op("eq", -1) & abs(y).op("eq", math.inf))
    size = (y * abs(x).op("log2")).op("exp2")
    is_whole = y.op("round").op("eq", y)
    signed = select(is_whole & (y * 0.5).op("round").op("ne", y * 0.5), size.op("copysign", x), size)
    signed = select(x.op("eq", -1), _number(1).op("copysign", signed), signed)
    return select(is_one, 1, select((x < 0) & (x > -math.inf) & is_whole.op("not"), math.nan, signed))


def _shared(name: str, plain_divisor: bool = False) -> Callable[[Value], Value]:
    def formula(x: Value) -> Value:
        result = vecmath.expand(name, [x.expr])
        assert result is not None
        result = result.args[2] if isinstance(result, Apply) and result.op == "branch" else result
        rule = Expander([lambda node: ex.op("ratio", *node.args) if node.op == "div" else None])
        return Value(rule.expr(result) if plain_divisor else result)

    return formula


FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: _shared(name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: _shared(name, plain_divisor=True) for name in ("sigmoid", "tanh", "erf")},
    **{f"near_{name}": _shared(name) for name in ("sin", "cos")},
    **{"div": _div, "ratio": _ratio, "reciprocal": _reciprocal, "leveller": _leveller, "corrected": corrected_quotient},
    **{"sqrt": _sqrt, "pow": _pow, "round": _round, "floor": _floor},
    **{"sinh": _sinh, "cosh": _cosh},
    **{name: rare_math.FORMULAS[name] for name in ("cbrt", "hypot", "arcsinh", "arccosh", "arctanh")},
    "arctan2": _arctan2,
    "arctan": lambda x: x.op("arctan2", 1),
    "arcsin": lambda x: x.op("arctan2", _cosine_of_arcsine(x)),
    "arccos": lambda x: _cosine_of_arcsine(x).op("arctan2", x),
    "ceil": lambda x: -(-x).op("floor"),
    "trunc": lambda x: abs(x).op("floor").op("copysign", x),
    "abs": lambda x: (x.view(I32) & ~_SIGN).view(F32),
    "copysign": lambda x, y: ((x.view(I32) & ~_SIGN) | (y.view(I32) & _SIGN)).view(F32),
    **{"from_int32": _from_int, "from_uint32": _from_int, "to_int32": _to_int32, "to_uint32": _to_uint32},
    "from_pair": lambda high, low: Pair(high.view(U32), low.view(U32)).to_float(),
}


def by_other_functions(node: Apply) -> Expr | None:
    x = Value(node.args[0])
    if node.op == "tan":
        return (x.op("sin") / x.op("cos")).expr
    return (_number(1) / x.op("sqrt")).expr if node.op == "rsqrt" else None


def cost(op: str) -> int:
    return 0 if op in ("cast", "bitcast") else 12 if op in ("div", "sqrt", "corrected") else primitives.cost(op)
