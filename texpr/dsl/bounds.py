"""Bounds checking, which every stage goes through, whether a user, the library or the importer wrote it.

A subscript is proved in range; or a guard on the dims makes it so; or it is checked as the op runs.
"""

from collections.abc import Sequence
from dataclasses import replace

from texpr.dsl import trace
from texpr.dsl.proofs import Scope
from texpr.errors import OutOfRange
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Apply, Check, Const, Expr, Load, Reduce, Stage
from texpr.ir.index import Call, Index, Var
from texpr.ir.program import Compute, Program, compute, relinked, transform
from texpr.ir.text import Printer


def direction_of(x: Index, var: Var) -> int | None:
    """1 if `x` never falls as `var` grows, -1 if it never rises, otherwise None."""
    signs = set()
    for atom in x.atoms():
        if var in atom.free:
            scale, _ = x.split(atom)
            inner: int | None = 1
            if isinstance(atom, Call):
                moving, fixed = (atom.a, atom.b) if var in atom.a.free else (atom.b, atom.a)
                rises = atom.op in ("min", "max") or (atom.op == "//" and ix.nonneg(atom.b) and fixed is atom.b)
                inner = direction_of(moving, var) if rises and var not in fixed.free else None
            if inner is None or var in scale.free:
                return None
            signs.add(inner if trace.proves(scale) else -inner if trace.proves(-scale) else None)
    return signs.pop() if len(signs) == 1 else None


def _extreme(x: Index, sign: int) -> Index | None:
    """The exact largest (`sign` 1) or smallest value over a box of axes, if it is at a corner."""
    for var in sorted((var for var in x.free if not var.is_dim), key=lambda var: var.key):
        if var in x.free:
            direction = direction_of(x, var)
            if direction is None:
                return None
            x = ix.substitute(x, {var: var.size - 1 if direction == sign else 0})
    return x


def largest(x: Index) -> Index | None:
    """Returns the largest value of an index over its loops, if that is at a corner."""
    return _extreme(x, 1)


def checked(axes: Sequence[Var], body: Expr, speculates: bool) -> Expr:
    """Returns the body of a stage with every read made safe."""
    scope = Scope(tuple(axes))
    return body if not speculates and scope.is_safe(body) else BoundsChecker(scope, speculates).expr(body)


def rechecked(program: Program, place: str) -> Program:
    """Returns a program from outside with every read made safe. If they all are, that is the program itself."""
    with trace.tracing(program.name) as state, trace.at(place, None):
        state.guards, state.facts = {guard.condition: guard for guard in program.guards}, program.facts
        computed = (stage for stage in program.stages if isinstance(stage, Compute))
        doubtful = {stage for stage in computed if not Scope(stage.axes).is_safe(stage.body)}

        def rebuild(old: Stage, new: dict[Stage, Stage]) -> Stage:
            stage = relinked(old, new)
            if old in doubtful and isinstance(stage, Compute):
                return compute(stage.name, stage.axes, checked(stage.axes, stage.body, speculates=False), stage.narrow)
            return stage

        return replace(transform(program, rebuild), guards=tuple(state.guards.values())) if doubtful else program


class BoundsChecker(ex.Rewriter):
    """Makes every read of a formula safe. With `speculates`, a branch whose arms are both safe becomes a select."""

    def __init__(self, scope: Scope, speculates: bool) -> None:
        super().__init__()
        self.scope, self.axes, self.speculates = scope, scope.loops, speculates

    def _inner(self, scope: Scope) -> "BoundsChecker":
        inner = BoundsChecker(scope, self.speculates)
        inner.values, inner.done = self.values, dict(self.done)
        return inner

    def under(self, condition: Expr, holds: bool) -> "BoundsChecker":
        """Returns the checker for what is evaluated only where a condition holds, or only where it does not."""
        return self._inner(self.scope.given(condition, holds))

    def _may_speculate(self, arm: Expr) -> bool:
        facts, reads = trace.current().facts + self.scope.known, ex.loads(ex.substitute(arm, self.values))
        return all(not x.data and ix.in_range(x, n, facts) for r in reads for x, n in zip(r.subscripts, r.stage.shape))

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            at = [self.subscript(node.stage, axis, self.index(x)) for axis, x in enumerate(node.subscripts)]
            return ex.load(node.stage, at)
        if isinstance(node, Reduce):
            axes = self.bind(node.axes)
            return ex.reduce(node.combine, axes, self._inner(self.scope.within(axes)).expr(node.body), node.narrow)
        if isinstance(node, Apply) and node.op == "branch":
            condition, yes, no = self.expr(node.args[0]), *node.args[1:]
            if self.speculates and self._may_speculate(yes) and self._may_speculate(no):
                return ex.op("select", condition, self.expr(yes), self.expr(no))
            yes, no = self.under(condition, True).expr(yes), self.under(condition, False).expr(no)
            return ex.op("branch", condition, yes, no)
        return super().visit(node)

    def subscript(self, stage: Stage, axis: int, x: Index) -> Index:
        extent = stage.shape[axis]
        for divisor in self.scope.doubtful_divisors(x):
            self._require(ex.compare("lt", 0, divisor), f"a subscript of {stage.name} divides by {divisor}")
        if self.scope.in_range(x, extent):
            return x
        site = f"axis {axis} of {stage.name}"
        if not x.data and not self.scope.conditional and all(var.size.is_size for var in self.axes):
            low, high = _extreme(x, -1), _extreme(x, 1)
            if low is not None and high is not None:
                reach = f"is {low}" if low is high else f"runs from {low} to {high}"
                self._guard(low, high, extent, f"subscript {Printer().index(x)} {reach}, but {site} has size {extent}")
                return x
        fault = f"op {trace.current().op} ({trace.location()}): an index is out of range for {site}"
        return ex.index_of(ex.check(ex.value_of(x), extent, bool(x.data), fault))

    def _guard(self, low: Index, high: Index, extent: Index, reason: str) -> None:
        facts = trace.current().facts
        nonempty = facts + tuple(var.size - 1 for var in self.axes)
        if ix.nonneg(-low - 1, nonempty) or ix.nonneg(high - extent, nonempty):
            raise OutOfRange(reason)
        sides = [ex.compare("le", 0, low), ex.compare("le", high + 1, extent)]
        needed = [side for side, gap in zip(sides, (low, extent - 1 - high)) if not ix.nonneg(gap, nonempty)]
        self._require(ex.fold("and", [ex.TRUE, *needed]), reason)

    def _require(self, core: Expr, reason: str) -> None:
        """A read needs `core`, unless it is in an empty loop."""
        condition = core
        for size in dict.fromkeys(var.size for var in self.axes if var.size.is_size):
            if size.var is None or ex.substitute(core, {size.var: 0}) is not ex.TRUE:
                condition = ex.op("or", condition, ex.compare("eq", size, 0))
        trace.require(condition, reason, OutOfRange)


def _as_remainder(x: Index) -> Index:
    """Returns a remainder of data by a positive number in the form whose range the proofs can see."""
    value = ex.value_of(x)
    value = value.args[0] if isinstance(value, Apply) and value.op == "cast" and value.args[0].dtype.is_int else value
    if isinstance(value, Apply) and value.op == "mod" and isinstance(divisor := value.args[1], Const):
        if value.dtype.kind == "i" and divisor.value > 0:
            return ex.index_of(value.args[0]) % int(divisor.value)
    return x


class ScatterChecker:
    """Makes a scatter's formulas safe at every point, and its subscripts in range wherever its condition holds."""

    def __init__(self, axes: Sequence[Var], where: Expr) -> None:
        self.everywhere = Scope(tuple(axes))
        self.outer = BoundsChecker(self.everywhere, speculates=True)
        self.where = self.outer.expr(where)
        self.checker = self.outer if self.where is ex.TRUE else self.outer.under(self.where, True)

    def value(self, e: Expr) -> Expr:
        return self._guarded(self.checker.expr(e))

    def subscripts(self, target: Stage, places: Sequence[Index]) -> tuple[Index, ...]:
        at = [_as_remainder(self.checker.index(x)) for x in places]
        at = [self._checker_of(x, target.shape[axis]).subscript(target, axis, x) for axis, x in enumerate(at)]
        if self.where is ex.TRUE:
            return tuple(at)
        return tuple(ex.index_of(self._guarded(ex.value_of(x))) if x.data or any(x.calls()) else x for x in at)

    def _checker_of(self, x: Index, extent: Index) -> BoundsChecker:
        """An axis that the condition says nothing about is written whole, so its size is a matter for a guard."""
        is_whole = x.var in self.everywhere.loops and self.where.free.isdisjoint((*x.free, *extent.free))
        return self.outer if is_whole and ex.loads(self.where) else self.checker

    def _guarded(self, e: Expr) -> Expr:
        if self.where is ex.TRUE:
            return e
        divides = any(any(self.everywhere.doubtful_divisors(x)) for node in ex.walk(e) for x in node.indices())
        is_safe = not divides and not ex.contains(e, Check) and self.everywhere.is_safe(e)
        return e if is_safe else ex.op("branch", self.where, e, ex.const(0, e.dtype))
