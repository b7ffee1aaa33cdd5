"""Compares a target with the reference, and finds the first kernel that differs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from texpr.checks import tolerance
from texpr.checks.draws import copied
from texpr.checks.samples import Oracle, Sample, samples
from texpr.checks.sizes import awkward_dims
from texpr.checks.weakness import weaknesses
from texpr.errors import InvalidValue, OutOfRange, SimulationError
from texpr.graph.precision import Rules
from texpr.ir import index as ix
from texpr.ir.dtypes import Array
from texpr.ir.index import Var
from texpr.ir.program import Input, Outcome, Program, StageRewriter, all_stages, transform
from texpr.pipeline import backend_for
from texpr.runtime.arguments import plain
from texpr.runtime.backend import Generated, readable
from texpr.runtime.module import Module, artifact_of
from texpr.targets.registry import Options

_SETS_OF_SIZES = 8
_MOST_WORK = 1 << 25  # which keeps a sample to about a second under a simulator


@dataclass(frozen=True)
class Check:
    samples: list[Sample]
    weaknesses: list[str]


@dataclass(frozen=True)
class Trial:
    dims: dict[str, int]
    error: float  # the largest, as a share of its output's largest value
    failure: str | None = None


def check_for(
    program: Program,
    precision: Rules,
    given: Mapping[str, Array],
    known: Mapping[Var, int],
    stores_narrow: bool = False,
) -> Check:
    """The samples that targets are held to. `given` are the user's inputs, and `known` the dims that follow."""
    oracle = Oracle(program, precision, stores_narrow=stores_narrow)
    given = {name: plain(array) for name, array in given.items()}
    found = samples(oracle, awkward_dims(program, known, _SETS_OF_SIZES, _MOST_WORK), given, _MOST_WORK)
    if not found:
        raise InvalidValue(f"found no inputs that {program.name} accepts; give some with --input")
    return Check(found, weaknesses(oracle, found))


def _first_wrong_kernel(module: Module, target: str, options: Options, sample: Sample) -> str:
    """Compiles the program again with every tensor that passes between kernels as an output."""
    if artifact_of(module).outline:
        return "the program runs in parts, so no kernel is singled out"
    compiled = artifact_of(module).backend
    assert isinstance(compiled, Generated)
    schedule = compiled.schedule
    inner = {stage for step in schedule.graph.steps.values() for stage in all_stages(step.graph.program)}
    makers = {
        stage: launch.kernel.name
        for step in schedule.steps
        for launch in step.variants[0].launches
        for stage in launch.stages
        if (stage in launch.arguments or stage in schedule.graph.homes) and stage not in inner
    }
    # The results of a loop stand for all of its kernels.
    makers |= {x: f"one of the loop {x.loop.name}" for x in schedule.graph.program.stages if isinstance(x, Outcome)}
    makers = {stage: makers[stage] for stage in schedule.graph.program.stages if stage in makers} if inner else makers
    exposed = replace(schedule.graph.program, outputs={str(n): stage for n, stage in enumerate(makers)})
    exposed = transform(
        exposed, lambda s, new: replace(s, inout=False) if isinstance(s, Input) else StageRewriter(new).stage(s)
    )
    outputs = [np.zeros([ix.evaluate(n, sample.dims) for n in stage.shape], stage.dtype.numpy) for stage in makers]
    backend = backend_for(exposed, target, replace(options, precision=(), plans=""))
    run = backend.prepare([sample.dims[var] for var in exposed.dims])
    run([readable(array) for array in (*(sample.inputs[stage.name] for stage in exposed.inputs), *outputs)])
    oracle = Oracle(exposed, options.precision, True, schedule.machine.strategy.stores_narrow)
    expected, allowed, _ = oracle.judged(sample.dims, sample.inputs)
    for (stage, kernel), actual, name in zip(makers.items(), outputs, exposed.outputs):
        if tolerance.exceeds(actual, expected[name], allowed[name]):
            return f"the first kernel that differs is {kernel}, in {stage.name}"
    return "no single kernel differs by more than the tolerance"


def verify(module: Module, target: str, options: Options, check: Check) -> Iterator[Trial]:
    """Runs each sample on a module that was compiled for `target` with `options`."""
    culprit = None
    for sample in check.samples:
        sizes = {var.name: size for var, size in sample.dims.items()}
        try:
            actual = module.run(copied(sample.inputs))
        except (OutOfRange, SimulationError) as error:
            yield Trial(sizes, np.inf, str(error))
            continue
        worst = max(tolerance.relative_error(actual[name], values) for name, values in sample.expected.items())
        if wrong := sample.wrong(actual):
            # The search costs a compile, and one fault is usually behind every failure.
            where = "" if culprit else f"; {(culprit := _first_wrong_kernel(module, target, options, sample))}"
            yield Trial(sizes, worst, f"{_difference(sample, wrong[0], actual[wrong[0]])}{where}")
        else:
            yield Trial(sizes, worst)


def _difference(sample: Sample, name: str, actual: Array) -> str:
    is_wrong = tolerance.errors(actual, sample.expected[name]) > sample.allowed[name]
    return tolerance.describe(name, is_wrong, actual, sample.expected[name])
