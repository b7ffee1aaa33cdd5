"""Tiles one task of a scatter whose elements are shared among the tasks, as `sharing.py` describes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from texpr.codegen.buffers import buffer_of
from texpr.codegen.tile import Let, Sweep
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, U8
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS, identity
from texpr.schedule.builder import Box, Span, TileBuilder
from texpr.schedule.plan import UNLIMITED
from texpr.schedule.sharing import Owners, PrivateCopies
from texpr.schedule.writes import Write

_MOST_STAGED = 4096  # elements


def sweep_of(axes: Sequence[Var], ordered: Sequence[Var], write: Write) -> Sweep:
    """With nothing `ordered`, a write that combines is atomic."""
    write = replace(write.when_taken(), where=write.where)
    combination = None if ordered else write.combination
    if combination is not None:
        write = replace(write, value=combination[1])
    return Sweep(tuple(axes), tuple(ordered), write.out, write.formula, combination and combination[0])


def _whole(axis: Var) -> Span:
    return Span(ix.ZERO, axis.size)


@contextlib.contextmanager
def _pieces(builder: TileBuilder, name: str, within: Span, length: Index) -> Iterator[Span]:
    with builder.loop(f"{name}_piece", ix.ceildiv(within.length, length)) as number:
        yield builder.span(name, number, length, 1, within)


def _staged_count(builder: TileBuilder, bytes_each: int) -> Index:
    """Returns how many elements to bring into local memory at a time. They take at most a quarter of it."""
    most = min(builder.machine.local_bytes // 4 // bytes_each, builder.depth // 4, _MOST_STAGED)
    return ix.index(1 << max(most, 1).bit_length() - 1)


def _write_row(builder: TileBuilder, write: Write, box: Box, rows: Sequence[Var]) -> None:
    """Writes one element. Where the plan limits a tile, a long row goes in pieces."""
    spans, room = {axis: _whole(axis) for axis in rows} | dict(box), ix.index(builder.depth)
    with contextlib.ExitStack() as loops:
        for position, axis in enumerate(reversed(rows) if builder.depth < UNLIMITED else ()):
            most = builder.capacity(spans[axis].length) if position < 2 else ix.ONE
            length = builder.size(f"{axis.name}_tile", ix.maximum(ix.minimum(most, room), 1))
            spans[axis] = loops.enter_context(_pieces(builder, axis.name, spans[axis], length))
            room = room // length
        point = builder.point(spans, rows)
        builder.map(point.axes, point.expr(write.out), point.expr(write.value))


def tile_owned(builder: TileBuilder, write: Write, owners: Owners, task: Index) -> None:
    element, rows, count = owners.element, owners.rows, builder.size("owners", owners.count)
    builder.body.append(Let(owner := Var(builder.names.fresh("owner"), count), task % count))
    box: dict[Var, Span] = {}
    if rows and owners.width is not rows[0].size:
        width = builder.size("slice", owners.width)
        box[rows[0]] = builder.span(rows[0].name, task // count, width, 1, _whole(rows[0]))
    with _pieces(builder, element.name, _whole(element), _staged_count(builder, U8.size)) as span:
        each = Var(element.name, span.length)
        table = buffer_of(builder.dense("owner_of", U8, [each]))
        builder.map([each], table.at(each), owners.table.at(span.start + each))
        is_own = ex.op("eq", *(ex.cast(side, I32) for side in (table.at(each), ex.value_of(owner))))
        taken, box[element] = write.when_taken(), Span(span.start + each, ix.ONE)
        if builder.machine.threads > 1:  # each thread keeps to its own columns, so no step needs a barrier
            point = builder.point(box, rows)
            builder.body.append(sweep_of(point.axes, [each], replace(taken.rewritten(point), where=is_own)))
            return
        with builder.over(each), builder.when(is_own):
            _write_element(builder, taken, box, rows)


def _write_element(builder: TileBuilder, write: Write, box: Box, rows: Sequence[Var]) -> None:
    """A row's subscripts are read once, though both its load and its store need them."""
    if rows and write.out.operands():
        rewriter = ex.Rewriter()
        for value in write.out.operands():
            rewriter.done[value] = builder.dense("subscript", value.dtype, [])
            builder.map([], rewriter.done[value], builder.point(box, []).expr(value))
        write = write.rewritten(rewriter)
    _write_row(builder, write, box, rows)


def tile_private(builder: TileBuilder, write: Write, private: PrivateCopies, task: Index) -> None:
    size, dtype = builder.size("places", buffer_of(write.out).size), private.copies.dtype
    assert write.combination is not None
    combine, term = write.combination
    window, part = builder.size("window", private.window), builder.size("part", private.part)
    windows = builder.size("windows", ix.maximum(ix.ceildiv(size, window), 1))
    number, within = (task, ix.ZERO) if private.rows or private.is_atomic else ix.divide(task, windows)
    places = builder.span("place", within, window, 1, Span(ix.ZERO, size))
    elements = builder.span("part", number, part, 1, _whole(private.element))

    place = Var("place", places.length)
    copy = buffer_of(builder.dense(f"{write.out.stage.name}.copy", dtype, [place]))
    builder.map([place], copy.at(place), ex.const(identity(combine, dtype), dtype))
    out = copy.at(write.out.subscripts[0] - places.start)
    local = Write(out, ex.op(COMBINERS[combine], out, ex.cast(term, dtype)), write.where)
    if private.is_atomic:
        point = builder.point({private.element: elements}, [private.element, *private.rows])
        builder.body.append(sweep_of(point.axes, (), local.rewritten(point)))
    else:
        _Staging(builder, local, private, places.length).emit(combine, ex.cast(term, dtype), elements)
    builder.map([place], private.copies.at(number * size + places.start + place), copy.at(place))


class _Staging:
    """Computes the places and the terms of many elements at a time, so that only combining them is done in order."""

    def __init__(self, builder: TileBuilder, write: Write, private: PrivateCopies, places: Index) -> None:
        self.builder, self.write, self.places = builder, write, places
        self.element, self.rows = private.element, private.rows

    def _operands(self) -> list[Load]:
        """Returns the reads that are safe for every element, which a branch or a check would make one at a time."""
        formula = self.write.formula
        if any(memory.space is None for memory in self.builder.machine.memories):  # a cache serves those
            return []
        return [
            read
            for read in ex.loads(formula)
            if {var for var in read.free if not var.is_dim} == {self.element} and not buffer_of(read).local
            if not read.operands() and ix.in_range(read.subscripts[0], buffer_of(read).size)
        ]

    def emit(self, combine: str, term: Expr, elements: Span) -> None:
        builder, write, element, operands = self.builder, self.write, self.element, self._operands()
        start = ex.substitute_index(write.out.subscripts[0], dict.fromkeys(self.rows, 0))
        bytes_each = I32.size + term.dtype.size + sum(read.dtype.size for read in operands)
        with _pieces(builder, element.name, elements, _staged_count(builder, bytes_each)) as span:
            point = builder.point({element: span}, [element], keep=[element])
            (each,) = point.axes

            def staged(name: str, value: Expr) -> Load:
                builder.map([each], tile := builder.dense(name, value.dtype, [each]), value)
                return tile

            for read in operands:
                point.done[read] = staged(f"{read.stage.name}.tile", point.expr(read))
            key = ex.op("select", write.where, ex.cast(ex.value_of(start), I32), ex.const(-1, I32))
            keys = staged("place_of", point.expr(key))
            if not self.rows and element in term.free:
                term = staged("term_of", point.expr(term))
            is_inside = ex.op(
                "and", ex.op("le", ex.const(0, I32), keys), ex.op("lt", keys, ex.cast(ex.value_of(self.places), I32))
            )
            out = buffer_of(write.out).at(write.out.subscripts[0] - start + ex.index_of(keys))
            self._in_order(Write(out, ex.op(COMBINERS[combine], out, term), is_inside), each, span)

    def _in_order(self, write: Write, each: Var, span: Span) -> None:
        builder = self.builder
        if builder.machine.threads > 1:  # a barrier for each step would be too slow
            point = builder.point({self.element: Span(span.start + each, ix.ONE)}, self.rows)
            builder.body.append(sweep_of(point.axes, [each], write.rewritten(point)))
            return
        with builder.loop(each.name, each.size) as number:
            box = {each: Span(number, ix.ONE), self.element: Span(span.start + number, ix.ONE)}
            with builder.when(builder.point(box, []).expr(write.where)):
                _write_row(builder, write, box, self.rows)
