"""Compares a target with the reference, and finds the first kernel that differs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from texpr.errors import OutOfRange, SimulationError
from texpr.ir import index as ix
from texpr.ir.dtypes import BF16, Array, dtype_of
from texpr.ir.index import Var
from texpr.ir.program import Input, Program, StageRewriter, transform
from texpr.pipeline import backend_for, build
from texpr.runtime.arguments import checked, plain
from texpr.runtime.backend import Generated, readable
from texpr.runtime.module import Module
from texpr.runtime.samples import TOLERANCES, Dims, awkward_dims, random_inputs
from texpr.targets.registry import Options

_TRIALS = 8


@dataclass(frozen=True)
class Trial:
    dims: dict[str, int]
    error: float  # the largest, as a share of its output's largest value
    failure: str | None = None


def relative_error(actual: Array, expected: Array) -> float:
    if not dtype_of(expected.dtype).is_float:
        return 0.0 if np.array_equal(actual, expected) else np.inf
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    return float(np.abs(got[finite] - wanted[finite]).max(initial=0) / (np.abs(wanted[finite]).max(initial=0) or 1))


def differs(actual: Array, expected: Array, options: Options) -> bool:
    """A lowered operand may round the other way."""
    lowered = [TOLERANCES.get(dtype, TOLERANCES[BF16]) for _, dtype in options.precision]
    return relative_error(actual, expected) > max([TOLERANCES.get(dtype_of(expected.dtype), 0), *lowered])


def _first_wrong_kernel(module: Module, target: str, options: Options, inputs: Mapping[str, Any], dims: Dims) -> str:
    """Compiles the program again with every tensor that passes between kernels as an output."""
    assert isinstance(module._backend, Generated)
    schedule = module._backend.schedule
    makers = {
        stage: launch.kernel.name
        for step in schedule.steps
        for launch in step.variants[0].launches
        for stage in launch.stages
        if stage in launch.arguments or stage in schedule.graph.homes
    }
    exposed = replace(schedule.graph.program, outputs={str(n): stage for n, stage in enumerate(makers)})
    exposed = transform(
        exposed, lambda s, new: replace(s, inout=False) if isinstance(s, Input) else StageRewriter(new).stage(s)
    )
    arrays = [plain(checked(inputs[s.name], s.name, s.dtype, exposed.name), s.dtype) for s in exposed.inputs]
    results = []
    for where in (target, "reference"):
        outputs = [np.zeros([ix.evaluate(n, dims) for n in stage.shape], stage.dtype.numpy) for stage in makers]
        buffers = arrays + outputs
        run = backend_for(exposed, where, replace(options, precision=(), plans="")).prepare(
            [dims[var] for var in exposed.dims]
        )
        run(buffers if where == "reference" else list(map(readable, buffers)))
        results.append(outputs)
    for (stage, kernel), actual, expected in zip(makers.items(), *results):
        if differs(actual, expected, options):
            return f"the first kernel that differs is {kernel}, in {stage.name}"
    return "no single kernel differs by more than the tolerance"


def verify(
    program: Program, target: str, options: Options, given: Mapping[str, Any], known: Mapping[Var, int]
) -> Iterator[Trial]:
    """`given` are the user's inputs, and `known` the dims that follow from them."""
    module, reference = build(program, target, options), build(program, "reference", options)
    for dims in awkward_dims(program, known, _TRIALS):
        try:
            inputs, expected = random_inputs(program, dims, given, reference.run)
        except OutOfRange:
            if given or not program.dims:
                raise
            continue  # at these sizes no index is in range
        sizes = {var.name: size for var, size in dims.items()}
        try:
            actual = module.run(
                {name: np.array(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
            )
        except SimulationError as error:
            yield Trial(sizes, np.inf, str(error))
            continue
        worst = max(relative_error(actual[name], expected[name]) for name in expected)
        wrong = [name for name in expected if differs(actual[name], expected[name], options)]
        culprit = _first_wrong_kernel(module, target, options, inputs, dims) if wrong else None
        yield Trial(sizes, worst, culprit and f"{', '.join(wrong)} differs from the reference; {culprit}")
