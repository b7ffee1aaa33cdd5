"""Moves work across the edges of loops.

Out go the parts of a step that do not depend on the state, if they are heavy or are read many times: they are computed
for all steps at once, so that the input product of a recurrent layer is one large matmul. In come the weights, which a
body can then fold and pack, and the maps that a step would read just once, which then need no memory.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from texpr.graph.normalize import always_in_range
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.bodies import closed_body, with_bodies
from texpr.ir.expr import Apply, Check, Expr, Load, Reduce, Stage
from texpr.ir.index import Facts, Index, Var
from texpr.ir.program import (
    Compute,
    Loop,
    Outcome,
    Program,
    Scan,
    Scatter,
    StageRewriter,
    axes_for,
    compute,
    dims_used,
    formulas,
    producers,
    relinked,
    taken_whole,
    transform,
    weights_of,
)

_DEEPEST = 16  # maps that are opened within each other


def fixed_weights(program: Program) -> set[Stage]:
    """Returns the stages that follow from constants alone, whatever the dims."""
    found: set[Stage] = set()
    weights = weights_of(program)
    for stage in program.stages:
        if stage in weights and not dims_used(stage) and found.issuperset(producers(stage)):
            found.add(stage)
    return found


def is_view(stage: Stage) -> bool:
    """Returns whether a stage only moves or converts the elements of another, or is a cheap formula of its indices."""
    if not isinstance(stage, Compute):
        return False
    read = stage.body.args[0] if isinstance(stage.body, Apply) and stage.body.op == "cast" else stage.body
    if isinstance(read, Load):
        return not read.operands()
    return not ex.contains(read, Load) and not ex.contains(read, Reduce) and ex.cost(read) <= 4


def _long_sizes(stage: Stage) -> tuple[Index, ...]:
    return tuple(size for size in stage.shape if size is not ix.ONE)


def _reads_in(stage: Stage) -> Iterator[tuple[Load, bool]]:
    """Yields each read of a stage's formulas, and whether it is repeated along some loop around it."""

    def within(e: Expr, loops: tuple[Var, ...]) -> Iterator[tuple[Load, bool]]:
        for node in ex.walk(e, scopes=False):
            if isinstance(node, Load):
                yield node, any(axis not in node.free and axis.size is not ix.ONE for axis in loops)
            for inner in node.scoped():
                yield from within(inner, loops + node.axes if isinstance(node, Reduce) else loops)

    for formula in formulas(stage):
        assert isinstance(stage, Compute | Scatter)
        yield from within(formula, stage.axes)


class _Opener(StageRewriter):
    """Rewrites a stage of a body to read the program around it, through the views there and the `private` maps."""

    def __init__(self, new: dict[Stage, Stage], outside: Collection[Stage], private: set[Stage], step: Var) -> None:
        super().__init__(new)
        self.outside, self.private, self.step = outside, private, step
        self.depth = 0
        self.loops: list[Var] = []

    def bind(self, axes: Sequence[Var]) -> tuple[Var, ...]:
        self.loops += (fresh := super().bind(axes))
        return fresh

    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        read = ex.load(source := self.new.get(stage, stage), subscripts)
        if source not in self.outside or not isinstance(source, Compute) or self.depth >= _DEEPEST:
            return read
        is_once = read.free.issuperset([self.step, *(axis for axis in self.loops if axis.size is not ix.ONE)])
        if not is_view(source) and not (is_once and source in self.private):
            return read
        # The subscripts are rewritten already. A reduction in one must not get new axes a second time.
        self.done.update((atom.value, atom.value) for x in subscripts for atom in x.data)
        self.depth += 1
        opened = self.expr(source.at(subscripts))
        self.depth -= 1
        return opened


class _Mover:
    """Rebuilds one loop. `outside` has the stages of the program around it, and gains those that are hoisted."""

    def __init__(self, loop: Loop, outside: set[Stage], private: set[Stage], weights: set[Stage], facts: Facts) -> None:
        self.loop, self.outside, self.weights, self.facts = loop, outside, weights, facts
        body, self.states = loop.body, loop.body.inputs[: loop.states]
        readers = body.consumers()
        captured = dict[Stage, Stage](zip(body.inputs[loop.states :], loop.sources[loop.states :]))
        shared = {source for inner, source in captured.items() if len(readers[inner]) > 1}
        opened: dict[Stage, Stage] = {**{state: state for state in self.states}, **captured}
        for stage in body.stages:
            if stage not in opened:
                opened[stage] = _Opener(opened, outside - weights, private - shared, loop.step).stage(stage)
        self.stages = [opened[stage] for stage in body.stages if stage not in captured]
        self.outputs = [opened[stage] for stage in body.outputs.values()]
        self.stepping: set[Stage] = set()  # what differs from step to step
        self.staying: set[Stage] = set(self.states)  # what cannot be computed ahead of the loop
        self.hoisted: dict[Stage, Stage] = {}

    def rebuilt(self, kept: Collection[int]) -> Loop:
        """Returns the loop with just its states and the `kept` outputs."""
        repeated = {read.stage for stage in self.stages for read, is_repeated in _reads_in(stage) if is_repeated}
        repeated.update(source for stage in self.stages for source in taken_whole(stage))
        for stage in reversed(self.stages):
            repeated.update(producers(stage) if stage in repeated and is_view(stage) else ())
        # Storing what is as large as a kept value would add much to the traffic, and a task has room for its share.
        large = {_long_sizes(stage) for stage in self.outputs[self.loop.states :]}
        repeated = {stage for stage in repeated if _long_sizes(stage) not in large}
        new: dict[Stage, Stage] = {}
        for stage in self.stages:
            self._classify(stage)
            if stage in self.staying or stage in self.weights or not self._pays(stage, stage in repeated):
                new[stage] = relinked(stage, new)
                if stage in self.weights:
                    self.weights.add(new[stage])
            elif stage in self.stepping:
                axes = axes_for(stage.shape)
                new[stage] = compute(stage.name, axes, ex.load(self._ahead(stage), [self.loop.step, *axes]))
            else:
                new[stage] = self._ahead(stage)
        outputs = [new.get(x, x) for n, x in enumerate(self.outputs) if n < self.loop.states or n in kept]
        old = self.loop.body
        body, sources = closed_body(old.name, self.states, outputs, self._is_captured, old.guards)
        return replace(self.loop, body=body, sources=(*self.loop.sources[: self.loop.states], *sources))

    def _is_captured(self, stage: Stage) -> bool:
        return stage in self.outside and stage not in self.weights

    def _classify(self, stage: Stage) -> None:
        sources, step = producers(stage), self.loop.step
        if step in dims_used(stage) or not self.stepping.isdisjoint(sources):
            self.stepping.add(stage)
        has_fixed_shape = all(step not in size.free and ix.nonneg(size, self.facts) for size in stage.shape)
        if not isinstance(stage, Compute | Scan) or not has_fixed_shape or not self.staying.isdisjoint(sources):
            self.staying.add(stage)
        elif not dims_used(stage) and self.weights.issuperset(sources):
            self.weights.add(stage)

    def _pays(self, stage: Stage, is_repeated: bool) -> bool:
        if not isinstance(stage, Compute) or ex.contains(stage.body, Reduce):
            return True
        return not is_view(stage) and (is_repeated or stage not in self.stepping)

    def _ahead(self, root: Stage) -> Stage:
        """Returns the stage outside the loop that has a stage's value, for every step if that changes."""
        pending = [root]
        while pending:
            stage = pending[-1]
            if stage in self.hoisted or stage in self.outside:
                pending.pop()
            elif waiting := [x for x in producers(stage) if x not in self.hoisted and x not in self.outside]:
                pending += waiting
            else:
                self.hoisted[stage] = self._stacked(stage) if stage in self.stepping else self._once(stage)
                self.outside.add(self.hoisted[stage])
        return self.hoisted[root]

    def _once(self, stage: Stage) -> Stage:
        """If there is no step, its reads may be out of range."""
        result = relinked(stage, self.hoisted)
        if not isinstance(result, Compute):
            return result
        if always_in_range(result.body, self.facts) and not ex.contains(result.body, Check):
            return result
        has_steps = ex.compare("lt", 0, self.loop.extent, self.facts)
        return replace(result, body=ex.op("branch", has_steps, result.body, ex.const(0, result.dtype)))

    def _stacked(self, stage: Stage) -> Stage:
        if isinstance(stage, Scan):
            source = self.hoisted[stage.source]
            return replace(stage, shape=source.shape, source=source, axis=stage.axis + 1)
        assert isinstance(stage, Compute)
        step = Var(self.loop.step.name, self.loop.extent)
        rewriter = _Stacker(self.hoisted, {self.loop.step: step}, self.stepping, step)
        return compute(stage.name, (step, *rewriter.bind(stage.axes)), rewriter.expr(stage.body), stage.narrow)


class _Stacker(StageRewriter):
    def __init__(self, new: dict[Stage, Stage], values: dict[Var, Var], stepping: set[Stage], step: Var) -> None:
        super().__init__(new, values)
        self.stepping, self.step = stepping, ix.index(step)

    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        return super().read(stage, (self.step, *subscripts) if stage in self.stepping else subscripts)


def _private_maps(program: Program) -> set[Stage]:
    """Returns the maps that have one reader, which reads them at one place."""
    readers, outputs = program.consumers(), set(program.outputs.values())
    maps = (stage for stage in program.stages if isinstance(stage, Compute) and not ex.contains(stage.body, Reduce))
    return {
        stage
        for stage in maps
        if stage not in outputs and len(readers[stage]) == 1
        if sum(read.stage is stage for read, _ in _reads_in(readers[stage][0])) <= 1
    }


def move_work(program: Program) -> Program:
    """Returns a program whose loops, and theirs in turn, hold just the work that belongs in them."""
    if not any(isinstance(stage, Loop) for stage in program.stages):
        return program
    old_private, old_weights, readers = _private_maps(program), fixed_weights(program), program.consumers()
    private, weights, outside = set[Stage](), set[Stage](), set[Stage]()

    def kept_by(loop: Loop) -> list[int]:
        return sorted({x.number for x in readers[loop] if isinstance(x, Outcome) and x.number >= loop.states})

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = relinked(stage, new)
        if isinstance(stage, Loop) and isinstance(result, Loop):
            result = _Mover(result, outside, private, weights, program.facts).rebuilt(kept_by(stage))
        elif isinstance(stage, Outcome) and stage.number >= stage.loop.states:
            result = replace(result, number=stage.loop.states + kept_by(stage.loop).index(stage.number))  # type: ignore[call-arg]
        outside.add(result)
        private.update([result] * (stage in old_private))
        weights.update([result] * (stage in old_weights))
        return result

    return with_bodies(transform(program, rebuild), lambda loop: move_work(loop.body))
