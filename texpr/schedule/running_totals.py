"""Writes the tile IR for the totals that a task keeps for its columns. `column_totals.py` says where it does."""

from collections.abc import Mapping

from texpr.codegen.buffers import Buffer, buffer_of
from texpr.ir import expr as ex
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS, identity
from texpr.schedule.builder import Point, Span, TileBuilder
from texpr.schedule.nodes import Node


class RunningTotals:
    def __init__(self, builder: TileBuilder) -> None:
        self.builder, self.totals = builder, builder.nest.column_totals
        self.held: dict[Buffer, tuple[Buffer, Span]] = {}  # for each row of terms, the totals and their columns

    def clear(self, shares: Mapping[Buffer, tuple[Span, Index]]) -> None:
        """Takes the columns that this core has of each row of terms, and the room to give them."""
        for row, (columns, room) in shares.items():
            own, column = self.builder.local(f"{row.name}.totals", row.dtype, [room]), Var("column", columns.length)
            self.held[row] = own, columns
            self.builder.map(
                [column], own.at(column), ex.const(identity(self.totals[row].combine, row.dtype), row.dtype)
            )

    def add(self, node: Node, point: Point, column: Var) -> None:
        """Adds the terms of a tile."""
        row, own = buffer_of(node.out), point.of[column]
        combine, rows = self.totals[row].combine, [axis for axis in point.axes if axis is not own]
        total, terms = self.held[row][0].at(own), point.expr(node.value)
        self.builder.map(
            [own], total, ex.op(COMBINERS[combine], total, ex.reduce(combine, rows, terms) if rows else terms)
        )

    def store(self, part: Index) -> None:
        for row, (own, columns) in self.held.items():
            column, stored = Var("column", columns.length), self.totals[row].stored
            assert stored is not None
            self.builder.map([column], stored.at(part * row.size + columns.start + column), own.at(column))
