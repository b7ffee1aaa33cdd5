"""The derivative of each scalar primitive. Where one has a corner, it takes the value that torch gives it."""

import math
from collections.abc import Callable
from typing import Any

from texpr.dsl import functions as fn
from texpr.dsl.scalar import Scalar, apply
from texpr.ir.expr import Apply, Expr

# Takes the gradient of the result, the result and the operands. Returns the gradient of one operand.
Rule = Callable[..., Any]


def choose(condition: Any, a: Any, b: Any) -> Scalar:
    """Evaluates both values, which must be safe, and takes one."""
    return apply("select", condition, a, b)


def _signed(g: Scalar, x: Scalar) -> Scalar:
    return choose(x > 0, g, choose(x < 0, -g, 0))


def _unless_beaten(g: Scalar, is_beaten: Scalar, is_tie: Scalar) -> Scalar:
    return choose(is_beaten, 0, choose(is_tie, g * 0.5, g))


# A rule for each operand, or None for one that the result is piecewise constant in.
RULES: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y) / b),
    "fma": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
    "mod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * fn.round((a - y) / b)),
    "pow": (
        lambda g, y, a, b: choose(b == 0, 0, g * (b * a ** (b - 1))),
        lambda g, y, a, b: choose((a == 0) & (b >= 0), 0, g * (y * fn.log(a))),
    ),
    "max": (lambda g, y, a, b: _unless_beaten(g, a < b, a == b), lambda g, y, a, b: _unless_beaten(g, b < a, a == b)),
    "min": (lambda g, y, a, b: _unless_beaten(g, b < a, a == b), lambda g, y, a, b: _unless_beaten(g, a < b, a == b)),
    "copysign": (lambda g, y, a, b: _signed(_signed(g, a), y), None),
    "arctan2": (lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    "hypot": (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: _signed(g, x),),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "rsqrt": (lambda g, y, x: g * -0.5 * y * y * y,),
    "cbrt": (lambda g, y, x: g / (3 * y * y),),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * math.log(2),),
    "expm1": (lambda g, y, x: g * fn.exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "sin": (lambda g, y, x: g * fn.cos(x),),
    "cos": (lambda g, y, x: -g * fn.sin(x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "arcsin": (lambda g, y, x: g * fn.rsqrt((1 - x) * (1 + x)),),
    "arccos": (lambda g, y, x: -g * fn.rsqrt((1 - x) * (1 + x)),),
    "arctan": (lambda g, y, x: g / (1 + x * x),),
    "sinh": (lambda g, y, x: g * fn.cosh(x),),
    "cosh": (lambda g, y, x: g * fn.sinh(x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "arcsinh": (lambda g, y, x: g * fn.rsqrt(x * x + 1),),
    "arccosh": (lambda g, y, x: g * fn.rsqrt((x - 1) * (x + 1)),),
    "arctanh": (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi) * fn.exp(-(x * x))),),
    "sigmoid": (lambda g, y, x: g * (y * (1 - y)),),
}


def smooth_operands(node: Apply) -> list[int]:
    """Returns the positions of the operands through which a gradient flows."""
    if node.op in ("select", "branch"):
        return [1, 2]
    if node.op == "cast":
        return [0]
    return [position for position, rule in enumerate(RULES.get(node.op, ())) if rule]


def operand_gradient(node: Apply, position: int, gradient: Expr, result: Expr) -> Expr:
    """Returns the gradient of one operand of a primitive or a cast. `result` has the value of the node."""
    if node.op == "cast":
        return Scalar(gradient, node.args[0].dtype).expr
    rule = RULES[node.op][position]
    assert rule is not None
    value: Scalar = rule(Scalar(gradient), Scalar(result), *map(Scalar, node.args))
    return value.to(gradient.dtype)
