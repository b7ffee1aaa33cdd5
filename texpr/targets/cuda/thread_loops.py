"""Lowers the statements that each thread runs by itself, on arrays in its own registers."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.codegen import loop, tile
from texpr.codegen.maps import Lowering
from texpr.codegen.tile import For, JoinTeam, Map
from texpr.graph.axes import points
from texpr.ir import index as ix

_SIDE_BY_SIDE, _MOST_STEPS = 128, 16  # elements, and steps, that the compiler is to take at a time


class ThreadLowering(Lowering):
    def map(self, op: Map) -> None:
        """Every loop is unrolled, or the arrays could not be registers."""
        if isinstance(op, JoinTeam):
            arguments = self.builder.read(op.out), ix.index(op.threads), ix.ONE
            self.builder.emit(loop.Call(f"team_{op.combine}", arguments, total := loop.Reg(op.out.dtype, name="total")))
            self.builder.write(op.out, total)
            return
        first = len(self.builder.body)
        super().map(op)
        self.builder.body[first:] = _unrolled(self.builder.body[first:])

    def repeat(self, step: For) -> None:
        """Short steps are unrolled too, so that the reads of several are in flight at once."""
        work = ix.total(points(op.axes) for op in tile.statements(step.body) if isinstance(op, Map)).const or 1
        with self.builder.loop(step.var, 0, step.var.size, unroll=min(max(_SIDE_BY_SIDE // work, 1), _MOST_STEPS)):
            self.block(step.body)


def _unrolled(body: Sequence[loop.Statement]) -> list[loop.Statement]:
    def rebuilt(step: loop.Statement) -> loop.Statement:
        if isinstance(step, loop.Loop):
            return replace(step, body=_unrolled(step.body), unroll=0)
        if isinstance(step, loop.If):
            return replace(step, body=_unrolled(step.body), otherwise=_unrolled(step.otherwise))
        return step

    return list(map(rebuilt, body))
