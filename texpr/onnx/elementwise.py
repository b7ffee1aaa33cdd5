"""Converters for elementwise operators."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from texpr import ops
from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar, apply
from texpr.dsl.tensor import bitcast, define, elementwise
from texpr.errors import InvalidType, Unsupported
from texpr.ir.dtypes import BOOL
from texpr.onnx.node import ANY_DOMAIN, Node, converts
from texpr.onnx.values import element_type
from texpr.ops.quantization import LARGEST_FLOATS
from texpr.ops.reductions import precise_log


def divide(a: Scalar, b: Scalar) -> Any:
    """ONNX divides integers toward zero."""
    return a / b if a.dtype.is_float else a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": divide},
    **{"Sum": operator.add, "Mean": operator.add, "Max": fn.maximum, "Min": fn.minimum},
    **{"And": operator.and_, "Or": operator.or_, "Xor": operator.xor},
    **{"BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor},
    **{"Equal": operator.eq, "Less": operator.lt, "Greater": operator.gt},
    **{"LessOrEqual": operator.le, "GreaterOrEqual": operator.ge},
    "PRelu": lambda x, slope: apply("select", x < 0, x * slope, x),
}


@converts(*_BINARY)
def _binary(node: Node) -> Any:
    operands = node.tensors()
    if node.op_type not in ("Sum", "Mean", "Max", "Min"):
        operands = [operands[0], node.tensor(1)]
    result = functools.reduce(lambda a, b: elementwise(node.op_type, _BINARY[node.op_type], [a, b]), operands)
    return result / len(operands) if node.op_type == "Mean" else result


@converts("Mod")
def _mod(node: Node) -> Any:
    return node.choice("fmod", 0, {0: operator.mod, 1: fn.fmod})(*node.tensors())


@converts("BitShift")
def _shift(node: Node) -> Any:
    return node.choice("direction", "", {"LEFT": operator.lshift, "RIGHT": operator.rshift})(*node.tensors())


@converts("Pow")
def _pow(node: Node) -> Any:
    def power(base: Scalar, exponent: Scalar) -> Scalar:
        """The result has the type of the base, whatever that of the exponent."""
        if base.dtype.is_float:
            return Scalar(apply("pow", base, exponent.astype(base.dtype.computed)).expr, base.dtype)
        wide = exponent.dtype.is_float
        return apply("pow", base.astype("f64") if wide else base, exponent).astype(base.dtype)

    return elementwise("pow", power, [node.tensor(0), node.tensor(1)])


_SAME = "Abs Ceil Cos Cosh Erf Exp Expm1 Floor Log1p Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh IsNaN"
_UNARY: dict[str, Callable[[Any], Any]] = {
    **{name: fn.BY_NAME[name.lower()] for name in _SAME.split()},
    **{f"A{name}": fn.BY_NAME[f"arc{name}"] for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{"Neg": operator.neg, "Not": operator.invert, "BitwiseNot": operator.invert},
    **{"Relu": ops.relu, "HardSwish": ops.hardswish, "Softplus": ops.softplus, "Mish": ops.mish},
    "Log": precise_log,
    "Softsign": lambda x: x / (1 + fn.abs(x)),
}


@converts(*_UNARY)
def _unary(node: Node) -> Any:
    x = node.tensor(0)
    y = _UNARY[node.op_type](x)
    return y if y.dtype in (x.dtype, BOOL) else y.astype(x.dtype)


@converts("Silu", domain=ANY_DOMAIN)
def _silu(node: Node) -> Any:
    return ops.silu(node.tensor(0))


# Each takes its attributes in order, and they have these defaults.
_TUNED: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "Celu": (lambda x, alpha: fn.where(x < 0, alpha * fn.expm1(x / alpha), x), {"alpha": 1.0}),
    "Elu": (ops.elu, {"alpha": 1.0}),
    "Gelu": (ops.gelu, {"approximate": "none"}),
    "HardSigmoid": (ops.hardsigmoid, {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": (ops.leaky_relu, {"alpha": 0.01}),
    "Selu": (lambda x, a, gamma: gamma * ops.elu(x, a), {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Swish": (lambda x, alpha: x * fn.sigmoid(alpha * x), {"alpha": 1.0}),
    "ThresholdedRelu": (lambda x, alpha: fn.where(x > alpha, x, 0), {"alpha": 1.0}),
}


@converts(*_TUNED)
def _tuned(node: Node) -> Any:
    function, defaults = _TUNED[node.op_type]
    return function(node.tensor(0), *(node.attribute(*item) for item in defaults.items()))


@converts("IsInf")
def _is_inf(node: Node) -> Any:
    x, negative, positive = node.tensor(0), node.attribute("detect_negative", 1), node.attribute("detect_positive", 1)
    return ((x == -math.inf) & bool(negative)) | ((x == math.inf) & bool(positive))


@converts("Clip")
def _clip(node: Node) -> Any:
    if node.opset < 11:
        return fn.clip(node.tensor(0), node.attribute("min", None), node.attribute("max", None))
    return fn.clip(node.tensor(0), node.single(1), node.single(2))


@converts("Where")
def _where(node: Node) -> Any:
    return elementwise("where", functools.partial(apply, "select"), [node.tensor(number) for number in range(3)])


@converts("Cast", "CastLike")
def _cast(node: Node) -> Any:
    dtype = element_type(node.attribute("to")) if node.op_type == "Cast" else node.value(1).dtype
    x = node.tensor(0)
    if dtype in LARGEST_FLOATS and node.attribute("saturate", 1):
        wide = x if x.dtype.is_float and not x.dtype.is_emulated else x.astype("f32")
        return fn.clip(wide, -LARGEST_FLOATS[dtype], LARGEST_FLOATS[dtype]).astype(dtype)
    if dtype.bits < 8 and x.dtype.is_float:  # ONNX leaves a float that is out of range open, and its tests expect 0
        return fn.where((x > dtype.lowest - 1) & (x < dtype.highest + 1), x, 0).astype(dtype)
    return x.astype(dtype)


@converts("BitCast")
def _bit_cast(node: Node) -> Any:
    x, dtype = node.tensor(0), element_type(node.attribute("to"))
    if dtype.bits != x.dtype.bits:
        raise InvalidType(f"{x.dtype} and {dtype} differ in width")
    if not x.dtype.is_float and not dtype.is_float:
        return x.astype(dtype)
    if dtype.size < 4:
        raise Unsupported(f"it cannot take the bits of {x.dtype} as {dtype}: narrow floats are computed wider")
    return bitcast(x, dtype)


@converts("Dropout")
def _dropout(node: Node) -> Any:
    x, _ = node.tensor(0), node.attribute("ratio", None)
    if node.has(2) and node.number(2, "training mode") and (not node.has(1) or node.number(1, "ratio")):
        raise Unsupported("dropout in training mode is random")
    return x, define("mask", x.dims, lambda _: True).astype(BOOL if node.opset >= 10 else x.dtype)
