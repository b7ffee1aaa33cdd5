"""Lowers tile IR to loop IR for a processor."""

import contextlib
from collections.abc import Callable

from texpr.codegen import convert, loop, rare_math
from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of
from texpr.codegen.expand import Expander, Rule, float_division, numpy_edges, sigmoid_by_exp
from texpr.codegen.loop import Builder, Function
from texpr.codegen.maps import Lowering, restricted
from texpr.codegen.reduce import emit_reduce
from texpr.codegen.tile import WORKERS, For, Map, Operation, PanelContract
from texpr.codegen.vectorize import Context, Emitter, FaultNumber
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BF16, F16, F32, F64, U8
from texpr.ir.expr import Apply, Expr, Load
from texpr.ir.index import Var
from texpr.ir.primitives import MATH
from texpr.schedule.host import Host
from texpr.schedule.steps import Schedule
from texpr.targets.cpu.contract import lower_contract
from texpr.targets.cpu.machine import Processor
from texpr.targets.cpu.pieces import linear_pieces, padded_pieces, padding_of
from texpr.targets.cpu.window import lower_window, window_of


def _math(node: Apply) -> Expr | None:
    """A polynomial where there is one; otherwise the C library's f64 function, lane by lane."""
    if node.op in ("floordiv", "mod") and node.dtype is F32:
        return float_division(node.op, node.args[0], node.args[1], rare_math.expand("fmod", node.args))
    if node.op == "fmod" and node.dtype is F32:
        return rare_math.expand("fmod", node.args)
    if node.op not in MATH and not (node.op == "pow" and node.dtype.is_float):
        return None
    if node.dtype is F32 and (polynomial := rare_math.expand(node.op, node.args)) is not None:
        return polynomial
    args, one = [ex.cast(arg, F64) for arg in node.args], ex.const(1, F64)
    if node.op == "rsqrt":
        result = ex.op("div", one, ex.op("sqrt", *args))
    elif node.op == "sigmoid":
        result = Expander([sigmoid_by_exp]).expr(ex.op("sigmoid", *args))
    else:
        result = ex.op(node.op, *args)
    return ex.cast(result, node.dtype)


def _conversions(processor: Processor) -> Rule:
    # LLVM would call helpers for these that a JIT cannot count on finding.
    by_hand = {(BF16, F32): convert.bfloat_to_float, (F32, BF16): convert.float_to_bfloat}
    if not processor.converts_half:
        by_hand |= {(F16, F32): convert.half_to_float, (F32, F16): convert.float_to_half}

    def rule(node: Apply) -> Expr | None:
        function = by_hand.get((node.args[0].dtype, node.dtype)) if node.op == "cast" else None
        return function(node.args[0]) if function else None

    return rule


class _CpuLowering(Lowering):
    def __init__(self, processor: Processor, fault_number: FaultNumber, helpers: dict[str, Function]) -> None:
        vector = processor.machine.vector_bytes // 4
        context = Context(Builder(), vector, fault_number, emit_reduce, processor.fused_multiply_add, True, True)
        super().__init__(context, [_math, numpy_edges, _conversions(processor)])
        self.helpers = helpers

    def _helper(self, name: str, make: Callable[[], Function]) -> None:
        if name not in self.helpers:
            self.helpers[name] = make()

    def operation(self, op: Operation) -> None:
        if isinstance(op, PanelContract):
            lower_contract(self, op, self._helper)
        else:
            super().operation(op)

    def map(self, op: Map) -> None:
        is_turned = (padding := padding_of(op)) is not None and self._turn(op, padding[1]) is not None
        for piece in padded_pieces(self.builder, op) if is_turned else linear_pieces(self.builder, op):
            if (turn := self._turn(piece, piece.value)) is not None:
                self._transpose(piece, *turn)
            else:
                window = window_of(piece)
                super().map(piece if window is None else lower_window(self, piece, window))

    def _turn(self, op: Map, value: Expr) -> tuple[Load, Var, Var] | None:
        """Returns a read that runs along another axis than the store, the store's axis, and its own."""
        if not isinstance(value, Load) or value.dtype.size != 4:
            return None
        along, across = (self._contiguous_axis(op, side) for side in (op.out, value))
        return None if along is None or across is None or along is across else (value, along, across)

    def _contiguous_axis(self, op: Map, access: Load) -> Var | None:
        long = (axis for axis in op.axes if not ix.nonneg(self._side - 1 - axis.size))
        return next((axis for axis in long if access.subscripts[0].stride(axis) is ix.ONE), None)

    @property
    def _side(self) -> int:
        return min(self.context.vector, 8)

    def _transpose(self, op: Map, source: Load, along: Var, across: Var) -> None:
        """A copy that reads along one axis and writes along another, in square blocks of registers."""
        builder, side = self.builder, self._side
        whole = {axis: axis.size - axis.size % side for axis in (along, across)}
        with contextlib.ExitStack() as loops:
            for axis in sorted(op.axes, key=lambda axis: (axis is across, axis is along))[:-1]:
                loops.enter_context(builder.loop(axis, 0, whole.get(axis, axis.size), side if axis in whole else 1))
            loops.enter_context(builder.when(builder.compare("lt", 0, whole[across])))
            emitter = Emitter(self.context)

            def address(access: Load, axis: Var, step: int) -> Load:
                offset = ex.substitute_index(self.expanded_access(access).subscripts[0], {axis: axis + step})
                return buffer_of(access).at(emitter.index(offset))

            # A row's address may be read from data, which is done once for all of the row.
            starts = [address(source, along, row) for row in range(side)]
            loops.enter_context(builder.loop(across, 0, whole[across], side))
            rows = [builder.read(start, side) for start in starts]
            for bit in (1 << n for n in range(side.bit_length() - 1)):
                for low in (row for row in range(side) if not row & bit):
                    a, b = rows[low], rows[low + bit]
                    rows[low] = builder.shuffle(a, b, [side + n - bit if n & bit else n for n in range(side)])
                    rows[low + bit] = builder.shuffle(a, b, [side + n if n & bit else n + bit for n in range(side)])
            for row, value in enumerate(rows):
                builder.write(address(op.out, across, row), value, side)
        rest = {axis: (whole[axis], axis.size % side) for axis in whole}
        for edge in ({along: rest[along]}, {along: (ix.ZERO, whole[along]), across: rest[across]}):
            if all(length is not ix.ZERO for _, length in edge.values()):
                super().map(restricted(op, edge))


def lower(schedule: Schedule, host: Host, processor: Processor) -> list[Function]:
    """Each kernel becomes a function over a range of tasks, with one worker's share of the scratch."""
    helpers: dict[str, Function] = {}
    functions = []
    for kernel in schedule.kernels:
        lowering = _CpuLowering(processor, schedule.faults.number, helpers)
        builder, scratch = lowering.builder, buffer("scratch", U8, 0, Space.GLOBAL)
        builder.facts = kernel.facts
        share, first, last, worker = map(Var, ("share", "first", "last", "worker"))
        builder.body += [loop.Let(let.var, let.value) for let in kernel.sizes]
        for local, region in kernel.regions.items():
            builder.emit(loop.Place(local, scratch, worker * share + region.offset))
        (tasks,) = kernel.body
        assert isinstance(tasks, For)
        with builder.loop(kernel.task, first, last):
            lowering.block(tasks.body)
        given: tuple[Buffer | Var, ...] = (*kernel.parameters, *kernel.dims, scratch, share, WORKERS)
        parameters = (*given, first, last, worker)
        functions.append(Function(kernel.name, parameters, loop.prune(builder.body), "kernel", kernel.notes))
    functions = [*helpers.values(), *functions, host.function]
    for function in functions:
        loop.verify(function)
    return functions
