"""Weight prepacking: a contraction's constant operand is evaluated at compile time, in the order that it is read.

A quantised operand would grow that way, so only its codes and its scales are packed, and the kernel unpacks those.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of
from texpr.graph.axes import points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.dtypes import Array
from texpr.ir.expr import Expr, Stage
from texpr.ir.index import IndexLike, Var
from texpr.ir.program import Compute, Constant, compute
from texpr.mapped import release
from texpr.schedule.codes import code_of, run_of, weight_reads
from texpr.schedule.nodes import AnonymousPrinter


@dataclass(eq=False, repr=False)
class Packed(Stage):
    """A constant operand `[..., run, k, n]`, laid out as `[..., n // columns, run, k // group, columns, group]`."""

    operand: Compute
    arrays: dict[Stage, Array]
    is_whole: bool = True  # whether it holds the operand's values, and not its codes or their scales

    def fill(self, zeros: Array) -> None:
        values = reference.evaluate_stage(self.operand, self.arrays, {})
        columns, group = zeros.shape[-2:]
        whole, rest = divmod(values.shape[-1], columns)
        for place in range(group):
            terms = values[..., place::group, :]
            panels = terms[..., : whole * columns].reshape(*terms.shape[:-1], whole, columns)
            zeros[..., :whole, :, : terms.shape[-2], :, place] = np.moveaxis(panels, -2, -4)
            if rest:
                zeros[..., whole, :, : terms.shape[-2], :rest, place] = terms[..., whole * columns :]
        release(self.arrays.values())


class _FlatReads(ex.Rewriter):
    """Replaces a kernel's buffers by plain stages of one axis, which the reference can evaluate."""

    def __init__(self, arguments: dict[Buffer, Stage]) -> None:
        super().__init__()
        self.arguments = arguments
        self.flat: dict[Buffer, Stage] = {}
        self.arrays: dict[Stage, Array] = {}

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if not isinstance(result, ex.Load):
            return result
        if (source := buffer_of(result)) not in self.flat:
            constant = self.arguments[source]
            assert isinstance(constant, Constant)
            self.flat[source] = Stage(source.name, source.dtype, (source.size,))
            self.arrays[self.flat[source]] = constant.array.reshape(-1)
        return ex.load(self.flat[source], result.subscripts)


def is_ready(arguments: dict[Buffer, Stage], operand: Expr) -> bool:
    """Returns whether a packed operand can be multiplied as it lies, with nothing to unpack."""
    sources = (arguments[buffer_of(read)] for read in ex.loads(operand))
    return all(isinstance(source, Packed) and source.is_whole for source in sources)


def _would_grow(value: Expr, axes: Sequence[Var]) -> bool:
    """Returns whether the values of an operand take more room than the integers that they are made of."""
    sources = {read.stage for read in weight_reads(value, *axes[-2:])}
    given = ix.total(ix.product(source.shape) * source.dtype.size for source in sources)
    return (
        bool(sources)
        and all(s.dtype.is_int for s in sources)
        and ix.nonneg(points(axes) * value.dtype.size - 2 * given)
    )


class Packer:
    """Packs operands for all the kernels of a program, so that variants share one packed weight."""

    def __init__(self) -> None:
        self.packs: dict[Any, Packed] = {}

    def pack(
        self,
        arguments: dict[Buffer, Stage],
        value: Expr,
        batch: Sequence[Var],
        terms: Sequence[Var],
        n: Var,
        columns: int = 1,
        group: int = 1,
    ) -> Expr:
        """Returns a read of `value` from its packed form, and adds that to a nest's `arguments`.

        Each panel has `columns` values of `n`. `terms` is one axis, or two if they lie in runs, and `group`
        neighbouring terms of a column stay together.
        """
        *outer, k = terms
        code = code_of(value, k, n)
        if code is None and value.dtype.is_float and _would_grow(value, [*batch, *terms, n]):
            return value
        # Bytes may become the wider integers of a dot product, which is then all that the kernel does.
        if code is None or (code.bits == 8 and not value.dtype.is_float):
            return self._packed(arguments, value, batch, terms, n, columns, group, is_whole=True)
        # A vector of columns takes whole bytes, and shifts them all alike.
        columns = columns if columns > 1 else n.size.const or 1

        def in_runs(part: Expr, number: Var, run: IndexLike) -> Expr:
            own = [axis for axis in batch if axis in part.free]
            read = self._packed(arguments, part, own, [*outer, number], n, columns, 1, is_whole=False)
            return ex.substitute(read, {number: k // run})

        number = Var(k.name, ix.ceildiv(k.size, code.per_byte))
        parts = {code.value: code.unpacked(in_runs(code.byte(k, number), number, code.per_byte), k)}
        for read in ex.walk(value, scopes=False, done={code.value}):
            if isinstance(read, ex.Load) and n in read.free and not read.operands():
                number = Var(k.name, ix.ceildiv(k.size, run := run_of(read, k)))
                parts[read] = in_runs(ex.substitute(read, {k: number * run}), number, run)
        return ex.replace(value, parts)

    def _packed(
        self,
        arguments: dict[Buffer, Stage],
        value: Expr,
        batch: Sequence[Var],
        terms: Sequence[Var],
        n: Var,
        columns: int,
        group: int,
        is_whole: bool,
    ) -> Expr:
        *outer, k = terms
        run = outer[0] if outer else Var("run", 1)
        sources = [arguments[buffer_of(read)] for read in ex.loads(value)]
        text = AnonymousPrinter()
        key = (*sources, *map(text.bind, (*batch, run, k, n)), text.formula(value), columns, group, is_whole)
        sizes = (ix.ceildiv(n.size, columns), run.size, ix.ceildiv(k.size, group), ix.index(columns), ix.index(group))
        shape = (*(axis.size for axis in batch), *sizes)
        if key not in self.packs:
            name, reads = f"{sources[0].name}.packed", _FlatReads(arguments)
            operand = compute(name, [*batch, run, k, n], reads.expr(value))
            self.packs[key] = Packed(name, value.dtype, shape, operand, reads.arrays, is_whole)
        target = buffer(self.packs[key].name, value.dtype, shape, Space.GLOBAL)
        arguments[target] = self.packs[key]
        return target.element(*batch, n // columns, run if outer else ix.ZERO, k // group, n % columns, k % group)
