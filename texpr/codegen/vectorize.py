"""Emits scalar expressions as loop IR, one element at a time or with one axis spread over lanes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from texpr.codegen.buffers import FAULT, buffer_of
from texpr.codegen.loop import Builder, Operand, Reg, lanes_of
from texpr.codegen.shuffles import pattern_of, read_in_pattern, short_stride, write_with_stride
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I32, I64
from texpr.ir.expr import Apply, Check, Const, Expr, IndexValue, Load, Reduce
from texpr.ir.index import Call, Data, Index, Var

FaultNumber = Callable[[Check], int]  # what a kernel writes to the fault word when a check fails


@dataclass(frozen=True)
class Context:
    builder: Builder
    vector: int  # lanes in one register; 1 keeps everything scalar
    fault_number: FaultNumber
    reduce: Callable[["Emitter", Reduce], Operand]
    fused_multiply_add: bool = False
    any_width: bool = False  # whether a vector may have any number of lanes
    wide_sums: bool = False  # whether long f32 sums can be carried in f64


@dataclass(frozen=True)
class Emitter:
    """Lane `l` holds the value at `axis + l`. Some lane of `mask` is always on."""

    context: Context
    axis: Var | None = None
    lanes: int = 1
    mask: Reg | None = None
    done: dict[Expr, Operand] = field(default_factory=dict)
    known: dict[Data, Index] = field(default_factory=dict)
    alignment: int = 1  # what the first lane's position along the axis is a multiple of

    @property
    def builder(self) -> Builder:
        return self.context.builder

    def inner(self, mask: Reg | None = None) -> "Emitter":
        """For a nested block, whose values must not outlive it."""
        if mask is not None and self.mask is not None:
            mask = self.builder.op("and", self.mask, mask)
        return replace(self, mask=mask or self.mask, done=dict(self.done), known=dict(self.known))

    def along(self, axis: Var, lanes: int, mask: Reg | None = None, alignment: int = 1) -> "Emitter":
        return replace(self.inner(), axis=axis if lanes > 1 else None, lanes=lanes, mask=mask, alignment=alignment)

    def varies(self, part: Expr | Index) -> bool:
        return self.axis in part.free

    def strips(self, axis: Var, start: Index, stop: Index, wide: int, peels: bool = True) -> Iterator["Emitter"]:
        """Opens loops that cover a range: `wide` lanes at a time if it `peels`, then a masked tail."""
        builder, vector = self.builder, min(self.context.vector, wide)
        length, alignment = stop - start, vector if start is ix.ZERO else 1
        if peels and wide > 1 and not ix.nonneg(wide - 1 - length):
            end = builder.let("end", stop - length % wide) if (length % wide).const is None else stop - length % wide
            with builder.loop(axis, start, end, wide):
                yield self.along(axis, wide, alignment=alignment)
            if length % wide is ix.ZERO:
                return
            start = end
        with builder.loop(axis, start, stop, vector):
            mask = None
            if vector > 1 and length % vector is not ix.ZERO:
                left = builder.op("cast", stop - axis, dtype=I32)
                mask = builder.op("lt", builder.make("iota", I32, vector), left)
            yield self.along(axis, vector, mask, alignment)

    def exact_strips(self, axis: Var, length: int, wide: int) -> Iterator["Emitter"]:
        """Covers a fixed length with no mask, and with one strip if that is not much wider."""
        whole = length - length % wide if 2 * length > 3 * wide else 0
        for start, stop, lanes in ((0, whole, wide), (whole, length, length - whole)):
            if start < stop:
                with self.builder.loop(axis, start, stop, lanes):
                    yield self.along(axis, lanes)

    @contextlib.contextmanager
    def hoisted(self, roots: list[Expr], axis: Var, extent: Index) -> Iterator["Emitter"]:
        """Evaluates what does not depend on `axis` before its loop, if that loop runs at all."""
        with self.builder.when(self.builder.compare("lt", 0, extent)):
            inner = self.inner()
            for node in (node for root in roots for node in ex.walk(root, scopes=False)):
                if axis not in node.free:
                    inner.value(node)
            yield inner

    def value(self, root: Expr) -> Operand:
        if root not in self.done:
            for node in ex.walk(root, scopes=False, done=self.done):
                self.done[node] = self._visit(node)
        return self.done[root]

    def index(self, x: Index) -> Index:
        """An index that is the same in every lane, or affine in them, with its data read."""

        def leaf(atom: Var | Data) -> Index | Var:
            if isinstance(atom, Var):
                return atom
            if atom not in self.known:
                self.known[atom] = self.builder.let("at", self.value(atom.value))
            return self.known[atom]

        return ix.replace(x, leaf) if x.data else x

    def index_value(self, x: Index) -> Operand:
        builder = self.builder
        if self.axis is None or not self.varies(x):
            return self.index(x)
        if (step := x.stride(self.axis)) is not None:
            steps = builder.op("mul", builder.make("iota", I64, self.lanes), self.index(step))
            return builder.op("add", steps, self.index(x))
        total: Operand = ix.ZERO
        for monomial, coefficient in x.terms:
            term: Operand = ix.index(coefficient)
            for atom in monomial:
                term = builder.op("mul", term, self._atom(atom))
            total = builder.op("add", total, term)
        return total

    def _atom(self, atom: ix.Atom) -> Operand:
        if isinstance(atom, Data):
            return self.value(atom.value)
        if not isinstance(atom, Call) or self.axis not in atom.free:
            return self.index_value(ix.index(atom))
        builder, a, b = self.builder, self.index_value(atom.a), self.index_value(atom.b)
        return builder.op({"//": "index_div", "%": "index_mod"}.get(atom.op, atom.op), a, b)

    def _address(self, read: Load) -> tuple[Load, Reg | None]:
        """The first lane's address, or a base and an offset for each lane."""
        target, offset = buffer_of(read), read.subscripts[0]
        if self.axis is None or not self.varies(offset) or offset.stride(self.axis) is ix.ONE:
            return target.at(self.index(offset)), None
        varying = ix.total(ix.product([c, *m]) for m, c in offset.terms if any(self.axis in atom.free for atom in m))
        offsets = self.index_value(varying)
        assert isinstance(offsets, Reg)
        return target.at(self.index(offset - varying)), offsets

    def store(self, out: Load, value: Operand) -> None:
        if self.axis and isinstance(value, Reg) and value.lanes > 1 and (stride := short_stride(out, self.axis)):
            write_with_stride(self.builder, buffer_of(out).at(self.index(out.subscripts[0])), value, stride, self.mask)
            return
        address, offsets = self._address(out)
        if self.varies(out):
            self.builder.write(address, value, self.lanes, self.mask, offsets)
        else:
            self.builder.write(address, value)

    def _visit(self, node: Expr) -> Operand:
        builder = self.builder
        if isinstance(node, Const):
            return node
        if isinstance(node, IndexValue):
            return self.index_value(node.index)
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Check):
            return self._check(node)
        if isinstance(node, Reduce):
            return self.context.reduce(self, node)
        assert isinstance(node, Apply)
        if node.op == "branch":
            return self._branch(node)
        if node.op == "cast" and node.dtype is I32 and (position := self._narrow_position(node.args[0])) is not None:
            return position
        args = [self.done[arg] for arg in node.args]
        if node.op == "fma" and not self.context.fused_multiply_add:
            return builder.op("add", builder.op("mul", *args[:2]), args[2])
        return builder.op(node.op, *args, dtype=node.dtype)

    def _load(self, node: Load) -> Operand:
        offset, builder = node.subscripts[0], self.builder
        if self.axis is not None and self.varies(node) and offset.stride(self.axis) is not ix.ONE:
            pattern = pattern_of(offset, self.axis, self.lanes, self.alignment)
            first = pattern and buffer_of(node).at(self.index(offset))
            if pattern and first and (found := read_in_pattern(builder, first, pattern, self.mask)) is not None:
                return found
        address, offsets = self._address(node)
        return builder.read(address, self.lanes, self.mask, offsets) if self.varies(node) else builder.read(address)

    def _narrow_position(self, e: Expr) -> Operand | None:
        """Returns the lanes' positions as i32, which takes half the registers that narrowing them would."""
        if self.axis is None or not isinstance(e, IndexValue) or e.index.stride(self.axis) is not ix.ONE:
            return None
        first = self.builder.op("cast", self.index(e.index), dtype=I32)
        return self.builder.op("add", self.builder.make("iota", I32, self.lanes), first)

    def any(self, condition: Operand) -> Operand:
        if lanes_of(condition) == 1:
            return condition
        active = condition if self.mask is None else self.builder.op("and", condition, self.mask)
        return self.builder.make("any", BOOL, 1, active)

    def _check(self, node: Check) -> Operand:
        builder, zero = self.builder, ex.const(0, I64)
        value, extent = self.done[node.value], self.index(node.extent)
        if node.wrap:
            value = builder.op("select", builder.op("lt", value, zero), builder.op("add", value, extent), value)
        bad = builder.op("or", builder.op("lt", value, zero), builder.op("le", extent, value))
        with builder.when(self.any(bad)):
            builder.write(FAULT.at(0), ex.const(self.context.fault_number(node), FAULT.dtype))
        return builder.op("select", bad, zero, value)

    def _branch(self, node: Apply) -> Operand:
        builder, condition = self.builder, self.done[node.args[0]]
        result = builder.variable("chosen", ex.const(0, node.dtype), self.lanes if self.varies(node) else 1)
        for arm, taken in zip(node.args[1:], (condition, builder.op("not", condition))):
            per_lane = isinstance(taken, Reg) and taken.lanes > 1
            with builder.when(self.any(taken)):
                value = self.inner(taken if per_lane and isinstance(taken, Reg) else None).value(arm)
                builder.assign(result, builder.op("select", taken, value, result) if per_lane else value)
        return result
