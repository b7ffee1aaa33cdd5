"""Finds the tests outside which a term of a reduction is neutral, and solves them for a range of the reduced axis."""

import functools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I32, I64
from texpr.ir.expr import Apply, Const, Expr, IndexValue
from texpr.ir.index import Call, Index, Var

Tests = tuple[Expr, ...]
_Outside = dict[float, Tests]  # for some values, the tests such that a formula has that value if any of them fails
_FAR = 1 << 59  # no index is this large, and sums of a few such numbers do not overflow
UNBOUNDED = ix.index(_FAR)  # the length of an axis whose extent only data limits


def conjuncts(condition: Expr, holds: bool = True) -> list[Expr]:
    """Returns the tests that must all pass for a condition to hold, or for it not to."""
    if isinstance(condition, Apply) and condition.op == "not":
        return conjuncts(condition.args[0], not holds)
    if isinstance(condition, Apply) and condition.op == ("and" if holds else "or"):
        return [part for arg in condition.args for part in conjuncts(arg, holds)]
    return [condition if holds else ex.op("not", condition)]


def all_of(tests: Iterable[Expr]) -> Expr:
    return ex.fold("and", [ex.TRUE, *tests])


def passing(tests: Iterable[Expr]) -> dict[Expr, Expr]:
    """Returns the replacements that simplify a formula where these tests are known to pass."""
    is_negated = (isinstance(test, Apply) and test.op == "not" for test in tests)
    return {t.operands()[0] if no else t: ex.const(not no, BOOL) for t, no in zip(tests, is_negated)}


def _joined(*lists: Iterable[Expr]) -> Tests:
    return tuple(dict.fromkeys(test for tests in lists for test in tests))


def common(first: Tests, second: Tests) -> Tests:
    return tuple(test for test in first if test in second)


def _keeps_sign(op: str, factor: Expr) -> bool:
    """Returns whether an infinity stays itself when it is multiplied or divided by a root of a size."""
    if not isinstance(factor, Apply) or (op, factor.op) not in (("mul", "rsqrt"), ("div", "sqrt")):
        return False
    root = factor.args[0]
    size = ex.plain_index(root.args[0]) if isinstance(root, Apply) and root.op == "cast" else None
    return size is not None and ix.nonneg(size)


def _of_choice(node: Apply, known: dict[Expr, _Outside]) -> _Outside:
    condition, yes, no = node.args
    found = {value: common(tests, known[no][value]) for value, tests in known[yes].items() if value in known[no]}
    for arm, other, holds in ((no, yes, True), (yes, no, False)):
        if isinstance(arm, Const):
            found[arm.value] = _joined(conjuncts(condition, holds), known[other].get(arm.value, ()))
    return found


def _of_operation(node: Apply, known: dict[Expr, _Outside], finite: Container[Expr]) -> _Outside:
    a, b = node.args[0], node.args[-1]
    if node.op in ("select", "branch"):
        return _of_choice(node, known)
    if node.op == "cast" and a.dtype is BOOL:
        return {**known[a], 0: _joined(conjuncts(a))}
    found: _Outside = {}
    if len(varying := {arg for arg in node.args if not isinstance(arg, Const)}) == 1:
        (arg,) = varying
        for value, tests in known[arg].items():
            result = ex.replace(node, {arg: ex.const(value, arg.dtype)})
            found |= {result.value: tests} if isinstance(result, Const) and not math.isnan(result.value) else {}
    if node.op == "mul" and (0 in known[a] or 0 in known[b]):  # a skipped term may drop the NaN of 0 times NaN
        found[0] = _joined(known[a].get(0, ()), known[b].get(0, ()))
    if node.op in ("add", "sub") and 0 in known[a] and 0 in known[b]:
        found[0] = common(known[a][0], known[b][0])
    if -math.inf in known[a] and ((node.op == "sub" and b in finite) or _keeps_sign(node.op, b)):
        found[-math.inf] = known[a][-math.inf]
    return found


def live_tests(term: Expr, neutral: float, finite: Container[Expr]) -> Tests:
    """Returns tests such that `term` is `neutral` wherever one of them fails. The `finite` values are no infinity."""
    known: dict[Expr, _Outside] = {}
    for node in ex.walk(term):
        known[node] = _of_operation(node, known, finite) if isinstance(node, Apply) else {}
    return known[term].get(neutral, ())


def earlier(a: Index, b: Index) -> Index:
    """Returns the lesser of two ends."""
    return b if a is UNBOUNDED else a if b is UNBOUNDED else ix.minimum(a, b)


@dataclass(frozen=True)
class Range:
    """The terms from `begin` up to `end`. A test fails for all others, and passes for these if the range is `exact`."""

    begin: Index
    end: Index
    exact: bool = True

    def __and__(self, other: "Range") -> "Range":
        return Range(ix.maximum(self.begin, other.begin), earlier(self.end, other.end), self.exact and other.exact)

    def __or__(self, other: "Range") -> "Range":
        return Range(ix.minimum(self.begin, other.begin), ix.maximum(self.end, other.end), exact=False)


class _Solver:
    def __init__(self, axis: Var) -> None:
        self.axis, self.whole = axis, Range(ix.ZERO, axis.size)
        self.headroom: list[Index] = []  # all are at least 0 unless some arithmetic on the axis wraps

    def index(self, e: Expr) -> Index | None:
        """Returns an integer as it would be if no arithmetic on the axis wrapped."""
        if isinstance(e, IndexValue) or self.axis not in e.free:
            x = ex.index_of(e)
            is_wide = bool(x.data) and not isinstance(e, IndexValue) and unwidened_integer(e).dtype.size == 8
            return ix.minimum(ix.maximum(x, -2 * _FAR), 2 * _FAR) if is_wide else x
        if not isinstance(e, Apply) or e.op not in ("cast", "add", "sub"):
            return None
        a, b = self.index(e.args[0]), self.index(e.args[-1])
        if a is None or b is None or not {e.dtype, e.args[0].dtype} <= {I32, I64}:
            return None
        x = a if e.op == "cast" else a + b if e.op == "add" else a - b
        if x.stride(self.axis) is None:
            return None
        ends = [ix.substitute(x, {self.axis: at}) for at in (ix.ZERO, self.axis.size)]
        self.headroom += [min(int(e.dtype.highest), _FAR) + sign * end for end in ends for sign in (1, -1)]
        return x

    def at_least_zero(self, gap: Index) -> Range | None:
        atoms = [atom for atom in gap.atoms() if self.axis in atom.free]
        slope, rest = gap.split(atoms[0]) if len(atoms) == 1 else (ix.ZERO, gap)
        if not slope.const:
            return None
        edge, atom = -(rest // slope) if slope.const > 0 else rest // -slope + 1, atoms[0]
        if atom is self.axis:
            return self.whole & (Range(edge, self.axis.size) if slope.const > 0 else Range(ix.ZERO, edge))
        if not isinstance(atom, Call) or atom.op != "//" or not atom.b.is_size or not ix.nonneg(atom.b):
            return None
        beyond = atom.a - edge * atom.b
        return self.at_least_zero(beyond if slope.const > 0 else -beyond - 1)

    def compared(self, a: Expr, b: Expr, is_strict: bool) -> Range | None:
        if isinstance(a, Apply) and a.op == "abs" and isinstance(a.args[0], IndexValue):
            sides = [self.compared(side, b, is_strict) for side in (a.args[0], ex.op("neg", a.args[0]))]
            return sides[0] and sides[1] and sides[0] & sides[1]
        low, high = self.index(a), self.index(b)
        return None if low is None or high is None else self.at_least_zero(high - low - is_strict)

    def solved(self, test: Expr, holds: bool = True) -> Range | None:
        if not isinstance(test, Apply) or self.axis not in test.free:
            return None
        a, b = test.args[0], test.args[-1]
        if test.op == "not":
            return self.solved(a, not holds)
        if test.op in ("and", "or"):
            first, second = self.solved(a, holds), self.solved(b, holds)
            if (test.op == "or") == holds:
                return first and second and first | second
            unknown = Range(ix.ZERO, self.axis.size, exact=False)
            return (first or second) and (first or unknown) & (second or unknown)
        if a.dtype.kind != "i" and not (a.dtype.kind == "u" and a.dtype.size < 8):
            return None
        if test.op in ("lt", "le"):
            return self.compared(a, b, test.op == "lt") if holds else self.compared(b, a, test.op == "le")
        if test.op == ("eq" if holds else "ne"):
            below, above = self.compared(a, b, False), self.compared(b, a, False)
            return below and above and below & above
        return None


def unwidened_integer(e: Expr) -> Expr:
    """Returns an i64 as the integer that it was cast from, if it was."""
    is_widened = isinstance(e, Apply) and e.op == "cast" and e.dtype is I64 and e.args[0].dtype.is_int
    return e.operands()[0] if is_widened and e.operands()[0].dtype.size < 8 else e


def solved(test: Expr, axis: Var) -> Range | None:
    """Returns the range of the axis in which a test can pass, or None if no formula for that is found."""
    solver = _Solver(axis)
    found = solver.solved(test)
    if found is None or not solver.headroom:
        return found
    is_sound = ix.minimum(ix.maximum(functools.reduce(ix.minimum, solver.headroom) + 1, 0), 1)
    return found | Range(is_sound * axis.size, (1 - is_sound) * axis.size)
