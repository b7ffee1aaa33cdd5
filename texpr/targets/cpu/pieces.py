"""Cuts a map along an axis into pieces on which its subscripts are linear, so that it reads whole vectors.

    y[i] = x[(i + 5) % n]        becomes        for each run r:  y[i] = x[i + 5 - r * n], for the i of that run

A minimum or a maximum, as in an edge or a reflection, is cut in two where its operands cross.
"""

from collections.abc import Iterator

from texpr.codegen.accesses import step_of
from texpr.codegen.loop import Builder
from texpr.codegen.maps import restricted
from texpr.codegen.tile import Map
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Apply, Expr, Load
from texpr.ir.index import Call, Index, Var

_SHORTEST_RUN = 16  # for a divisor that is known; below that a shuffle or a gather is quicker
_MOST_CROSSINGS = 3  # since each doubles the code
_MOST_COST = 64


class _Settler(ex.Rewriter):
    """Gives some calls the values that they have on one piece."""

    def __init__(self, calls: dict[Call, Index]) -> None:
        super().__init__()
        self.calls = calls

    def index(self, x: Index) -> Index:
        return super().index(self._settled(x))

    def _settled(self, x: Index) -> Index:
        def atom(part: ix.Atom) -> Index:
            if not isinstance(part, Call):
                return ix.index(part)
            if part in self.calls:
                return self.calls[part]
            return ix.call(part.op, self._settled(part.a), self._settled(part.b))

        return ix.total(ix.product([factor, *map(atom, monomial)]) for monomial, factor in x.terms)


def _settled(op: Map, calls: dict[Call, Index]) -> Map:
    out, value = map(_Settler(calls).expr, (op.out, op.value))
    assert isinstance(out, Load)
    return Map(op.axes, out, value)


def _bends(op: Map, axis: Var) -> list[Call]:
    """Returns the calls in the map's subscripts that vary along the axis, if cuts can remove them all."""
    offsets = (access.subscripts[0] for access in (op.out, *ex.loads(op.value)))
    found = {call: None for offset in offsets for call in offset.calls() if axis in call.free}
    for call in found:
        others = [var for var in call.free if var is not axis and var.extent is not None and var in _bound(op)]
        is_short = call.op in ("//", "%") and (axis in call.b.free or (call.b.const or _SHORTEST_RUN) < _SHORTEST_RUN)
        if call.data or others or is_short:
            return []
    return list(found) if sum(call.op in ("min", "max") for call in found) <= _MOST_CROSSINGS else []


def _bound(op: Map) -> set[Var]:
    return {*op.axes, *(axis for node in ex.walk(op.value) if isinstance(node, ex.Reduce) for axis in node.axes)}


def linear_pieces(builder: Builder, op: Map) -> Iterator[Map]:
    """Yields maps that together do the work of one, each while the loops around it are open."""
    long = (axis for axis in reversed(op.axes) if not ix.nonneg(_SHORTEST_RUN - axis.size))
    axis = next((axis for axis in long if step_of(op.out, axis) in (ix.ONE, ix.index(2))), None)
    if axis is None or not _bends(op, axis) or ex.cost(op.value) > _MOST_COST:
        yield op
        return
    # Each piece is a pass over the rows, and would divide again for every row.
    rows = (row for row in reversed(op.axes) if row is not axis)
    row = next((row for row in rows if any(call.op == "%" for call in _bends(op, row))), None)
    position = op.axes.index(axis)
    for band in [op] if row is None else _cut(builder, op, row, ix.ZERO, row.size):
        yield from _cut(builder, band, band.axes[position], ix.ZERO, band.axes[position].size)


def _cut(builder: Builder, op: Map, axis: Var, start: Index, stop: Index) -> Iterator[Map]:
    def piece(calls: dict[Call, Index], first: Index, end: Index) -> Iterator[Map]:
        first = builder.let("first", ix.minimum(ix.maximum(first, start), stop))
        end = builder.let("end", ix.maximum(ix.minimum(end, stop), first))
        return _cut(builder, _settled(op, calls), axis, first, end)

    bends = _bends(op, axis)
    for call in bends:
        if call.op in ("min", "max") and (slope := (gap := call.a - call.b).stride(axis)) and slope.const:
            # From the crossing on, the operand with the greater slope is the greater.
            steep, flat, gap = (call.a, call.b, gap) if slope.const > 0 else (call.b, call.a, -gap)
            crossing = -(ix.substitute(gap, {axis: 0}) // abs(slope.const))
            yield from piece({call: steep if call.op == "min" else flat}, start, crossing)
            yield from piece({call: flat if call.op == "min" else steep}, crossing, stop)
            return
        if call.op in ("//", "%") and call.a.stride(axis) is ix.ONE and ix.nonneg(call.b):
            shift, run = ix.substitute(call.a, {axis: 0}), Var("run", signed=True)
            same = (other for other in bends if other.op in ("//", "%") and (other.a, other.b) == (call.a, call.b))
            values = {other: ix.index(run) if other.op == "//" else call.a - run * call.b for other in same}
            with builder.loop(run, (start + shift) // call.b, (stop - 1 + shift) // call.b + 1):
                yield from piece(values, run * call.b - shift, (run + 1) * call.b - shift)
            # A divisor of 0 has no runs, and gives 0. In a store it is the size of a joined axis, so nothing is stored.
            if not ix.nonneg(call.b - 1) and values.keys().isdisjoint(op.out.subscripts[0].calls()):
                with builder.when(builder.compare("eq", call.b, 0)):
                    zeros = _settled(op, dict.fromkeys(values, ix.ZERO))
                    yield restricted(zeros, {axis: (start, builder.let("length", ix.maximum(stop - start, 0)))})
            return
    yield restricted(op, {axis: (start, builder.let("length", ix.maximum(stop - start, 0)))})


def padding_of(op: Map) -> tuple[dict[Var, tuple[Index, Index]], Expr, Expr] | None:
    """Returns the box in which a map has one value, that value, and the constant that it is elsewhere."""
    value = op.value
    if not isinstance(value, Apply) or value.op != "branch" or not isinstance(value.args[2], ex.Const):
        return None
    facts = [ex.facts_of(test) for test in _conjuncts(value.args[0])]
    if any(len(each) != 1 for each in facts) or not isinstance(value.args[1], Load):
        return None
    box: dict[Var, tuple[Index, Index]] = {}
    for (fact,) in facts:
        axes = [axis for axis in op.axes if axis in fact.free]
        if len(axes) != 1 or fact.data or (slope := fact.stride(axes[0])) is None or slope.const not in (1, -1):
            return None
        (first, end), rest = box.get(axes[0], (ix.ZERO, axes[0].size)), fact - slope * axes[0]
        box[axes[0]] = (ix.maximum(first, -rest), end) if slope is ix.ONE else (first, ix.minimum(end, rest + 1))
    return box, value.args[1], value.args[2]


def _conjuncts(test: Expr) -> list[Expr]:
    is_and = isinstance(test, Apply) and test.op == "and"
    return [part for arg in test.operands() for part in _conjuncts(arg)] if is_and else [test]


def padded_pieces(builder: Builder, op: Map) -> Iterator[Map]:
    """Yields the margins of a map that pads a read, and then its inside."""
    found = padding_of(op)
    assert found is not None
    (box, inside, fill), ranges = found, dict[Var, tuple[Index, Index]]()
    for axis, (first, end) in box.items():
        first = builder.let("first", ix.minimum(first, axis.size))
        length = builder.let("length", ix.maximum(end - first, 0))
        after = builder.let("after", ix.maximum(axis.size - first - length, 0))
        for margin in ((ix.ZERO, first), (first + length, after)):
            yield restricted(Map(op.axes, op.out, fill), {**ranges, axis: margin})
        ranges[axis] = first, length
    yield restricted(Map(op.axes, op.out, inside), ranges)
