"""Loaded machine code with its weights: one native call for each run."""

import ctypes
import os
import struct
from collections.abc import Sequence
from typing import Any

from texpr import ranks
from texpr.errors import InvalidValue
from texpr.ir.dtypes import Array
from texpr.runtime.backend import Run, Runner
from texpr.runtime.buffers import address, allocate, allocate_together
from texpr.runtime.communicator import Communicator
from texpr.schedule.host import Interface
from texpr.targets.cpu import jit

_HEADER = 128  # bytes before the arena, which hold the fault word


def _usable_cores(shared: bool) -> int:
    """With `shared`, the ranks on this host divide its cores."""
    total = os.cpu_count() or 1
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    sharing = -(-ranks.on_this_host()[1] * own // total) if shared else 1
    return max(own // sharing, 1)


class Executable(Runner):
    def __init__(
        self, code: bytes, entry: str, interface: Interface, weights: list[Array], threads: int | None
    ) -> None:
        if threads is not None and threads > jit.MOST_WORKERS:
            raise InvalidValue(f"threads is {threads}, but at most {jit.MOST_WORKERS} can be used")
        self.made_from = (code, entry, interface, weights, threads)
        self.library, self.interface, self.weights = jit.Library(code, entry), interface, weights
        self.communicator = Communicator() if interface.exchanges else None
        self.threads = threads or min(_usable_cores(shared=interface.exchanges), jit.MOST_WORKERS)
        self.can_fault = bool(interface.faults)
        self.arenas: list[Array] = []  # one for each call that has been in flight at once

    def fault(self, number: int, dims: Sequence[int]) -> Exception:
        return self.interface.fault(number, dims)

    def prepare(self, dims: Sequence[int]) -> Run:
        size = _HEADER + self.interface.arena_size(dims, self.threads)
        head = struct.pack(f"{len(dims) + 1}q", *dims, self.threads)
        weights = struct.pack(f"{len(self.weights)}P", *map(address, self.weights))
        communicator, table = self.communicator, self.communicator.address if self.communicator else 0

        def run(arrays: Sequence[Array]) -> int:
            # Holding `self` keeps the code and the weights in memory.
            entry, arenas, can_fault = self.library.entry, self.arenas, self.can_fault
            try:
                arena = arenas.pop()
            except IndexError:
                arena = allocate(size)
            if arena.size < size:
                del arena
                arena = allocate(size + size // 4)
            start = address(arena)
            try:
                layout = f"{len(head)}s{len(arrays)}P{len(weights)}s3P"
                entry(struct.pack(layout, head, *map(address, arrays), weights, start + _HEADER, start, table))
                if communicator:
                    communicator.check()
                return ctypes.c_int32.from_address(start).value if can_fault else 0
            finally:
                if can_fault:
                    ctypes.memset(start, 0, 4)
                arenas.append(arena)

        return run

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, self.made_from


def _restored(code: bytes, entry: str, interface: Interface, weights: list[Array], threads: int | None) -> Executable:
    aligned = allocate_together([(weight.shape, weight.dtype) for weight in weights])
    for place, weight in zip(aligned, weights):
        place[...] = weight
    return Executable(code, entry, interface, aligned, threads)
