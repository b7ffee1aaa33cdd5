"""The host program: dim arithmetic, the arena's layout, the choice of variants, and the launches."""

from collections.abc import Sequence
from dataclasses import dataclass

from texpr.codegen import loop
from texpr.codegen.loop import Builder, Function
from texpr.codegen.tile import FAULT, WORKERS, Buffer, Let, buffer
from texpr.graph.memory import Life, assign_slots
from texpr.ir import index as ix
from texpr.ir.dtypes import U8
from texpr.ir.expr import Check, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Constant
from texpr.ir.reference import out_of_range
from texpr.ir.text import identifier
from texpr.schedule.nest import Packed
from texpr.schedule.scheduler import Schedule


@dataclass(frozen=True)
class Interface:
    """What a caller must know to run the host program: how large an arena it needs, and its faults."""

    dims: tuple[Var, ...]
    sizes: tuple[Let, ...]
    arena_bytes: Index
    faults: tuple[tuple[str, Index], ...]  # for each Check, what it reads and that axis's size
    workers: Var = WORKERS

    def arena_size(self, dims: Sequence[int], workers: int) -> int:
        values = {**dict(zip(self.dims, dims)), self.workers: workers}
        for let in self.sizes:
            values[let.var] = ix.evaluate(let.value, values)
        return ix.evaluate(self.arena_bytes, values)

    def fault_number(self, check: Check) -> int:
        """What a kernel writes to the fault word when `check` fails."""
        return 1 + self.faults.index((check.site, check.extent))

    def fault(self, number: int, dims: Sequence[int]) -> Exception:
        site, extent = self.faults[number - 1]
        return out_of_range(site, ix.evaluate(extent, dict(zip(self.dims, dims))))


@dataclass(frozen=True)
class Host:
    """`function` takes the dims, then inputs, results, weights, the arena and the fault word."""

    function: Function
    interface: Interface
    weights: tuple[Constant | Packed, ...]
    tensors: int  # how many live in the arena
    slots: tuple[Index, ...]


def _bytes(stage: Stage, can_fault: bool) -> Index:
    # A faulty subscript reads element 0, which must exist even on an empty axis.
    return ix.product(ix.maximum(n, 1) if can_fault else n for n in stage.shape) * stage.dtype.size


def host_program(schedule: Schedule, pooled: bool, reuse: bool = True) -> Host:
    """With `pooled`, a launch hands tasks and local memory to a pool. Otherwise it starts every core."""
    graph, program = schedule.graph, schedule.graph.program
    sizes = [let for kernel in schedule.kernels for let in kernel.sizes]

    def named(name: str, value: Index) -> Index:
        if value.const is not None:
            return value
        sizes.append(Let(Var(name), value))
        return ix.index(sizes[-1].var)

    given = [*program.inputs, *graph.results.values()]
    outside = set(given) | {FAULT}
    weights: dict[Constant | Packed, None] = {}
    lives: dict[Stage, Life] = {}
    local_needs: dict[Index, None] = {}
    flags: dict[tuple[Index, ...], list[Index]] = {}
    for number, step in enumerate(schedule.steps):
        margins = tuple(variant.margin for variant in step.variants)
        if margins not in flags:
            flags[margins], undecided = [], ix.ONE
            for margin in margins:  # 1 for the variant that runs, and otherwise 0
                flags[margins].append(named("chosen", undecided * ix.minimum(ix.maximum(margin + 1, 0), 1)))
                undecided = undecided - flags[margins][-1]
        everywhere = set.intersection(*({a for launch in v.launches for a in launch.arguments} for v in step.variants))
        for variant, flag in zip(step.variants, flags[margins]):
            for launch in variant.launches:
                local_needs[launch.kernel.layout()[1] * flag] = None
                for stage in launch.arguments:
                    if isinstance(stage, Constant | Packed):
                        weights[stage] = None
                    elif stage not in outside:
                        size = _bytes(stage, graph.can_fault) * (1 if stage in everywhere else flag)
                        first = lives.get(stage, Life(size, number, number))
                        lives[stage] = Life(first.size, first.first, number)

    local_bytes = ix.ZERO
    for need in local_needs if pooled else ():
        local_bytes = named("local_bytes", ix.maximum(local_bytes, need))
    slot_sizes, slots = assign_slots(lives, reuse)
    offsets = [local_bytes * WORKERS]
    for size in slot_sizes:
        offsets.append(named("offset", offsets[-1] + size))

    arena = buffer("arena", U8, offsets[-1], local=False)
    buffers = {
        stage: buffer(stage.name, stage.dtype, ix.product(stage.shape), local=False) for stage in (*given, *weights)
    }
    parameters: tuple[Buffer | Var, ...] = (*program.dims, WORKERS, *buffers.values(), arena, FAULT)
    builder = Builder()
    builder.body += [loop.Let(let.var, let.value) for let in sizes]
    for stage, slot in slots.items():
        buffers[stage] = buffer(stage.name, stage.dtype, ix.product(stage.shape), local=False)
        builder.emit(loop.Place(buffers[stage], arena, offsets[slot]))
    buffers[FAULT] = FAULT
    extra: tuple[Buffer | Index, ...] = (arena, local_bytes) if pooled else ()
    for step in schedule.steps:
        for variant, flag in zip(step.variants, flags[tuple(variant.margin for variant in step.variants)]):
            with builder.when(builder.compare("lt", 0, flag)):
                for launch in variant.launches:
                    kernel = launch.kernel
                    arguments = (*(buffers[stage] for stage in launch.arguments), *map(ix.index, kernel.dims), *extra)
                    builder.emit(loop.Launch(kernel.name, kernel.task.size if pooled else ix.index(WORKERS), arguments))
    function = Function(f"{identifier(program.name)}_launch", parameters, loop.prune(builder.body), "host")
    faults = {(check.site, check.extent): None for kernel in schedule.kernels for check in kernel.checks()}
    interface = Interface(program.dims, tuple(sizes), offsets[-1], tuple(faults))
    return Host(function, interface, tuple(weights), len(lives), tuple(slot_sizes))
