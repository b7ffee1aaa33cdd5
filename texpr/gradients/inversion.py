"""Turns the gradient of a read into a gather, by solving its subscripts for the loops around it.

A read `x[s(i)]` adds a term to `d_x[s(i)]` at each `i`. Where `p = s(i)` can be solved for `i`, each `d_x[p]` sums its
own terms instead, which needs no scatter:

    y[o] = sum[k](x[o + k] * w[k])        d_x[p] = sum[k](padded_d_y[p + k] * w[K - 1 - k])
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.dsl import trace
from texpr.dsl.proofs import Scope
from texpr.gradients.terms import Step, Term, guarded, has_reduction, point_of, scope_of, stage_of, stored, summed_to
from texpr.graph.axes import estimate, points
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Check, Expr, Stage
from texpr.ir.index import Call, Data, Index, IndexLike, Var

_MOST_CANDIDATES = 16  # that each element may test for a subscript that cannot be solved


@dataclass(frozen=True)
class Read:
    """A term of the gradient of some stage, and the element that it belongs to at each point of its loops."""

    subscripts: tuple[Index, ...]
    term: Term

    @property
    def loops(self) -> list[Var]:
        """The loops that choose the element, in the order of the subscripts and from the longest step down."""

        def place(loop: Var) -> tuple[int, int]:
            axis, x = next((axis, x) for axis, x in enumerate(self.subscripts) if loop in x.free)
            return axis, -_magnitude(x.stride(loop))

        return sorted((loop for loop in self.term.loops if any(loop in x.free for x in self.subscripts)), key=place)

    def substituted(self, values: dict[Var, IndexLike], steps: Sequence[Step]) -> "Read":
        term = self.term.substituted(values, steps)
        return Read(tuple(ex.substitute_index(x, values) for x in self.subscripts), term)

    def summed(self, name: str) -> "Read":
        """Returns it with only the loops that choose the element. Any reduction gets a stage."""
        term = summed_to(self.term, self.loops, [atom.value for x in self.subscripts for atom in x.data])
        return Read(self.subscripts, stored(name, term, order=self.loops) if has_reduction(term) else term)


def _magnitude(step: Index | None) -> int:
    return 0 if step is None else max(estimate(step), estimate(-step))


def _inside(x: IndexLike, extent: Index) -> list[Expr]:
    facts = trace.current().facts
    return [ex.compare("le", 0, x, facts), ex.compare("lt", x, extent, facts)]


def gathered(stage: Stage, axes: Sequence[Var], read: Read) -> Term | None:
    """Returns what a read adds to the element of a stage's gradient at `axes`, or None if that takes a scatter."""
    subscripts, places = _flattened(stage, [*map(_unchecked, read.subscripts)], axes)
    read = _without_divisions(Read(tuple(subscripts), read.term))
    if _Solver(read, places, axes).solved() is None:
        return None
    read = _without_overlaps(read).summed(f"d_{stage.name}")
    term = _Solver(read, places, axes).solved()
    return term and summed_to(term, axes)


def _unchecked(x: Index) -> Index:
    """A place that is out of range equals no element's, so a gather needs no check."""
    check = x.atom.value if isinstance(x.atom, Data) else None
    if not isinstance(check, Check):
        return x
    value, from_the_end = check.value, ex.op("lt", check.value, ex.value_of(0)) if check.wrap else ex.FALSE
    return ex.index_of(ex.op("select", from_the_end, ex.op("add", value, ex.value_of(check.extent)), value))


def _flattened(stage: Stage, subscripts: list[Index], axes: Sequence[Var]) -> tuple[list[Index], list[Index]]:
    """Joins the subscripts into which a reshape has cut one offset. Returns them, and the element's own."""
    places = point_of(axes)
    divided = [axis for axis, x in enumerate(subscripts) if any(call.op in "//%" for call in x.calls())]
    for start in (divided[0], divided[0] - 1) if divided else ():
        run = slice(max(start, 0), divided[-1] + 1)
        offset = ix.recombine(ix.flat(subscripts[run], stage.shape[run]))
        if not any(call.free - _dims(call.free) for call in offset.calls()):
            subscripts[run], places[run] = [offset], [ix.flat(places[run], stage.shape[run])]
            break
    return subscripts, places


def _dims(variables: frozenset[Var]) -> set[Var]:
    return {var for var in variables if var.is_dim}


def _without_divisions(read: Read) -> Read:
    """Splits each loop that a subscript divides into a quotient and a remainder."""
    for call in (call for x in read.subscripts for call in x.calls() if call.op in "//%" and call.b.is_size):
        loops = [loop for loop in read.term.loops if loop in call.a.free]
        if len(loops) != 1 or call.a.data or call.a.stride(loop := loops[0]) is not ix.ONE or not loop.size.is_size:
            continue
        if not scope_of(read.term.steps).proves(call.b - 1) and not ix.nonneg(call.b):
            continue
        whole, offset = ix.divide(call.a - loop, call.b)
        is_exact = offset is ix.ZERO and ix.equal(loop.size % call.b, ix.ZERO, trace.current().facts)
        high = Var(loop.name, loop.size // call.b if is_exact else ix.ceildiv(loop.size + offset, call.b))
        low = Var(f"{loop.name}_inner", call.b)
        value = high * call.b + low - offset
        subscripts = read.subscripts
        for old, new in zip(ix.divide(call.a, call.b), (high + whole, ix.index(low))):
            if isinstance(old.atom, Call):
                subscripts = tuple(ix.with_atom(x, old.atom, new) for x in subscripts)
        steps = list(read.term.steps)
        position = steps.index(loop)
        steps[position : position + 1] = [high, low, *([] if is_exact else _inside(value, loop.size))]
        split = Read(subscripts, read.term).substituted({loop: value}, steps)
        if sum(x.bulk for x in split.subscripts) < sum(x.bulk for x in read.subscripts):
            return _without_divisions(split)
    return read


@dataclass(frozen=True)
class _Window:
    """A subscript `stride * place + dilation * tap`, in which different points meet."""

    place: Var
    tap: Var
    stride: int
    dilation: int


def _window(x: Index, term: Term) -> _Window | None:
    loops = [loop for loop in term.loops if loop in x.free]
    if len(loops) != 2 or not all(loop.size.is_size for loop in loops):
        return None
    place, tap = loops
    if place.size.const is not None and place.size.const < estimate(tap.size):
        place, tap = tap, place
    stride, dilation = ((step.const or 0) if (step := x.stride(loop)) else 0 for loop in (place, tap))
    if stride <= 0 or not dilation or ix.nonneg(stride - 1 - abs(dilation) * (tap.size - 1)):
        return None
    return _Window(place, tap, stride, dilation)


def _without_overlaps(read: Read) -> Read:
    """Turns sliding windows around, so that no two points have the same element and the sum is a convolution again.

    With a stride, the taps are divided into phases, and each phase is a convolution with its share of them.
    """
    term = read.term
    found = [window for x in read.subscripts if (window := _window(x, term))]
    windows = [w for w in found if sum(not x.free.isdisjoint((w.place, w.tap)) for x in read.subscripts) == 1]
    places, taps = {w.place for w in windows}, {w.tap for w in windows}
    factors = ex.factors(term.value)
    sliding = [factor for factor in factors if not places.isdisjoint(factor.free)]
    if not sliding or not term.is_box or any(not taps.isdisjoint(factor.free) for factor in sliding):
        return read
    data = ex.fold("mul", sliding)
    if any(not taps.isdisjoint(test.free) or not test.free <= data.free | _dims(test.free) for test in term.tests):
        return read

    values: dict[Var, IndexLike] = {}
    padded: dict[Var, Var] = {}  # the axes of the padded data that stand for places
    at: dict[Var, Index] = {}
    loops = [loop for loop in term.loops if loop not in places | taps]
    inner, tests = list[Var](), list[Expr]()
    for w in windows:
        common = math.gcd(w.stride, w.dilation)
        phases, gap = w.stride // common, abs(w.dilation) // common
        count = ix.ceildiv(w.tap.size, phases)
        reach = gap * ix.maximum(count - 1, 0, trace.current().facts)
        place, phase, tap = Var(w.place.name, w.place.size + reach), Var("phase", phases), Var(w.tap.name, count)
        number = phases * (count - 1 - tap) + (phase if phases > 1 else 0)
        values[w.tap] = number if w.dilation > 0 else w.tap.size - 1 - number
        values[w.place] = place + gap * (tap + 1 - count)
        padded[w.place], at[w.place] = Var(w.place.name, w.place.size + 2 * reach), place + gap * tap
        loops += [place, phase] if phases > 1 else [place]
        inner.append(tap)
        tests.append(ex.compare("lt", number, w.tap.size))

    own = [loop for loop in term.loops if loop in data.free or loop in places]
    shifted: dict[Var, IndexLike] = {old: new - (new.size - old.size) // 2 for old, new in padded.items()}
    edges = [test for old, x in shifted.items() for test in _inside(x, old.size) if test is not ex.TRUE]
    body = guarded(edges, ex.substitute(guarded(term.tests, data), shifted))
    source = stage_of("padded", [padded.get(loop, loop) for loop in own], body, term.narrow)
    weights = [ex.substitute(factor, values) for factor in factors if factor not in sliding]
    value = ex.fold("mul", [ex.load(source, [at.get(loop, loop) for loop in own]), *weights])
    outer = [test for test in term.tests if places.isdisjoint(test.free)]
    steps: tuple[Step, ...] = (*loops, *inner, *outer, *(test for test in tests if test is not ex.TRUE))
    turned = Term(steps, value, value if term.is_masked else None, term.narrow)
    return Read(tuple(ex.substitute_index(x, values) for x in read.subscripts), turned)


class _Solver:
    """Solves `subscripts == places` for as many loops as it can. Each solution is given with tests of its range."""

    def __init__(self, read: Read, places: Sequence[Index], axes: Sequence[Var]) -> None:
        self.term, self.axes = read.term, axes
        self.scope = scope_of(read.term.steps)
        self.equations = list(zip(read.subscripts, places))
        self.open = read.term.loops
        self.values: dict[Var, IndexLike] = {}

    def solved(self) -> Term | None:
        """Returns the term with the element's axes as its first loops."""
        while linear := [equation for equation in self.equations if self._digits(equation[0])]:
            equation = min(linear, key=lambda equation: len(equation[0].free.intersection(self.open)))
            self.equations.remove(equation)
            self._solve(*equation)
        searched = [loop for loop in self.open if any(loop in x.free for x, _ in self.equations)]
        if (points(searched).const or math.inf) > _MOST_CANDIDATES:
            return None
        steps: list[Step] = [*self.axes, *(loop for loop in self.open if loop.size.is_size)]
        for step in self.term.steps:
            if isinstance(step, Var) and step in self.values:
                value = ix.index(self.values[step])
                if not value.free - _dims(value.free) <= set(steps):  # it needs a ragged loop that comes later
                    return None
                steps += _inside(value, step.size)
            elif step not in steps:
                steps.append(step)
        steps += [ex.compare("eq", x, place, trace.current().facts) for x, place in self.equations]
        return self.term.substituted(self.values, steps)

    def _digits(self, x: Index) -> list[tuple[Var, Index, int]]:
        """Returns each open loop in `x` with the size and the sign of its step, if `x` is linear in them."""
        found = []
        for loop in (loop for loop in self.open if loop in x.free):
            if (step := x.stride(loop)) is None or not step.is_size:
                return []
            sign = next((sign for sign in (1, -1) if self.scope.proves(step * sign - 1)), 0)
            if not sign:
                return []
            found.append((loop, step * sign, sign))
        return found

    def _solve(self, x: Index, place: Index) -> None:
        def rank(digit: tuple[Var, Index, int]) -> tuple[bool, int, int]:
            return not digit[0].size.is_size, estimate(digit[1]), estimate(digit[0].size)

        *lower, (loop, step, sign) = sorted(self._digits(x), key=rank)
        # Counted from its other end, a loop that falls is a digit like the others.
        low = ix.total(size * (own if way == sign else own.size - 1 - own) for own, size, way in lower)
        rest = x * sign - step * loop - low
        is_digit = all(own.size.is_size for own, _, _ in lower) and self.scope.proves(step - 1 - low)
        low, target = (low, place * sign - rest) if is_digit else (ix.ZERO, place * sign - rest - low)
        is_doubtful = any(Scope(tuple(self.axes)).doubtful_divisors(place // step))
        value, remainder = ix.divide(target, ix.maximum(step, 1) if is_doubtful else step, trace.current().facts)
        self.open.remove(loop)
        known: dict[Var, IndexLike] = {loop: value}
        self.values = {var: ex.substitute_index(ix.index(old), known) for var, old in self.values.items()}
        self.values |= known
        pending = [(ex.substitute_index(a, known), ex.substitute_index(b, known)) for a, b in self.equations]
        self.equations = [*pending, (low, remainder)]
