"""Follows a route without running it: to tell a user what the host does, and which parts run at some sizes."""

from collections.abc import Iterator

from texpr.errors import InvalidValue
from texpr.flow.parts import HostRounds, Part, Route
from texpr.ir import index as ix
from texpr.ir.expr import Stage
from texpr.ir.index import Var
from texpr.ir.program import Program
from texpr.ir.text import Names


def parts_at(route: Route, dims: dict[Var, int]) -> Iterator[tuple[Program, dict[Var, int]]]:
    """Yields each part that runs, with its dims. A size from data that is not given is taken at its capacity."""
    sizes = {size.dim: size for size in route.program.sizes}

    def settle(dim: Var) -> None:
        if dim not in dims and (most := sizes[dim].most) is not None:
            dims[dim] = ix.evaluate(most, dims)
        elif dim not in dims:
            raise InvalidValue(f"{route.program.name} needs a size for {dim}, which a call takes from its data")

    for leg in route.legs:
        if isinstance(leg, Part):
            yield leg.program, {dim: dims[dim] for dim in leg.program.dims}
            for size in leg.sizes:
                settle(size.dim)
            continue
        loop = leg.loop
        if loop.stops and loop.extent.var:
            settle(loop.extent.var)
        # A size of the state that changes is taken as it starts, or as it ends if that is given.
        for number, (state, start) in enumerate(zip(loop.body.inputs[: loop.states], loop.sources)):
            last = next((x for x in leg.outcomes if x.number == number), start)
            for inner, first, end in zip(state.shape, start.shape, last.shape):
                if inner.var in loop.varying and inner.var and end.var:
                    dims[inner.var] = dims.setdefault(end.var, ix.evaluate(first, dims))
                elif inner.var in loop.varying and inner.var:
                    dims[inner.var] = ix.evaluate(first, dims)
        for step in range(ix.evaluate(loop.extent, dims)):
            yield from parts_at(leg.body, dims | {loop.step: step})


def route_text(route: Route) -> str:
    """Returns what the host does in a call, line by line."""
    inputs: dict[Stage, str] = {stage: stage.name for stage in route.program.inputs}
    lines = list(_lines(route, inputs, Names(inputs.values())))
    return "\n".join([f"{route.program.name} depends on its data, so the host runs it in parts:", *lines])


def _lines(route: Route, given: dict[Stage, str], names: Names) -> Iterator[str]:
    labels = dict(given)
    for leg in route.legs:
        reads = [labels[stage] for stage in leg.reads]
        if isinstance(leg, HostRounds):
            yield from (f"  {line}" for line in _rounds(leg, reads, labels, names))
            continue
        results = [names.fresh(name) for name in leg.program.outputs]
        labels |= zip(leg.writes, results)
        reads += (f"an empty array of shape [0, {dim}]" for dim in leg.given)
        yield f"  {', '.join(results)} = {leg.program.name}({', '.join(reads)})"
        counted = {size.dim for size in leg.sizes}
        yield from (f"  the size {size.dim} is the value of {labels[size.source]}" for size in leg.sizes)
        for stage, name in zip(leg.writes, results):
            if any(not counted.isdisjoint(size.free) for size in stage.shape):
                yield f"  {name} is cut to [{', '.join(map(str, stage.shape))}]"


def _rounds(rounds: HostRounds, reads: list[str], labels: dict[Stage, str], names: Names) -> Iterator[str]:
    loop = rounds.loop
    states = [names.fresh("state") for _ in range(loop.states)]
    yield f"{', '.join(states)} = {', '.join(reads[: loop.states])}"
    yield f"for {loop.step} from 0, while {states[0]}:" if loop.stops else f"for each {loop.step} < {loop.extent}:"
    yield from _lines(rounds.body, dict(zip(rounds.body.program.inputs, [*states, *reads[loop.states :]])), names)
    yield f"  the first results of that are the next {', '.join(states)}"
    for outcome in rounds.outcomes:
        labels[outcome] = states[outcome.number] if outcome.number < loop.states else names.fresh("kept")
        if outcome.number >= loop.states:
            yield f"  its result number {outcome.number + 1} is added to the stack {labels[outcome]}"
