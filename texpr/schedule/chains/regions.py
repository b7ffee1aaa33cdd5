"""Finds the stages that a chain need not store, and orders their readers into passes.

A *slab stage* holds a contraction, or a map of one, and each of its readers is another slab stage, reduces it along one
axis, or picks a few of its elements. Such stages and their readers form a *region*. With the slab stages inlined, the
readers are formulas of reductions, and as many as can share one pass along the axis make one kernel.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from texpr.graph.axes import points
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import loop_axes
from texpr.ir.expr import Apply, Expr, Load, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Compute, Constant, Input, producers, taken_whole
from texpr.schedule.chains import masks
from texpr.schedule.chains.guards import capacity_of, is_safe, masked, unconditional
from texpr.schedule.chains.live import live_terms
from texpr.schedule.chains.totals import in_one_pass
from texpr.schedule.fusion import Group, Region, alone
from texpr.schedule.nest import Nester
from texpr.schedule.nodes import Node, node_of

_MOST_STAGES = 24
_LIKELY_SIZE = 1024  # of a dim, when regions are compared
_WORTH_STREAMING = 8  # how many times its operands' rows a row of fixed length must be, if no maximum rescales it


def _likely(size: Index) -> int:
    return ix.evaluate(size, collections.defaultdict(lambda: _LIKELY_SIZE)) if size.is_size else _LIKELY_SIZE


def _outer_reductions(e: Expr, guard: Expr = ex.TRUE) -> Iterator[tuple[Reduce, Expr]]:
    """Yields the reductions that are not within another, each with the condition under which it is evaluated."""
    for node in ex.walk(e, scopes=False):
        if isinstance(node, Reduce):
            yield node, guard
        elif isinstance(node, Apply) and node.op == "branch":
            for arm, holds in zip(node.args[1:], (node.args[0], ex.op("not", node.args[0]))):
                yield from _outer_reductions(arm, ex.op("and", guard, holds))


def _products(e: Expr) -> list[Reduce]:
    sums = (node for node in ex.walk(e) if isinstance(node, Reduce))
    return [total for total in sums if contraction.vary_differently(contraction.factors(total))]


def _is_slab(stage: Compute) -> bool:
    """A chain could not run a convolution as a product of matrices, nor several heads that a reshape has merged."""
    products = _products(stage.body)
    if len(node_of(stage).axes) > sum(size is not ix.ONE for size in stage.shape):
        return False
    return bool(products) and not any(len(total.axes) > 1 and _slides(total) for total in products)


def _slides(total: Reduce) -> bool:
    subscripts = (loop_axes(ex.value_of(x)) for read in ex.loads(total.body) for x in read.subscripts)
    return any(not axes.isdisjoint(total.axes) and not axes.issubset(total.axes) for axes in subscripts)


def _is_batch_of(product: Reduce, axis: Var) -> bool:
    """Returns whether each value of an axis has a matrix product of its own. A slab along it would reuse nothing."""
    found = contraction.of_two_factors(product)
    return found is not None and axis in found.batch and bool(found.rows) and bool(found.columns)


def _is_empty_unless(total: Reduce, guard: Expr) -> bool:
    """Returns whether a reduction has no terms where its guard fails, so that it may be evaluated there too."""
    if not isinstance(guard, Apply) or guard.op not in ("lt", "le", "ne") or guard.args[0].dtype.kind != "i":
        return False
    gap = ex.index_of(guard.args[1]) - ex.index_of(guard.args[0])
    facts = (gap, -gap) if guard.op == "ne" else (-gap - (guard.op == "le"),)
    return ix.nonneg(-total.axes[0].size, facts)


class _Inliner(ex.Rewriter):
    """Replaces reads of some stages by their formulas."""

    def __init__(self, formulas: dict[Stage, Compute]) -> None:
        super().__init__()
        self.formulas = formulas

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if isinstance(result, Load) and result.stage in self.formulas:
            return self.formulas[result.stage].at(result.subscripts)
        return result


class _Axes:
    """Sorts the axes of a region's stages into classes: two are in one if a read gives one the value of the other."""

    def __init__(self, nodes: dict[Stage, Node]) -> None:
        self.parent: dict[Var, Var] = {}
        for node in nodes.values():
            for read in (read for read in node.reads if read.stage in nodes):
                for theirs, ours in zip(nodes[read.stage].out.subscripts, read.subscripts):
                    if theirs.var is not None and ours.var is not None and not ours.var.is_dim:
                        self.parent[self.root(theirs.var)] = self.root(ours.var)

    def root(self, axis: Var) -> Var:
        while self.parent.get(axis, axis) is not axis:
            axis = self.parent[axis]
        return axis


class _Pass:
    """The results that one kernel computes, all along one axis of `length` terms."""

    def __init__(self, length: Index, classes: Sequence[Var]) -> None:
        self.length, self.classes = length, classes
        self.nodes: dict[Stage, tuple[Node, list[Var]]] = {}  # each with its parallel axes
        self.formulas: dict[Stage, Compute] = {}  # of those that later ones may take in

    def totals(self, nodes: Iterable[tuple[Node, list[Var]]]) -> tuple[Var, list[Var], list] | None:  # type: ignore[type-arg]
        axis, listed = Var("key", self.length), list(nodes)
        parallel = listed[0][1]
        formulas = [("", ex.substitute(node.value, dict(zip(own, parallel)))) for node, own in listed]
        found = in_one_pass(formulas, parallel, parallel, axis)
        return found and (axis, parallel, found[0])


class _Planner:
    def __init__(self, slabs: set[Stage], members: Sequence[Compute], nester: Nester) -> None:
        self.slabs, self.members, self.nester = slabs, members, nester
        self.nodes: dict[Stage, Node] = {stage: node_of(stage) for stage in members}
        self.axes = _Axes(self.nodes)
        self.inlined: dict[Stage, Compute] = {}
        self.launches: list[_Pass | Node] = []

    def _streamed(self, stage: Compute) -> list[Reduce]:
        """Returns a stage's reductions that run along slab stages, or along products of their own."""
        totals = (total for total, _ in _outer_reductions(stage.body))
        reading = (total for total in totals if any(read.stage in self.slabs for read in ex.loads(total.body)))
        return list(reading) if self.slabs else [total for total, _ in _outer_reductions(stage.body)]

    def _with_masks(self, stage: Compute) -> tuple[Compute, Index | None] | None:
        """Returns a stage with the slab stages inlined and its reductions dense, and the length of those."""
        streamed, facts = self._streamed(stage), self.nester.facts
        if any(len(total.axes) > 1 for total in streamed):
            return None
        body, lengths = ex.Rewriter(), set()
        for total, guard in _outer_reductions(stage.body):
            if total in streamed:
                opened = _Inliner(self.inlined).expr(total)
                if not isinstance(opened, Reduce) or len(opened.axes) > 1:
                    return None
                if any(_is_batch_of(product, opened.axes[0]) for product in _products(opened.body)):
                    return None
                if guard is not ex.TRUE and not is_safe(opened, facts) and not _is_empty_unless(total, guard):
                    return None
                lengths.add(length := capacity_of(opened))
                body.done[total] = masked(opened, length, facts)
        if len(lengths) > 1:
            return None
        value = _Inliner(self.inlined).expr(body.expr(stage.body))
        return replace(stage, body=value), next(iter(lengths), None)

    def _node(self, stage: Compute, formula: Compute) -> Node:
        node = self.nodes[stage]
        return Node(node.axes, node.out, formula.at(node.out.subscripts))

    def _rows(self, node: Node) -> list[Var]:
        """Returns the axes of a result other than its column, which no product within a term varies with."""
        totals = [total for total, _ in _outer_reductions(node.value)]
        inner = [product for total in totals for product in _products(total.body) if total.axes[0] in product.free]
        fixed = frozenset[Var]().union(*(product.free for product in inner))
        for axis in reversed(node.axes):
            tests = (test for total in totals for test in masks.live_tests(total.body, 0, ()))
            is_summed = any(axis in total.free for total in totals) and all(axis not in test.free for test in tests)
            if is_summed and axis not in fixed and all(t.combine == "sum" for t in totals if axis in t.free):
                return [other for other in node.axes if other is not axis]
        return list(node.axes)

    def _join(self, found: _Pass, stage: Compute, formula: Compute, length: Index | None) -> bool:
        """Adds a result to a pass, with the earlier results of that pass inlined, if it then still is one pass."""
        later = self.launches[self.launches.index(found) + 1 :] if found in self.launches else []
        unready = {each.stage for each in later if isinstance(each, Node)}
        unready |= {own for each in (found, *later) if isinstance(each, _Pass) for own in each.nodes}
        formula = replace(formula, body=_Inliner(found.formulas).expr(formula.body))
        node = self._node(stage, formula)
        if (length or found.length) is not found.length or any(read.stage in unready for read in node.reads):
            return False
        by_class = {self.axes.root(axis): axis for axis in self._rows(node)}
        if by_class.keys() != {*found.classes} or len(by_class) + (length is not None) < len(node.axes):
            return False
        entry = node, [by_class[root] for root in found.classes]
        if found.totals([*found.nodes.values(), entry]) is None:
            return False
        found.nodes[stage] = entry
        found.formulas |= {stage: formula} if len(by_class) == len(node.axes) else {}
        return True

    def _place(self, stage: Compute) -> bool:
        if stage in self.slabs:
            self.inlined[stage] = replace(stage, body=_Inliner(self.inlined).expr(stage.body))
            return True
        if (found := self._with_masks(stage)) is None:
            return False
        formula, length = found
        passes = [each for each in self.launches if isinstance(each, _Pass)]
        may_join = length is not None or not ex.contains(formula.body, Reduce)
        if may_join and any(self._join(each, stage, formula, length) for each in reversed(passes)):
            return True
        node = self._node(stage, formula)
        if length is None:
            self.launches.append(replace(node, value=unconditional(node.value, self.nester.facts)))
            return True
        fresh = _Pass(length, [self.axes.root(axis) for axis in self._rows(node)])
        is_streamed = self._join(fresh, stage, formula, length)
        self.launches.append(fresh)
        return is_streamed

    def groups(self) -> list[Group] | None:
        """Returns the kernels in order, or None if some result cannot be streamed."""
        if not all(map(self._place, self.members)):
            return None
        nester, groups = self.nester, []
        wanted: set[Stage] = set()
        wanted |= {s for s in self.members if s in nester.outputs or not self.nodes.keys() >= {*nester.readers[s]}}
        for launch in reversed(self.launches):
            if isinstance(launch, Node):
                group = alone(launch)
            else:
                parallel = dict(entry for stage, entry in launch.nodes.items() if stage in wanted)
                reason = "its terms stream past in slabs, so nothing of that length is stored"
                group = Group(parallel, reasons=[reason], streamed=launch.length)
                group.covers = tuple(stage for stage in self.members if stage in self.slabs or stage in launch.nodes)
            if any(node.stage in wanted for node in group.parallel):
                wanted |= {read.stage for node in group.parallel for read in node.reads}
                groups.append(group)
        return groups[::-1]

    def gains(self) -> bool | None:
        """Returns whether some terms are skipped, or None if streaming would gain nothing at all."""
        found = [each.totals(each.nodes.values()) for each in self.launches if isinstance(each, _Pass)]
        passes = [each for each in found if each is not None]
        rescales = any(total.weight for _, _, totals in passes for total in totals)
        skips = any(live_terms(totals, None, axis).skips for axis, _, totals in passes)
        has_columns = any(total.column for _, _, totals in passes for total in totals)
        if not self.slabs:
            return skips if rescales or has_columns else None
        size = max(_likely(ix.product(slab.shape)) for slab in self.slabs)
        others = {source for stage in self.members for source in (stage, *producers(stage))} - self.slabs
        widths = [points(total.axes) for slab in self.inlined.values() for total in _products(slab.body)]
        lengths = [axis.size for axis, _, _ in passes]
        is_long = all(x.const is None or x.const >= _WORTH_STREAMING * max(map(_likely, widths)) for x in lengths)
        is_largest = all(_likely(ix.product(other.shape)) <= size for other in others)
        return skips if rescales or skips or (is_long and is_largest) else None


class _Finder:
    def __init__(self, nester: Nester) -> None:
        graph = nester.graph
        self.nester, self.stages = nester, graph.program.stages
        barred = {source for stage in self.stages for source in taken_whole(stage)}
        self.free = {
            stage
            for stage in self.stages
            if isinstance(stage, Compute) and ix.ZERO not in stage.shape and not graph.writes_state(stage)
        }
        self.streamable: set[Stage] = set()
        self.mapped: dict[Stage, list[Stage]] = collections.defaultdict(list)  # stages with the same elements
        for stage in reversed(self.stages):
            readers = nester.readers[stage]
            is_private = stage not in nester.outputs and stage not in barred
            if stage in self.free and is_private and len(stage.shape) > 1 and self.free.issuperset(readers):
                self._classify(stage, readers)

    def _classify(self, stage: Stage, readers: Sequence[Stage]) -> None:
        size, mapping = ix.product(stage.shape), []
        for reader in readers:
            assert isinstance(reader, Compute)
            node = node_of(reader)
            streamed = {total.axes[0] for total, _ in _outer_reductions(node.value) if len(total.axes) == 1}
            for read in (read for read in node.reads if read.stage is stage):
                own = [axis for axis in node.axes if axis in read.free]
                inner = loop_axes(read).difference(own)
                is_small = _likely(points(node.axes)) * _WORTH_STREAMING <= _likely(size)
                reduces = len(inner) == 1 and inner <= streamed and len(node.axes) <= len(own) + 1
                # A window that slides would compute each element again for each of its taps.
                terms = points(inner)
                reduces &= terms.const is None or _likely(points(own) * terms) < 2 * _likely(size)
                if not inner and points(node.axes) is size and not read.operands():
                    mapping.append(reader)
                elif not (reduces and not read.operands()) and not (is_small and not inner):
                    return
        if self.streamable.issuperset(mapping):
            self.streamable.add(stage)
            for reader in mapping:
                self.mapped[stage].append(reader)
                self.mapped[reader].append(stage)

    def _closure(self, start: Stage, neighbours: dict[Stage, list[Stage]]) -> set[Stage]:
        found, pending = {start}, [start]
        while pending:
            fresh = set(neighbours.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
        return found

    def _is_ragged(self, stage: Stage) -> bool:
        """Returns whether a stage reduces products of its own, or is a product with an extent or a mask."""
        totals = [total for total, _ in _outer_reductions(stage.body)] if isinstance(stage, Compute) else []
        for total in (total for total in totals if len(total.axes) == 1 and total.dtype.is_float):
            (axis,) = total.axes
            if any(axis in product.free for product in _products(total.body)):
                return True
            is_product = any(map(contraction.vary_differently, map(ex.factors, ex.walk(total.body))))
            tests = masks.live_tests(total.body, 0, ()) if is_product else ()
            is_masked = any(len(loop_axes(test)) > 1 and masks.solved(test, axis) for test in tests)
            is_long = axis.size.const is None or axis.size.const > 64
            if is_product and is_long and (is_masked or not axis.size.is_size):
                return True
        return False

    def seeds(self) -> Iterator[tuple[set[Stage], set[Stage]]]:
        """Yields the slab stages and the readers of each region that there could be."""
        seen: set[Stage] = set()
        for stage in self.stages:
            if stage in self.streamable and stage not in seen and isinstance(stage, Compute) and _is_slab(stage):
                seen |= (slabs := self._closure(stage, self.mapped))
                yield slabs, {reader for slab in slabs for reader in self.nester.readers[slab]} - slabs
        ragged = {stage for stage in self.free if self._is_ragged(stage)}
        linked: dict[Stage, list[Stage]] = collections.defaultdict(list)
        for stage in (stage for stage in self.stages if stage in ragged):
            near = (far for source in producers(stage) for far in (source, *self._if_map(source)))
            for source in (source for source in near if source in ragged and len(source.shape) <= len(stage.shape)):
                linked[stage].append(source)
                linked[source].append(stage)
        for stage in (stage for stage in self.stages if stage in ragged):
            together = self._closure(stage, linked)
            ragged -= together
            yield set(), together

    def _if_map(self, stage: Stage) -> list[Stage]:
        return producers(stage) if isinstance(stage, Compute) and not ex.contains(stage.body, Reduce) else []

    def members(self, core: set[Stage]) -> list[Compute] | None:
        """Returns the stages, all that lie between them, and the maps of their results that need nothing else."""
        places = sorted(self.nester.order[stage] for stage in core)
        after, found = set(core), set(core)
        for stage in self.stages[places[0] : places[-1]]:
            after |= {stage} if not after.isdisjoint(producers(stage)) else set()
        for stage in reversed(self.stages[places[0] : places[-1]]):
            found |= {stage} if stage in after and not found.isdisjoint(self.nester.readers[stage]) else set()
        for stage in [reader for member in found for reader in self.nester.readers[member]]:
            sources = [source for source in self._if_map(stage) if not isinstance(source, Input | Constant)]
            is_alike = all(ix.product(source.shape) is ix.product(stage.shape) for source in sources)
            is_narrow = len([x for x in stage.shape if x is not ix.ONE]) < max(len(s.shape) for s in core)
            if stage in self.free and sources and found.issuperset(sources) and is_alike and is_narrow:
                found.add(stage)
        ordered = sorted(found, key=self.nester.order.__getitem__)
        is_free = len(found) <= _MOST_STAGES and self.free >= found
        return [stage for stage in ordered if isinstance(stage, Compute)] if is_free else None


def streamed_regions(nester: Nester) -> Iterator[Region]:
    """Yields a group for each region, whose `passes` are the kernels that stream it."""
    finder, offers = _Finder(nester), []
    for slabs, readers in finder.seeds():
        if (members := finder.members(slabs | readers)) is not None:
            has_maximum = any(t.combine == "max" for stage in members for t, _ in _outer_reductions(stage.body))
            size = max((_likely(ix.product(slab.shape)) for slab in slabs), default=math.inf)
            offers.append(((has_maximum, len(members), size), slabs, members))
    taken: set[Stage] = set()
    for _, slabs, members in sorted(offers, key=lambda offer: offer[0], reverse=True):
        if not taken.isdisjoint(members):
            continue
        region = _Planner(slabs, members, nester)
        if (passes := region.groups()) is not None and (skips := region.gains()) is not None:
            parallel = {node: list(node.axes) for node in region.nodes.values()}
            group = Region(parallel, closed=True, passes=passes, skips=skips, is_dense=bool(slabs))
            if nester.machine.strategy.streams(group):
                taken.update(members)
                yield group
