"""Rewrites each operation that touches global memory as a loop over chunks: copies, and updates of local memory.

    map y[i] = f(x[i])      =>      for i_chunk, stages=2:
                                      copy x.lm = x[the chunk]
                                      update y.lm = f(x.lm)
                                      copy y[the chunk] = y.lm

A reduction or a scan keeps running totals in local memory, for some of its results at a time.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from texpr.codegen import long_sums
from texpr.codegen.accesses import reads_global, stride_of
from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of
from texpr.codegen.reduce import first_best
from texpr.codegen.tile import Barrier, Comment, Contract, Copy, For, If, Let, Map, Statement, Sweep, Update
from texpr.codegen.tile_text import brief
from texpr.codegen.vecmath import Value, select
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I64, DType
from texpr.ir.expr import Const, Expr, Load, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS, identity
from texpr.schedule.strategies.streaming.chunks import WIDEST_STEP, Chunk, Chunks, few_lanes, packed_stride
from texpr.schedule.strategies.streaming.room import AlignedQuotients, Room

_LEAST_ROOM = 640  # for running totals, and then for their terms
_LEAST_INNER_ROOM = 448  # the same for a reduction within another, whose result stays in local memory
_MOST_SIBLINGS = 4  # maps in one loop over chunks; with more, the chunks would be too small
_Assignment = tuple[Expr, Expr]


@dataclass(frozen=True)
class _Group:
    """Some of the results of a reduction or a scan."""

    axis: Var | None
    across: bool  # whether that axis takes the lanes
    capacity: int
    values: dict[Var, Index]  # what the operation's own axis is within the group

    @property
    def axes(self) -> list[Var]:
        return [self.axis] if self.axis else []


class _Totals:
    """Running results, one for each point of a group."""

    def __init__(self, room: Room, name: str, combine: str, dtype: DType, group: _Group, additions: Index) -> None:
        self.room, self.name, self.combine, self.group = room, name, combine, group
        self.first: list[_Assignment] = []
        self.value = self._place(combine, ex.const(identity(combine, dtype), dtype))
        self.position = None if combine in COMBINERS else self._place("where", ex.const(0, I64))
        drifts = long_sums.needs_carry(combine, dtype, additions, room.sizes.facts)
        self.lost = self._place("lost", ex.const(0, F32)) if drifts else None

    def _place(self, part: str, first: Const) -> Expr:
        local = self.room.take(buffer(f"{self.name}.{part}", first.dtype, 0, Space.LOCAL), self.group.capacity)
        self.first.append((local.at(self.group.axis or 0), first))
        return self.first[-1][0]

    def added(self, term: Expr, at: ex.Rewriter, start: Index = ix.ZERO) -> list[_Assignment]:
        """`term` may be a reduction over a chunk, which starts at `start`. The running result comes first."""
        total = Value(at.expr(self.value))
        if self.position is not None:
            assert isinstance(term, Reduce)
            best, found = map(Value, first_best(term))
            beats = total < best if self.combine == "argmax" else best < total
            beats = beats | (best.op("ne", best) & total.op("eq", total)) if term.body.dtype.is_float else beats
            position = Value(at.expr(self.position))
            moved = select(beats, found + Value(ex.value_of(start)), position)
            return [(total.expr, select(beats, best, total).expr), (position.expr, moved.expr)]
        if self.lost is None:
            return [(total.expr, ex.op(COMBINERS[self.combine], total.expr, term))]
        owed = ex.op("add", lost := at.expr(self.lost), term)
        grown = ex.op("add", total.expr, owed)
        return [(total.expr, grown), (lost, long_sums.compensation(total.expr, owed, grown))]


def _affinity(reads: Sequence[Load], axis: Var) -> int:
    """Returns how well the axis suits the lanes."""
    steps = [packed_stride(read, axis) for read in reads]
    return sum(1 if step is ix.ONE else 0 if step is ix.ZERO else -1 for step in steps)


def _scatters(out: Load, value: Expr, rows: Var, lanes: Var) -> bool:
    """Returns whether a local tile is best filled across its own rows, since its sources lie along the other axis.

    Each row of a source is then transferred whole, converted in vectors, and scattered into a column of the tile.
    """
    reads = [read for read in ex.loads(value) if not buffer_of(read).local and {rows, lanes} <= read.free]
    can_scatter = buffer_of(out).local and out.dtype.size >= 4 and stride_of(out, rows) not in (None, ix.ZERO)
    return can_scatter and _affinity(reads, rows) > max(_affinity(reads, lanes), 0)


def _are_far_apart(read: Load, axis: Var) -> bool:
    """Returns whether the elements of a global tensor would move one by one in any case."""
    step = None if buffer_of(read).local or read.operands() else stride_of(read, axis)
    return step is not None and (step.const is None or abs(step.const) > WIDEST_STEP)


def _lanes_of(axes: Sequence[Var], out: Load) -> Var | None:
    return next((axis for axis in reversed(axes) if stride_of(out, axis) is ix.ONE), axes[-1] if axes else None)


def _renamed(step: Map, axes: Sequence[Var]) -> tuple[Load, Expr]:
    renaming = ex.Rewriter(dict(zip(step.axes, axes)))
    out = renaming.expr(step.out)
    assert isinstance(out, Load)
    return out, renaming.expr(step.value)


def _can_share_chunks(steps: Sequence[Statement]) -> bool:
    """Returns whether the steps are maps to global memory over one box, and touch each result at one point alone."""
    maps = [step for step in steps if isinstance(step, Map) and not buffer_of(step.out).local]
    if len(maps) < len(steps) or len(maps) > _MOST_SIBLINGS:
        return False
    if len({tuple(axis.size for axis in step.axes) for step in maps}) > 1 or not maps[0].axes:
        return False
    pairs = [_renamed(step, maps[0].axes) for step in maps]
    outs = {out.stage: out for out, _ in pairs}
    if len(outs) < len(pairs) or any(out.operands() or ex.contains(value, Reduce) for out, value in pairs):
        return False
    if len({_lanes_of(maps[0].axes, out) for out in outs.values()}) > 1:
        return False
    reads = [read for _, value in pairs for read in ex.loads(value)]
    # A chunk's operands are all fetched before any of its results is computed, so no result can say where they lie.
    if any(inner.stage in outs for read in reads for place in read.operands() for inner in ex.loads(place)):
        return False
    tests = (node.operands()[0] for _, value in pairs for node in ex.walk(value) if node.scoped())
    if any(read.stage in outs for test in tests for read in ex.loads(test)):
        return False
    return all(outs.get(read.stage, read) is read for read in reads)


def _in_runs(body: Sequence[Statement]) -> list[list[Statement]]:
    """Returns the statements in runs. One of several is a run of maps that can share their chunks."""
    runs: list[list[Statement]] = []
    for step in body:
        if runs and _can_share_chunks([*runs[-1], step]):
            runs[-1].append(step)
        else:
            runs.append([step])
    return runs


class Legalizer:
    def __init__(self, room: Room, has_short_rows: bool = False) -> None:
        """With `has_short_rows`, a chunk is likely to hold whole rows, so the next chunk is that of the next rows."""
        self.room, self.builder, self.sizes = room, room.builder, room.sizes
        self.has_short_rows = has_short_rows
        self.times = itertools.count()

    def block(self, body: Sequence[Statement]) -> None:
        builder = self.builder
        for step, *siblings in _in_runs(body):
            time, *_ = itertools.islice(self.times, 1 + len(siblings))
            if isinstance(step, For | If):
                with builder.nested() as inner:
                    self.block(step.body)
                builder.body.append(replace(step, body=inner))
            elif isinstance(step, Let):
                self.sizes.learn(step.var, step.value)
                builder.body.append(step)
            elif isinstance(step, Barrier):
                builder.body.append(step)
            elif isinstance(step, Contract):
                builder.body += [Comment(brief(step)), step]
            elif isinstance(step, Sweep):
                self.room.move_to(time)
                self._scan(step)
            else:
                assert isinstance(step, Map)
                self.room.move_to(time)
                maps = [each for each in (step, *siblings) if isinstance(each, Map)]
                if siblings and self.room.least >= len(maps) * _LEAST_ROOM:
                    builder.body += [Comment(brief(each)) for each in maps]
                    self._stream(step.axes, [self._along(each, step.axes) for each in maps])
                    continue
                for each in maps:
                    builder.body.append(Comment(brief(each)))
                    self._map(each.axes, each.out, self._simplified(each.value))

    def _along(self, step: Map, axes: Sequence[Var]) -> tuple[Load, Expr]:
        out, value = _renamed(step, axes)
        return out, self._simplified(value)

    def _simplified(self, value: Expr) -> Expr:
        """Returns a formula in which the divisions of a tile's subscripts show what the whole tile shares."""
        indices = (x for node in ex.walk(value) for x in node.indices())
        is_simplest = all(self.sizes.with_aligned_quotients(x) is x for x in indices)
        return value if is_simplest else AlignedQuotients(self.room).expr(value)

    def _update(self, name: str, axes: Sequence[Var], pairs: Sequence[_Assignment]) -> None:
        targets = tuple(out for out, _ in pairs if isinstance(out, Load))
        self.builder.body.append(Update(tuple(axes), targets, tuple(value for _, value in pairs), name))

    @contextlib.contextmanager
    def _around(self, axes: Sequence[Var], *inner: Var | None) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for axis in (axis for axis in axes if axis not in inner):
                loops.enter_context(self.builder.over(axis))
            yield

    def _map(self, axes: Sequence[Var], out: Load, value: Expr, least_room: int = _LEAST_ROOM) -> None:
        lanes = _lanes_of(axes, out)
        if lanes and self.room.least >= 2 * _LEAST_ROOM and (shared := next(self._shared(value, {lanes}), None)):
            with self._around(axes, lanes), self.room.frame():
                result = self.room.take(buffer(f"{out.stage.name}.{shared.combine}", shared.dtype, 0, Space.LOCAL), 1)
                self._map([], result.at(0), shared)
                self._map([lanes], out, ex.replace(value, {shared: result.at(0)}), least_room)
            return
        total = next((node for node in ex.reductions(value) if reads_global(node.body)), None)
        if total is not None and self.room.least >= least_room:
            self._reduce(axes, out, value, total)
            return
        if not reads_global(out) and not reads_global(value):
            self.builder.body.append(Map(tuple(axes), out, value))
            return
        if isinstance(value, Load) and buffer_of(value).local != buffer_of(out).local:
            is_run = lanes is None or (stride_of(value, lanes) is ix.ONE and stride_of(out, lanes) is not ix.ZERO)
            if is_run or (len(axes) == 1 and stride_of(out, lanes) is ix.ONE and _are_far_apart(value, axes[0])):
                others = [axis for axis in axes if axis is not lanes]
                with self.room.unless_empty(axes):
                    self.builder.body.append(Copy((*others, lanes) if lanes else (), out, value))
                return
        self._stream(axes, [(out, value)])

    def _shared(self, value: Expr, varying: set[Var]) -> Iterator[Reduce]:
        """Yields the reductions that are sure to be evaluated and vary with none of these axes, the innermost first."""
        for total in (total for total in ex.reductions(value) if reads_global(total.body)):
            if all(ix.nonneg(axis.size - 1, self.sizes.facts) for axis in total.axes):
                yield from self._shared(total.body, {*varying, *total.axes})
            if total.free.isdisjoint(varying):
                yield total

    def _stream(self, axes: Sequence[Var], maps: Sequence[tuple[Load, Expr]]) -> None:
        """Takes maps through one loop over chunks. Each reads the results of those before it from local memory."""
        out, value = maps[0]
        lanes = _lanes_of(axes, out)
        others = [axis for axis in axes if axis is not lanes]
        transposed = [read for read in ex.loads(value) if stride_of(read, lanes) not in (ix.ZERO, ix.ONE)]
        across = (axis for axis in others for read in transposed if packed_stride(read, axis) is ix.ONE)
        rows = next(across, others[-1] if others else None)
        if rows and lanes and _scatters(out, value, rows, lanes):
            rows, lanes = lanes, rows
        with self._around(axes, rows, lanes):
            chunks, places, updates = Chunks(self.room, rows, lanes, results=len(maps)), dict[Expr, Expr](), []
            for out, value in maps:
                value = chunks.reads(ex.replace(value, places))
                places[out] = chunks.writes(out, value)
                updates += [(out.stage.name, places[out], value)] * (places[out] is not value)
            with chunks.each() as chunk:
                for name, place, value in updates:
                    self._update(name, list(chunk.of.values()), [(chunk.expr(place), chunk.expr(value))])

    @contextlib.contextmanager
    def _groups(self, axes: Sequence[Var], terms: Sequence[Var], reads: Sequence[Load]) -> Iterator[_Group]:
        """Opens the loops over the results of a reduction or a scan."""
        lanes = self.sizes.lanes
        free = [axis for axis in axes if all(axis not in var.size.free for var in terms)]
        best = max(reversed(free), key=lambda axis: _affinity(reads, axis), default=None)
        # A few terms, such as the taps of a filter, would leave most lanes idle.
        are_few = self.sizes.fits(terms[-1].size, few_lanes(lanes))
        rival = _affinity(reads, terms[-1])
        across = best is not None and _affinity(reads, best) > (min(rival, 0) if are_few else rival)
        axis = best if across else free[-1] if free else None
        count = max(min(self.room.least // 32, 128) // lanes, 1) * lanes
        count = count if across else lanes if self.has_short_rows else few_lanes(lanes)
        with self._around(axes, axis), self.room.frame():
            if axis is None:
                yield _Group(None, False, 1, {})
            elif self.sizes.fits(axis.size, count):
                yield _Group(axis, across, count, {})
            else:
                with self.room.parts(axis, ix.index(count), "group") as span:
                    part = Var(axis.name, span.length)
                    yield _Group(part, across, count, {axis: span.start + part})

    def _totals(self, name: str, combine: str, dtype: DType, group: _Group, additions: Index) -> _Totals:
        totals = _Totals(self.room, name, combine, dtype, group, additions)
        self._update(name, group.axes, totals.first)
        return totals

    def _chunks(self, group: _Group, k: Var) -> Chunks:
        if group.across:
            return Chunks(self.room, k, group.axis)
        return Chunks(self.room, group.axis, k, along_lanes=not self.has_short_rows)

    def _reduce(self, axes: Sequence[Var], out: Load, value: Expr, total: Reduce) -> None:
        name, (*outer, k) = out.stage.name, total.axes
        with self._groups(axes, total.axes, ex.loads(total.body)) as group:
            additions = ix.product(var.size for var in total.axes)
            is_nested = any(reads_global(inner.body) for inner in ex.reductions(total.body))
            additions = additions if group.across or outer or is_nested else additions // self.sizes.lanes
            totals = self._totals(name, total.combine, total.body.dtype, group, additions)
            with self._around(outer):
                extent = k.size if ix.nonneg(k.size) else ix.maximum(k.size, 0)
                along = Var(k.name, self.sizes.named(f"{k.name}_terms", extent))
                term = ex.substitute(total.body, {**group.values, k: along})
                batch = self._batch(group, term.dtype) if is_nested else 0
                if batch:
                    self._add_stored_terms(totals, total, along, term, batch)
                else:
                    self._add_terms(totals, total, along, term)
            stand_in = buffer("total", total.dtype, 1, Space.LOCAL).at(0)
            rest = ex.substitute(ex.replace(value, {total: stand_in}), group.values)
            place = ex.substitute(out, group.values)
            assert isinstance(place, Load)
            self._map(group.axes, place, ex.replace(rest, {stand_in: totals.position or totals.value}))

    def _add_terms(self, totals: _Totals, total: Reduce, along: Var, term: Expr) -> None:
        chunks = self._chunks(totals.group, along)
        term = chunks.reads(term)
        with chunks.each() as chunk:
            part = Reduce(total.dtype, total.combine, (chunk.of[along],), chunk.expr(term))
            pairs = totals.added(part, chunk, chunk.box[along].start)
            self._update(totals.name, [chunk.of[axis] for axis in totals.group.axes], pairs)

    def _batch(self, group: _Group, dtype: DType) -> int:
        """Returns how many terms of each result can be stored, with room left for the reductions within them."""
        spare = min(self.room.least - _LEAST_INNER_ROOM, self.room.least // 4)
        count = spare // (self.sizes.lanes * dtype.size) * self.sizes.lanes // group.capacity
        return max(min(count, self.sizes.lanes), 0)

    def _add_stored_terms(self, totals: _Totals, total: Reduce, along: Var, term: Expr, batch: int) -> None:
        """Terms that hold reductions of their own are first computed into local memory, `batch` at a time."""
        room, group = self.room, totals.group
        with room.frame(), room.parts(along, ix.index(batch), "batch") as span:
            stored = room.take(buffer(f"{totals.name}.terms", term.dtype, 0, Space.LOCAL), group.capacity * batch)
            k, again, result = Var(along.name, span.length), Var(along.name, span.length), group.axis or 0
            places = [
                stored.at(x * group.capacity + result if group.across else x + result * batch) for x in (k, again)
            ]
            axes = [k, *group.axes] if group.across else [*group.axes, k]
            self._map(axes, places[0], ex.substitute(term, {along: span.start + k}), _LEAST_INNER_ROOM)
            part = Reduce(total.dtype, total.combine, (again,), places[1])
            self._update(totals.name, group.axes, totals.added(part, ex.Rewriter(), span.start))

    def _scan(self, op: Sweep) -> None:
        assert op.combine is not None, "a scatter comes as maps in a loop"
        name, (k,) = op.out.stage.name, op.ordered
        self.builder.body.append(Comment(f"{name} = the running {op.combine} along {k}"))
        with self._groups(op.axes, [k], [op.out]) as group:
            totals, chunks = self._totals(name, op.combine, op.value.dtype, group, k.size), self._chunks(group, k)
            is_along = not group.across and op.value.dtype.size == 4 and stride_of(op.out, k) is ix.ONE
            is_prefix = is_along and not self.sizes.fits(k.size, few_lanes(self.sizes.lanes))
            before = buffer(f"{name}.before", op.value.dtype, 0, Space.LOCAL)
            if is_prefix:
                self.room.take(before, group.capacity)
            term = chunks.reads(ex.substitute(op.value, group.values))
            place = chunks.writes(buffer_of(op.out).at(ex.substitute_index(op.out.subscripts[0], group.values)))
            with chunks.each() as chunk:
                if is_prefix:
                    self._add_prefixes(totals, chunk, k, chunk.expr(place), chunk.expr(term), before)
                else:
                    pairs = totals.added(chunk.expr(term), chunk)
                    self._update(name, list(chunk.of.values()), [*pairs, (chunk.expr(place), pairs[0][1])])

    def _add_prefixes(self, totals: _Totals, chunk: Chunk, k: Var, place: Expr, term: Expr, before: Buffer) -> None:
        """Scans a chunk by itself, which vectors can do, and then adds what came `before` it to each result."""
        assert isinstance(place, Load)
        rows, along = [chunk.of[axis] for axis in totals.group.axes], chunk.of[k]
        earlier, so_far = chunk.expr(before.at(totals.group.axis or 0)), chunk.expr(totals.value)
        so_far = so_far if totals.lost is None else ex.op("add", so_far, chunk.expr(totals.lost))
        self.builder.body.append(Sweep(tuple(rows), (along,), place, term, totals.combine))
        whole = ex.substitute(place, {along: along.size - 1})
        self._update(totals.name, rows, [(earlier, so_far), *totals.added(whole, chunk)])
        self._update(totals.name, [*rows, along], [(place, ex.op(COMBINERS[totals.combine], earlier, place))])
