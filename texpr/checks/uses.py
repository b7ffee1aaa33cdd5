"""Finds what a program does with each input, and so which values of it are real.

Each subscript, extent, comparison and partial function asks for an interval of its operand. One backward pass carries
those intervals to the inputs, undoing the arithmetic on the way. From

    y[b] = sum[t < lens[b]](cache[table[b, t // 16], t % 16])      cache: f32[P, 16], table: i32[B, W]

it learns that `table` is a subscript in [0, P - 1], and that `lens` is an extent of at most 16 W.

Where two unknown values meet, each is given the whole interval. The result is therefore a first guess, which
`draws.py` corrects by running the program.
"""

import collections
import enum
import functools
import math
from collections.abc import Mapping

from texpr.checks.intervals import UNKNOWN, Interval, Intervals, point, with_own_sizes
from texpr.ir import expr as ex
from texpr.ir.dtypes import BOOL
from texpr.ir.expr import Apply, Check, Const, Expr, IndexValue, Load, Reduce, Stage
from texpr.ir.index import Atom, Call, Data, Index, Var
from texpr.ir.primitives import COMPARISONS
from texpr.ir.program import Collective, Compute, Input, Loop, Program, Scan, Scatter, formulas


class Use(enum.Enum):
    SUBSCRIPT = enum.auto()  # outside the interval, a read or a write faults
    GUARDED = enum.auto()  # a subscript that a condition or a clamp protects
    DOMAIN = enum.auto()  # outside the interval, a function gives NaN
    SPAN = enum.auto()  # it is compared with values that run over the interval
    THRESHOLD = enum.auto()  # it is compared with constants, of which the interval's ends are two
    # The rest have no interval.
    EXTENT = enum.auto()
    BITS = enum.auto()  # it is shifted or masked
    CONVERTED = enum.auto()  # it is an integer that becomes a float
    SPECIAL = enum.auto()  # it is tested for NaN or infinity
    SHIFTED = enum.auto()  # it is read at `i + 1`, as offsets are


Uses = Mapping[Use, Interval]
Column = int | None  # one position on a short last axis, such as a box's left edge; None stands for all

_FLAGS = (Use.EXTENT, Use.BITS, Use.CONVERTED, Use.SPECIAL, Use.SHIFTED)
_REQUIRED = (Use.SUBSCRIPT, Use.DOMAIN)
_MOST_COLUMNS = 8
_DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "log10"), Interval(0, math.inf)),
    **dict.fromkeys(("arcsin", "arccos", "arctanh"), Interval(-1, 1)),
    "log1p": Interval(-1, math.inf),
    "arccosh": Interval(1, math.inf),
}


def merged(a: Uses, b: Uses) -> Uses:
    """Requirements must all be met, and everything else should all be reached."""
    both = {use: a[use].overlap(b[use]) if use in _REQUIRED else a[use].hull(b[use]) for use in a.keys() & b.keys()}
    return {**a, **b, **both}


def _only(uses: Uses, *kept: Use) -> Uses:
    return {use: interval for use, interval in uses.items() if use in kept}


def _guarded(uses: Uses) -> Uses:
    """The uses of a value that is only sometimes chosen."""
    others: Uses = {use: interval for use, interval in uses.items() if use is not Use.SUBSCRIPT}
    return merged(others, {Use.GUARDED: uses[Use.SUBSCRIPT]}) if Use.SUBSCRIPT in uses else others


def _before_adding(uses: Uses, addend: Interval) -> Uses:
    """The uses of `x`, given those of `x + addend`."""
    if not addend.is_finite:
        return uses

    def moved(use: Use, wanted: Interval) -> Interval:
        if use in _REQUIRED:  # for every value of the addend
            return Interval(wanted.low - addend.low, math.inf).overlap(Interval(-math.inf, wanted.high - addend.high))
        return wanted.plus(addend.negated())

    return {use: wanted if use in _FLAGS else moved(use, wanted) for use, wanted in uses.items()}


def _before_scaling(uses: Uses, factor: Interval) -> Uses:
    """The uses of `x`, given those of `x * factor`."""
    if not factor.is_finite:
        return uses
    if not (largest := max(factor, key=abs)):
        return {}
    return {use: wanted if use in _FLAGS else wanted.times(point(1 / largest)) for use, wanted in uses.items()}


def _before_flooring(uses: Uses, divisor: Interval, is_float: bool = False) -> Uses:
    """The uses of `x`, given those of `x // divisor`."""
    if not divisor.is_finite or divisor.low <= 0:
        return uses
    step = divisor.low
    return {
        use: wanted if use in _FLAGS else Interval(wanted.low * step, (wanted.high + 1) * step - (not is_float))
        for use, wanted in uses.items()
    }


def _always_evaluated(root: Expr) -> set[Expr]:
    """The nodes that lie under no condition."""
    found, pending = set[Expr](), [root]
    while pending:
        nodes = [*ex.walk(pending.pop(), scopes=False, done=found)]
        found.update(nodes)
        pending += [node.body for node in nodes if isinstance(node, Reduce)]
    return found


def _column(read: Load) -> Column:
    is_record = len(read.subscripts) > 1 and 1 < (read.stage.shape[-1].const or 0) <= _MOST_COLUMNS
    return read.subscripts[-1].const if is_record and isinstance(read.stage, Input) else None


class _Backward:
    def __init__(self, intervals: Intervals) -> None:
        self.intervals = intervals
        self.stages: dict[Stage, dict[Column, Uses]] = collections.defaultdict(dict)
        self.nodes: dict[Expr, Uses] = {}

    def to_node(self, node: Expr, uses: Uses) -> None:
        if uses and node.dtype is not BOOL:
            self.nodes[node] = merged(self.nodes.get(node, {}), uses)

    def to_stage(self, stage: Stage, uses: Uses, column: Column = None) -> None:
        if uses:
            self.stages[stage][column] = merged(self.stages[stage].get(column, {}), uses)

    def to_index(self, x: Index, uses: Uses) -> None:
        for atom in x.atoms():
            if atom.data or any(var.extent is not None and var.extent.data for var in atom.free):
                factor, rest = x.split(atom)
                known = [term for term in map(self.intervals.of_term, rest.terms) if term.is_finite]
                addend = functools.reduce(Interval.plus, known, point(0))
                self.to_atom(atom, _before_scaling(_before_adding(uses, addend), self.intervals.of_index(factor)))

    def to_atom(self, atom: Atom, uses: Uses) -> None:
        if isinstance(atom, Data):
            self.to_node(atom.value, uses)
        elif isinstance(atom, Var):
            ends = _only(uses, Use.SUBSCRIPT, Use.GUARDED)
            self.to_index(atom.size, {use: Interval(-math.inf, wanted.high + 1) for use, wanted in ends.items()})
        elif isinstance(atom, Call) and atom.op == "//":
            self.to_index(atom.a, _before_flooring(uses, self.intervals.of_index(atom.b)))
        elif isinstance(atom, Call) and atom.op != "%":
            self.to_index(atom.a, _guarded(uses))
            self.to_index(atom.b, _guarded(uses))

    def visit_stage(self, stage: Stage) -> None:
        uses = self.stages[stage].get(None, {})
        if isinstance(stage, Scan | Collective) and stage.source:
            self.to_stage(stage.source, uses)
        if isinstance(stage, Scatter):
            self.to_stage(stage.target, uses)
        if isinstance(stage, Compute | Scatter):
            self.to_node(formulas(stage)[-1], uses)
        for root in formulas(stage):
            unguarded = _always_evaluated(root)
            for node in reversed([*ex.walk(root)]):
                self.visit(node, self.nodes.pop(node, {}), node in unguarded)

    def visit(self, node: Expr, uses: Uses, is_unguarded: bool) -> None:
        if isinstance(node, Load):
            self.to_stage(node.stage, uses, _column(node))
            if isinstance(node.stage, Input) and node.subscripts and (node.subscripts[-1] - 1).var:
                self.to_stage(node.stage, {Use.SHIFTED: UNKNOWN})
        elif isinstance(node, IndexValue):
            self.to_index(node.index, uses)
        elif isinstance(node, Check):
            self.to_node(node.value, {Use.SUBSCRIPT if is_unguarded else Use.GUARDED: self.intervals.of(node)})
        elif isinstance(node, Reduce):
            for axis in node.axes:
                self.to_index(axis.size, {Use.EXTENT: UNKNOWN})
            if not node.combine.startswith("arg"):
                # What a sum of floats is compared with says little about its terms.
                self.to_node(node.body, _only(uses, *_REQUIRED, Use.CONVERTED) if node.dtype.is_float else uses)
        elif isinstance(node, Apply):
            for position, arg in enumerate(node.args):
                self.to_node(arg, merged(self.asked(node, position), self.passed(node, position, uses)))

    def asked(self, node: Apply, position: int) -> Uses:
        """The uses that an operation itself makes of an operand."""
        arg, other = node.args[position], node.args[position - 1]
        if node.op in _DOMAINS:
            return {Use.DOMAIN: _DOMAINS[node.op]}
        if node.op == "pow" and node.dtype.is_float:
            return {} if position else {Use.DOMAIN: _DOMAINS["log"]}
        if node.op in ("shl", "shr", "pow") and position:
            return {Use.GUARDED: Interval(0, arg.dtype.bits - 1)}
        if node.op in ("shl", "shr", "and", "or", "xor", "bitcast"):
            return {Use.BITS: UNKNOWN}
        if node.op == "cast" and node.dtype is BOOL:
            return {Use.THRESHOLD: point(0)}
        if node.op == "cast" and node.dtype.is_float and arg.dtype.is_int:
            return {Use.CONVERTED: UNKNOWN}
        if node.op == "sub" and position and isinstance(other, Const) and other.value == 1 and _is_integer(arg):
            return {Use.SPAN: Interval(0, 1)}  # the complement of a mask
        return self.compared(node.op, arg, other) if node.op in (*COMPARISONS, "min", "max") else {}

    def compared(self, op: str, arg: Expr, other: Expr) -> Uses:
        """The uses that let a comparison of `arg` with `other` go both ways."""
        is_equality, reach = op in ("eq", "ne"), self.intervals.of(other)
        if arg is other or (isinstance(other, Const) and not reach.is_finite):
            return {Use.SPECIAL: UNKNOWN} if op in COMPARISONS else {}
        if isinstance(other, Const):
            is_usual = arg.dtype.is_float and not is_equality and not 2 <= abs(other.value) < 1e6
            return {} if is_usual else {Use.THRESHOLD: reach}
        if reach.is_finite:
            return {Use.SPAN: Interval(min(reach.low, 0), max(reach.high + (not is_equality), 0))}
        return {Use.THRESHOLD: Interval(0, 3)} if is_equality and arg.dtype.is_int else {}

    def passed(self, node: Apply, position: int, uses: Uses) -> Uses:
        """The uses of an operand that follow from those of the result."""
        if not uses:
            return uses
        arg, other = node.args[position], self.intervals.of(node.args[position - 1])
        if node.op == "add":
            return _before_adding(uses, other)
        if node.op == "sub":
            return _before_scaling(
                _before_adding(uses, other if position else other.negated()), point(-1 if position else 1)
            )
        if node.op == "neg":
            return _before_scaling(uses, point(-1))
        if node.op == "mul" or (node.op == "div" and not position):
            factor = other if node.op == "mul" else other.inverse()
            is_lost = node.dtype.is_float and not factor.is_finite
            return _only(uses, *_REQUIRED) if is_lost else _before_scaling(uses, factor)
        if node.op == "floordiv" and not position:
            return _before_flooring(uses, other, arg.dtype.is_float)
        if node.op == "shr" and not position and 0 <= other.low <= other.high < 64:
            return _before_flooring(_only(uses, Use.SUBSCRIPT, Use.GUARDED), point(2**other.low))
        if node.op == "cast" and arg.dtype.is_float and node.dtype.is_int:
            return _before_flooring(uses, point(1), is_float=True)
        if node.op in ("select", "branch", "min", "max"):
            return _guarded(uses)
        return uses if node.op in ("cast", "abs", "floor", "ceil", "round", "trunc") else {}


def _is_integer(e: Expr) -> bool:
    """Whether it is an integer, or is converted from one here or in the stage that it reads."""
    while isinstance(e, Load) and isinstance(e.stage, Compute):
        e = e.stage.body
    return e.dtype.is_int or (isinstance(e, Apply) and e.op == "cast" and _is_integer(e.args[0]))


def uses_of_inputs(program: Program, dims: Mapping[Var, int]) -> dict[Input, dict[Column, Uses]]:
    """For each input: the uses of all of it, and then those of each column that has more."""
    backward, dims = _Backward(Intervals(program, dims, {})), with_own_sizes(program, dims)
    for size in (size for size in program.sizes if not size.source.shape and not isinstance(size.source, Loop)):
        backward.to_stage(size.source, {Use.EXTENT: UNKNOWN, Use.SUBSCRIPT: Interval(0, dims[size.dim])})
    for stage in reversed(program.stages):
        backward.visit_stage(stage)
        if isinstance(stage, Loop):
            for source, columns in zip(stage.sources, uses_of_inputs(stage.body, dims).values()):
                for column, uses in columns.items():
                    backward.to_stage(source, uses, column if isinstance(source, Input) else None)
    found = {}
    for stage in program.inputs:
        whole = backward.stages[stage].pop(None, {})
        found[stage] = {None: whole} | {column: merged(whole, own) for column, own in backward.stages[stage].items()}
    return found
