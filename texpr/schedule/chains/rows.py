"""Finds the rows of a chain: the results that read the same operands, such as the queries of one head of keys."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import loop_axes
from texpr.ir.expr import Expr, Load, Reduce
from texpr.ir.index import Call, Facts, Index, IndexLike, Var
from texpr.schedule.nest import Nest
from texpr.schedule.reindex import Recombiner, as_one, rewritten
from texpr.schedule.runs import Runs, at_first, changes, keys_of


def _operands(nest: Nest, length: Index) -> list[Load]:
    """Returns the reads that vary with the streamed axis and with one more that a task covers."""
    found: dict[Load, None] = {}
    for total in (part for node in nest.nodes for part in ex.walk(node.value) if isinstance(part, Reduce)):
        outside = loop_axes(total).difference(*(node.axes for node in nest.nodes))
        if total.axes[0].size is length and not outside:
            reads = (read for read in ex.loads(total.body) if total.axes[0] in read.free)
            found |= dict.fromkeys(read for read in reads if len(loop_axes(read).difference(nest.parallel)) > 1)
    return list(found)


def _over(nest: Nest, old: Sequence[Var], new: Sequence[Var], values: dict[Var, IndexLike]) -> Nest:
    """Returns the nest with some parallel axes in place of others, where the last of those stood."""

    def axes(given: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(each for axis in given for each in (new if axis is old[-1] else [] if axis in old else [axis]))

    rewriter = Recombiner(values)
    nodes = [rewritten(node, rewriter.expr, axes=axes(node.axes)) for node in nest.nodes]
    return replace(nest, parallel=axes(nest.parallel), nodes=nodes)


def _groups(axis: Var, size: Index, facts: Facts) -> Index | None:
    """Returns how many groups of `size` make up an axis, if they are known to fill it."""
    if axis.size % size is ix.ZERO:
        return axis.size // size
    share = size.atom
    is_share = isinstance(share, Call) and share.op == "//" and share.a is axis.size
    return share.b if is_share and isinstance(share, Call) and ix.nonneg(-(axis.size % share.b), facts) else None


def _with_groups_apart(nest: Nest, length: Index) -> Nest:
    """Splits an axis of which the operands see only a quotient into the groups, and the members of a group."""
    offsets = [x for read in _operands(nest, length) for node in ex.walk(read) for x in node.indices()]
    for call in (call for x in offsets for call in x.calls() if call.op == "//" and call.b.is_size):
        axis = call.a.var
        if axis is not None and axis in nest.parallel and (count := _groups(axis, call.b, nest.facts)) is not None:
            group, member = Var(f"{axis.name}_group", count), Var(axis.name, call.b)
            values: dict[Var, IndexLike] = {axis: (group if count is not ix.ONE else 0) * call.b + member}
            new = [group, member] if count is not ix.ONE else [member]
            return _with_groups_apart(_over(nest, [axis], new, values), length)
    return nest


def _shares(axis: Var, operands: Sequence[Expr], keys: Sequence[Load]) -> bool:
    chosen = at_first(keys, axis, Var("first", axis.size))
    return all(axis not in ex.replace(operand, chosen).free for operand in operands)


def with_shared_rows(nest: Nest, length: Index) -> tuple[Nest, Var | None, Runs | None]:
    """Returns the nest with one parallel axis for all the rows, that axis if there is one, and its runs."""
    nest = _with_groups_apart(nest, length)
    operands = _operands(nest, length)
    keys = {axis: keys_of(operands, axis, nest.parallel, nest.facts) for axis in nest.parallel}
    axes = [axis for axis in nest.parallel if _shares(axis, operands, keys[axis])]
    if not axes:
        return nest, None, None
    rows = axes[0]
    if len(axes) > 1:
        rows, values = as_one(axes)
        nest = _over(nest, axes, [rows], values)
    if not (found := keys_of(_operands(nest, length), rows, nest.parallel, nest.facts)):
        return nest, rows, None
    first = Var(f"{rows.name}_first", rows.size)
    chosen = ex.Rewriter()
    chosen.done.update(at_first(found, rows, first))
    nodes = [rewritten(node, chosen.expr) for node in nest.nodes]
    return replace(nest, nodes=nodes), rows, Runs(rows, first, changes(found, rows))
