"""Tiles one task of a scatter whose elements are shared among the tasks, as `sharing.py` describes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from texpr.codegen.buffers import buffer_of
from texpr.codegen.tile import Let, Sweep
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, I64, U8
from texpr.ir.expr import Apply, Check, Expr, Load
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
        _Staging(builder, local, private, places).emit(combine, ex.cast(term, dtype), elements)
    builder.map([place], private.copies.at(number * size + places.start + place), copy.at(place))


def _int(value: int) -> Expr:
    return ex.const(value, I32)


def _saturated(subscript: Expr) -> Expr:
    """Returns a subscript as an i32. One that is too large for that stays out of range of any private copy."""
    narrow = ex.cast(subscript, I32)
    if ex.cast(narrow, I64) is subscript:
        return narrow
    low, high = (ex.const(end, I64) for end in (I32.lowest, I32.highest))
    return ex.cast(ex.op("min", ex.op("max", subscript, low), high), I32)


class _Staging:
    """Computes the places and the terms of many elements at a time, so that only combining them is done in order."""

    def __init__(self, builder: TileBuilder, write: Write, private: PrivateCopies, places: Span) -> None:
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

    def _checks(self, operands: Sequence[Load]) -> list[tuple[Expr, Check, Expr]]:
        """Returns the checked subscripts that follow from `operands` alone, with their checks and unchecked values."""
        found: list[tuple[Expr, Check, Expr]] = []
        for subscript in self.write.out.operands() if operands else ():
            is_guarded = isinstance(subscript, Apply) and subscript.op == "branch"
            is_guarded = is_guarded and subscript.operands()[0] is self.write.where
            check = subscript.scoped()[0] if is_guarded else subscript
            if isinstance(check, Check) and (not is_guarded or subscript.scoped()[1] is ex.const(0, I64)):
                if set(ex.loads(check)) <= set(operands) and not ex.contains(check.value, Check):
                    where = self.write.where if is_guarded else ex.TRUE
                    found.append((subscript, check, ex.op("select", where, _saturated(check.value), _int(0))))
        return found

    def _staged(self, name: str, each: Var, value: Expr) -> Load:
        self.builder.map([each], tile := self.builder.dense(name, value.dtype, [each]), value)
        return tile

    def _checked_together(self, check: Check, each: Var, value: Expr) -> Expr:
        """Checks just the least and the largest of a tile of subscripts, which leaves the rest to vectors."""
        extent = ex.cast(ex.value_of(check.extent), I32)
        if check.wrap:
            value = self._staged("subscript", each, value)
            value = ex.op("select", ex.op("lt", value, _int(0)), ex.op("add", value, extent), value)
        tile = self._staged("subscript", each, value)
        for combine in ("min", "max"):
            other, end = Var(each.name, each.size), self.builder.dense(combine, I32, [])
            self.builder.map([], end, ex.reduce(combine, [other], buffer_of(tile).at(other)))
            self.builder.map([], end, ex.cast(ex.check(ex.cast(end, I64), check.extent, False, check.site), I32))
        return ex.cast(ex.op("min", ex.op("max", tile, _int(0)), ex.op("sub", extent, _int(1))), I64)

    def emit(self, combine: str, term: Expr, elements: Span) -> None:
        builder, write, element, operands = self.builder, self.write, self.element, self._operands()
        start, checks = (
            ex.substitute_index(write.out.subscripts[0], dict.fromkeys(self.rows, 0)),
            self._checks(operands),
        )
        bytes_each = I32.size * (1 + 2 * len(checks)) + sum(each.dtype.size for each in (term, *operands))
        with _pieces(builder, element.name, elements, _staged_count(builder, bytes_each)) as span:
            point = builder.point({element: span}, [element], keep=[element])
            (each,) = point.axes
            for read in operands:
                point.done[read] = self._staged(f"{read.stage.name}.tile", each, point.expr(read))
            for subscript, check, value in checks:
                point.done[subscript] = self._checked_together(check, each, point.expr(value))
            key = ex.op("select", write.where, ex.cast(ex.value_of(start), I32), _int(-1))
            keys = self._staged("place_of", each, point.expr(key))
            if not self.rows and element in term.free:
                term = self._staged("term_of", each, point.expr(term))
            tests = [ex.op("le", _int(0), keys), ex.op("lt", keys, ex.cast(ex.value_of(self.places.length), I32))]
            # With one window, only an element that is skipped lies outside it.
            if self.places.start is ix.ZERO:
                tests = [] if write.where is ex.TRUE else tests[:1]
            is_inside = ex.fold("and", [ex.TRUE, *tests])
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
