"""Keeps a row of an operand in local memory when several nodes of a nest read it."""

import collections
from dataclasses import replace

from texpr.codegen.buffers import Buffer, Space, buffer
from texpr.ir import expr as ex
from texpr.ir.expr import Apply, Expr, Load, Reduce
from texpr.ir.index import Facts, Index, Var
from texpr.ir.text import Names
from texpr.schedule.builder import place_in_row
from texpr.schedule.nest import Nest
from texpr.schedule.nodes import Node

_Row = tuple[Expr, Var, Buffer]  # a read along an axis, and the local buffer that holds it


class _ReadRows(ex.Rewriter):
    """Reads from a held row instead of its source: whole, or one element that `facts` prove to lie in it."""

    def __init__(self, whole: dict[Load, Load], rows: list[_Row], facts: Facts) -> None:
        super().__init__()
        self.whole, self.rows, self.known = whole, rows, facts

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            for source, axis, row in self.rows:
                if (place := place_in_row(node, source, axis, self.known)) is not None:
                    return row.at(place)
            return super().visit(self.whole.get(node, node))
        if isinstance(node, Apply) and node.op == "branch" and not ex.contains(node, Reduce):
            condition, chosen, other = node.args
            if ex.Rewriter(facts=self.known).expr(condition) is ex.TRUE:
                return self.expr(chosen)
            inner = _ReadRows(self.whole, self.rows, self.known + ex.facts_of(condition))
            inner.values = self.values
            return ex.op("branch", self.expr(condition), inner.expr(chosen), self.expr(other))
        return super().visit(node)


def hold_operands(nest: Nest, nonempty: list[Index]) -> Nest:
    """Returns the nest with nodes that copy such rows first. The `nonempty` sizes are known to be positive."""
    written = {node.stage for node in nest.nodes}
    along: dict[Index, Var] = {}
    found: dict[tuple[Expr, Var], list[tuple[Load, Var]]] = collections.defaultdict(list)
    for node in nest.nodes:
        total = node.reduction
        for value, axes in ((node.value, nest.inner(node)), *([(total.body, list(total.axes))] if total else [])):
            for read in ex.walk(value, scopes=False) if len(axes) == 1 and axes[0].size.is_size else ():
                own = {var for var in read.free if not var.is_dim} - set(nest.parallel)
                # Its subscripts may read data too, and the copy runs before the nest has written any.
                if isinstance(read, Load) and own == {axes[0]} and written.isdisjoint(x.stage for x in ex.loads(read)):
                    if value is node.value or not nest.inner(node):  # otherwise it may never be read
                        axis = along.setdefault(axes[0].size, Var(axes[0].name, axes[0].size))
                        found[ex.substitute(read, {axes[0]: axis}), axis].append((read, axes[0]))
    names = Names(stage.name for stage in (*nest.arguments, *nest.intermediates))
    facts = (*nest.facts, *(size - 1 for size in nonempty))
    copies: list[Node] = []
    whole: dict[Load, Load] = {}
    rows: list[_Row] = []
    for (source, axis), reads in found.items():
        if len(reads) > 1 and (not nest.parallel or not source.free.isdisjoint(nest.parallel)):
            row = buffer(names.fresh(f"{reads[0][0].stage.name}.row"), source.dtype, axis.size, Space.LOCAL)
            copies.append(Node((*nest.parallel, axis), row.at(axis), source))
            whole |= {read: row.at(own) for read, own in reads}
            rows.append((source, axis, row))
    if not copies or nest.contractions:
        return nest
    nodes = [replace(node, value=_ReadRows(whole, rows, facts).expr(node.value)) for node in nest.nodes]
    return replace(nest, nodes=copies + nodes)
