"""Lowers the tile IR's control flow and maps to loops of explicit vectors, or of scalars."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from texpr.codegen import loop, tile
from texpr.codegen.expand import Expander, Rule
from texpr.codegen.reduce import INDEPENDENT, heaviest, lane_cost, spread_cost
from texpr.codegen.tile import Contract, Map, Product, Sweep
from texpr.codegen.vectorize import Context, Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Op
from texpr.ir.index import Index, IndexLike, Var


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
        builder = self.builder
        for step in body:
            if isinstance(step, tile.Let):
                builder.emit(loop.Let(step.var, Emitter(self.context).index(step.value)))
            elif isinstance(step, tile.For):
                with builder.loop(step.var, 0, step.var.size):
                    self.block(step.body)
            elif isinstance(step, tile.If):
                with builder.when(Emitter(self.context).value(step.condition)):
                    self.block(step.body)
            elif isinstance(step, Map):
                self.map(step)
            elif isinstance(step, Contract):
                self.contract(step)
            elif isinstance(step, Product):
                self.product(step)
            else:
                self.sweep(step)

    def contract(self, op: Contract) -> None:
        raise NotImplementedError

    def product(self, op: Product) -> None:
        raise NotImplementedError

    def sweep(self, op: Sweep) -> None:
        raise NotImplementedError

    def expanded(self, e: Expr) -> Expr:
        return Expander(self.rules).expr(e)

    def expanded_access(self, access: Load) -> Load:
        result = self.expanded(access)
        assert isinstance(result, Load)
        return result

    def map(self, op: Map) -> None:
        out, value = self.expanded_access(op.out), self.expanded(op.value)
        axis, lanes = self._lanes(op)
        outer = [other for other in op.axes if other is not axis]
        with contextlib.ExitStack() as blocks:
            emitter = Emitter(self.context)
            for other in outer:
                blocks.enter_context(self.builder.loop(other, 0, other.size))
            if axis is None:
                emitter.store(out, emitter.value(value))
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

    def _arms(self, emitter: Emitter, value: Expr, axis: Var) -> Iterator[Expr]:
        """A choice that is the same all along the axis is made outside its loop."""
        if (
            not isinstance(value, Op)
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
        reads = ex.loads(total.body) if total else [*ex.loads(op.value), op.out]
        arithmetic = ex.cost(total.body if total else op.value) / 2
        costs: dict[Var | None, float] = {
            axis: lane_cost(reads, axis, vector) + arithmetic / vector for axis in reversed(op.axes)
        }
        costs[None] = lane_cost(reads, None, vector) + arithmetic
        if total is not None:
            costs[None] = min(costs[None], spread_cost(total, vector) + arithmetic / vector)
        axis = min(costs, key=costs.__getitem__)
        gathers = axis is not None and any(_stride(read, axis) not in (ix.ZERO, ix.ONE) for read in reads)
        return axis, vector * (1 if gathers or arithmetic > 40 else INDEPENDENT if total or arithmetic > 6 else 2)


def _is_straight(parts: Sequence[Expr], axis: Var) -> bool:
    """Whether it has no gather, loop or branch. Across one of those, LLVM takes a vector of odd width apart."""
    nodes = [node for part in parts for node in ex.walk(part) if axis in node.free]
    gathers = any(isinstance(node, Load) and _stride(node, axis) is not ix.ONE for node in nodes)
    return not gathers and not any(node.scoped() for node in nodes)


def _stride(read: Load, axis: Var) -> Index | None:
    return read.subscripts[0].stride(axis)
