"""Random inputs that a program accepts and makes something of.

Each input starts with the best distribution that its uses suggest. If the program then faults, or gives NaN or one
value throughout, a local search moves inputs down their lists of candidates, and takes back each move that was not
needed.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texpr import ranks
from texpr.checks.distributions import Distribution, Integers, candidates
from texpr.checks.intervals import Interval
from texpr.checks.uses import Column, Use, Uses, uses_of_inputs
from texpr.errors import InvalidValue, OutOfRange
from texpr.ir import index as ix
from texpr.ir.dtypes import Array, dtype_of
from texpr.ir.expr import Stage
from texpr.ir.index import Var
from texpr.ir.program import Input, Program

Arrays = dict[str, Any]
Choice = tuple[int, ...]  # for each part, the position of its distribution among its candidates
Flaw = Callable[[Choice], float]  # 0 if there is nothing to improve, and infinite for a fault

_ATTEMPTS = 48
_FEWEST_TO_VARY = 8  # fewer values may all be equal by chance


@dataclass(frozen=True, eq=False)
class Part:
    """An input, or a column of one, with the distributions that it may be drawn from."""

    stage: Input
    column: Column
    shape: tuple[int, ...]
    uses: Uses
    candidates: list[Distribution]


def is_constant(values: Array) -> bool:
    return values.size >= _FEWEST_TO_VARY and bool(np.all(values == values.flat[0]))


def flaw_of(outputs: Mapping[str, Array]) -> float:
    """How much of the outputs says nothing about a kernel. Some infinities are usual, as in a masked score."""
    total = 0.0
    for values in outputs.values():
        if values.size and dtype_of(values.dtype).is_float:
            with np.errstate(invalid="ignore"):
                total += float(np.isnan(values).mean()) + max(float(np.isinf(values).mean()) - 0.5, 0)
        total += is_constant(values) / 2
    return total


class Sampler:
    """Draws the inputs that are not `given`, at one set of sizes. `longest` limits the extents that come from data."""

    def __init__(
        self, program: Program, dims: Mapping[Var, int], given: Mapping[str, Any], longest: int = 1 << 62
    ) -> None:
        self.given, self.parts = given, list[Part]()
        for stage, columns in uses_of_inputs(program, dims).items():
            if stage.name in given:
                continue
            shape = tuple(ix.evaluate(extent, dims) for extent in stage.shape)
            has_one_more = bool(shape) and (stage.shape[-1] - 1).var is not None
            for column, uses in columns.items():
                options = candidates(uses, stage.dtype, has_one_more or Use.SHIFTED in uses, longest)
                self.parts.append(Part(stage, column, shape if column is None else shape[:-1], uses, options))
        self.first: Choice = (0,) * len(self.parts)

    def intervals(self) -> dict[Stage, Interval]:
        """The interval of each bounded integer input, as it is first drawn."""
        found: dict[Stage, Interval] = {}
        for part in self.parts:
            if isinstance(first := part.candidates[0], Integers):
                own = Interval(first.low, first.high)
                found[part.stage] = found.get(part.stage, own).hull(own)
        return found

    def draw(self, choice: Choice, seed: int, width: float = 0) -> Arrays:
        """A `width` up to 1 spreads floats over many magnitudes, and integers over all of their type."""
        inputs = dict(self.given)
        for number, (part, position) in enumerate(zip(self.parts, choice)):
            # Each part has its own stream, so that a move of one changes no other.
            rng = np.random.default_rng([seed, number])
            values = part.candidates[position].draw(part.shape, part.stage.dtype, rng, width)
            if part.column is None:
                inputs[part.stage.name] = values
            else:
                inputs[part.stage.name][..., part.column] = values
        return inputs

    def search(self, flaw: Flaw, attempts: int = _ATTEMPTS) -> Choice:
        """The choice with the least flaw that so many runs of the program find."""
        search = _Search(self.parts, flaw, self.first, attempts)
        every = range(len(self.parts))
        if search.flaw == math.inf:
            exact = [
                n for n, part in enumerate(self.parts) if not part.stage.dtype.is_float or Use.SUBSCRIPT in part.uses
            ]
            for movable in (exact, every):
                search.move_together(movable, enough=math.inf)
        search.move_together(every)
        search.move_singly(every)
        search.take_back()
        return search.best

    def refine(self, choice: Choice, flaw: Flaw, attempts: int) -> Choice:
        """Searches on under a stricter flaw, but moves only scalars and what has moved, so that no tensor narrows."""
        search = _Search(self.parts, flaw, choice, attempts)
        search.move_singly([n for n, part in enumerate(self.parts) if choice[n] or math.prod(part.shape) == 1][::-1])
        return search.best


class _Search:
    def __init__(self, parts: Sequence[Part], flaw: Flaw, start: Choice, attempts: int) -> None:
        self.parts, self.measure, self.attempts = parts, flaw, attempts
        self.best, self.flaw, self.tried = start, flaw(start), {start}

    def attempt(self, positions: Mapping[int, int], takes_ties: bool = False) -> bool:
        """Keeps a change if it is an improvement."""
        choice = tuple(positions.get(number, position) for number, position in enumerate(self.best))
        # A fault leaves nothing to check, so the search for a way out of one is not cut short.
        if choice in self.tried or (len(self.tried) > self.attempts and self.flaw < math.inf):
            return False
        self.tried.add(choice)
        flaw = self.measure(choice)
        if flaw < self.flaw or (takes_ties and flaw == self.flaw < math.inf):
            self.best, self.flaw = choice, flaw
        return self.best is choice

    def _steps(self, movable: Sequence[int]) -> Iterator[dict[int, int]]:
        last = {number: len(self.parts[number].candidates) - 1 for number in movable}
        for step in range(1, max(last.values(), default=0) + 1):
            yield {number: max(min(step, last[number]), self.best[number]) for number in movable}

    def move_together(self, movable: Sequence[int], enough: float = math.ulp(0)) -> None:
        """Several inputs may have to change before anything improves. It stops at a flaw under `enough`."""
        for positions in self._steps(movable):
            if self.flaw >= enough:
                self.attempt(positions)

    def move_singly(self, movable: Sequence[int]) -> None:
        for number in movable:
            for position in range(self.best[number] + 1, len(self.parts[number].candidates)):
                if 0 < self.flaw < math.inf:
                    self.attempt({number: position})

    def take_back(self) -> None:
        self.attempts, self.tried = self.attempts + len(self.parts), {self.best}
        for number in range(len(self.parts)):
            any(self.attempt({number: position}, takes_ties=True) for position in range(self.best[number]))


def copied(inputs: Mapping[str, Any]) -> Arrays:
    """Copies of the arrays, for a run that may write its state in place."""
    return {name: np.array(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()}


def random_inputs(
    program: Program, dims: Mapping[Var, int], given: Mapping[str, Any], run: Callable[[Arrays], Arrays]
) -> tuple[Arrays, Arrays]:
    """Random values for the inputs that are not given, and the outputs that `run` makes of them."""
    sampler = Sampler(program, dims, given)

    @functools.lru_cache(maxsize=1)
    def outcome(choice: Choice) -> tuple[Arrays, Arrays]:
        inputs = sampler.draw(choice, 0)
        return inputs, run(copied(inputs))

    return outcome(sampler.search(unless_faulty(lambda choice: flaw_of(outcome(choice)[1])), attempts_for(program)))


def unless_faulty(flaw: Flaw) -> Flaw:
    """Makes a subscript or a size from data that is out of range an infinite flaw."""

    def measure(choice: Choice) -> float:
        try:
            return flaw(choice)
        except (OutOfRange, InvalidValue):
            return math.inf

    return measure


def attempts_for(program: Program) -> int:
    """Ranks that exchange data must all run a program equally often, so they cannot each search on their own."""
    return 0 if program.collective and ranks.count() > 1 else _ATTEMPTS
