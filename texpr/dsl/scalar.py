"""Scalars in formulas: Python's operators, and the rules that give each result its type."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from texpr.dsl import dims, trace
from texpr.dsl.hints import spelling_of
from texpr.errors import InvalidType, InvalidValue, TexprError
from texpr.ir import expr as ex
from texpr.ir import primitives
from texpr.ir.dtypes import ALL, BOOL, F32, F64, I8, I32, I64, U64, DType, dtype_of, promote
from texpr.ir.expr import Apply, Const, Expr, IndexValue, Load, Reduce
from texpr.ir.index import Atom, Index
from texpr.ir.masked import refuse_masked
from texpr.ir.program import Compute
from texpr.ir.text import show

_FLOAT_ONLY = {*primitives.MATH, "div", "sqrt", "copysign"}
_INT_ONLY = {"and", "or", "xor", "not", "shl", "shr"}
_ROUNDING = {"floor", "ceil", "round", "trunc"}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "and": "and", "or": "or", "xor": "xor"}
_TELL_NEIGHBOURS_APART = {*primitives.COMPARISONS, "floordiv", "mod", "fmod", "min", "max", "select", "branch"}
_OF_ML_DTYPES = {dtype.long_name: dtype for dtype in ALL if not dtype.is_numpys_own}
_MIRRORED = {"gt": "lt", "ge": "le"}


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Value", *others: Any) -> Any:
        return self._apply(name, *others, self) if reflected else self._apply(name, self, *others)

    return method


class Value:
    """What scalars and whole tensors share."""

    __array_ufunc__ = None  # makes NumPy defer to the reflected operators
    __hash__ = object.__hash__

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Some of NumPy's functions only read an attribute, as np.shape does. The others get a message."""
        try:
            return function.__wrapped__(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if isinstance(error, TexprError) and hasattr(self, function.__name__):
                raise
            advice = spelling_of(function.__name__) or "it with tx.compute, or with the functions of tx and tx.ops"
            raise InvalidType(f"np.{function.__name__} cannot take a symbolic tensor; write {advice}") from None

    def _apply(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __invert__, __abs__ = map(_operator, ("neg", "not", "abs"))

    def __pos__(self) -> "Value":
        return self

    def __bool__(self) -> NoReturn:
        raise InvalidType(
            "an expression has no truth value until the op runs: use tx.where(condition, a, b) for `if`, "
            "& | ~ for `and`, `or` and `not`, and tx.maximum or tx.minimum for max and min"
        )


class Scalar(Value):
    """One element. `expr` has the type that `dtype` is computed in.

    A weak scalar (a number, an index or a dim) takes the type of what it meets. Until then a weak
    float is built in f64, so that it loses nothing if it meets an f64.
    """

    def __init__(self, expr: Expr, dtype: DType | None = None, weak: bool = False) -> None:
        self.dtype, self.weak = dtype or expr.dtype, weak
        self.expr = expr if weak else ex.cast(expr, self.dtype.computed)

    def _apply(self, name: str, *operands: Any) -> Any:
        if any(isinstance(operand, Value) and not isinstance(operand, Scalar) for operand in operands):
            return NotImplemented
        return apply(name, *operands)

    def to(self, dtype: DType) -> Expr:
        """Its value in a type that arithmetic runs in."""
        if self.weak and isinstance(self.expr, Const) and self.dtype.is_int and dtype.is_int:
            if not dtype.lowest <= self.expr.value <= dtype.highest:
                raise InvalidValue(f"the number {self.expr.value} does not fit {dtype}")
        if self.weak and self.dtype.is_float and dtype is not F64:
            return ex.cast(_ToF32().expr(self.expr), dtype)
        return ex.cast(self.expr, dtype)

    def settled(self) -> "Scalar":
        """Returns this value with its type fixed, so that it is no longer weak."""
        return Scalar(self.to(self.dtype), self.dtype) if self.weak else self

    def astype(self, dtype: Any) -> "Scalar":
        dtype = dtype_of(dtype)
        source = self.expr if isinstance(self.expr, Const) else self.settled().expr
        return Scalar(ex.cast(source, dtype), dtype)

    def __index__(self) -> NoReturn:
        raise InvalidType(
            f"{self} has no value until the op runs, so Python cannot use it as a number: "
            "use tx functions (tx.sqrt, not math.sqrt), and wrap an array in tx.constant to subscript it"
        )

    def __repr__(self) -> str:
        return show(self.settled().expr)


class _ToF32(ex.Rewriter):
    """Rebuilds the f64 arithmetic of a weak float in f32."""

    def expr(self, root: Expr) -> Expr:
        if root.dtype is not F64:
            return root
        pending = [root]
        while pending:
            node = pending.pop()
            if not isinstance(node, Apply) or node.op == "cast":
                self.done[node] = ex.cast(node.args[0] if isinstance(node, Apply) else node, F32)
            elif waiting := [arg for arg in node.args if arg.dtype is F64 and arg not in self.done]:
                pending += [node, *waiting]
            else:
                self.done[node] = ex.op(node.op, *(self.done.get(arg, arg) for arg in node.args))
        return self.done[root]


def scalar(value: Any) -> Scalar:
    """Anything that may stand in a formula, as a scalar."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, Index | Atom):
        return Scalar(ex.value_of(value), I64, weak=True)
    if isinstance(value, bool | np.bool_):
        return Scalar(ex.const(value, BOOL), BOOL, weak=True)
    if isinstance(value, int | np.integer):
        if not I64.lowest <= int(value) <= U64.highest:
            raise InvalidValue(f"the number {value} does not fit in 64 bits")
        dtype = I64 if int(value) <= I64.highest else U64
        return Scalar(ex.const(value, dtype), dtype, weak=True)
    if isinstance(value, float | np.floating):
        return Scalar(ex.const(value, F64), F32, weak=True)
    if own := _OF_ML_DTYPES.get(type(value).__name__):
        return scalar(float(value) if own.is_float else int(value))
    if dims.is_sympy(value):
        return scalar(dims.from_sympy(value, apply))
    if isinstance(value, Value) and getattr(value, "ndim", None) == 0:
        return scalar(value[()])  # type: ignore[index]
    if isinstance(value, Value):
        raise InvalidType(f"a formula works on one element at a time, but {value!r} has no subscripts")
    if isinstance(value, np.ndarray):
        refuse_masked(value, "an operand")
        if not value.ndim:
            return scalar(value[()])
        raise InvalidType("an array in a formula must be wrapped in tx.constant and given subscripts")
    raise InvalidType(f"expected a number or an expression, not {type(value).__name__}")


def size(value: Any, what: str) -> Index:
    """An integer, a dim or an index expression, as an index."""
    number = scalar(value)
    if not number.dtype.is_int:
        is_mask = what == "a subscript" and number.dtype is BOOL
        hint = "; for x[mask], write tx.ops.compress(mask, x, axis=0)" * is_mask
        raise InvalidType(f"{what} must be an integer, but {number} is {number.dtype}{hint}")
    fitted = apply("min", number, I64.highest) if number.dtype is U64 else number  # must not turn negative
    return ex.index_of(fitted.expr)


def common_type(operands: list[Scalar]) -> DType:
    strong = [operand.dtype for operand in operands if not operand.weak]
    dtype = functools.reduce(promote, strong, BOOL)
    for operand in operands:
        if operand.weak and operand.dtype is not BOOL and not dtype.is_float:
            dtype = operand.dtype if operand.dtype.is_float or dtype is BOOL else dtype
    return dtype


def apply(name: str, *values: Any) -> Scalar:
    """A primitive, "gt" or "ge" on scalars of any types."""
    if name in _MIRRORED:
        return apply(_MIRRORED[name], *reversed(values))
    operands = [scalar(value) for value in values]
    condition = [operands.pop(0).astype(BOOL).expr] if name in ("select", "branch") else []
    dtype, weak = common_type(operands), all(operand.weak for operand in operands)
    if dtype.is_float and dtype.computed is not dtype and name in _TELL_NEIGHBOURS_APART:
        operands = _on_the_grid(name, operands, dtype)
    if name in primitives.COMPARISONS:
        # An index or a large number must not wrap to fit a narrow operand.
        if dtype.is_int and dtype is not U64 and not all(_fits(operand, dtype) for operand in operands):
            dtype = I64
        compared = I8 if dtype is BOOL else dtype.computed
        return Scalar(ex.op(name, *(operand.to(compared) for operand in operands)), BOOL, weak)
    if name in _INT_ONLY and dtype.is_float:
        raise InvalidType(
            f"bitwise {name} needs integers or bools, not {' and '.join(str(o.dtype) for o in operands)}; "
            "a power is **, and comparisons need brackets: (a < b) & (c < d)"
        )
    if not dtype.is_float and (name in _ROUNDING or (name == "abs" and dtype.computed.kind != "i")):
        return operands[0]
    if name in _FLOAT_ONLY and not dtype.is_float:
        dtype = F32
    if dtype is BOOL and not condition and name != "not":
        if name in ("sub", "neg"):
            raise InvalidType("bools cannot be subtracted or negated: use ^ or ~, or tx.cast")
        name, dtype = (_ON_BOOLS[name], BOOL) if name in _ON_BOOLS else (name, I8)
    inner = F64 if weak and dtype.is_float else dtype.computed
    arguments = (operand.to(inner) for operand in operands)
    return Scalar(ex.op(name, *condition, *arguments, facts=trace.current().facts), dtype, weak)


def _on_the_grid(name: str, operands: list[Scalar], dtype: DType) -> list[Scalar]:
    """Rounds a number to the narrow float that it meets, as NumPy does, so that `x == 0.1` holds for an x of 0.1.

    A value that was computed in f32 may lie between the type's values, so a comparison rounds it too. It may also lie
    beyond their range, so beside such a value a number is never rounded to 0 or to infinity.
    """
    if operands[0].weak == operands[1].weak:
        return operands
    number, other = operands if operands[0].weak else reversed(operands)
    compares = name in primitives.COMPARISONS
    is_exact = compares and _holds_only(other.expr, dtype)
    if isinstance(number.expr, Const):
        nearest = ex.const(float(number.expr.value), dtype)
        is_near = abs(nearest.value - number.expr.value) <= abs(number.expr.value) / 128
        if nearest.value == number.expr.value or math.isnan(nearest.value) or not (is_near or is_exact):
            return operands
        rounded = Scalar(nearest)
        other = other.astype(dtype) if compares and not is_exact else other
    elif is_exact and (number.dtype.is_float or all(var.is_dim for var in number.expr.free)):  # an index stays exact
        rounded = number.astype(dtype)
    else:
        return operands
    return [rounded, other] if operands[0].weak else [other, rounded]


def _holds_only(root: Expr, dtype: DType) -> bool:
    """Whether a short search shows that every value of `root` is a value of the narrow float `dtype`."""
    pending = [root]
    for _ in range(64):
        if not pending:
            return True
        node = pending.pop()
        if node.dtype is dtype or (isinstance(node, Const) and ex.const(node.value, dtype).value == node.value):
            continue
        if isinstance(node, Load) and isinstance(node.stage, Compute):
            pending.append(node.stage.body)
        elif isinstance(node, Reduce) and node.combine in ("min", "max"):
            pending.append(node.body)
        elif isinstance(node, Apply) and node.op in ("cast", "neg", "abs", "min", "max", "select", "branch"):
            pending += node.args[1:] if node.op in ("select", "branch") else node.args
        else:
            break
    return False


def _fits(operand: Scalar, dtype: DType) -> bool:
    if not operand.weak:
        return True
    return isinstance(operand.expr, Const) and bool(dtype.lowest <= operand.expr.value <= dtype.highest)


def widened(term: Scalar) -> Scalar:
    """A term of a sum. Narrow integers are multiplied and added in i32, and bools are counted.

    A sum of 8-bit floats is an f32, since it would seldom fit their range.
    """
    term = term.settled()
    if term.dtype is BOOL:
        return term.astype(I64)
    if term.dtype.is_emulated and term.dtype.is_float:
        return Scalar(term.expr)
    if not term.dtype.is_int or term.dtype.size >= 4:
        return term
    # An index took the narrow type only by meeting it.
    terms = [
        f.args[0] if isinstance(f, Apply) and isinstance(f.args[0], IndexValue) else f for f in ex.factors(term.expr)
    ]
    wide = [ex.cast(factor, I32) for factor in terms]
    return Scalar(ex.fold("mul", wide))
