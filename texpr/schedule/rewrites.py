"""Other ways to compute a nest, for machines with no cache and many cores."""

import collections
from dataclasses import replace

from texpr.codegen.tile import Buffer, buffer, buffer_of
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Op, Reduce, Stage
from texpr.ir.index import Facts, Index, Var
from texpr.ir.primitives import COMBINERS
from texpr.ir.text import Names
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest
from texpr.schedule.nodes import Node
from texpr.schedule.plan import roles_of
from texpr.schedule.tiles import place_in_row, row_major
from texpr.schedule.tiling import nonempty_sizes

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
        if isinstance(node, Op) and node.op == "branch" and not ex.contains(node, Reduce):
            condition, chosen, other = node.args
            if ex.Rewriter(facts=self.known).expr(condition) is ex.TRUE:
                return self.expr(chosen)
            inner = _ReadRows(self.whole, self.rows, self.known + ex.facts_of(condition))
            inner.values = self.values
            return ex.op("branch", self.expr(condition), inner.expr(chosen), self.expr(other))
        return super().visit(node)


def hold_operands(nest: Nest, machine: Machine) -> Nest:
    """Copies a row of an operand into local memory first, if several nodes read it."""
    written = {node.stage for node in nest.nodes}
    along: dict[Index, Var] = {}
    found: dict[tuple[Expr, Var], list[tuple[Load, Var]]] = collections.defaultdict(list)
    for node in nest.nodes:
        total = node.reduction
        for value, axes in ((node.value, nest.inner(node)), *([(total.body, list(total.axes))] if total else [])):
            for read in ex.walk(value, scopes=False) if len(axes) == 1 and axes[0].size.is_size else ():
                own = {var for var in read.free if not var.is_dim} - set(nest.shared)
                if isinstance(read, Load) and read.stage not in written and own == {axes[0]}:
                    if value is node.value or not nest.inner(node):  # otherwise it may never be read
                        axis = along.setdefault(axes[0].size, Var(axes[0].name, axes[0].size))
                        found[ex.substitute(read, {axes[0]: axis}), axis].append((read, axes[0]))
    names = Names(stage.name for stage in (*nest.arguments, *nest.rows))
    facts = (*nest.facts, *(size - 1 for size in nonempty_sizes(nest, machine)))
    copies: list[Node] = []
    whole: dict[Load, Load] = {}
    rows: list[_Row] = []
    for (source, axis), reads in found.items():
        if len(reads) > 1 and (not nest.shared or not source.free.isdisjoint(nest.shared)):
            row = buffer(names.fresh(f"{reads[0][0].stage.name}.row"), source.dtype, axis.size, local=True)
            copies.append(Node((*nest.shared, axis), row.at(axis), source))
            whole |= {read: row.at(own) for read, own in reads}
            rows.append((source, axis, row))
    if not copies or nest.contractions:
        return nest
    nodes = [replace(node, value=_ReadRows(whole, rows, facts).expr(node.value)) for node in nest.nodes]
    return replace(nest, nodes=copies + nodes)


def split_reduction(nest: Nest, machine: Machine) -> tuple[Index, Nest, Nest] | None:
    """A lone reduction as two nests: one reduces its parts, and the other their results.

    The index is at least 0 where the reduction is better left whole.
    """
    node, *others = nest.nodes
    total = node.reduction
    if machine.splits is None or others or nest.contractions or total is None or total.combine not in COMBINERS:
        return None
    if not all(axis.size.is_size for axis in total.axes):
        return None
    across = roles_of(nest).columns is not None
    terms, (*outer, k) = machine.splits[across], total.axes
    enough = machine.workers * ((machine.least_grain or 1) if across else 2)
    margin = ix.maximum(points(nest.shared) - enough, 2 * terms - points(total.axes))
    if ix.nonneg(margin, nest.facts):
        return None
    part = Var("part", ix.ceildiv(k.size, terms))
    parts = [axis for axis in (*outer, part) if axis.size is not ix.ONE]
    fixed = {axis: 0 for axis in (*outer, part) if axis not in parts}
    length = ix.index(terms) if k.size % terms is ix.ZERO else ix.minimum(k.size - part * terms, terms)
    within = Var(k.name, ix.substitute(length, fixed))
    body = ex.substitute(ex.substitute(total.body, {k: part * terms + within}), fixed)

    name = Names(stage.name for stage in nest.arguments).fresh(f"{node.stage.name}.parts")
    scratch = buffer(name, total.dtype, points([*nest.shared, *parts]), local=False)
    arguments = {**nest.arguments, scratch: Stage(name, scratch.dtype, scratch.shape)}
    start = row_major(nest.shared) * points(parts)
    shared = (*nest.shared[:-1], *parts, nest.shared[-1]) if across else (*nest.shared, *parts)
    first = Node(shared, scratch.at(start + row_major(parts)), ex.reduce(total.combine, [within], body))
    each = Var("part", points(parts))
    joined = ex.reduce(total.combine, [each], scratch.at(start + each))
    second = replace(node, value=ex.replace(node.value, {total: joined}))
    return margin, _nest_of(nest, first, arguments, guarded=False), _nest_of(nest, second, arguments, nest.guarded)


def _nest_of(like: Nest, node: Node, arguments: dict[Buffer, Stage], guarded: bool) -> Nest:
    used = dict.fromkeys(map(buffer_of, (*node.reads, node.out)))
    return replace(like, shared=node.axes, nodes=[node], arguments={b: arguments[b] for b in used}, guarded=guarded)
