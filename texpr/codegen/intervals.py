"""The least and the greatest value of each index in a function, which tell where 32 bits are enough."""

import math
from typing import NamedTuple

from texpr.ir.index import Atom, Call, Facts, Index, Term, Var

INT_MAX = (1 << 31) - 1


class Interval(NamedTuple):
    """An end that is not known is infinite."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_short(self) -> bool:
        """Whether an `int` holds each value, and its negative."""
        return self.magnitude <= INT_MAX

    def times(self, other: "Interval") -> "Interval":
        corners = [a * b if a and b else 0 for a in self for b in other]
        return Interval(min(corners), max(corners))

    def within(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))


def _floored(a: float, b: float) -> float:
    return a if math.isinf(a) else a // b


def _quotient(a: Interval, b: Interval) -> Interval:
    """A divisor of 0 gives 0."""
    if b.low < 0:
        return Interval(-a.magnitude, a.magnitude)
    least = max(b.low, 1)
    return Interval(min(_floored(a.low, least), 0), max(_floored(a.high, least), 0))


def _remainder(a: Interval, b: Interval) -> Interval:
    if b.low < 0:
        return Interval(-b.magnitude, b.magnitude)
    return Interval(0, min(max(b.high - 1, 0), a.high if a.low >= 0 else math.inf))


class Intervals:
    """Learns of each variable where it is defined. It also reads the facts that put a limit on one variable."""

    def __init__(self, facts: Facts) -> None:
        self.known: dict[Var, Interval] = {}
        self.limits: dict[Var, float] = {}
        for fact in facts:
            if (var := next(iter(fact.free), None)) and len(fact.free) == 1:
                factor, rest = fact.split(var)
                if factor.const is not None and factor.const < 0 and rest.const is not None:
                    self.limits[var] = min(self.limits.get(var, math.inf), rest.const // -factor.const)

    def learn(self, var: Var, values: Interval) -> Interval:
        """Returns what is known of a variable whose values lie in an interval."""
        most = math.inf if var.extent is None else max(self.of(var.extent).high - 1, 0)
        own = Interval(0 if var.nonnegative else -math.inf, min(most, self.limits.get(var, math.inf)))
        self.known[var] = values.within(own)
        return self.known[var]

    def of(self, x: Index) -> Interval:
        terms = [self.of_term(term) for term in x.terms]
        return Interval(sum(term.low for term in terms), sum(term.high for term in terms))

    def of_term(self, term: Term) -> Interval:
        product = Interval(term[1], term[1])
        for atom in term[0]:
            product = product.times(self.of_atom(atom))
        return product

    def of_atom(self, atom: Atom) -> Interval:
        if not isinstance(atom, Call):
            unknown = Interval(0) if atom.nonnegative else Interval()
            return self.known.get(atom, unknown) if isinstance(atom, Var) else unknown
        a, b = self.of(atom.a), self.of(atom.b)
        if atom.op in ("min", "max"):
            extreme = min if atom.op == "min" else max
            found = Interval(extreme(a.low, b.low), extreme(a.high, b.high))
        else:
            found = _quotient(a, b) if atom.op == "//" else _remainder(a, b)
        return found.within(Interval(0)) if atom.nonnegative else found
