"""Lowers tile IR for an MLU core: copies become DMA, maps become intrinsics, and the rest scalar loops."""

import contextlib
from collections.abc import Iterator, Sequence

from texpr.codegen import loop
from texpr.codegen.expand import Expander, numpy_edges
from texpr.codegen.loop import Builder, Function, Reg
from texpr.codegen.maps import Lowering
from texpr.codegen.reduce import emit_reduce
from texpr.codegen.tile import LOCAL_ALIGNMENT, WORKERS, Contract, Kernel, Map, buffer, buffer_of, shifted
from texpr.codegen.vectorize import Context, Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, U8
from texpr.ir.expr import Load, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.text import Printer
from texpr.schedule.host import Host
from texpr.targets.bang import scalar
from texpr.targets.bang.vector import NoIntrinsic, Tile, TileEvaluator

TASK_ID = Var("taskId")
NRAM = buffer("nram", U8, 0, local=True)
WRAM = buffer("wram", F32, 0, local=True)


class _BangLowering(Lowering):
    def __init__(self, kernel: Kernel, host: Host) -> None:
        context = Context(Builder(facts=kernel.facts), 1, host.interface.fault_number, emit_reduce)
        super().__init__(context, [numpy_edges, scalar.without_instruction, scalar.without_scalar_instruction])
        self.kernel = kernel
        self.remarks: list[str] = []

    def map(self, op: Map) -> None:
        builder = self.builder
        body, before = builder.body, len(builder.body)
        try:
            if op.kind == "copy":
                self._copy(op)
            elif op.kind == "reduce":
                self._reduce(op)
            else:
                self._elementwise(op)
        except NoIntrinsic as reason:
            builder.body = body
            del body[before:]
            if op.axes or op.kind == "reduce":
                self.remarks.append(f"{op.out.stage.name} takes a scalar loop: {reason}")
                builder.emit(loop.Comment(self.remarks[-1]))
            super().map(op)

    @contextlib.contextmanager
    def _over_tiles(self, axes: Sequence[Var]) -> Iterator[Sequence[Var]]:
        """Loops over all but the last two axes, and skips a tile that is empty."""
        if not axes:
            raise NoIntrinsic("it is one value")
        if any(axis.size.data or not axis.size.free.isdisjoint(axes) for axis in axes):
            raise NoIntrinsic("its extent varies within the tile")
        with contextlib.ExitStack() as blocks:
            for axis in axes[:-2]:
                blocks.enter_context(self.builder.loop(axis, 0, axis.size))
            for axis in axes[-2:]:
                blocks.enter_context(self.builder.when(self.builder.compare("lt", 0, axis.size)))
            yield axes[-2:]

    def _corner(self, access: Load, axes: Sequence[Var]) -> Load:
        first = self.expanded(ex.substitute(access, dict.fromkeys(axes, 0)))
        assert isinstance(first, Load)
        return buffer_of(access).at(Emitter(self.context).index(first.subscripts[0]))

    def _copy(self, op: Map) -> None:
        assert isinstance(op.value, Load)
        sides, size = (op.out, op.value), op.out.dtype.size
        direction = "2".join("NRAM" if buffer_of(side).local else "GDRAM" for side in reversed(sides))
        with self._over_tiles(op.axes) as axes, contextlib.ExitStack() as rows:
            # One transfer covers a contiguous run, and one more axis of evenly spaced runs.
            run, strided, axes = ix.ONE, None, list(axes)
            while axes and all(side.subscripts[0].stride(axes[-1]) is run for side in sides):
                run = run * axes.pop().size
            if axes:
                steps = [side.subscripts[0].stride(axes[-1]) for side in sides]
                if (
                    steps[0] is not None
                    and steps[1] is not None
                    and ix.nonneg(steps[0])
                    and not (steps[0] + steps[1]).data
                ):
                    strided = (steps[0] * size, steps[1] * size, axes.pop().size - 1)
            if run is ix.ONE and strided is None:
                raise NoIntrinsic("it gathers or scatters single elements")
            for axis in axes:
                rows.enter_context(self.builder.loop(axis, 0, axis.size))
            moved = [axis for axis in op.axes[-2:] if axis not in axes]
            self.builder.call(
                "__memcpy", *(self._corner(side, moved) for side in sides), run * size, direction, *strided or ()
            )

    def _evaluator(self, axes: Sequence[Var]) -> TileEvaluator:
        return TileEvaluator(self, self.kernel.temporaries, axes)

    def _elementwise(self, op: Map) -> None:
        with self._over_tiles(op.axes) as axes:
            dense = [axes[-1].size, ix.ONE][-len(axes) :]
            if not buffer_of(op.out).local or [op.out.subscripts[0].stride(axis) for axis in axes] != dense:
                raise NoIntrinsic("its result is not a dense tile")
            self._describe(op)
            value = Expander([scalar.without_instruction]).expr(op.value)
            self._evaluator(axes).store(value, Tile(self._corner(op.out, axes), tuple(axes)))

    def _reduce(self, op: Map) -> None:
        builder = self.builder
        totals = [node for node in ex.walk(op.value) if isinstance(node, Reduce)]
        total = totals[0]
        if len(totals) > 1 or len(total.axes) > 1 or total not in ex.walk(op.value, scopes=False):
            raise NoIntrinsic("its reductions are nested, conditional or over several axes")
        if total.dtype is not F32 or total.combine not in ("sum", "max", "min"):
            raise NoIntrinsic(f"there is no vector {total.combine} of {total.body.dtype}")
        (k,) = total.axes
        if any(not buffer_of(read).local for read in ex.loads(total.body) if k in read.free) or not ex.loads(
            total.body
        ):
            raise NoIntrinsic("its terms are not held in NRAM")
        if not ix.nonneg(k.size - 1, builder.facts):
            raise NoIntrinsic("its extent may be 0")
        with self._over_tiles([*op.axes, k]) as axes, contextlib.ExitStack() as rows:
            self._describe(op)
            evaluator = self._evaluator(axes)
            terms = evaluator.evaluate(Expander([scalar.without_instruction]).expr(total.body)).address
            if len(axes) == 2:
                rows.enter_context(builder.loop(axes[0], 0, axes[0].size))
                terms = shifted(terms, axes[0] * k.size)
            result = Reg(F32, name=total.combine)
            spare = [] if total.combine == "sum" else [evaluator.spare()]
            builder.emit(loop.Call(f"row_{total.combine}", (terms, k.size, *spare), result))
            stand_in = buffer("total", F32, 1, local=True).at(0)
            emitter = Emitter(self.context, done={stand_in: result})
            emitter.store(op.out, emitter.value(self.expanded(ex.replace(op.value, {total: stand_in}))))

    def _describe(self, op: Map) -> None:
        if not isinstance(op.value, ex.Const):
            self.builder.emit(loop.Comment(f"{op.out.stage.name} = {_Brief().formula(op.value)}"))

    def contract(self, op: Contract) -> None:
        builder, call, columns = self.builder, self.builder.call, op.block[1]
        turned, packed, product = (work.at(0) for work in op.work)
        n, emitter = op.c.stride, Emitter(self.context)
        with builder.when(builder.compare("eq", op.k, 0)):
            call("__bang_write_value", op.c.start, op.m * n, ex.const(0, F32))
        with builder.when(builder.compare("lt", 0, op.k)):
            builder.emit(loop.Comment("the matrix unit reads its second operand from WRAM, transposed and banked"))
            with builder.loop(panel := Var("panel"), 0, n // columns):
                source = shifted(op.b.start, panel * op.b.stride)
                call("__bang_transpose", shifted(turned, panel * columns * op.k), source, op.k, ix.index(columns))
            call("__bang_reshape_filter", packed, turned, n, ix.ONE, ix.ONE, op.k)
            call("__memcpy", WRAM.at(0), packed, n * op.k * F32.size, "NRAM2WRAM")
            operands: tuple[Load | Index, ...] = (op.a.start, WRAM.at(0), op.m, op.k, n)
            with builder.when(emitter.inner().value(op.first)):
                call("__bang_matmul", op.c.start, *operands)
            with builder.when(emitter.inner().value(ex.op("not", op.first))):
                call("__bang_matmul", product, *operands)
                call("__bang_add", op.c.start, op.c.start, product, op.m * n)


class _Brief(Printer):
    """Formulas for comments, without offsets."""

    def name(self, thing: ex.Stage | Var) -> str:
        return thing.name.removesuffix(".tile")

    def expr(self, root: ex.Expr, context: int = 0) -> str:
        return self.name(root.stage) if isinstance(root, Load) else super().expr(root, context)


def lower_kernel(kernel: Kernel, host: Host) -> tuple[Function, list[str]]:
    """The kernel's function, and a remark for each part of it that is not vectorised."""
    lowering = _BangLowering(kernel, host)
    builder = lowering.builder
    with builder.loop(kernel.task, TASK_ID, kernel.task.size, WORKERS):
        lowering.block(kernel.body)
    tasks = loop.prune(builder.body) or [loop.Comment("there is nothing to compute")]
    used = loop.references(tasks)
    # Each buffer starts where the last one ends; temporaries that no map took get no room.
    builder.body, offset = [loop.Let(let.var, let.value) for let in kernel.sizes], ix.ZERO
    within = NRAM
    for local in (local for local in kernel.locals if local in used):
        builder.emit(loop.Place(local, within, offset))
        within, offset = local, ix.round_up(local.bytes, LOCAL_ALIGNMENT)
    body = loop.prune([*builder.body, *tasks])
    function = Function(kernel.name, (*kernel.parameters, *kernel.dims), body, "kernel", kernel.notes, kernel.facts)
    loop.verify(function, [TASK_ID, WORKERS, NRAM, WRAM])
    return function, lowering.remarks
