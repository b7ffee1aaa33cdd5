"""The order in which the values of one operation lie in local memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from texpr.codegen.buffers import buffer_of
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, Var


@dataclass(frozen=True)
class Frame:
    """How values over some of `axes` lie in local memory: densely, and in this order."""

    axes: tuple[Var, ...]
    pitch: Index | None = None  # the room for the last axis, if that is more than its extent

    def of(self, *values: Expr) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if any(axis in value.free for value in values))

    def room(self, axis: Var) -> Index:
        return self.pitch if self.pitch is not None and axis is self.axes[-1] else axis.size

    def count(self, axes: Sequence[Var]) -> Index:
        return ix.product(map(self.room, axes))

    def offset(self, axes: Sequence[Var]) -> Index:
        return ix.total(axis * self.count(axes[position + 1 :]) for position, axis in enumerate(axes))

    def corner(self, access: Load) -> Load:
        return buffer_of(access).at(ex.substitute_index(access.subscripts[0], dict.fromkeys(self.axes, 0)))
