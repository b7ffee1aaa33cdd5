"""Decides which stages are stored, and folds the others into the formulas that read them.

This is prologue and epilogue fusion. Consumers are settled first, so that each stage sees every
place where it would be evaluated.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from texpr.graph.axes import estimate, split_axes
from texpr.graph.unpacking import rejoined, unpacking_stages
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import is_float_contraction
from texpr.ir.expr import Apply, Check, Const, Expr, Load, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Compute,
    Constant,
    Input,
    Program,
    Scatter,
    StageRewriter,
    formulas,
    producers,
    taken_whole,
    transform,
    weights_of,
)

_LONGEST_CHAIN = 48  # bounds both recursion and the size of a kernel
_DEEPEST = 30  # scopes and indices within each other, which leaves the scheduler room below the limit
_BULKIEST = 64  # a chain of reshapes that do not cancel doubles its subscripts at each step
_MOST_COPIES = 4
_LONG_RUN = 8
_CHEAP = 2  # instructions that cost less than a trip through memory


@dataclass(frozen=True)
class _Use:
    root: Stage  # the stored stage whose formula reads it
    subscripts: tuple[Index, ...]
    loops: tuple[Var, ...]
    nested: bool  # inside a reduction or a branch

    @property
    def is_in_arm(self) -> bool:
        return self.nested and isinstance(self.root, Compute | Scatter) and self.loops == self.root.axes


def _elements(sizes: Sequence[Index]) -> int:
    return math.prod(map(estimate, sizes))


def _uncast(e: Expr) -> Expr:
    return _uncast(e.args[0]) if isinstance(e, Apply) and e.op == "cast" else e


def _is_padding(e: Expr) -> TypeGuard[Apply]:
    """Whether it is a constant wherever a test of the subscripts fails."""
    return isinstance(e, Apply) and e.op == "branch" and not ex.loads(e.args[0]) and isinstance(e.args[2], Const)


def _is_only_padding(stage: Compute) -> bool:
    return _is_padding(stage.body) and isinstance(_uncast(stage.body.args[1]), Load)


def _pads_operand(stage: Compute, uses: Sequence[_Use]) -> bool:
    """Whether it only puts zeros around another stage, and each use is an operand that meets many columns."""
    if not _is_padding(body := _uncast(stage.body)) or body.args[2] is not ex.const(0, body.dtype):
        return False
    read_along = ({var for x in use.subscripts for var in x.free} for use in uses)
    columns = (_elements([a.size for a in use.loops if a not in own]) for use, own in zip(uses, read_along))
    is_reused = all(use.nested for use in uses) and min(columns, default=0) >= _LONG_RUN
    return is_reused and isinstance(_uncast(body.args[1]), Load)


def _pads_long_runs(stage: Compute) -> bool:
    """Whether it only pads another stage, and one test of the edge can serve many elements."""
    if not _is_padding(body := stage.body):
        return False
    reads = ex.loads(body.args[1])
    if len(reads) != 1 or not isinstance(reads[0].stage, Compute):  # an input is copied anyway, to change its layout
        return False
    return any(estimate(axis.size) >= _LONG_RUN for axis in stage.axes[1:] if axis not in body.args[0].free)


def _turns_many_reads(stage: Compute, uses: Sequence[_Use]) -> bool:
    """Returns whether its readers would gather many elements, for each one that they would gather if it were stored."""

    def strides(use: _Use) -> bool:
        offset = ix.recombine(ix.flat(use.subscripts, stage.shape))
        loops, values = split_axes(use.loops, [offset])
        lane = next((axis for axis in reversed(loops) if estimate(axis.size) >= _LONG_RUN), None)
        step = None if lane is None else ex.substitute_index(offset, values).stride(lane)
        return step is not None and step is not ix.ZERO and estimate(step) >= _LONG_RUN

    def is_large(read: Load) -> bool:
        places = _elements([axis.size for axis in stage.axes if axis in read.free])
        return 2 * min(places, _elements(read.stage.shape)) >= _elements(stage.shape)

    reads = [read for read in ex.loads(stage.body) if is_large(read)]
    return len(reads) > 1 and all(not use.nested and strides(use) for use in uses)


def _scalars(program: Program) -> set[Stage]:
    """Returns the single numbers that follow from single numbers among the inputs. None of them is worth a launch."""
    found: set[Stage] = set()
    for stage in program.stages:
        is_map = isinstance(stage, Compute) and not any(isinstance(n, Reduce | Check) for n in ex.walk(stage.body))
        sources = producers(stage)
        if is_map and all(size is ix.ONE for size in stage.shape) and not all(isinstance(s, Constant) for s in sources):
            found |= {stage} if all(s in found or isinstance(s, Input | Constant) for s in sources) else set()
    return found


def _epilogues(program: Program, weights: set[Stage]) -> set[Stage]:
    """Returns the maps that a contraction with weights could apply before it stores its result."""
    readers, ends, found = program.consumers(), set[Stage](), set[Stage]()
    for stage in (stage for stage in program.stages if isinstance(stage, Compute) and stage not in weights):
        if totals := ex.reductions(stage.body):
            if is_float_contraction(totals[0]) and any(read.stage in weights for read in ex.loads(totals[0])):
                ends.add(stage)
        elif not isinstance(stage.body, Load):
            reads = (node for node in ex.walk(stage.body, scopes=False) if isinstance(node, Load))
            own = (read.stage for read in reads if read.stage in ends and read.stage.shape == stage.shape)
            if any(readers[source] == [stage] and source not in program.outputs.values() for source in own):
                ends.add(stage)
                found.add(stage)
    return found


def _looks_up(stage: Compute) -> bool:
    """Returns whether a stage takes rows from a table of weights, at places that data gives."""
    return any(isinstance(read.stage, Constant) and read.operands() for read in ex.loads(stage.body))


class _Planner:
    def __init__(self, program: Program, pads_on_reading: bool, prefers_epilogues: bool, pads_operands: bool) -> None:
        self.pads_on_reading, self.prefers_epilogues = pads_on_reading, prefers_epilogues
        self.pads_operands = pads_operands
        self.readers = program.consumers()
        self.stored: set[Stage] = set(program.outputs.values())
        self.uses: dict[Stage, dict[_Use, None]] = defaultdict(dict)
        self.chain: dict[Stage, int] = defaultdict(int)
        self.depth: dict[Stage, int] = defaultdict(int)  # of the formulas around each read of a stage
        self.reducing: set[Stage] = set()  # roots that have their one reduction
        self.inlined: set[Stage] = set()
        self.weights = weights_of(program)
        self.unpacking = unpacking_stages(program)
        self.scalars = _scalars(program)
        self.epilogues = _epilogues(program, self.weights) if prefers_epilogues else set()
        for stage in reversed(program.stages):
            self._place(stage)

    def _place(self, stage: Stage) -> None:
        uses = list(self.uses.pop(stage, ()))
        if isinstance(stage, Compute) and stage not in self.stored and self._pays(stage, uses):
            self.inlined.add(stage)
            for use in uses:
                self._record(stage.at(use.subscripts), use.root, use.loops, use.nested)
            for source in producers(stage):
                self.chain[source] = max(self.chain[source], self.chain[stage] + 1)
                self.depth[source] = max(self.depth[source], self.depth[stage] + stage.body.depth)
            return
        self.stored.update(taken_whole(stage))
        for formula in formulas(stage):
            assert isinstance(stage, Compute | Scatter)
            self._record(formula, stage, stage.axes, False)
            for read in ex.loads(formula):
                self.depth[read.stage] = max(self.depth[read.stage], formula.depth)

    def _record(self, formula: Expr, root: Stage, loops: tuple[Var, ...], nested: bool) -> None:
        for node in ex.walk(formula, scopes=False):
            if isinstance(node, Load):
                self.uses[node.stage][_Use(root, node.subscripts, loops, nested)] = None
            if isinstance(node, Reduce):
                self.reducing.add(root)
            for inner in node.scoped():
                self._record(inner, root, loops + node.axes if isinstance(node, Reduce) else loops, True)

    def _pays(self, stage: Compute, uses: list[_Use]) -> bool:
        is_cheap_anywhere = stage in self.unpacking or stage in self.scalars
        if self.chain[stage] >= _LONGEST_CHAIN or (len(uses) > _MOST_COPIES and not is_cheap_anywhere):
            return False
        is_bulky = any(x.bulk > _BULKIEST for use in uses for x in use.subscripts)
        if is_bulky or self.depth[stage] + stage.body.depth > _DEEPEST:
            return False
        if stage in self.epilogues and (len(uses) > 1 or any(use.nested for use in uses)):
            return False  # the contraction is stored in any case, and its readers then have less to do
        if self.prefers_epilogues and _looks_up(stage) and len({use.root for use in uses}) > 1:
            return False  # the first layer then has the same kernels as the others
        size = _elements(stage.shape)
        evaluations = [_elements([axis.size for axis in use.loops]) for use in uses]
        once = sum(evaluations) <= 1.1 * size
        if ex.contains(stage.body, Reduce):
            return once and len(uses) == 1 and self._is_epilogue(uses[0])
        if _turns_many_reads(stage, uses):
            return False
        if self.prefers_epilogues and len(uses) == 1 and uses[0].is_in_arm and evaluations[0] <= _MOST_COPIES * size:
            return True  # as a part of a concatenation, it is evaluated only where its arm is taken
        if once or is_cheap_anywhere or (self.pads_on_reading and _pads_long_runs(stage)):
            return True
        if self.pads_operands and (_pads_operand(stage, uses) or (_is_only_padding(stage) and _pads_long_runs(stage))):
            return True
        if stage in self.weights and (widths := {read.dtype.size for read in self._large_reads(stage)}):
            # Weights stay as narrow as they come, and are widened where they are used.
            if max(widths) < stage.dtype.size and ex.cost(stage.body) <= 4:
                return True
            if min(widths) > stage.dtype.size and not self.pads_on_reading:
                return False
        # An operand of a contraction is read in place if it is stored; only a conversion is worth a copy.
        if any(use.nested and count > 1.1 * size for use, count in zip(uses, evaluations)):
            operations = (node for node in ex.walk(stage.body) if isinstance(node, Apply))
            if any(node.op != "cast" or node.dtype.is_emulated for node in operations):
                return False
        # Recomputing must not just move the store to a producer, nor read more than a store would.
        large = [read.stage for read in ex.loads(stage.body) if 2 * _elements(read.stage.shape) > size]
        stored_anyway = all(isinstance(s, Input | Constant) or len(self.readers[s]) > 1 for s in large)
        gathers = any(x.data for read in ex.loads(stage.body) for x in read.subscripts[-1:])
        return ex.cost(stage.body) <= _CHEAP and len(large) <= 1 and stored_anyway and not gathers

    def _large_reads(self, stage: Compute) -> list[Load]:
        """Of whole weights, through what only moves or repeats elements."""
        found, pending = [], ex.loads(stage.body)
        while pending:
            source = (read := pending.pop()).stage
            if isinstance(source, Compute) and (
                isinstance(source.body, Load) or (ex.cost(source.body) == 1 and source.dtype.size > 2)
            ):
                pending += ex.loads(source.body)
            elif 2 * _elements(source.shape) > _elements(stage.shape):
                found.append(read)
        return found

    def _is_epilogue(self, use: _Use) -> bool:
        if use.nested or use.root in self.reducing or not isinstance(use.root, Compute):
            return False
        _, values = split_axes(use.loops, use.subscripts)
        plain = (ex.substitute_index(x, values) for x in use.subscripts)
        return not any(x.data or any(x.calls()) for x in plain)


class _Inliner(StageRewriter):
    def __init__(self, new: dict[Stage, Stage], inlined: set[Stage], unpacking: set[Stage]) -> None:
        super().__init__(new)
        self.inlined, self.unpacking = inlined, unpacking
        self.opened: dict[tuple[Stage, tuple[Index, ...]], Expr] = {}
        self.opening: list[Stage] = []

    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        if not isinstance(stage, Compute) or stage not in self.inlined:
            unpacks = any(source in self.unpacking for source in self.opening)
            return super().read(stage, tuple(map(rejoined, subscripts)) if unpacks else subscripts)
        if (stage, subscripts) not in self.opened:
            # The subscripts are rewritten already. A reduction in one must not get new axes a second time.
            self.done.update((atom.value, atom.value) for x in subscripts for atom in x.data)
            self.opening.append(stage)
            self.opened[stage, subscripts] = self.expr(stage.at(subscripts))
            self.opening.pop()
        return self.opened[stage, subscripts]


def inline(
    program: Program, pads_on_reading: bool, prefers_epilogues: bool = False, pads_operands: bool = False
) -> tuple[Program, dict[str, list[str]]]:
    """The program with only its stored stages, and the names of those fused into each.

    With `pads_on_reading`, a test for the edge costs less than a padded copy. With `pads_operands`, that holds for
    the operands of matrix products. With `prefers_epilogues`, a map between a contraction and a reduction goes with
    the contraction.
    """
    planner = _Planner(program, pads_on_reading, prefers_epilogues, pads_operands)
    inlined = planner.inlined
    fused: dict[str, list[str]] = {}

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        if stage in inlined:
            return stage
        inliner = _Inliner(new, inlined, planner.unpacking)
        result = inliner.stage(stage)
        fused[stage.name] = list(dict.fromkeys(source.name for source, _ in inliner.opened))
        return result

    return transform(program, rebuild), fused
