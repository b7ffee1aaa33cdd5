"""Spells indices in C, with each operation in 32 bits where its values are known to fit.

The terms of a sum that fit are added up first, so an address is a 64-bit base and one 32-bit offset.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from texpr.codegen.intervals import INT_MAX, Interval, Intervals
from texpr.ir import index as ix
from texpr.ir.index import Atom, Call, Facts, Index, Term, Var

_FITS = "(uint64_t)(a | b) >> 32 == 0"
_FLOORED = {
    "floordiv": "a / b - (a % b != 0 && (a < 0) != (b < 0))",
    "floormod": "a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
}
_TESTED = {"tested_div": "/", "tested_mod": "%"}


def _helpers() -> dict[str, str]:
    bodies = {"minimum": " return a < b ? a : b; ", "maximum": " return a > b ? a : b; "}
    bodies |= {name: f"\n  return b == 0 ? 0 : {result};\n" for name, result in _FLOORED.items()}
    found = {name: f"$ int64_t {name}(int64_t a, int64_t b) {{{body}}}" for name, body in bodies.items()}
    found |= {f"{name}32": f"$ int {name}32(int a, int b) {{{body}}}" for name, body in bodies.items()}
    for (name, symbol), result in zip(_TESTED.items(), _FLOORED.values()):
        found[name] = (
            f"$ int64_t {name}(int64_t a, int64_t b) {{\n  if (b == 0) return 0;\n"
            f"  if ({_FITS}) return (uint32_t)a {symbol} (uint32_t)b;\n  return {result};\n}}"
        )
    return found


HELPERS = _helpers()  # `$` stands for the qualifiers of a function


class Spelled(NamedTuple):
    text: str
    is_wide: bool  # whether C computes it in 64 bits

    @property
    def tight(self) -> str:
        """The text as an operand."""
        return self.text if re.fullmatch(r"\w+", self.text) else f"({self.text})"


def _joined(parts: list[tuple[bool, str]]) -> str:
    """Adds up texts, each with whether it is subtracted. Those that are come last."""
    text = "".join(f" {'-' if is_negative else '+'} {part}" for is_negative, part in sorted(parts, key=lambda p: p[0]))
    return "0" if not text else text[3:] if text[1] == "+" else f"-{text[3:]}"


class IndexPrinter:
    """Unless it `narrows`, everything has 64 bits. Where it `tests_divisions`, one of 64 bits tries 32 first."""

    def __init__(
        self, facts: Facts, name: Callable[[Var], str], helper: Callable[..., str], narrows: bool, tests_divisions: bool
    ) -> None:
        self.facts, self.name, self.helper = facts, name, helper
        self.narrows, self.tests_divisions = narrows, tests_divisions
        self.intervals = Intervals(facts)
        self.shorts: set[Var] = set()  # the variables that are `int`

    def declare(self, var: Var, value: Index | None = None) -> str:
        """Returns the type for a variable, whose value may be unknown."""
        if value is not None and ix.nonneg(value - 1, self.facts):
            self.facts += (var - 1,)
        values = self.intervals.learn(var, Interval() if value is None else self.intervals.of(value))
        return self._type(var, values.is_short)

    def declare_counter(self, var: Var, start: Index, stop: Index, step: Index) -> str:
        """Returns the type for a loop's variable, which also takes one value beyond its range."""
        first, end, stride = map(self.intervals.of, (start, stop, step))
        self.intervals.known[var] = Interval(first.low, max(end.high - 1, first.low))
        return self._type(var, first.is_short and end.high + stride.high <= INT_MAX)

    def _type(self, var: Var, fits: bool) -> str:
        (self.shorts.add if fits and self.narrows else self.shorts.discard)(var)
        return "int" if var in self.shorts else "int64_t"

    def spelled(self, x: Index) -> Spelled:
        if x.atom is not None:
            text, is_wide = self._atom(x.atom)
            # Callers add the text to a pointer or compare it, and a shift or a mask binds more loosely than that.
            is_bare = text.startswith("(") and not re.search(r" (>>|&) \d+\)$", text)
            return Spelled(text[1:-1] if is_bare else text, is_wide)
        short, room = [], float(INT_MAX)
        for term in sorted(x.terms, key=self._short_magnitude):
            if (room := room - self._short_magnitude(term)) >= 0:
                short.append(term)
        parts = {term: (term[1] < 0, self._term(term, term in short)) for term in x.terms}
        if 1 < len(short) < len(parts):
            is_negative = all(coefficient < 0 for _, coefficient in short)
            group = [(sign != is_negative, text) for term, (sign, text) in parts.items() if term in short]
            wide = [part for term, part in parts.items() if term not in short]
            return Spelled(_joined([*wide, (is_negative, f"({_joined(group)})")]), True)
        return Spelled(_joined(list(parts.values())), len(short) < len(parts))

    def _is_short(self, atom: Atom) -> bool:
        return atom in self.shorts or (
            self.narrows and isinstance(atom, Call) and self.intervals.of_atom(atom).is_short
        )

    def _short_magnitude(self, term: Term) -> float:
        """Returns a bound on each partial product of a term, which is infinite if one of its factors is no `int`."""
        factors = (
            max(self.intervals.of_atom(atom).magnitude, 1) if self._is_short(atom) else math.inf for atom in term[0]
        )
        return math.prod(factors, start=abs(term[1]))

    def _term(self, term: Term, is_short: bool) -> str:
        """Spells the magnitude of a term. In a wide one, a factor is widened before the product can overflow."""
        atoms, coefficient = term[0][::-1], abs(term[1])
        factors = list(map(self._atom, atoms))
        texts = ["(int)" * (is_short and factor.is_wide) + factor.text for factor in factors]
        leading = next((number for number, factor in enumerate(factors) if factor.is_wide), len(factors))
        if not is_short and coefficient <= INT_MAX:
            if not atoms:
                return f"(int64_t){coefficient}"
            if leading == len(atoms) or (leading and self._short_magnitude((atoms[:leading], coefficient)) > INT_MAX):
                texts[0] = f"(int64_t){texts[0]}"
        return " * ".join([str(coefficient)] * (coefficient != 1 or not atoms) + texts)

    def _atom(self, atom: Atom) -> Spelled:
        """Returns text that binds tightly."""
        if isinstance(atom, Var):
            return Spelled(self.name(atom), atom not in self.shorts)
        assert isinstance(atom, Call)
        a, b = self.spelled(atom.a), self.spelled(atom.b)
        is_wide = a.is_wide or b.is_wide or not self.narrows
        name = {"//": "floordiv", "%": "floormod", "min": "minimum", "max": "maximum"}[atom.op]
        if atom.op in ("//", "%"):
            divisor = atom.b.const
            is_shift = divisor is not None and divisor > 0 and divisor.bit_count() == 1
            if is_wide and self.tests_divisions and not is_shift:
                return Spelled(self.helper("tested_div" if atom.op == "//" else "tested_mod", a.text, b.text), True)
            if ix.nonneg(atom.a) and ix.nonneg(atom.b - 1, self.facts):
                return Spelled(f"({a.tight} {atom.op[0]} {b.tight})", is_wide)
            if divisor is not None and is_shift and self.narrows and not b.is_wide:
                rounded_down = f">> {divisor.bit_length() - 1}" if atom.op == "//" else f"& {divisor - 1}"
                return Spelled(f"({a.tight} {rounded_down})", is_wide)
        return Spelled(self.helper(name if is_wide else f"{name}32", a.text, b.text), is_wide)
