"""Sizes and inputs that a program accepts, for when the user gives none."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from texpr.errors import InvalidValue, OutOfRange
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.dtypes import BF16, BOOL, F16, F32, F64, Array
from texpr.ir.expr import Check, Expr, Reduce, Stage
from texpr.ir.index import Var
from texpr.ir.program import Input, Program, formulas, toposort

Dims = dict[Var, int]

TOLERANCES = {F64: 1e-10, F32: 1e-4, F16: 4e-3, BF16: 3e-2}  # of an output's largest value
_AWKWARD = (1, 2, 3, 5, 7, 15, 17, 31, 33, 63, 65, 127, 130, 257, 1031)
_MOST_WORK = 1 << 31  # keeps a trial of a whole model to seconds
_MOST_ELEMENTS = 1 << 23


def _is_valid(program: Program, dims: Dims) -> bool:
    sizes_exist = all(ix.evaluate(n, dims) >= 0 for stage in program.inputs for n in stage.shape)
    return sizes_exist and all(reference.holds(guard.condition, dims) for guard in program.guards)


def _is_quick(program: Program, dims: Dims) -> bool:
    work = 0
    for stage in program.stages:
        elements = ix.evaluate(ix.product(stage.shape), dims)
        totals = [node for e in formulas(stage) for node in ex.walk(e) if isinstance(node, Reduce)]
        terms = [ix.product(axis.size for axis in total.axes if axis.size.is_size) for total in totals]
        work += elements * max((ix.evaluate(count, dims) for count in terms), default=1)
        if elements > _MOST_ELEMENTS and any(extent.const is None for extent in stage.shape):
            return False
    return work <= _MOST_WORK


def complete_dims(program: Program, known: Mapping[Var, int], wanted: Mapping[Var, int], rng: random.Random) -> Dims:
    """`wanted` for the dims that are not known, with as few changes as the guards allow."""
    dims = {**wanted, **known}
    for attempt in range(5000):
        failing = [guard.condition for guard in program.guards if not reference.holds(guard.condition, dims)]
        if not failing and _is_valid(program, dims):
            return dims
        suspects = failing[0].free if failing else program.dims
        changeable = sorted((var for var in suspects if var not in known), key=lambda var: var.name)
        if not changeable:
            if known:
                return dims  # the call will say what is wrong with them
            break
        numbers = [n.value for e in failing for n in ex.walk(e) if isinstance(n, ex.Const) and n.dtype.is_int]
        numbers += [c.b.const or 0 for e in failing for n in ex.walk(e) for x in n.indices() for c in x.calls()]
        options = [
            *dims.values(),
            *(abs(n) + d for n in numbers for d in (0, 1)),
            1 << rng.randrange(11),
            rng.randrange(600),
        ]
        dims[rng.choice(changeable)] = rng.choice([size for size in options if size or attempt > 1000])
    raise InvalidValue(f"found no sizes that {program.name} accepts; give some with --dim")


def typical_dims(program: Program, known: Mapping[Var, int]) -> Dims:
    """Sizes to time a program at, where its user gives none. The first of three or more axes is taken for a batch."""
    ranks = {var: len(stage.shape) for stage in program.inputs for x in stage.shape[:1] for var in x.free}
    is_tokens = any(stage.dtype.is_int and len(stage.shape) == 2 for stage in program.inputs)
    return {var: 1 if ranks.get(var, 0) >= 3 - is_tokens else 128 for var in program.dims} | dict(known)


def awkward_dims(program: Program, known: Mapping[Var, int], count: int) -> Iterator[Dims]:
    """Sets of sizes that end just before or after a tile, then all ones, then one with an empty axis."""
    rng, seen = random.Random(0), []
    for trial in range(count):
        wanted = {var: 1 if trial == count - 2 else rng.choice(_AWKWARD) for var in program.dims}
        if wanted and trial == count - 1:
            wanted[rng.choice(program.dims)] = 0
        while not _is_quick(program, wanted | dict(known)) and max(wanted.values(), default=0) > 3:
            largest = max(wanted, key=wanted.__getitem__)
            wanted[largest] = wanted[largest] // 4 * 2 + 1
        if (dims := complete_dims(program, known, wanted, rng)) not in seen:
            seen.append(dims)
            yield dims


def _inputs_behind(e: Expr) -> list[Stage]:
    return [stage for stage in toposort(read.stage for read in ex.loads(e)) if isinstance(stage, Input)]


def _subscript_limits(program: Program, dims: Dims) -> tuple[dict[Stage, int], set[Stage]]:
    """For inputs that become subscripts, the smallest axis that they index; and those that give extents."""
    limits: dict[Stage, int] = {}
    extents: set[Stage] = set()
    for node in (node for stage in program.stages for e in formulas(stage) for node in ex.walk(e)):
        if isinstance(node, Check):
            for source in _inputs_behind(node.value):
                limits[source] = min(limits.get(source, 1 << 62), ix.evaluate(node.extent, dims))
        elif isinstance(node, Reduce):
            extents.update(source for e in node.operands() for source in _inputs_behind(e))
    return limits, extents


def random_inputs(
    program: Program, dims: Dims, given: Mapping[str, Any], run: Callable[[dict[str, Any]], dict[str, Array]]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Random values for the inputs that are not given, and what `run` makes of them.

    Integers start out wide. They narrow while they cause a bad index or, as masks do, a NaN.
    """
    limits, extents = _subscript_limits(program, dims)
    rng = np.random.default_rng(0)

    def draw(stage: Input, narrowing: int) -> Array:
        shape = [ix.evaluate(extent, dims) for extent in stage.shape]
        if stage.dtype.is_float:
            return np.asarray(rng.standard_normal(shape)).astype(stage.dtype.numpy)
        usual = 2 if stage.dtype is BOOL or narrowing else max(dims.values(), default=8) + 1 if stage in extents else 10
        limit = min(limits[stage] >> max(narrowing - 1, 0) * 2 if stage in limits else usual, stage.dtype.highest + 1)
        values = np.asarray(rng.integers(0, max(int(limit), 1), shape)).astype(stage.dtype.numpy)
        return np.sort(values, axis=-1) if stage in extents and shape else values

    can_narrow = any(stage.dtype.is_int and stage.name not in given for stage in program.inputs)
    attempts = 12 if can_narrow else 1
    for narrowing in range(attempts):
        inputs = {stage.name: draw(stage, narrowing) for stage in program.inputs if stage.name not in given} | dict(
            given
        )
        with contextlib.suppress(*[OutOfRange] * (narrowing < attempts - 1)):
            outputs = run(
                {name: np.array(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
            )
            if narrowing or not can_narrow or not any(np.any(value != value) for value in outputs.values()):
                break
    return inputs, outputs
