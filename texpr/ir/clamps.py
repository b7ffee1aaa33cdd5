"""Shorter forms of sizes in which minima and maxima nest.

The length of `a[-1:]` holds the length of `a` twice, so a loop that appends such a slice would double its sizes at
each step. Two exact rewrites keep them short. A piecewise linear function of one size has a normal form, with one
minimum for each corner; and within `min(x, c)`, a term `min(y, c)` of the sum `x` may as well be `y`.
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from texpr.ir import index as ix
from texpr.ir.index import Atom, Call, Facts, Index, Monomial

_MOST_BASES = 4


def compact(x: Index) -> Index:
    """Returns a size that always equals `x`, with fewer minima and maxima if these rewrites find one."""
    if x.bulk < 2:
        return x
    found = next(_polylines(x), None)
    shorter = _absorbed(x, {}) if found is None else found[1].of(found[0])
    return shorter if shorter.bulk < x.bulk else x


def never_negative(x: Index, facts: Facts = ()) -> bool:
    """Whether the size `x` is a piecewise linear function of one size, and is never negative where the facts hold."""
    for base, line in _polylines(x):
        for fact in (fact for fact in facts if fact.free <= x.free):
            with contextlib.suppress(_NotLinear):
                line = line.joined("max", _polyline(-fact - 1, base, {}))  # which is not negative where the fact fails
        if min(line.values) >= 0 and line.slopes[-1] >= 0:
            return True
    return False


class _NotLinear(Exception):
    pass


@dataclass(frozen=True)
class _Polyline:
    """A function of the integers from 0 on. It is linear between its knots, and its last piece goes on for ever."""

    knots: list[int]
    values: list[int]

    @property
    def slopes(self) -> list[int]:
        points = zip(self.knots, self.values)
        return [(y1 - y0) // (x1 - x0) for (x0, y0), (x1, y1) in itertools.pairwise(points)]

    def at(self, u: int) -> int:
        n = min(bisect.bisect(self.knots, u), len(self.knots) - 1)
        rise = (self.values[n] - self.values[n - 1]) // (self.knots[n] - self.knots[n - 1])
        return self.values[n - 1] + rise * (u - self.knots[n - 1])

    def of(self, base: Index) -> Index:
        """Returns its value at `base`, in the normal form."""
        slopes = self.slopes
        corners = [(knot, before - after) for knot, before, after in zip(self.knots[1:], slopes, slopes[1:])]
        return ix.total([self.values[0], base * slopes[-1], *(ix.minimum(base, k) * c for k, c in corners if c)])

    def joined(self, op: str, other: "_Polyline") -> "_Polyline":
        """Returns the sum, product, minimum or maximum of two functions."""
        knots = sorted({*self.knots, *other.knots})
        for start, end in list(itertools.pairwise([*knots, math.inf])):
            at = int(start)
            own, others = (line.at(at + 1) - line.at(at) for line in (self, other))
            if op == "*" and own and others and end > at + 1:
                raise _NotLinear
            if op in ("min", "max") and own != others:
                crossing = at + (other.at(at) - self.at(at)) // (own - others)
                knots += [u for u in (crossing, crossing + 1) if start < u < end]
        knots = sorted({*knots, max(knots) + 1})
        function = {"+": sum, "*": math.prod, "min": min, "max": max}[op]
        line = _Polyline(knots, [function((self.at(u), other.at(u))) for u in knots])  # type: ignore[operator]
        corners = [k for k, before, after in zip(knots[1:], line.slopes, line.slopes[1:]) if before != after]
        kept = [0, *corners, max([0, *corners]) + 1]
        return _Polyline(kept, [*map(line.at, kept)])


def _is_clamp(atom: Atom) -> bool:
    return isinstance(atom, Call) and atom.op in ("min", "max")


def _polylines(x: Index) -> Iterator[tuple[Index, _Polyline]]:
    """Yields each size of which `x` is a piecewise linear function, with that function."""
    bases: dict[Index, None] = {}
    for call in filter(_is_clamp, x.calls()):
        terms = [(monomial, c) for monomial, c in (call.a - call.b).terms if monomial]
        scale = math.gcd(*(c for _, c in terms)) * (1 if terms and terms[0][1] > 0 else -1)
        base = ix.total(ix.product([*monomial, c // scale]) for monomial, c in terms)
        if terms and base not in bases and len(bases) < _MOST_BASES and ix.evident(base):
            bases[base] = None
            try:
                yield base, _polyline(x, base, {})
            except _NotLinear:
                continue


def _polyline(x: Index, base: Index, done: dict[Atom, _Polyline]) -> _Polyline:
    factors: dict[Monomial, Index] = {}
    for monomial, coefficient in x.terms:
        clamps = tuple(atom for atom in monomial if _is_clamp(atom) and atom not in base.atoms())
        rest = ix.product([coefficient, *(atom for atom in monomial if atom not in clamps)])
        factors[clamps] = factors.get(clamps, ix.ZERO) + rest
    total = _Polyline([0, 1], [0, 0])
    for clamps, factor in factors.items():
        slope = dict(factor.terms).get(base.terms[0][0], 0) // base.terms[0][1]
        if (offset := (factor - base * slope).const) is None:
            raise _NotLinear
        term = _Polyline([0, 1], [offset, offset + slope])
        for call in clamps:
            assert isinstance(call, Call)
            if call not in done:
                done[call] = _polyline(call.a, base, done).joined(call.op, _polyline(call.b, base, done))
            term = term.joined("*", done[call])
        total = total.joined("+", term)
    return total


def _absorbed(x: Index, done: dict[Atom, Index]) -> Index:
    """Returns `x` with its maxima written as minima, and without the minima that an outer one makes needless."""
    for atom in x.atoms():
        if isinstance(atom, Call) and _is_clamp(atom) and atom not in done:
            a, b = _absorbed(atom.a, done), _absorbed(atom.b, done)
            # Either operand is the part that they share, and a remainder without negative terms.
            more = ix.total(ix.product([*monomial, c]) for monomial, c in (a - b).terms if c > 0)
            less = more - (a - b)
            opened = _opened(more, less)
            least = a - more + ix.minimum(opened, _opened(less, opened))
            done[atom] = least if atom.op == "min" else a + b - least
    return ix.total(ix.product([c, *(done.get(atom, atom) for atom in monomial)]) for monomial, c in x.terms)


def _opened(x: Index, limit: Index) -> Index:
    """Returns a size that equals `x` wherever either is below `limit`."""
    if not ix.evident(x):
        return x
    terms: list[Index] = []
    for monomial, coefficient in x.terms:
        term = ix.product(monomial)
        if isinstance(call := term.atom, Call) and call.op == "min":
            term = call.a if ix.evident(call.b - limit) else call.b if ix.evident(call.a - limit) else term
        terms.append(term * coefficient)
    opened = ix.total(terms)
    if limit.const is None or not ix.evident(opened):
        return opened
    return ix.total(ix.product([*monomial, min(c, limit.const)]) for monomial, c in opened.terms)
