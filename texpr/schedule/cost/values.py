"""Evaluates indices and registers for many samples at once.

A value is an array with a row for each sample and a column for each lane. An axis along which it does not vary has
length 1. A value that depends on the contents of a tensor is an `Unknown`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from texpr.codegen.loop import Argument, Assign, Reg
from texpr.ir import primitives
from texpr.ir.dtypes import BOOL, Array
from texpr.ir.expr import Const
from texpr.ir.index import Atom, Call, Index, Var

Integers: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.floating[Any]]
_FAR = float(1 << 40)  # no bound goes beyond this, so that products of bounds stay finite


class Unknown(NamedTuple):
    """A value that comes from data. Its bounds decide loops and conditions, and its guess stands in addresses."""

    low: Array
    high: Array
    guess: Array


Value: TypeAlias = Array | Unknown


def constant(value: Any, dtype: Any = np.int64) -> Array:
    return np.array(value, dtype, ndmin=2)


def lowest(value: Value) -> Array:
    return value.low.astype(np.int64) if isinstance(value, Unknown) else value


def highest(value: Value) -> Array:
    return value.high.astype(np.int64) if isinstance(value, Unknown) else value


def guessed(value: Value) -> Array:
    return value.guess if isinstance(value, Unknown) else value


def from_data(key: Array, bound: Array) -> Unknown:
    """Returns a value from 0 to `bound`. Equal keys give equal guesses, and other keys give guesses far apart."""
    return Unknown(constant(0, float), bound.astype(float), (key * 0x9E3779B1 >> 7) & 0xFFFFF)


def _unknown(value: Value) -> Unknown:
    if isinstance(value, Unknown):
        return value
    exact = (value.astype(float) if value.dtype.kind in "biu" else np.nan_to_num(value.astype(float))).clip(-_FAR, _FAR)
    return Unknown(exact, exact, exact.astype(np.int64))


def _divided(a: Array, b: Array) -> Array:
    return np.where(b == 0, 0, a // b) if a.dtype.kind == "f" else a // b


def _remainder(a: Array, b: Array) -> Array:
    """NumPy divides by one number much faster than it takes a remainder."""
    return a - a // b * b if b.size == 1 and b.item() else a % b


_INDEX_OPS: dict[str, Callable[[Array, Array], Array]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum},
    **dict.fromkeys(("//", "floordiv", "index_div"), _divided),
    **dict.fromkeys(("%", "mod", "index_mod"), _remainder),
}


def _ends(value: Unknown) -> tuple[Array, ...]:
    return (value.low,) if value.low is value.high else (value.low, value.high)


def _arithmetic(op: str, a: Value, b: Value) -> Value:
    function = _INDEX_OPS[op]
    if not isinstance(a, Unknown) and not isinstance(b, Unknown):
        return function(a, b)
    a, b = _unknown(a), _unknown(b)
    if function is _remainder:
        return Unknown(constant(0, float), np.maximum(b.high - 1, 0), function(a.guess, b.guess))
    if op in ("add", "min", "max"):  # each grows with both operands
        low, high = function(a.low, b.low), function(a.high, b.high)
    else:
        corners = [function(x, y) for x in _ends(a) for y in _ends(b)]
        low, high = (functools.reduce(extreme, corners) for extreme in (np.minimum, np.maximum))
    # A clamp keeps valid data as it is, so it must not pull different guesses together.
    guess = a.guess + b.guess if op in ("min", "max") else function(a.guess, b.guess)
    return Unknown(low.clip(-_FAR, _FAR, out=low), high.clip(-_FAR, _FAR, out=high), guess)


def _compared(op: str, a: Unknown, b: Unknown) -> tuple[Array, Array]:
    """Returns where a comparison of integers must hold, and where it may."""
    if op in ("lt", "le"):
        holds = np.less if op == "lt" else np.less_equal
        return holds(a.high, b.low), holds(a.low, b.high)
    must, may = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
    return (must, may) if op == "eq" else (~may, ~must)


def _on_data(step: Assign, args: Sequence[Value], bound: Array) -> Value:
    """Applies a primitive of which some operand is unknown."""
    op, dtype, parts = step.op, step.result.dtype, [_unknown(arg) for arg in args]
    a, b, key = parts[0], parts[-1], sum((part.guess for part in parts), constant(0))
    is_exact = not any(not isinstance(arg, Index) and arg.dtype.is_float for arg in (*step.args, step.result))
    if is_exact and op == "select":
        # The guess follows the arm that holds data, as the check of a valid subscript does.
        kept = b if isinstance(args[2], Unknown) or not isinstance(args[1], Unknown) else parts[1]
        yes = parts[1]
        low = np.minimum(np.where(a.high > 0, yes.low, _FAR), np.where(a.low > 0, _FAR, b.low))
        high = np.maximum(np.where(a.high > 0, yes.high, -_FAR), np.where(a.low > 0, -_FAR, b.high))
        return Unknown(low, high, kept.guess)
    if is_exact and op in primitives.COMPARISONS:
        must, may = _compared(op, a, b)
        return Unknown(must.astype(float), may.astype(float), key)
    if dtype is BOOL and op in ("and", "or"):
        return _arithmetic("min" if op == "and" else "max", a, b)
    if dtype is BOOL:
        return Unknown(1 - a.high, 1 - a.low, key) if op == "not" else from_data(key, constant(1))
    if is_exact and op in _INDEX_OPS:
        return _arithmetic(op, a, b)
    return a if is_exact and op == "cast" else from_data(key, bound)


class Scope:
    """The values of variables and registers. A nested scope takes some of its parent's rows, once it needs them."""

    def __init__(self, values: dict[Var | Reg, Value], parent: "Scope | None" = None, rows: Integers | None = None):
        self._values, self._parent, self._rows = values, parent, rows
        self._calls: dict[Call, Value] = {}

    def __getitem__(self, name: Var | Reg) -> Value:
        if (value := self._values.get(name)) is None:
            assert self._parent is not None, f"{name} has no value"
            value = self._parent[name]
            if self._rows is not None:
                rows = self._rows
                value = Unknown(*(take(x, rows) for x in value)) if isinstance(value, Unknown) else take(value, rows)
            self._values[name] = value
        return value

    def __setitem__(self, name: Var | Reg, value: Value) -> None:
        if name in self._values:
            self._calls.clear()
        self._values[name] = value

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            return self[atom]
        assert isinstance(atom, Call), "an index of the loop IR reads no data"
        if (value := self._calls.get(atom)) is None:
            value = self._calls[atom] = _arithmetic(atom.op, self.index(atom.a), self.index(atom.b))
        return value

    def index(self, x: Index) -> Value:
        if x.atom is not None:
            return self._atom(x.atom)
        terms = []
        for monomial, coefficient in x.terms:
            factors = [
                *map(self._atom, monomial),
                *([constant(coefficient)] if coefficient != 1 or not monomial else []),
            ]
            terms.append(_combined("mul", factors))
        return _combined("add", terms) if terms else constant(0)

    def operand(self, operand: Argument) -> Value:
        if isinstance(operand, Index):
            return self.index(operand)
        if isinstance(operand, Const):
            return constant(operand.value, operand.dtype.numpy)
        assert isinstance(operand, Reg), f"{operand} has no value"
        return self[operand]

    def computed(self, step: Assign, bound: Array) -> Value:
        """Returns the result of an instruction. `bound` is the largest value that data is taken to hold."""
        op, args = step.op, [self.operand(arg) for arg in step.args]
        if op in ("copy", "splat"):
            return args[0]
        if op == "iota":
            return constant(np.arange(step.result.lanes), step.result.dtype.numpy)
        if op == "any":
            return np.asarray(highest(args[0]).any(axis=1, keepdims=True))
        known = [arg for arg in args if not isinstance(arg, Unknown)]
        if len(known) < len(args):
            return _on_data(step, args, bound)
        if op in ("index_div", "index_mod"):
            return _arithmetic(op, *known)
        if op in primitives.EXACT or op in primitives.MATH or op in ("cast", "bitcast"):
            return primitives.apply(op, known, step.result.dtype)
        return from_data(constant(0), bound)


def take(value: Array, rows: Integers) -> Array:
    return value if len(value) == 1 else value.take(rows, axis=0)


def _combined(op: str, values: list[Value]) -> Value:
    """Adds or multiplies values, the smallest arrays first, so that few operations run over every lane."""
    values.sort(key=lambda value: guessed(value).size)
    total = values[0]
    for value in values[1:]:
        total = _arithmetic(op, total, value)
    return total
