"""Rewrites primitives that have NumPy's edge cases, or no instruction, in terms of plainer ones."""

from collections.abc import Callable, Sequence

from texpr.ir import expr as ex
from texpr.ir.dtypes import dtype_of
from texpr.ir.expr import Apply, Expr

Rule = Callable[[Apply], Expr | None]


class Expander(ex.Rewriter):
    """Applies the first rule that knows a node. What a rule returns is not expanded again."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__()
        self.rules = rules

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if isinstance(result, Apply) and isinstance(node, Apply) and result.op == node.op:
            return next((found for rule in self.rules if (found := rule(result)) is not None), result)
        return result


def _is(name: str, a: Expr, number: float) -> Expr:
    return ex.op(name, a, ex.const(number, a.dtype))


def _crosses_zero(remainder: Expr, divisor: Expr) -> Expr:
    """Whether C's quotient is one more than the floor."""
    return ex.op("and", _is("ne", remainder, 0), ex.op("xor", _is("lt", remainder, 0), _is("lt", divisor, 0)))


def _integer_division(name: str, a: Expr, b: Expr) -> Expr:
    zero, one = ex.const(0, a.dtype), ex.const(1, a.dtype)
    # The two divisors that trap are handled apart.
    negates = _is("eq", b, -1) if a.dtype.kind == "i" else ex.FALSE
    safe = ex.op("select", ex.op("or", _is("eq", b, 0), negates), one, b)
    quotient = ex.op("quotient", a, safe)
    remainder = ex.op("sub", a, ex.op("mul", quotient, safe))
    crosses = _crosses_zero(remainder, b) if a.dtype.kind == "i" else ex.FALSE
    if name != "floordiv":
        return remainder if name == "fmod" else ex.op("select", crosses, ex.op("add", remainder, b), remainder)
    floor = ex.op("select", crosses, ex.op("sub", quotient, one), quotient)
    return ex.op("select", _is("eq", b, 0), zero, ex.op("select", negates, ex.op("neg", a), floor))


def float_division(name: str, a: Expr, b: Expr, remainder: Expr | None = None) -> Expr:
    """Returns NumPy's floordiv or mod from C's remainder, for which a target may have a formula of its own."""
    zero, remainder = ex.const(0, a.dtype), remainder or ex.op("fmod", a, b)
    crosses = _crosses_zero(remainder, b)
    if name == "mod":
        shifted = ex.op("select", crosses, ex.op("add", remainder, b), remainder)
        return ex.op("select", _is("eq", remainder, 0), ex.op("copysign", zero, b), shifted)
    exact, ratio = ex.op("div", ex.op("sub", a, remainder), b), ex.op("div", a, b)
    exact = ex.op("select", crosses, _is("sub", exact, 1), exact)
    floor = ex.op("floor", exact)
    floor = ex.op(
        "select", ex.op("lt", ex.const(0.5, a.dtype), ex.op("sub", exact, floor)), _is("add", floor, 1), floor
    )
    return ex.op(
        "select", _is("eq", b, 0), ratio, ex.op("select", _is("eq", exact, 0), ex.op("copysign", zero, ratio), floor)
    )


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    one = ex.const(1, base.dtype)
    result: Expr = one
    square = base
    for bit in range(base.dtype.bits - (base.dtype.kind == "i")):
        is_set = _is("ne", _is("and", exponent, 1 << bit), 0)
        result = ex.op("select", is_set, ex.op("mul", result, square), result)
        square = ex.op("mul", square, square)
    if base.dtype.kind == "u":
        return result
    vanishes = ex.op("and", _is("lt", exponent, 0), _is("ne", ex.op("abs", base), 1))
    return ex.op("select", vanishes, ex.const(0, base.dtype), result)


def _shift(name: str, a: Expr, count: Expr) -> Expr:
    unsigned = dtype_of(f"u{a.dtype.bits}")
    inside = _is("lt", ex.bitcast(count, unsigned), a.dtype.bits)
    shifted = ex.op(name, a, ex.op("select", inside, count, ex.const(a.dtype.bits - 1, a.dtype)))
    keeps_sign = name == "shr" and a.dtype.kind == "i"
    return shifted if keeps_sign else ex.op("select", inside, shifted, ex.const(0, a.dtype))


def numpy_edges(node: Apply) -> Expr | None:
    """Division that floors and never traps, shifts by any count, and integer powers."""
    if node.op in ("floordiv", "mod", "fmod") and node.dtype.is_int:
        return _integer_division(node.op, *node.args)
    if node.op in ("floordiv", "mod"):
        return float_division(node.op, node.args[0], node.args[1])
    if node.op == "pow" and node.dtype.is_int:
        return _integer_power(*node.args)
    return _shift(node.op, *node.args) if node.op in ("shl", "shr") else None


def saturating_cast(node: Apply) -> Expr | None:
    """C leaves a float's conversion to an integer undefined out of range."""
    x = node.args[0]
    if node.op != "cast" or not x.dtype.is_float or not node.dtype.is_int:
        return None
    low, high = node.dtype.lowest, node.dtype.highest
    below = ex.op("select", ex.op("eq", x, x), ex.const(low, node.dtype), ex.const(0, node.dtype))
    inside = ex.op("branch", ex.op("lt", ex.const(low, x.dtype), x), node, below)
    return ex.op("branch", ex.op("le", ex.const(high, x.dtype), x), ex.const(high, node.dtype), inside)


def sigmoid_by_exp(node: Apply) -> Expr | None:
    """Takes exp of a negative number only, so that it cannot overflow."""
    if node.op != "sigmoid":
        return None
    x, one = node.args[0], ex.const(1, node.dtype)
    small = ex.op("exp", ex.op("neg", ex.op("abs", x)))
    return ex.op("div", ex.op("select", _is("lt", x, 0), small, one), ex.op("add", one, small))
