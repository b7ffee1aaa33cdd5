"""Contractions as register blocks: rows of `a` broadcast in place against panels of `b`.

A block's loop is a function that all of a module's contractions share, which keeps compiles short. It leaves its
sums in the first-level cache, where the epilogue finds them.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from texpr.codegen.buffers import Space, buffer, buffer_of, shifted
from texpr.codegen.loop import Builder, Function, Operand, Reg
from texpr.codegen.maps import Lowering, restricted
from texpr.codegen.tile import Map, PanelContract
from texpr.codegen.vectorize import Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I64, U32, DType
from texpr.ir.expr import Load
from texpr.ir.index import Index, Var
from texpr.schedule.strategies.cached.panels import CACHE_LINE

Sums = dict[tuple[int, int], Reg]  # a register for each row and each first column

_MOST_LINES = 64  # of the first operand, that one block asks for
_BURST = 8  # steps between prefetches
_A_STRIDE, _C_STRIDE, _PACE, _HEIGHT, _STEPS, _ADDS, _FIRST = map(
    Var, ("a_stride", "c_stride", "pace", "height", "steps", "adds", "first")
)


@dataclass(frozen=True)
class _Block:
    """The function for one shape of block. With `dot`, an element of an operand is a word of several terms."""

    dtype: DType
    heights: range
    columns: int
    dot: str | None
    prefetches: bool
    vector: int
    fuses: bool
    stored: DType  # the type of `b`, which may be narrower
    run: int  # terms of `b` that share a scale; 0 if it has none

    @property
    def name(self) -> str:
        rows = str(self.heights[0]) if len(self.heights) == 1 else f"1-{self.heights[-1]}"
        kind = self.dot or f"{self.dtype}" + f".{self.stored}" * (self.stored is not self.dtype) + f".{self.run}" * (
            self.run > 0
        )
        return f"texpr.block.{kind}.{rows}x{self.columns}" + ".ahead" * self.prefetches

    def function(self, lowering: Lowering) -> Function:
        a, b = buffer("a", U32 if self.dot else self.dtype, 0, Space.GLOBAL), buffer("b", self.stored, 0, Space.GLOBAL)
        scales = buffer("scales", self.dtype, 0, Space.GLOBAL)
        ahead = Var("ahead", signed=True)
        c, builder = buffer("c", self.dtype, 0, Space.GLOBAL), Builder()
        lanes, zero = 4 * self.vector // self.dtype.size, ex.const(0, self.dtype)

        def scale(k: Index, column: int) -> Operand:
            return builder.read(scales.at((_FIRST + k) // self.run * self.columns + column), lanes)

        def terms(k: Index, column: int, scaled: bool) -> Operand:
            value: Operand = builder.read(place := b.at(k * self.columns + column), lanes)
            if not self.dot:
                emitter = Emitter(replace(lowering.context, builder=builder), done={place: value})
                value = emitter.value(lowering.expanded(ex.cast(place, self.dtype)))
            return builder.op("mul", value, scale(k, column)) if scaled else value

        def add(total: Reg, left: Operand, right: Operand) -> None:
            if self.dot or (self.fuses and self.dtype.is_float):
                builder.assign(total, builder.op(self.dot or "fma", left, right, total))
            else:
                builder.assign(total, builder.op("add", total, builder.op("mul", left, right)))

        def add_step(k: Index, into: Sums, scaled: bool = bool(self.run)) -> None:
            parts = {j: terms(k, j, scaled) for j in range(0, self.columns, lanes)}
            for row in dict.fromkeys(row for row, _ in into):
                left = builder.splat(builder.read(a.at(_A_STRIDE * row + k)), lanes)
                for column, right in parts.items():
                    add(into[row, column], left, right)

        def add_burst(k: Index, sets: list[Sums]) -> None:
            # With one row, it is cheaper to scale the sum of a burst than each of its terms.
            scales_sum = self.run > 0 and not self.run % _BURST and len(sets[0]) == self.columns // lanes
            into = [{place: builder.variable("burst", zero, lanes) for place in sets[0]}] if scales_sum else sets
            # Given a longer body, LLVM's scheduler spills. Edges would take most of the code.
            unroll = 4 if scales_sum else max(len(sets), 2 if len(self.heights) == 1 else 1)
            with builder.loop(part := Var("part"), 0, _BURST, unroll):
                for step in range(unroll):
                    add_step(k + part + step, into[step % len(into)], bool(self.run) and not scales_sum)
            for (row, column), total in sets[0].items() if scales_sum else ():
                add(total, into[0][row, column], scale(k, column))

        for rows in self.heights:
            with builder.when(builder.compare("eq", _HEIGHT, rows) if len(self.heights) > 1 else ex.const(True, BOOL)):
                places = list(itertools.product(range(rows), range(0, self.columns, lanes)))
                # A low block has too few accumulators to hide latency, so it keeps several sets.
                count = 1 if len(places) > 6 else 2 if len(places) > 3 else 4
                sums, *others = (
                    {place: builder.variable("sum", zero, lanes) for place in places} for _ in range(count)
                )
                k, line, whole = Var("k"), Var("line"), _STEPS - _STEPS % _BURST
                with builder.loop(k, 0, whole, _BURST):
                    # Each line is asked for once: a burst of requests for one that is on its way stalls the core.
                    with builder.loop(line, 0, _PACE if self.prefetches else 0):
                        builder.call(
                            "prefetch", b.at(ahead + (k // _BURST * _PACE + line) * (CACHE_LINE // b.dtype.size))
                        )
                    add_burst(ix.index(k), [sums, *others])
                with builder.loop(k, whole, _STEPS):
                    add_step(ix.index(k), sums)
                with builder.when(builder.compare("lt", 0, _ADDS)):
                    for (row, column), total in sums.items():
                        so_far = builder.read(c.at(_C_STRIDE * row + column), lanes)
                        builder.assign(total, builder.op("add", total, so_far))
                for (row, column), total in sums.items():
                    for other in others:
                        builder.assign(total, builder.op("add", total, other[row, column]))
                    builder.write(c.at(_C_STRIDE * row + column), total, lanes)
        parameters = (a, _A_STRIDE, b, c, _C_STRIDE, ahead, _PACE, _HEIGHT, _STEPS, _ADDS, scales, _FIRST)
        return Function(self.name, parameters[: None if self.run else -2], builder.body, "helper")


def lower_contract(
    lowering: Lowering, op: PanelContract, helper: Callable[[str, Callable[[], Function]], None]
) -> None:
    builder, context, (rows, columns) = lowering.builder, lowering.context, op.block
    emitter, dtype = Emitter(context), op.c.start.dtype
    adds, last = builder.op("cast", emitter.value(ex.op("not", op.first)), dtype=I64), emitter.value(op.last)
    a_start = buffer_of(op.a.start).at(emitter.index(op.a.start.subscripts[0]))
    stored = U32 if op.dot else op.b.start.dtype
    a_stride, a_group, b_group = (
        emitter.index(op.a.stride),
        dtype.size // op.a.start.dtype.size,
        stored.size // op.b.start.dtype.size,
    )
    panels, blocks = ix.ceildiv(op.n, columns), builder.let("blocks", ix.ceildiv(op.m, rows))
    # A lone block streams `b` as fast as memory gives it, and a second stream would only slow that.
    line = CACHE_LINE // stored.size
    lines = _BURST * columns // line  # that are read in one burst
    pace = builder.let("pace", ix.minimum(ix.ceildiv(lines, blocks), ix.minimum(blocks - 1, 1) * (lines // 2)))
    panel, block = Var("panel"), Var("block")
    with builder.loop(panel, 0, panels):
        b, following = shifted(op.b.start, panel * op.b.stride), ix.ZERO
        is_whole = op.n % columns is ix.ZERO
        width = op.n if panels is ix.ONE else ix.index(columns)
        width = (
            width if is_whole or panels is ix.ONE else builder.let("width", ix.minimum(op.n - panel * columns, columns))
        )
        if op.upcoming is not None:
            is_last, beyond = ix.maximum(panel + 2 - panels, 0), op.upcoming.subscripts[0] - b.subscripts[0]
            following = builder.let("following", (op.b.stride + is_last * (beyond - op.b.stride)) // b_group)
        scales = (
            (shifted(op.scales.values.start, panel * op.scales.values.stride), op.scales.first) if op.scales else ()
        )
        with builder.loop(block, 0, blocks):
            height = builder.let("height", ix.minimum(op.m - block * rows, rows))
            c, c_stride = shifted(op.c.start, op.c.stride * rows * block + panel * columns), op.c.stride
            part, corner = None, (block * rows, panel * columns)
            if op.epilogue is not None:
                part = restricted(op.epilogue, dict(zip(op.loops, zip(corner, (height, width)))))
                if op.first is ex.TRUE and op.last is ex.TRUE:  # then every block may use the same few lines
                    sums = ex.substitute(op.result, {old: x + new for old, x, new in zip(op.loops, corner, part.axes)})
                    c, c_stride = op.c.start, ix.index(columns)
                    here = shifted(c, part.axes[0] * columns + part.axes[1])
                    part = Map(part.axes, part.out, ex.replace(part.value, {sums: here}))
                with builder.when(last):
                    _prefetch_epilogue(builder, part, columns)
            if op.soon is not None:
                with builder.when(builder.compare("eq", panel, 0)):
                    _prefetch_rows(builder, *op.soon, block * rows, rows)
            a, ahead = shifted(a_start, a_stride * rows * block), following + block * (op.k // _BURST) * pace * line
            for heights in (range(rows, rows + 1), range(1, rows)):
                if not heights or (heights[0] == rows and ix.nonneg(rows - 1 - op.m)):
                    continue
                fetches = op.upcoming is not None or heights[0] < rows
                code = _Block(
                    dtype,
                    heights,
                    columns,
                    op.dot,
                    fetches,
                    context.vector,
                    context.fused_multiply_add,
                    stored,
                    op.scales.run if op.scales else 0,
                )
                helper(code.name, lambda: code.function(lowering))
                with builder.when(builder.compare("eq" if heights[0] == rows else "lt", height, rows)):
                    moves = (
                        ix.ZERO if op.upcoming is None else pace * ix.minimum(ix.maximum(lines - block * pace, 0), 1)
                    )
                    builder.call(
                        code.name, a, a_stride // a_group, b, c, c_stride, ahead, moves, height, op.k, adds, *scales
                    )
            if part is not None:
                with builder.when(last):
                    lowering.map(part)


def _prefetch_rows(builder: Builder, row: Var, first: Load, last: Load, start: Index, count: int) -> None:
    low = builder.let("low", ix.substitute(first.subscripts[0], {row: start}))
    high = builder.let("high", ix.substitute(last.subscripts[0], {row: start + count - 1}))
    line = CACHE_LINE // first.dtype.size
    with builder.loop(at := Var("at", signed=True), low, ix.minimum(high + 1, low + _MOST_LINES * line), line):
        builder.call("prefetch", buffer_of(first).at(at))


def _prefetch_epilogue(builder: Builder, op: Map, columns: int) -> None:
    """Asks for a block's results and its other operands now, so that they arrive during its loop."""
    i, j = op.axes
    with builder.loop(i, 0, i.size):
        for access in (op.out, *ex.loads(op.value)):
            offset = access.subscripts[0]
            if not buffer_of(access).local and not offset.data and i in offset.free and offset.stride(j) is ix.ONE:
                for column in range(0, columns, CACHE_LINE // access.dtype.size):
                    builder.call("prefetch", buffer_of(access).at(ix.substitute(offset, {j: column})))
