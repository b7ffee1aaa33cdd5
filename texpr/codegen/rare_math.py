"""The less common functions of f32 as straight-line arithmetic, which may use the functions of `vecmath`.

Their coefficients are fitted, and their errors bounded, as those there are.
"""

import math
from collections.abc import Callable, Sequence

from texpr.codegen import vecmath
from texpr.codegen.expand import Expander
from texpr.codegen.vecmath import MAGIC, PI_PARTS, TRIG_LIMIT, Value, polynomial, reduced, select
from texpr.ir import expr as ex
from texpr.ir.dtypes import F32, F64, I32, I64
from texpr.ir.expr import Expr

_LN2 = math.log(2)


def _number(value: float) -> Value:
    return Value(ex.const(value, F32))


def _odd(x: Value, square: Value, *coefficients: float) -> Value:
    """Returns x + x^3 p(x^2)."""
    return (x * square).op("fma", polynomial(square, *coefficients), x)


def _tan(x: Value) -> Value:
    shifted = abs(x).op("fma", 2 / math.pi, MAGIC)
    r = abs(x)
    for part in PI_PARTS:
        r = (shifted - MAGIC).op("fma", -part / 2, r)
    t = _odd(r, r * r, 0.33333147, 0.13339071, 0.05338839, 0.024513181, 0.0029846705, 0.009466599)
    near = select((shifted.view(I32) & 1).op("eq", 0), t, _number(-1) / t)
    near = (near.view(I32) ^ (x.view(I32) & -(1 << 31))).view(F32)
    return (abs(x) > TRIG_LIMIT).op("branch", x.cast(F64).op("tan").cast(F32), near)


_ARCTAN = (-0.33333153, 0.19993769, -0.14211023, 0.1066588, -0.075519525, 0.04320879, -0.016366042, 0.0029202201)


def _arctan2(y: Value, x: Value) -> Value:
    small, large = abs(x).op("min", abs(y)), abs(x).op("max", abs(y))
    t = select(small.op("eq", large), select(large > 0, 1, 0), small / large)  # both may be 0, or infinite
    angle = _odd(t, t * t, *_ARCTAN)
    angle = select(abs(x) < abs(y), _number(math.pi / 2) - angle, angle)
    return select(x.view(I32) < 0, _number(math.pi) - angle, angle).op("copysign", y)


def _folded_arcsin(x: Value) -> Value:
    """Returns arcsin |x| up to a half, and beyond that arccos |x| / 2, which is the arcsine of a small number."""
    square = select(abs(x) > 0.5, abs(x).op("fma", -0.5, 0.5), x * x)
    root = select(abs(x) > 0.5, square.op("sqrt"), abs(x))
    return _odd(root, square, 0.16666752, 0.074953094, 0.045469157, 0.024184696, 0.042158525)


def _arcsin(x: Value) -> Value:
    angle = _folded_arcsin(x)
    return select(abs(x) > 0.5, angle.op("fma", -2, math.pi / 2), angle).op("copysign", x)


def _arccos(x: Value) -> Value:
    angle = _folded_arcsin(x)
    outer = select(x < 0, angle.op("fma", -2, math.pi), angle * 2)
    return select(abs(x) > 0.5, outer, _number(math.pi / 2) - angle.op("copysign", x))


def _quarter_exp(x: Value) -> Value:
    """Returns exp |x| / 4, which stays finite for as long as sinh and cosh do."""
    r, scale = reduced(abs(x).op("min", 90), _LN2, 125)
    return polynomial(r, 1, 1, 0.49999994, 0.16666521, 0.041668262, 0.008368682, 0.0013821298) * scale


def _sinh(x: Value) -> Value:
    e, near = _quarter_exp(x), _odd(x, x * x, 0.16666716, 0.008330272, 0.00020373215)
    return select(abs(x) < 1, near, e.op("fma", 2, _number(-0.125) / e)).op("copysign", x)


def _cosh(x: Value) -> Value:
    e = _quarter_exp(x)
    return e.op("fma", 2, _number(0.125) / e)


def _arcsinh(x: Value) -> Value:
    a, is_small = abs(x), abs(x) < 2.0**30
    near = a + a * a / ((a * a + 1).op("sqrt") + 1)
    return (select(is_small, near, a).op("log1p") + select(is_small, 0, _LN2)).op("copysign", x)


def _arccosh(x: Value) -> Value:
    t, is_small = x - 1, x < 2.0**30
    result = select(is_small, t + (t * (t + 2)).op("sqrt"), x).op("log1p") + select(is_small, 0, _LN2)
    return select(x < 1, math.nan, result)


def _arctanh(x: Value) -> Value:
    return ((abs(x) * 2 / (_number(1) - abs(x))).op("log1p") * 0.5).op("copysign", x)


def _cbrt(x: Value) -> Value:
    guess = (abs(x).op("log2") * (1 / 3)).op("exp2")
    root = (abs(x) / (guess * guess) - guess).op("fma", 1 / 3, guess)
    return select((abs(x) > 0) & (abs(x) < math.inf), root.op("copysign", x), x)


def _hypot(x: Value, y: Value) -> Value:
    large = abs(x).op("max", abs(y))
    tiny, huge = large < 2.0**-32, large > 2.0**32
    a, b = (side * select(tiny, 2.0**90, select(huge, 2.0**-90, 1)) for side in (x, y))
    result = a.op("fma", a, b * b).op("sqrt") * select(tiny, 2.0**-90, select(huge, 2.0**90, 1))
    return select(abs(x).op("eq", math.inf) | abs(y).op("eq", math.inf), math.inf, result)


def _fmod(x: Value, y: Value) -> Value:
    """Below the limit, a quotient in f64 cannot round up to an integer, and its product with `y` is exact."""
    a, b = x.cast(F64), y.cast(F64)
    whole = (a / b).op("trunc")
    near = (a - whole * b).cast(F32).op("copysign", x)
    return ((abs(whole) < 2.0**27) & (abs(y) < math.inf)).op("branch", near, a.op("fmod", b).cast(F32))


def _pow(x: Value, y: Value) -> Value:
    """The series are right to about 1e-13, so that a power which is a float comes out exactly."""
    bits = abs(x).cast(F64).view(I64) - 0x3FE6A09E667F3BCD  # those of sqrt(1/2)
    m = ((bits & (1 << 52) - 1) + 0x3FE6A09E667F3BCD).view(F64)
    s, exponent = (m - 1) / (m + 1), (bits >> 52).cast(I32).cast(F64)
    logarithm = s.op("fma", polynomial(s * s, *(2 / _LN2 / n for n in range(1, 17, 2))), exponent)
    power = (select(x.op("eq", 0), -(2.0**200), logarithm, F64) * y.cast(F64)).op("max", -200).op("min", 200)
    shifted = power + (1.5 * 2**52 + 1023)
    r = power - (shifted - (1.5 * 2**52 + 1023))
    size = polynomial(r, *(_LN2**n / math.factorial(n) for n in range(11))) * (shifted.view(I64) << 52).view(F64)
    is_whole = y.op("round").op("eq", y)
    is_odd = is_whole & (y * 0.5).op("round").op("ne", y * 0.5)
    near = select(is_odd, size.cast(F32).op("copysign", x), size.cast(F32))
    is_usual = (abs(x) < math.inf) & (abs(y) < math.inf) & (is_whole | (x < 0).op("not"))
    return is_usual.op("branch", near, x.cast(F64).op("pow", y.cast(F64)).cast(F32))


def _arctan(x: Value) -> Value:
    return _arctan2(x, _number(1))


FORMULAS: dict[str, Callable[..., Value]] = {
    **{"tan": _tan, "arcsin": _arcsin, "arccos": _arccos, "arctan": _arctan, "cbrt": _cbrt},
    **{"sinh": _sinh, "cosh": _cosh, "arcsinh": _arcsinh, "arccosh": _arccosh, "arctanh": _arctanh},
    **{"arctan2": _arctan2, "hypot": _hypot, "fmod": _fmod, "pow": _pow},
}


def expand(op: str, args: Sequence[Expr]) -> Expr | None:
    """Returns any function of f32 in simple operations, but for f64 calls of libm in branches that are seldom taken."""
    if op not in FORMULAS or args[0].dtype is not F32:
        return vecmath.expand(op, args)
    common = Expander([lambda node: vecmath.expand(node.op, node.args)])
    common.done |= zip(args, args)
    return common.expr(FORMULAS[op](*map(Value, args)).expr)
