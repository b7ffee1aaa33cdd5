"""ATen's elementwise operators, conversions and constructors."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from texpr import ops
from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.dsl.tensor import Tensor, bitcast
from texpr.errors import Unsupported
from texpr.ir.dtypes import BOOL, F64, DType
from texpr.torch.aten.table import Call, converts, element
from texpr.torch.sizes import dtype_from


def _as(value: Any, dtype: DType) -> Any:
    """Promotes an operand. A number stays weak if that leaves it the same value."""
    if not isinstance(value, Scalar) or value.dtype is dtype:
        return value
    return value if value.weak and (dtype.is_float or dtype.is_int) and value.dtype is not BOOL else value.astype(dtype)


def _choose(condition: Any, a: Any, b: Any) -> Scalar:
    return apply("select", condition, a, b)


def _arithmetic(names: str, formula: Callable[..., Any]) -> None:
    """Registers a formula whose operands are first promoted to the type that the result is computed in."""

    @converts(names)
    def convert(call: Call, *operands: Any, **options: Any) -> Tensor:
        def promoted(*values: Any) -> Any:
            given = [_as(value, call.dtype.computed) for value in values]
            return formula(*given[: len(operands)], **dict(zip(options, given[len(operands) :])))

        return call.map(promoted, *operands, *options.values())


def _scaled(x: Scalar, alpha: Any) -> Scalar:
    return x if alpha is None else x * alpha


def _divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return fn.trunc(a / b) if a.dtype.is_float or b.dtype.is_float else apply("quotient", a, b)
    return a / b if rounding_mode is None else a // b


def _power(base: Scalar, exponent: Scalar) -> Any:
    return fn.rsqrt(base) if getattr(exponent.expr, "value", None) == -0.5 else base**exponent


def _gelu(x: Scalar, approximate: str = "none") -> Any:
    return ops.gelu(x, approximate)


def _gelu_backward(g: Scalar, x: Scalar, approximate: str = "none") -> Any:
    if approximate == "tanh":
        share = fn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
        return g * (share + x * share * (1 - share) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x * x))
    return g * (0.5 * (1 + fn.erf(x * math.sqrt(0.5))) + x * fn.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)


def _silu_backward(g: Scalar, x: Scalar) -> Any:
    share = fn.sigmoid(x)
    return g * share * (1 + x * (1 - share))


_SAME_NAME = """abs ceil copysign cos cosh erf exp exp2 expm1 floor fmod hypot log log10 log1p log2 maximum minimum
reciprocal rsqrt sigmoid sin sinh sqrt tan tanh trunc"""
for _name in _SAME_NAME.split():
    _arithmetic(_name, fn.BY_NAME[_name])
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2"):
    _arithmetic(f"a{_name}", fn.BY_NAME[f"arc{_name}"])

_FORMULAS: dict[str, Callable[..., Any]] = {
    "add.Tensor add.Scalar": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=None: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=None: b - _scaled(a, alpha),
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": _power,
    "neg": operator.neg,
    "round.default": fn.round,
    "sign sgn": lambda x: _choose(x > 0, 1, _choose(x < 0, -1, 0)).astype(x.dtype),
    "clamp": lambda x, min=None, max=None: fn.clip(x, min, max),
    "clamp_min": fn.maximum,
    "clamp_max": fn.minimum,
    "fmax": lambda a, b: _choose((a < b) | (a != a), b, a),
    "fmin": lambda a, b: _choose((b < a) | (a != a), b, a),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__": operator.lshift,
    "bitwise_right_shift __rshift__": operator.rshift,
    "prims::fma": lambda a, b, c: a * b + c,
    "relu": lambda x: fn.maximum(x, 0),
    "silu": lambda x: x * fn.sigmoid(x),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu_backward": _silu_backward,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "threshold_backward": lambda g, x, threshold: _choose(x <= threshold, 0, g),
}
for _names, _formula in _FORMULAS.items():
    _arithmetic(_names, _formula)


def _comparison(name: str) -> None:
    @converts(f"{name}.Tensor {name}.Scalar")
    def convert(call: Call, a: Any, b: Any) -> Tensor:
        given = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in call.node.args)
        numbers = {torch.SymInt: 0, torch.SymFloat: 0.0}
        dtype = dtype_from(torch.result_type(*(numbers.get(type(x), x) for x in given)))
        return call.map(lambda x, y: apply(name, _as(x, dtype), _as(y, dtype)), a, b)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)


def _test(names: str, formula: Callable[..., Any], dtype: DType | None = None) -> None:
    converts(names)(lambda call, *xs: call.map(lambda *v: formula(*(x.astype(dtype) if dtype else x for x in v)), *xs))


_test("logical_and", operator.and_, BOOL)
_test("logical_or", operator.or_, BOOL)
_test("logical_xor", operator.xor, BOOL)
_test("logical_not", operator.invert, BOOL)
_test("isnan.default", fn.isnan)
_test("isinf.default", fn.isinf)


def _converted(value: Scalar, dtype: DType) -> Scalar:
    """Rounds as a cast does. A number that is to be an f64 must not pass through f32."""
    if value.weak and dtype is F64:
        return Scalar(value.to(F64))
    return value if value.dtype is dtype and not value.weak else value.astype(dtype)


@converts("where.self")
def _where(call: Call, condition: Tensor, a: Any, b: Any) -> Tensor:
    return call.map(lambda c, x, y: _choose(c, _converted(x, call.dtype), _converted(y, call.dtype)), condition, a, b)


@converts("masked_fill")
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(call, mask, value, x)


@converts("_to_copy clone alias detach lift_fresh_copy prims::convert_element_type")
def _copy_of(call: Call, x: Tensor, *_: Any, **options: Any) -> Tensor:
    return x if x.dtype is call.dtype else call.map(lambda value: value.astype(call.dtype), x)


@converts("view.dtype")
def _bits(call: Call, x: Tensor, _: Any) -> Any:
    return bitcast(x, call.dtype)


@converts("copy.default fill.Scalar fill.Tensor full_like full.default")
def _filled(call: Call, _: Any, value: Any, *others: Any, **options: Any) -> Tensor:
    return call.map(lambda x: _converted(x, call.dtype), value)


converts("new_full")(lambda call, _, shape, value, **options: _filled(call, shape, value))
converts("scalar_tensor")(lambda call, value, **options: _filled(call, (), value))
converts("ones ones_like new_ones")(lambda call, *_, **options: _filled(call, (), 1))
converts("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided new_empty_strided")(
    lambda call, *_, **options: _filled(call, (), 0)
)


@converts("arange.default arange.start arange.start_step")
def _arange(call: Call, *ends: Any, **options: Any) -> Tensor:
    start, step = ends[0] if len(ends) > 1 else 0, ends[2] if len(ends) > 2 else 1
    return call.define(lambda point: _converted(scalar(point[0]) * step + start, call.dtype))


@converts("prims::iota")
def _iota(call: Call, length: Any, *, start: Any, step: Any, **options: Any) -> Tensor:
    return _arange(call, start, None, step)


@converts("native_dropout")
def _dropout(call: Call, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if not isinstance(p, float | int):
        raise Unsupported("its probability is not fixed")
    p = 0 if train is False else p
    keeps = ops.uniform(call.draw_seed(), call.shape) >= p
    scale = 1 / (1 - p) if p < 1 else 0
    return call.define(lambda point: x.at(point) * element(keeps, point) * scale), keeps
