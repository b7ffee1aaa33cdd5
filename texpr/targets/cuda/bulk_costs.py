"""What bulk copies, `mbarrier`s and the other calls of a kernel with roles do, for the cost model."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from texpr.codegen.buffers import TensorMap
from texpr.codegen.layouts import WARP
from texpr.codegen.loop import Call
from texpr.ir.dtypes import Array
from texpr.schedule.instructions import Ahead, Arrival, Derived, Effect, Mode, Result, Transfer, Work

_SECTOR_BYTES = 32


def _box(call: Call, mode: Mode, receivers: int = 1) -> Transfer:
    """Only the part of a box that lies within its map moves."""
    position, view = next((n, arg) for n, arg in enumerate(call.args) if isinstance(arg, TensorMap))
    corner = call.args[:position:-1]

    def within(numbers: Sequence[Array]) -> tuple[Array, Array]:
        """Returns how many of the box's lines lie within the map, and the bytes of each that do."""
        *lines, width = (
            np.maximum(np.minimum(first + side, size) - np.maximum(first, 0), 0)
            for first, size, side in zip(numbers, numbers[len(corner) :], view.box)
        )
        return np.asarray(math.prod(lines)), width * view.dtype.size

    def moved(pitch: Array, *numbers: Array) -> Array:
        lines, width = within(numbers)
        # Where the pitch is an odd number of half sectors, every second line starts in the middle of one.
        starts = 0, pitch * view.dtype.size % _SECTOR_BYTES * (width > 0)
        sectors = sum(-(-(start + width) // _SECTOR_BYTES) for start in starts)
        return np.asarray(lines * sectors * _SECTOR_BYTES // 2)

    def runs(pitch: Array, *numbers: Array) -> Array:
        """An aligned line is one request. Any other goes sector by sector, and so do the zeros beyond an edge."""
        lines, _ = within(numbers)
        zeros = (math.prod(view.box[:-1]) - lines) * (view.box[-1] * view.dtype.size // _SECTOR_BYTES)
        is_aligned = pitch * view.dtype.size % _SECTOR_BYTES == 0
        return np.asarray(np.where(is_aligned, lines, moved(pitch, *numbers) // _SECTOR_BYTES) + zeros)

    given = view.strides[-2], *corner, *view.shape
    return Transfer(view.tensor.at(0), Derived(moved, given), mode, runs=Derived(runs, given), receivers=receivers)


def bulk_calls(issue: str, shared: str) -> dict[str, Callable[[Call, re.Match[str]], Sequence[Effect]]]:
    """Returns the entries for an instruction set whose units have these names."""
    return {
        r"load_box_\dd": lambda call, match: [Work(issue, cost=4), _box(call, Mode.ASYNCHRONOUS)],
        r"load_box_\dd_multicast": lambda call, match: [
            Work(issue, cost=4),
            _box(call, Mode.ASYNCHRONOUS, receivers=2),
        ],
        r"store_box_\dd": lambda call, match: [Work(issue, cost=4), _box(call, Mode.NEVER)],
        "store_matrix_x4": lambda call, match: [Work(issue), Work(shared, cost=4)],
        r"await_tiles<(\d+)>": lambda call, match: [Work(issue, cost=2), Arrival(int(match[1]))],
        "await_room": lambda call, match: [Work(issue, cost=2), Ahead()],
        "await_barrier": lambda call, match: [Work(issue, cost=2)],
        r"sync_consumers(<2>)?|sync_cluster": lambda call, match: [Work(issue), Work(shared, 0, instructions=1)],
        "uniform_warp": lambda call, match: [Work(issue, cost=2), Result(Derived(lambda t: t // WARP, call.args))],
        "elect": lambda call, match: [Work(issue), Result(Derived(lambda lane: lane == 0, call.args))],
        r"arrive|arrive_in_cluster|expect_bytes|expect_copies|init_barrier|fence_barrier_init|prefetch_map|__syncwarp"
        r"|await_stores<\d>|(raise|lower)_registers<\d+>": lambda call, match: [Work(issue)],
    }
