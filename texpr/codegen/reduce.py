"""Emits reductions: each lane with its own total, or one total with the terms spread over lanes."""

import contextlib
from collections.abc import Sequence

from texpr.codegen import long_sums
from texpr.codegen.buffers import Space, buffer
from texpr.codegen.loop import Operand, Reg, lanes_of
from texpr.codegen.shuffles import pattern_of, short_stride
from texpr.codegen.vectorize import Emitter
from texpr.graph.axes import estimate
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, F64, I32, I64
from texpr.ir.expr import Apply, Expr, Load, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS, identity

INDEPENDENT = 4  # registers of totals, to hide the latency of an add
_LONG = 128


def lane_cost(reads: Sequence[Load], axis: Var | None, vector: int, store: Load | None = None) -> float:
    """Roughly the time per element for these accesses, with `axis` spread over the lanes."""
    if axis is None:
        return len(reads) + (store is not None) + 2
    moves = sum(1.25 * vector if gathers(read, axis, vector) else 1 if _runs_on(read, axis) else 3 for read in reads)
    if store is not None:
        moves += 1 if _runs_on(store, axis) else 4 if short_stride(store, axis) else 1.25 * vector
    return (moves + 2) / min(vector, _likely(axis.size))


def _likely(size: Index) -> int:
    """A mask wastes little on a short axis, but scalar code much on a long one. So a size is long if it can be."""
    longest = ix.evaluate(size, dict.fromkeys(size.free, 1 << 16)) if size.is_size else 1
    return max(estimate(size), min(longest, _LONG))


def _runs_on(read: Load, axis: Var) -> bool:
    return read.subscripts[0].stride(axis) in (ix.ZERO, ix.ONE)


def gathers(read: Load, axis: Var, vector: int) -> bool:
    """Returns whether each lane must fetch its element by itself."""
    return not _runs_on(read, axis) and (vector == 1 or pattern_of(read.subscripts[0], axis, vector, vector) is None)


def spread_cost(node: Reduce, vector: int) -> float:
    """Returns the cost of a reduction whose last axis is spread over the lanes, with the final fold."""
    return lane_cost(ex.loads(node.body), node.axes[-1], vector) + 10 / _likely(node.axes[-1].size)


def emit_reduce(emitter: Emitter, node: Reduce, may_be_long: bool = True) -> Operand:
    vector = emitter.context.vector
    pays = vector > 1 and spread_cost(node, vector) < lane_cost(ex.loads(node.body), None, vector)
    return _Reduction(emitter, node, pays and not emitter.varies(node), may_be_long).emit()


class Total:
    """A running result in some lanes. For argmax and argmin, also where each was found."""

    def __init__(self, emitter: Emitter, node: Reduce, lanes: int) -> None:
        self.builder, self.node = emitter.builder, node
        self.neutral = ex.const(identity(node.combine, node.body.dtype), node.body.dtype)
        self.value = self.builder.variable(node.combine, self.neutral, lanes)
        self.position = None if node.combine in COMBINERS else self.builder.variable("where", ex.const(0, I64), lanes)

    def add(self, emitter: Emitter, mask: Reg | None, body: Expr | None = None) -> None:
        builder, node, body = self.builder, self.node, body or self.node.body
        if self.position is not None:
            term = emitter.value(body)
            keep = self._beats(self.value, term, ties=True)
            keep = keep if mask is None else builder.op("or", keep, builder.op("not", mask))
            builder.assign(
                self.position, builder.op("select", keep, self.position, emitter.index_value(ix.index(node.axes[0])))
            )
            builder.assign(self.value, builder.op("select", keep, self.value, term))
            return
        fuses = emitter.context.fused_multiply_add and node.combine == "sum" and node.dtype.is_float
        if fuses and isinstance(body, Apply) and body.op == "mul":
            result = builder.op("fma", *map(emitter.value, body.args), self.value)
        else:
            result = builder.op(COMBINERS[node.combine], self.value, emitter.value(body))
        builder.assign(self.value, result if mask is None else builder.op("select", mask, result, self.value))

    def _beats(self, a: Operand, b: Operand, ties: bool) -> Reg:
        """Whether `a` is the better value. A NaN beats every number."""
        builder, order = self.builder, "le" if ties else "lt"
        better = builder.op(order, b, a) if self.node.combine == "argmax" else builder.op(order, a, b)
        if not self.node.body.dtype.is_float:
            return better
        is_nan = builder.op("ne", a, a)
        return builder.op("or", better, is_nan if ties else builder.op("and", is_nan, builder.op("eq", b, b)))

    def _halves(self, whole: Reg) -> tuple[Reg, Reg]:
        half = whole.lanes // 2
        return self.builder.shuffle(whole, whole, range(half)), self.builder.shuffle(
            whole, whole, range(half, 2 * half)
        )

    def folded(self, lanes: int) -> tuple[Reg, Reg | None]:
        builder, value, position = self.builder, self.value, self.position
        while value.lanes > lanes:
            low, high = self._halves(value)
            if position is None:
                value = builder.op(COMBINERS[self.node.combine], low, high)
            else:
                first, second = self._halves(position)
                earlier = builder.op("and", self._beats(low, high, ties=True), builder.op("lt", first, second))
                keep = builder.op("or", self._beats(low, high, ties=False), earlier)
                value, position = builder.op("select", keep, low, high), builder.op("select", keep, first, second)
        return value, position


class _Reduction:
    def __init__(self, emitter: Emitter, node: Reduce, spread: bool, may_be_long: bool) -> None:
        self.builder, self.node, self.spread = emitter.builder, node, spread
        self.lanes = emitter.lanes if emitter.varies(node) else 1
        self.emitter = emitter if self.lanes > 1 else emitter.along(node.axes[-1], 1)
        accumulators = INDEPENDENT * emitter.context.vector if spread else 1
        self.run = long_sums.SHORT_RUN // 2 * accumulators  # a sum that is a little longer then gets even runs
        count = ix.product(axis.size for axis in node.axes)
        self.long = may_be_long and long_sums.needs_carry(node.combine, node.dtype, ix.ceildiv(count, accumulators))

    def emit(self) -> Operand:
        builder, node, emitter = self.builder, self.node, self.emitter
        total = Total(emitter, node, self.lanes)
        wide = F64 if emitter.context.wide_sums else F32
        carry = builder.variable("carry", ex.const(0, wide), self.lanes) if self.long else None
        *outer, axis = node.axes
        with contextlib.ExitStack() as blocks:
            for var in outer:
                blocks.enter_context(builder.loop(var, 0, emitter.index(var.size)))
            extent, ends = self._extent(emitter, axis)
            if ends is None:
                emitter = blocks.enter_context(emitter.hoisted([node.body], axis, extent))
            start, stop = ix.ZERO, extent
            if carry is not None and not ix.nonneg(self.run - extent):
                start = ix.index(first := Var("run"))
                blocks.enter_context(builder.loop(first, 0, extent, self.run))
                stop = start + builder.let("terms", ix.minimum(extent - start, self.run))
            if self.spread:
                self._across_lanes(emitter, total, start, stop)
            else:
                with builder.loop(axis, start, stop):
                    live = None if ends is None else builder.op("lt", ix.index(axis), ends)
                    total.add(emitter.inner(live), live)
            if carry is not None:
                self._flush(total, carry)
        if carry is None:
            return total.position or total.value
        return carry if wide is F32 else builder.op("cast", carry, dtype=F32)

    def _flush(self, total: Total, carry: Reg) -> None:
        builder = self.builder
        if carry.dtype is F64:
            builder.assign(carry, builder.op("add", carry, builder.op("cast", total.value, dtype=F64)))
            builder.assign(total.value, total.neutral)
            return
        # What the carry could not take starts the next run.
        before, added = (buffer(name, F32, 1, Space.REGISTERS).at(0) for name in ("carry", "run"))
        emitter, after = (
            Emitter(self.emitter.context, done={before: carry, added: total.value}),
            ex.op("add", before, added),
        )
        builder.assign(total.value, emitter.value(long_sums.compensation(before, added, after)))
        builder.assign(carry, emitter.value(after))

    def _extent(self, emitter: Emitter, axis: Var) -> tuple[Index, Operand | None]:
        """How far to loop, and where each lane ends if they differ."""
        if not emitter.varies(axis.size):
            extent = emitter.index(axis.size)
            return extent if axis.size.is_size else self.builder.let("extent", ix.maximum(extent, 0)), None
        builder, ends = self.builder, emitter.index_value(axis.size)
        most = ends if emitter.mask is None else builder.op("select", emitter.mask, ends, ex.const(0, I64))
        while isinstance(most, Reg) and (half := lanes_of(most) // 2):
            most = builder.op("max", *(builder.shuffle(most, most, range(at, at + half)) for at in (0, half)))
        return builder.let("extent", most), ends

    def _across_lanes(self, emitter: Emitter, total: Total, start: Index, stop: Index) -> None:
        builder, node, vector = self.builder, self.node, emitter.context.vector
        simple = total.position is None and ex.cost(node.body) < 40 and not ex.contains(node.body, Reduce)
        wide = vector * (INDEPENDENT if simple else 1)
        parts = {lanes: Total(emitter, node, lanes) for lanes in dict.fromkeys((wide, vector))}
        for strip in emitter.strips(node.axes[-1], start, stop, wide):
            parts[strip.lanes].add(strip, strip.mask)
        if wide > vector:
            joined = builder.op(COMBINERS[node.combine], parts[wide].folded(vector)[0], parts[vector].value)
            builder.assign(parts[vector].value, joined)
        value, position = parts[vector].folded(1)
        if total.position is not None and position is not None:
            builder.assign(total.position, position)
        else:
            builder.assign(total.value, builder.op(COMBINERS[node.combine], total.value, value))


def heaviest(value: Expr) -> Reduce | None:
    """The reduction in a formula that has the most terms."""
    found = [node for node in ex.walk(value) if isinstance(node, Reduce)]
    return max(found, key=lambda node: estimate(ix.product(axis.size for axis in node.axes)), default=None)


def first_best(total: Reduce) -> tuple[Expr, Expr]:
    """An argmax or argmin as two plain reductions: the best value, and the least position that has it."""
    (k,), term, none = total.axes, total.body, ex.const(I32.highest, I32)
    again = Var(k.name, k.size)
    best = ex.reduce(total.combine.removeprefix("arg"), [again], ex.substitute(term, {k: again}))
    is_best = ex.op("eq", term, best)
    if term.dtype.is_float:
        is_best = ex.op("or", is_best, ex.op("ne", term, term))
    first = ex.reduce("min", [k], ex.op("select", is_best, ex.cast(ex.value_of(k), I32), none))
    if ex.compare("lt", 0, k.size) is not ex.TRUE:
        first = ex.op("select", ex.op("eq", first, none), ex.const(0, I32), first)
    return best, ex.cast(first, I64)
