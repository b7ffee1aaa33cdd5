"""Reads whose lanes lie close together in a fixed pattern. They take a contiguous load and a shuffle, not a gather."""

import collections
import functools

from texpr.codegen.buffers import shifted
from texpr.codegen.loop import Builder, Reg
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I32
from texpr.ir.expr import FALSE, Load, const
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
        off = builder.make("splat", BOOL, mask.lanes, FALSE)
        picks = ([[*readers[place], *[mask.lanes] * repeats][n] for place in range(width)] for n in range(repeats))
        mask = functools.reduce(functools.partial(builder.op, "or"), [builder.shuffle(mask, off, x) for x in picks])
    elif span < width:
        mask = builder.op("lt", builder.make("iota", I32, width), const(span, I32))
    whole = builder.read(shifted(first, ix.index(low)), width, mask)
    return builder.shuffle(whole, whole, order)


def write_with_stride(builder: Builder, first: Load, value: Reg, stride: int, mask: Reg | None) -> None:
    """Writes each lane `stride` elements after the one before, with a mask that leaves those between alone."""
    lanes = value.lanes
    order = [place // stride if place % stride == 0 else lanes for place in range(lanes * stride)]
    on, off = (builder.make("splat", BOOL, lanes, const(flag, BOOL)) for flag in (True, False))
    builder.write(first, builder.shuffle(value, value, order), len(order), builder.shuffle(mask or on, off, order))
