"""Finds the reasons why a broken kernel could match the reference on a set of samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from texpr.checks.distributions import Integers
from texpr.checks.draws import is_constant
from texpr.checks.samples import Oracle, Sample
from texpr.errors import InvalidValue, OutOfRange
from texpr.ir.program import Input, toposort

_REDRAWS = 4
_FIRST_SEED = 1000  # beyond those of the samples


def _of_outputs(oracle: Oracle, samples: Sequence[Sample]) -> Iterator[str]:
    if not any(values.size for sample in samples for values in sample.expected.values()):
        yield "every output is empty"
    for name, stage in oracle.program.outputs.items():
        each = [values.ravel() for sample in samples if (values := sample.expected[name]).size]
        if not each or not any(isinstance(source, Input) for source in toposort([stage])):
            continue
        each = [values.astype(np.float64) for values in each] if stage.dtype.is_float else each
        # Each sample counts alike, since a large one with an empty axis may be nothing but 0 / 0.
        if (share := np.mean([np.isnan(values).mean() for values in each])) > 0.5:
            yield f"{share:.0%} of {name} is NaN"
        elif not any(np.isfinite(values).any() for values in each):
            yield f"no element of {name} is finite"
        elif is_constant(np.concatenate(each)):
            yield f"every element of {name} is {each[0][0]}"


def _narrowed(samples: Sequence[Sample]) -> Iterator[str]:
    """A length or a table may have been valid only with values too small to check it."""
    widths: dict[str, tuple[int, int]] = {}  # the widest that it was drawn from, and that its uses suggest
    for sample in samples:
        for part, position in zip(sample.sampler.parts, sample.choice):
            first, chosen = part.candidates[0], part.candidates[position]
            if isinstance(first, Integers) and isinstance(chosen, Integers) and 0 not in part.shape:
                drawn, suggested = widths.get(part.stage.name, (0, 0))
                widths[part.stage.name] = max(drawn, abs(chosen.high)), max(suggested, first.high - first.low)
    for name, (drawn, suggested) in widths.items():
        if drawn <= 1 and suggested > 3:
            yield f"{name} was drawn no larger than {drawn}"


def _has_effect(oracle: Oracle, sample: Sample, name: str, seed: int) -> bool:
    inputs = sample.inputs | {name: sample.sampler.draw(sample.choice, seed)[name]}
    try:
        return bool(sample.wrong(oracle.outputs(sample.dims, inputs)))
    except (OutOfRange, InvalidValue):
        return False


def _without_effect(oracle: Oracle, samples: Sequence[Sample]) -> Iterator[str]:
    """Draws each input again. If the outputs would pass all the same, so would a kernel that ignores it."""
    smallest_first = sorted(samples, key=lambda sample: sum(np.size(value) for value in sample.inputs.values()))
    for stage in oracle.program.stages:
        usable = [
            sample
            for sample in smallest_first
            if sample.runs and any(part.stage is stage and 0 not in part.shape for part in sample.sampler.parts)
        ]
        trials = ((sample, _FIRST_SEED + redraw) for redraw in range(_REDRAWS) for sample in usable)
        if usable and not any(_has_effect(oracle, sample, stage.name, seed) for sample, seed in trials):
            yield f"no output changes when {stage.name} does"


def weaknesses(oracle: Oracle, samples: Sequence[Sample]) -> list[str]:
    """A sentence for each reason. There are none if the samples make a sound check."""
    return [*_of_outputs(oracle, samples), *_narrowed(samples)] or [*_without_effect(oracle, samples)]
