"""The gradient of a recurrence, which is another recurrence that takes the steps in reverse.

The forward loop keeps the state that each step starts from, and the backward step computes the rest again. A state that
is large beside the loop's inputs and results is kept only for each chunk of steps.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from texpr.dsl import trace
from texpr.dsl.loops import counted_loop
from texpr.dsl.replay import replayed
from texpr.dsl.scalar import Scalar
from texpr.dsl.tensor import Tensor, define, joined
from texpr.gradients.inversion import Read
from texpr.gradients.reads import gradient_of, whole
from texpr.gradients.terms import stage_of
from texpr.graph.axes import estimate
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Load, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Loop, Outcome, copy_of

_CHUNK = 64  # steps
_WORTH_RECOMPUTING = 4  # how many times larger than the loop's inputs and results all its states must be

Reads = dict[Stage, list[Read]]
# Takes the leaves, the serial of the first stage that may depend on them, and the outputs with their gradients.
Sweep = Callable[[Collection[Stage], int, Sequence[tuple[Stage, Tensor]]], Reads]


def _run_step(loop: Loop, number: Index, state: Sequence[Tensor]) -> list[Stage]:
    """Builds one step of a loop again, from a given state."""
    sources = [*(x.stage for x in state), *loop.sources[loop.states :]]
    return list(replayed(loop.body, sources, {loop.step: number}).values())


def _row(stack: Stage, number: Index) -> Tensor:
    return define(stack.name, stack.shape[1:], lambda p: Tensor(stack).at([number, *p])).astype(stack.dtype)


def has_large_state(loop: Loop) -> bool:
    def elements(stages: Sequence[Stage]) -> int:
        return sum(estimate(ix.product(stage.shape)) for stage in stages)

    steps, kept = estimate(loop.extent), list(loop.body.outputs.values())[loop.states :]
    others = elements(loop.sources) + steps * elements(kept)
    return steps >= 2 * _CHUNK and steps * elements(loop.sources[: loop.states]) > _WORTH_RECOMPUTING * others


def in_chunks(loop: Loop) -> list[Stage]:
    """Returns the results of a loop, computed by a loop over whole chunks of steps and one over the other steps."""

    def run(first: Index, count: Index, state: Sequence[Tensor]) -> list[Tensor]:
        return counted_loop(lambda t, now: [*map(Tensor, _run_step(loop, first + t, now))], state, count)

    chunks, length = loop.extent // _CHUNK, ix.index(_CHUNK)
    starts = [*map(Tensor, loop.sources[: loop.states])]
    head = counted_loop(lambda chunk, state: run(chunk * _CHUNK, length, state), starts, chunks, "chunk")
    tail = run(chunks * _CHUNK, loop.extent - chunks * _CHUNK, head[: loop.states])
    pairs = zip(head[loop.states :], tail[loop.states :])
    kept = [joined([most.reshape(chunks * _CHUNK, *most.dims[2:]), rest], 0) for most, rest in pairs]
    return [x.astype(x.dtype).stage for x in (*tail[: loop.states], *kept)]


def keeping_states(loop: Loop) -> Loop:
    """Returns a loop that also keeps the state that each step starts from, after its other results."""
    outputs = [*loop.body.outputs.values(), *(copy_of(x, "earlier") for x in loop.body.inputs[: loop.states])]
    return replace(loop, body=replace(loop.body, outputs={str(n): stage for n, stage in enumerate(outputs)}))


@dataclass(frozen=True)
class _Slice:
    """A read of another part of a source at each step, whose gradients are kept and put in their places afterwards."""

    source: Stage
    step: Var
    read: Read

    def after_the_loop(self, stack: Stage) -> Read:
        term, step = self.read.term, Var("t", stack.shape[0])
        value = ex.load(stack, [step, *term.loops])
        stacked = replace(term, value=value, gate=term.gate and value)
        return Read(self.read.subscripts, stacked).substituted({self.step: step}, (step, *term.steps))


def _is_slice(read: Read, step: Var) -> bool:
    changing = {step, *(size.dim for size in trace.current().sizes)}
    is_even = all(loop.size.is_size and changing.isdisjoint(loop.size.free) for loop in read.term.loops)
    places = [*map(ex.value_of, read.subscripts), *read.term.tests]
    is_known = not any(ex.contains(e, Load) or not e.free.isdisjoint(changing - {step}) for e in places)
    return is_even and is_known and any(step in x.free for x in read.subscripts)


class Reversal:
    """Builds the backward loop of a loop that `keeping_states` has made."""

    def __init__(self, loop: Loop, gradients: Mapping[int, Stage], active: Collection[Stage], sweep: Sweep) -> None:
        self.loop, self.gradients, self.sweep = loop, gradients, sweep
        self.floats = [number for number in range(loop.states) if loop.sources[number].dtype.is_float]
        self.sources = list(dict.fromkeys(source for source in loop.sources[loop.states :] if source in active))
        self.totals: list[Stage] = []  # the sources whose gradients add up in the state
        self.slices: list[_Slice] = []
        outputs = list(enumerate(loop.body.outputs.values()))[-loop.states :] if loop.states else []
        self.history = [Outcome(f"{loop.name}.states", x.dtype, (loop.extent, *x.shape), loop, n) for n, x in outputs]

    def reads(self) -> list[tuple[Stage, Read]]:
        """Returns what the loop adds to the gradients of its sources."""
        starts, known = [self.loop.sources[number] for number in self.floats], None
        while known != len(self.totals):  # only tracing a step shows which sources need a total
            known = len(self.totals)
            last = [self.gradients.get(number) or gradient_of(x, []) for number, x in zip(self.floats, starts)]
            initial = [*map(Tensor, (*last, *(gradient_of(source, []) for source in self.totals)))]
            results = [x.stage for x in counted_loop(self._step, initial, self.loop.extent, "back")]
        found = [(x, whole(result, gated=True)) for x, result in zip((*starts, *self.totals), results)]
        return found + [(x.source, x.after_the_loop(stack)) for x, stack in zip(self.slices, results[len(found) :])]

    def _step(self, back: Index, carried: list[Tensor]) -> list[Tensor]:
        loop, number, step = self.loop, self.loop.extent - 1 - back, back.var
        assert step is not None
        state = [_row(stack, number) for stack in self.history]
        first = ex.next_serial()
        outputs = _run_step(loop, number, state)
        seeds = [(outputs[n], gradient) for n, gradient in zip(self.floats, carried)]
        seeds += [(outputs[n], _row(stack, number)) for n, stack in self.gradients.items() if n >= loop.states]
        leaves = [state[n].stage for n in self.floats]
        reads = self.sweep([*leaves, *self.sources], first, seeds)

        so_far = dict(zip(self.totals, carried[len(leaves) :]))
        totals: dict[Stage, Stage] = {}
        self.slices = []
        for source in self.sources:
            own = [(read, part) for read in reads.get(source, ()) for part in [read.summed(f"d_{source.name}")]]
            self.slices += [_Slice(source, step, part) for _, part in own if _is_slice(part, step)]
            if rest := [read for read, part in own if not _is_slice(part, step)]:
                totals[source] = gradient_of(source, rest, so_far[source].stage if source in so_far else None)
        self.totals = list(totals)
        earlier = [gradient_of(leaf, reads.get(leaf, [])) for leaf in leaves]
        kept = [stage_of(f"d_{x.source.name}", x.read.term.loops, x.read.term.dense) for x in self.slices]
        # A loop needs something to compute, even if no gradient flows through it.
        return [*map(Tensor, (*earlier, *totals.values(), *kept))] or [define("none", (), lambda _: Scalar(ex.TRUE))]
