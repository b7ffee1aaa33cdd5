"""The three ways in which a block's sums lie in its threads' registers, and one slab of the product for each."""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from texpr.codegen.tile import Accumulator, Buffer, Product
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, U32, U64
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index
from texpr.targets.cuda.machine import THREADS, VECTOR_BYTES, WARP, suits_warp_groups
from texpr.targets.cuda.threads import THREAD, Threads, main_read, runs_along

Work = Callable[[], None]
_LANE, _WARP = THREAD % WARP, THREAD // WARP


@dataclass(frozen=True)
class Slab:
    """An operand in shared memory. It lies as its source does, so that it is copied by whole vectors."""

    side: int  # its rows, or its columns
    depth: int
    along_terms: bool
    item_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return (self.side, self.depth) if self.along_terms else (self.depth, self.side)

    @property
    def pitch(self) -> int:
        """An odd number of vectors, which puts any eight lines in different banks."""
        return self.shape[1] + VECTOR_BYTES // self.item_size

    @property
    def size(self) -> int:
        return self.shape[0] * self.pitch

    def at(self, place: Buffer, position: Index, term: Index) -> Load:
        line, within = (position, term) if self.along_terms else (term, position)
        return place.at(line * self.pitch + within)


class SwizzledSlab(Slab):
    """Strips of 128 bytes, in which a vector's place is XORed with its line's number, as `wgmma` reads them."""

    @property
    def pitch(self) -> int:
        return self.shape[1]

    def at(self, place: Buffer, position: Index, term: Index) -> Load:
        line, within = (position, term) if self.along_terms else (term, position)
        vector, lane = ix.divide(within % 64, ix.index(8))
        moved = ex.op("xor", *(ex.cast(ex.value_of(x), I32) for x in (vector, line % 8)))
        return place.at((within // 64 * self.shape[0] + line) * 64 + ex.index_of(moved) * 8 + lane)


class Layout(abc.ABC):
    """A thread holds `counts` rows and columns of the sums, row by row."""

    counts: tuple[int, int]
    run: int  # how many of those columns are neighbours
    team: int  # how many neighbouring threads share a row, if the sums are rowwise
    kind = Slab

    def __init__(self, sums: Accumulator, along_terms: Sequence[bool]) -> None:
        sides = zip((sums.block.rows, sums.block.columns), along_terms)
        self.slabs = [self.kind(side, sums.block.depth, along, sums.operands.size) for side, along in sides]
        self.rowwise = sums.rowwise

    @abc.abstractmethod
    def position(self, side: int, slot: Index) -> Index:
        """The row (side 0) or the column (side 1) that a thread holds in a slot."""

    def publish(self, threads: Threads) -> None:
        """Makes the slabs that each thread has finished visible to all."""
        threads.builder.call("__syncthreads")

    @abc.abstractmethod
    def multiply(self, threads: Threads, sums: Accumulator, places: list[Buffer], meanwhile: Work) -> None:
        """Adds the product of one slab of each operand. It does `meanwhile` where that is best hidden."""


class MultiplyAdds(Layout):
    """16 x 16 threads. A warp is 4 x 8 of them, so each quarter reads one row of `a` and eight parts of `b`."""

    team = 16

    def __init__(self, sums: Accumulator, along_terms: Sequence[bool], is_alone: bool) -> None:
        """Sums that are not alone must lie as the others do, whichever way their operands lie."""
        super().__init__(sums, along_terms)
        self.counts = self.slabs[0].side // 16, self.slabs[1].side // 16
        self.vector = VECTOR_BYTES // sums.operands.size
        apart = (along_terms[0] or self.rowwise, along_terms[1] or not is_alone)
        self.runs = [1 if spread else math.gcd(count, self.vector) for spread, count in zip(apart, self.counts)]
        self.run = self.runs[1]

    def position(self, side: int, slot: Index) -> Index:
        places = (
            (THREAD // 16, THREAD % 16) if self.rowwise else (_WARP // 2 * 4 + _LANE // 8, _WARP % 2 * 8 + THREAD % 8)
        )
        run = self.runs[side]
        return (slot // run * 16 + places[side]) * run + slot % run

    def multiply(self, threads: Threads, sums: Accumulator, places: list[Buffer], meanwhile: Work) -> None:
        builder, vector, (rows, columns) = threads.builder, self.vector, self.counts
        meanwhile()
        with builder.loop(k := ix.Var("k"), 0, self.slabs[0].depth, vector, unroll=2 if rows * columns > 16 else 0):
            parts = [threads.array(name, sums.dtype, count * vector) for name, count in zip("ab", self.counts)]
            for side, (slab, place, part, count) in enumerate(zip(self.slabs, places, parts, self.counts)):
                run = self.runs[side]
                with (
                    threads.unrolled("slot", count // run) as slot,
                    threads.unrolled("term", 1 if slab.along_terms else vector) as term,
                ):
                    source = slab.at(place, self.position(side, slot * run), k + term)
                    threads.move(self._held(side, part, slot * run, term), source, vector if slab.along_terms else run)
            with (
                threads.unrolled("term", vector) as term,
                threads.unrolled("i", rows) as i,
                threads.unrolled("j", columns) as j,
            ):
                a, b = (builder.read(self._held(side, parts[side], slot, term)) for side, slot in enumerate((i, j)))
                so_far = builder.read(total := sums.at(i * columns + j))
                fused = sums.dtype.is_float
                builder.write(
                    total,
                    builder.op("fma", a, b, so_far) if fused else builder.op("add", builder.op("mul", a, b), so_far),
                )

    def _held(self, side: int, part: Buffer, slot: Index, term: Index) -> Load:
        return part.at(slot * self.vector + term if self.slabs[side].along_terms else term * self.counts[side] + slot)


class TensorCores(Layout):
    """Each warp has a patch of the sums, in the 16 x 8 fragments of `mma.sync`."""

    run, team = 2, 4

    def __init__(self, sums: Accumulator, along_terms: Sequence[bool]) -> None:
        super().__init__(sums, along_terms)
        rows, columns = (slab.side for slab in self.slabs)
        across = self._warps_across(rows, columns)
        self.patch = rows // (THREADS // WARP // across), columns // across
        self.corner = _WARP // across * self.patch[0], _WARP % across * self.patch[1]
        self.counts = self.patch[0] // 8, self.patch[1] // 4

    def _warps_across(self, rows: int, columns: int) -> int:
        return 1 if self.rowwise else 2 if rows >= 2 * columns and rows % 64 == 0 else 4

    def position(self, side: int, slot: Index) -> Index:
        return self.corner[side] + (slot // 2 * 8 + THREAD % 4 * 2 + slot % 2 if side else slot * 8 + _LANE // 4)

    def multiply(self, threads: Threads, sums: Accumulator, places: list[Buffer], meanwhile: Work) -> None:
        builder, columns = threads.builder, self.counts[1]
        tiles = self.patch[0] // 16, self.patch[1] // 8
        with threads.unrolled("k", self.slabs[0].depth // 16) as k:
            a, b = threads.array("a", U32, 4 * tiles[0]), threads.array("b", U32, 2 * tiles[1])
            for side, (slab, place, part) in enumerate(zip(self.slabs, places, (a, b))):
                if not side and isinstance(place, Accumulator):  # sums lie as the fragments of a first operand do
                    with threads.unrolled("part", 4) as n:
                        threads.move(a.at(n), place.at(n % 2 * (slab.depth // 4) + k * 4 + n // 2 * 2), 2)
                    continue
                # Each group of eight lanes points at the lines of one 8 x 8 matrix.
                matrices = 2 if side and tiles[1] % 2 else 4
                low, high = THREAD // 8 % 2 * 8, _LANE // 16 * 8 * (matrices // 4)
                position, term = (high, low) if side else (low, high)
                position, term = (position + THREAD % 8, term) if slab.along_terms else (position, term + THREAD % 8)
                with threads.unrolled("tile", self.patch[side] // (4 * matrices)) as tile:
                    source = slab.at(place, self.corner[side] + tile * 4 * matrices + position, k * 16 + term)
                    name = f"load_matrix_x{matrices}" + "_trans" * (not slab.along_terms)
                    builder.call(name, part.at(tile * matrices), source)
            with threads.unrolled("i", tiles[0]) as i, threads.unrolled("j", tiles[1]) as j:
                upper, lower = (sums.at((2 * i + half) * columns + 2 * j) for half in (0, 1))
                builder.call(f"mma_{sums.operands}", upper, lower, a.at(4 * i), b.at(2 * j))
            with builder.when(builder.compare("eq", k, 0)):
                meanwhile()


class WarpGroups(TensorCores):
    """Four warps take 64 whole rows, and `wgmma` reads their operands straight from shared memory."""

    kind = SwizzledSlab

    def _warps_across(self, rows: int, columns: int) -> int:
        return 1

    def publish(self, threads: Threads) -> None:
        threads.builder.call("fence_for_wgmma")
        super().publish(threads)

    def multiply(self, threads: Threads, sums: Accumulator, places: list[Buffer], meanwhile: Work) -> None:
        builder = threads.builder
        builder.call("begin_wgmma")
        with threads.unrolled("k", self.slabs[0].depth // 16) as k:
            operands = []
            for slab, place, first in zip(self.slabs, places, (_WARP // 4 * 64, ix.ZERO)):
                start = place.at(first * slab.depth + k * (16 if slab.along_terms else 16 * 64))
                operands.append(threads.call("describe", start, dtype=U64))
            turned = ", ".join(str(int(not slab.along_terms)) for slab in self.slabs)
            builder.call(f"wgmma_{sums.operands}_{sums.block.columns}<{turned}>", sums.at(0), *operands)
        builder.call("commit_wgmma")
        meanwhile()
        builder.call("await_wgmma")


def layout_of(sums: Accumulator, op: Product | None, arch: int, is_alone: bool) -> Layout:
    along_terms = [True, True]
    for side, (operand, axis) in enumerate(((op.a, op.i), (op.b, op.j)) if op else ()):
        assert op is not None
        source = main_read(operand, [axis, op.k])
        along_terms[side] = runs_along(source, op.k) or not runs_along(source, axis) or bool(sums_in(operand))
    if sums.operands.size > 2:
        return MultiplyAdds(sums, along_terms, is_alone)
    uses_groups = suits_warp_groups(sums.block, arch) and not sums.rowwise
    return (WarpGroups if uses_groups else TensorCores)(sums, along_terms)


def sums_in(*formulas: Expr) -> list[Load]:
    return [read for e in formulas for read in ex.loads(e) if isinstance(read.stage, Accumulator)]
