"""Reductions over a sliding window, for several neighbouring places at once: those share most of what they read."""

import contextlib
from dataclasses import dataclass

from texpr.codegen.maps import Lowering, restricted
from texpr.codegen.reduce import Total
from texpr.codegen.tile import NEIGHBOURS, Map
from texpr.codegen.vectorize import Emitter
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Load, Reduce
from texpr.ir.index import Var
from texpr.ir.primitives import COMBINERS

_MOST_TAPS = 11  # that are unrolled
_MOST_TERMS = 256  # beyond which a sum needs a carry


@dataclass(frozen=True)
class Window:
    total: Reduce
    place: Var
    lane: Var


def window_of(op: Map) -> Window | None:
    """The last axis must run along memory, and a step along the one before it must move the last tap's data."""
    totals = [node for node in ex.walk(op.value) if isinstance(node, Reduce)]
    if len(totals) != 1 or len(op.axes) < 2 or totals[0] not in ex.walk(op.value, scopes=False):
        return None
    (total,), (place, lane), tap = totals, op.axes[-2:], totals[0].axes[-1]
    terms = ix.product(axis.size for axis in total.axes).const
    if total.combine not in COMBINERS or not terms or terms > _MOST_TERMS or (tap.size.const or 0) > _MOST_TAPS:
        return None
    offsets = [read.subscripts[0] for read in (op.out, *ex.loads(op.value))]
    if ex.cost(total.body) > 24 or any(x.data or x.stride(lane) not in (ix.ZERO, ix.ONE) for x in offsets):
        return None
    moving = [x for read in ex.loads(total.body) if place in (x := read.subscripts[0]).free]
    slides = any(x.stride(lane) is ix.ONE and x.stride(tap) not in (None, ix.ZERO) for x in moving)
    is_even = all(x.stride(place) is not None for x in moving) and not ix.nonneg(NEIGHBOURS - 1 - place.size)
    return Window(total, place, lane) if slides and is_even else None


def lower_window(lowering: Lowering, op: Map, window: Window) -> Map:
    """Returns the part of the map that is left."""
    builder, place, lane, vector = lowering.builder, window.place, window.lane, lowering.context.vector
    *outer, tap = window.total.axes
    whole, body = place.size - place.size % NEIGHBOURS, lowering.expanded(window.total.body)
    held = ex.load(ex.Stage("total", window.total.dtype, (ix.ONE,)), [ix.total(op.axes)])
    finish, out = lowering.expanded(ex.replace(op.value, {window.total: held})), lowering.expanded(op.out)
    with contextlib.ExitStack() as loops:
        for axis in op.axes[:-2]:
            loops.enter_context(builder.loop(axis, 0, axis.size))
        loops.enter_context(builder.loop(place, 0, whole, NEIGHBOURS))
        for strip in Emitter(lowering.context).strips(lane, ix.ZERO, lane.size, vector, peels=False):
            totals = [Total(strip, window.total, vector) for _ in range(NEIGHBOURS)]
            with contextlib.ExitStack() as taps:
                for axis in outer:
                    taps.enter_context(builder.loop(axis, 0, axis.size))
                inner = strip.inner()
                for step in range(tap.size.const or 0):
                    for number, total in enumerate(totals):
                        total.add(inner, None, ex.substitute(body, {tap: step, place: place + number}))
            for number, total in enumerate(totals):
                at, result, value = (ex.substitute(e, {place: place + number}) for e in (out, held, finish))
                assert isinstance(at, Load)
                strip.done[result] = total.value
                strip.store(at, strip.value(value))
    return restricted(op, {place: (whole, place.size - whole)})
