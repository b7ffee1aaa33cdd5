"""Runs a recurrence with a team of threads for each point, which share its state in their registers.

That suits a step whose tensors are, at each point, scalars or vectors of one length. Member `m` of a team of `T` has
the elements `m`, `m + T` and so on of each vector, and its own copy of each scalar. Only reductions need shuffles.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from texpr.codegen.buffers import Space, buffer, buffer_of
from texpr.codegen.layouts import WARP, next_power_of_two
from texpr.codegen.tile import JoinTeam
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS, identity
from texpr.schedule.builder import Box
from texpr.schedule.conditions import Condition
from texpr.schedule.machine import Machine
from texpr.schedule.nest import Nest, Team
from texpr.schedule.nodes import Node
from texpr.schedule.plan import Plan
from texpr.schedule.strategies.simt.thread_loops import ThreadLoopTiler, suits_threads

_FOR_ANY_LENGTH = Team(8, 2), Team(16, 4), Team(16, 8), Team(32, 8)
_MOST_EACH = 16  # elements of a vector, in one thread
_MOST_REGISTERS = 96
_BUSY_THREADS = 256  # of a core. With so many points, a team would only repeat their scalar work


def _totals(node: Node, length: Index | None = None) -> list[Reduce]:
    """Returns the reductions of a node that a team could share, or only those of one length."""
    found = (part for part in ex.walk(node.value, scopes=False) if isinstance(part, Reduce))
    plain = (total for total in found if len(total.axes) == 1 and total.combine in COMBINERS)
    return [total for total in plain if length is None or total.axes[0].size is length]


def _is_shareable(nest: Nest, node: Node, length: Index) -> bool:
    """Returns whether each member needs only its own elements of the vectors."""
    inner, totals = nest.inner(node), _totals(node, length)
    shared = {*inner, *(total.axes[0] for total in totals)}
    held = (access for access in (*node.reads, node.out) if buffer_of(access).local)
    return (
        [axis.size for axis in inner] in ([], [length])
        and all(total.free.isdisjoint(inner) for total in totals)
        and all(buffer_of(x).size is ix.ONE or x.subscripts[0].var in shared for x in held)
    )


def _shared_length(nest: Nest) -> Index | None:
    """Returns the length of the vectors, if teams can run a nest."""
    lengths = {row.size for row in nest.intermediates} - {ix.ONE}
    if not lengths:  # the state is scalars, but a step may still reduce a row
        sizes = (total.axes[0].size for node in nest.repeated_nodes for total in _totals(node))
        lengths = {size for size in sizes if size.const}
    # No barrier orders what the members write to global memory.
    written = {node.stage for node in nest.nodes if not buffer_of(node.out).local}
    reads_back = any(read.stage in written for node in nest.nodes for read in node.reads)
    if len(lengths) != 1 or reads_back or nest.contractions:
        return None
    (length,) = lengths
    return length if length.is_size and all(_is_shareable(nest, node, length) for node in nest.nodes) else None


def _team_for(length: int) -> Team:
    """Each doubling of a team adds a shuffle to every reduction, so the elements of a member grow with it."""
    threads = min(1 << (length - 1).bit_length() // 2 + 1, next_power_of_two(length), WARP)
    return Team(threads, -(-length // threads))


def team_forms(nest: Nest, machine: Machine) -> Iterator[tuple[Nest, list[Condition]]]:
    """Yields the forms of a recurrence that have teams, each with the sizes at which it is to run."""
    if nest.recurrence is None or (length := _shared_length(nest)) is None:
        return
    vectors = sum(max(row.dtype.size // 4, 1) for row in nest.intermediates if row.size is length)
    for team in [_team_for(length.const)] if length.const else _FOR_ANY_LENGTH:
        conditions = [Condition(ix.minimum(team.threads * team.each - length, length - 1), "a team holds the state")]
        if suits_threads(nest) and team.threads < WARP // 2:
            conditions.append(Condition(_BUSY_THREADS * machine.workers - points(nest.parallel), "points are few"))
        if team.each <= _MOST_EACH and vectors * team.each <= _MOST_REGISTERS:
            yield replace(nest, recurrence=replace(nest.recurrence, team=team)), conditions


class TeamLoopTiler(ThreadLoopTiler):
    """A thread that lies beyond the last point or element repeats the work on that one, and its results are dropped."""

    def __init__(self, nest: Nest, plan: Plan, machine: Machine) -> None:
        super().__init__(nest, plan, machine)
        length = _shared_length(nest)
        assert length is not None
        self.length, self.member = length, ix.ZERO
        self.is_point: Expr = ex.TRUE
        self.builder.facts.append(length - 1)

    @contextlib.contextmanager
    def each_thread(self, task: Var, count: Index) -> Iterator[Index]:
        with self.by_thread("thread", ix.index(self.builder.threads)) as thread:
            self.member = self.builder.let("member", thread % self.team.threads)
            point = self.builder.let("point", task * self.points_of_a_task + thread // self.team.threads)
            self.is_point = ex.compare("lt", point, count)
            yield self.builder.let("point", ix.minimum(point, count - 1))

    def _own(self, e: Expr, axis: Var | None, slot: Var) -> Expr:
        """Returns a formula for the element of `axis` that a member has in a slot of its arrays."""
        held = [read for read in ex.loads(e) if read.stage in self.arrays]
        own: dict[Expr, Expr] = {x: self.arrays[x.stage].at(slot if axis in x.free else 0) for x in held}
        place = {axis: ix.minimum(self._element(slot), self.length - 1)} if axis else {}
        return ex.substitute(ex.replace(e, own), self.places | place)

    def _element(self, slot: Var) -> Index:
        return slot * self.team.threads + self.member

    def _is_element(self, slot: Var) -> Expr:
        is_exact = self.length.const == self.team.threads * self.team.each
        return ex.TRUE if is_exact else ex.compare("lt", self._element(slot), self.length)

    def _joined(self, total: Reduce) -> Load:
        builder, slot = self.builder, Var("slot", self.team.each)
        none = ex.const(identity(total.combine, total.dtype), total.dtype)
        term = ex.op("select", self._is_element(slot), self._own(total.body, total.axes[0], slot), none)
        builder.locals.append(own := buffer(builder.names.fresh(total.combine), total.dtype, 1, Space.REGISTERS))
        builder.map([], own.at(0), ex.reduce(total.combine, [slot], term))
        builder.body.append(JoinTeam((), own.at(0), own.at(0), total.combine, self.team.threads))
        return own.at(0)

    def map(self, node: Node, box: Box) -> None:
        builder, axis = self.builder, next(iter(self.nest.inner(node)), None)
        slot = Var("slot", self.team.each)
        value = ex.replace(node.value, {total: self._joined(total) for total in _totals(node, self.length)})
        out, value = (self._own(e, axis, slot) for e in (node.out, value))
        if buffer_of(node.out).local:
            builder.map([slot] if axis else [], out, value)
            return
        is_own = self._is_element(slot) if axis else ex.compare("eq", self.member, 0)
        slots = builder.over(slot) if axis else contextlib.nullcontext()
        with slots, builder.when(ex.op("and", self.is_point, is_own)):
            builder.map([], out, value)
