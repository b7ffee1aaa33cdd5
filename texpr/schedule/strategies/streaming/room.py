"""The local memory that the operation at hand may stream through."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from texpr.codegen import tile
from texpr.codegen.buffers import Buffer, Space
from texpr.codegen.extents import Extents
from texpr.codegen.placement import footprint, lives, upper_bound
from texpr.codegen.tile import Kernel, Let
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index, IndexLike, Var
from texpr.schedule.builder import Span, TileBuilder


class _Sizes(Extents):
    def __init__(self, kernel: Kernel, builder: TileBuilder) -> None:
        super().__init__(kernel, builder.machine.vector_bytes // 4)
        self.builder = builder
        self.multiples: dict[Var, Index] = {}  # variables, each in a form that shows a number that divides it

    def learn(self, var: Var, value: Index) -> None:
        super().learn(var, value)
        if (factor := math.gcd(*(c for _, c in ix.substitute(value, self.multiples).terms))) > 1:
            self.multiples[var] = var // factor * factor

    def with_aligned_quotients(self, x: Index) -> Index:
        """Takes the aligned start of a tile out of each division by a constant, where that simplifies it."""
        for call in list(x.calls()):
            if call.op in ("//", "%") and call.b.const and not call.a.free.isdisjoint(self.multiples):
                x = ix.with_atom(x, call, ix.call(call.op, ix.substitute(call.a, self.multiples), call.b, self.facts))
        return x

    def define(self, var: Var, value: Index, is_fixed: bool) -> None:
        (self.builder.sizes if is_fixed else self.builder.body).append(Let(var, value))

    def assume(self, fact: Index) -> None:
        super().assume(fact)
        self.builder.facts = list(self.facts)


class AlignedQuotients(ex.Rewriter):
    """Gives variables their values, and simplifies the divisions of what starts on a multiple of a constant."""

    def __init__(self, room: "Room", values: Mapping[Var, IndexLike] | None = None) -> None:
        super().__init__(values)
        self.sizes = room.sizes

    def index(self, x: Index) -> Index:
        return self.sizes.with_aligned_quotients(super().index(x))


class Room:
    """An operation takes what lies above the tiles that are held meanwhile. Placement then puts its buffers there."""

    def __init__(self, kernel: Kernel, builder: TileBuilder, reserve: int) -> None:
        """The kernel's own tiles have been placed, and leave `reserve` bytes free."""
        self.builder, self.sizes, self.reserve = builder, _Sizes(kernel, builder), reserve
        self.regions, self.lives = kernel.regions, lives(kernel.body)
        self.written = set(tile.written(kernel.body))
        self.left, self.least = ix.ZERO, 0  # the bytes that are free, and how many of them are certain

    def move_to(self, time: int) -> None:
        """Makes it the room for the statement that has this number in `tile.statements`."""
        live = (region for held, region in self.regions.items() if self.lives[held][0] <= time <= self.lives[held][1])
        top, capacity = upper_bound(region.end for region in live), self.builder.machine.local_bytes
        most = self.sizes.at_most(ix.substitute(top, self.sizes.limits))
        if most is not None and capacity - most >= self.reserve:
            self.left, self.least = ix.index(capacity - most), capacity - most
        else:
            self.left, self.least = capacity - top, self.reserve

    @contextlib.contextmanager
    def frame(self) -> Iterator[None]:
        """What is taken inside is free again afterwards."""
        before = self.left, self.least
        yield
        self.left, self.least = before

    def take(self, local: Buffer, count: IndexLike) -> Buffer:
        """Gives a new buffer room for `count` elements, in whole vectors."""
        local.shape = (ix.round_up(count, self.sizes.lanes),)
        self.builder.locals.append(local)
        size = footprint(local, self.builder.machine.memory(Space.LOCAL).alignment)
        self.left, self.least = self.left - size, 0 if size.const is None else self.least - size.const
        return local

    @contextlib.contextmanager
    def unless_empty(self, axes: Sequence[Var]) -> Iterator[None]:
        with contextlib.ExitStack() as blocks:
            for axis in axes:
                blocks.enter_context(self.builder.when(ex.compare("lt", 0, axis.size, self.sizes.facts)))
            yield

    @contextlib.contextmanager
    def parts(self, axis: Var, length: Index, word: str, stages: int = 1) -> Iterator[Span]:
        """Opens a loop over the parts of an axis, which are at most `length` long."""
        sizes, name = self.sizes, f"{axis.name}_{word}"
        with self.builder.loop(name, sizes.named(f"{name}s", ix.ceildiv(axis.size, length)), stages) as number:
            start = sizes.named(f"{axis.name}_at", number * length)
            if length.const is None or axis.size % length is not ix.ZERO:
                length = sizes.named(f"{axis.name}_count", ix.minimum(length, axis.size - start), 1)
            yield Span(start, length)
