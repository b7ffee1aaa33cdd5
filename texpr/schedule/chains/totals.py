"""Finds the running totals that give some formulas in one pass along an axis.

A term may depend on another total, which is not known until the pass ends, in two ways. A factor that is the same for
all terms is applied to the finished sum. And a weight `exp(x - r)` is taken against the maximum of `x` so far: the sum
is rescaled whenever that grows, and at the end it is multiplied by `exp(maximum - r)`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from texpr.ir import expr as ex
from texpr.ir.common import Sharer
from texpr.ir.contraction import loop_axes
from texpr.ir.dtypes import BOOL, F32, I32, DType
from texpr.ir.expr import Apply, Const, Expr, Load, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.text import Names
from texpr.schedule.chains.masks import Tests, all_of, conjuncts

_ZERO, _ONE, _LOWEST, _HIGHEST = (ex.const(value, F32) for value in (0, 1, -math.inf, math.inf))


@dataclass(frozen=True)
class Weight:
    """How the terms of a sum fall with their distance below a running maximum."""

    maximum: Load
    shift: Load  # what the terms are taken against: the maximum so far, or 0 while that is infinite
    function: str  # exp or exp2
    slope: float

    def of(self, gap: Expr) -> Expr:
        return ex.op(self.function, ex.op("mul", gap, ex.const(self.slope, F32)))

    def rescaling(self, old: Expr, new: Expr) -> Expr:
        """Returns the factor that takes a sum from one maximum to another, which may be the same infinity."""
        return ex.op("select", ex.op("eq", old, new), _ONE, self.of(ex.op("sub", old, new)))


@dataclass(frozen=True, eq=False)
class Total:
    """A reduction along the axis. Formulas read it as `result`, whose stage stands for the tile that will hold it."""

    combine: str
    term: Expr
    result: Load
    column: Var | None = None  # its own axis, if each row has many results
    weight: Weight | None = None
    narrow: DType | None = None  # as in `Reduce`
    exposure: Tests | None = None  # if it only tells whether these tests pass anywhere in a row


class _NeedsAnotherPass(Exception):
    pass


@dataclass(frozen=True)
class _Term:
    """The sum of a formula is `finish` of the sum of `streamed`, in a row where the `tests` pass for some term."""

    streamed: Expr
    finish: tuple[Callable[[Expr], Expr], ...] = ()
    weight: Weight | None = None
    tests: Tests = ()
    is_share: bool = False  # whether its weight is taken against just its own maximum
    masked_by: Tests = ()  # the tests outside which the weight is 0 already


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Const) and e.value == 0


def _unmasked(term: Expr) -> tuple[Expr, Tests] | None:
    """Returns the value and the tests of a term that is -inf where they fail."""
    if not isinstance(term, Apply) or term.op != "select" or _LOWEST not in term.args[1:]:
        return None
    holds = term.args[2] is _LOWEST
    return term.args[1 if holds else 2], tuple(conjuncts(term.args[0], holds))


class _Finder(Sharer):
    """Replaces each reduction along the axis by a formula of totals."""

    def __init__(self, parallel: Sequence[Var], outer: Sequence[Var], axis: Var, exact: bool) -> None:
        super().__init__()
        self.parallel, self.outer, self.axis, self.exact = parallel, outer, axis, exact
        self.columns: frozenset[Var] = frozenset()
        self.totals: dict[tuple[object, ...], Total] = {}
        self.shifts: dict[Load, Load] = {}
        self.late: set[Stage] = set()
        self.shares: dict[Expr, tuple[_Term, Expr]] = {}  # finished sums that are their totals, unless they are NaN
        self.normalisers: dict[Expr, _Term] = {}  # those among them of the weights alone
        self.names, self.name = Names(), ""

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op == "div":
            return self._quotient(*map(self.expr, node.args))
        if not isinstance(node, Reduce) or not is_along(node, self.axis.size, {*self.outer, *self.columns}):
            return super().visit(node)
        self.values[node.axes[0]] = self.axis
        term = self.expr(node.body)
        if node.combine == "sum" and node.dtype is F32:
            return self._sum(term, node.narrow)
        if self._is_late(term):
            raise _NeedsAnotherPass
        if node.dtype is BOOL:
            is_any = node.combine == "max"
            number = ex.op("select", term, *((_ONE, _LOWEST) if is_any else (_HIGHEST, _ZERO)))
            return ex.op("lt", _ZERO, self._total(node.combine, number))
        return self._total(node.combine, term)

    def _quotient(self, value: Expr, divisor: Expr) -> Expr:
        """A sum of weights lies from 1 to their number, so one reciprocal can serve all the results of a row."""
        if (whole := self.normalisers.get(divisor)) is None:
            return ex.op("div", value, divisor)
        part, raw = self.shares.get(value, (None, value))
        # Where the maximum is not finite the divisor is NaN or 0, so the quotient is NaN without the other's help.
        value = raw if part is not None and part.weight == whole.weight and part.tests == whole.tests else value
        if self.exact or self.columns.isdisjoint(value.free):
            return ex.op("div", value, divisor)
        return ex.op("mul", value, ex.op("div", _ONE, divisor))

    def _placeholder(self, word: str, dtype: DType, axes: Sequence[Var]) -> Load:
        stage = Stage(self.names.fresh(f"{self.name}.{word}"), dtype, tuple(axis.size for axis in axes))
        return ex.load(stage, axes)

    def _total(
        self,
        combine: str,
        term: Expr,
        weight: Weight | None = None,
        narrow: DType | None = None,
        exposure: Tests | None = None,
    ) -> Load:
        if (combine, term) not in self.totals:
            columns = list(self.columns & term.free)
            if len(columns) > (combine == "sum") or term.dtype not in (F32, I32):
                raise _NeedsAnotherPass
            word = "live" if exposure else "sums" if columns else combine
            result = self._placeholder(word, term.dtype, [*self.parallel, *columns])
            column = columns[0] if columns else None
            self.totals[combine, term] = Total(combine, term, result, column, weight, narrow, exposure)
            self.late.add(result.stage)
        return self.totals[combine, term].result

    def _is_late(self, e: Expr) -> bool:
        return any(read.stage in self.late for read in ex.loads(e))

    def _sum(self, term: Expr, narrow: DType | None) -> Expr:
        found = self._streamed(term, (), narrow)
        raw = self._total("sum", found.streamed, found.weight, narrow)
        total: Expr = raw
        for finish in found.finish:
            total = finish(total)
        if found.finish:  # a factor may be NaN, and an empty sum is 0 all the same
            is_exposed = ex.compare("lt", 0, self.axis.size)
            if found.tests:
                mark = ex.op("select", all_of(found.tests), _ONE, _LOWEST)
                is_exposed = ex.op("lt", _ZERO, self._total("max", mark, exposure=found.tests))
            total = ex.op("select", is_exposed, total, _ZERO)
        if found.is_share and len(found.finish) == 1:
            self.shares[total] = found, raw
            self.normalisers |= {total: found} if is_weight(found.streamed) else {}
        return total

    def _streamed(self, e: Expr, passed: Tests, narrow: DType | None) -> _Term:
        """`e` is evaluated where the `passed` tests do."""
        if not self._is_late(e):
            return _Term(e)
        if self.axis not in e.free:
            return _Term(_ONE, (lambda total: ex.op("mul", total, e),))
        if not isinstance(e, Apply):
            raise _NeedsAnotherPass
        if e.op in ("exp", "exp2"):
            return self._weight(e, passed)
        if e.op == "select" and any(map(_is_zero, e.args[1:])):
            return self._chosen(e, passed, narrow)
        first = self._streamed(e.args[0], passed, narrow)
        if e.op == "cast" and {e.dtype, e.args[0].dtype} == {F32, narrow} and first.weight is not None:
            return replace(first, streamed=ex.cast(first.streamed, e.dtype))  # only the place of a rounding changes
        if e.op == "neg":
            return replace(first, streamed=ex.op("neg", first.streamed))
        if e.op == "div" and self.axis not in e.args[1].free:
            return replace(first, finish=(*first.finish, lambda total: self._quotient(total, e.args[1])))
        if e.op != "mul":
            raise _NeedsAnotherPass
        second = self._streamed(e.args[1], passed, narrow)
        if first.weight and second.weight:
            raise _NeedsAnotherPass
        return _Term(
            ex.op("mul", first.streamed, second.streamed),
            first.finish + second.finish,
            first.weight or second.weight,
            first.tests + second.tests,
            first.is_share or second.is_share,
        )

    def _chosen(self, e: Apply, passed: Tests, narrow: DType | None) -> _Term:
        """Takes a term that is 0 on one side of a condition."""
        holds = _is_zero(e.args[2])
        condition, value = self._for_whole_rows(e.args[0], passed), e.args[1 if holds else 2]
        tests = tuple(conjuncts(condition, holds))
        if self._is_late(condition):
            if self.axis in condition.free:
                raise _NeedsAnotherPass
            found = self._streamed(value, passed, narrow)
            return replace(found, finish=(*found.finish, lambda total: ex.op("select", all_of(tests), total, _ZERO)))
        found = self._streamed(value, passed + tests, narrow)
        needed = all_of(test for test in tests if test not in found.masked_by)
        streamed = ex.op("select", needed, found.streamed, ex.const(0, e.dtype))
        return replace(found, streamed=streamed, tests=tuple(dict.fromkeys(tests + found.tests)))

    def _for_whole_rows(self, condition: Expr, passed: Tests) -> Expr:
        """A weight over the sum of all weights is NaN just where that sum is, so a test for that need not wait."""
        if not isinstance(condition, Apply) or condition.op not in ("eq", "ne", "not"):
            return condition
        if condition.op == "not":
            return ex.op("not", self._for_whole_rows(condition.args[0], passed))
        share = condition.args[0]
        if share is condition.args[1] and isinstance(share, Apply) and share.op == "div":
            weight, whole = share.args
            if (
                whole in self.normalisers
                and self._streamed(weight, passed, None).streamed is self.normalisers[whole].streamed
            ):
                return ex.op(condition.op, whole, whole)
        return condition

    def _weight(self, e: Apply, passed: Tests) -> _Term:
        value, slope = e.args[0], 1.0
        while self._is_late(value):
            if not isinstance(value, Apply) or value.op not in ("add", "sub", "mul"):
                raise _NeedsAnotherPass
            is_mirrored = value.op != "sub" and self.axis in value.args[1].free
            op, (value, other) = value.op, value.args[::-1] if is_mirrored else value.args
            if self.axis in other.free or (op == "mul" and not (isinstance(other, Const) and other.value > 0)):
                raise _NeedsAnotherPass
            slope *= other.value if op == "mul" and isinstance(other, Const) else 1
        maximum, masked_by = self._maximum_of(value, passed)
        top = maximum.result
        if top not in self.shifts:
            self.shifts[top] = self._placeholder("shift", F32, self.parallel)
        weight = Weight(top, self.shifts[top], e.op, slope)
        gap = ex.replace(e.args[0], {value: top})
        is_share = gap is ex.op("sub", top, top)
        factor = ex.op("add", gap, _ONE) if is_share else ex.op(e.op, gap)
        streamed = weight.of(ex.op("sub", maximum.term, weight.shift))
        return _Term(streamed, (lambda total: ex.op("mul", total, factor),), weight, (), is_share, masked_by)

    def _maximum_of(self, value: Expr, passed: Tests) -> tuple[Total, Tests]:
        """Returns the maximum that takes in `value` wherever the `passed` tests do, and those that its terms have."""
        for total in self.totals.values():
            term, tests = total.term, Tests()
            while term is not value and (inner := _unmasked(term)) is not None:
                term, tests = inner[0], (*tests, *inner[1])
            if total.combine == "max" and term is value and set(tests) <= set(passed):
                return total, tests
        raise _NeedsAnotherPass


def is_weight(e: Expr) -> bool:
    return isinstance(e, Apply) and e.op in ("exp", "exp2")


def is_along(total: Reduce, length: Index, outer: set[Var]) -> bool:
    """Returns whether a reduction has `length` terms, and varies with no axes but the `outer` ones."""
    is_plain = total.combine in ("sum", "max", "min") and len(total.axes) == 1
    return is_plain and total.axes[0].size is length and loop_axes(total) <= outer


def in_one_pass(
    formulas: Sequence[tuple[str, Expr]], parallel: Sequence[Var], outer: Sequence[Var], axis: Var, exact: bool = True
) -> tuple[list[Total], list[Expr]] | None:
    """Returns the totals in the order that a slab updates them, and each named formula in terms of them.

    The `outer` variables are the `parallel` axes and any that follow from them. The result is None if some term
    cannot be evaluated before a total is finished.
    """
    finder, results = _Finder(parallel, outer, axis, exact), []
    try:
        for finder.name, formula in formulas:
            finder.columns = loop_axes(formula).difference(outer)
            results.append(finder.expr(formula))
    except _NeedsAnotherPass:
        return None
    totals = list(finder.totals.values())
    products = [node for total in totals for node in ex.walk(total.term) if isinstance(node, Reduce)]
    has_columns = any(not loop_axes(node).issubset([*outer, axis]) for node in products)
    return None if has_columns or not totals else (totals, results)
