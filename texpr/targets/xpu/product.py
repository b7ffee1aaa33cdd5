"""A product as multiply-adds of a scalar and a vector, on a tile of sums in registers."""

import contextlib
from collections.abc import Callable

from texpr.codegen.tile import Map, Product, buffer, buffer_of
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load
from texpr.ir.index import Index, Var
from texpr.targets.xpu.core import Core
from texpr.targets.xpu.machine import LANES, REGISTER_ROWS, slab_depth, slab_pitch


def lower_product(core: Core, op: Product, fill: Callable[[Map], None]) -> None:
    """`fill` evaluates an operand into its slab. The edges of a tile compute on junk, which nothing reads."""
    block, sizes, builder = op.sums.block, core.sizes, core.builder
    depth, tallest = slab_depth(block), sizes.at_most(op.i.size) or block.rows
    rows = min(tallest, REGISTER_ROWS)
    with core.memory.frame(), contextlib.ExitStack() as loops:
        start, count = ix.ZERO, op.k.size
        if not sizes.fits(count, depth):
            start = ix.index(first := Var(f"{op.k.name}_at"))
            sizes.aligned |= set() if depth % LANES else {first}
            loops.enter_context(builder.loop(first, 0, op.k.size, depth))
            rest = ix.index(depth) if count % depth is ix.ZERO else ix.minimum(count - start, depth)
            count = sizes.named(f"{op.k.name}_count", rest, 1)
        k = Var(op.k.name, count)
        a, b = (ex.substitute(side, {op.k: start + k}) for side in (op.a, op.b))

        def slab(operand: Expr, outer: Var, inner: Var, height: int, pitch: int) -> Load:
            name = next((read.stage.name for read in reversed(ex.loads(operand))), "terms")
            place = core.memory.take(buffer(f"{name}.slab", operand.dtype, 0, local=True), height * pitch)
            slabs.append(Map((outer, inner), place.at(outer * pitch + inner), operand))
            return slabs[-1].out

        slabs: list[Map] = []
        is_held = isinstance(a, Load) and buffer_of(a).local and not a.subscripts[0].data and tallest % rows == 0
        left = a if isinstance(a, Load) and is_held else slab(a, op.i, k, block.rows, slab_pitch(block))
        right = slab(b, k, op.j, depth, block.columns)
        for step in slabs:
            fill(step)
        _multiply(core, op, k, left, right, rows)


def _multiply(core: Core, op: Product, k: Var, a: Load, b: Load, rows: int) -> None:
    builder, columns = core.builder, op.sums.block.columns
    vectors = 1 if columns % (2 * LANES) else 2
    corner: dict[Var, Index] = {}

    def at(access: Load, row: int = 0, vector: int = 0) -> Load:
        values = {op.i: corner[op.i] + row, op.j: corner[op.j] + vector * LANES}
        return buffer_of(access).at(ix.substitute(access.subscripts[0], values))

    with contextlib.ExitStack() as loops:
        for axis, step in ((op.j, vectors * LANES), (op.i, rows)):
            corner[axis] = ix.ZERO if core.sizes.fits(axis.size, step) else ix.index(axis)
            if corner[axis] is not ix.ZERO:
                loops.enter_context(builder.loop(axis, 0, axis.size, step))
        place = op.sums.at(op.i * columns + op.j)
        cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
        sums = {c: builder.variable(f"sum{c[0]}{c[1]}", builder.read(at(place, *c), LANES), LANES) for c in cells}
        with builder.loop(k, 0, k.size):
            terms = [builder.read(at(b, 0, vector), LANES) for vector in range(vectors)]
            for number, term in enumerate(terms):
                term.name = f"b{number}"
            for row in range(rows):
                factor = builder.read(at(a, row))
                factor.name = f"a{row}"
                for vector, term in enumerate(terms):
                    builder.assign(sums[row, vector], builder.op("fma", factor, term, sums[row, vector]))
        for cell, total in sums.items():
            builder.write(at(place, *cell), total, LANES)
