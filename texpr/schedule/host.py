"""The host program: dim arithmetic, the arena's layout, the choice of variants, and the launches."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from texpr import ranks
from texpr.codegen import loop
from texpr.codegen.buffers import FAULT, Buffer, Space, buffer
from texpr.codegen.loop import Builder, Function
from texpr.codegen.tile import WORKERS, Kernel, Let
from texpr.graph.memory import Life, assign_slots
from texpr.graph.storage import Graph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, U8, DType
from texpr.ir.expr import Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Collective, Constant, Input
from texpr.ir.reference import out_of_range
from texpr.ir.text import identifier
from texpr.schedule.library import Product
from texpr.schedule.machine import Dispatch
from texpr.schedule.packing import Packed
from texpr.schedule.steps import KernelCall, Schedule, Step, Variant

COMMUNICATOR = buffer("communicator", U8, 0, Space.GLOBAL)
_T = TypeVar("_T")


@dataclass(frozen=True)
class Interface:
    """What a caller must know to run the host program: how large an arena it needs, and its faults."""

    dims: tuple[Var, ...]
    sizes: tuple[Let, ...]
    arena_bytes: Index
    faults: tuple[tuple[str, Index], ...]  # for each Check, what it reads and that axis's size
    workers: Var = WORKERS
    arrays: int = 0  # how many inputs and results it takes
    exchanges: bool = False  # whether it has collectives

    def arena_size(self, dims: Sequence[int], workers: int) -> int:
        values = {**dict(zip(self.dims, dims)), self.workers: workers}
        for let in self.sizes:
            values[let.var] = ix.evaluate(let.value, values)
        return ix.evaluate(self.arena_bytes, values)

    def fault(self, number: int, dims: Sequence[int]) -> Exception:
        site, extent = self.faults[number - 1]
        return out_of_range(site, ix.evaluate(extent, dict(zip(self.dims, dims))))


@dataclass(frozen=True)
class Host:
    """`function` takes the dims, then inputs, results, weights, the arena, the fault word, and any communicator."""

    function: Function
    interface: Interface
    weights: tuple[Constant | Packed, ...]
    tensors: int  # how many live in the arena
    slots: tuple[Index, ...]


def stored_bytes(stage: Stage, can_fault: bool, dtype: DType | None = None) -> Index:
    # A faulty subscript reads element 0, which must exist even on an empty axis.
    return ix.product(ix.maximum(n, 1) if can_fault else n for n in stage.shape) * (dtype or stage.dtype).size


class _Sizes(list[Let]):
    def named(self, name: str, value: Index) -> Index:
        if value.const is not None:
            return value
        self.append(Let(Var(name), value))
        return ix.index(self[-1].var)


def _choices(schedule: Schedule, sizes: _Sizes) -> list[list[tuple[Variant, Index]]]:
    """For each step its variants, each with a flag that is 1 where it runs and otherwise 0."""
    flags: dict[tuple[Index, ...], list[Index]] = {}
    choices = []
    for step in schedule.steps:
        runs = ix.product(_flag(margin) for each in step.within for margin in (each.margin, each.extent - 1))
        key = (runs, *(variant.margin for variant in step.variants))
        if key not in flags:
            flags[key], undecided = [], sizes.named("loops", runs)
            for variant in step.variants:
                flags[key].append(sizes.named("chosen", undecided * _flag(variant.margin)))
                undecided = undecided - flags[key][-1]
        choices.append(list(zip(step.variants, flags[key])))
    return choices


def _flag(margin: Index) -> Index:
    return ix.minimum(ix.maximum(margin + 1, 0), 1)


def _exchanged(graph: Graph, stage: Collective) -> list[Stage | None]:
    return [stage.source and graph.home(stage.source), None if stage.kind == "send" else graph.home(stage)]


def _exchange(graph: Graph, stage: Collective, buffers: dict[Stage, Buffer]) -> loop.Exchange:
    source, target = (buffers[part] if part else None for part in _exchanged(graph, stage))
    dtype = stage.dtype if stage.kind in ranks.REDUCTIONS else U8
    count = ix.product((stage.source or stage).shape) * (stage.dtype.size // dtype.size)
    return loop.Exchange(stage.kind, stage.peer, source, target, count, dtype, COMMUNICATOR)


def _call_library(builder: Builder, product: Product, tensors: Sequence[Buffer]) -> None:
    """A routine takes the three matrices, the sizes and the transposes, and then the batch or else the strides."""
    matrices, routine = (product.a, product.b, product.c), product.routine
    starts = (tensor.at(matrix.offset) for tensor, matrix in zip(tensors, matrices))
    transposes = (ex.const(matrix.transposed, BOOL) for matrix in matrices[:2])
    rest = [product.batch] if routine.batched else [matrix.stride for matrix in matrices]
    sizes = product.rows, product.columns, product.terms
    with builder.when(builder.compare("lt", 0, product.results)):
        builder.emit(loop.LibraryCall(routine.name, (*starts, *sizes, *transposes, *rest)))


def _stacks(graph: Graph, depth: int) -> Iterator[tuple[Stage, int]]:
    """Yields the tensors that loops write their kept values into, each with the number of loops around its loop."""
    for step in graph.steps.values():
        yield from ((home, depth) for inner, home in step.memory.items() if not isinstance(inner, Input))
        yield from _stacks(step.graph, depth + 1)


def _lives(schedule: Schedule, choices: list[list[tuple[Variant, Index]]], outside: set[Stage]) -> dict[Stage, Life]:
    """The tensors that pass between kernels. One that only some variants use takes room only if they run."""
    lives: dict[Stage, Life] = {}
    graph = schedule.graph
    stacks = dict(_stacks(graph, 0))
    ends = {each: number for number, step in enumerate(schedule.steps) for each in step.within}
    starts = {each: number for number, step in reversed([*enumerate(schedule.steps)]) for each in step.within}
    for number, (step, choice) in enumerate(zip(schedule.steps, choices)):
        users = {stage: [ix.ONE] for stage in (_exchanged(graph, step.collective) if step.collective else ()) if stage}
        for variant, flag in choice:
            for stage in dict.fromkeys(stage for launch in variant.launches for stage in launch.arguments):
                users.setdefault(stage, []).append(flag)
        for stage, flags in users.items():
            if stage not in outside:
                size = stored_bytes(stage, graph.can_fault, schedule.types[stage])
                size *= 1 if len(flags) == len(choice) and not step.within else ix.total(flags)
                # Each step of a loop writes a part of what the loop keeps, so that lives from before the loop.
                loops = [each for each in step.within if each.counter][stacks.get(stage, len(step.within)) :]
                born = starts[loops[0]] - 1 if loops else number
                first = lives.get(stage, Life(size, born, number))
                # A step may leave a tensor that its other variants write to the next step, which then needs the room.
                is_written = any(stage in launch.stages for variant in step.variants for launch in variant.launches)
                # What a loop takes from before it is needed until its last step.
                last = max([number, first.last, *(ends[each] for each in step.within if first.first < starts[each])])
                is_needed = is_written or bool(step.within)
                lives[stage] = Life(ix.maximum(first.size, size) if is_needed else first.size, first.first, last)
    return lives


def _scratch_bytes(kernel: Kernel, alignment: int) -> Index:
    """Returns a worker's share of the arena. The next worker's share must start aligned too."""
    return kernel.local_bytes // alignment * alignment


def _in_loops(builder: Builder, steps: Sequence[tuple[Step, _T]], depth: int = 0) -> Iterator[tuple[Step, _T]]:
    """Yields each step while the loops around it are open."""
    for around, run in itertools.groupby(steps, lambda pair: pair[0].within[depth : depth + 1]):
        if not around:
            yield from run
        elif (counter := around[0].counter) is None:
            yield from _in_loops(builder, list(run), depth + 1)
        else:
            with builder.loop(counter, 0, around[0].extent * _flag(around[0].margin)):
                yield from _in_loops(builder, list(run), depth + 1)


def host_program(schedule: Schedule, reuse: bool = True) -> Host:
    """Without `reuse`, every tensor gets a slot of its own in the arena."""
    dispatch = schedule.machine.dispatch
    pooled = dispatch is Dispatch.POOL  # then local memory is a part of the arena
    graph, program = schedule.graph, schedule.graph.program
    sizes = _Sizes(let for kernel in schedule.kernels for let in kernel.sizes)
    choices = _choices(schedule, sizes)
    launches = [(launch, flag) for choice in choices for variant, flag in choice for launch in variant.launches]
    given = [*program.inputs, *graph.results.values()]
    passed = dict.fromkeys(stage for launch, _ in launches for stage in launch.arguments)
    passed |= {
        part: None for step in schedule.steps if step.collective for part in _exchanged(graph, step.collective) if part
    }
    weights = tuple(stage for stage in passed if isinstance(stage, Constant | Packed))
    lives = _lives(schedule, choices, {*given, *weights, FAULT})

    local_bytes, alignment = ix.ZERO, schedule.machine.memory(Space.LOCAL).alignment
    pooled_kernels = [(call.kernel, flag) for call, flag in launches if pooled and isinstance(call.kernel, Kernel)]
    for need in dict.fromkeys(_scratch_bytes(kernel, alignment) * flag for kernel, flag in pooled_kernels):
        local_bytes = sizes.named("local_bytes", ix.maximum(local_bytes, need))
    slot_sizes, slots = assign_slots(lives, reuse)
    offsets = [local_bytes * WORKERS]
    for size in slot_sizes:
        offsets.append(sizes.named("offset", offsets[-1] + size))

    arena = buffer("arena", U8, offsets[-1], Space.GLOBAL)
    buffers = {
        stage: buffer(stage.name, schedule.types.get(stage, stage.dtype), ix.product(stage.shape), Space.GLOBAL)
        for stage in (*given, *weights, *slots)
    }
    outside = (buffers[stage] for stage in dict.fromkeys((*given, *weights)))
    parameters: tuple[Buffer | Var, ...] = (*program.dims, WORKERS, *outside, arena, FAULT)
    parameters += (COMMUNICATOR,) if program.collective else ()
    builder = Builder()
    builder.body += [loop.Let(let.var, let.value) for let in sizes]
    for stage, slot in slots.items():
        builder.emit(loop.Place(buffers[stage], arena, offsets[slot]))
    buffers[FAULT] = FAULT

    def launch(call: KernelCall) -> None:
        kernel, tensors = call.kernel, [buffers[stage] for stage in call.arguments]
        if isinstance(kernel, Product):
            _call_library(builder, kernel, tensors)
            return
        tasks, dims = kernel.task.size, [ix.index(dim) for dim in kernel.dims]
        if pooled:
            builder.emit(loop.Launch(kernel.name, tasks, (*tensors, *dims, arena, local_bytes)))
        elif dispatch is Dispatch.STRIDED:
            builder.emit(loop.Launch(kernel.name, ix.index(WORKERS), (*tensors, *dims)))
        else:
            with builder.when(builder.compare("lt", 0, tasks)):
                values: tuple[Buffer | Index, ...] = (*tensors, *map(ix.index, kernel.numbers()))
                given_for = dict(zip(kernel.parameters, tensors))
                maps = tuple(replace(view, tensor=given_for[view.tensor]) for view in kernel.maps)
                threads = kernel.threads + kernel.producers
                builder.emit(loop.Launch(kernel.name, tasks, values, kernel.local_bytes, threads, maps))

    for step, choice in _in_loops(builder, list(zip(schedule.steps, choices))):
        if step.collective is not None:
            exchange = _exchange(graph, step.collective, buffers)
            with builder.when(builder.compare("lt", 0, exchange.count)):
                builder.emit(exchange)
        for variant, flag in choice:
            with builder.when(builder.compare("lt", 0, flag)):
                for call in variant.launches:
                    launch(call)
    function = Function(f"{identifier(program.name)}_launch", parameters, loop.prune(builder.body), "host")
    interface = Interface(
        program.dims, tuple(sizes), offsets[-1], tuple(schedule.faults), WORKERS, len(given), bool(program.collective)
    )
    return Host(function, interface, weights, len(lives), tuple(slot_sizes))
