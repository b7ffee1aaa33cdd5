"""Tiles a contraction: slabs of terms, operands read in place or packed, and an epilogue."""

from texpr.codegen.tile import Buffer, Contract, Map, Matrix, buffer_of, shifted
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F64
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, Var
from texpr.schedule.nodes import Node
from texpr.schedule.plan import Plan
from texpr.schedule.tiles import Box, Span, TileBuilder

# A very long sum is added up in three levels, so that it does not drift.
_LONG_SUM, _SHORT_RUN, _SLABS_PER_FLUSH = 1 << 16, 256, 64


class ContractionTiler:
    def __init__(self, builder: TileBuilder, node: Node, plan: Plan) -> None:
        self.builder, self.node, self.plan = builder, node, plan
        self.form = builder.nest.contractions[node]
        self.dtype = self.form.total.dtype
        self.k = self.form.total.axes[0]
        self.columns = builder.machine.matrix.columns(self.dtype)
        self.held: Buffer | None = None
        limit = ix.maximum(
            ix.minimum(_LONG_SUM - self.k.size, plan.depth, builder.nest.facts), min(plan.depth, _SHORT_RUN)
        )
        self.slabs = builder.size("slabs", ix.maximum(ix.ceildiv(self.k.size, limit), 1, builder.nest.facts))
        self.depth = builder.size("depth", ix.ceildiv(self.k.size, self.slabs))

    def hold(self, box: Box) -> None:
        """Packs all of the second operand, once for all the rows of a task."""
        if self.node not in self.builder.nest.packed:
            self.held = self._pack(box, Span(ix.ZERO, self.k.size))

    def emit(self, box: Box) -> None:
        builder, form = self.builder, self.form
        point = builder.point(box, self.node.axes, keep=(form.m, form.n))
        i, j = point.of[form.m] if form.m else Var("m", 1), point.of[form.n]
        pitch = builder.groups("panels", j.size, self.columns) * self.columns
        c = builder.local(f"{self.node.stage.name}.sum", self.dtype, [i.size, pitch])
        point.done[form.total] = c.at(i * pitch + j)
        out = point.expr(self.node.out)
        assert isinstance(out, Load)
        with builder.loop("slab", self.slabs) as slab:
            whole = Span(ix.ZERO, self.k.size)
            terms = whole if self.slabs is ix.ONE else builder.span("k", slab, self.depth, 1, whole, may_be_empty=True)
            last = ex.compare("eq", slab, self.slabs - 1)
            if self.dtype.is_float:
                self._flush(slab, last, c, i.size * pitch)
            a = self._left(box, terms)
            b, upcoming = self._right(box, terms, slab)
            builder.body.append(
                Contract(
                    m=i.size,
                    n=j.size,
                    k=terms.length,
                    a=a,
                    b=b,
                    c=Matrix(c.at(0), pitch),
                    block=(self.plan.block_rows, self.columns),
                    first=ex.compare("eq", slab, 0),
                    last=last,
                    epilogue=Map((i, j), out, point.expr(self.node.value)),
                    upcoming=upcoming,
                )
            )

    def _flush(self, slab: Index, last: Expr, c: Buffer, size: Index) -> None:
        """Moves the sum of many slabs into a second total now and then."""
        builder = self.builder
        if ix.nonneg(_SLABS_PER_FLUSH - self.slabs):
            return
        i = Var("i", size)
        total = builder.dense(f"{self.node.stage.name}.total", F64, [i])
        with builder.when(ex.compare("le", _SLABS_PER_FLUSH, slab)):
            with builder.when(ex.compare("eq", slab, _SLABS_PER_FLUSH)):
                builder.map([i], total, ex.const(0, F64))
            with builder.when(ex.op("or", ex.compare("eq", slab % _SLABS_PER_FLUSH, 0), last)):
                builder.map([i], total, ex.op("add", total, ex.cast(c.at(i), F64)))
                builder.map([i], c.at(i), ex.const(0, self.dtype))
            with builder.when(last):
                builder.map([i], c.at(i), ex.cast(total, self.dtype))

    def _left(self, box: Box, terms: Span) -> Matrix:
        builder, m = self.builder, self.form.m
        axes = [m, self.k] if m else [self.k]
        point = builder.point({**box, self.k: terms}, axes, keep=axes)
        i, k, value = point.of[m] if m else Var("m", 1), point.of[self.k], point.expr(self.form.a)
        if isinstance(value, Load):
            pitch, step = (value.subscripts[0].stride(axis) for axis in (i, k))
            if pitch is not None and step is ix.ONE:
                return Matrix(buffer_of(value).at(value.subscripts[0] - pitch * i - k), pitch)
        a = builder.local(f"{self.node.stage.name}.a", self.dtype, [i.size, terms.length])
        builder.map([i, k], a.at(i * terms.length + k), value)
        return Matrix(a.at(0), terms.length)

    def _right(self, box: Box, terms: Span, slab: Index) -> tuple[Matrix, Load | None]:
        n, panel = self.form.n, self.k.size * self.columns
        if self.held is not None:
            return Matrix(self.held.at(terms.start * self.columns), panel), None
        if self.node not in self.builder.nest.packed:
            return Matrix(self._pack(box, terms).at(0), terms.length * self.columns), None
        span = box.get(n, Span(ix.ZERO, n.size))
        start = self.builder.point({**box, n: span, self.k: terms}, []).expr(self.form.b)
        assert isinstance(start, Load)
        # After the last slab comes the first of the next tile.
        wraps = ix.maximum(slab + 2 - self.slabs, 0) * (ix.ceildiv(span.length, self.columns) - 1) * panel
        return Matrix(start, panel), shifted(start, terms.length * self.columns + wraps)

    def _pack(self, box: Box, terms: Span) -> Buffer:
        """Copies a slab of the second operand into panels."""
        builder, n, columns = self.builder, self.form.n, self.columns
        span, panel = box.get(n, Span(ix.ZERO, n.size)), terms.length * columns
        panels = ix.ceildiv(span.length, columns)
        b = builder.local(f"{self.node.stage.name}.b", self.dtype, [panels, panel])
        whole, rest = ix.divide(span.length, ix.index(columns))
        self._clear(b, whole * panel, panel, ex.compare("lt", 0, rest))
        for first, count, width in ((ix.ZERO, whole, ix.index(columns)), (whole, ix.ONE, rest)):
            point = builder.point({**box, self.k: terms}, [self.k], keep=[self.k])
            k, p, j = point.of[self.k], Var("panel", count), Var(n.name, width)
            number = first if count is ix.ONE else first + p
            point.values[n] = span.start + number * columns + j
            axes = [k, j] if count is ix.ONE else [k, p, j]  # the source is read in order
            builder.map(axes, b.at(number * panel + k * columns + j), point.expr(self.form.b))
        return b

    def _clear(self, target: Buffer, start: Index, length: Index, needed: Expr) -> None:
        with self.builder.when(needed):
            i = Var("i", length)
            self.builder.map([i], target.at(start + i), ex.const(0, self.dtype))
