"""Math primitives on f32 as straight-line arithmetic that vectorizes.

Each is within 4 ulp of the correctly rounded value over all of f32, whether or not fma is fused.
Coefficients are minimax fits (Lawson's reweighted least squares) to the error in the function's
result. They were rounded to f32 one at a time, with the rest fitted again after each.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from texpr.ir import expr as ex
from texpr.ir.dtypes import F32, F64, I32, DType
from texpr.ir.expr import Expr


@dataclass(frozen=True, eq=False)
class Value:
    """An expression with operators. A number beside it takes its dtype."""

    expr: Expr

    def op(self, name: str, *others: "Value | float") -> "Value":
        return Value(ex.op(name, self.expr, *(_lift(other, self.expr.dtype) for other in others)))

    def cast(self, dtype: DType) -> "Value":
        return Value(ex.cast(self.expr, dtype))

    def view(self, dtype: DType) -> "Value":
        return Value(ex.bitcast(self.expr, dtype))

    def __add__(self, other: "Value | float") -> "Value":
        return self.op("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.op("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.op("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.op("div", other)

    def __and__(self, other: "Value | int") -> "Value":
        return self.op("and", other)

    def __or__(self, other: "Value | int") -> "Value":
        return self.op("or", other)

    def __xor__(self, other: "Value | int") -> "Value":
        return self.op("xor", other)

    def __lshift__(self, count: int) -> "Value":
        return self.op("shl", count)

    def __rshift__(self, count: int) -> "Value":
        return self.op("shr", count)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.op("lt", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return Value(_lift(other, self.expr.dtype)) < self

    def __neg__(self) -> "Value":
        return self.op("neg")

    def __abs__(self) -> "Value":
        return self.op("abs")


def _lift(x: Value | float, dtype: DType) -> Expr:
    return x.expr if isinstance(x, Value) else ex.const(x, dtype)


def select(condition: Value, a: Value | float, b: Value | float, dtype: DType = F32) -> Value:
    """`dtype` is that of the arms that are numbers."""
    return Value(ex.op("select", condition.expr, _lift(a, dtype), _lift(b, dtype)))


def _fma(a: Value, b: Value | float, c: Value | float) -> Value:
    return a.op("fma", b, c)


def _clamp(x: Value, low: float, high: float) -> Value:
    return x.op("max", low).op("min", high)


def polynomial(x: Value, *coefficients: float) -> Value:
    """The constant term comes first."""
    result = _fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = _fma(result, x, coefficient)
    return result


# Adding this to a small float rounds it to an integer, which lands in the low bits of the sum.
MAGIC = 1.5 * 2**23
_BIAS = 127
_LN2 = math.log(2)


def _split(constant: float) -> tuple[float, float]:
    """A head whose product with any exponent is exact, even without fma, and the rest."""
    head = round(constant * 2**15) / 2**15
    return head, constant - head


def reduced(x: Value, step: float, bias: int = _BIAS, exact: bool = True) -> tuple[Value, Value]:
    """With x = n * step + r, gives r and the float whose exponent field is n + bias."""
    shifted = _fma(x, 1 / step, MAGIC + bias)
    n = shifted - (MAGIC + bias)
    for part in _split(step) if exact else (step,):
        x = _fma(n, -part, x)
    return x, (shifted.view(I32) << 23).view(F32)


def _exp(x: Value) -> Value:
    # exp(x / 2) is a normal number, so squaring it overflows and underflows correctly. At the lower
    # clamp the scale is exactly 0, which spares masked softmax scores an underflow, slow on Intel.
    r, scale = reduced(_clamp(x, -2 * _BIAS * _LN2, 89), 2 * _LN2)
    root = polynomial(r, 1, 0.5, 0.124999985, 0.020833151, 0.0026042662, 0.0002615208, 2.1595615e-05) * scale
    return root * root


def _exp2(x: Value) -> Value:
    # Squaring would spoil exp2 of an odd integer, so 2^n is applied in two halves.
    x = _clamp(x, -2 * _BIAS, 129)
    shifted = x + (MAGIC + 2 * _BIAS)
    r = x - (shifted - (MAGIC + 2 * _BIAS))
    n = shifted.view(I32)
    half = n >> 1
    power = polynomial(r, 1, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269407)
    return power * (half << 23).view(F32) * ((n - half) << 23).view(F32)


def _expm1(x: Value) -> Value:
    # The scale is 2^(n - 1), since 2^128 is no float. Halving would cost a subnormal its last bit.
    r, scale = reduced(_clamp(x, -20, 89), _LN2, _BIAS - 1)
    tail = polynomial(r, 0.49999997, 0.16666546, 0.041667435, 0.008366258, 0.0013870646)
    return select(abs(x) < 2**-25, x, _fma(_fma(r * r, tail, r), scale, scale - 0.5) * 2)


def _sigmoid(x: Value) -> Value:
    # exp(x) / (exp(x) + 1), where exp(r) = (b + 2 r) / b, so that one divide serves both. Both sides
    # are 2^64 times too large, which keeps them normal. At the lower clamp the scale is exactly 0.
    r, scale = reduced(_clamp(x, -(_BIAS + 64) * _LN2, 20), _LN2, _BIAS + 64)
    b = _fma(_fma(polynomial(r * r, 0.16666618, -0.0027660115), r, -1), r, 2)
    top = _fma(r, 2, b) * scale
    return top / _fma(b, 2.0**64, top)


def _tanh(x: Value) -> Value:
    # With tanh(r) = r / c and h = (2^n - 1) / 2, tanh(x) = (h (c + r) + r) / (h (c + r) + c).
    # That cannot exceed 1, and the flat tail hides the error of a one-step reduction.
    r, scale = reduced(abs(x).op("min", 10), _LN2 / 2, _BIAS - 1, exact=False)
    c = polynomial(r * r, 1, 0.3333325, -0.022133702)
    h, total = scale - 0.5, c + r
    return (_fma(h, total, r) / _fma(h, total, c)).op("copysign", x)


_ERF_CORE = (
    *(-1.9631093e-06, 0.41652697, 0.042718213, 0.07414547, -0.018091602, 0.032596625),
    *(-0.022974538, 0.016122319, -0.007325233, 0.002246077, -0.00039487614, 3.3568536e-05),
)


def _erf(x: Value) -> Value:
    # erf = q / (q + 1), where q = erf / erfc. Unlike a plain rational function, this cannot exceed 1
    # and damps rounding errors in q as it nears 1. q grows like exp(x^2), which two squarings follow
    # in fewer steps than a longer polynomial would. The fit weighs the tail threefold, because
    # 1 + erf(x) cancels there, and a bias of one ulp shows in a model's output.
    a = abs(x).op("min", 4)
    p = polynomial(a, *_ERF_CORE)
    linear = a * (2 / math.sqrt(math.pi))
    root = _fma(_fma(p, p, p), linear, linear)
    q = _fma(root, root, linear)
    return (q / (q + 1)).op("copysign", x)


_ROOT_HALF = 0x3F3504F3  # the bits of sqrt(1/2)
_LOG_TAIL = (-0.4999999, 0.33333945, -0.25001773, 0.19962235, -0.16570395, 0.149165, -0.14307174, 0.08737681)


def _log_parts(x: Value, subnormals: bool = True) -> tuple[Value, Value, Value]:
    """n, f and t such that log(x) = n ln 2 + f + f^2 t. Infinite and NaN results ride on n."""
    bits = x.view(I32)
    if subnormals:
        bits = select(x < 2**-126, (x * 2**23).view(I32) - (23 << 23), bits)
    bits -= _ROOT_HALF
    f = ((bits & 0x7FFFFF) + _ROOT_HALF).view(F32) - 1
    n = select(x < math.inf, (bits >> 23).cast(F32), x)
    n = select(x > 0, n, select(x.op("eq", 0), -math.inf, math.nan))
    return n, f, polynomial(f, *_LOG_TAIL)


def _log(x: Value) -> Value:
    n, f, tail = _log_parts(x)
    return _fma(n, _LN2, _fma(f * f, tail, f))


def _log2(x: Value) -> Value:
    n, f, tail = _log_parts(x)
    return _fma(_fma(f * f, tail, f), 1 / _LN2, n)


def _log10(x: Value) -> Value:
    n, f, tail = _log_parts(x)
    # The head is rounded down, so that both parts take an infinite n the same way.
    head = math.floor(math.log10(2) * 2**15) / 2**15
    return _fma(n, head, _fma(_fma(f * f, tail, f), math.log10(math.e), n * (math.log10(2) - head)))


def _log1p(x: Value) -> Value:
    total = x + 1
    n, f, tail = _log_parts(total, subnormals=False)
    # What the sum rounded away, to first order. The clamps keep it finite at -1 and at infinity.
    near = x.op("min", 2**24)
    lost = (near - ((near + 1) - 1)) / total.op("max", 2**-24)
    return _fma(n, _LN2, _fma(f * f, tail, lost) + f).op("copysign", x)


# Below the limit, the products of n with all but the last part are exact, even without fma.
PI_PARTS = tuple(map(float.fromhex, ("0x1.92p+1", "0x1.fbp-11", "0x1.51p-21", "0x1.0b4612p-33")))
TRIG_LIMIT = 39000


def _sine(name: str, x: Value, n: Value, sign: Value) -> Value:
    """sin(|x| - n pi), flipped by the top bit of `sign`. Large arguments go to libm's `name`."""
    r = abs(x)
    for part in PI_PARTS:
        r = _fma(n, -part, r)
    square = r * r
    tail = polynomial(square, -0.1666666, 0.0083330665, -0.00019809435, 2.6051127e-06)
    # Rounding can carry a peak just past 1.
    near = (_clamp(_fma(r * square, tail, r), -1, 1).view(I32) ^ sign).view(F32)
    return (abs(x) > TRIG_LIMIT).op("branch", x.cast(F64).op(name).cast(F32), near)


def _sin(x: Value) -> Value:
    shifted = _fma(abs(x), 1 / math.pi, MAGIC)
    return _sine("sin", x, shifted - MAGIC, (shifted.view(I32) << 31) ^ (x.view(I32) & -(1 << 31)))


def _cos(x: Value) -> Value:
    # The odd magic number makes the sign that of (-1)^(n + 1).
    shifted = _fma(abs(x), 1 / math.pi, -0.5) + (MAGIC + 1)
    return _sine("cos", x, (shifted - (MAGIC + 1)) + 0.5, shifted.view(I32) << 31)


def _rsqrt(x: Value) -> Value:
    return Value(ex.const(1, F32)) / x.op("sqrt")


_EXPANSIONS: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
    "log": _log,
    "log2": _log2,
    "log10": _log10,
    "log1p": _log1p,
    "sin": _sin,
    "cos": _cos,
    "rsqrt": _rsqrt,
}


def expand(op: str, args: Sequence[Expr]) -> Expr | None:
    """`op` of `args` in simple operations, or None if it is left to libm."""
    if op not in _EXPANSIONS or args[0].dtype is not F32:
        return None
    return _EXPANSIONS[op](Value(args[0])).expr
