"""Says what is a contraction, and what each of its axes does. Every pass that treats one specially asks here.

A contraction is a sum of products whose factors are grouped into two operands, `a` and `b`:

    sum[k](a[g, m, k] * b[g, k, n])        batch: g    rows: m    columns: n    terms: k

A factor may be any expression, and a class may hold several axes or none. A convolution has rows for its batch and
its pixels, and terms for its channels and its window. A dot product has only terms.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from texpr.ir import expr as ex
from texpr.ir import values
from texpr.ir.dtypes import I8, I32, DType
from texpr.ir.expr import Apply, Expr, Reduce
from texpr.ir.index import Var

Axes = frozenset[Var]
AxesOf = Callable[[Expr], Axes]  # gives the axes that an operand varies with


@dataclass(frozen=True)
class Contraction:
    """The sum `total`, seen as a product of two operands."""

    total: Reduce
    a: Expr
    b: Expr
    a_axes: Axes
    b_axes: Axes
    scales: tuple[Expr, ...] = ()  # the factors that belong to neither operand

    @property
    def terms(self) -> Axes:
        """The axes that are summed."""
        return frozenset(self.total.axes)

    @property
    def batch(self) -> Axes:
        """The axes of the result that both operands vary with."""
        return (self.a_axes & self.b_axes) - self.terms

    @property
    def rows(self) -> Axes:
        """The axes of the result that only `a` varies with."""
        return self.a_axes - self.b_axes - self.terms

    @property
    def columns(self) -> Axes:
        """The axes of the result that only `b` varies with."""
        return self.b_axes - self.a_axes - self.terms

    @property
    def reuses_a(self) -> bool:
        """Whether each element of `a` takes part in several products, because `b` has an axis that `a` lacks."""
        return not self.b_axes <= self.a_axes

    @property
    def reuses_b(self) -> bool:
        """Whether each element of `b` takes part in several products."""
        return not self.a_axes <= self.b_axes

    @property
    def has_fixed_terms(self) -> bool:
        """Whether the dims alone decide the number of terms, and neither data nor another axis does."""
        return all(axis.size.is_size for axis in self.total.axes)

    def swapped(self) -> "Contraction":
        """Returns the transposed contraction, in which the operands, and so the rows and columns, change places."""
        return replace(self, a=self.b, b=self.a, a_axes=self.b_axes, b_axes=self.a_axes)


def loop_axes(e: Expr) -> Axes:
    """Returns the variables that an expression varies with, other than the dims."""
    return frozenset(var for var in e.free if not var.is_dim)


def factors(node: Expr) -> list[Expr]:
    """Returns the factors of each term if `node` is a sum, and none if it is not."""
    return ex.factors(node.body) if isinstance(node, Reduce) and node.combine == "sum" else []


def vary_differently(parts: Iterable[Expr]) -> bool:
    """Returns whether some factors depend on other variables than the rest, so that their product broadcasts."""
    return len({factor.free for factor in parts}) > 1


def is_float_contraction(node: Expr) -> bool:
    """Returns whether `node` sums products of floats that broadcast. How such a sum rounds is left to the compiler."""
    return node.dtype.is_float and vary_differently(factors(node))


def classify(total: Reduce, a: Expr, b: Expr, axes_of: AxesOf = loop_axes) -> Contraction:
    """Classes the axes of a sum for two given operands."""
    return Contraction(total, a, b, axes_of(a), axes_of(b))


def as_written(total: Reduce) -> Contraction | None:
    """Takes the two sides of a sum's outermost multiplication as its operands, which keeps their brackets."""
    if total.combine != "sum" or not isinstance(total.body, Apply) or total.body.op != "mul":
        return None
    a, b = total.body.args
    return classify(total, a, b)


def with_columns(total: Reduce, column: Var, axes_of: AxesOf = loop_axes) -> Contraction | None:
    """Makes `b` of the factors that vary with `column`, and `a` of the others. Each must vary with the terms."""
    parts = factors(total)
    a = [factor for factor in parts if column not in axes_of(factor)]
    b = [factor for factor in parts if column in axes_of(factor)]
    if not all(any(_varies_with_terms(factor, total) for factor in side) for side in (a, b)):
        return None
    return classify(total, ex.fold("mul", a), ex.fold("mul", b), axes_of)


def of_two_factors(
    total: Reduce, is_operand: Callable[[Expr], bool] | None = None, axes_of: AxesOf = loop_axes
) -> Contraction | None:
    """Recognises a sum in which exactly two factors are operands, and the others are scales.

    By default the operands are the factors that vary with the terms.
    """
    parts = factors(total)
    operands = [f for f in parts if (is_operand(f) if is_operand else _varies_with_terms(f, total))]
    if len(operands) != 2:
        return None
    scales = tuple(factor for factor in parts if factor not in operands)
    return replace(classify(total, operands[0], operands[1], axes_of), scales=scales)


def operand_choices(total: Reduce) -> list[DType]:
    """Returns the types that the operands of a sum of products may be cast to, the narrowest first."""
    parts = factors(total)
    if total.dtype is I32:
        are_bytes = len(parts) == 2 and all(values.fits(part, I8) for part in parts)
        return [I8, I32] if are_bytes else [I32]
    if total.narrow is not None:
        # The formula's type is only for its floats, so an integer must be one that the type holds.
        casts = (node for node in ex.walk(total.body) if isinstance(node, Apply) and node.op == "cast")
        integers = [cast.args[0] for cast in casts if cast.dtype.is_float and cast.args[0].dtype.is_int]
        if all(values.fits(integer, total.narrow) for integer in integers):
            return [total.narrow, total.dtype]
    return [total.dtype]


def _varies_with_terms(factor: Expr, total: Reduce) -> bool:
    return not factor.free.isdisjoint(total.axes)
