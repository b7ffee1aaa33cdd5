"""Range inference and bounds checking for formulas that users write.

A subscript is proved in range; or a guard on the dims makes it so; or it is checked as the op runs.
"""

from collections.abc import Sequence

from texpr.dsl import trace
from texpr.errors import InvalidValue, OutOfRange
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Check, Expr, Load, Op, Reduce, Stage
from texpr.ir.index import Call, Data, Facts, Index, Var
from texpr.ir.text import Printer


def infer_extent(axis: Var, formulas: Sequence[Expr], keyword: str) -> Index:
    """The size of the axes that `axis` subscripts bare, which must all agree."""
    uses = [
        (read.stage, position)
        for formula in formulas
        for read in ex.loads(formula)
        for position, subscript in enumerate(read.subscripts)
        if subscript.var is axis
    ]
    if not uses:
        raise InvalidValue(f"cannot infer the range of {axis}, which is never a bare subscript; give {keyword}")
    (first, at), *others = uses
    extent = first.shape[at]
    for stage, position in others:
        extent = trace.require_equal(
            extent,
            stage.shape[position],
            f"index {axis} runs over axis {at} of {first.name}, of size {first.shape[at]}, "
            f"and over axis {position} of {stage.name}, of size {stage.shape[position]}",
        )
    return extent


def _direction(x: Index, var: Var) -> int | None:
    """1 if `x` never falls as `var` grows, -1 if it never rises, otherwise None."""
    signs = set()
    for atom in x.atoms():
        if var in atom.free:
            scale, _ = x.split(atom)
            inner: int | None = 1
            if isinstance(atom, Call):
                moving, fixed = (atom.a, atom.b) if var in atom.a.free else (atom.b, atom.a)
                rises = atom.op in ("min", "max") or (atom.op == "//" and ix.nonneg(atom.b) and fixed is atom.b)
                inner = _direction(moving, var) if rises and var not in fixed.free else None
            if inner is None or var in scale.free:
                return None
            signs.add(inner if trace.proves(scale) else -inner if trace.proves(-scale) else None)
    return signs.pop() if len(signs) == 1 else None


def _extreme(x: Index, sign: int) -> Index | None:
    """The exact largest (`sign` 1) or smallest value over a box of axes, if it is at a corner."""
    for var in sorted((var for var in x.free if not var.is_dim), key=lambda var: var.key):
        if var in x.free:
            direction = _direction(x, var)
            if direction is None:
                return None
            x = ix.substitute(x, {var: var.size - 1 if direction == sign else 0})
    return x


class BoundsChecker(ex.Rewriter):
    """Makes every read of a formula safe. `conditional` says that a `where` may skip the read."""

    def __init__(self, axes: Sequence[Var], known: Facts = (), conditional: bool = False) -> None:
        super().__init__()
        self.axes, self.known, self.conditional = tuple(axes), known, conditional

    def _inner(self, axes: Sequence[Var] = (), known: Facts = (), conditional: bool = False) -> "BoundsChecker":
        inner = BoundsChecker((*self.axes, *axes), self.known + known, self.conditional or conditional)
        inner.values, inner.done = self.values, dict(self.done)
        return inner

    def _proved(self, x: Index, extent: Index) -> bool:
        return not x.data and ix.in_range(x, extent, trace.current().facts + self.known)

    def _is_safe(self, e: Expr) -> bool:
        return all(self._proved(x, n) for read in ex.loads(e) for x, n in zip(read.subscripts, read.stage.shape))

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            at = [self.subscript(node.stage, axis, self.index(x)) for axis, x in enumerate(node.subscripts)]
            return ex.load(node.stage, at)
        if isinstance(node, Reduce):
            axes = self.bind(node.axes)
            return ex.reduce(node.combine, axes, self._inner(axes).expr(node.body), node.narrow)
        if isinstance(node, Op) and node.op == "branch":
            condition, yes, no = self.expr(node.args[0]), *node.args[1:]
            if self._is_safe(ex.substitute(yes, self.values)) and self._is_safe(ex.substitute(no, self.values)):
                return ex.op("select", condition, self.expr(yes), self.expr(no))
            yes = self._inner(known=ex.facts_of(condition), conditional=True).expr(yes)
            no = self._inner(known=ex.facts_of(condition, False), conditional=True).expr(no)
            return ex.op("branch", condition, yes, no)
        return super().visit(node)

    def subscript(self, stage: Stage, axis: int, x: Index) -> Index:
        extent = stage.shape[axis]
        for divisor in (call.b for call in x.calls() if call.op in "//%" and call.b.const is None):
            # The prover takes a divisor to be positive, which it is if it divides the extent of a loop.
            if not any(var.size % divisor is ix.ZERO for var in self.axes):
                self._require(ex.compare("lt", 0, divisor), f"a subscript of {stage.name} divides by {divisor}")
        if self._proved(x, extent) or (isinstance(x.atom, Data) and isinstance(x.atom.value, Check)):
            return x
        if any(var.size is ix.ZERO for var in self.axes):
            return x
        site = f"axis {axis} of {stage.name}"
        if not x.data and not self.conditional and all(var.size.is_size for var in self.axes):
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
