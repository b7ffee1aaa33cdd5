"""torch's symbolic sizes as indices, and indices as torch's sizes."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.errors import Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import ALL, DType
from texpr.ir.index import Call, Index, Var
from texpr.ir.text import Names

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DTYPES = {getattr(torch, each.long_name): each for each in ALL if each.bits >= 8}
_LIKELY_SIZE = 64  # of a size from data
_FINEST_SCALE = 1024  # a float that is a multiple of one over this scales any size exactly
_ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt")
_OF_SIZES = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min"}
_OF_SIZES |= dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv") | dict.fromkeys(("Mod", "PythonMod"), "mod")
_OF_FLOATS = {"IntTrueDiv": "div", "FloatTrueDiv": "div", "FloatPow": "pow", "OpaqueUnaryFn_sqrt": "sqrt"}


def dtype_from(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise Unsupported(f"texpr has no {str(dtype).removeprefix('torch.')}")
    return _DTYPES[dtype]


def dtype_to(dtype: DType) -> Any:
    return getattr(torch, dtype.long_name)


def evaluated(size: Index, dims: Mapping[Var, Any]) -> Any:
    """Returns the value of a size for dims that may be torch's symbolic integers. It makes no guard."""

    def factor(atom: ix.Atom) -> Any:
        if isinstance(atom, Var):
            return dims[atom]
        assert isinstance(atom, Call)
        a, b = evaluated(atom.a, dims), evaluated(atom.b, dims)
        if atom.op in ("min", "max"):
            return (torch.sym_min if atom.op == "min" else torch.sym_max)(a, b)
        return 0 if isinstance(b, int) and not b else a // b if atom.op == "//" else a % b

    return sum(functools.reduce(operator.mul, map(factor, atoms), scale) for atoms, scale in size.terms)


def _is_size_arithmetic(expr: Any) -> bool:
    kind = type(expr).__name__
    is_power = kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0
    return (kind in _OF_SIZES or kind == "Identity" or is_power) and all(arg.is_integer for arg in expr.args)


def _fraction(expr: Any) -> tuple[Any, Any] | None:
    """Returns a float that is a quotient of two integers as those, if rounding it gives what exact arithmetic would."""
    kind, (scale, rest) = type(expr).__name__, expr.as_coeff_Mul()
    if kind == "IntTrueDiv":
        return expr.args[0], expr.args[1]
    if type(rest).__name__ != "ToFloat" or (ratio := sympy.Rational(scale)).q > _FINEST_SCALE:
        return None
    return ratio.p * rest.args[0], sympy.Integer(ratio.q)


def _name_of(expr: Any, env: Any) -> str:
    """Returns the name that a user has given a size in `torch.export.Dim`, or else torch's own."""
    given = (env.source_name_to_debug_name.get(source.name, "") for source in env.var_to_sources.get(expr, ()))
    return next((name for name in given if name.isidentifier()), str(expr) if expr.is_Symbol else "size")


class Symbols:
    """The dims that stand for torch's symbols in one graph.

    An integer that the index algebra cannot say, such as the root of a size, becomes a dim of its own.
    """

    def __init__(self, values: Mapping[Var, Index] | None = None) -> None:
        self.values = values or {}  # what stands for some dims, if the program is traced for other sizes
        self.meanings: dict[Var, Any] = {}  # the sympy expression of each dim
        self.ranges: dict[Var, tuple[int, int | None]] = {}
        self.likely: dict[Var, int] = {}
        self._indices: dict[Any, Index] = {}
        self._names = Names()

    def index(self, size: Any) -> Index:
        if not isinstance(size, torch.SymInt):
            return ix.index(size)
        return self._index(size.node.expr, size.node.shape_env)

    def shape(self, sizes: Any) -> tuple[Index, ...]:
        return tuple(map(self.index, sizes))

    def hint(self, size: Index) -> int:
        """Returns the value that a size had when torch traced the graph."""
        return ix.evaluate(size, self.likely)

    def least(self, size: Index) -> int:
        """Returns the value of a size where each dim is as small as torch allows."""
        return ix.evaluate(size, {dim: least for dim, (least, _) in self.ranges.items()})

    def _index(self, expr: Any, env: Any) -> Index:
        if expr not in self._indices:
            if expr.is_Integer:
                self._indices[expr] = ix.index(int(expr))
            elif _is_size_arithmetic(expr):
                self._indices[expr] = self._combined(type(expr).__name__, [self._index(x, env) for x in expr.args])
            else:
                self._indices[expr] = self._rounded(expr, env) or self._unknown(expr, env)
        return self._indices[expr]

    @staticmethod
    def _combined(kind: str, parts: list[Index]) -> Index:
        if kind not in _OF_SIZES:
            return parts[0] if kind == "Identity" else ix.product([parts[0]] * (parts[1].const or 0))
        extremes = {"min": ix.minimum, "max": ix.maximum}
        result: Index = functools.reduce(extremes.get(_OF_SIZES[kind]) or getattr(operator, _OF_SIZES[kind]), parts)
        return result

    def _rounded(self, expr: Any, env: Any) -> Index | None:
        """Returns a size that Python has computed through a float, such as `int(n * 1.5)` or `math.ceil(n / 2)`."""
        if type(expr).__name__ not in _ROUNDINGS or (fraction := _fraction(expr.args[0])) is None:
            return None
        above, below = (self._index(part, env) for part in fraction)
        if not ix.nonneg(above) or not ix.nonneg(below):
            return None
        return ix.ceildiv(above, below) if type(expr).__name__ == "CeilToInt" else above // below

    def _unknown(self, expr: Any, env: Any) -> Index:
        """A dim is never negative, so an integer that may be is the difference of two."""
        bounds = env.bound_sympy(expr)
        if bounds.lower >= 0:
            return self._dim(expr, env, int(bounds.lower), int(bounds.upper) if bounds.upper < 1 << 31 else None)
        return self._dim(sympy.Max(expr, 0), env, 0, None) - self._dim(sympy.Max(-expr, 0), env, 0, None)

    def _dim(self, expr: Any, env: Any, least: int, most: int | None) -> Index:
        dim = ix.dim(self._names.fresh(_name_of(expr, env)))
        self.meanings[dim] = expr
        self.ranges[dim] = least, most
        hint = expr.xreplace(env.backed_var_to_val)
        self.likely[dim] = int(hint) if hint.is_number else _LIKELY_SIZE
        return self.values.get(dim, ix.index(dim))

    def number(self, value: Any) -> Index | Scalar:
        """Returns a symbolic argument of an operator as a size, or as a weak float that follows from sizes."""
        return (
            self.index(value) if isinstance(value, torch.SymInt) else self._float(value.node.expr, value.node.shape_env)
        )

    def _float(self, expr: Any, env: Any) -> Scalar:
        kind = type(expr).__name__
        if expr.is_integer or expr.is_Number:
            return scalar(self._index(expr, env) if expr.is_integer else float(expr))
        if kind == "ToFloat":
            return apply("mul", self._float(expr.args[0], env), 1.0)
        if (name := _OF_FLOATS.get(kind) or _OF_SIZES.get(kind)) is None:
            raise Unsupported(f"the number {expr} does not follow from sizes")
        first, *others = (self._float(arg, env) for arg in expr.args)
        return functools.reduce(functools.partial(apply, name), others, first) if others else apply(name, first)
