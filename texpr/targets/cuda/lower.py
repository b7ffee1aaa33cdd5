"""Lowers tile IR for a GPU: a task is a block of threads, and local memory is its shared memory."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import replace

from texpr.codegen import loop, tile
from texpr.codegen.accesses import is_fetch
from texpr.codegen.barriers import Ordering, with_barriers
from texpr.codegen.box_stores import StoreBoxes
from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of
from texpr.codegen.channels import LoadBox, Signal
from texpr.codegen.expand import numpy_edges, saturating_cast, sigmoid_by_exp
from texpr.codegen.hoisting import with_divisions_hoisted
from texpr.codegen.layouts import Swizzled, next_power_of_two
from texpr.codegen.loop import Builder, Function
from texpr.codegen.maps import Lowering, function_of
from texpr.codegen.reduce import emit_reduce
from texpr.codegen.roles import ClearTail
from texpr.codegen.spread import Spread
from texpr.codegen.tile import Contract, Copy, For, Kernel, Map, Start, Sweep, Wait
from texpr.codegen.tile_text import brief
from texpr.codegen.vectorize import Context, Emitter, FaultNumber
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import U8
from texpr.ir.expr import Load
from texpr.ir.index import Var
from texpr.targets.cuda.box_stores import BoxStore
from texpr.targets.cuda.contract import UNITS, FragmentsAhead
from texpr.targets.cuda.copies import fill_tile
from texpr.targets.cuda.fast_math import approximated
from texpr.targets.cuda.machine import MOST_THREADS, Gpu
from texpr.targets.cuda.maps import lower_map, lower_sweep
from texpr.targets.cuda.registers import in_registers, is_in_registers, register_reads, store_tile
from texpr.targets.cuda.roles import Roles, barrier_of
from texpr.targets.cuda.spread import SpreadLowering
from texpr.targets.cuda.thread_loops import ThreadLowering
from texpr.targets.cuda.threads import Threads
from texpr.targets.cuda.warp_groups import await_products, left_in_flight

BLOCK_ID, THREAD_ID = Var("blockIdx.x", (1 << 31) - 1), Var("threadIdx.x", MOST_THREADS)
SHARED = buffer("shared", U8, 0, Space.LOCAL)


class _Use(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    START = enum.auto()  # of the copies into a tile
    ARRIVAL = enum.auto()  # a thread knows that its own copies are complete, but not that the others' are


_ORDERING = Ordering(
    "__syncthreads",
    {
        _Use.READ: {_Use.WRITE, _Use.ARRIVAL},
        _Use.WRITE: {_Use.READ, _Use.WRITE, _Use.ARRIVAL},
        _Use.START: {_Use.READ, _Use.WRITE},
        _Use.ARRIVAL: (),
    },
)


class _CudaLowering(Lowering):
    def __init__(self, kernel: Kernel, fault_number: FaultNumber, gpu: Gpu) -> None:
        context = Context(Builder(facts=kernel.facts), 1, fault_number, emit_reduce, True, True)
        super().__init__(context, [numpy_edges, saturating_cast, sigmoid_by_exp])
        self.task, self.threads, self.copies_async = kernel.task, Threads(self.builder, kernel), gpu.arch >= 80
        self.roles = Roles(self.threads, kernel, THREAD_ID)
        self.started: list[Buffer] = []  # tiles that are being filled outside any pipeline
        self.ahead: FragmentsAhead | None = None  # the products in flight on `mma.sync`
        self.deferred: list[Start] = []  # the copies that the next contraction starts
        self.is_in_group, self.approximates = False, kernel.approximate

    def block(self, body: Sequence[tile.Statement]) -> None:
        """The copies of a later iteration start inside the contraction, where that is best hidden."""
        if any(isinstance(step, Contract) for step in body) and any(isinstance(step, tile.Slot) for step in body):
            self.deferred = [step for step in body if isinstance(step, Start)]
            body = [step for step in body if not isinstance(step, Start)]
        first = len(self.builder.body)
        with self.threads.scope():
            super().block(body)
        for wait in (step for step in body[:-1] if isinstance(step, tile.AwaitProducts) and not self.roles.channels):
            self.builder.body[first:] = left_in_flight(self.builder.body[first:], wait.pending)

    def decides(self, step: tile.Let | For | tile.If) -> None:
        if not self.is_in_group and (sources := tile.reads(step)):
            self.builder.access((each, _Use.READ) for each in sources)

    def repeat(self, step: For) -> None:
        if step.by_thread:
            with self.builder.when(self.builder.compare("lt", self.threads.thread, step.var.size)):
                self.builder.emit(loop.Let(step.var, self.threads.thread))
                ThreadLowering(self.context, self.rules).block(step.body)
            return
        if step.var is not self.task:
            self._loop(step)
            return
        self.builder.emit(loop.Let(self.task, ix.index(BLOCK_ID)))
        if self.roles.channels:
            self.roles.emit(step.body, self._role)
        else:
            self.block(step.body)

    def _loop(self, step: For) -> None:
        """A loop whose last statement leaves products in flight keeps the tensor cores busy."""
        started = [op for op in step.body if isinstance(op, Contract) and op.in_flight]
        if started and started[0].unit == "mma":
            self.ahead = FragmentsAhead(self.threads, started)
        super().repeat(step)
        last, made = step.body[-1] if step.body else None, self.builder.body[-1]
        if isinstance(last, tile.AwaitProducts) and last.pending == len(started) > 0 and isinstance(made, loop.Loop):
            self.builder.body[-1] = replace(made, overlaps=True)

    def _role(self, role: tile.Role) -> None:
        """Channels order all that a producer does, so its accesses are not marked."""
        self.is_in_group = role.is_producer
        self.block(role.body)

    def _mark(self, body: Sequence[tile.Statement], writing: _Use = _Use.WRITE) -> None:
        """Registers are each thread's own, so only memory is marked."""
        uses = [*((each, _Use.READ) for each in tile.read(body)), *((each, writing) for each in tile.written(body))]
        self.builder.access((each, use) for each, use in uses if each.space is not Space.REGISTERS)

    def start(self, group: Start) -> None:
        self._mark(group.body, _Use.START)
        self._start(group)

    def _start(self, group: Start) -> None:
        self.is_in_group = True
        self.block(group.body)
        self.is_in_group = False
        if self.copies_async:
            self.builder.call("commit_copies")

    def wait(self, step: Wait) -> None:
        """A copy that was started before the loop belongs to the first group."""
        self._await([*step.tiles, *self.started], f"await_copies<{step.pending}>")
        self.started = []

    def _await(self, tiles: Iterable[Buffer], call: str) -> None:
        if self.copies_async:
            self.builder.call(call)
        if any(isinstance(each.layout, Swizzled) for each in tiles):
            self.builder.call("fence_for_wgmma")
        self.builder.access((each, _Use.ARRIVAL) for each in tiles)

    def operation(self, op: tile.Operation) -> None:
        if isinstance(op, Contract):
            self._contract(op)
            return
        if isinstance(op, tile.AwaitProducts) and self.ahead is not None:
            if not op.pending:
                self.ahead.finish()
                self.ahead = None
            return
        if isinstance(op, tile.AwaitProducts):
            await_products(self.threads, op.pending, op.registers, op.after)
            return
        if isinstance(op, Signal | LoadBox | ClearTail):
            self.roles.operation(Emitter(self.context), op)
            return
        if isinstance(op, Spread):
            self._spread(op)
            return
        assert isinstance(op, Map | Sweep)
        value = approximated(op.value, op.loops) if self.approximates else op.value
        expanded = replace(op, out=self.expanded_access(op.out), value=self.expanded(value))
        if isinstance(expanded, Sweep):
            self._mark([op])
            lower_sweep(self.threads, Emitter(self.context), expanded)
        elif isinstance(expanded, StoreBoxes):
            self.builder.access((each, _Use.READ) for each in tile.reads(op) if each.space is Space.LOCAL)
            self.builder.emit(loop.Comment(brief(expanded)))
            BoxStore(self.threads, Emitter(self.context), expanded).emit()
        elif isinstance(expanded, Copy) and expanded.padded and not is_in_registers(op.out):
            self._fill(op, expanded)
        else:
            assert isinstance(op, Map)
            self._mark([op])
            self.builder.emit(loop.Comment(brief(op)))
            self.map(expanded)

    def _fill(self, op: tile.Operation, expanded: Copy) -> None:
        """A copy outside a group is awaited by whatever needs it first. A prologue may need one itself."""
        own, is_prologue = buffer_of(expanded.out), not self.is_in_group and not is_fetch(expanded.value)
        if is_prologue and not set(self.started).isdisjoint(tile.reads(op)):
            self._await_started()
        if not self.is_in_group:
            self._mark([op], _Use.WRITE if is_prologue else _Use.START)
            self.started += [] if is_prologue else [own]
        with self.builder.when(Emitter(self.context).value(ex.fold("and", [ex.TRUE, *expanded.guards]))):
            fill_tile(self.threads, Emitter(self.context), expanded, self.copies_async)
        if is_prologue and isinstance(own.layout, Swizzled):
            self.builder.call("fence_for_wgmma")

    def _await_started(self) -> None:
        self._await(self.started, "await_all_copies")
        self.started = []

    def _spread(self, op: Spread) -> None:
        def mark(partials: Sequence[Buffer], writes: bool) -> None:
            self.builder.access((each, _Use.WRITE if writes else _Use.READ) for each in partials)

        SpreadLowering(self.threads, Emitter(self.context), op, self.rules, self.approximates, mark).emit()

    def map(self, op: Map) -> None:
        if not register_reads(op.out, op.value):
            lower_map(self.threads, Emitter(self.context), op, self.copies_async)
        elif buffer_of(op.out).space is not Space.LOCAL or len(op.axes) == 1:
            in_registers(self.threads, Emitter(self.context), op)
        else:
            assert isinstance(op.value, Load)
            store_tile(self.threads, op.axes, op.out, op.value)

    def _contract(self, op: Contract) -> None:
        groups, self.deferred = self.deferred, []
        if self.started:
            self._await_started()
        self._mark([op, *groups], _Use.START)
        self.builder.emit(loop.Comment(brief(op)))

        def meanwhile() -> None:
            for group in groups:
                self._start(group)

        if self.ahead is None:
            UNITS[op.unit](self.threads, op, meanwhile)
        elif op is self.ahead.products[0]:
            self.ahead.start(meanwhile)


def lower_kernel(kernel: Kernel, fault_number: FaultNumber, gpu: Gpu) -> Function:
    lowering = _CudaLowering(kernel, fault_number, gpu)
    builder = lowering.builder
    thread = ix.index(THREAD_ID)
    if any(isinstance(step, Spread) for step in tile.statements(kernel.body)):
        thread %= next_power_of_two(kernel.threads)  # which tells the compiler its range, and so spares tests
    builder.emit(loop.Let(lowering.threads.thread_var, thread))
    builder.body += [loop.Place(local, SHARED, region.offset) for local, region in kernel.regions.items()]
    builder.body += [loop.Declare(local) for local in kernel.locals if local.space is Space.REGISTERS]
    lowering.block(kernel.body)
    limits, numbers = lowering.threads.bounds.known, kernel.numbers()
    facts = (*builder.facts, *(limits[var] - var for var in numbers if var in limits))
    body = with_barriers(builder.body, kernel, replace(_ORDERING, barrier=barrier_of(kernel)), facts)
    if any(isinstance(step, Contract) for step in tile.statements(kernel.body)):
        body = with_divisions_hoisted(body)
    function = function_of(kernel, (*kernel.parameters, *numbers), body, facts)
    loop.verify(function, [BLOCK_ID, THREAD_ID, SHARED])
    return function
