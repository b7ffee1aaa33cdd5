"""The arena: tensors whose lives do not overlap share a slot, and offsets stay symbolic."""

import heapq
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from texpr.graph.axes import estimate
from texpr.ir import index as ix
from texpr.ir.index import Index

Key = TypeVar("Key", bound=Hashable)
ALIGNMENT = 128
_DEEPEST = 48  # maxima within each other in the size of a slot that takes more tensors


@dataclass(frozen=True)
class Life:
    size: Index  # in bytes
    first: int  # the step that writes it
    last: int  # the last step that reads it


def assign_slots(lives: Mapping[Key, Life], reuse: bool = True) -> tuple[list[Index], dict[Key, int]]:
    """The size of each slot, and the slot of each tensor."""
    sizes: list[Index] = []
    chosen: dict[Key, int] = {}
    busy: list[tuple[int, int]] = []  # a heap of slots, by the last step that needs each
    free: dict[int, list[tuple[int, int]]] = {}  # by their likely size, heaps of slots with the last one used on top
    for key, life in sorted(lives.items(), key=lambda item: item[1].first):
        while busy and busy[0][0] < life.first:
            last, slot = heapq.heappop(busy)
            heapq.heappush(free.setdefault(estimate(sizes[slot]), []), (-last, slot))
        if free:
            # The closest fit; of equals the last one used, which is likeliest to be in cache.
            wanted = estimate(life.size)
            closest = min(free, key=lambda size: (abs(size - wanted), free[size][0]))
            _, slot = heapq.heappop(free[closest])
            if not free[closest]:
                del free[closest]
            sizes[slot] = ix.maximum(sizes[slot], life.size)
        else:
            slot = len(sizes)
            sizes.append(life.size)
        chosen[key] = slot
        if reuse and sizes[slot].depth < _DEEPEST:
            heapq.heappush(busy, (life.last, slot))
    return [ix.round_up(size, ALIGNMENT) for size in sizes], chosen
