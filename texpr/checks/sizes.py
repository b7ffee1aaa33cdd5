"""Sizes that a program accepts, for when the user gives none."""

import contextlib
import itertools
import random
from collections.abc import Iterator, Mapping

from texpr.checks.work import work
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.index import Var
from texpr.ir.program import Program

Dims = dict[Var, int]

_AWKWARD = (1, 2, 3, 5, 7, 15, 17, 31, 33, 63, 65, 127, 130, 257, 1031)
_ROUNDS = 24
_WORK_OF_A_LAYER = 1 << 23  # of a wide layer, at sizes of 1
_MOST_LAYERS = 32


def _is_valid(program: Program, dims: Dims) -> bool:
    sizes_exist = all(ix.evaluate(n, dims) >= 0 for stage in program.inputs for n in stage.shape)
    return sizes_exist and all(reference.holds(guard.condition, dims) for guard in program.call_guards)


def complete_dims(program: Program, known: Mapping[Var, int], wanted: Mapping[Var, int], rng: random.Random) -> Dims:
    """`wanted` for the dims that are not known, with as few changes as the guards allow."""
    dims = {**wanted, **known}
    for attempt in range(5000):
        failing = [guard.condition for guard in program.call_guards if not reference.holds(guard.condition, dims)]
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


def _shrunk(program: Program, known: Mapping[Var, int], wanted: Mapping[Var, int], most_work: float) -> Dims:
    """The sizes, with the largest halved until a run takes at most so much work, or all are tiny."""
    free = {var: size for var, size in wanted.items() if var not in known}
    while max(free.values(), default=0) > 3 and work(program, free | dict(known)) > most_work:
        largest = max(free, key=free.__getitem__)
        half = free[largest] // 4 * 2 + 1
        # Two equal sizes would hide a kernel that takes one for the other.
        free[largest] = next((size for size in range(half, half // 2, -1) if size not in free.values()), half)
    return free


def affordable_dims(
    program: Program, known: Mapping[Var, int], wanted: Mapping[Var, int], most_work: int, rng: random.Random
) -> Dims:
    """Valid sizes near `wanted`, which add at most about so much work to the least that a run takes.

    A whole model does much work at any size. It may add more, or none of its products would reach a second tile.
    """
    least = work(program, dict.fromkeys(wanted, 1) | dict(known))
    limit = 1.25 * least + most_work * min(max(least / _WORK_OF_A_LAYER, 1), _MOST_LAYERS)
    tried = [complete_dims(program, known, _shrunk(program, known, wanted, limit), rng)]
    with contextlib.suppress(InvalidValue):  # the search for valid sizes is random, and some are already in hand
        while len(tried) < _ROUNDS and work(program, tried[-1]) > 2 * limit:  # a guard may make a size large again
            tried.append(complete_dims(program, known, _shrunk(program, known, tried[-1], limit), rng))
    return min(tried, key=lambda dims: work(program, dims))


def awkward_dims(program: Program, known: Mapping[Var, int], count: int, most_work: int) -> Iterator[Dims]:
    """Sets of sizes that end just before or after a tile, then all ones, then one with an empty axis."""
    rng, seen = random.Random(0), []
    for trial in range(count):
        # An axis of 1 or 2 hides many faults, so the first trials have none.
        sizes = [1] if trial == count - 2 else [*_AWKWARD[2 if trial < 2 else 0 :]]
        wanted = dict(zip(program.dims, itertools.cycle(rng.sample(sizes, len(sizes)))))
        if wanted and trial == count - 1:
            wanted[rng.choice(program.dims)] = 0
        if (dims := affordable_dims(program, known, wanted, most_work, rng)) not in seen:
            seen.append(dims)
            yield dims
