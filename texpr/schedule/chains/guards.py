"""Writes a reduction whose extent or whose branches depend on the row as a dense one with masks.

    sum[t < lens[b]](f(cache[table[b, t // 16]]))
    sum[t < UNBOUNDED](where(t < lens[b], f(cache[table[b, t // 16]] if t < lens[b] else 0), 0))

Every term may then be evaluated, because each read that could fault has a branch of its own. `chain.py` removes that
branch again where the live range shows it to be needless.
"""

import functools

from texpr.graph.normalize import always_in_range
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.common import Sharer
from texpr.ir.expr import Apply, Check, Expr, Load, Reduce
from texpr.ir.index import Call, Facts, Index, Var
from texpr.ir.primitives import identity
from texpr.schedule.chains import masks
from texpr.schedule.chains.masks import UNBOUNDED


def _limits(extent: Index) -> list[Index]:
    """Returns the indices of which an extent is the least."""
    atom = extent.atom
    return [*_limits(atom.a), *_limits(atom.b)] if isinstance(atom, Call) and atom.op == "min" else [extent]


def _largest(x: Index) -> Index | None:
    """Returns the largest value of an index that is affine in loop variables and reads no data."""
    for var in [var for var in x.free if not var.is_dim]:
        if x.data or (slope := x.stride(var)) is None or slope.const is None or not var.size.is_size:
            return None
        x = ix.substitute(x, {var: var.size - 1 if slope.const > 0 else 0})
    return None if x.data else ix.maximum(x, 0)


def capacity_of(total: Reduce) -> Index:
    """Returns a size that the number of terms in a reduction over one axis never exceeds."""
    return functools.reduce(masks.earlier, filter(None, map(_largest, _limits(total.axes[0].size))), UNBOUNDED)


def is_safe(e: Expr, facts: Facts) -> bool:
    """Returns whether a formula can be evaluated at every point of its axes."""
    return not ex.contains(e, Check) and always_in_range(e, facts)


class _Guarding(ex.Rewriter):
    """Rewrites a formula that is evaluated only where `guard` holds as one that may be evaluated everywhere."""

    def __init__(self, guard: Expr, facts: Facts, in_product: bool = False) -> None:
        super().__init__()
        self.guard, self.known, self.in_product = guard, facts, in_product

    def total(self, node: Reduce) -> Expr:
        inner = _Guarding(self.guard, self.known, in_product=True)
        return ex.reduce(node.combine, node.axes, inner.expr(node.body), node.narrow)

    def _arm(self, guard: Expr, arm: Expr) -> Expr:
        inner = type(self)(guard, self.known)
        inner.done.update(self.done)  # what is evaluated outside the branch anyway needs no narrower guard
        return inner.expr(arm)

    def visit(self, node: Expr) -> Expr:
        is_branch = isinstance(node, Apply) and node.op == "branch"
        if isinstance(node, Reduce) and all(axis.size.is_size for axis in node.axes):
            return self.total(node)
        if isinstance(node, Apply) and is_branch and not self.in_product:
            condition = self.expr(node.args[0])
            guards = (ex.op("and", self.guard, holds) for holds in (condition, ex.op("not", condition)))
            return ex.op("select", condition, *map(self._arm, guards, node.args[1:]))
        if is_branch or isinstance(node, Load | Check | Reduce):
            return node if is_safe(node, self.known) else ex.op("branch", self.guard, node, ex.const(0, node.dtype))
        return super().visit(node)


class _Emptying(_Guarding):
    def total(self, node: Reduce) -> Expr:
        *outer, old = node.axes
        axis = Var(old.name, old.size * ex.index_of(self.guard))
        return ex.reduce(node.combine, [*outer, axis], ex.substitute(node.body, {old: axis}), node.narrow)


def unconditional(e: Expr, facts: Facts) -> Expr:
    """Returns a formula in which a reduction that was under a branch has no terms where that is not taken."""
    return e if ex.reductions(e) or not ex.contains(e, Reduce) else _Emptying(ex.TRUE, facts).expr(e)


def masked(total: Reduce, length: Index, facts: Facts) -> Expr:
    """Returns a reduction over one axis as one over `length` terms, which is at least its capacity."""
    (old,) = total.axes
    axis = Var(old.name, length)
    inside = ex.fold("and", [ex.op("lt", ex.value_of(axis), ex.value_of(limit)) for limit in _limits(old.size)])
    term = _Guarding(inside, facts).expr(Sharer().expr(ex.substitute(total.body, {old: axis})))
    neutral = ex.const(identity(total.combine, term.dtype), term.dtype)
    return Reduce(total.dtype, total.combine, (axis,), ex.op("select", inside, term, neutral), total.narrow)
