"""The bridge between indices and sympy, the language of the shapes that users see.

sympy takes a third of a second to import, so that waits until a symbolic shape is asked for.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from texpr.errors import InvalidType
from texpr.ir import index as ix
from texpr.ir.index import Atom, Call, Index, Var


def is_sympy(value: Any) -> bool:
    return "sympy" in sys.modules and isinstance(value, sys.modules["sympy"].Basic)


@functools.lru_cache(maxsize=4096)
def to_sympy(size: Index) -> Any:
    if size.const is not None:
        return size.const
    import sympy

    def convert(atom: Atom) -> Any:
        if isinstance(atom, Var):
            return sympy.Symbol(atom.name, integer=True, nonnegative=True)
        assert isinstance(atom, Call)
        function = {"//": operator.floordiv, "%": operator.mod, "min": sympy.Min, "max": sympy.Max}[atom.op]
        return function(sympy.S(to_sympy(atom.a)), to_sympy(atom.b))

    return sympy.Add(*(sympy.Mul(c, *map(convert, monomial)) for monomial, c in size.terms))


_FOLDED = {"Add": "add", "Mul": "mul", "Min": "min", "Max": "max", "And": "and", "Or": "or", "Xor": "xor"}
_APPLIED = {
    **{"Mod": "mod", "Not": "not", "Abs": "abs", "Equality": "eq", "Unequality": "ne"},
    **{"StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge"},
    **{"exp": "exp", "log": "log", "Pow": "pow"},
}


def from_sympy(value: Any, apply: Callable[..., Any]) -> Any:
    """Rebuilds a sympy expression from numbers, indices and calls of `apply(primitive, *operands)`."""

    def floored(fraction: Any) -> Any:
        return apply("floordiv", *map(convert, fraction.together().as_numer_denom()))

    def convert(node: Any) -> Any:
        kind = type(node).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(node)
        if node.is_Symbol:
            return ix.index(ix.dim(node.name))
        if node.is_number:
            return int(node) if node.is_Integer else float(node)
        if kind in ("floor", "ceiling"):
            sign = 1 if kind == "floor" else -1
            return apply("mul", floored(sign * node.args[0]), sign)
        if kind == "Mul" and node.is_integer and not node.args[0].is_integer and node.args[0].is_Rational:
            return floored(node)  # sympy drops the floor of a quotient that it knows to be exact
        if kind == "Pow" and not (node.exp.is_Integer and node.exp > 0):
            return apply("pow", apply("mul", convert(node.base), 1.0), convert(node.exp))
        if kind == "Pow":
            return functools.reduce(functools.partial(apply, "mul"), [convert(node.base)] * int(node.exp))
        if kind in _FOLDED:
            return functools.reduce(functools.partial(apply, _FOLDED[kind]), map(convert, node.args))
        if kind in _APPLIED:
            return apply(_APPLIED[kind], *map(convert, node.args))
        raise InvalidType(f"cannot use the sympy expression {node} in a formula")

    return convert(value)
