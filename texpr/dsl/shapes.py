"""NumPy's shape rules (broadcasting, slicing, reshaping) on symbolic sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from texpr.dsl import trace
from texpr.dsl.scalar import size
from texpr.errors import InvalidType, InvalidValue, Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import limits
from texpr.ir.clamps import compact
from texpr.ir.index import Call, Index

_BULKY = 16  # quotients, minima and maxima in one size

Shape = tuple[Index, ...]
Point = Sequence[Index]
Reindex = Callable[[Point], Point]


def show(shape: Point) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_limits(name: str, shape: Point) -> None:
    if len(shape) > limits.AXES:
        raise Unsupported(f"{name} has {len(shape)} axes, but a tensor has at most {limits.AXES}")
    if any((extent.const or 0) < 0 for extent in shape):
        raise InvalidValue(f"{name} has the shape {show(shape)}, with a negative size")
    if math.prod(extent.const or 1 for extent in shape) > limits.ELEMENTS:
        raise Unsupported(f"{name} has the shape {show(shape)}, which is too large for any machine")


def extent_of(value: Any, what: str) -> Index:
    """A size that a user gave. It may not depend on data or be negative."""
    extent = size(value, what)
    if not extent.is_size:
        raise InvalidValue(f"{what} must be made of dims and integers: a shape cannot depend on data or indices")
    trace.require(ex.compare("le", 0, extent), f"{what} is {extent}, which is negative")
    # A tensor made with the shape of another must have its spelling, unless sizes threaten to double at each step.
    return compact(extent) if extent.bulk > _BULKY else extent


def axis_number(axis: Any, rank: int) -> int:
    if not isinstance(axis, int | np.integer):
        raise InvalidType(f"an axis must be an integer, not {axis!r}; tx.maximum and tx.minimum compare two values")
    if not -rank <= axis < rank:
        raise InvalidValue(f"axis {axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def axis_numbers(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    numbers = [axis_number(axis, rank) for axis in (axes if isinstance(axes, tuple | list) else [axes])]
    if len(set(numbers)) < len(numbers):
        raise InvalidValue(f"the axes {axes} name one axis twice")
    return numbers


def _stretches(extent: Index, other: Index) -> bool:
    """Whether `extent` may be 1 while `other` is not: it is a declared dim, or a slice such as `[:1]`."""
    if extent.const is None and trace.proves(1 - extent):
        return True
    var = extent.var
    if var is None or var not in trace.current().may_be_one or trace.proves(extent - 2):
        return False
    return ix.substitute(other, {var: 1}) is not ix.ONE


def _broadcast_sizes(a: Index, b: Index, reason: str) -> Index:
    if a is ix.ONE or b is ix.ONE or ix.equal(a, b, trace.current().facts):
        return b if a is ix.ONE else a
    stretching = [extent for extent, other in ((a, b), (b, a)) if _stretches(extent, other)]
    if not stretching:
        return trace.require_equal(a, b, reason)
    condition = ex.compare("eq", a, b)
    for extent in stretching:
        condition = ex.op("or", condition, ex.compare("eq", extent, 1))
    trace.require(condition, reason)
    if len(stretching) == 1:
        return b if stretching[0] is a else a
    return ix.maximum(a, b) * ix.minimum(ix.minimum(a, b), 1)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    reason = f"the shapes {' and '.join(map(show, shapes))} do not broadcast"
    result = [ix.ONE] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            result[axis] = _broadcast_sizes(result[axis], extent, reason)
    return tuple(result)


def broadcast_point(point: Point, full: Shape, shape: Shape) -> Point:
    """Where a tensor of `shape`, broadcast to `full`, holds the element at `point`."""
    facts, skip = trace.current().facts, len(full) - len(shape)
    return [
        ix.ZERO if trace.proves(1 - n) else i if ix.equal(n, whole, facts) else ix.minimum(i, n - 1)
        for i, whole, n in zip(point[skip:], full[skip:], shape)
    ]


def _clamped(x: Index) -> Index:
    """`max(x, 0)`. Along a chain of slices, the clamps become one."""
    for atom in x.atoms():
        if isinstance(atom, Call) and atom.op == "max" and atom.b is ix.ZERO and ((x - atom).const or 0) < 0:
            return _clamped(x - atom + atom.a)
    return ix.maximum(x, 0, trace.current().facts)


def from_start(x: Index, extent: Index) -> Index:
    """Returns the position that the size `x` names on an axis. It counts from the end where `x` is negative."""
    facts = trace.current().facts
    if ix.nonneg(-x - 1, facts):
        return x + extent
    if ix.counts_from_start(x, extent, facts):
        return x
    is_negative = ix.minimum(ix.maximum(-x, 0, facts), 1, facts)
    return x + is_negative * compact(ix.substitute(extent, {}, (*facts, -x - 1)))


def _slice_number(value: Any, what: str) -> Index:
    """Python takes integers of any size in a slice."""
    return ix.index(int(value)) if isinstance(value, int | np.integer) else size(value, what)


def _spans(x: Index, extent: Index) -> bool:
    """Whether `x` is a huge number that reaches across the whole axis, so that no index needs to hold it."""
    distance = abs(x.const or 0)
    if distance < limits.COEFFICIENT or trace.proves(extent - distance):
        return False
    if distance <= limits.MAGNITUDE:  # no axis is longer
        trace.require(ex.compare("lt", extent, distance), f"a slice with the number {x} needs a shorter axis")
    return True


def _settle_sign(bound: Index) -> None:
    """Notes a bound of unknown sign. In an op that needs the slice's length as a number, it gets its usual sign."""
    state = trace.current()
    state.has_open_signs = True
    if state.fixes_signs:
        usual = ex.compare("lt", bound, 0) if trace.proves(-bound) else ex.compare("le", 0, bound)
        trace.require(usual, f"the op needs a fixed length of a slice with the bound {bound}")


def sliced(part: slice, extent: Index) -> tuple[Index, int, Index]:
    """Returns the start, step and length of a slice, clamped as in Python."""
    step = 1 if part.step is None else _slice_number(part.step, "a slice's step").const
    if not step:
        raise InvalidValue(f"a slice's step must be a fixed integer other than 0, not {part.step}")
    lowest, highest = (ix.ZERO, extent) if step > 0 else (ix.index(-1), extent - 1)

    def bound(value: Any, default: Index) -> tuple[Index, Index]:
        """Returns the bound limited from below only, and from above only."""
        if value is None:
            return default, default
        x = _slice_number(value, "a slice's bound")
        if not x.is_size:
            raise InvalidValue("a slice's bounds must be dims or integers; use tx.compute for other windows")
        if _spans(x, extent):
            return (highest, highest) if ix.nonneg(x) else (lowest, lowest)
        if not trace.proves(x) and not trace.proves(-x - 1):
            _settle_sign(x)
        at, facts = from_start(compact(x), extent), trace.current().facts
        return (
            at if trace.proves(x) else compact(ix.maximum(at, lowest, facts)),
            at if (step > 0 and trace.proves(-x)) or trace.proves(-x - 1) else compact(ix.minimum(at, highest, facts)),
        )

    if step > 0:
        start, stop = bound(part.start, lowest)[0], bound(part.stop, highest)[1]
    else:
        start, stop = bound(part.start, highest)[1], bound(part.stop, lowest)[0]
    distance = stop - start if step > 0 else start - stop
    if _spans(ix.index(step), extent):
        return start, 0, compact(ix.minimum(_clamped(distance), 1, trace.current().facts))
    if part.start is not None and part.stop is not None:
        # `x[k - 1 : k]` must be known to have at most one element, or it would not broadcast.
        width = (_slice_number(part.stop, "") - _slice_number(part.start, "")) * (1 if step > 0 else -1)
        if width.const is not None and 0 <= width.const < limits.COEFFICIENT:
            distance = ix.minimum(distance, width, trace.current().facts)
    length = ix.ceildiv(distance, abs(step))
    # The prover gives up on long chains of such tails, whose length cannot be negative.
    is_tail = step > 0 and part.stop is None and part.start is not None and trace.proves(-_slice_number(part.start, ""))
    return start, step, compact(length if is_tail else _clamped(length))


def reshaped(old: Shape, wanted: Sequence[Any]) -> tuple[Shape, Reindex]:
    """The new shape, with any -1 worked out, and the map from its points to the old ones."""
    sizes = [size(value, "a size") for value in wanted]
    reason = f"cannot reshape {show(old)} into {show(sizes)}"
    known = [extent_of(extent, "a size") for extent in sizes if extent.const != -1]
    if len(known) < len(sizes) - 1:
        raise InvalidValue(f"{reason}: only one size may be -1")
    new = tuple(ix.product(old) // ix.product(known) if extent.const == -1 else extent for extent in sizes)
    trace.require_equal(ix.product(old), ix.product(new), reason)
    same = next((axis for axis, (a, b) in enumerate(zip(old, new)) if a is not b), min(len(old), len(new)))

    def reindex(point: Point) -> Point:
        flat, found = ix.flat(point[same:], new[same:]), []
        for extent in reversed(old[same + 1 :]):
            flat, remainder = ix.divide(flat, extent)
            found.append(remainder)
        return [*point[:same], *([flat] if same < len(old) else []), *reversed(found)]

    return new, reindex
