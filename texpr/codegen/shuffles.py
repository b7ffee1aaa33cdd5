"""Accesses whose lanes lie close together in a fixed pattern. They take a shuffle, and no gather or scatter."""

import collections
import functools
from collections.abc import Sequence

from texpr.codegen.buffers import shifted
from texpr.codegen.loop import Builder, Reg
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I32
from texpr.ir.expr import Load, const
from texpr.ir.index import Index, Var

_WIDEST_STRIDE = 4
_MOST_REPEATS = 4  # of one element, under a mask


@functools.lru_cache(maxsize=1024)
def pattern_of(offset: Index, axis: Var, lanes: int, alignment: int) -> tuple[int, ...] | None:
    """Returns how far each lane's element is from the first's, where `axis` starts at a multiple of `alignment`."""
    if (step := offset.stride(axis)) is not None:
        found = [None if step.const is None else step.const * lane for lane in range(lanes)]
    else:
        divisions = [call for call in offset.calls() if axis in call.free]
        if any(axis in atom.free for atom in offset.data) or not all(
            call.op in ("//", "%") and call.b.const and alignment % call.b.const == 0 for call in divisions
        ):
            return None
        first = ix.substitute(offset, {axis: (start := Var("strip") * alignment)})
        found = [(ix.substitute(offset, {axis: start + lane}) - first).const for lane in range(lanes)]
    places = tuple(place for place in found if place is not None)
    return places if len(places) == lanes and max(places) - min(places) < _WIDEST_STRIDE * lanes else None


def read_in_pattern(builder: Builder, first: Load, pattern: tuple[int, ...], mask: Reg | None) -> Reg | None:
    """Returns the elements at those distances from `first`, or None if a gather is better. It reads no others' memory.

    An element between two that are read is in the same tensor, so it is safe to read where there is no mask.
    """
    low, span = min(pattern), max(pattern) - min(pattern) + 1
    width, order = max(1 << (span - 1).bit_length(), 2), [place - low for place in pattern]
    if mask is None and len(pattern) < span < width:  # two loads that overlap
        half = width // 2
        a, b = (builder.read(shifted(first, ix.index(low + start)), half) for start in (0, span - half))
        return builder.shuffle(a, b, [place if place < half else place + width - span for place in order])
    if mask is not None:
        readers = collections.defaultdict(list)
        for lane, place in enumerate(order):
            readers[place].append(lane)
        if (repeats := max(map(len, readers.values()))) > _MOST_REPEATS:
            return None
        off = builder.make("splat", BOOL, mask.lanes, const(False, BOOL))
        picks = ([[*readers[place], *[mask.lanes] * repeats][n] for place in range(width)] for n in range(repeats))
        mask = functools.reduce(functools.partial(builder.op, "or"), [builder.shuffle(mask, off, x) for x in picks])
    elif span < width:
        mask = builder.op("lt", builder.make("iota", I32, width), const(span, I32))
    whole = builder.read(shifted(first, ix.index(low)), width, mask)
    return builder.shuffle(whole, whole, order)


def short_stride(access: Load, axis: Var) -> int | None:
    """Returns the stride of a store that a few masked stores can do."""
    step = (access.subscripts[0].stride(axis) or ix.ZERO).const
    return step if step is not None and 1 < step <= _WIDEST_STRIDE else None


def write_with_stride(builder: Builder, first: Load, value: Reg, stride: int, mask: Reg | None) -> None:
    """Writes each lane `stride` elements after the one before, with a mask that leaves those between alone."""
    lanes = value.lanes
    order = [place // stride if place % stride == 0 else lanes for place in range(lanes * stride)]
    on, off = (builder.make("splat", BOOL, lanes, const(flag, BOOL)) for flag in (True, False))
    for start in range(0, len(order), lanes):
        part = order[start : start + lanes]
        place = shifted(first, ix.index(start))
        builder.write(place, builder.shuffle(value, value, part), lanes, builder.shuffle(mask or on, off, part))


def write_interleaved(builder: Builder, first: Load, values: Sequence[Reg], mask: Reg | None) -> None:
    """Writes the first lane of each value, then the second of each, and so on."""
    lanes, count = values[0].lanes, len(values)
    pairs = [*values, *[values[-1]] * (_WIDEST_STRIDE - count)]
    low, high = (builder.shuffle(pairs[n], pairs[n + 1], range(2 * lanes)) for n in (0, 2))
    for start in range(0, count * lanes, lanes):
        places = range(start, start + lanes)
        part = builder.shuffle(low, high, [place % count * lanes + place // count for place in places])
        own = mask and builder.shuffle(mask, mask, [place // count for place in places])
        builder.write(shifted(first, ix.index(start)), part, lanes, own)
