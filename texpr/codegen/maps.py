"""Lowers the tile IR's control flow and maps to loops of explicit vectors, or of scalars."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from texpr.codegen import loop, tile
from texpr.codegen.buffers import FAULT, Buffer, buffer_of
from texpr.codegen.expand import Expander, Rule
from texpr.codegen.reduce import INDEPENDENT, gathers, heaviest, lane_cost, spread_cost
from texpr.codegen.shuffles import short_stride, write_interleaved
from texpr.codegen.tile import Contract, Map
from texpr.codegen.vectorize import Context, Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Apply, Expr, Load, Reduce
from texpr.ir.index import Facts, Index, IndexLike, Var

SHORT_AXIS = 8
_WORTH_SHARING, _READ_COST = 16, 4  # in operations


def restricted(op: Map, ranges: Mapping[Var, tuple[IndexLike, IndexLike]]) -> Map:
    """The map over a part of its axes: for each, a start and a length."""
    axes = {axis: Var(axis.name, length) for axis, (_, length) in ranges.items()}
    values = {axis: axes[axis] + start for axis, (start, _) in ranges.items()}
    out = ex.substitute(op.out, values)
    assert isinstance(out, Load)
    return Map(tuple(axes.get(axis, axis) for axis in op.axes), out, ex.substitute(op.value, values))


class Lowering:
    """Walks a kernel's body. A target supplies the operations that its machine uses, and may do better for maps."""

    def __init__(self, context: Context, rules: Sequence[Rule]) -> None:
        self.context, self.builder, self.rules = context, context.builder, rules

    def block(self, body: Sequence[tile.Statement]) -> None:
        steps = list(reversed(body))
        while steps:
            step = steps.pop()
            if isinstance(step, tile.Let | tile.For | tile.If):
                self.decides(step)
            if (
                isinstance(step, tile.If)
                and steps
                and isinstance(other := steps[-1], tile.If)
                and _is_else(step, other)
            ):
                steps.pop()
                for holds in self.builder.either(self._condition(step)):
                    self.block(step.body if holds else other.body)
            else:
                self.statement(step)

    def statement(self, step: tile.Statement) -> None:
        builder = self.builder
        match step:
            case tile.Let(var, value):
                builder.emit(loop.Let(var, Emitter(self.context).index(Expander(self.rules).index(value))))
            case tile.For():
                self.repeat(step)
            case tile.If():
                with builder.when(self._condition(step)):
                    self.block(step.body)
            case tile.Comment(text):
                builder.emit(loop.Comment(text))
            case tile.Slot(own, ring, number, _):
                builder.emit(loop.Place(own, ring, number * ring.strides[0] * ring.dtype.size))
            case tile.Start():
                builder.ahead_of = step.ahead_of
                self.start(step)
                builder.ahead_of = None
            case tile.Wait():
                self.wait(step)
            case tile.Barrier():
                self.barrier()
            case _:
                assert not isinstance(step, tile.Role), "a target lowers the roles of a task together"
                self.operation(step)

    def decides(self, step: tile.Let | tile.For | tile.If) -> None:
        """A target notes here what a definition, a loop's extent or a condition is about to read."""

    def _condition(self, step: tile.If) -> loop.Operand:
        return Emitter(self.context).value(self.expanded(step.condition))

    def repeat(self, step: tile.For) -> None:
        extent = Emitter(self.context).index(Expander(self.rules).index(step.var.size))
        with self.builder.loop(step.var, step.start, extent, step.step, rings=step.rings, likely=step.likely):
            self.block(step.body)

    def start(self, group: tile.Start) -> None:
        """Where copies cannot run beside arithmetic, they are complete when they have been started."""
        self.block(group.body)

    def wait(self, step: tile.Wait) -> None:
        pass

    def barrier(self) -> None:
        raise AssertionError("this target's cores are not in clusters")

    def operation(self, op: tile.Operation) -> None:
        """A target extends this with the operations that its strategy writes."""
        if isinstance(op, Contract):
            op = _as_reduction(op)
        assert isinstance(op, Map), f"this target cannot lower {type(op).__name__}"
        self.map(op)

    def expanded(self, e: Expr) -> Expr:
        return Expander(self.rules).expr(e)

    def expanded_access(self, access: Load) -> Load:
        result = self.expanded(access)
        assert isinstance(result, Load)
        return result

    def map(self, op: Map) -> None:
        out, value = self.expanded_access(op.out), self.expanded(op.value)
        axis, lanes = self._lanes(op)
        field = _field_axis(op, axis) if axis is not None and lanes > 1 else None
        shared = [field] if field else _sharing_axes(op, axis) if axis is not None and lanes > 1 else []
        outer = [other for other in op.axes if other is not axis and other not in shared]
        with contextlib.ExitStack() as blocks:
            emitter = Emitter(self.context)
            for other in outer:
                blocks.enter_context(self.builder.loop(other, 0, other.size))
            if axis is None:
                emitter.store(out, emitter.value(value))
                return
            if shared:
                (self._interleaved if field else self._sharing)(emitter, Map((*shared, axis), out, value))
                return
            emitter = blocks.enter_context(emitter.hoisted([value, *out.operands()], axis, axis.size))
            for arm in self._arms(emitter, value, axis):
                is_exact = self.context.any_width and axis.size.const and _is_straight([out, arm], axis)
                for strip in (
                    emitter.exact_strips(axis, axis.size.const or 0, lanes)
                    if is_exact
                    else emitter.strips(axis, ix.ZERO, axis.size, lanes)
                ):
                    strip.store(out, strip.value(arm))

    def _sharing(self, emitter: Emitter, op: Map) -> None:
        """Takes one vector along the last axis at a time, through all of the other axes."""
        *shared, lane = op.axes
        for strip in emitter.strips(lane, ix.ZERO, lane.size, self.context.vector):
            with contextlib.ExitStack() as loops:
                for node in ex.walk(op.value, scopes=False):
                    if node.free.isdisjoint(shared):
                        strip.value(node)
                for axis in shared:
                    loops.enter_context(self.builder.loop(axis, 0, axis.size))
                strip.store(op.out, strip.value(op.value))

    def _interleaved(self, emitter: Emitter, op: Map) -> None:
        """Computes a vector for each field of some short records, and stores whole records."""
        field, lane = op.axes
        first = ex.substitute_index(op.out.subscripts[0], {field: 0})
        fields = [ex.substitute(op.value, {field: number}) for number in range(field.size.const or 0)]
        for strip in emitter.strips(lane, ix.ZERO, lane.size, self.context.vector):
            values = [self.builder.variable("field", strip.value(value), strip.lanes) for value in fields]
            write_interleaved(self.builder, buffer_of(op.out).at(strip.index(first)), values, strip.mask)

    def _arms(self, emitter: Emitter, value: Expr, axis: Var) -> Iterator[Expr]:
        """A choice that is the same all along the axis is made outside its loop."""
        if (
            not isinstance(value, Apply)
            or value.op != "branch"
            or axis in value.args[0].free
            or not self.context.any_width
        ):
            yield value
            return
        condition = emitter.value(value.args[0])
        for arm, taken in zip(value.args[1:], (condition, self.builder.op("not", condition))):
            with self.builder.when(taken):
                yield arm

    def _lanes(self, op: Map) -> tuple[Var | None, int]:
        """The axis to spread over lanes, if any, and how many lanes to take at a time."""
        vector, total = self.context.vector, heaviest(op.value)
        if vector == 1:
            return (op.axes[-1] if op.axes else None), 1
        reads = ex.loads(total.body) if total else ex.loads(op.value)
        store = None if total else op.out
        arithmetic = ex.cost(total.body if total else op.value) / 2
        costs: dict[Var | None, float] = {
            axis: lane_cost(reads, axis, vector, store) + arithmetic / vector for axis in reversed(op.axes)
        }
        costs[None] = lane_cost(reads, None, vector, store) + arithmetic
        if total is not None:
            costs[None] = min(costs[None], spread_cost(total, vector) + arithmetic / vector)
        axis = min(costs, key=costs.__getitem__)
        is_scattered = axis is not None and any(gathers(read, axis, vector) for read in reads)
        is_scattered |= axis is not None and store is not None and _stride(store, axis) is not ix.ONE
        return axis, vector * (1 if is_scattered or arithmetic > 40 else INDEPENDENT if total or arithmetic > 6 else 2)


def _field_axis(op: Map, lane: Var) -> Var | None:
    """Returns the short axis that fills the gaps between the lanes of a store, if there is one."""
    fills = (axis for axis in op.axes if axis.size.const == short_stride(op.out, lane) and axis.size.const)
    found = next((axis for axis in fills if _stride(op.out, axis) is ix.ONE), None)
    return None if ex.contains(op.value, Reduce) else found


def _sharing_axes(op: Map, lane: Var) -> list[Var]:
    """Returns the short axes along which each vector needs much of the same work. Their loops are the innermost."""
    found, nodes = list[Var](), [node for node in ex.walk(op.value, scopes=False) if lane in node.free]
    for axis in (axis for axis in op.axes if axis is not lane and 1 < (axis.size.const or 0) <= SHORT_AXIS):
        same = [node for node in nodes if axis not in node.free]
        if sum(_READ_COST if isinstance(node, Load) else 1 for node in same) >= _WORTH_SHARING:
            found, nodes = [*found, axis], same
    return found


def _is_else(first: tile.If, second: tile.If) -> bool:
    changes = set(tile.written(first.body))
    return second.condition is ex.op("not", first.condition) and changes.isdisjoint(tile.reads(first))


def _as_reduction(op: Contract) -> Map:
    """Returns the contraction as a plain sum, for a target that has no instruction for its unit."""
    i, j, k = op.loops
    total = ex.reduce("sum", [k], ex.op("mul", *(ex.cast(side, op.sums.dtype) for side in (op.a, op.b))))
    so_far = ex.op("select", op.first, ex.const(0, op.sums.dtype), op.sums)
    return Map((i, j), op.sums, ex.op("add", so_far, total))


def function_of(
    kernel: tile.Kernel, parameters: Sequence[Buffer | Var], body: Sequence[loop.Statement], facts: Facts
) -> loop.Function:
    """Returns the function of a lowered kernel, which says what it reads and writes."""
    read, written = frozenset(tile.read(kernel.body)), frozenset([*tile.written(kernel.body), FAULT])
    name, notes, body = kernel.name, kernel.notes, loop.prune(body)
    function = loop.Function(name, (*parameters, *kernel.maps), body, "kernel", notes, facts, read, written)
    function = replace(function, threads=kernel.threads + kernel.producers, resident=kernel.resident)
    return replace(function, is_persistent=kernel.is_persistent, cluster=kernel.cluster)


def _is_straight(parts: Sequence[Expr], axis: Var) -> bool:
    """Whether it has no gather, loop or branch. Across one of those, LLVM takes a vector of odd width apart."""
    nodes = [node for part in parts for node in ex.walk(part) if axis in node.free]
    skips = any(isinstance(node, Load) and _stride(node, axis) is not ix.ONE for node in nodes)
    return not skips and not any(node.scoped() for node in nodes)


def _stride(read: Load, axis: Var) -> Index | None:
    return read.subscripts[0].stride(axis)
