"""The reverse sweep: from the outputs back to the leaves, through each stage and each node of its formula."""

import collections
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from texpr.dsl import trace
from texpr.dsl.tensor import Tensor
from texpr.errors import Unsupported
from texpr.gradients import recurrences
from texpr.gradients.accumulations import scan_gradient, scatter_gradients
from texpr.gradients.derivatives import operand_gradient, smooth_operands
from texpr.gradients.invariance import cancelling_maxima
from texpr.gradients.inversion import Read
from texpr.gradients.reads import is_worth_repeating, stage_for, total_of, whole
from texpr.gradients.recurrences import Reads, Reversal
from texpr.gradients.supports import support
from texpr.gradients.terms import Term, has_reduction, is_safe, merged, point_of, reduced, stored, summed_to, zero
from texpr.graph.normalize import Hoisting
from texpr.ir import expr as ex
from texpr.ir.expr import Apply, Expr, Load, Reduce, Stage
from texpr.ir.index import Var
from texpr.ir.program import (
    Collective,
    Compute,
    Loop,
    Outcome,
    Scan,
    Scatter,
    axes_for,
    relinked,
    taken_whole,
    toposort,
)

Seeds = Sequence[tuple[Stage, Tensor]]  # outputs, each with its gradient


class _Flow:
    """The stages between some leaves and some outputs, and which of them a gradient flows through."""

    def __init__(self, leaves: Collection[Stage], first: int, outputs: Sequence[Stage]) -> None:
        self.leaves, self.first, self.outputs = leaves, first, outputs
        sources = (size.source for size in trace.current().sizes)
        self.stages = toposort([*sources, *outputs], within=lambda stage: stage.serial >= first)
        self.active: set[Stage | Expr] = {*leaves}
        self._mark(())

    def without_cancelling_maxima(self) -> "_Flow":
        if constant := cancelling_maxima(self.stages, self.outputs):
            self.active = {*self.leaves}
            self._mark(constant)
        return self

    def _mark(self, constant: Collection[Stage]) -> None:
        active = self.active
        for stage in self.stages:
            formula = stage.body if isinstance(stage, Compute) else stage.value if isinstance(stage, Scatter) else None
            if formula:
                self.mark_formula(formula)
            carries = stage.dtype.is_float or isinstance(stage, Loop)
            if carries and stage not in constant and (formula in active or not active.isdisjoint(taken_whole(stage))):
                active.add(stage)

    def mark_formula(self, formula: Expr) -> None:
        for node in ex.walk(formula):
            if node.dtype.is_float and not self.active.isdisjoint(_sources(node)):
                self.active.add(node)

    def rebuilt(self, change: Callable[[Stage, dict[Stage, Stage]], Stage]) -> "_Flow":
        """Returns the flow in which `change` has replaced each active stage, given the replacements so far."""
        new: dict[Stage, Stage] = {}
        for stage in self.stages:
            new[stage] = change(stage, new) if stage in self.active else relinked(stage, new)
        state = trace.current()
        state.sizes = [replace(size, source=new.get(size.source, size.source)) for size in state.sizes]
        return _Flow(self.leaves, self.first, [new.get(stage, stage) for stage in self.outputs])


def _sources(node: Expr) -> list[Stage | Expr]:
    if isinstance(node, Apply):
        return [node.args[position] for position in smooth_operands(node)]
    return [node.stage] if isinstance(node, Load) else [*node.scoped()]


def _with_chunks(flow: _Flow) -> _Flow:
    """Cuts each loop whose states would take too much memory into chunks."""
    loops = (stage for stage in flow.stages if isinstance(stage, Loop) and stage in flow.active and not stage.stops)
    large, results = set(filter(recurrences.has_large_state, loops)), dict[Stage, list[Stage]]()

    def change(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        if isinstance(stage, Outcome) and stage.loop in large:
            return results[stage.loop][stage.number]
        result = relinked(stage, new)
        if stage in large and isinstance(result, Loop):
            results[stage] = recurrences.in_chunks(result)
        return result

    return flow.rebuilt(change) if large else flow


def _prepared(flow: _Flow) -> _Flow:
    """Gives each reduction a stage, which equal ones share, and has each loop keep its states."""
    hoisting = Hoisting(trace.current().facts)

    def change(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = hoisting.stage(stage, new)
        return recurrences.keeping_states(result) if isinstance(result, Loop) else result

    return flow.rebuilt(change).without_cancelling_maxima()


def _of_operand(node: Apply, position: int, term: Term, result: Expr) -> Term:
    part = replace(term, value=operand_gradient(node, position, term.value, result))
    tests = support(node.args[1 - position]) if node.op == "mul" else []
    for test in itertools.takewhile(lambda test: is_worth_repeating(test, term.loops), tests):
        part = part.under(test)
    return part


class _Sweep:
    def __init__(self, flow: _Flow) -> None:
        self.flow = flow
        self.reads: Reads = collections.defaultdict(list)
        self.outcomes: dict[Stage, dict[int, Stage]] = collections.defaultdict(dict)  # gradients, by loop and number
        self.name = ""  # for the stages that are made within a formula

    def run(self) -> Reads:
        for stage in reversed(self.flow.stages):
            if stage in self.flow.active and (stage in self.reads or stage in self.outcomes):
                self.name = f"d_{stage.name}"
                self._through_stage(stage)
        return self.reads

    def _through_stage(self, stage: Stage) -> None:
        if isinstance(stage, Collective) or (isinstance(stage, Loop) and stage.stops):
            kind = "an exchange between ranks" if isinstance(stage, Collective) else "a loop that stops on a condition"
            raise Unsupported(f"{stage.name} is {kind}, which has no gradient")
        if isinstance(stage, Loop):
            active = {source for source in stage.sources if source in self.flow.active}
            for source, read in Reversal(stage, self.outcomes[stage], active, _swept).reads():
                self.reads[source].append(read)
            return
        axes = stage.axes if isinstance(stage, Compute) else axes_for(stage.shape)
        total = total_of(stage, axes, self.reads.pop(stage))
        if isinstance(stage, Compute):
            element = ex.load(stage, point_of(axes))
            self._through_formula(stage.body, total, element if element.free <= stage.body.free else stage.body)
            return
        gradient = stage_for(self.name, total)
        if isinstance(stage, Outcome):
            self.outcomes[stage.loop][stage.number] = gradient
        elif isinstance(stage, Scan):
            self.reads[stage.source].append(whole(scan_gradient(stage, gradient), total.is_masked))
        else:
            assert isinstance(stage, Scatter)
            of_target, of_value = scatter_gradients(stage, gradient)
            self.reads[stage.target].append(whole(of_target, total.is_masked or stage.combine != "sum"))
            gate = of_value.value if total.is_masked else None
            self._through_formula(stage.value, replace(of_value, gate=gate), stage.value)

    def _through_formula(self, root: Expr, term: Term, result: Expr) -> None:
        """Takes the gradient of a formula to its reads. `result` has the formula's value."""
        pending = collections.defaultdict(list, {root: [term]})
        for node in reversed(list(ex.walk(root, scopes=False))):
            if node not in self.flow.active or node not in pending:
                continue
            for own in self._joined(node, pending.pop(node)):
                value = result if node is root else node
                if isinstance(node, Load):
                    self.reads[node.stage].append(Read(node.subscripts, own))
                elif isinstance(node, Reduce):
                    self._through_reduction(node, own, value)
                else:
                    assert isinstance(node, Apply)
                    for operand, part in self._through_primitive(node, own, value):
                        pending[operand].append(part)

    def _joined(self, node: Expr, terms: list[Term]) -> list[Term]:
        """Sums each term over the loops that a node is broadcast along, and adds up those that can be."""
        terms = [term for term in terms if ex.FALSE not in term.steps]
        plain = node.args[0] if isinstance(node, Apply) and node.op == "cast" else node
        if not isinstance(plain, Load):  # a read sums its terms once it knows which of them meet
            summed = (summed_to(term, node.free, [node]) for term in terms)
            terms = [stored(self.name, term) if has_reduction(term) else term for term in summed]
        groups: dict[tuple[Var, ...], list[Term]] = collections.defaultdict(list)
        for term in terms:
            groups[tuple(term.loops)].append(term)
        found: list[Term] = []
        for group in groups.values():
            total = merged(group)
            is_alike = all(term.steps == total.steps for term in group)
            parts = [step if isinstance(step, Expr) else ex.value_of(step.size) for step in total.steps]
            are_safe = (is_safe(part, total.steps[:position]) for position, part in enumerate([*parts, node]))
            is_broadcast = not node.free.issuperset(total.loops) and len(group) > 1
            found += [total] if not is_broadcast and (is_alike or all(are_safe)) else group
        return found

    def _through_primitive(self, node: Apply, term: Term, result: Expr) -> list[tuple[Expr, Term]]:
        """Returns the terms of the operands that are always evaluated."""
        positions = [position for position in smooth_operands(node) if node.args[position] in self.flow.active]
        if node.op not in ("select", "branch"):
            return [(node.args[position], _of_operand(node, position, term, result)) for position in positions]
        arms = [(node.args[position], term.under(node.args[0], position == 1)) for position in positions]
        for arm, part in arms if node.op == "branch" else ():
            self._through_formula(arm, part, arm)
        return arms if node.op == "select" else []

    def _through_reduction(self, node: Reduce, term: Term, result: Expr) -> None:
        fresh = ex.Rewriter()  # the term may hold the node itself, which binds its own axes
        axes, body, dtype = fresh.bind(node.axes), fresh.expr(node.body), node.dtype
        self.flow.mark_formula(body)

        def outside(value: Expr) -> Expr:
            return stored(self.name, Term(term.steps, value)).value

        if node.combine == "sum":
            term = stored(self.name, term, node.narrow, masks=True)
            part = Term((*term.steps, *axes), term.value, term.gate, node.narrow)
        elif node.combine == "prod":
            is_zero = ex.op("eq", body, zero(body))
            zeros = reduced("sum", axes, ex.cast(is_zero, dtype))
            others = reduced("prod", axes, ex.op("select", is_zero, ex.const(1, dtype), body))
            alone = ex.op(
                "select", ex.op("eq", zeros, ex.const(1, dtype)), ex.op("mul", term.value, others), zero(body)
            )
            divided = ex.op("div", outside(ex.op("mul", term.value, result)), body)
            part = Term((*term.steps, *axes), ex.op("select", is_zero, outside(alone), divided), term.gate)
        else:  # as in torch's amax, equal terms share the gradient
            best = outside(result)
            wins = ex.op("not", ex.op("lt", *((body, best) if node.combine == "max" else (best, body))))
            share = outside(ex.op("div", term.gated, reduced("sum", axes, ex.cast(wins, dtype))))
            part = Term((*term.steps, *axes), share, term.gate and share).under(wins)
        self._through_formula(body, part, body)


def _swept(leaves: Collection[Stage], first: int, seeds: Seeds, may_chunk: bool = False) -> Reads:
    flow = _Flow(leaves, first, [stage for stage, _ in seeds])
    flow = _prepared(_with_chunks(flow) if may_chunk else flow)
    sweep = _Sweep(flow)
    for stage, (_, gradient) in zip(flow.outputs, seeds):
        read = whole(gradient.stage)
        value = ex.cast(read.term.value, stage.dtype.computed)
        sweep.reads[stage].append(replace(read, term=replace(read.term, value=value)))
    return sweep.run()


def reads_of_leaves(leaves: Collection[Stage], first: int, seeds: Seeds) -> Reads:
    """Returns the terms of the gradient of each leaf. Only the stages from the serial `first` on may depend on one."""
    return _swept(leaves, first, seeds, may_chunk=True)
