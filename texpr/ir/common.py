"""Finds the parts of formulas that are equal though they are distinct nodes.

Interning makes most equal formulas one node. It misses reductions, each of which has axes of its own, and checked
subscripts, each of which names its own place in the user's source.
"""

from collections.abc import Sequence

from texpr.ir import expr as ex
from texpr.ir.expr import Check, Expr, Reduce
from texpr.ir.index import Index, Var


class Keys(ex.Rewriter):
    """Maps equal formulas to one node. That node is only a key: its reductions share their axes with others."""

    def __init__(self) -> None:
        super().__init__()
        self.axes: dict[tuple[Index, int, int], Var] = {}
        self.totals: dict[tuple[object, ...], Expr] = {}

    def name_axes(self, axes: Sequence[Var], level: int) -> tuple[Var, ...]:
        """Gives `axes` the variables that all axes of their extents, order and level of nesting have."""
        named = []
        for position, axis in enumerate(axes):
            size = self.index(axis.size)
            named.append(self.axes.setdefault((size, level, position), Var(axis.name, size)))
            self.values[axis] = named[-1]
        return tuple(named)

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Check):
            return ex.check(self.expr(node.value), self.index(node.extent), node.wrap, "")
        if not isinstance(node, Reduce):
            return super().visit(node)
        axes = self.name_axes(node.axes, node.depth)
        parts = node.combine, axes, self.expr(node.body), node.narrow
        return self.totals.setdefault(parts, Reduce(node.dtype, *parts))


class Sharer(ex.Rewriter):
    """Rebuilds formulas so that the first of several equal reductions or checks stands for them all."""

    def __init__(self) -> None:
        super().__init__()
        self.keys = Keys()
        self.first: dict[Expr, Expr] = {}

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        return self.first.setdefault(self.keys.expr(result), result) if isinstance(result, Reduce | Check) else result
