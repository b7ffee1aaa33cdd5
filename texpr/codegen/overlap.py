"""Lowers loops whose transfers run beside their arithmetic, as a pipeline of load, compute and store."""

import abc
from collections.abc import Callable, Sequence

from texpr.codegen import loop, tile
from texpr.codegen.maps import Lowering
from texpr.codegen.staged import Overlapped, moved, reads, written
from texpr.codegen.tile import Buffer, Map
from texpr.codegen.vectorize import Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index, Var


class OverlapLowering(Lowering, abc.ABC):
    @abc.abstractmethod
    def start(self, transfer: Map) -> None:
        """Starts a transfer without waiting for it."""

    @abc.abstractmethod
    def turn(self, pairs: Sequence[tuple[Buffer, Buffer]]) -> None:
        """Waits for the transfers and the arithmetic, then exchanges the buffers of each pair."""

    def block(self, body: Sequence[tile.Statement]) -> None:
        steps = list(reversed(body))
        while steps:
            step = steps.pop()
            if isinstance(step, tile.For):
                self.repeat(step.var, ix.ZERO, ix.ONE, step.body)
            elif (
                isinstance(step, tile.If)
                and steps
                and isinstance(other := steps[-1], tile.If)
                and _negates(step, other)
            ):
                steps.pop()
                for holds in self.builder.either(Emitter(self.context).value(self.expanded(step.condition))):
                    self.block(step.body if holds else other.body)
            elif isinstance(step, tile.If):
                super().block([tile.If(self.expanded(step.condition), step.body)])
            elif isinstance(step, tile.Let) and step.value.data:
                value = Emitter(self.context).value(self.expanded(tile.formulas(step)[0]))
                self.builder.emit(loop.Let(step.var, value))
            else:
                super().block([step])

    def repeat(self, var: Var, first: Index, stride: Index, body: Sequence[tile.Statement]) -> None:
        """Runs `body` for `var` from `first`, which is below `stride`, up to its extent."""
        builder = self.builder
        transfers = [step for step in body if isinstance(step, Overlapped)]
        if not transfers:
            with builder.loop(var, first, var.size, stride):
                self.block(body)
            return
        lets = [step for step in body if isinstance(step, tile.Let)]
        loads, stores = [t for t in transfers if t.is_load], [t for t in transfers if not t.is_load]
        lag, newest = int(bool(loads)), Var(f"next_{var.name}")
        last = lag + bool(stores)

        def stage(behind: int, note: str, emit: Callable[[], None]) -> None:
            number = newest - behind * stride
            tests = [builder.compare("le", behind * stride, newest)] if behind else []
            tests += [builder.compare("lt", number, var.size)] if behind < last else []
            with builder.when(builder.op("and", *tests) if len(tests) == 2 else tests[0]):
                builder.emit(loop.Let(var, number))
                emit()
                builder.body[:] = [loop.Comment(note), *loop.prune(builder.body)]

        def transfer(some: Sequence[Overlapped]) -> None:
            self.block(lets)
            for step in some:
                (in_twin,) = moved([step], {step.tile: step.twin})
                assert isinstance(in_twin, Map)
                self.start(in_twin)

        with builder.loop(newest, first, var.size + last * stride, stride):
            if stores:
                stage(last, f"store the previous {var.name}", lambda: transfer(stores))
            if loads:
                stage(0, f"load the next {var.name}", lambda: transfer(loads))
            rest = [step for step in body if not isinstance(step, Overlapped)]
            stage(lag, f"meanwhile, compute this {var.name}", lambda: self.block(rest))
            self.turn([(step.tile, step.twin) for step in transfers])


def _negates(first: tile.If, second: tile.If) -> bool:
    """Whether the second is the first's `else`."""
    changes = set(written(first.body))
    return second.condition is ex.op("not", first.condition) and changes.isdisjoint(reads(first))
