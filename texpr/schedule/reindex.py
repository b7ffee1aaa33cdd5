"""Rewrites nodes over other axes: contiguous ones merged, or several counted through as one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Apply, Expr, Load
from texpr.ir.index import Data, Index, IndexLike, Var
from texpr.schedule.nodes import Node


def stride(x: Index, axis: Var) -> Index | None:
    """The stride of `axis`, apart from its part in any subscript that is read from data."""
    opaque: dict[Data, Var] = {}
    return ix.replace(x, lambda a: opaque.setdefault(a, Var("", signed=True)) if isinstance(a, Data) else a).stride(
        axis
    )


def _contiguous(outer: Var, inner: Var, formulas: Sequence[Expr]) -> bool:
    """Whether the formulas use the two axes only as `outer * inner.size + inner`."""
    for x in {x for e in formulas for node in ex.walk(e) for x in node.indices()}:
        if outer in x.free or inner in x.free:
            a, b = stride(x, outer), stride(x, inner)
            if a is None or b is None or a is not b * inner.size:
                return False
    return outer.size.is_size and inner.size.is_size


def merges(axes: Sequence[Var], formulas: Sequence[Expr]) -> dict[Var, IndexLike]:
    """Values that turn each run of contiguous axes into one axis."""
    runs: list[list[Var]] = []
    for axis in axes:
        if runs and _contiguous(runs[-1][-1], axis, formulas):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    values: dict[Var, IndexLike] = {}
    for run in runs:
        if len(run) > 1:
            values |= dict.fromkeys(run[:-1], 0) | {run[-1]: Var(run[-1].name, points(run))}
    return values


def remaining(axes: Sequence[Var], values: dict[Var, IndexLike]) -> tuple[Var, ...]:
    return tuple(var for axis in axes if isinstance(var := values.get(axis, axis), Var))


def rewritten(node: Node, rewrite: Callable[[Expr], Expr], **changes: Any) -> Node:
    """Where the rewrite reads the output through a cast, the value is written through the inverse cast."""
    out = rewrite(node.out)
    out = out.args[0] if isinstance(out, Apply) else out
    assert isinstance(out, Load)
    return replace(node, out=out, value=ex.cast(rewrite(node.value), out.dtype), **changes)


def substituted(node: Node, values: dict[Var, IndexLike]) -> Node:
    return rewritten(node, lambda e: ex.substitute(e, values), axes=remaining(node.axes, values))


class Recombiner(ex.Rewriter):
    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            return ex.load(node.stage, [ix.recombine(self.index(node.subscripts[0]))])
        return super().visit(node)


def as_one(axes: Sequence[Var]) -> tuple[Var, dict[Var, IndexLike]]:
    """An axis that counts through a box, and the value of each of the box's own."""
    joined = Var(axes[-1].name, points(axes))
    values: dict[Var, IndexLike] = {}
    rest = ix.index(joined)
    for axis in reversed(axes[1:]):
        rest, values[axis] = ix.divide(rest, axis.size)
    return joined, values | {axes[0]: rest}
