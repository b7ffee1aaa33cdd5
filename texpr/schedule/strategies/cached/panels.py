"""Tiles a contraction for register blocks: the first operand is read in place, and the second lies in panels."""

from dataclasses import dataclass

from texpr.codegen.buffers import Buffer, buffer_of, shifted
from texpr.codegen.long_sums import LONG_CONTRACTION, SHORT_RUN
from texpr.codegen.tile import Map, Matrix, PanelContract, Scales
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, F32, F64, U32, dtype_of
from texpr.ir.expr import Apply, Expr, Load
from texpr.ir.index import Index, Var
from texpr.schedule.builder import Box, Point, Span, TileBuilder
from texpr.schedule.machine import Machine, unwidened
from texpr.schedule.nodes import MatrixForm, Node
from texpr.schedule.plan import Plan

CACHE_LINE = 64  # bytes
_SLABS_PER_FLUSH = 64  # a long sum moves into its carry this often


@dataclass(frozen=True)
class RegisterBlocks:
    """The blocks of sums that fit a processor's vector registers."""

    rows: tuple[int, ...]  # of a block that is 1, 2, ... vectors wide

    def block(self, form: MatrixForm, machine: Machine) -> tuple[int, int]:
        """Returns the rows and columns that waste least of the result. A narrower block loads more for its work."""
        lanes, widths = machine.vector_bytes // form.total.dtype.size, range(len(self.rows), 0, -1)
        count = form.n.size.const or lanes * widths[0]
        best = min(widths, key=lambda width: -(-count // (width * lanes)) * (width + 0.25))
        return self.rows[best - 1], best * lanes


def scaled_terms(e: Expr, k: Var) -> tuple[Expr, Expr, int] | None:
    """Returns `e` as bytes in f32, their scale, and the terms that share one scale; or None if it has no such form."""
    if e.dtype is not F32 or not isinstance(e, Apply) or e.op != "mul":
        return None
    for values, scale in (e.args, e.args[::-1]):
        reads = [x for read in ex.loads(scale) for x in read.subscripts]
        runs = {call.b.const for x in reads for call in x.calls() if call.op == "//" and k in call.a.free}
        if (
            unwidened(values).dtype.size == 1
            and unwidened(values).dtype.is_int
            and len(runs) == 1
            and (run := runs.pop())
        ):
            within = Var("within", run)
            if within not in ex.substitute(scale, {k: Var("run") * run + within}).free:
                return values, scale, run
    return None


@dataclass(frozen=True)
class _Slab:
    """Some whole runs of terms, or a part of one. A step is the terms that one instruction takes."""

    runs: Span
    terms: Span
    steps: Index  # in each run

    @property
    def length(self) -> Index:
        return self.runs.length * self.steps


class PanelTiler:
    def __init__(self, builder: TileBuilder, node: Node, plan: Plan, registers: RegisterBlocks) -> None:
        self.builder, self.node = builder, node
        self.form = builder.nest.contractions[node]
        self.dtype = self.form.total.dtype
        *outer, self.k = self.form.total.axes
        self.run = outer[0] if outer else Var("run", 1)
        rows, self.columns = registers.block(self.form, builder.machine)
        self.rows, self.dot = min(rows, plan.block_rows), builder.machine.dot(self.form.a, self.form.b)
        self.group = self.dot.group if self.dot else 1
        self.steps = ix.ceildiv(self.k.size if self.k.size.is_size else node.work, self.group)
        self.held: Buffer | None = None
        self.held_terms = self._whole()

        facts, limit = builder.nest.facts, ix.index(plan.depth)
        if self.dtype.is_float:
            limit = ix.maximum(ix.minimum(LONG_CONTRACTION - node.work, limit, facts), min(plan.depth, SHORT_RUN))
        self.parts = builder.size("slabs", ix.maximum(ix.ceildiv(self.steps, limit), 1, facts))
        self.scaled = scaled_terms(self.form.b, self.k) if node in builder.nest.packed else None
        whole = self.scaled[2] if self.scaled else 1  # a slab holds whole runs of terms that share a scale
        self.part = builder.size("depth", ix.round_up(ix.ceildiv(self.steps, self.parts), whole))
        most = ix.maximum(limit // ix.maximum(self.steps, 1), 1)
        self.batches = builder.size("batches", ix.maximum(ix.ceildiv(self.run.size, most), 1)) if outer else ix.ONE
        self.batch = builder.size("runs", ix.ceildiv(self.run.size, self.batches))
        self.slabs = self.batches * self.parts

    def _whole(self) -> _Slab:
        return _Slab(Span(ix.ZERO, self.run.size), Span(ix.ZERO, self.k.size), self.steps)

    def _within(self, box: Box) -> _Slab:
        """Returns all the terms, or those in the box if it limits them."""
        if self.k not in box:
            return self._whole()
        return _Slab(Span(ix.ZERO, ix.ONE), box[self.k], self.builder.groups("steps", box[self.k].length, self.group))

    def _slab(self, number: Index, box: Box) -> _Slab:
        builder, whole = self.builder, self._within(box)
        batch, part = (ix.ZERO, number) if self.batches is ix.ONE else ix.divide(number, self.parts)
        runs = whole.runs if self.batches is ix.ONE else builder.span("run", batch, self.batch, 1, whole.runs, True)
        if self.parts is ix.ONE:
            return _Slab(runs, whole.terms, whole.steps)
        terms = builder.span("k", part, self.part, self.group, whole.terms, may_be_empty=True)
        return _Slab(runs, terms, builder.groups("steps", terms.length, self.group))

    def _first_step(self, slab: _Slab) -> Index:
        return slab.runs.start * self.steps + slab.terms.start // self.group

    def hold(self, box: Box) -> None:
        """Packs all of the second operand, once for all the rows of a task."""
        if self.node not in self.builder.nest.packed:
            self.held_terms = self._within(box)
            self.held = self._pack(box, self.held_terms)

    def add_held(self, box: Box, whole: Box, sums: Buffer, first_row: Index, overwrites: bool) -> None:
        """Adds the product of a part of the `whole` box, whose second operand is held, to some rows of `sums`."""
        assert self.held is not None and self.form.m is not None
        slab, n, panel = self._within(box), self.form.n, self.held_terms.length * self.columns
        steps = (slab.terms.start - self.held_terms.terms.start) // self.group
        start = (box[n].start - whole[n].start) // self.columns * panel + steps * self.columns
        self.builder.body.append(
            PanelContract(
                m=box[self.form.m].length,
                n=box[n].length,
                k=slab.length,
                a=self._left(box, slab),
                b=Matrix(self.held.at(start), panel),
                c=Matrix(sums.element(first_row, 0), sums.strides[0]),
                block=(self.rows, self.columns),
                first=ex.const(overwrites, BOOL),
                dot=self.dot.name if self.dot else None,
            )
        )

    def emit(self, box: Box) -> None:
        builder, form = self.builder, self.form
        point = builder.point(box, self.node.axes, keep=(form.m, form.n))
        i, j = point.of[form.m] if form.m else Var("m", 1), point.of[form.n]
        pitch = builder.groups("panels", j.size, self.columns) * self.columns
        c = builder.local(f"{self.node.stage.name}.sum", self.dtype, [ix.maximum(i.size, self.rows), pitch])
        point.done[form.total] = c.at(i * pitch + j)
        out = point.expr(self.node.out)
        assert isinstance(out, Load)
        with builder.loop("slab", self.slabs) as number:
            slab, last = self._slab(number, box), ex.compare("eq", number, self.slabs - 1)
            if self.dtype.is_float:
                self._flush(number, last, c, i.size * pitch)
            a = self._left(box, slab)
            b, upcoming = self._right(box, slab, number)
            builder.body.append(
                PanelContract(
                    m=i.size,
                    n=j.size,
                    k=slab.length,
                    a=a,
                    b=b,
                    c=Matrix(c.at(0), pitch),
                    block=(self.rows, self.columns),
                    first=ex.compare("eq", number, 0),
                    last=last,
                    epilogue=Map((i, j), out, point.expr(self.node.value)),
                    upcoming=upcoming,
                    dot=self.dot.name if self.dot else None,
                    scales=self._scales(box, slab),
                    soon=self._soon(box, slab),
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

    def _point(self, box: Box, slab: _Slab, axes: list[Var]) -> Point:
        return self.builder.point({**box, self.run: slab.runs, self.k: slab.terms}, axes, keep=axes)

    def _left(self, box: Box, slab: _Slab) -> Matrix:
        builder, m, group = self.builder, self.form.m, self.group
        point = self._point(box, slab, [*([m] if m else []), self.run, self.k])
        i, run, k = point.of[m] if m else Var("m", 1), point.of[self.run], point.of[self.k]
        value = point.expr(self.form.a)
        value = ex.cast(unwidened(value), self.dot.a) if self.dot else value
        if isinstance(value, Load) and run.size is ix.ONE and k.size % group is ix.ZERO:
            offset = ex.substitute_index(value.subscripts[0], {run: 0})
            if (pitch := offset.stride(i)) is not None and pitch % group is ix.ZERO and offset.stride(k) is ix.ONE:
                return Matrix(buffer_of(value).at(offset - pitch * i - k), pitch)
        # A transposed copy writes many rows at once, which must not all fall in one set of the cache.
        is_turned = any(read.subscripts[0].stride(i) is ix.ONE for read in ex.loads(value))
        pitch = slab.length * group + CACHE_LINE // value.dtype.size * is_turned
        a = builder.local(f"{self.node.stage.name}.a", value.dtype, [i.size, pitch])
        width = slab.steps * group
        start = i * pitch + run * width
        if k.size % group is not ix.ZERO:  # the last step is filled out with zeros
            spare = Var("k", group)
            with builder.when(ex.compare("lt", 0, slab.steps)):
                builder.map([i, run, spare], a.at(start + width - group + spare), ex.const(0, value.dtype))
        builder.map([i, run, k], a.at(start + k), value)
        return Matrix(a.at(0), pitch)

    def _soon(self, box: Box, slab: _Slab) -> tuple[Var, Load, Load] | None:
        """With few columns, there is too little arithmetic to hide the wait for the first operand."""
        m, reads = self.form.m, ex.loads(self.form.a)
        if (
            m is None
            or len(reads) != 1
            or buffer_of(reads[0]).local
            or reads[0].operands()
            or reads[0].subscripts[0].stride(self.k) is not ix.ONE
        ):
            return None
        if ix.nonneg(self.form.n.size - 2 * self.columns - 1):
            return None
        point = self._point(box, slab, [m, self.run, self.k])
        row, run, k = point.axes
        ahead = ex.substitute(point.expr(reads[0]), {row: row + row.size, run: run.size - 1})
        first, last = (ex.substitute(ahead, {k: term}) for term in (0, k.size - 1))
        assert isinstance(first, Load) and isinstance(last, Load)
        return row, first, last

    def _packed(self, box: Box) -> list[Load]:
        """Where the tile's first panel starts; and that of its scales, if it has any."""
        n, origin = self.form.n, Span(ix.ZERO, ix.ONE)
        corner = {**box, n: box.get(n, Span(ix.ZERO, n.size)), self.run: origin, self.k: origin}
        return ex.loads(self.builder.point(corner, []).expr(self.form.b))

    def _scales(self, box: Box, slab: _Slab) -> Scales | None:
        if (found := self.scaled) is None:
            return None
        panel = ix.ceildiv(self.k.size, found[2]) * self.columns
        return Scales(Matrix(self._packed(box)[1], panel), found[2], slab.terms.start)

    def _right(self, box: Box, slab: _Slab, number: Index) -> tuple[Matrix, Load | None]:
        n, panel = self.form.n, self._whole().length * self.columns
        if self.held is not None:
            return Matrix(self.held.at(self._first_step(slab) * self.columns), panel), None
        if self.node not in self.builder.nest.packed:
            return Matrix(self._pack(box, slab).at(0), slab.length * self.columns), None
        span = box.get(n, Span(ix.ZERO, n.size))
        start = shifted(self._packed(box)[0], self._first_step(slab) * self.columns * self.group)
        # After the last slab comes the first of the next tile.
        wraps = ix.maximum(number + 2 - self.slabs, 0) * (ix.ceildiv(span.length, self.columns) - 1) * panel
        return Matrix(start, panel * self.group), shifted(start, (slab.length * self.columns + wraps) * self.group)

    def _pack(self, box: Box, slab: _Slab) -> Buffer:
        """Copies a slab of the second operand into panels, with an element for each step."""
        builder, n, columns = self.builder, self.form.n, self.columns
        span, panel = box.get(n, Span(ix.ZERO, n.size)), slab.length * columns
        panels = ix.ceildiv(span.length, columns)
        if (chain := builder.nest.chain) is not None and n in chain.columns:  # its limit is far beyond the usual width
            panels = ix.ceildiv(ix.minimum(n.size, chain.width), columns)
        b = builder.local(f"{self.node.stage.name}.b", U32 if self.dot else self.dtype, [panels, panel])
        whole, rest = ix.divide(span.length, ix.index(columns))
        with builder.when(ex.compare("lt", 0, rest)):
            builder.map([i := Var("i", panel)], b.at(whole * panel + i), ex.const(0, b.dtype))
        for first, count, width in ((ix.ZERO, whole, ix.index(columns)), (whole, ix.ONE, rest)):
            point = self._point(box, slab, [self.run, self.k])
            run, step, p, j = point.of[self.run], Var(self.k.name, slab.steps), Var("panel", count), Var(n.name, width)
            number = first if count is ix.ONE else first + p
            point.values[n] = span.start + number * columns + j
            axes = [run, step, j] if count is ix.ONE else [run, step, p, j]  # the source is read in order
            value = self._step(point.expr(self.form.b), point.of[self.k], step)
            builder.map(axes, b.at(number * panel + (run * slab.steps + step) * columns + j), value)
        return b

    def _step(self, term: Expr, k: Var, step: Var) -> Expr:
        """The terms of one step, side by side in a word."""
        if self.dot is None:
            return ex.substitute(term, {k: step})
        narrow, parts = self.dot.b, []
        bits = ex.cast(ex.bitcast(ex.cast(unwidened(term), narrow), dtype_of(f"u{narrow.bits}")), U32)
        for place in range(self.group):
            at = step * self.group + place
            exists = ex.compare("lt", at, k.size) if place and k.size % self.group is not ix.ZERO else ex.TRUE
            part = ex.op("branch", exists, ex.substitute(bits, {k: at}), ex.const(0, U32))
            parts.append(ex.op("mul", part, ex.const(1 << place * narrow.bits, U32)))
        return ex.fold("or", parts)
