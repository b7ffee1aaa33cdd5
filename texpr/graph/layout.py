"""Chooses the order of each stored stage's axes, over the whole graph.

A sum of data times weights is fastest with the weights' own axis last in its result, and with the axis that both
factors share last in its data. For convolution that is channels-last. Other stages follow what they read.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from texpr.graph.axes import estimate, points, split_axes
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir.contraction import Contraction
from texpr.ir.expr import Expr, Load, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Compute,
    Constant,
    Input,
    Program,
    StageRewriter,
    axes_for,
    compute,
    constant,
    rebound,
    taken_whole,
    transform,
)
from texpr.ir.text import Names

_LONG_ROW, _WIDE, _FEW_CHANNELS = 48, 16, 8  # elements
_FEWEST_TAPS = 4
Order = tuple[int, ...]  # the old position of each axis


def _size(read: Load) -> int:
    return math.prod(map(estimate, read.stage.shape))


def _ending_in(axis: int, rank: int) -> Order:
    return (*(other for other in range(rank) if other != axis), axis)


@dataclass(frozen=True)
class _Weighted:
    """A stage that sums data times weights."""

    total: Reduce
    data: Load
    weights: list[Load]
    result_axis: int
    data_axis: int | None
    slides: bool  # whether a window moves over the data
    is_depthwise: bool  # whether each element of the data meets just one channel's weights


def _data(found: Contraction) -> Load:
    return max(ex.loads(found.a), key=_size)


def _is_fixed(operand: Expr) -> bool:
    return all(isinstance(read.stage, Constant) for read in ex.loads(operand))


def _overlaps(offset: Index, found: Contraction) -> bool:
    """Returns whether the terms of neighbouring rows lie in the same stretch of memory."""

    def passes(axis: Var, other: Var) -> bool:
        step, gap = offset.stride(axis), offset.stride(other)
        return step is None or gap is None or estimate(step) * (estimate(axis.size) - 1) >= estimate(gap)

    pairs = itertools.product(found.terms & offset.free, found.rows & offset.free)
    return any(passes(term, row) and passes(row, term) for term, row in pairs)


def _gives_window(found: Contraction, sliding: Sequence[frozenset[Var]]) -> bool:
    """Returns whether a sum runs over an image and gives the taps of a window, as a convolution's weight gradient does.

    Both operands then want their channels last, and the image's become the columns of the result.
    """
    sizes = ([estimate(points(free & part)) for part in (found.rows, found.terms)] for free in sliding)
    has_channels = bool(found.columns) and estimate(points(found.rows.difference(*sliding))) >= _WIDE
    return bool(sliding) and has_channels and all(taps < places for taps, places in sizes)


def _weighted(stage: Compute, order: Callable[[Stage], Order]) -> _Weighted | None:
    """`order` gives that of each earlier stage."""
    totals = ex.reductions(stage.body)
    if len(totals) != 1:
        return None
    total = totals[0]
    read_at = [x for read in ex.loads(total.body) for x in read.subscripts]
    if any(x.data for x in read_at):
        return None
    _, split = split_axes(stage.axes, read_at)

    def axes_of(operand: Expr) -> contraction.Axes:
        return frozenset().union(*(contraction.loop_axes(ex.substitute(read, split)) for read in ex.loads(operand)))

    def subscripts(found: Contraction) -> list[frozenset[Var]]:
        return [ex.substitute_index(x, split).free for x in _data(found).subscripts]

    def slides(found: Contraction) -> bool:
        """A result whose neighbours take different weights, as when a convolution enlarges, is treated alike."""
        has_phases = any(value.free & found.rows and value.free & found.columns for value in split.values())
        if len(offsets := _data(found).subscripts) == 1:  # flat memory, in which every axis has a stride
            return has_phases or _overlaps(ex.substitute_index(offsets[0], split), found)
        return has_phases or any(free & found.terms and free & found.rows for free in subscripts(found))

    def has_weights(found: Contraction) -> bool:
        """An input counts as weights if it mixes the channels of an image that already has those last."""
        if _is_fixed(found.b) or not all(isinstance(read.stage, Input) for read in ex.loads(found.b)):
            return _is_fixed(found.b) and not _is_fixed(found.a)
        source = _data(found).stage
        is_turned = len(source.shape) > 2 and order(source)[-1] < len(source.shape) - 1
        return is_turned and not found.batch and bool(subscripts(found)[order(source)[-1]] & found.terms)

    written = contraction.of_two_factors(total, lambda factor: ex.contains(factor, Load), axes_of)
    if written is None or not written.has_fixed_terms:
        return None
    # The data is the first operand, and the weights are the second.
    ways = written, written.swapped()
    found = next((way for way in ways if slides(way) or has_weights(way)), None)
    if found is None:
        return None
    sliding = [free for free in subscripts(found) if free & found.terms and free & found.rows]
    gives_window = _gives_window(found, sliding)
    found = found.swapped() if gives_window else found
    data, parts = _data(found), [split[axis].free for axis in stage.axes]
    own = [n for n, part in enumerate(parts) if part & found.b_axes]
    if not own:
        return None
    wide = [n for n in own if estimate(stage.shape[n]) >= _WIDE]  # the phases of a transposed convolution are not
    lane = max(own, key=lambda n: (not parts[n] & found.rows, not parts[n] & found.a_axes, n in wide, n))
    used = [free & found.a_axes for free in subscripts(found)]
    shared = [n for n, axes in enumerate(used) if axes and axes <= (found.rows if gives_window else found.b_axes)]
    data_axis = max(shared, key=lambda n: (estimate(data.stage.shape[n]), n), default=None)
    return _Weighted(total, data, ex.loads(found.b), lane, data_axis, gives_window or slides(found), not found.columns)


def _sampled(stage: Compute) -> tuple[Stage, int, int] | None:
    """Returns an image that a stage interpolates at places from data, its axis of channels, and the stage's."""
    reads = [read for read in ex.loads(stage.body) if read.subscripts and read.subscripts[-1].data]
    sources = {read.stage for read in reads}
    if len(sources) != 1 or len(reads) < _FEWEST_TAPS:
        return None
    source = sources.pop()
    for position in reversed(range(len(source.shape))):
        axes = {read.subscripts[position].var for read in reads}
        others = {var for read in reads for n, x in enumerate(read.subscripts) if n != position for var in x.free}
        if len(axes) == 1 and (axis := axes.pop()) in stage.axes and axis is not None and axis not in others:
            if (axis.size.const or 0) >= _WIDE:
                return source, position, stage.axes.index(axis)
    return None


def _is_best_as_it_lies(found: _Weighted, chosen: Container[Stage]) -> bool:
    """A window over each channel by itself has nothing to gain from a copy, if its rows fill vectors.

    That holds for an input, and for a sum whose order is not `chosen` by its own weights.
    """
    data = found.data
    is_long = estimate(data.stage.shape[-1]) >= _LONG_ROW and data.subscripts[-1].free - {*found.total.axes}
    is_sum = isinstance(data.stage, Compute) and data.stage not in chosen and ex.contains(data.stage.body, Reduce)
    return found.slides and found.is_depthwise and (isinstance(data.stage, Input) or is_sum) and bool(is_long)


def _has_few_channels(found: _Weighted) -> bool:
    """Returns whether a matrix product's data would fill no vector even with its channels last."""
    channels = None if found.data_axis is None else found.data.stage.shape[found.data_axis].const
    return not found.is_depthwise and channels is not None and channels < _FEW_CHANNELS


class _Chooser:
    def __init__(self, program: Program) -> None:
        self.fixed: set[Stage] = set(program.outputs.values())
        self.fixed |= {source for stage in program.stages for source in taken_whole(stage)}
        self.last: dict[Stage, int] = {}  # a fixed stage that is here is computed that way, and then copied
        self.sums: dict[Stage, _Weighted] = {}
        self.images: dict[Stage, dict[Stage, Order]] = {}  # what each stage samples, and in which order it wants that
        for stage in program.stages:
            if isinstance(stage, Compute) and len(stage.axes) > 1:
                self._choose(stage)

    def _choose(self, stage: Compute) -> None:
        if (sampled := _sampled(stage)) is not None:
            source, channels, self.last[stage] = sampled
            self.images[stage] = {source: _ending_in(channels, len(source.shape))}
            return
        if (found := _weighted(stage, self.order)) is None or _is_best_as_it_lies(found, self.last):
            self._follow(stage)
            return
        self.sums[stage], source = found, found.data.stage
        if found.slides or stage not in self.fixed:
            self.last[stage] = found.result_axis
        self._suggest(source, found.data_axis)
        for read in found.weights if found.slides else ():
            along = [n for n, x in enumerate(read.subscripts) if x.var is stage.axes[found.result_axis]]
            self._suggest(read.stage, along[0] if along else None)

    def _suggest(self, source: Stage, last: int | None) -> None:
        """Gives an operand the order that its reader wants, if it is a map that nothing has given one."""
        is_free = isinstance(source, Compute) and not ex.contains(source.body, Reduce)
        if is_free and last is not None and source not in self.fixed:
            self.last.setdefault(source, last)

    def _follow(self, stage: Compute) -> None:
        turned = [read for read in ex.loads(stage.body) if self.order(read.stage)[-1:] < (len(read.subscripts) - 1,)]
        turned = [read for read in turned if read.subscripts]
        read = max(turned, key=_size, default=None)
        # A result of its own is turned as it is stored, unless that must also interleave phases.
        if read is not None and (stage not in self.fixed or any(any(x.calls()) for x in read.subscripts)):
            along = [n for n, axis in enumerate(stage.axes) if axis in read.subscripts[self.last[read.stage]].free]
            if along:
                self.last[stage] = along[-1]

    def order(self, stage: Stage) -> Order:
        rank = len(stage.shape)
        is_turned = stage in self.last and stage not in self.fixed
        return _ending_in(self.last[stage], rank) if is_turned else tuple(range(rank))


def _permuted(source: Stage, order: Order, name: str) -> Stage:
    if isinstance(source, Constant):
        return constant(name, source.array.transpose(order).copy())
    axes = axes_for([source.shape[old] for old in order])
    return compute(name, axes, ex.load(source, [axes[order.index(old)] for old in range(len(order))]))


class _Rewriter(StageRewriter):
    """`wanted` has the orders of the stages that this one reads from a copy."""

    def __init__(self, layout: "_Layout", new: dict[Stage, Stage], wanted: dict[Stage, Order]) -> None:
        super().__init__(new)
        self.layout, self.wanted = layout, wanted

    def order(self, stage: Stage) -> Order:
        return self.wanted.get(stage) or self.layout.chooser.order(stage)

    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        order = self.order(stage)
        return ex.load(self.layout.copy(stage, self.new[stage], order), [subscripts[old] for old in order])

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Reduce) and node.combine in ("sum", "max", "min") and (reads := ex.loads(node.body)):
            read = self.layout.data.get(node) or max(reads, key=_size)
            is_turned = self.order(read.stage) != tuple(range(len(read.subscripts)))
            if all(axis.size.is_size for axis in node.axes) and (is_turned or node in self.layout.windows):
                axes = self.bind(_as_in(node.axes, read, self.order(read.stage)))
                return ex.reduce(node.combine, axes, self.expr(node.body), node.narrow)
        return super().visit(node)


def _as_in(axes: Sequence[Var], read: Load, order: Order) -> list[Var]:
    """The axes in the order that they move through the memory of `read`."""
    return sorted(
        axes, key=lambda a: max((n for n, old in enumerate(order) if a in read.subscripts[old].free), default=-1)
    )


class _Layout:
    def __init__(self, program: Program, gathers: bool) -> None:
        self.chooser, self.gathers = _Chooser(program), gathers
        self.names = Names(stage.name for stage in program.stages)
        self.data: dict[Expr, Load] = {found.total: found.data for found in self.chooser.sums.values()}
        self.windows: set[Expr] = {found.total for found in self.chooser.sums.values() if found.slides}
        self.copies: dict[tuple[Stage, Order], Stage] = {}

    def copy(self, old: Stage, new: Stage, order: Order) -> Stage:
        """`new`, which stands for `old`, with the axes of `old` in `order`."""
        if order == (present := self.chooser.order(old)):
            return new
        if (old, order) not in self.copies:
            name = self.names.fresh(f"{old.name}.turned")
            self.copies[old, order] = _permuted(new, tuple(map(present.index, order)), name)
        return self.copies[old, order]

    def _wanted(self, stage: Compute) -> dict[Stage, Order]:
        """A window reads each element many times, which repays a copy."""
        found = self.chooser.sums.get(stage)
        if found is None or not found.slides:
            return self.chooser.images.get(stage, {})
        data = found.data
        order = self.chooser.order(data.stage)
        if found.data_axis is not None and not (self.gathers and _has_few_channels(found)):
            order = _ending_in(found.data_axis, len(order))
        results = [stage.axes[old] for old in _ending_in(found.result_axis, len(stage.axes))]
        loops = [*_as_in(found.total.axes, data, order), *results]

        def in_loop_order(read: Load) -> Order:
            places = [max((n for n, var in enumerate(loops) if var in x.free), default=-1) for x in read.subscripts]
            return tuple(sorted(range(len(places)), key=places.__getitem__))

        return {read.stage: in_loop_order(read) for read in found.weights} | {data.stage: order}

    def rebuild(self, stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = _Rewriter(self, new, self._wanted(stage) if isinstance(stage, Compute) else {}).stage(stage)
        if (
            not isinstance(result, Compute)
            or self.chooser.last.get(stage, len(stage.shape) - 1) == len(stage.shape) - 1
        ):
            return result
        order = _ending_in(self.chooser.last[stage], len(stage.shape))
        turned = rebound(stage.name, [result.axes[old] for old in order], result.body, result.narrow)
        if stage not in self.chooser.fixed:
            return turned
        return _permuted(turned, tuple(map(order.index, range(len(order)))), self.names.fresh(f"{stage.name}.turned"))


def choose_layouts(program: Program, gathers: bool = False) -> Program:
    """Where a product `gathers` its operand, an image of few channels is read as it lies."""
    layout = _Layout(program, gathers)
    chooser = layout.chooser
    changes = any(axis < len(stage.shape) - 1 for stage, axis in chooser.last.items())
    copies = chooser.images or any(found.slides for found in chooser.sums.values())
    return transform(program, layout.rebuild) if changes or copies else program
