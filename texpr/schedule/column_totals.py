"""Lets a kernel of rows also reduce its columns, as the gradient of a norm's weight needs, with no second read.

Each task takes several tiles of rows in turn, and keeps one total for each column in local memory. It stores those at
its end, and a small kernel joins the totals of all the tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from texpr.codegen.buffers import Space, buffer, buffer_of
from texpr.codegen.tile import Let
from texpr.graph.storage import Graph
from texpr.ir import expr as ex
from texpr.ir.expr import Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS
from texpr.ir.program import producers
from texpr.ir.text import Names
from texpr.schedule.fusion import Group, Region, alone, matching
from texpr.schedule.nest import ColumnTotal, Nest, Nester
from texpr.schedule.nodes import Node
from texpr.schedule.split import nest_of


@dataclass(kw_only=True)
class RowsAndColumns(Group):
    """A group of rows, with one more node for the terms of each reduction along its columns."""

    rows: Group
    reductions: list[Node]  # as they would run by themselves


def _terms(node: Node, rows: Group) -> tuple[Node, list[Var]] | None:
    """Returns a node for the terms of a reduction, and its parallel axes, if each row has just its own terms."""
    total, members = node.reduction, {member.stage: member for member in rows.parallel}
    if total is None or len(node.axes) != 1 or total.combine not in COMBINERS or ex.contains(total.body, Reduce):
        return None
    axes = (*total.axes, *node.axes)
    if total.dtype.size < 4 or not all(axis.size.is_size for axis in axes):
        return None
    if any(read.stage in members for read in ex.loads(ex.replace(node.value, {total: ex.const(0, total.dtype)}))):
        return None
    stage = Stage(node.stage.name, total.dtype, tuple(axis.size for axis in axes))
    terms = Node(axes, ex.load(stage, axes), total.body)
    needed = {
        tuple(matching(rows.parallel[members[read.stage]], members[read.stage].out, read, terms))
        for read in terms.reads
        if read.stage in members
    }
    shared = (
        tuple(matching(parallel, theirs, ours, terms))
        for member, parallel in rows.parallel.items()
        for theirs in (member.out, *member.reads)
        for ours in terms.reads
        if ours.stage is theirs.stage and ours.free.issuperset(axes)
    )
    for found in shared:
        if len(found) == len(total.axes) and {*found} == {*total.axes} and needed <= {found}:
            return terms, [axis for axis in found if axis is not None]
    return None


def _is_plain(group: Group) -> bool:
    return not (group.closed or isinstance(group, Region))


def _joined(rows: Group, columns: Group) -> RowsAndColumns | None:
    own = rows if isinstance(rows, RowsAndColumns) else RowsAndColumns(rows.parallel, rows=rows, reductions=[])
    terms = dict(filter(None, (_terms(node, own.rows) for node in columns.parallel)))
    taken = {*columns.stages, *(node.stage for node in own.reductions)}
    if len(terms) < len(columns.parallel) or any(taken.intersection(producers(stage)) for stage in columns.stages):
        return None
    reasons = [f"{stage.name} is fused because each row has its own terms of it" for stage in columns.stages]
    return replace(
        own,
        parallel=own.parallel | terms,
        reasons=[*rows.reasons, *reasons],
        covers=(*rows.stages, *columns.stages),
        reductions=[*own.reductions, *columns.parallel],
    )


def with_column_totals(groups: Sequence[Group], graph: Graph) -> list[Group]:
    """Returns the groups, with each reduction along columns moved into a group of rows that reads the same data."""
    found, readers = dict(enumerate(groups)), graph.program.consumers()
    place = {stage: number for number, group in found.items() for stage in (*group.stages, group.collective)}
    ordered = {stage for update, others in graph.waits.items() for stage in (update, *others)}
    for number, columns in enumerate(groups):
        if not _is_plain(columns) or columns.has_rows or not ordered.isdisjoint(columns.stages):
            continue
        earliest = max((place.get(source, 0) for stage in columns.stages for source in producers(stage)), default=0)
        users = (place[user] for stage in columns.stages for user in readers[stage] if user in place)
        for other in range(earliest, min(users, default=len(groups))):
            if (rows := found.get(other)) and rows.has_rows and _is_plain(rows) and (both := _joined(rows, columns)):
                found[other] = both
                place |= dict.fromkeys(found.pop(number).stages, other)
                break
    return list(found.values())


def totals_nest(group: RowsAndColumns, nester: Nester) -> Nest:
    """Returns the nest of the rows and the terms. Until `in_parts` has seen it, its totals have no place to go."""
    nest = nester.nest(group, contract=False)
    terms = zip(nest.nodes[len(group.rows.parallel) :], group.reductions)
    totals = {buffer_of(own.out): node.reduction for own, node in terms}
    return replace(nest, column_totals={row: ColumnTotal(total.combine) for row, total in totals.items() if total})


def in_parts(nest: Nest, count: Index, group: RowsAndColumns, nester: Nester) -> tuple[Nest, ...]:
    """Returns the nest with its rows in `count` parts, and for each reduction a nest that joins those."""
    names, arguments, totals, joins = Names(each.name for each in nest.arguments), dict(nest.arguments), {}, []
    for (row, total), node in zip(nest.column_totals.items(), group.reductions):
        scratch = buffer(names.fresh(f"{node.stage.name}.parts"), row.dtype, count * row.size, Space.GLOBAL)
        arguments[scratch] = Stage(scratch.name, scratch.dtype, scratch.shape)
        totals[row] = replace(total, stored=scratch)
        whole, part = nester.nest(alone(node), contract=False), Var("part", count)
        (own,), (column,) = whole.nodes, whole.parallel
        assert own.reduction is not None
        joined = ex.reduce(total.combine, [part], scratch.at(part * row.size + column))
        join = replace(own, value=ex.replace(own.value, {own.reduction: joined}))
        joins.append(nest_of(whole, join, whole.arguments | arguments, whole.guarded))
    return replace(nest, arguments=arguments, column_totals=totals, sizes=(Let(Var("parts"), count),)), *joins
