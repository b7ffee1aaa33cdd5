"""The samples of a check: inputs, the reference's outputs, and the error that each element is allowed."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from texpr.checks import tolerance
from texpr.checks.draws import Arrays, Choice, Sampler, attempts_for, flaw_of, unless_faulty
from texpr.checks.rounding import with_error_bounds
from texpr.checks.sizes import Dims
from texpr.checks.work import work
from texpr.errors import InvalidValue, OutOfRange
from texpr.graph.activations import keep_wide_outputs_exact
from texpr.graph.precision import Rules, lower_precision
from texpr.ir import expr as ex
from texpr.ir import reference
from texpr.ir.dtypes import Array
from texpr.ir.expr import Reduce
from texpr.ir.program import Program, formulas

_FEWEST_SAMPLES = 3  # where the sizes are fixed, the same ones are drawn again
_WIDE_SAMPLES = 2
_FEWEST_RUNS = 8
_SHORTEST_LIMIT = 64
_MOST_REDUCTIONS = 48  # in a deeper program the error bounds are far above the ceiling, and only cost time
# The error bounds have a wide margin in f32, so one may be this far above the ceiling before a right kernel could fail.
_MARGIN = 32e-4


@dataclass(frozen=True)
class Sample:
    dims: Dims
    inputs: Arrays
    expected: dict[str, Array]
    allowed: dict[str, Array]  # f64, in the shapes of the outputs
    is_stable: bool  # whether rounding cannot move any element by more than it is allowed
    sampler: Sampler
    choice: Choice
    runs: int  # how often a check can afford to run the reference at these sizes

    def wrong(self, outputs: Mapping[str, Array]) -> list[str]:
        """The names of the outputs in which some element is too far from the reference."""
        return [name for name, e in self.expected.items() if tolerance.exceeds(outputs[name], e, self.allowed[name])]


class Oracle:
    """The reference for a program as it is compiled, with the operands that `precision` lowers.

    Only a target that `stores_narrow` is allowed the error of rounding activations between its kernels.
    """

    def __init__(
        self, program: Program, precision: Rules = (), is_lowered: bool = False, stores_narrow: bool = False
    ) -> None:
        if stores_narrow and not is_lowered:
            program = keep_wide_outputs_exact(program)
        self.program = lower_precision(program, precision) if precision and not is_lowered else program
        self.precision = precision
        reductions = sum(ex.contains(e, Reduce) for stage in self.program.stages for e in formulas(stage))
        self.has_bounds = reductions <= _MOST_REDUCTIONS
        self._bounded, self._bounds = self.program, dict[str, str]()
        if self.has_bounds:
            self._bounded, self._bounds = with_error_bounds(self.program, stores_narrow)

    def outputs(self, dims: Dims, inputs: Arrays, program: Program | None = None) -> dict[str, Array]:
        # A program whose storage types have been lowered takes the same arrays as bytes.
        arrays = [inputs[stage.name].view(stage.dtype.numpy) for stage in self.program.inputs]
        return reference.run(program or self.program, arrays, dims)

    def judged(self, dims: Dims, inputs: Arrays) -> tuple[dict[str, Array], dict[str, Array], bool]:
        """The outputs, the error that each element is allowed, and whether rounding surely stays within that."""
        results = self.outputs(dims, inputs, self._bounded)
        expected, allowed, is_stable = {name: results[name] for name in self.program.outputs}, {}, True
        absent = 0 if self.has_bounds else math.inf
        for name, values in expected.items():
            bound = results[self._bounds[name]] if name in self._bounds else np.full(values.shape, absent)
            ceiling = tolerance.ceiling(values, self.precision)
            allowed[name] = np.asarray(np.fmin(bound, ceiling))
            is_stable &= bool(np.all(bound <= (ceiling and max(2 * ceiling, _MARGIN * tolerance.largest(values)))))
        return expected, allowed, is_stable


def _sampler(program: Program, dims: Dims, given: Mapping[str, Any], most_work: int) -> tuple[Sampler, float]:
    """Where the sizes are fixed and large, only shorter extents from data can still bound the work."""
    longest, needed = 1 << 62, work(program, dims)
    for limit in (_SHORTEST_LIMIT << shift for shift in range(12, -1, -1)):
        if needed > 4 * most_work:
            longest, needed = limit, work(program, dims, limit)
    return Sampler(program, dims, given, longest), needed


@dataclass
class _Drawing:
    """The draws from one seed at one set of sizes."""

    oracle: Oracle
    dims: Dims
    sampler: Sampler
    seed: int
    runs: int
    width: float = 0

    def __post_init__(self) -> None:
        self.sample = functools.lru_cache(maxsize=2)(self._sample)

    def _sample(self, choice: Choice) -> Sample:
        inputs = self.sampler.draw(choice, self.seed, self.width)
        return Sample(self.dims, inputs, *self.oracle.judged(self.dims, inputs), self.sampler, choice, self.runs)

    def flaw(self, choice: Choice) -> float:
        if choice == self.sampler.first:  # which is usually kept, so its bounds are worth having at once
            return flaw_of(self.sample(choice).expected)
        return flaw_of(self.oracle.outputs(self.dims, self.sampler.draw(choice, self.seed, self.width)))

    def stabilised(self, start: Choice) -> Sample:
        """A formula such as `1 - 0.999 ** step` magnifies rounding for some values of a scalar, and not for others."""
        flaw = flaw_of(self.sample(start).expected)

        def instability(choice: Choice) -> float:
            return math.inf if choice != start and self.flaw(choice) > flaw else not self.sample(choice).is_stable

        attempts = self.runs // 2 if self.oracle.has_bounds else 0
        return self.sample(self.sampler.refine(start, unless_faulty(instability), attempts))


def _ordinary(oracle: Oracle, dims: Dims, given: Mapping[str, Any], seed: int, most_work: int) -> Sample:
    sampler, needed = _sampler(oracle.program, dims, given, most_work)
    runs = min(attempts_for(oracle.program), max(int(_FEWEST_RUNS * most_work / max(needed, 1)), _FEWEST_RUNS))
    drawing = _Drawing(oracle, dims, sampler, seed, runs)
    return drawing.stabilised(sampler.search(unless_faulty(functools.cache(drawing.flaw)), runs))


def _wide(oracle: Oracle, ordinary: Sample, seed: int) -> Iterator[Sample]:
    """A sample like an ordinary one but over many magnitudes, which shows an epsilon, if rounding lets it be judged."""
    for width in (1, 0.5) if ordinary.runs and oracle.has_bounds else ():
        with contextlib.suppress(OutOfRange, InvalidValue):
            wide = _Drawing(oracle, ordinary.dims, ordinary.sampler, seed, ordinary.runs, width).stabilised(
                ordinary.choice
            )
            if wide.is_stable and flaw_of(wide.expected) <= flaw_of(ordinary.expected):
                yield wide
                return


def samples(oracle: Oracle, sizes: Iterable[Dims], given: Mapping[str, Any], most_work: int) -> list[Sample]:
    """One sample for each set of sizes at which some inputs are valid, and some further ones.

    `given` holds the inputs that are not to be drawn. `most_work` is what the sizes were chosen for.
    """
    found, program = dict[int, Sample](), oracle.program  # by seed
    for seed, dims in enumerate(sizes):
        try:
            found[seed] = _ordinary(oracle, dims, given, seed, most_work)
        except (OutOfRange, InvalidValue):
            if given or not program.dims:  # otherwise, at these sizes no subscript is in range
                raise
    cheap = [
        seed for seed, sample in found.items() if sample.sampler.parts and work(program, sample.dims) <= 4 * most_work
    ]
    while cheap and len(found) < _FEWEST_SAMPLES:
        cheap.append(seed := max(found) + 1)
        found[seed] = _ordinary(oracle, found[cheap[0]].dims, given, seed, most_work)
    return [*found.values(), *(wide for seed in cheap[:_WIDE_SAMPLES] for wide in _wide(oracle, found[seed], seed))]
