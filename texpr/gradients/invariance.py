"""Finds the maxima that a formula subtracts only to stay in range, and whose gradient is therefore 0.

The analysis adds an unknown `d` to each element of a stage, and follows what that does to the stages after it. A value
may be shifted by `c * d`, or scaled by `exp(c * d)`. If the changes cancel before any output, as they do in a softmax
or a log-sum-exp however it is spelled, no gradient needs to flow through the stage.
"""

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import loop_axes
from texpr.ir.expr import Apply, Const, Expr, Load, Reduce, Stage
from texpr.ir.primitives import COMPARISONS
from texpr.ir.program import Compute, producers


class _Kind(enum.Enum):
    SHIFT = enum.auto()
    SCALE = enum.auto()
    FINITE = enum.auto()  # any other change that keeps finite values finite


@dataclass(frozen=True)
class _Change:
    kind: _Kind
    rate: float
    unknown: tuple[Expr, ...]  # says which `d` it is: the element's subscripts, and any factors that it has gained

    def times(self, factor: float, kind: _Kind | None = None) -> "_Change":
        return replace(self, kind=kind or self.kind, rate=self.rate * factor)

    def spares(self, value: Expr) -> bool:
        """Returns whether a value is a constant that this change would leave as it is."""
        return isinstance(value, Const) and (math.isinf(value.value) or (self.kind is _Kind.SCALE and not value.value))


class _Remains(Exception):
    """The change takes a form that cannot be followed."""


# For a function of one operand and a kind of change: the kind that results, and the factor of its rate.
_FUNCTIONS = {
    ("neg", _Kind.SHIFT): (_Kind.SHIFT, -1),
    ("neg", _Kind.SCALE): (_Kind.SCALE, 1),
    ("abs", _Kind.SHIFT): (_Kind.FINITE, 1),
    ("abs", _Kind.SCALE): (_Kind.SCALE, 1),
    ("exp", _Kind.SHIFT): (_Kind.SCALE, 1),
    ("exp2", _Kind.SHIFT): (_Kind.SCALE, math.log(2)),
    ("log", _Kind.SCALE): (_Kind.SHIFT, 1),
    ("log2", _Kind.SCALE): (_Kind.SHIFT, 1 / math.log(2)),
    ("sqrt", _Kind.SCALE): (_Kind.SCALE, 0.5),
    ("rsqrt", _Kind.SCALE): (_Kind.SCALE, -0.5),
}


def _combined(a: _Change | None, b: _Change | None, sign: int) -> _Change | None:
    if a is None or b is None:
        return a or (b and b.times(sign))
    if a.unknown != b.unknown:
        raise _Remains
    return None if math.isclose(a.rate, -sign * b.rate, rel_tol=1e-7) else replace(a, rate=a.rate + sign * b.rate)


def _of_two(node: Apply, a: _Change | None, b: _Change | None) -> _Change | None:
    """Returns the change in the result of a primitive whose last two operands change so."""
    (x, y), kinds = node.args[-2:], {change.kind for change in (a, b) if change}
    is_alike = (a == b and _Kind.FINITE not in kinds) or (a and a.spares(y)) or (b and b.spares(x))
    if node.op in COMPARISONS and (is_alike or x is y):
        return None
    if node.op in ("select", "branch", "max", "min") and is_alike:
        return a or b
    if node.op in ("add", "sub") and kinds == {_Kind.SCALE} and a == b:
        return a
    if (node.op, *kinds) in (("add", _Kind.SHIFT), ("sub", _Kind.SHIFT), ("mul", _Kind.SCALE), ("div", _Kind.SCALE)):
        return _combined(a, b, 1 if node.op in ("add", "mul") else -1)
    shift, factor = (a, y) if b is None else (b, x) if a is None and node.op == "mul" else (None, y)
    if shift is None or shift.kind is not _Kind.SHIFT or node.op not in ("mul", "div"):
        raise _Remains
    if isinstance(factor, Const) and factor.value:
        return shift.times(factor.value if node.op == "mul" else 1 / factor.value)
    return replace(shift, unknown=(*shift.unknown, ex.op(node.op, ex.const(1, factor.dtype), factor)))


def _of_node(node: Expr, parts: Sequence[_Change | None]) -> _Change | None:
    change = parts[-1]
    if isinstance(node, Reduce) and change and all(loop_axes(e).isdisjoint(node.axes) for e in change.unknown):
        if node.combine in ("max", "min") or (node.combine == "sum" and change.kind is _Kind.SCALE):
            return change
    if not isinstance(node, Apply) or len(parts) > 2 + (node.op in ("select", "branch")):
        raise _Remains
    if len(parts) > 1:
        return _of_two(node, *parts[-2:])
    assert change is not None
    if node.op == "cast" and node.dtype.is_float:
        return change
    if (node.op, change.kind) not in _FUNCTIONS:
        raise _Remains
    kind, factor = _FUNCTIONS[node.op, change.kind]
    return change.times(factor, kind)


def _of_formula(body: Expr, changes: dict[Compute, _Change]) -> _Change | None:
    found: dict[Expr, _Change | None] = {}
    for node in ex.walk(body):
        parts = [found[part] for part in (*node.operands(), *node.scoped())]
        found[node] = _of_node(node, parts) if any(parts) else None
        if isinstance(node, Load) and isinstance(node.stage, Compute) and (change := changes.get(node.stage)):
            values = dict(zip(node.stage.axes, node.subscripts))
            found[node] = replace(change, unknown=tuple(ex.substitute(e, values) for e in change.unknown))
    return found[body]


def _cancels(stage: Compute, later: Sequence[Stage], outputs: Collection[Stage]) -> bool:
    element = tuple(ex.value_of(axis) for axis in stage.axes if axis.size is not ix.ONE)
    changes = {stage: _Change(_Kind.SHIFT, 1, element)}
    try:
        for reader in (reader for reader in later if not changes.keys().isdisjoint(producers(reader))):
            if not isinstance(reader, Compute):
                return False
            if change := _of_formula(reader.body, changes):
                changes[reader] = change
    except _Remains:
        return False
    return changes.keys().isdisjoint(outputs)


def cancelling_maxima(stages: Sequence[Stage], outputs: Collection[Stage]) -> set[Stage]:
    """Returns the maxima, and the maps of them, that the outputs do not depend on. `stages` has producers first."""
    maxima: set[Stage] = set()
    found: set[Stage] = set()
    for position, stage in enumerate(stages):
        if not isinstance(stage, Compute):
            continue
        totals, sources = [node for node in ex.walk(stage.body) if isinstance(node, Reduce)], producers(stage)
        is_map = not totals and bool(sources) and maxima.issuperset(sources)
        if is_map or any(total.combine in ("max", "min") for total in totals):
            maxima.add(stage)
            if stage.dtype.is_float and _cancels(stage, stages[position + 1 :], outputs):
                found.add(stage)
    return found
