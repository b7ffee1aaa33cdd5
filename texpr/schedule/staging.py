"""For machines that compute on local memory only: copies operands in and results out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from texpr.codegen.tile import Buffer, Contract, For, If, Map, Statement, buffer_of, statements
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32
from texpr.ir.expr import Expr, Load, Op, Reduce
from texpr.ir.index import Index, Var
from texpr.schedule.tiles import TileBuilder, row_major

_SPARE = 4  # for broadcasts, and for operations that take several instructions

Resident = dict[tuple[object, ...], Buffer]


def _is_bounded(builder: TileBuilder, total: Reduce, loops: Sequence[Var]) -> bool:
    """Whether a reduction's terms are known to fit: a slab, a short row, or a row of a fused kernel."""
    terms = ix.product(axis.size for axis in total.axes)
    if terms.data or not terms.free.isdisjoint(loops) or ex.contains(total.body, Reduce):
        return False
    if len(builder.nest.nodes) > 1:
        return terms.is_size
    return (terms.const is None and terms.free <= builder.most.keys()) or ix.nonneg(builder.depth - terms)


class _Operands(ex.Rewriter):
    """Replaces each read of global memory by a read of a local copy."""

    def __init__(self, builder: TileBuilder, loops: Sequence[Var], resident: Resident) -> None:
        super().__init__()
        self.builder, self.loops, self.resident = builder, list(loops), resident
        self.copies: list[Map] = []

    def expr(self, root: Expr) -> Expr:
        # Subscripts and conditional reads stay where they are: only the run knows their reach.
        for node in ex.walk(root, scopes=False, done=self.done):
            unbounded = isinstance(node, Reduce) and not _is_bounded(self.builder, node, self.loops)
            if unbounded or not isinstance(node, Load | Op | Reduce) or (isinstance(node, Op) and node.op == "branch"):
                self.done[node] = node
            elif isinstance(node, Load):
                self.done[node] = node if node.dtype.size > 4 else self._local(node)
            elif isinstance(node, Reduce):
                self.loops += node.axes
                self.done[node] = ex.reduce(node.combine, node.axes, self.expr(node.body))
            else:
                self.done[node] = self.visit(node)
        return self.done[root]

    def _local(self, read: Load) -> Expr:
        axes = [axis for axis in self.loops if axis in read.free]
        if buffer_of(read).local or not axes:
            return read
        offset = read.subscripts[0]
        strides = [offset.stride(axis) for axis in axes]
        corner = ex.substitute_index(offset, dict.fromkeys(axes, 0))
        key = (read,) if None in strides else (read.stage, corner, *strides, *(axis.size for axis in axes))
        if key not in self.resident:
            place = self.builder.dense(f"{read.stage.name}.tile", read.dtype, axes)
            self.resident[key] = buffer_of(place)
            self.copies.append(Map(tuple(axes), place, read))
        return self.resident[key].at(row_major(axes))


def _staged(builder: TileBuilder, op: Map, resident: Resident) -> Iterator[Map]:
    if op.kind == "copy" and (buffer_of(op.out).local or not op.axes):
        yield op
        return
    operands = _Operands(builder, op.axes, resident)
    value = operands.expr(op.value)
    yield from (copy for copy in operands.copies if any(r.stage is copy.out.stage for r in ex.loads(value)))
    for key in [key for key, kept in resident.items() if not any(r.stage is kept for r in ex.loads(value))]:
        if any(copy.out.stage is resident[key] for copy in operands.copies):
            builder.locals.remove(resident.pop(key))  # it was only part of a subscript
    if buffer_of(op.out).local or isinstance(value, Load) or not op.axes:
        yield Map(op.axes, op.out, value)
    else:
        result = builder.dense(f"{op.out.stage.name}.tile", op.out.dtype, op.axes)
        yield from (Map(op.axes, result, value), Map(op.axes, op.out, result))
    for key in [key for key in resident if key[0] is op.out.stage or isinstance(key[0], Load)]:
        del resident[key]


def stage_operands(builder: TileBuilder, body: Sequence[Statement]) -> list[Statement]:
    """A tile that is copied in serves every later operation of the same block."""
    resident: Resident = {}
    result: list[Statement] = []
    for step in body:
        if isinstance(step, For | If):
            result.append(replace(step, body=stage_operands(builder, step.body)))
        elif isinstance(step, Map):
            result += _staged(builder, step, resident)
        elif isinstance(step, Contract) and step.epilogue is not None:
            finish = list(_staged(builder, step.epilogue, {}))
            result += [replace(step, epilogue=None), If(step.last, finish)]
        else:
            result.append(step)
    return result


def _live_values(root: Expr) -> int:
    """The most intermediate values that are needed at once, in the order of `walk`."""
    order = [node for node in ex.walk(root) if isinstance(node, Op | Reduce)]
    last_use = {child: n for n, node in enumerate(order) for child in (*node.operands(), *node.scoped())}
    return max((sum(last_use.get(value, n) >= n for value in order[: n + 1]) for n in range(len(order))), default=0)


def reserve_temporaries(builder: TileBuilder, rows: Var | None) -> tuple[Buffer, ...]:
    """Buffers for the values inside a map. Their size stays linear in `rows`, so that it can be fitted."""
    count = 0
    sizes: list[Index] = []
    for step in statements(builder.body):
        if isinstance(step, Map) and step.kind != "copy" and not isinstance(step.value, ex.Const):
            count = max(count, _live_values(step.value) + _SPARE)
            totals = [node for node in ex.walk(step.value) if isinstance(node, Reduce)]
            if len(totals) <= 1 and all(_is_bounded(builder, total, step.axes) for total in totals):
                loops = [*step.axes, *(axis for total in totals for axis in total.axes)]
                sizes.append(ix.product(axis.size for axis in loops[-2:]))
    fixed, per_row = ix.ZERO, ix.ZERO
    for size in map(builder.capacity, sizes):
        if rows is not None and rows in size.free:
            per_row = ix.maximum(per_row, ix.substitute(size, {rows: 1}))
        else:
            fixed = ix.maximum(fixed, size)
    fixed, per_row = (ix.substitute(part, {}, tuple(builder.facts)) for part in (fixed, per_row))
    size = fixed + per_row * (rows or 0)
    return tuple(builder.local(f"temp{number}", F32, [size]) for number in range(count))
