"""The loop over the runs of a tile's rows. `runs.py` says what those are."""

import contextlib
from collections.abc import Iterator

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, IndexLike, Var
from texpr.schedule.builder import Box, Span, TileBuilder
from texpr.schedule.runs import Runs


def _small(x: IndexLike) -> Expr:
    """Returns a count within a tile as an i32, in which every machine has vectors."""
    return ex.cast(ex.value_of(x), I32)


class RunLoop:
    """With `retries`, the body may set `redo` to 1. The tile is then computed again, one row at a time."""

    def __init__(self, builder: TileBuilder, runs: Runs, box: Box, retries: bool = False) -> None:
        self.builder, self.runs, self.box, self.tile = builder, runs, box, box[runs.rows]
        self.redo = builder.scalar("redo", ex.const(0, I32)) if retries else None
        self.pairs = self.ends = None
        if runs.ends is not ex.FALSE:
            room = builder.capacity(self.tile.length)
            self.pairs = builder.bounded("pairs", self.tile.length - 1, room, may_be_empty=True)
            point = builder.point({**box, runs.rows: Span(self.tile.start, self.pairs)}, [runs.rows], [runs.rows])
            self.ends = builder.local("run.ends", I32, [room])
            end = ex.op("select", point.expr(runs.ends), _small(point.axes[0] + 1), _small(self.tile.length))
            builder.map(point.axes, self.ends.at(point.axes[0]), end)

    def _count(self) -> Index:
        if self.ends is None:
            return ix.ONE
        row = Var("row", self.pairs)
        is_end = ex.cast(ex.op("lt", self.ends.at(row), _small(self.tile.length)), I32)
        return ex.index_of(self.builder.scalar("run.count", ex.reduce("sum", [row], is_end))) + 1

    def _next(self, cursor: Load) -> tuple[Index, Index]:
        """Moves the cursor past a run, and returns where that starts and ends."""
        assert self.ends is not None
        builder, row, length = self.builder, Var("row", self.pairs), self.tile.length
        start = builder.let("run_start", ix.maximum(ex.index_of(cursor), 0))
        later = ex.op("select", ex.op("lt", _small(start), self.ends.at(row)), self.ends.at(row), _small(length))
        builder.map([], cursor, ex.op("min", ex.reduce("min", [row], later), _small(length)))
        return start, ex.index_of(cursor)

    @contextlib.contextmanager
    def each(self) -> Iterator[Box]:
        builder, tile, rows = self.builder, self.tile, self.runs.rows
        count, cursor = self._count(), self.ends and builder.scalar("run.cursor", ex.const(0, I32))
        with builder.loop("attempt", ix.index(1 + (self.redo is not None)), likely=1) as again:
            count = count + again * (ex.index_of(self.redo) * tile.length - count) if self.redo else count
            with builder.loop("run", builder.let("runs", ix.maximum(count, 0)), likely=1) as run:
                start, end = self._next(cursor) if cursor else (ix.ZERO, tile.length)
                length = ix.minimum(again + (1 - again) * (end - start), tile.length)
                first = builder.let(f"{rows.name}_first", tile.start + again * run + (1 - again) * start)
                length = builder.bounded(f"{rows.name}_run", length, builder.capacity(tile.length))
                yield {**self.box, rows: Span(first, length), self.runs.first: Span(first, ix.ONE)}
