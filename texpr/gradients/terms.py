"""The terms that a gradient is a sum of, and how they are summed, merged and stored.

A term has a value at each point of some loops at which some tests hold. The tests come from `where` and from the
extents of ragged loops. They stay apart from the value for as long as they can, so that the derivative of a branch that
was not chosen is never multiplied by 0: if it is infinite, that would give NaN. Once a test is folded into a sum, the
sum becomes the term's *gate*, and a NaN is replaced wherever the gate is 0.
"""

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from texpr.dsl.bounds import checked
from texpr.dsl.proofs import Scope
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import loop_axes
from texpr.ir.dtypes import BOOL, U8, DType
from texpr.ir.expr import Apply, Check, Const, Expr, Load, Reduce
from texpr.ir.index import Index, IndexLike, Var
from texpr.ir.program import Compute, compute

Step = Var | Expr  # a loop or a test. Each may need those before it to be safe to evaluate


@dataclass(frozen=True)
class Term:
    steps: tuple[Step, ...]
    value: Expr
    gate: Expr | None = None
    narrow: DType | None = None  # as in the `Reduce` that it comes from

    @property
    def loops(self) -> list[Var]:
        return loops_of(self.steps)

    @property
    def tests(self) -> list[Expr]:
        return [step for step in self.steps if isinstance(step, Expr)]

    @property
    def is_box(self) -> bool:
        """Whether the dims alone decide the extents of its loops."""
        return all(loop.size.is_size for loop in self.loops)

    @property
    def is_masked(self) -> bool:
        return bool(self.tests) or self.gate is not None

    @property
    def gated(self) -> Expr:
        """Its value, with 0 for a NaN that comes only from multiplying a closed gate."""
        if self.gate is None or _is_multiple(self.value, self.gate):
            return self.value
        is_closed = ex.op("eq", self.gate, zero(self.gate))
        return ex.op(
            "select", ex.op("and", is_closed, ex.op("ne", self.value, self.value)), zero(self.value), self.value
        )

    @property
    def dense(self) -> Expr:
        """Its value at every point of its loops."""
        is_masked_already = set(self.tests).issubset(_tested(self.value)) and is_safe(self.value, self.loops)
        return self.value if self.tests and is_masked_already else guarded(self.tests, self.gated)

    def under(self, condition: Expr, holds: bool = True) -> "Term":
        return replace(
            self, steps=(*self.steps, *(test for test in conjuncts(condition, holds) if test not in self.steps))
        )

    def substituted(self, values: dict[Var, IndexLike], steps: Sequence[Step]) -> "Term":
        """Returns it over other steps, with values for some loops. A loop whose extent changes is replaced too."""
        new: list[Step] = []
        for step in steps:
            if isinstance(step, Expr):
                new += [test for test in conjuncts(ex.substitute(step, values)) if test not in new]
            elif (size := ex.substitute_index(step.size, values)) is step.size:
                new.append(step)
            else:
                new.append(fresh := Var(step.name, size))
                values |= {var: ex.substitute_index(ix.index(x), {step: fresh}) for var, x in values.items()}
                values[step] = fresh
        gate = self.gate and ex.substitute(self.gate, values)
        value = gate if gate is not None and self.gate is self.value else ex.substitute(self.value, values)
        return Term(tuple(new), value, gate, self.narrow)


def zero(like: Expr) -> Expr:
    return ex.const(0, like.dtype)


def loops_of(steps: Sequence[Step]) -> list[Var]:
    return [step for step in steps if isinstance(step, Var)]


def point_of(axes: Sequence[Var]) -> list[Index]:
    return [ix.ZERO if axis.size is ix.ONE else ix.index(axis) for axis in axes]


def conjuncts(condition: Expr, holds: bool = True) -> list[Expr]:
    """Returns the tests that all pass exactly where a condition holds, or where it does not."""
    if isinstance(condition, Apply) and condition.op == "not":
        return conjuncts(condition.args[0], not holds)
    if isinstance(condition, Apply) and condition.op == ("and" if holds else "or"):
        return [test for side in condition.args for test in conjuncts(side, holds)]
    return [test for test in [condition if holds else ex.op("not", condition)] if test is not ex.TRUE]


def _is_multiple(value: Expr, of: Expr) -> bool:
    while value is not of and isinstance(value, Apply):
        is_scaled = value.op in ("mul", "div") and isinstance(value.args[1], Const)
        if not is_scaled and value.op not in ("neg", "cast"):
            break
        value = value.args[0]
    return value is of


def _tested(value: Expr) -> list[Expr]:
    """Returns the tests that a stage has applied already, if a value is one of its elements."""
    found: list[Expr] = []
    if isinstance(value, Load) and isinstance(value.stage, Compute):
        body, at = value.stage.body, dict(zip(value.stage.axes, value.subscripts))
        while isinstance(body, Apply) and body.op in ("select", "branch") and body.args[2] is zero(body):
            found, body = found + conjuncts(ex.substitute(body.args[0], at)), body.args[1]
    return found


def guarded(tests: Sequence[Expr], value: Expr) -> Expr:
    """Returns a formula that is 0 where a test fails, and evaluates nothing after that test."""
    runs: list[Expr] = []
    for test in tests:
        if runs and not ex.contains(test, Load) and not ex.contains(test, Check):
            runs[-1] = ex.op("and", runs[-1], test)
        else:
            runs.append(test)
    for test in reversed(runs):
        value = ex.op("branch", test, value, zero(value))
    return value


def scope_of(steps: Sequence[Step]) -> Scope:
    scope = Scope(tuple(loops_of(steps)))
    for test in (step for step in steps if isinstance(step, Expr)):
        scope = scope.given(test, True)
    return scope


def is_safe(e: Expr, steps: Sequence[Step]) -> bool:
    """Returns whether a formula is sure not to fault or to read out of range within some steps."""
    return not ex.contains(e, Check) and scope_of(steps).is_safe(e)


def reduced(combine: str, steps: Sequence[Step], value: Expr, narrow: DType | None = None) -> Expr:
    """Reduces a value over some steps. It counts as 0 where a test fails."""
    tests: list[Expr] = []
    for step in reversed(steps):
        if isinstance(step, Expr):
            tests.insert(0, step)
        else:
            fresh = Var(step.name, step.size)
            value, tests = ex.reduce(combine, [fresh], ex.substitute(guarded(tests, value), {step: fresh}), narrow), []
    return guarded(tests, value)


def _runs_at_all(steps: Sequence[Step]) -> Expr:
    """Returns whether the loops of some steps have a point at which the tests hold."""
    loops = loops_of(steps)
    if len(loops) == len(steps) and all(loop.size.free.isdisjoint(loops) for loop in loops):
        return ex.fold("and", [ex.compare("lt", 0, loop.size) for loop in loops])
    return ex.cast(reduced("max", steps, ex.const(1, U8)), BOOL)


def summed_to(term: Term, kept: Collection[Var], later: Sequence[Expr] = ()) -> Term:
    """Sums a term over its loops but the `kept` ones. What is evaluated `later` stays safe in the steps that remain."""
    needed = set(kept)
    for loop in reversed(term.loops):
        needed |= loop.size.free if loop in needed else set()
    if not (dropped := {loop for loop in term.loops if loop not in needed}):
        return term
    if single := {loop for loop in dropped if loop.size is ix.ONE}:
        term = term.substituted(dict.fromkeys(single, 0), [step for step in term.steps if step not in single])
        return summed_to(term, kept, later)
    outer: list[Step] = []
    inner: list[Step] = []
    for step in term.steps:
        part = step if isinstance(step, Expr) else ex.value_of(step.size)
        is_loose = step not in dropped and dropped.isdisjoint(part.free)
        if is_loose and inner and not is_safe(part, outer):
            if isinstance(step, Var):  # its extent is safe only where the steps so far run
                outer += [test for test in conjuncts(_runs_at_all(inner)) if test not in outer]
            else:
                is_loose = False
        (outer if is_loose else inner).append(step)
    if not all(is_safe(e, outer) for e in later):
        outer += [test for test in conjuncts(_runs_at_all(inner)) if test not in outer]
    value = _sum(term, outer, inner)
    is_sparse = term.gate is not None or any(isinstance(step, Expr) or not step.size.is_size for step in inner)
    return Term(tuple(outer), value, value if is_sparse else None)


def _sum(term: Term, outer: Sequence[Step], inner: Sequence[Step]) -> Expr:
    """Returns the sum of a term over the inner steps, in a form in which a product is still a contraction."""
    loops, factors = loops_of(inner), ex.factors(term.value)
    moving = [factor for factor in factors if not factor.free.isdisjoint(loops)]
    is_product = contraction.vary_differently(moving)
    if is_product and (masked := _masked_factors(term, outer, inner)) is not None:
        inner, value = loops, masked
    else:
        value = term.gated
    if len(inner) > len(loops) or not all(loop.size.is_size for loop in loops) or term.gate is not None:
        return reduced("sum", inner, value, term.narrow)
    value, outside = _without_invariants(value, loops, outer)
    total = reduced("sum", loops, value, term.narrow)
    for name, factor in reversed(outside):
        total = ex.op(name, total, factor)
    return ex.op("select", _runs_at_all(loops), total, zero(total)) if outside else total


def _masked_factors(term: Term, outer: Sequence[Step], inner: Sequence[Step]) -> Expr | None:
    """Puts each inner test on the factors that vary with all that it does. Returns None if that is not safe."""
    everywhere, tests = [*outer, *loops_of(inner)], [step for step in inner if isinstance(step, Expr)]
    if not tests:
        return term.value
    factors = ex.factors(term.value)
    fitting = [[test for test in tests if loop_axes(test) <= loop_axes(factor)] for factor in factors]
    if set().union(*fitting) != set(tests):
        return None
    lacking = ([test for test in own if test not in _tested(factor)] for own, factor in zip(fitting, factors))
    product = ex.fold("mul", map(guarded, lacking, factors))
    extents = [ex.value_of(loop.size) for loop in loops_of(inner)]
    return product if all(is_safe(e, everywhere) for e in (product, *extents)) else None


def _without_invariants(
    value: Expr, loops: Sequence[Var], outer: Sequence[Step]
) -> tuple[Expr, list[tuple[str, Expr]]]:
    """Takes the scales and divisors that no loop changes off a value. Returns them with their primitives."""
    outside: list[tuple[str, Expr]] = []
    factor: Expr
    while isinstance(value, Apply) and value.op in ("mul", "div", "neg"):
        if value.op == "neg":
            rest, name, factor = value.args[0], "mul", ex.const(-1, value.dtype)
        elif value.op == "mul" and not value.args[1].free.isdisjoint(loops):
            rest, name, factor = value.args[1], "mul", value.args[0]
        else:
            rest, name, factor = value.args[0], value.op, value.args[1]
        if not factor.free.isdisjoint(loops) or not is_safe(factor, outer):
            break
        outside.append((name, factor))
        value = rest
    return value, outside


def merged(terms: Sequence[Term]) -> Term:
    """Adds up terms over the same loops. The tests that they all have remain tests."""
    first, *others = terms
    if not others:
        return first
    steps = tuple(step for step in first.steps if all(step in other.steps for other in others))
    own = [[test for test in term.tests if test not in steps] for term in terms]
    counts = collections.Counter(guarded(tests, term.gated) for tests, term in zip(own, terms))
    value = ex.fold("add", [ex.op("mul", part, ex.const(count, part.dtype)) for part, count in counts.items()])
    alone = {tuple(tests) for tests, term in zip(own, terms) if term.gate is None}
    is_dense = () in alone or any(len(tests) == 1 and tuple(conjuncts(tests[0], False)) in alone for tests in alone)
    return Term(steps, value, None if is_dense else value, first.narrow)


def stage_of(name: str, axes: Sequence[Var], body: Expr, narrow: DType | None = None) -> Compute:
    """Returns a stage with axes of its own, in which every read is safe."""
    fresh = ex.Rewriter()
    own = fresh.bind(axes)
    return compute(name, own, checked(own, fresh.expr(body), speculates=True), narrow)


def stored(
    name: str, term: Term, narrow: DType | None = None, order: Sequence[Var] | None = None, masks: bool = False
) -> Term:
    """Returns a term that reads its value from a stage, so that all who use it share the work.

    The term keeps its tests, so the stage applies them only if it `masks`, or would not be safe without them.
    """
    is_lazy = not term.tests or (not masks and is_safe(term.gated, term.loops))
    value = term.gated if is_lazy else term.dense
    plain = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
    if not term.is_box or isinstance(plain, Load | Const):
        return term
    axes = term.loops if order is None else order
    read = ex.load(stage_of(name, axes, value, narrow), point_of(axes))
    return replace(term, value=read, gate=None if term.gate is None else read)


def has_reduction(term: Term) -> bool:
    return ex.contains(term.value, Reduce)
