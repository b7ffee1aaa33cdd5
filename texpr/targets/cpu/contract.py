"""Contractions as register blocks: rows of `a` broadcast in place against panels of `b`."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from texpr.codegen.loop import Builder, Function, Operand, Reg
from texpr.codegen.maps import Lowering, restricted
from texpr.codegen.tile import Contract, Matrix, buffer, buffer_of, shifted
from texpr.codegen.vectorize import Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I64, DType
from texpr.ir.expr import Load
from texpr.ir.index import Index, Var
from texpr.schedule.machine import CACHE_LINE

Sums = dict[tuple[int, int], Reg]  # a register for each row and each first column

_UNROLL, _EDGE_UNROLL = 8, 4  # edges take a small share of the time, but a large one of the code
_CHAINS = 8  # independent accumulators that keep two multiply-add units busy


@dataclass(frozen=True)
class _Block:
    """One register block's loop over the terms."""

    a: Matrix
    b: Load
    terms: Index
    columns: int
    ahead: Matrix | None  # where to prefetch, and how far to move on with each term
    vector: int
    fuses: bool
    unroll: int = _UNROLL

    def sums(self, builder: Builder, rows: int) -> Sums:
        dtype = self.b.dtype
        lanes = 4 * self.vector // dtype.size
        places = list(itertools.product(range(rows), range(0, self.columns, lanes)))
        # A low block has too few accumulators to hide latency, so it keeps several sets.
        sets = min(-(-_CHAINS // len(places)), 4) if len(places) <= 6 else 1
        totals = [{place: builder.variable("sum", ex.const(0, dtype), lanes) for place in places} for _ in range(sets)]

        def add_term(k: Index, into: Sums) -> None:
            b = {j: builder.read(shifted(self.b, k * self.columns + j), lanes) for j in range(0, self.columns, lanes)}
            for row in range(rows):
                a = builder.splat(builder.read(shifted(self.a.start, self.a.stride * row + k)), lanes)
                for column, part in b.items():
                    total = into[row, column]
                    if self.fuses and dtype.is_float:
                        builder.assign(total, builder.op("fma", a, part, total))
                    else:
                        builder.assign(total, builder.op("add", total, builder.op("mul", a, part)))

        k, whole = Var("k"), self.terms - self.terms % self.unroll
        with builder.loop(k, 0, whole, self.unroll):
            for step in range(self.unroll):
                self._prefetch(builder, ix.index(k), step)
                add_term(k + step, totals[step % sets])
        with builder.loop(k, whole, self.terms):
            add_term(ix.index(k), totals[0])
        sums = totals[0]
        for others in totals[1:]:
            sums = {place: builder.op("add", total, others[place]) for place, total in sums.items()}
        return sums

    def _prefetch(self, builder: Builder, k: Index, step: int) -> None:
        """Fetches at most half as fast as `b` is read: the next panel is spread over several blocks."""
        if self.ahead is None:
            return
        count = -(-self.unroll * self.columns * self.b.dtype.size // (2 * CACHE_LINE))
        for part in range(count):
            if part * self.unroll // count == step:
                pace = self.ahead.stride
                builder.call("prefetch", shifted(self.ahead.start, pace * k + pace * (part * self.unroll) // count))


def _accumulate(builder: Builder, sums: Sums, c: Matrix, adds: Operand) -> Sums:
    totals = {place: builder.variable("total", value, value.lanes) for place, value in sums.items()}
    with builder.when(adds):
        for (row, column), total in totals.items():
            so_far = builder.read(shifted(c.start, c.stride * row + column), total.lanes)
            builder.assign(total, builder.op("add", total, so_far))
    return totals


def _store(builder: Builder, totals: Sums, c: Matrix) -> None:
    for (row, column), total in totals.items():
        builder.write(shifted(c.start, c.stride * row + column), total, total.lanes)


def _edge_function(name: str, dtype: DType, block: tuple[int, int], vector: int, fuses: bool) -> Function:
    """A block of any height into `c`. All of a module's contractions share it for their edges."""
    a, b, c, ahead = (buffer(word, dtype, 0, local=False) for word in ("a", "b", "c", "ahead"))
    a_stride, c_stride, pace, height, terms, adds = map(
        Var, ("a_stride", "c_stride", "pace", "height", "terms", "adds")
    )
    left, out = Matrix(a.at(0), ix.index(a_stride)), Matrix(c.at(0), ix.index(c_stride))
    loops = _Block(
        left, b.at(0), ix.index(terms), block[1], Matrix(ahead.at(0), ix.index(pace)), vector, fuses, _EDGE_UNROLL
    )
    builder = Builder()
    for rows in range(1, block[0] + 1):
        with builder.when(builder.compare("eq", height, rows)):
            sums = loops.sums(builder, rows)
            _store(builder, _accumulate(builder, sums, out, builder.compare("lt", 0, adds)), out)
    return Function(name, (a, a_stride, b, c, c_stride, ahead, pace, height, terms, adds), builder.body, "helper")


def lower_contract(lowering: Lowering, op: Contract, helper: Callable[[str, Callable[[], Function]], None]) -> None:
    """Whole blocks finish in registers. Those at the edges go through `c`."""
    builder, context, (rows, columns) = lowering.builder, lowering.context, op.block
    assert op.epilogue is not None
    emitter, dtype = Emitter(context), op.c.start.dtype
    adds, last = emitter.value(ex.op("not", op.first)), emitter.value(op.last)
    a_start = buffer_of(op.a.start).at(emitter.index(op.a.start.subscripts[0]))
    panels, blocks = ix.ceildiv(op.n, columns), builder.let("blocks", ix.ceildiv(op.m, rows))
    # A lone block streams `b` as fast as memory gives it, and a second stream would only slow that.
    pace = builder.let("pace", ix.minimum(ix.ceildiv(columns, blocks), ix.minimum(blocks - 1, 1) * (columns // 2)))
    panel, block = Var("panel"), Var("block")
    with builder.loop(panel, 0, panels):
        b = shifted(op.b.start, panel * op.b.stride)
        width = (
            ix.index(columns)
            if op.n % columns is ix.ZERO
            else builder.let("width", ix.minimum(op.n - panel * columns, columns))
        )
        whole = builder.let("whole", op.m // rows * (width // columns))
        following = b
        if op.upcoming is not None:
            is_last = ix.maximum(panel + 2 - panels, 0)
            after = b.subscripts[0] + op.b.stride
            following = buffer_of(b).at(builder.let("following", after + is_last * (op.upcoming.subscripts[0] - after)))
        a = Matrix(shifted(a_start, op.a.stride * rows * block), emitter.index(op.a.stride))
        c = Matrix(shifted(op.c.start, op.c.stride * rows * block + panel * columns), op.c.stride)
        ahead = Matrix(shifted(following, block * op.k * pace), pace if op.upcoming else ix.ZERO)
        i, j = op.epilogue.axes
        if op.m.const is None or op.m.const >= rows:
            with builder.loop(block, 0, whole):
                with builder.when(last):
                    _prefetch_epilogue(builder, op, block * rows, panel * columns)
                loops = _Block(
                    a, b, op.k, columns, ahead if op.upcoming else None, context.vector, context.fused_multiply_add
                )
                totals = _accumulate(builder, loops.sums(builder, rows), c, adds)
                with builder.when(emitter.inner().value(ex.op("not", op.last))):
                    _store(builder, totals, c)
                with builder.when(last):
                    _finish_in_registers(lowering, op, totals, block * rows, panel * columns)
        with builder.loop(block, whole, blocks):
            height = builder.let("height", ix.minimum(op.m - block * rows, rows))
            name = f"texpr.edge.{dtype}.{rows}x{columns}"
            helper(name, lambda: _edge_function(name, dtype, op.block, context.vector, context.fused_multiply_add))
            adding = builder.op("cast", adds, dtype=I64)
            builder.call(name, a.start, a.stride, b, c.start, c.stride, ahead.start, ahead.stride, height, op.k, adding)
            with builder.when(last):
                lowering.map(restricted(op.epilogue, {i: (block * rows, height), j: (panel * columns, width)}))


def _prefetch_epilogue(builder: Builder, op: Contract, top: Index, left: Index) -> None:
    """Asks for the block's results and its other operands now, so that they arrive during its loop."""
    assert op.epilogue is not None
    (i, j), (rows, columns) = op.epilogue.axes, op.block
    for access in (op.epilogue.out, *ex.loads(op.epilogue.value)):
        offset = access.subscripts[0]
        if not buffer_of(access).local and not offset.data and i in offset.free and offset.stride(j) is ix.ONE:
            for row, column in itertools.product(range(rows), range(0, columns, CACHE_LINE // access.dtype.size)):
                builder.call("prefetch", buffer_of(access).at(ix.substitute(offset, {i: top + row, j: left + column})))


def _finish_in_registers(lowering: Lowering, op: Contract, totals: Sums, top: Index, left: Index) -> None:
    assert op.epilogue is not None
    builder, (i, j) = lowering.builder, op.epilogue.axes
    out, value = lowering.expanded(op.epilogue.out), lowering.expanded(op.epilogue.value)
    lane = Var("lane")
    with builder.loop(lane, 0, 1):  # binds the first lane
        emitter = Emitter(lowering.context).along(lane, totals[0, 0].lanes)
        for (row, column), total in totals.items():
            here = {i: top + row, j: left + column + lane}
            place = ex.substitute(out, here)
            assert isinstance(place, Load)
            emitter.done[ex.substitute(op.result, here)] = total
            emitter.store(place, emitter.value(ex.substitute(value, here)))
