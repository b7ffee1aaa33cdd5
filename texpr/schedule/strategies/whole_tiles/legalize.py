"""For machines that compute on local memory only: turns formulas into transfers and vector instructions.

The legalizer decides what is held where and in what order. The target's `Selector` chooses the instructions.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from texpr.codegen import tile
from texpr.codegen.accesses import step_of
from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of, shifted
from texpr.codegen.long_sums import SHORT_RUN
from texpr.codegen.reduce import first_best
from texpr.codegen.tile import Contract, Copy, For, If, Intrinsic, Let, Map, Statement, Sweep
from texpr.codegen.tile_text import brief
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import DType
from texpr.ir.expr import Const, Expr, Load, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS
from texpr.schedule.builder import TileBuilder, place_in_row
from texpr.schedule.strategies.whole_tiles import pieces, repeats
from texpr.schedule.strategies.whole_tiles.frames import Frame

_T = TypeVar("_T")
_USUAL_SLAB = 32  # terms; a sum of up to SHORT_RUN slabs of this size needs no carry
_FEW_TERMS = 64  # held whole, even for a tile's worth of columns


class Selector(abc.ABC):
    """Adds a target's instructions for formulas over a frame. Their reductions and branches are done already."""

    def __init__(self, legalizer: "Legalizer", frame: Frame) -> None:
        self.legalizer, self.frame = legalizer, frame

    @staticmethod
    @abc.abstractmethod
    def combines(combine: str, dtype: DType, scans: bool = False) -> bool:
        """Whether `reduce` takes such terms, or else `scan`."""

    @staticmethod
    @abc.abstractmethod
    def reduces_rows(combine: str, dtype: DType) -> bool:
        """Whether the terms of a reduction may be the frame's last axes. They may always come earlier."""

    @abc.abstractmethod
    def evaluate(self, value: Expr) -> Load:
        """A dense tile over all of the frame."""

    @abc.abstractmethod
    def fill(self, out: Load, value: Expr) -> None:
        """`out` is dense, and its elements have two or four bytes."""

    @abc.abstractmethod
    def reduce(self, combine: str, terms: Sequence[Var], value: Expr) -> Load:
        """A dense tile over the frame's other axes. The `terms` are adjacent."""

    @abc.abstractmethod
    def scan(self, combine: str, value: Expr) -> Load:
        """The running results along the frame's first axis."""

    @abc.abstractmethod
    def transpose(self, out: Load, source: Load, height: Index, width: Index) -> None: ...

    @abc.abstractmethod
    def load_weights(self, op: Copy) -> None:
        """Moves a whole tile, padding included, to where the matrix unit reads its second operand."""

    @abc.abstractmethod
    def contract(self, op: Contract) -> None: ...


@dataclass(frozen=True)
class _Known:
    value: Expr
    sources: frozenset[ex.Stage]  # it holds until one of these is written


class Legalizer:
    def __init__(self, builder: TileBuilder, selector: type[Selector], rows: Var | None) -> None:
        """`rows` counts the rows of a tile, if they are to be cut down to what fits."""
        self.builder, self.rows, self.selector = builder, rows, selector
        self.scratch: set[Buffer] = set(builder.matrices)
        # Buffers whose rows end in padding, which an instruction may read and overwrite.
        self.pitches: dict[Buffer, Index] = dict(builder.held.values()) if builder.nest.online else {}
        self.pitches |= {matrix: matrix.strides[0] for matrix in builder.matrices}
        self.choices: set[Buffer] = set()  # results that are put together from pieces
        self.known: dict[tuple[object, ...], _Known] = {}
        self.axes: dict[Index, list[Var]] = {}
        self.nonempty: list[Index] = []
        self.multiples: dict[Var, Index] = {}  # the named indices that have a constant factor, with their values
        self.name, self.note = "", ""  # of the formula at hand
        nodes = () if builder.nest.recurrence else builder.nest.nodes  # a state has more than one formula
        self.formulas: dict[ex.Stage, Expr] = {node.stage: node.value for node in nodes if node.stage in builder.held}
        self.formulas |= {builder.held[row][0]: self.formulas[row] for row in builder.held if row in self.formulas}

    def formula_of(self, e: Expr) -> Expr:
        """Returns the nest's formula for a read of a held row, or else the value itself. It is only for analysis."""
        return self.formulas.get(e.stage, e) if isinstance(e, Load) else e

    def is_positive(self, size: Index) -> bool:
        return size in self.nonempty or ix.nonneg(size - 1, tuple(self.builder.facts))

    def expanded(self, x: Index) -> Index:
        """Returns an index in a form that shows which constants divide it."""
        return ex.substitute_index(x, self.multiples)

    def temporary(self, dtype: DType, frame: Frame, axes: Sequence[Var], name: str = "temp") -> Load:
        return self.buffer(name, dtype, frame.count(axes)).at(frame.offset(axes))

    def buffer(self, name: str, dtype: DType, size: Index) -> Buffer:
        self.scratch.add(made := buffer(name, dtype, self.builder.capacity(size), Space.LOCAL))
        return made

    def emit(self, op: Map | Intrinsic) -> None:
        self.builder.body.append(op)
        self.forget({op.out.stage})

    def forget(self, stages: set[ex.Stage]) -> None:
        self.known = {key: known for key, known in self.known.items() if stages.isdisjoint(known.sources)}

    def remembered(self, kind: Hashable, e: Expr, frame: Frame, make: Callable[[], Expr]) -> Expr:
        """What `make` gives for a formula, unless an earlier operation left the same behind."""
        axes = frame.of(e)
        key = (kind, e, axes, *map(frame.room, axes))
        if key not in self.known:
            value = make()
            self.known[key] = _Known(value, frozenset(read.stage for part in (e, value) for read in ex.loads(part)))
        return self.known[key].value

    @contextlib.contextmanager
    def legalizing(self) -> Iterator[TileBuilder]:
        """Legalizes the statements that are added meanwhile."""
        with self.builder.nested() as body:
            yield self.builder
        self.block(body)

    @contextlib.contextmanager
    def within(self, block: contextlib.AbstractContextManager[_T]) -> Iterator[_T]:
        """What is computed inside a loop or a condition is not there after it."""
        before = dict(self.known)
        with block as entered:
            yield entered
        self.known = {key: known for key, known in self.known.items() if before.get(key) is known}

    @contextlib.contextmanager
    def _about(self, name: str, note: str) -> Iterator[None]:
        """A part of a formula goes by the name of the whole."""
        outer = self.name, self.note
        self.name, self.note = self.name or name, note or self.note
        yield
        self.name, self.note = outer

    def block(self, body: Sequence[Statement]) -> None:
        for step in body:
            if isinstance(step, For | If):
                if isinstance(step, For):
                    self.forget(set(tile.written(step.body)))
                with self.builder.nested() as inner, self.within(contextlib.nullcontext()):
                    self.block(step.body)
                self.builder.body.append(replace(step, body=inner))
            elif isinstance(step, Contract):
                with self._about(step.sums.stage.name, brief(step)):
                    self.selector(self, Frame(step.loops[:2])).contract(step)
            elif isinstance(step, Sweep):
                with self._about(step.out.stage.name, f"{step.out.stage.name} = the running {step.combine}"):
                    self._scan(step)
            elif isinstance(step, Copy) and buffer_of(step.out).space is Space.WEIGHTS:
                with self._about(step.out.stage.name, brief(step)):
                    self.selector(self, Frame(step.axes)).load_weights(step)
            elif isinstance(step, Copy) and step.padded:
                self._padded_copy(step)
            elif isinstance(step, Map):
                self._map(step)
            else:
                if isinstance(step, Let):
                    self._learn(step)
                self.builder.body.append(step)

    def _learn(self, let: Let) -> None:
        value = self.expanded(let.value)
        if not value.data and math.gcd(*(factor for _, factor in value.terms)) > 1:
            self.multiples[let.var] = value

    def _padded_copy(self, op: Copy) -> None:
        if op.value is not op.out:
            self._map(Map(op.axes, op.out, op.value))
        for axis, extent in zip(op.axes, op.padded):
            with self.legalizing() as builder, builder.when(ex.compare("lt", axis.size, extent)):
                # An extent that counts whole units exceeds the valid one by less than a unit.
                rest = pieces.part(builder, "pad", extent - axis.size, most=extent.terms[0][1])
                zeros = Map(op.axes, op.out, ex.const(0, op.out.dtype))
                builder.body.append(pieces.substituted(zeros, axis, axis.size + rest, [rest]))

    def _shared(self, axes: Sequence[Var], taken: frozenset[Var] = frozenset()) -> dict[Var, Var]:
        """Returns the same variables for all axes of one extent, so that equal tiles are equal formulas."""
        found: dict[Var, Var] = {}
        for axis in axes:
            like = self.axes.setdefault(axis.size, [])
            unused = [var for var in like if var not in taken and var not in found.values()]
            found[axis] = unused[0] if unused else Var(axis.name, axis.size)
            like += [] if unused else [found[axis]]
        return found

    def _map(self, op: Map) -> None:
        builder, out = self.builder, buffer_of(op.out)
        for axis in op.axes:
            if axis.size is ix.ONE:
                return self._map(pieces.substituted(op, axis, ix.ZERO))
            if not self.is_positive(axis.size):
                with self.within(builder.when(ex.compare("lt", 0, axis.size))):
                    self.nonempty.append(axis.size)
                    self._map(op)
                    self.nonempty.pop()
                return None
        if out in self.choices and pieces.is_branch(op.value) and pieces.can_cut(op):
            with self.legalizing():
                return pieces.cut_branch(builder, op)
        if (rows := self._strip(op)) is not None:
            with self.legalizing(), pieces.slabs(builder, "strip", Var("row", op.axes[0].size), rows) as (start, strip):
                return builder.body.append(pieces.substituted(op, op.axes[0], start + strip, [strip]))
        axes = self._shared(op.axes)
        at, value = ex.substitute(op.out, axes), ex.substitute(op.value, axes)
        assert isinstance(at, Load)
        is_plain = out in self.choices or isinstance(op.value, Load | Const)
        with self._about(out.name, "" if is_plain else brief(op)):
            return self.assign(self._frame(tuple(axes.values()), [at] if out.local else ex.loads(value)), at, value)

    def _strip(self, op: Map) -> Index | None:
        """How many rows to take at a time of what follows a product, whose block leaves room for few temporaries."""
        if len(op.axes) != 2 or self.builder.nest.online or isinstance(op.value, Load):
            return None
        widths = [each.shape[1].const or 1 for each in tile.reads(op) if each in self.builder.matrices]
        most = max(self.builder.machine.strategy.grain // 2 // max(widths, default=1), 1)
        return ix.index(most) if widths and (self.builder.capacity(op.axes[0].size).const or 0) > most else None

    def _frame(self, axes: tuple[Var, ...], accesses: Sequence[Load]) -> Frame:
        """With the pitch of a padded tile, if one of the accesses is to such."""
        for access in accesses if len(axes) == 2 else ():
            frame = Frame(axes, self.pitches.get(buffer_of(access)))
            if frame.of(access) == axes and self._is_dense(access, frame, axes):
                return frame if frame.pitch is not axes[-1].size else Frame(axes)
        return Frame(axes)

    def _is_dense(self, access: Load, frame: Frame, axes: Sequence[Var]) -> bool:
        source, start = buffer_of(access), frame.corner(access).subscripts[0]
        if not source.local or access.subscripts[0] - start is not frame.offset(axes):
            return False
        if frame.pitch is None or frame.axes[-1] not in axes:
            return True
        has_room = len(axes) > 1 or ix.nonneg(source.size - start - frame.pitch)
        return has_room and start % frame.pitch is ix.ZERO

    def assign(self, frame: Frame, out: Load, value: Expr) -> None:
        value, target = self.prepared(value, frame), buffer_of(out)
        if not frame.axes:
            is_serial = not target.local and any(node.ordered for node in self.builder.nest.nodes)
            return self.scalar((), out, value, "its elements are taken in order" if is_serial else "")
        if isinstance(value, Const) and value.dtype.size in (2, 4) and self._is_dense(out, frame, frame.axes):
            return self.selector(self, frame).fill(out, value)
        if isinstance(value, Load) and target.local and frame.axes[-1] in value.free:
            is_even = step_of(value, frame.axes[-1]) is not None
            if is_even and self._turning(value, frame.of(value)) is None and self._turning(out, frame.axes) is None:
                return self._copy(frame.axes, out, value)
        result = self.selector(self, frame).evaluate(value)
        if not target.local and result.stage.name == "temp":
            result.stage.name = f"{target.name}.tile"
        if (along := self._turning(out, frame.axes)) is None:
            self._copy(frame.axes, out, result)
        else:
            order = (*(axis for axis in frame.axes if axis is not along), along)
            turned = self.temporary(out.dtype, frame, order, f"{target.name}.turned")
            self._transpose(frame, frame.axes, along, turned, result, back=False)
            self._copy(order, out, turned)
        if not target.local and not out.operands():  # a later stage of the kernel may read it
            self.remembered("tile", out, frame, lambda: result)
        return None

    def scalar(self, axes: Sequence[Var], out: Load, value: Expr, reason: str) -> None:
        self.emit(Map(tuple(axes), out, value, remark=reason and f"{self.name} takes a scalar loop: {reason}"))

    def _copy(self, axes: Sequence[Var], out: Load, source: Load) -> None:
        steps = [step_of(side, axes[-1]) for side in (out, source)]
        uneven = any(side.subscripts[0].stride(axes[-1]) is None for side in (out, source))
        if uneven and steps != [ix.ONE, ix.ONE]:
            self.scalar(axes, out, source, f"it {'scatters' if steps[0] is None else 'gathers'} single elements")
        else:
            self.emit((Copy if axes else Map)(tuple(axes), out, source))

    def _turning(self, access: Load, axes: Sequence[Var]) -> Var | None:
        """The axis that memory runs along, if it is not the last."""
        along = [axis for axis in axes if step_of(access, axis) is ix.ONE]
        return along[-1] if along and along[-1] is not axes[-1] and access.dtype.size <= 4 else None

    def _transpose(self, frame: Frame, axes: Sequence[Var], along: Var, out: Load, source: Load, back: bool) -> None:
        """Moves an axis from its place to the end, or `back`."""
        position = axes.index(along)
        sides = frame.room(along), frame.count(axes[position + 1 :])
        with self.builder.loop("plane", frame.count(axes[:position])) as plane:
            at = [shifted(frame.corner(side), plane * sides[0] * sides[1]) for side in (out, source)]
            height, width = sides[::-1] if back else sides
            self.selector(self, frame).transpose(at[0], at[1], height, width)

    def tile(self, read: Load, frame: Frame) -> Expr:
        """The elements that a load reads, dense in local memory."""
        axes = frame.of(read)
        if self._is_dense(read, frame, axes):
            return read
        if (held := self._in_known_tile(read)) is not None:
            return self.tile(held, frame)

        def fetched(order: Sequence[Var]) -> Load:
            if frame.pitch is None and self._is_dense(read, frame, order):
                return read
            name = "temp" if buffer_of(read).local else f"{read.stage.name}.tile"
            self._copy(order, place := self.temporary(read.dtype, frame, order, name), read)
            return place

        def make() -> Load:
            if (along := self._turning(read, axes)) is None:
                return fetched(axes)
            source = fetched([*(axis for axis in axes if axis is not along), along])
            self._transpose(frame, axes, along, place := self.temporary(read.dtype, frame, axes), source, back=True)
            return place

        return self.remembered("tile", read, frame, make)

    def _in_known_tile(self, read: Load) -> Load | None:
        """Returns the same elements in local memory, if they are one column of a tile that is there already."""
        for (kind, whole, *_), known in self.known.items():
            if kind == "tile" and isinstance(whole, Load) and not buffer_of(whole).local:
                for axis in (var for var in whole.free - read.free if not var.is_dim):
                    if (place := place_in_row(read, whole, axis, tuple(self.builder.facts))) is not None:
                        return ex.loads(ex.substitute(known.value, {axis: place}))[0]
        return None

    def prepared(self, value: Expr, frame: Frame) -> Expr:
        """The formula, with reads of local tiles in place of its reductions, its branches and what repeats."""
        rewriter = ex.Rewriter()
        for node in ex.walk(value, scopes=False):
            if isinstance(node, Reduce):
                rewriter.done[node] = self._reduce(node, frame)
            elif pieces.is_branch(node) and (frame.of(node) or ex.contains(node, Reduce)):
                condition = rewriter.expr(node.operands()[0])
                if all(var.is_dim for var in condition.free):
                    condition = ex.Rewriter(facts=tuple(self.builder.facts)).expr(condition)
                rewriter.done[node] = self._choose(ex.op("branch", condition, *node.scoped()), frame)
        return repeats.with_repeats(self, rewriter.expr(value) if rewriter.done else value, frame)

    def _pieced(self, value: Expr, frame: Frame) -> Map:
        axes = frame.of(value)
        result = self.temporary(value.dtype, frame, axes)
        self.choices.add(buffer_of(result))
        return Map(axes, result, value)

    def _choose(self, branch: Expr, frame: Frame) -> Expr:
        if not pieces.is_branch(branch):
            return self.prepared(branch, frame)
        op = self._pieced(branch, frame)
        if pieces.can_cut(op):
            ready = {part: self._held(part, frame) for part in pieces.known_ahead(op)}
            self._map(replace(op, value=ex.replace(branch, ready)) if ready else op)
        else:
            self.scalar(op.axes, op.out, branch, "each element has its own condition on a read")
        return op.out

    def _held(self, value: Expr, frame: Frame) -> Expr:
        """Returns a read of a formula's values from local memory."""
        own = Frame(frame.of(value))

        def make() -> Load:
            if own.axes:
                return self.selector(self, own).evaluate(self.prepared(value, own))
            self.assign(own, place := self.temporary(value.dtype, own, ()), value)
            return place

        return self.remembered("held", value, own, make)

    def _reduce(self, total: Reduce, frame: Frame) -> Expr:
        builder, axes = self.builder, frame.of(total)
        if not self.selector.combines(total.combine, total.body.dtype):
            op = self._pieced(total, frame)
            self.scalar(axes, op.out, total, f"there is no vector {total.combine} of {total.body.dtype}")
            return op.out
        if total.combine not in COMBINERS:
            return self.prepared(first_best(total)[1], frame)
        if ragged := [axis for axis in axes if any(axis in k.size.free for k in total.axes)]:
            op = self._pieced(total, frame)
            with self.legalizing(), pieces.one_at_a_time(builder, op, ragged[0]) as row:
                builder.body.append(row)
            return op.out
        across = bool(axes) and _runs_across(total, axes[-1])
        is_of_slab = builder.nest.online and any(read.stage in builder.matrices for read in ex.loads(total.body))
        if not (is_of_slab and total.axes[-1].size.const) and not self._holds(total.axes, axes):
            with self.legalizing():
                k = total.axes[-1]
                depth = self._depth(k, axes, repeats.packing(total.body, k), is_row=not across)
                is_shallow = across or not axes or self._width(axes) is not ix.ONE
                many = len(total.axes) > 1 or (is_shallow and not ix.nonneg(SHORT_RUN * _USUAL_SLAB - k.size))
                return pieces.stream_reduction(builder, self.name, axes, total, depth, many)
        terms = self._shared(total.axes, total.free)
        body, ks = ex.substitute(total.body, terms), tuple(terms.values())
        if across:
            inner = self._frame((*axes[:-1], *ks, axes[-1]), ex.loads(body))
        elif self.selector.reduces_rows(total.combine, total.dtype):
            inner = self._frame((*axes, *ks), ex.loads(body) if len(ks) == 1 else [])
        else:
            inner = Frame((*ks, *axes))

        def make() -> Load:
            return self.selector(self, inner).reduce(total.combine, ks, self.prepared(body, inner))

        return self.remembered((total.combine, ks, inner), body, inner, make)

    def _width(self, axes: Sequence[Var]) -> Index:
        """The room that one row of a tile needs."""
        room = self.builder.capacity(ix.product(axis.size for axis in axes))
        return room if self.rows is None else ix.substitute(room, {self.rows: 1})

    def _holds(self, terms: Sequence[Var], axes: Sequence[Var]) -> bool:
        """Whether all terms are there at once. A fused kernel runs only at sizes where they fit."""
        builder, sizes = self.builder, [k.size for k in terms]
        if any(size.data or not self.is_positive(size) for size in sizes):
            return False
        if all(size.var in builder.most or (size.is_size and len(builder.nest.nodes) > 1) for size in sizes):
            return True
        count, width = ix.product(sizes).const, self._width(axes)
        most = self._most_terms() if width.const is not None else _FEW_TERMS
        return count is not None and count * sum(factor for _, factor in width.terms) <= most

    def _most_terms(self) -> int:
        return self.builder.machine.strategy.grain // 2 if self.builder.nest.contractions else self.builder.depth

    def _depth(self, k: Var, axes: Sequence[Var], multiple: int = 1, is_row: bool = False) -> Index:
        """Returns the terms of a slab. Rows of them are whole vectors if they can be, so one call can reduce all."""
        depth = ix.index(self._most_terms()) // ix.maximum(self._width(axes), 1, tuple(self.builder.facts))
        lanes = self.builder.machine.vector_bytes // 4
        depth = ix.maximum(depth // lanes * lanes, ix.minimum(depth, lanes)) if is_row else depth
        most = k.size if k.size.is_size else next((n for n in (256, 1024, 8192) if ix.nonneg(n - k.size)), depth)
        return (
            self.builder.size("depth", ix.maximum(ix.minimum(depth // multiple, ix.ceildiv(most, multiple)), 1))
            * multiple
        )

    def _scan(self, op: Sweep) -> None:
        assert op.combine is not None
        (k,) = op.ordered
        if k.size.var in self.builder.most:
            frame = Frame((k, *op.axes))
            self._copy(frame.axes, op.out, self.selector(self, frame).scan(op.combine, op.value))
            return
        with self.legalizing() as builder:
            if self.selector.combines(op.combine, op.value.dtype, scans=True):
                pieces.stream_scan(builder, op, self._depth(k, op.axes))
            else:
                pieces.step_scan(builder, op)


def _runs_across(total: Reduce, last: Var) -> bool:
    """Whether the operands of a reduction lie along its results, rather than along its terms."""
    operands = [read for read in ex.loads(total.body) if not read.free.isdisjoint(total.axes)]
    across, along = (sum(step_of(read, axis) is ix.ONE for read in operands) for axis in (last, total.axes[-1]))
    is_window = ix.nonneg(8 - total.axes[-1].size) and any(map(pieces.is_branch, ex.walk(total.body)))
    return is_window or across >= max(along, 1)
