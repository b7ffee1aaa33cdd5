"""The arena: tensors whose lives do not overlap share a slot, and offsets stay symbolic."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from texpr.graph.axes import estimate
from texpr.ir import index as ix
from texpr.ir.index import Index

Key = TypeVar("Key", bound=Hashable)
ALIGNMENT = 128


@dataclass(frozen=True)
class Life:
    size: Index  # in bytes
    first: int  # the step that writes it
    last: int  # the last step that reads it


@dataclass
class _Slot:
    size: Index
    busy_until: int


def assign_slots(lives: Mapping[Key, Life], reuse: bool = True) -> tuple[list[Index], dict[Key, int]]:
    """The size of each slot, and the slot of each tensor."""
    slots: list[_Slot] = []
    chosen: dict[Key, int] = {}
    for key, life in sorted(lives.items(), key=lambda item: item[1].first):
        free = [number for number, slot in enumerate(slots) if reuse and slot.busy_until < life.first]
        if free:
            # The closest fit; of equals the last one used, which is likeliest to be in cache.
            wanted = estimate(life.size)
            chosen[key] = min(free, key=lambda n: (abs(estimate(slots[n].size) - wanted), -slots[n].busy_until))
            slot = slots[chosen[key]]
            slot.size, slot.busy_until = ix.maximum(slot.size, life.size), life.last
        else:
            chosen[key] = len(slots)
            slots.append(_Slot(life.size, life.last))
    return [ix.round_up(slot.size, ALIGNMENT) for slot in slots], chosen
