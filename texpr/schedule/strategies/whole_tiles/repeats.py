"""Values that repeat along an axis, such as a word of packed weights or the scale of a group.

Such a value is read and computed once for each run of equal elements, and repeated in local memory.
"""

import math
from typing import TYPE_CHECKING

from texpr.codegen.accesses import quotients
from texpr.codegen.tile import Map
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Apply, Expr, Load, Reduce
from texpr.ir.index import Call, Index, Var
from texpr.schedule.strategies.whole_tiles import pieces
from texpr.schedule.strategies.whole_tiles.frames import Frame

if TYPE_CHECKING:
    from texpr.schedule.strategies.whole_tiles.legalize import Legalizer

_SHORT_RUN = 16  # elements; a longer run is worth instructions of its own
_PADDED_RUN = 128  # the longest runs that a row is padded to a whole number of


class _WithQuotient(ex.Rewriter):
    def __init__(self, division: Call, quotient: Index) -> None:
        super().__init__()
        self.division, self.quotient = division, quotient

    def index(self, x: Index) -> Index:
        return super().index(ix.with_atom(x, self.division, self.quotient))


def _divisions(value: Expr, axis: Var) -> list[Call]:
    """Returns the quotients that cut an axis into runs in a formula's subscripts."""
    found = (call for read in ex.loads(value) for call in quotients(read.subscripts[0], axis))
    return list(dict.fromkeys(call for call in found if call.op == "//"))


def packing(value: Expr, axis: Var) -> int:
    """Returns how many elements along an axis share a word. A tile that is a multiple of that reads no word twice."""
    lengths = (call.b.const or 1 for call in _divisions(value, axis))
    return max((length for length in lengths if length <= _SHORT_RUN), default=1)


def with_repeats(legalizer: "Legalizer", value: Expr, frame: Frame) -> Expr:
    """Returns the formula with reads of local tiles in place of its largest parts that repeat."""
    cuts = [(axis, call) for axis in frame.axes for call in _divisions(value, axis)]
    for axis, division in sorted(cuts, key=lambda cut: -(cut[1].b.const or 0)):
        if frame.of(ex.value_of(division.a)) == (axis,):
            runs = _Runs(legalizer, frame, axis, division)
            parts = {part: runs.tile(part) for part in _repeating(value, axis, division)}
            value = ex.replace(value, parts) if parts else value
    return value


def _repeating(value: Expr, axis: Var, division: Call) -> list[Expr]:
    """Returns the largest parts of a formula that read along an axis, and that vary with it only through a quotient."""
    rewriter, found, wanted = _WithQuotient(division, ix.index(Var("run", signed=True))), [], {value}
    for node in reversed(list(ex.walk(value, scopes=False))):
        if node not in wanted or axis not in node.free:
            continue
        if axis not in rewriter.expr(node).free:
            found += [node] if _divisions(node, axis) and not ex.contains(node, Reduce) else []
        elif isinstance(node, Apply):
            wanted.update(node.operands())
    return found


class _Runs:
    """The runs of one axis of a tile. The tile starts `phase` elements into run number `first`."""

    def __init__(self, legalizer: "Legalizer", frame: Frame, axis: Var, division: Call) -> None:
        self.legalizer, self.builder, self.frame = legalizer, legalizer.builder, frame
        self.axis, self.division, self.length = axis, division, division.b
        self.start = legalizer.expanded(division.a - axis)
        self.first, self.phase = ix.divide(self.start, self.length)
        self.room = self.builder.capacity(axis.size)
        # The number of rows that fit is found by a division, so no room may be more than a multiple of it.
        self.is_fitted = legalizer.rows in self.room.free

    def tile(self, value: Expr) -> Expr:
        return self.legalizer.remembered("repeated", value, self.frame, lambda: self._tile(value))

    def _most(self) -> Index:
        """Returns a bound on the number of runs."""
        if self.length.const is None or self.is_fitted:
            return self.room
        step = math.gcd(self.length.const, *(factor for _, factor in self.start.terms))
        return ix.ceildiv(self.length.const - step + self.room, self.length)

    def _tile(self, value: Expr) -> Expr:
        if (most := self._most()) is ix.ONE:
            return _WithQuotient(self.division, self.first).expr(value)
        count = ix.ceildiv(self.phase + self.axis.size, self.length)
        run = Var("run", count) if count.const else pieces.part(self.builder, "run", count, most)
        axes = self.frame.of(value)
        own = Frame(tuple(run if axis is self.axis else axis for axis in axes))
        once = self.legalizer.temporary(value.dtype, own, own.axes, f"{ex.loads(value)[-1].stage.name}.runs")
        self.legalizer.block([Map(own.axes, once, _WithQuotient(self.division, self.first + run).expr(value))])
        length = self.length.const or math.inf
        if self.axis is axes[-1] and length <= (_SHORT_RUN if self.is_fitted else _PADDED_RUN):
            return self._padded(once, own, run)
        result = Map(axes, self.legalizer.temporary(value.dtype, self.frame, axes), once)
        with self.legalizer.legalizing():
            (self._by_places if length <= _SHORT_RUN else self._by_runs)(result, run)
        return result.out

    def _padded(self, once: Load, own: Frame, run: Var) -> Expr:
        """Repeats along the last axis, in rows of whole runs."""
        place = Var("place", self.length)
        whole = self.legalizer.selector(self.legalizer, Frame((*own.axes, place))).evaluate(once)
        return ex.substitute(whole, {run: 0, place: self.phase + self.axis})

    def _by_places(self, op: Map, run: Var) -> None:
        """Fills the same place of all the runs at once."""
        builder, size = self.builder, self.axis.size
        with builder.loop("place", ix.minimum(self.length, size)) as place:
            step = pieces.part(builder, "step", ix.ceildiv(size - place, self.length), self.room)
            value = ex.substitute(op.value, {run: (self.phase + place) // self.length + step})
            filled = Map(op.axes, op.out, value)
            builder.body.append(pieces.substituted(filled, self.axis, place + step * self.length, [step]))

    def _by_runs(self, op: Map, run: Var) -> None:
        builder = self.builder
        with builder.loop("run", run.size) as number:
            start = builder.let(f"{self.axis.name}_start", ix.maximum(number * self.length - self.phase, 0))
            stop = ix.minimum((number + 1) * self.length - self.phase, self.axis.size)
            part = pieces.part(builder, self.axis.name, stop - start, self.room)
            filled = Map(op.axes, op.out, ex.substitute(op.value, {run: number}))
            builder.body.append(pieces.substituted(filled, self.axis, start + part, [part]))
