"""Index algebra: interned integer polynomials over variables and floordiv, mod, min and max atoms.

Equal polynomials are the same object. Division rounds down, as in Python, and gives 0 for a
divisor of 0; the simplifier takes a divisor that cannot be negative to be positive.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, Union

from texpr.ir.interning import interned, lock
from texpr.ir.limits import nested

IndexLike: TypeAlias = Union["Index", "Atom", int]
Monomial: TypeAlias = tuple["Atom", ...]
Term: TypeAlias = tuple[Monomial, int]
Facts: TypeAlias = tuple["Index", ...]  # each is known to be at least 0

_serials = itertools.count()


class _Arithmetic:
    __slots__ = ()

    def __add__(self: Any, other: IndexLike) -> "Index":
        a, b = index(self), index(other)
        return a if not b.terms else b if not a.terms else _polynomial(a.terms + b.terms)

    def __sub__(self: Any, other: IndexLike) -> "Index":
        a, b = index(self), index(other)
        return _polynomial([*a.terms, *[(m, -c) for m, c in b.terms]]) if b.terms else a

    def __rsub__(self: Any, other: IndexLike) -> "Index":
        return index(other) - index(self)

    def __mul__(self: Any, other: IndexLike) -> "Index":
        a, b = index(self), index(other)
        a, b = (b, a) if a.const is not None else (a, b)
        if b.const is None:
            return _polynomial(_multiplied(a.terms, b.terms))
        return a if b.const == 1 else _ordered(tuple([(m, c * b.const) for m, c in a.terms if b.const]))

    def __neg__(self: Any) -> "Index":
        return index(self) * -1

    def __floordiv__(self: Any, other: IndexLike) -> "Index":
        return divide(index(self), index(other))[0]

    def __mod__(self: Any, other: IndexLike) -> "Index":
        return divide(index(self), index(other))[1]

    __radd__ = __add__
    __rmul__ = __mul__


class Atom(_Arithmetic):
    """A factor that the polynomial does not look into."""

    key: tuple[Any, ...]  # orders atoms: a larger key is defined in terms of smaller ones
    free: frozenset["Var"]
    nonnegative: bool
    data: tuple["Data", ...] = ()
    depth = 0  # how deeply other indices and expressions lie within it
    bulk = 0  # how many floordiv, mod, min and max atoms it has when it is written out
    _alone: "Index | None" = None

    @property
    def alone(self) -> "Index":
        """Not in the table of interned indices, whose key would keep this atom, and so the index, alive for ever."""
        if self._alone is None:
            with lock:
                self._alone = self._alone or Index((((self,), 1),))
        return self._alone


class Var(Atom):
    """A loop variable in [0, extent), or a named value. Each is distinct from all others."""

    is_dim = False

    def __init__(self, name: str, extent: IndexLike | None = None, signed: bool = False) -> None:
        self.name = name
        self.extent = None if extent is None else index(extent)
        self.nonnegative = not signed
        self.key = (next(_serials), 0, name)
        self.free = frozenset([self])

    @property
    def size(self) -> "Index":
        assert self.extent is not None, f"{self.name} has no extent"
        return self.extent

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return (dim, (self.name,)) if self.is_dim else (Var, (self.name, self.extent, not self.nonnegative))


class Call(Atom):
    """`op` is "//", "%", "min" or "max"."""

    def __init__(self, op: str, a: "Index", b: "Index") -> None:
        self.op, self.a, self.b = op, a, b
        self.depth, self.bulk = nested(1 + max(a.depth, b.depth)), 1 + a.bulk + b.bulk
        self.free = a.free | b.free
        self.data = tuple(dict.fromkeys(a.data + b.data))
        inner = [atom.key for atom in (*a.atoms(), *b.atoms())]
        self.key = (max(k[0] for k in inner), 1 + max(k[1] for k in inner), op, a.key(), b.key())
        if op == "max":
            self.nonnegative = nonneg(a) or nonneg(b)
        else:
            self.nonnegative = nonneg(b) and (op == "%" or nonneg(a))


class Data(Atom):
    """An integer read from tensors. `value` is a scalar expression; `extent` bounds it if known."""

    def __init__(self, value: Any, extent: "Index | None") -> None:
        self.value, self.extent = value, extent
        self.free, self.depth = value.free, nested(1 + value.depth)
        self.data = (self,)
        self.nonnegative = extent is not None
        self.key = (next(_serials), 0, "")


class Index(_Arithmetic):
    """A sum of terms, each an integer times a product of atoms."""

    __slots__ = ("__weakref__", "_atoms", "atom", "bulk", "const", "data", "depth", "free", "terms")

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        self._atoms = atoms = tuple({atom: None for monomial, _ in terms for atom in monomial})
        self.const = None if atoms else terms[0][1] if terms else 0
        is_alone = len(terms) == 1 and terms[0][1] == 1 and len(terms[0][0]) == 1
        self.atom = atoms[0] if is_alone else None  # if the index is nothing more than one
        self.free: frozenset[Var] = atoms[0].free if atoms else frozenset()
        self.data: tuple[Data, ...] = atoms[0].data if atoms else ()
        self.depth: int = atoms[0].depth if atoms else 0
        self.bulk: int = atoms[0].bulk if atoms else 0
        for atom in atoms[1:]:
            self.free |= atom.free
            if atom.depth:
                self.depth, self.bulk = max(self.depth, atom.depth), self.bulk + atom.bulk
            if atom.data:
                self.data = tuple(dict.fromkeys(self.data + atom.data))

    def atoms(self) -> tuple[Atom, ...]:
        return self._atoms

    def key(self) -> tuple[Any, ...]:
        return tuple((tuple(map(_key, m)), c) for m, c in self.terms)

    @property
    def var(self) -> Var | None:
        atom = self.atom
        return atom if isinstance(atom, Var) else None

    @property
    def is_size(self) -> bool:
        """Whether it is known before any kernel runs."""
        return not self.data and all(var.is_dim for var in self.free)

    def split(self, atom: Atom) -> tuple["Index", "Index"]:
        """`a` and `r` such that this is `a * atom + r` and `atom` is no factor in `r`."""
        return (
            _polynomial((_without(m, (atom,)), c) for m, c in self.terms if atom in m),
            _polynomial((m, c) for m, c in self.terms if atom not in m),
        )

    def stride(self, var: Var) -> "Index | None":
        """How much it grows with each step of `var`, or None if that varies."""
        a, rest = self.split(var)
        return None if var in a.free or var in rest.free else a

    def calls(self) -> Iterator[Call]:
        """All of its floordiv, mod, min and max atoms, innermost first."""
        for atom in self.atoms():
            if isinstance(atom, Call):
                yield from atom.a.calls()
                yield from atom.b.calls()
                yield atom

    def __repr__(self) -> str:
        return show(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling goes through the constructors, which intern."""
        if isinstance(atom := self.atom, Call):
            return _call, (atom.op, atom.a, atom.b)
        if isinstance(atom, Data):
            return data, (atom.value, atom.extent)
        if self.const is not None or atom is not None:
            return index, (self.const if atom is None else atom,)
        return _sum_of_products, ([[c, *map(index, monomial)] for monomial, c in self.terms],)


_key = operator.attrgetter("key")


def _term_order(term: Term) -> tuple[Any, ...]:
    """Outer variables first, then terms in dims alone, then the constant."""
    keys = [*map(_key, reversed(term[0]))]
    return (not keys, bool(keys) and keys[0][0] < 0, keys)


def _polynomial(terms: Iterable[Term]) -> Index:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    return _ordered(tuple(sorted(kept, key=_term_order) if len(kept) > 1 else kept))


def _ordered(terms: tuple[Term, ...]) -> Index:
    if len(terms) == 1 and terms[0][1] == 1 and len(terms[0][0]) == 1:
        return terms[0][0][0].alone
    return interned(terms, Index, terms)


def _multiplied(a: Iterable[Term], b: Iterable[Term]) -> list[Term]:
    return [(tuple(sorted(m + n, key=_key)) if m and n else m or n, c * d) for m, c in a for n, d in b]


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    rest = list(monomial)
    for factor in factors:
        rest.remove(factor)
    return tuple(rest)


@functools.lru_cache(maxsize=1024)
def _constant(value: int) -> Index:
    return _polynomial([((), value)])


def index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    return value.alone if isinstance(value, Atom) else _constant(int(value))


ZERO, ONE = index(0), index(1)


def dim(name: str) -> Var:
    """The symbolic size called `name`."""
    var = Var(name)
    var.is_dim, var.key = True, (-1, 0, name)
    return interned(("dim", name), lambda: var)


def data(value: Any, extent: Index | None = None) -> Index:
    return index(interned(("data", value), Data, value, extent))


def _call(op: str, a: Index, b: Index) -> Index:
    return index(interned((op, a, b), Call, op, a, b))


def total(values: Iterable[IndexLike]) -> Index:
    return _polynomial(term for value in values for term in index(value).terms)


def product(values: Iterable[IndexLike]) -> Index:
    return functools.reduce(lambda a, b: a * b, map(index, values), ONE)


def flat(subscripts: Iterable[IndexLike], extents: Iterable[IndexLike]) -> Index:
    """The offset of an element, with the last axis innermost."""
    offset = ZERO
    for subscript, extent in zip(subscripts, extents):
        offset = offset * extent + subscript
    return offset


def _sum_of_products(terms: Iterable[Iterable[IndexLike]]) -> Index:
    """Only the sum is interned, and none of the products on the way."""
    expanded: list[Term] = []
    for factors in terms:
        part: list[Term] = [((), 1)]
        for factor in factors:
            part = _multiplied(part, index(factor).terms)
            part = part if len(part) < 8 else [*_polynomial(part).terms]
        expanded += part
    return _polynomial(expanded)


def ceildiv(a: IndexLike, b: IndexLike) -> Index:
    return (index(a) - 1) // b + 1 if index(b).const is not None else (index(a) + b - 1) // b


def round_up(a: IndexLike, multiple: IndexLike) -> Index:
    return ceildiv(a, multiple) * multiple


def _extreme(op: str, a: Index, b: Index, facts: Facts) -> Index:
    for first, second in ((a, b), (b, a)):
        if nonneg(second - first, facts):
            return first if op == "min" else second
    a, b = sorted((a, b), key=lambda side: (side.const is not None, side.key()))
    return _call(op, a, b)


def minimum(a: IndexLike, b: IndexLike, facts: Facts = ()) -> Index:
    return _extreme("min", index(a), index(b), facts)


def maximum(a: IndexLike, b: IndexLike, facts: Facts = ()) -> Index:
    return _extreme("max", index(a), index(b), facts)


def take_multiples(x: Index, d: Index) -> tuple[Index, Index]:
    """`q` and `r` such that `x = q * d + r`, with the evident multiples of `d` in `q`."""
    lead, factor = max(d.terms, key=lambda term: len(term[0]))  # a term of lower degree may divide the other terms
    quotient = []
    for monomial, coefficient in x.terms:
        divides = all(monomial.count(atom) >= lead.count(atom) for atom in lead)
        if divides and (coefficient % factor == 0 or not monomial):
            quotient.append((_without(monomial, lead), coefficient // factor))
    q = _polynomial(quotient)
    r = x - q * d
    return (q, r) if len(d.terms) == 1 or len(r.terms) < len(x.terms) else (ZERO, x)


def _common_factors(x: Index, d: Index) -> Iterator[Index]:
    if len(d.terms) == 1:
        lead, factor = d.terms[0]
        for monomial, coefficient in x.terms:
            shared = tuple(dict.fromkeys(atom for atom in lead if atom in monomial))
            common = _polynomial([(shared, math.gcd(coefficient, factor))])
            if monomial and common is not ONE and common is not d:
                yield common


def divide(x: Index, d: Index, facts: Facts = ()) -> tuple[Index, Index]:
    """The quotient and the remainder."""
    if d.const is not None:
        if d.const == 0:
            return ZERO, ZERO
        if d.const < 0:
            q, r = divide(-x, -d, facts)
            return q, -r
    q, r = take_multiples(x, d)
    if r is ZERO or (nonneg(r, facts) and nonneg(d - 1 - r, facts)):
        return q, r
    if not nonneg(d, facts):
        return _call("//", x, d), _call("%", x, d)
    for factor in _common_factors(r, d):
        high, low = take_multiples(r, factor)
        if nonneg(low, facts) and nonneg(factor - 1 - low, facts):
            high_q, high_r = divide(high, take_multiples(d, factor)[0], facts)
            return q + high_q, high_r * factor + low
    offset = sum(c for monomial, c in r.terms if not monomial)
    inner = (r - offset).atom
    if isinstance(inner, Call) and inner.op == "//" and nonneg(inner.b):
        return q + divide(inner.a + offset * inner.b, inner.b * d, facts)[0], _call("%", r, d)
    inner = r.atom
    if isinstance(inner, Call) and inner.op == "%" and take_multiples(inner.b, d)[1] is ZERO:
        return q + _call("//", r, d), divide(inner.a, d, facts)[1]
    return q + _call("//", r, d), _call("%", r, d)


def call(op: str, a: Index, b: Index, facts: Facts = ()) -> Index:
    return _extreme(op, a, b, facts) if op in ("min", "max") else divide(a, b, facts)[op == "%"]


def recombine(x: Index) -> Index:
    """Turns `d * (a // d) + a % d` back into `a`: a flat offset undoes a reshape."""
    for atom in x.atoms():
        if isinstance(atom, Call) and atom.op == "%":
            quotient = atom.a // atom.b
            coefficient, rest = x.split(atom)
            joined = rest + coefficient * (atom.a - quotient * atom.b)
            if len(list(joined.calls())) < len(list(x.calls())) - 1 and atom not in joined.atoms():
                return recombine(joined)
    return x


def replace(
    x: Index, leaf: Callable[[Var | Data], IndexLike], facts: Facts = (), done: dict[Call, IndexLike] | None = None
) -> Index:
    """Rebuilds `x`, simplified under `facts`, with `leaf` of each variable and data atom. `done` has rebuilt calls."""
    if x.const is not None:
        return x
    if isinstance(x.atom, Var):
        return index(leaf(x.atom))
    new, done = dict[Atom, IndexLike](), {} if done is None else done
    for atom in x.atoms():
        if isinstance(atom, Call):
            if atom not in done:
                a, b = replace(atom.a, leaf, facts, done), replace(atom.b, leaf, facts, done)
                done[atom] = atom if a is atom.a and b is atom.b and not facts else call(atom.op, a, b, facts)
            new[atom] = done[atom]
        else:
            assert isinstance(atom, Var | Data)
            new[atom] = leaf(atom)
    if x.atom is not None:
        return index(new[x.atom])
    if all(value is atom or index(value).atom is atom for atom, value in new.items()):
        return x
    return _sum_of_products([coefficient, *map(new.__getitem__, m)] for m, coefficient in x.terms)


def substitute(x: Index, values: Mapping[Var, IndexLike], facts: Facts = ()) -> Index:
    """Replaces variables in an index that reads no data."""
    if not facts and x.free.isdisjoint(values):
        return x
    return replace(x, lambda atom: values.get(atom, atom) if isinstance(atom, Var) else atom, facts)


def with_atom(x: Index, atom: Atom, value: Index) -> Index:
    """Returns `x` with `value` in the place of `atom`, which may be of any kind and lie at any depth."""
    if not atom.free <= x.free or x.depth < atom.depth:
        return x

    def rebuilt(factor: Atom) -> IndexLike:
        if factor is atom or not isinstance(factor, Call):
            return value if factor is atom else factor
        a, b = with_atom(factor.a, atom, value), with_atom(factor.b, atom, value)
        return factor if a is factor.a and b is factor.b else call(factor.op, a, b)

    return _sum_of_products([coefficient, *map(rebuilt, monomial)] for monomial, coefficient in x.terms)


def evaluate(x: Index, values: Mapping[Var, int], done: dict[Call, int] | None = None) -> int:
    """`done` has the calls that are evaluated already. A bulky size holds the same ones very many times."""
    result, done = 0, {} if done is None else done
    for monomial, term in x.terms:
        for atom in monomial:
            if isinstance(atom, Call):
                if atom not in done:
                    a, b = evaluate(atom.a, values, done), evaluate(atom.b, values, done)
                    if atom.op in ("min", "max"):
                        done[atom] = min(a, b) if atom.op == "min" else max(a, b)
                    else:
                        done[atom] = divmod(a, b)[atom.op == "%"] if b else 0
                term *= done[atom]
            else:
                assert isinstance(atom, Var)
                term *= values[atom]
        result += term
    return result


def show(x: Index, spell: Callable[[Atom], str | None] = lambda atom: None) -> str:
    """`x` in Python's syntax. `spell` may give the text of an atom, which must bind tightly."""

    def operand(side: Index) -> str:
        bare = isinstance(side.atom, Var | Data) or (side.const is not None and side.const >= 0)
        return show(side, spell) if bare else f"({show(side, spell)})"

    def factor(atom: Atom, alone: bool) -> str:
        if (spelled := spell(atom)) is not None:
            return spelled
        if isinstance(atom, Call) and atom.op in ("min", "max"):
            return f"{atom.op}imum({show(atom.a, spell)}, {show(atom.b, spell)})"
        if isinstance(atom, Call):
            text = f"{operand(atom.a)} {atom.op} {operand(atom.b)}"
            return text if alone else f"({text})"
        return repr(atom.value if isinstance(atom, Data) else atom)

    text = ""
    for monomial, coefficient in sorted(x.terms, key=lambda term: term[1] < 0):
        alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
        factors = [factor(atom, alone) for atom in reversed(monomial)]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
        text += sign + " * ".join(factors)
    return text or "0"


def nonneg(x: IndexLike, facts: Facts = ()) -> bool:
    """True if `x >= 0` is proved; False means unknown."""
    x = index(x)
    if x.const is not None:
        return x.const >= 0
    if evident(x):
        return True
    if holds_data(x, facts):  # a remembered query would keep the tensors that it reads alive
        return Prover().prove(x, facts)
    return _remembered(x, facts)


def holds_data(x: Index, facts: Facts) -> bool:
    """Whether a query depends on integers that are read from tensors."""
    parts = (x, *facts, *(var.extent for var in x.free if var.extent is not None))
    return any(part.data for part in parts)


def in_range(x: Index, extent: Index, facts: Facts = ()) -> bool:
    return nonneg(x, facts) and nonneg(extent - 1 - x, facts)


def counts_from_start(x: Index, extent: Index, facts: Facts = ()) -> bool:
    """Whether the subscript `x` is proved to be negative only on an empty axis, whose two ends are the same."""
    return nonneg(x, facts) or nonneg(-extent, (*facts, -x - 1))


def equal(a: Index, b: Index, facts: Facts = ()) -> bool:
    return a is b or (nonneg(a - b, facts) and nonneg(b - a, facts))


def evident(x: Index) -> bool:
    """Whether no term of `x` can be negative."""
    return all(c > 0 for _, c in x.terms) and all(atom.nonnegative for atom in x.atoms())


@functools.lru_cache(maxsize=1 << 13)
def _remembered(x: Index, facts: Facts) -> bool:
    # A search that fails uses its whole budget, and one example is usually enough to spare it.
    return not any(Example(*kind).refutes(x, facts) for kind in _EXAMPLES) and Prover().prove(x, facts)


def forget_proofs() -> None:
    """Empties the memory of answered queries, which keeps their variables alive."""
    _remembered.cache_clear()


_EXAMPLES = [(dims, named, last) for dims in (1 << 10, 1, 64) for named, last in ((1, False), (1 << 10, True))]


class Example(dict[Var, int]):
    """A value for each variable: one for the dims, one for other named values, and an end of each loop."""

    def __init__(self, dims: int, named: int, last: bool) -> None:
        self.dims, self.named, self.last = dims, named, last

    def __missing__(self, var: Var) -> int:
        if var.extent is None:
            return self.dims if var.is_dim else self.named
        self[var] = evaluate(var.extent, self) - 1
        self[var] = self[var] if self.last else min(self[var], 0)
        return self[var]

    def refutes(self, x: Index, facts: Facts) -> bool:
        done: dict[Call, int] = {}
        if evaluate(x, self, done) >= 0:
            return False
        divisors = [call.b for call in done if call.op in "//%"]
        if any(evaluate(fact, self, done) < 0 for fact in facts):
            return False
        return all(evaluate(divisor, self, done) > 0 for divisor in divisors) and min(self.values(), default=0) >= 0


class Prover:
    """Fourier-Motzkin elimination, innermost atom first, with a budget of steps."""

    def __init__(self, steps: int = 120) -> None:
        self.steps = steps

    def prove(self, x: Index, facts: Facts) -> bool:
        if x.const is not None:
            return x.const >= 0
        if evident(x):
            return True
        self.steps -= 1
        if self.steps < 0:
            return False
        return self.eliminate(x, max(x.atoms(), key=_key), facts)

    def eliminate(self, x: Index, atom: Atom, facts: Facts) -> bool:
        a, rest = x.split(atom)
        sign = -1 if evident(-a) else 1 if self.prove(a, facts) else -1 if self.prove(-a, facts) else 0
        if not sign:
            return False
        if isinstance(atom, Var) and atom.extent is not None and atom.extent.const is None:
            facts = tuple(dict.fromkeys((*facts, atom.extent - 1)))  # the variable has a value
        for scale, bound in self.bounds(atom, sign, facts):
            if self.prove(a * bound + rest * scale + (scale - 1), facts):  # an integer above -1 is at least 0
                return True
        if isinstance(atom, Call) and atom.op == ("min" if sign > 0 else "max"):
            if all(self.prove(a * side + rest, facts) for side in (atom.a, atom.b)):
                return True
        for fact in (fact for fact in facts if atom in fact.atoms()):
            weight, others = fact.split(atom)
            if weight.const is not None and weight.const * sign > 0:
                unused = tuple(other for other in facts if other is not fact)
                if self.prove(rest * abs(weight.const) - a * others * sign, unused):
                    return True
        return False

    def bounds(self, atom: Atom, sign: int, facts: Facts) -> Iterator[tuple[int, Index]]:
        """Pairs `(c, b)` with `c * atom >= b` if `sign` is positive, else `c * atom <= b`."""
        if sign > 0 and atom.nonnegative:
            yield 1, ZERO
        if isinstance(atom, Var | Data):
            if sign < 0 and atom.extent is not None:
                clamp = atom.extent.atom  # it has a value, so an extent of max(a, 0) is a
                is_clamped = isinstance(clamp, Call) and clamp.op == "max" and clamp.b is ZERO
                yield 1, (clamp.a if isinstance(clamp, Call) and is_clamped else atom.extent) - 1
            return
        assert isinstance(atom, Call)
        if atom.op == ("max" if sign > 0 else "min"):
            yield from ((1, atom.a), (1, atom.b))
        elif atom.op == "%" and sign < 0 and self.prove(atom.b, facts):
            yield 1, atom.b - 1
            if self.prove(atom.a, facts):
                yield 1, atom.a
        elif atom.op == "//" and self.prove(atom.b, facts):
            var = atom.a.var
            if sign < 0 and var is not None and var.extent is not None:
                whole, left = take_multiples(var.extent, atom.b)
                yield 1, whole - 1 if left is ZERO else (var.extent - 1) // atom.b
            if atom.b.const is not None:
                yield atom.b.const, atom.a - (atom.b - 1 if sign > 0 else 0)
            elif sign < 0 and self.prove(atom.a, facts):
                yield 1, atom.a
