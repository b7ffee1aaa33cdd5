"""Numeric upper bounds of the small indices of a kernel, such as the sizes of its tiles."""

import math

from texpr.ir.index import Atom, Call, Facts, Index, Var

_SHORT = (1 << 31) - 1


class Bounds:
    """Knows only variables that cannot be negative."""

    def __init__(self) -> None:
        self.known: dict[Var, int] = {}

    def learn(self, var: Var, *limits: Index | None) -> bool:
        """Whether the variable, which exceeds none of the limits, fits 32 bits."""
        self.known.pop(var, None)
        most = min((self.most(limit) for limit in limits if limit is not None), default=math.inf)
        if var.nonnegative and most <= _SHORT:
            self.known[var] = int(most)
        return var in self.known

    def learn_parameter(self, var: Var, facts: Facts) -> None:
        self.learn(var, *(fact + var for fact in facts if (fact + var).const is not None))

    def most(self, x: Index) -> float:
        """Infinite if nothing is known."""
        if not all(atom.nonnegative for atom in x.atoms()) and x.atom is None:
            return math.inf

        def factor(atom: Atom) -> float:
            """A limit below 0 on what cannot be negative is that of a loop which never runs."""
            return max(self._atom(atom), 0) if atom.nonnegative else self._atom(atom)

        terms = ([c, *map(factor, monomial)] for monomial, c in x.terms if c > 0 or not monomial)
        return sum(0 if 0 in factors else math.prod(factors) for factors in terms)

    def _atom(self, atom: Atom) -> float:
        if not isinstance(atom, Call):
            return self.known.get(atom, math.inf) if isinstance(atom, Var) else math.inf
        a, b = self.most(atom.a), self.most(atom.b)
        if atom.op in ("min", "max"):
            return min(a, b) if atom.op == "min" else max(a, b)
        if not atom.nonnegative:
            return math.inf
        if atom.op == "%":
            return min(b, a if all(c > 0 and all(f.nonnegative for f in m) for m, c in atom.a.terms) else b)
        return a // atom.b.const if atom.b.const and a < math.inf else a
