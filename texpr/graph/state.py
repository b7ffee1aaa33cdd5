"""Orders the scatters that update `inout` state, so that each can write in place.

Every other stage that reads the values which a scatter overwrites must run before that scatter. Where one cannot,
because it also needs the scatter's result, the elements that it reads are saved in a stage that can.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Apply, Check, Const, Expr, Load, Reduce, Stage
from texpr.ir.index import Var
from texpr.ir.program import Compute, Input, Loop, Program, Scatter, copy_of, formulas, rebound, relinked, transform


def updates_of(program: Program) -> list[Scatter]:
    """Returns the chains of scatters that lead from each state to its new value, each from first to last."""
    found: list[Scatter] = []
    for state in (state for state in program.inputs if state.inout):
        chain, stage = [], program.outputs[state.name]
        while isinstance(stage, Scatter):
            chain.append(stage)
            stage = stage.target
        found += reversed(chain) if stage is state else []
    return found


def has_checks(stage: Stage) -> bool:
    if isinstance(stage, Loop):
        return any(map(has_checks, stage.body.stages))
    return any(ex.contains(formula, Check) for formula in formulas(stage))


def stored(e: Expr, loops: Sequence[Var], name: str) -> Load:
    """Returns a read of a new stage that holds `e`, which is evaluated only if the loops around it are not empty."""
    used = [axis for axis in loops if axis in e.free]
    nonempty = ex.compare("lt", 0, ix.product(axis.size for axis in loops if axis not in used))
    return ex.load(rebound(name, used, ex.op("branch", nonempty, e, ex.const(0, e.dtype))), used)


def _reads(e: Expr, stage: Stage) -> bool:
    return any(read.stage is stage for read in ex.loads(e))


def with_stored_places(scatter: Scatter, is_stored: Callable[[Expr], bool]) -> Scatter:
    """Moves the chosen parts of what says where a scatter writes, and so their checks, into stages of their own."""

    where = scatter.where
    if not isinstance(where, Const) and is_stored(where):
        where = stored(where, scatter.axes, f"{scatter.name}.where")
    at = tuple(
        ex.index_of(stored(e, scatter.axes, f"{scatter.name}.index{axis}"))
        if x.data and is_stored(e := ex.value_of(x))
        else x
        for axis, x in enumerate(scatter.subscripts)
    )
    return replace(scatter, subscripts=at, where=where)


def only_writing(scatter: Scatter) -> Scatter:
    """Moves a scatter's checks and its reads of its target into earlier stages. A bad index then writes nothing."""

    def must_precede(e: Expr) -> bool:
        return ex.contains(e, Check) or _reads(e, scatter.target)

    value = scatter.value
    if must_precede(value):
        value = stored(value, scatter.axes, f"{scatter.name}.value")
    # A place that is read from other state is stored too, because that state may be updated first.
    places = with_stored_places(scatter, lambda e: must_precede(e) or not _is_read_from_arguments(e))
    return replace(places, value=value)


def _is_read_from_arguments(e: Expr) -> bool:
    sources = [read.stage for read in ex.loads(e)]
    return not ex.contains(e, Reduce) and all(isinstance(source, Input) and not source.inout for source in sources)


def order_updates(program: Program) -> tuple[Program, dict[Stage, list[Stage]]]:
    """Returns the program, and for some updates the stages other than their producers that must run before them."""
    while True:
        readers, followers = program.consumers(), program.consumers()
        waits: dict[Stage, list[Stage]] = {}
        for update in updates_of(program):
            others = [reader for reader in readers[update.target] if reader is not update]
            later = _reachable(update, followers) if others else set()
            if not later.isdisjoint(others):
                program = _saving_reads(program, update.target, later & {*others}, later)
                break
            _wait(update, others, waits, followers)
        else:
            break
    # An update that waits anyway also waits for every check that it can, so that a failed call changes less state.
    checking = list(filter(has_checks, program.stages))
    for waiting in list(waits):
        later = _reachable(waiting, followers)
        _wait(waiting, [stage for stage in checking if stage not in later], waits, followers)
    return program, waits


def _wait(
    update: Stage, stages: list[Stage], waits: dict[Stage, list[Stage]], followers: dict[Stage, list[Stage]]
) -> None:
    for stage in stages:
        waits.setdefault(update, []).append(stage)
        followers[stage].append(update)


def must_follow(start: Stage, program: Program, waits: dict[Stage, list[Stage]]) -> set[Stage]:
    """Returns the stages that cannot run before `start`, with itself."""
    followers = program.consumers()
    for update, earlier in waits.items():
        for stage in earlier:
            followers[stage].append(update)
    return _reachable(start, followers)


def _reachable(start: Stage, followers: dict[Stage, list[Stage]]) -> set[Stage]:
    found, pending = {start}, [start]
    while pending:
        fresh = set(followers[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def _saving_reads(program: Program, old: Stage, readers: set[Stage], later: set[Stage]) -> Program:
    """Rewrites the `readers` of `old` to read stages that depend on nothing in `later`."""

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = relinked(stage, new)
        if stage not in readers:
            return result
        saver = _Saver(new[old], {new[source] for source in later if source in new}, f"{stage.name}.old")
        if isinstance(result, Compute):
            result = replace(result, body=saver.rewritten(result.body, result.axes, ex.TRUE))
        elif isinstance(result, Scatter):
            result = replace(result, value=saver.rewritten(result.value, result.axes, ex.TRUE))
        # A read whose place or condition depends on the new values may be of any element, so it needs all of them.
        return relinked(result, {new[old]: copy_of(new[old], f"{old.name}.old")})

    return transform(program, rebuild)


class _Saver:
    """Moves each read of `old`, or reduction over such reads, into a stage of its own if it needs nothing `later`."""

    def __init__(self, old: Stage, later: set[Stage], name: str) -> None:
        self.old, self.later, self.name = old, later, name

    def rewritten(self, e: Expr, loops: tuple[Var, ...], guard: Expr) -> Expr:
        """`e` is evaluated within `loops`, where `guard` holds."""
        rewriter = ex.Rewriter()
        for node in ex.walk(e, scopes=False):
            guarded = ex.op("branch", guard, node, ex.const(0, node.dtype))
            is_read = node.stage is self.old if isinstance(node, Load) else isinstance(node, Reduce)
            if is_read and _reads(node, self.old) and self._can_precede(guarded, loops):
                rewriter.done[node] = stored(guarded, loops, self.name)
            elif isinstance(node, Reduce):
                body = self.rewritten(node.body, loops + node.axes, guard)
                rewriter.done[node] = ex.reduce(node.combine, node.axes, body, node.narrow)
            elif isinstance(node, Apply) and node.op == "branch":
                condition, *arms = node.args
                guards = (ex.op("branch", guard, holds, ex.FALSE) for holds in (condition, ex.op("not", condition)))
                arms = [self.rewritten(arm, loops, inner) for arm, inner in zip(arms, guards)]
                rewriter.done[node] = ex.op("branch", rewriter.expr(condition), *arms)
        return rewriter.expr(e)

    def _can_precede(self, e: Expr, loops: tuple[Var, ...]) -> bool:
        return all(axis.size.is_size for axis in loops) and self.later.isdisjoint(read.stage for read in ex.loads(e))
