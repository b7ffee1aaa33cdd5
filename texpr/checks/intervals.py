"""Interval analysis: the least and the greatest value of each expression, at given sizes."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import Apply, Check, Const, Expr, IndexValue, Load, Reduce, Stage
from texpr.ir.index import Atom, Call, Data, Index, Var
from texpr.ir.program import Compute, Constant, Loop, Program, Scan, Scatter

_LARGEST_TABLE = 1 << 12  # elements of a constant that are worth reading; a larger one is a weight


class Interval(NamedTuple):
    """The numbers from `low` to `high`, both included. Either may be infinite."""

    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.low + other.low, self.high + other.high)

    def times(self, other: "Interval") -> "Interval":
        corners = [a * b if a and b else 0.0 for a in self for b in other]
        return Interval(min(corners), max(corners))

    def negated(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def inverse(self) -> "Interval":
        return Interval(1 / self.high, 1 / self.low) if self.low > 0 or self.high < 0 else UNKNOWN

    def hull(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def overlap(self, other: "Interval") -> "Interval":
        """The intersection, or one end of the gap if there is none."""
        high = min(self.high, other.high)
        return Interval(min(max(self.low, other.low), high), high)


UNKNOWN = Interval(-math.inf, math.inf)


def point(value: float) -> Interval:
    return Interval(float(value), float(value)) if math.isfinite(value) else UNKNOWN


def _apply(op: str, a: Interval, b: Interval) -> Interval:
    match op:
        case "add":
            return a.plus(b)
        case "sub":
            return a.plus(b.negated())
        case "mul":
            return a.times(b)
        case "div":
            return a.times(b.inverse())
        case "floordiv" | "//" if b.low > 0:
            corners = [x // y if math.isfinite(x) else x for x in a for y in b]
            return Interval(min(corners), max(corners))
        case "mod" | "%" if b.low > 0:
            return Interval(0, b.high - 1)
        case "min":
            return Interval(min(a.low, b.low), min(a.high, b.high))
        case "max":
            return Interval(max(a.low, b.low), max(a.high, b.high))
    return UNKNOWN


def with_own_sizes(program: Program, dims: Mapping[Var, int]) -> dict[Var, int]:
    """Adds the dims that a program defines for itself: each at its most, or else as large as the largest given."""
    found, guess = dict(dims), max([1, *dims.values()])
    for size in program.sizes:
        found[size.dim] = guess if size.most is None else max(ix.evaluate(size.most, found), 0)
    for loop in (stage for stage in program.stages if isinstance(stage, Loop)):
        found |= {loop.step: max(ix.evaluate(loop.extent, found) - 1, 0), **dict.fromkeys(loop.varying, guess)}
    return found


class Intervals:
    """The intervals of one program. An input is unbounded unless `inputs` gives its interval."""

    def __init__(self, program: Program, dims: Mapping[Var, int], inputs: Mapping[Stage, Interval]) -> None:
        self._dims, self._stages = with_own_sizes(program, dims), dict(inputs)
        self._nodes: dict[Expr, Interval] = {}
        for stage in program.stages:
            if stage not in self._stages:
                self._stages[stage] = self._stage(stage)

    def of(self, root: Expr) -> Interval:
        for node in ex.walk(root, done=self._nodes):
            self._nodes[node] = Interval(0, 1) if node.dtype is BOOL else self._node(node)
        return self._nodes[root]

    def of_index(self, x: Index) -> Interval:
        return functools.reduce(Interval.plus, map(self.of_term, x.terms), point(0))

    def of_term(self, term: ix.Term) -> Interval:
        return functools.reduce(Interval.times, map(self._atom, term[0]), point(term[1]))

    def _atom(self, atom: Atom) -> Interval:
        if isinstance(atom, Call):
            return _apply(atom.op, self.of_index(atom.a), self.of_index(atom.b))
        if isinstance(atom, Data):
            return self.of(atom.value)
        assert isinstance(atom, Var)
        return point(self._dims[atom]) if atom.is_dim else self._below(atom.size)

    def _below(self, extent: Index) -> Interval:
        return Interval(0, max(self.of_index(extent).high - 1, 0))

    def _stage(self, stage: Stage) -> Interval:
        if isinstance(stage, Compute):
            return self.of(stage.body)
        if isinstance(stage, Constant) and 0 < stage.array.size <= _LARGEST_TABLE:
            return point(float(stage.array.min())).hull(point(float(stage.array.max())))
        if isinstance(stage, Scan):
            return self._combined(stage.combine, self._stages[stage.source], stage.shape[stage.axis])
        if isinstance(stage, Scatter) and stage.combine in (None, "min", "max"):
            return self._stages[stage.target].hull(self.of(stage.value))
        return UNKNOWN

    def _combined(self, combine: str, terms: Interval, count: Index) -> Interval:
        if combine.startswith("arg"):
            return self._below(count)
        if combine == "sum":
            return terms.times(Interval(0, max(self.of_index(count).high, 0)))
        return UNKNOWN if combine == "prod" else terms

    def _node(self, node: Expr) -> Interval:
        if isinstance(node, Const):
            return point(node.value)
        if isinstance(node, IndexValue):
            return self.of_index(node.index)
        if isinstance(node, Load):
            return self._stages[node.stage]
        if isinstance(node, Check):
            return self._below(node.extent)
        if isinstance(node, Reduce):
            return self._combined(node.combine, self.of(node.body), ix.product(axis.size for axis in node.axes))
        assert isinstance(node, Apply)
        first, *others = map(self.of, node.args)
        if node.op in ("select", "branch"):
            return others[0].hull(others[1])
        if node.op in ("cast", "floor", "ceil", "round", "trunc"):
            return first
        if node.op in ("neg", "abs"):
            return first.negated() if node.op == "neg" else Interval(0, max(map(abs, first)))
        return _apply(node.op, first, others[0]) if others else UNKNOWN
