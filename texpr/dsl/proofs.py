"""Proofs that a read is in range, from the loops and branches around it and the guards so far."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from texpr.dsl import trace
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.clamps import compact, never_negative
from texpr.ir.expr import Apply, Check, Expr, IndexValue, Load, Reduce
from texpr.ir.index import Atom, Call, Data, Facts, Index, Var

_FEW_STEPS, _MANY_STEPS = 30, 150  # most proofs are short, and a search that fails uses all that it has
_SIZES = (1, 2, 0, 3, 6, 64)
_BULKIEST = 12  # beyond this many quotients, minima and maxima, rebuilding an index for each case is too slow


def _alternatives(condition: Expr) -> list[Facts]:
    """Returns what each alternative of a disjunction says. One of them holds."""
    if isinstance(condition, Apply) and condition.op == "or":
        return [facts for side in condition.args for facts in _alternatives(side)]
    return [ex.facts_of(condition)]


def _divisors(x: Index) -> list[Index]:
    """Returns the symbolic divisors of the quotients and remainders in `x`."""
    calls = (call for call in x.calls() if call.op in "//%" and call.b.const is None)
    return list(dict.fromkeys(call.b for call in calls))


def _is_bounded(x: Index, sign: int) -> bool:
    """Whether no data can take `x` near the largest integer (`sign` 1) or the smallest."""

    def bounded(atom: Atom, side: int) -> bool:
        if isinstance(atom, Data):
            is_widened = isinstance(atom.value, Apply) and atom.value.op == "cast" and atom.value.args[0].dtype.is_int
            return atom.extent is not None or (is_widened and atom.value.operands()[0].dtype.size < 8)
        if not isinstance(atom, Call) or not atom.data:
            return True
        if atom.op in ("min", "max"):
            return (any if (atom.op == "min") == (side > 0) else all)(_is_bounded(y, side) for y in (atom.a, atom.b))
        return all(_is_bounded(atom.b if atom.op == "%" else atom.a, either) for either in (1, -1))

    sides = (sign,) if x.atom is not None else (1, -1)
    return all(bounded(atom, side) for atom in x.atoms() for side in sides)


def _may_wrap(x: Index) -> bool:
    """Whether arithmetic on 64-bit data may overflow in `x`, which the index algebra would not notice."""
    parts = (x, *(side for call in x.calls() for side in (call.a, call.b))) if x.data else ()
    return any(part.atom is None and not _is_bounded(part, 1) for part in parts)


def _clamp_of(atom: Atom) -> tuple[Atom, Index] | None:
    """Returns an atom that keeps data between 0 and a size, with that size. Wrapping cannot break such a clamp."""
    if isinstance(atom, Data) and isinstance(atom.value, Apply) and atom.value.op == "min":
        above, limit = atom.value.args[0], ex.plain_index(atom.value.args[1])
        if isinstance(above, Apply) and above.op == "max" and ex.plain_index(above.args[1]) is ix.ZERO:
            return (atom, limit) if limit is not None and limit.is_size else None
    if isinstance(atom, Call) and atom.op == "min":
        for inner, most in ((atom.a.atom, atom.b), (atom.b.atom, atom.a)):
            if most.is_size and isinstance(inner, Call) and inner.op == "max" and inner.b is ix.ZERO and inner.data:
                return atom, most
    return None


def _sure_limit(extent: Index) -> Index | None:
    """Returns an upper bound of an extent that holds even if its arithmetic wraps."""
    if not _may_wrap(extent):
        return extent
    if not isinstance(call := extent.atom, Call) or call.op not in ("min", "max"):
        return None
    limits = [limit for limit in map(_sure_limit, (call.a, call.b)) if limit is not None]
    if len(limits) == 2:
        return ix.call(call.op, limits[0], limits[1])
    return limits[0] if limits and call.op == "min" else None


class _ThoroughProver(ix.Prover):
    """Adds rules that cost too much for the simplifier. A failed proof here would leave a check in a kernel."""

    def eliminate(self, x: Index, atom: Atom, facts: Facts) -> bool:
        if any(ix.evident(x - fact) for fact in facts if fact.free <= x.free):
            return True
        if (common := math.gcd(*(coefficient for monomial, coefficient in x.terms if monomial))) > 1:
            return self.prove(x // common, facts)  # which rounds the constant down, and so tightens later bounds
        if x.is_size and x.bulk:
            if never_negative(x, facts):
                return True
            if (shorter := compact(x)) is not x and self.prove(shorter, facts):
                return True
        if isinstance(atom, Call) and atom.op == "min" and (x - atom).is_size and atom not in (x - atom).atoms():
            if all(self.prove(x - atom + side, facts) for side in (atom.a, atom.b)):
                return True
        if x.is_size and self._by_product(x, atom, facts):
            return True
        if isinstance(atom, Call) and atom.op == "//" and atom.b.const is None and self.prove(atom.b - 1, facts):
            # Multiplied by the divisor, the quotient becomes the dividend less the remainder.
            scale, rest = x.split(atom)
            if self.prove(scale * (atom.a - atom.a % atom.b) + (rest + 1) * atom.b - 1, facts):
                return True
        return super().eliminate(x, atom, facts) or self._by_cases(x, atom, facts)

    def bounds(self, atom: Atom, sign: int, facts: Facts) -> Iterator[tuple[int, Index]]:
        if isinstance(atom, Call) and atom.op == ("max" if sign > 0 else "min"):
            if (both := atom.a + atom.b).bulk < max(atom.a.bulk, atom.b.bulk):  # as in a reflection
                yield 2, both
        if isinstance(atom, Call) and atom.op == "%" and sign > 0 and self.prove(atom.b, facts):
            yield 1, ix.ZERO
        yield from super().bounds(atom, sign, facts)

    def _by_product(self, x: Index, atom: Atom, facts: Facts) -> bool:
        """Eliminates a whole product of atoms with a fact that holds the same product."""
        product, scale = next(term for term in x.terms if atom in term[0])
        for fact in facts if len(product) > 1 else ():
            if (weight := dict(fact.terms).get(product, 0)) * scale > 0:
                unused = tuple(other for other in facts if other is not fact)
                if self.prove((x + 1) * abs(weight) - 1 - fact * abs(scale), unused):
                    return True
        return False

    def _by_cases(self, x: Index, atom: Atom, facts: Facts) -> bool:
        if not isinstance(atom, Call) or atom.op not in ("min", "max") or x.bulk > _BULKIEST:
            return False
        for chosen, other in ((atom.a, atom.b), (atom.b, atom.a)):
            gap = other - chosen if atom.op == "min" else chosen - other
            known = (*facts, gap, atom - chosen, chosen - atom)
            if not self.prove(ix.with_atom(x, atom, chosen), known) and not self.prove(-gap - 1, facts):
                return False
        return True


def _follows(x: Index, facts: Facts, case: Facts, steps: int) -> bool:
    """Whether `x >= 0` in one alternative of a guard. A dim that the alternative fixes is replaced by its value."""
    facts += case
    in_extents = {var for loop in x.free if loop.extent is not None for var in loop.extent.free}
    zeros = [fact for fact in case if -fact in case and not x.data and x.bulk <= _BULKIEST]
    fixed = [(var, var - zero) for zero in zeros for var in zero.atoms() if zero.split(var)[0] is ix.ONE]
    for var, value in fixed:
        if isinstance(var, Var) and var in x.free - in_extents - value.free:
            x = ix.recombine(ix.substitute(x, {var: value}, facts))
            break
    return _ThoroughProver(steps).prove(x, facts)


def _is_refuted(x: Index, facts: Facts, choices: list[list[Facts]]) -> bool:
    """Whether some small sizes meet the facts, and a case of each choice, and make `x` negative."""
    if any(ix.holds_data(part, ()) for part in (x, *facts)):
        return False
    dims = sorted(_dims_of(x), key=lambda dim: dim.name)
    alike = ([size] * len(dims) for size in _SIZES)
    for sizes in itertools.chain(alike, itertools.islice(itertools.product(_SIZES, repeat=len(dims)), 50)):
        for last in (False, True):
            example = ix.Example(max(sizes, default=1), 1, last)
            example.update(zip(dims, sizes))
            if example.refutes(x, facts) and all(any(example.refutes(x, c) for c in cases) for cases in choices):
                return True
    return False


def _least(x: Index) -> Index:
    """Returns `x` with each loop that it holds only as a plain term at the end that makes `x` smallest."""
    for var in x.atoms():
        if isinstance(var, Var) and var.extent is not None:
            scale, rest = x.split(var)
            if scale.const is not None and var not in rest.free:
                x = rest + (var.extent - 1) * min(scale.const, 0)
    return x


def _dims_of(x: Index) -> set[Var]:
    """Returns the dims in `x` and in the extents of its loops."""
    extents = (var.extent for var in x.free if var.extent is not None)
    return {var for part in (x, *extents) for var in part.free if var.is_dim}


def _positive_parts(x: Index) -> Iterator[Index]:
    """Yields `x`, which is positive, and the factors and operands that must then be positive too."""
    yield x
    if isinstance(x.atom, Call) and (x.atom.op == "min" or (x.atom.op == "//" and x.atom.nonnegative)):
        yield from _positive_parts(x.atom.a)
        yield from _positive_parts(x.atom.b)
    elif x.atom is None and len(x.terms) == 1 and ix.evident(x):
        for atom in x.atoms():
            yield from _positive_parts(ix.index(atom))


def _cannot_vanish(x: Index, facts: Facts) -> bool:
    """Whether the facts contradict each other once `x` is 0."""
    if len(x.terms) == 1:
        roots = [(atom, ix.ZERO) for atom in x.atoms()]
    else:
        linear = [(atom, scale) for atom in x.atoms() if (scale := x.split(atom)[0]).const in (1, -1)]
        roots = [(atom, atom - x * scale) for atom, scale in linear[:1]]
    for atom, value in roots:
        after = tuple(ix.with_atom(fact, atom, value) for fact in facts)
        if not any(ix.nonneg(-new - 1, after) for old, new in zip(facts, after) if new is not old):
            return False
    return bool(roots)


@dataclass(frozen=True)
class Scope:
    """A place in a formula. Whatever is evaluated there may assume that none of the loops is empty."""

    loops: tuple[Var, ...]
    known: Facts = ()  # from the conditions of the branches
    conditional: bool = False  # whether a branch may skip it

    def within(self, axes: Sequence[Var]) -> "Scope":
        return replace(self, loops=(*self.loops, *axes))

    def given(self, condition: Expr, holds: bool) -> "Scope":
        """Returns the scope of one arm of a branch. A comparison whose sides may have wrapped says nothing."""
        sides = (node.index for node in ex.walk(condition) if isinstance(node, IndexValue))
        wrapped = {atom for side in sides if _may_wrap(side) for atom in side.data}
        facts = tuple(fact for fact in ex.facts_of(condition, holds) if wrapped.isdisjoint(fact.data))
        return Scope(self.loops, self.known + facts, True)

    def is_safe(self, root: Expr, seen: frozenset[Expr] = frozenset()) -> bool:
        """Whether every read in `root` is proved in range. The nodes in `seen` are known to be."""
        nodes = list(ex.walk(root, scopes=False, done=seen))
        seen = seen.union(nodes)
        for node in nodes:
            inner: list[tuple[Scope, Expr]] = []
            if isinstance(node, Load):
                for x, extent in zip(node.subscripts, node.stage.shape):
                    if any(self.doubtful_divisors(x)) or not self.in_range(x, extent):
                        return False
            elif isinstance(node, Reduce):
                inner = [(self.within(node.axes), node.body)]
            elif isinstance(node, Apply) and node.op == "branch":
                inner = [(self.given(node.args[0], holds), arm) for holds, arm in zip((True, False), node.args[1:])]
            if not all(scope.is_safe(part, seen) for scope, part in inner):
                return False
        return True

    def in_range(self, x: Index, extent: Index) -> bool:
        if x.var is not None and x.var.extent is extent:
            return True
        if any(loop.size is ix.ZERO for loop in self.loops):
            return True
        if isinstance(x.atom, Data) and isinstance(x.atom.value, Check):
            return self.proves(extent - x.atom.value.extent)
        for loop in (var for var in x.free if var.extent is not None and _may_wrap(var.extent)):
            x = ex.substitute_index(x, {loop: Var(loop.name, _sure_limit(loop.size))})
        for clamp, most in filter(None, map(_clamp_of, x.atoms() if x.data else ())):
            if self.proves(most):  # then it is like a loop's variable, here and in the branches around it
                inside = ix.index(Var("clamped", most + 1))
                known = tuple(ix.with_atom(fact, clamp, inside) for fact in self.known)
                return replace(self, known=known).in_range(ix.with_atom(x, clamp, inside), extent)
        # Each divisor is positive: `doubtful_divisors` has proved that, or has made a guard of it.
        scope = replace(self, known=self.known + tuple(divisor - 1 for divisor in _divisors(x)))
        return not x.data and scope.proves(x) and scope.is_below(x, extent)

    def is_below(self, x: Index, extent: Index) -> bool:
        """Whether `x < extent`. A clamp, a wrap or a reflection shows that however bulky the extent is."""
        if isinstance(call := x.atom, Call):
            if call.op == "max":
                return self.is_below(call.a, extent) and self.is_below(call.b, extent)
            if call.op == "%" and ix.evident(extent - call.b):
                return True
            gaps = (extent - call.a, extent - call.b, 2 * extent - call.a - call.b)
            if call.op == "min" and any(ix.evident(gap - 1) for gap in gaps):
                return True
        return self.proves(extent - 1 - x)

    def doubtful_divisors(self, x: Index) -> Iterator[Index]:
        """Yields the divisors in `x` that are not proved positive, as the index algebra takes them to be."""
        for divisor in _divisors(x):
            if any(loop.size % divisor is ix.ZERO for loop in self.loops) or self.proves(divisor - 1):
                continue
            if not self.proves(divisor) or not _cannot_vanish(divisor, self._facts()):
                yield divisor

    def _facts(self) -> Facts:
        """Returns all that is known here. A fact may be divided by the extent of a loop, which is positive."""
        parts = (part for loop in self.loops for part in _positive_parts(loop.size))
        sizes = list(dict.fromkeys(part for part in parts if part.const is None))
        facts = list(trace.current().facts + self.known)
        for size in (size for size in sizes if size.is_size and not size.bulk):
            facts += [fact // size for fact in facts if size.free <= fact.free and fact % size is ix.ZERO]
        product = ix.product(loop.size for loop in self.loops if loop.size.is_size and not loop.size.bulk)
        return tuple(dict.fromkeys([*facts, *(size - 1 for size in sizes), product - 1]))

    def proves(self, x: Index) -> bool:
        """Whether `x >= 0` here."""
        state = trace.current()
        if ix.Prover(_FEW_STEPS).prove(x, state.facts + self.known):
            return True
        facts = self._facts()
        if (least := _least(x)).is_size and never_negative(least, facts):
            return True
        dims = _dims_of(x)
        guards = (_alternatives(guard) for guard in state.guards if not dims.isdisjoint(guard.free))
        choices = [cases for cases in guards if len(cases) > 1 and all(cases)]
        if _is_refuted(x, facts, choices):  # a search that fails is slow
            return False
        # A guard often excuses an empty loop, which is no case at all within that loop.
        choices = [[c for c in cases if not any(ix.nonneg(-fact - 1, facts) for fact in c)] for cases in choices]

        def follows(steps: int) -> bool:
            ways: list[list[Facts]] = [[()], *choices]
            return any(all(_follows(x, facts, case, steps) for case in cases) for cases in ways)

        return follows(_FEW_STEPS) or ix.nonneg(x, state.facts + self.known) or follows(_MANY_STEPS)
