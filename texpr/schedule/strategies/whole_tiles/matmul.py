"""How a contraction's tiles lie for a unit that reads one operand from local memory, and the other from its own."""

from dataclasses import replace

from texpr.codegen.accesses import step_of
from texpr.codegen.buffers import Space, buffer_of
from texpr.codegen.tile import Copy
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, Var
from texpr.schedule.matmul import MatmulTiler

# The unit gives the product of two tiles of bytes in f32, which holds any sum of this many terms exactly.
EXACT_BYTE_TERMS = 2**24 // 128**2


class WholeTileMatmul(MatmulTiler):
    """The unit takes dense tiles, so rows are only as far apart as their terms need, in whole units.

    Both operands are filled out with zeros, because 0 times a stale NaN is NaN.
    """

    holds_subscripts = True

    def prepare(self) -> None:
        unit, room = self.unit, self.builder.machine.memory(Space.WEIGHTS).capacity or 0
        most = max(room // (self.block.columns * unit.operands.size * unit.shape.depth), 1) * unit.shape.depth
        most = min(most, EXACT_BYTE_TERMS) if unit.operands.is_int else most
        self.block = replace(self.block, depth=min(self.block.depth, most))

    def operands(self, a: Expr, b: Expr, i: Var, j: Var, k: Var) -> tuple[Load, Load]:
        builder, block, multiple = self.builder, self.block, self.unit.shape.depth
        if isinstance(a, Load) and (terms := self._pitch_in_place(a, i, k)) is not None:
            builder.body.append(Copy((i, k), left := a, a, (i.size, terms)))
        else:
            terms = builder.groups("k_units", k.size, multiple) * multiple
            left = self.copy(self.tile_for(a, (block.rows, block.depth), terms), (i, k), a, (i.size, terms))
        if all(step_of(read, k) is ix.ONE for read in ex.loads(b) if {j, k} <= read.free):
            right = self.copy(self.tile_for(b, (block.columns, block.depth), terms), (j, k), b, (j.size, terms))
        else:
            tile = self.tile_for(b, (builder.capacity(terms).const or block.depth, block.columns))
            right = self.copy(tile, (k, j), b, (terms, j.size))
        name = f"{right.stage.name.removesuffix('.tile')}.weights"
        weights = builder.matrix(name, b.dtype, (block.columns, block.depth), terms, Space.WEIGHTS)
        return left, self.copy(weights, (j, k), right)

    def _pitch_in_place(self, a: Load, i: Var, k: Var) -> Index | None:
        """Returns the pitch of a first operand that is held already, in rows that the unit can take."""
        pitch = buffer_of(a).strides[0] if buffer_of(a) in self.builder.matrices else None
        if (
            pitch is None
            or pitch.const is None
            or pitch.const % self.unit.shape.depth
            or pitch.const > self.block.depth
        ):
            return None
        return pitch if a is buffer_of(a).at(i * pitch + k) else None
