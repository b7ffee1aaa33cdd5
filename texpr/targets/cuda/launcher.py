"""Runs a program on a GPU. CuPy loads its kernels and holds its memory, and scripts of driver calls launch them.

Kernels use a caller's array where it lies if they can. Any other is *staged*: copied to or from a slot in the
workspace. That covers arrays on the host, strided or misaligned ones, and inputs that overlap an output. A program of
many kernels also stages its small arrays, so that one CUDA graph serves every call of those sizes.

`run` takes any call. `steady` prepares a much shorter way for the calls like one that `run` has taken.
"""

import functools
import itertools
import os
import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from texpr import forks, ranks
from texpr.codegen.loop import Function
from texpr.errors import InvalidValue, OutOfMemory, Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import Array
from texpr.runtime import backend
from texpr.runtime.arguments import ArrayType, DeviceArray
from texpr.schedule.host import Host, stored_bytes
from texpr.schedule.steps import Schedule
from texpr.targets.cuda import arrays, driver, flat_host, loaded, nccl
from texpr.targets.cuda.flat_host import CollectiveCall, FlatHost, GridLaunch
from texpr.targets.cuda.machine import VECTOR_BYTES, Gpu
from texpr.targets.cuda.queue import Queue
from texpr.targets.cuda.scripts import FAULT, Arrays, Resident, Scripts, Way
from texpr.targets.cuda.workspace import Plan, Table, Workspace

LAUNCHES_PER_COPY = 4  # that a graph must save for each array that is staged for its sake
SMALL_BYTES = 1 << 20
MIRRORED_BYTES = 16 << 10  # of an input on the host, up to which it shares one upload with the others
MOST_STREAMS = 8  # that keep a workspace
_MOST_SHAPES = 1024
_MOST_WAYS = 32
_MOST_BLOCKS = (1 << 31) - 1
_PER_THREAD = 2  # the handle of a stream that is another in each thread

_started = _forked = False


def _after_fork() -> None:
    global _forked
    _forked = _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Step(NamedTuple):
    """A launch or a collective, with its arguments."""

    enqueue: Callable[[], None]
    is_kernel: bool


Watch = Callable[[Sequence[Step]], None]  # enqueues all of a call's steps, in order


def _home(cupy: Any) -> int:
    """Returns the device for arrays that texpr makes for itself."""
    return nccl.own_device(cupy) if ranks.count() > 1 else int(cupy.cuda.runtime.getDevice())


@dataclass
class _Card:
    """A program on one GPU."""

    resident: Resident
    weights: loaded.Weights
    multiprocessors: int
    plans: dict[tuple[int, ...], Plan] = field(default_factory=dict)
    scripts: dict[str, Scripts] = field(default_factory=dict)  # by the ways of the arrays


class CupyLauncher(backend.Launcher):
    def __init__(
        self, schedule: Schedule, host: Host, gpu: Gpu, kernels: Sequence[Function], source_of: loaded.SourceOf
    ) -> None:
        graph = schedule.graph
        self._host, self._gpu, self._program = host, gpu, graph.program
        self._kernels, self._source_of = kernels, source_of
        self._stages = [*graph.program.inputs, *graph.results.values()]
        self._inputs = len(graph.program.inputs)
        self._is_read = [number < self._inputs for number in range(len(self._stages))]
        self._is_written = [*(stage.inout for stage in graph.program.inputs), *[True] * len(graph.results)]
        self._can_fault = graph.can_fault
        self._cupy: Any = None
        self._lock = forks.lock()
        self._cards: dict[int, _Card] = {}
        self._workspaces: dict[Hashable, Workspace] = {}
        self._captured: list[Workspace] = []  # those that callers' graphs use

    @forks.cached_property
    def _flat(self) -> FlatHost:
        """It also gives the bytes of each array, and then those of each slot."""
        sizes = [ix.product(stage.shape) * stage.dtype.size for stage in self._stages]
        return FlatHost(self._host, [*sizes, *(stored_bytes(stage, self._can_fault) for stage in self._stages)])

    def view(self, value: Any, name: str) -> DeviceArray | None:
        if _forked:  # CuPy could not even say where an array lies
            raise driver.unavailable(self._gpu, driver.FORKED)
        return arrays.view(value, name)

    def zeros(self, types: Sequence[ArrayType]) -> list[Any]:
        cupy = self._start()
        with cupy.cuda.Device(_home(cupy)):
            return [cupy.zeros(*each) for each in types]

    def new_queue(self) -> Queue:
        cupy = self._start()
        return Queue(cupy, _home(cupy), self._program.name)

    def prepare(self, dims: Sequence[int]) -> backend.Run:
        """For a call whose arrays are all on the host."""
        key = tuple(dims)
        self._start()
        return lambda given: self.run(key, list(given), (), (), True)[0]

    def run(
        self,
        dims: tuple[int, ...],
        given: list[Any],
        results: backend.Results,
        overlapped: Iterable[int],
        check: bool,
        watch: Watch | None = None,
    ) -> tuple[int, list[Any]]:
        """With `watch`, no graph is used: the steps are handed to it, once their inputs are in place."""
        cupy = self._cupy if self._cupy and not _forked else self._start()
        runtime = cupy.cuda.runtime
        try:
            device = current = runtime.getDevice()
            first, others = None, []
            for array in given:
                if type(array) is DeviceArray:
                    if first is None:
                        first, device = array, array.device
                    elif array.device != device:
                        raise InvalidValue(f"{self._program.name}: the arrays are on GPUs {device} and {array.device}")
                    elif array.library is not first.library:
                        others.append(array.library)
            if first is None and self._host.interface.exchanges:
                device = nccl.own_device(cupy)
            library = first.library if first else arrays.library(arrays.CuPy, cupy)
            if device != current:
                runtime.setDevice(device)
            try:
                stream, made = library.stream(device), []
                for number in range(self._inputs, len(given)):
                    if given[number] is None:
                        given[number] = array = library.empty(*results[number - self._inputs], device)
                        made.append(array.owner)
                if not others and not library.foreign:
                    return self._enqueue(dims, given, overlapped, check, library, device, stream, watch), made
                # Each library orders its work, and the reuse of its memory, on a stream of its own.
                streams = {other for each in others if (other := each.stream(device)) != stream}
                for other in streams:
                    stream.wait_event(other.record())
                fault = self._enqueue(dims, given, overlapped, check, library, device, stream, watch)
                for other in streams:
                    other.wait_event(stream.record())
                if any(each.foreign for each in (library, *others)) and not stream.is_capturing():
                    stream.synchronize()
                return fault, [arrays.Foreign.like(first, r) for r in made] if first and library.foreign else made
            finally:
                if device != current:
                    runtime.setDevice(current)
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            raise driver.failure(self._program.name, str(error)) from error

    def steady(self, dims: tuple[int, ...], given: Sequence[Any], results: backend.Results) -> backend.Steady | None:
        on_gpu = [array for array in given if type(array) is DeviceArray]
        library, device = on_gpu[0].library, on_gpu[0].device
        # A view that cannot be written is of a copy, as that of a tensor whose negation torch has put off.
        if library.foreign or not all(array.library is library and array.writeable for array in on_gpu):
            return None
        plan = self._plan(self._cards[device], dims)
        ways = "".join(map(self._way, plan.ways, given, self._is_written, plan.room))
        if Way.APART in ways or plan.agree:
            return None
        key, workspaces = plan.key + ways, self._workspaces
        passed = [number for number, way in enumerate(ways) if way != Way.MIRRORED]
        current_device, current_stream, pointer_of = library.current_device, library.current_stream, library.pointer_of
        makers = [
            (number, library.maker(*kind[:2]))
            for number, kind in enumerate(results, self._inputs)
            if given[number] is None
        ]

        def run(given: list[Any], check: bool) -> int | None:
            try:
                if _forked or current_device() != device:
                    return None
                handle = current_stream(device)
                space = workspaces[(device, handle) if handle != _PER_THREAD else (device, -threading.get_ident())]
                for number, make in makers:
                    given[number] = make()
                pointers = []
                for number in passed:
                    pointers.append(pointer_of(given[number]))
            except (KeyError, MemoryError, RuntimeError):  # the general way mends it, or says what is wrong
                return None
            return space.run_steady(key, given, pointers, check)

        return run

    def _start(self) -> Any:
        global _started
        if _forked:
            raise driver.unavailable(self._gpu, driver.FORKED)
        self._cupy = self._cupy or driver.require(self._gpu)
        _started = True
        return self._cupy

    def _plan(self, card: _Card, dims: tuple[int, ...]) -> Plan:
        if plan := card.plans.get(dims):
            return plan
        flat, count = self._flat, len(self._stages)
        numbers = flat.numbers(*dims, card.multiprocessors)
        runs = [numbers[step.runs] for step in flat.steps]
        taken = list(flat_host.taken(flat.steps, numbers))
        for step in taken:
            if type(step) is GridLaunch and (blocks := numbers[step.blocks]) > _MOST_BLOCKS:
                raise Unsupported(f"{step.kernel} would need {blocks:,} blocks, and a GPU starts {_MOST_BLOCKS:,}")
        wanted = [numbers[number] for number in flat.wanted]
        sizes, room = wanted[:count], wanted[count:]
        is_state = [read and written for read, written in zip(self._is_read, self._is_written)]
        is_small = [0 < size <= SMALL_BYTES and not state for size, state in zip(sizes, is_state)]
        if sum(is_small) * LAUNCHES_PER_COPY > len(taken):
            is_small = [False] * count
        # A faulty subscript may read element 0 of an empty array, so that has a slot too.
        ways = "".join([Way.COPIED if small else Way.DIRECT if n else Way.APART for n, small in zip(sizes, is_small)])
        try:
            packed = struct.pack(f"{len(numbers)}q", *numbers)
        except struct.error:
            raise OutOfMemory(f"{self._program.name}: its size arithmetic reaches about {max(numbers)}") from None
        if len(card.plans) >= _MOST_SHAPES:
            card.plans.clear()
        agree = nccl.agreement(taken) if self._host.interface.exchanges else None
        plan = card.plans[dims] = Plan(packed, runs, agree, numbers[flat.arena_bytes], room, ways, str(dims))
        return plan

    @staticmethod
    def _way(usual: str, array: DeviceArray | Array | None, is_written: bool, room: int) -> str:
        """Returns the way of an array, given its way in the plan, unless it is misaligned or overlaps another."""
        if isinstance(array, np.ndarray):
            return Way.APART if usual == Way.APART or is_written or room > MIRRORED_BYTES else Way.MIRRORED
        return usual if array is None or array.strides is None else Way.APART

    def _ways(self, plan: Plan, given: list[Any], overlapped: Iterable[int], capturing: bool) -> str:
        ways = list(map(self._way, plan.ways, given, self._is_written, plan.room))
        moved = set(overlapped)
        for number, (way, array) in enumerate(zip(ways, given)):
            if way == Way.MIRRORED and capturing:
                ways[number] = Way.APART
            elif way == Way.DIRECT or (way == Way.COPIED and capturing):  # a caller's graph fixes every address
                ways[number] = Way.COPIED if number in moved or array.pointer % VECTOR_BYTES else Way.DIRECT
        return "".join(ways)

    def _enqueue(
        self,
        dims: tuple[int, ...],
        given: list[Any],
        overlapped: Iterable[int],
        check: bool,
        library: arrays.CuPy,
        device: int,
        stream: Any,
        watch: Watch | None,
    ) -> int:
        handle, check = stream.ptr, check and self._can_fault
        if capturing := bool(handle) and stream.is_capturing():
            space = self._for_capture(given, check, library, stream)
        else:
            place = (device, handle) if handle != _PER_THREAD else (device, -threading.get_ident())
            space = self._workspaces.get(place) or self._workspace(place, stream)
        card = self._cards.get(device) or self._load(device)
        plan = self._plan(card, dims)
        ways = self._ways(plan, given, overlapped, capturing)
        key, apart = plan.key + ways, [number for number, way in enumerate(ways) if way == Way.APART]
        with space.lock:
            if (table := space.tables.get(key)) is None:
                table = Table(self._program.name, plan, ways, self._scripts(card, ways), given)
                space.add(key, table, library, device)
            for number in apart:
                if plan.ways[number] == Way.APART:  # it is empty
                    if plan.room[number]:
                        self._cupy.cuda.runtime.memsetAsync(table.slot(number), 0, plan.room[number], handle)
                elif self._is_read[number]:
                    self._stage(table.slot(number), given, number, stream, capturing)
            for number, mirror in table.mirrors:
                mirror[...] = given[number]
            pointers = [array.pointer for array in itertools.compress(given, table.scripts.is_given)]
            clears, space.is_dirty = space.is_dirty, True
            table.begin(stream, clears, check, pointers)
            if watch:
                steps = self._steps(plan, table, device)
                watch([Step(functools.partial(enqueue, stream), is_kernel) for enqueue, is_kernel in steps])
            elif capturing or not table.wants_graph:
                self._launcher(plan, table, device)(stream)
            else:
                fixed = (key, *itertools.compress(pointers, table.scripts.is_direct))
                space.graphs.run(fixed, self._launcher(plan, table, device), stream, plan.agree)
            table.run(table.scripts.after, stream)
            for number in apart:
                if self._is_written[number] and plan.ways[number] != Way.APART:
                    arrays.copy_out(self._cupy, given[number], table.slot(number), stream)
            fault = int(table.words[FAULT]) if check else 0
            space.is_dirty = not check or fault != 0
            return fault

    def _launcher(self, plan: Plan, table: Table, device: int) -> Callable[[Any], None]:
        """Returns what queues all of a call's steps on a stream."""
        if not plan.agree:
            return functools.partial(table.run, table.scripts.kernels)

        def launch(stream: Any) -> None:
            for enqueue, _ in self._steps(plan, table, device):
                enqueue(stream)

        nccl.join(self._cupy, device)  # which must not be a part of a capture
        return launch

    def _steps(self, plan: Plan, table: Table, device: int) -> list[tuple[Callable[[Any], None], bool]]:
        """Returns, for each step that is taken, what queues it on a stream, and whether it is a kernel."""
        steps: list[tuple[Callable[[Any], None], bool]] = []
        for step, script in itertools.compress(zip(self._flat.steps, table.scripts.steps), plan.runs):
            if isinstance(step, CollectiveCall):
                pointers, count = [*map(table.value, step.arguments)], table.value(step.count)
                steps.append((nccl.enqueuer(self._cupy, device, step.step, pointers, count), False))
            else:
                steps.append((functools.partial(table.run, script), True))
        return steps

    def _stage(self, slot: int, given: list[Any], number: int, stream: Any, capturing: bool) -> None:
        array: DeviceArray | Array = given[number]
        if isinstance(array, DeviceArray):
            arrays.copy_in(self._cupy, slot, array, stream)
        elif capturing:
            # A captured copy would read the host's memory at each replay. These hold the value itself.
            for offset, byte in enumerate(np.array(array, array.dtype.newbyteorder("=")).tobytes()):
                self._cupy.cuda.runtime.memsetAsync(slot + offset, byte, 1, stream.ptr)
        else:
            # Pinned memory is read only when the stream gets there, which may be after a call that waits for nothing.
            waits = any(type(result) is np.ndarray and result.size for result in given[self._inputs :])
            arrays.copy_in(self._cupy, slot, array if waits else array.copy(), stream)

    def _workspace(self, key: Hashable, stream: Any) -> Workspace:
        with self._lock:
            if key not in self._workspaces and len(self._workspaces) >= MOST_STREAMS:
                del self._workspaces[next(iter(self._workspaces))]
            return self._workspaces.setdefault(key, Workspace(self._cupy, stream, self._can_fault))

    def _for_capture(self, given: list[Any], check: bool, library: arrays.CuPy, stream: Any) -> Workspace:
        """The caller may replay its graph at any time and on any stream, so the call shares no arena."""
        name = self._program.name
        if check and self._can_fault:
            raise Unsupported(
                f"{name} checks its indices by waiting for the GPU, which cannot be done while the stream is "
                "capturing; use module.run(..., check=False)"
            )
        for stage, array, written in zip(self._stages, given, self._is_written):
            if isinstance(array, np.ndarray) and (written or array.size > 1):
                raise Unsupported(f"{name}: {stage.name} must be on the GPU while the stream is capturing")
        space = Workspace(self._cupy, stream, self._can_fault)
        if not library.guards_captures:
            self._captured.append(space)
        return space

    def _scripts(self, card: _Card, ways: str) -> Scripts:
        if (found := card.scripts.get(ways)) is None:
            if len(card.scripts) >= _MOST_WAYS:
                card.scripts.clear()
            known = Arrays(self._is_read, self._is_written, self._flat.wanted[: len(ways)])
            found = card.scripts[ways] = Scripts(self._flat, card.resident, known, ways, self._can_fault)
        return found

    def _load(self, device: int) -> _Card:
        with self._lock:
            if device not in self._cards:
                cupy = self._cupy
                limits = driver.limits(cupy, device)
                if not driver.suits(self._gpu, *limits):
                    raise driver.unavailable(self._gpu, driver.mismatch(self._gpu, *limits))
                kernels = loaded.kernels(cupy, device, self._kernels, self._source_of)
                weights = loaded.Weights(cupy, backend.load_weights(self._host))
                functions = {name: kernel.kernel.ptr for name, kernel in kernels.items()}
                dependent = {kernel.name for kernel in self._kernels if kernel.unsettled}
                resident = Resident(driver.primary_context(device), functions, weights.pointers, dependent)
                self._cards[device] = _Card(resident, weights, driver.multiprocessors(cupy, device))
            return self._cards[device]
