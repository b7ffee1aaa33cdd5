"""Groups nodes into kernels: consumers that work on the same rows, and siblings that share an operand."""

import collections
import graphlib
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from texpr.graph.axes import estimate, points
from texpr.graph.storage import Graph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Load, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Collective, Compute, Constant, Input, Loop, Outcome, formulas, producers
from texpr.schedule.distinct_places import parallel_node
from texpr.schedule.machine import Machine
from texpr.schedule.nodes import MatrixForm, Node, contraction_of, node_of
from texpr.schedule.runs import in_runs_of_rows

_MOST_NODES = 32
_SHORT_ROWS = 128, 8192  # the least and the most elements
_LOOK_BACK = 16  # groups that are searched for a sibling


@dataclass
class Group:
    """Nodes that run in one tile loop. `parallel[node]` lists that node's axes that the loop runs over."""

    parallel: dict[Node, list[Var]]
    closed: bool = False
    reasons: list[str] = field(default_factory=list)
    collective: Collective | None = None  # in place of any nodes
    streamed: Index | None = None  # the length of the axis along which it streams, if it is one pass of a chain
    covers: tuple[Stage, ...] = ()  # the stages that such a pass computes, since its nodes have them inlined
    is_indivisible: bool = False  # whether its nodes are not stages, and so can run only together

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.covers or tuple(node.stage for node in self.parallel)

    @property
    def has_rows(self) -> bool:
        """Whether a task covers some axis of some node whole."""
        return any(len(axes) < len(node.axes) for node, axes in self.parallel.items())


@dataclass(kw_only=True)
class Region(Group):
    """Nodes that `passes` compute without storing the largest of them."""

    passes: list[Group]
    is_dense: bool  # whether those are stages of their own, so that the nodes could also run one by one
    skips: bool  # whether some terms are known not to matter


@dataclass(kw_only=True)
class LoopGroup(Group):
    """A loop. Its nodes write its initial state, which a kernel for the whole loop need not store."""

    loop: Loop

    @property
    def stages(self) -> tuple[Stage, ...]:
        return *super().stages, self.loop


def loop_groups(graph: Graph, taken: Container[Stage]) -> Iterator[LoopGroup]:
    """Yields each loop with those of its initial states that are plain maps, and that no other group has taken."""
    for loop in graph.steps:
        starts = (x for x in loop.sources[: loop.states] if x not in taken and x not in graph.written_by_loops)
        nodes = [node_of(x) for x in starts if not ex.contains(formulas(x)[0], Reduce) and ix.ZERO not in x.shape]
        yield LoopGroup({node: list(node.axes) for node in nodes}, closed=True, loop=loop)


def alone(node: Node, closed: bool = False) -> Group:
    return Group({node: list(node.axes)}, closed)


class _Fuser:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.machine, self.facts = graph, machine, graph.program.facts
        self.constants: set[Stage] = {s for s in graph.program.stages if isinstance(s, Constant)}
        self.groups: list[Group] = []
        self.made_by: dict[Stage, tuple[int, Node]] = {}
        self.contractions: dict[Node, MatrixForm | None] = {}

    def add(self, node: Node, sources: Iterable[Stage], closed: bool) -> None:
        keyed = in_runs_of_rows([node], node.axes, self.machine, self.constants, self.facts)
        self.contractions[node] = contraction_of(keyed[0][0] if keyed else node, self.machine, self.constants)
        # Groups run in the order they were opened, so a node may only join its last producer's or a later one.
        latest = max((self.made_by[source][0] for source in sources if source in self.made_by), default=-1)
        awaited = [self.made_by[stage] for stage in self.graph.waits.get(node.stage, ()) if stage in self.made_by]
        # A tile finds its runs by reading their keys ahead, so those must be stored by an earlier kernel.
        keys = (
            [self.made_by[key.stage] for key in ex.loads(keyed[1].ends) if key.stage in self.made_by] if keyed else []
        )
        earliest = max(latest, *(number for number, _ in awaited), *(number + 1 for number, _ in keys), 0)
        candidates = range(max(earliest, len(self.groups) - _LOOK_BACK), len(self.groups))
        for number in () if closed else dict.fromkeys([*([latest] if latest == earliest else []), *candidates]):
            group = self.groups[number]
            if not group.closed and len(group.parallel) < _MOST_NODES:
                axes = self._as_consumer(group, node) if number == latest else self._as_sibling(group, node)
                for reader in (reader for own, reader in awaited if own == number):
                    axes = self._after_reader(group, reader, node, axes)
                if self._join(group, node, axes, number == latest):
                    self.made_by[node.stage] = number, node
                    why = "reads only its own tile of the stages before it" if number == latest else "shares an operand"
                    why = "has the same shape" if number != latest and not self._shares(group, node) else why
                    group.reasons.append(f"{node.stage.name} is fused because it {why}")
                    return
        self.made_by[node.stage] = len(self.groups), node
        self.groups.append(alone(node, closed))

    def _as_consumer(self, group: Group, node: Node) -> list[Var | None]:
        members = {member.stage: member for member in group.parallel}
        matches = [
            matching(group.parallel[members[read.stage]], members[read.stage].out, read, node)
            for read in node.reads
            if read.stage in members
        ]
        return [axes[0] if len(set(axes)) == 1 else None for axes in zip(*matches)]

    def _after_reader(self, group: Group, reader: Node, update: Node, axes: list[Var | None]) -> list[Var | None]:
        """Keeps the axes along which a task reads only those old values of a state that it replaces itself."""
        for read in (read for read in reader.reads if read.stage is self.graph.home(update.stage)):
            same = matching(group.parallel[reader], read, update.out, update)
            axes = [axis if axis is other else None for axis, other in zip(axes, same)]
        return axes

    def _as_sibling(self, group: Group, node: Node) -> list[Var | None]:
        for member, parallel in group.parallel.items():
            if (self.contractions[member] is None) != (self.contractions[node] is None):
                continue
            if (form := self.contractions[node]) is not None and self.machine.matrix_unit(form.total):
                continue  # each would copy the operand's tiles again
            for theirs, ours in ((a, b) for a in member.reads for b in node.reads if a.stage is b.stage):
                axes = matching(parallel, theirs, ours, node)
                if ours.stage in self.constants or not any(axes):
                    continue
                mine, other = self.contractions[node], self.contractions[member]
                if mine and other and mine.n.size is other.n.size and mine.n not in axes:
                    axes = [mine.n if axis is other.n else found for axis, found in zip(parallel, axes)]
                if all(axes) and (len(axes) == len(node.axes) or group.has_rows):
                    return axes
        return list(node.axes) if self._is_like_each(group, node) else []

    def _shares(self, group: Group, node: Node) -> bool:
        read = {read.stage for member in group.parallel if member is not node for read in member.reads}
        return any(own.stage in read for own in node.reads)

    def _is_like_each(self, group: Group, node: Node) -> bool:
        """Returns whether a node and a group are all maps of one shape, which one launch can run side by side."""
        sizes = [axis.size for axis in node.axes]
        are_maps = not any(ex.contains(each.value, Reduce) for each in (node, *group.parallel))
        are_alike = all([axis.size for axis in axes] == sizes for axes in group.parallel.values())
        return self.machine.strategy.joins_products and are_maps and are_alike and not group.has_rows

    def _join(self, group: Group, node: Node, axes: list[Var | None], is_consumer: bool) -> bool:
        kept = [position for position, axis in enumerate(axes) if axis is not None and axes.count(axis) == 1]
        # Stages over one row share no axis, but a short row is still best kept in one task.
        one_row = is_consumer and all(map(self._is_one_row, (node, *group.parallel)))
        # Rows, once formed, are not made longer for a later node: its gain is small beside their loss.
        if not (kept or one_row) or (len(kept) < len(axes) and group.has_rows):
            return False
        # A plain map that is broadcast would only narrow the axes that its consumer can share with others.
        if len(kept) < len(node.axes) and not any(member.reduction for member in group.parallel):
            if not (is_consumer and self._mixes_short_rows(group, node, [axes[position] for position in kept])):
                return False
        parallel = {member: [theirs[position] for position in kept] for member, theirs in group.parallel.items()}
        parallel[node] = [axis for position, axis in enumerate(axes) if position in kept and axis is not None]
        if not self._contractions_agree(parallel):
            return False
        group.parallel = parallel
        return True

    def _mixes_short_rows(self, group: Group, node: Node, kept: list[Var | None]) -> bool:
        """Returns whether a map only combines elements within rows that stay in a cache, as the pass of an FFT does."""
        row, last = points(axis for axis in node.axes if axis not in kept).const, list(group.parallel)[-1]
        is_as_large = 1.1 * estimate(points(last.axes)) >= estimate(points(node.axes))
        is_short = row is not None and _SHORT_ROWS[0] <= row <= _SHORT_ROWS[1]
        return self.machine.strategy.shuffles_lanes and bool(kept) and is_short and is_as_large and not node.reduction

    def _is_one_row(self, node: Node) -> bool:
        """Returns whether a node is a map or a reduction of one row, or else is too small to share among tasks."""
        if len(node.axes) != 1 or node.reduction is None:
            return len(node.axes) <= 1
        return ix.nonneg(self.machine.strategy.grain - node.axes[0].size * node.work, self.facts)

    def _contractions_agree(self, parallel: dict[Node, list[Var]]) -> bool:
        """Whether the contractions can share one tiling: the same rows, and columns all tiled or all whole."""
        roles = set()
        for node, axes in parallel.items():
            if (found := self.contractions[node]) is not None:
                if any(axis not in axes and axis is not found.n for axis in node.axes):
                    return False
                if found.n not in axes:
                    if found.m is None or ix.nonneg(-self.machine.strategy.worth_holding(found, self.machine) - 1):
                        return False
                roles.add((*(axes.index(a) if a in axes else None for a in (found.m, found.n)), found.total.dtype))
        return len(roles) <= 1


def matching(axes: list[Var], theirs: Load, ours: Load, node: Node) -> list[Var | None]:
    """For each of `axes`, the axis of `node` that stands in `ours` where it stands in `theirs`."""
    found = {a.var: b.var for a, b in zip(theirs.subscripts, ours.subscripts) if b.var in node.axes}
    return [match if (match := found.get(axis)) is not None and match.size is axis.size else None for axis in axes]


def fuse_in_order(graph: Graph, machine: Machine, nodes: Iterable[Node]) -> list[Group]:
    """Groups some maps and reductions, each of which is given after those of them that it reads."""
    fuser = _Fuser(graph, machine)
    for node in nodes:
        fuser.add(node, [read.stage for read in node.reads], closed=False)
    return fuser.groups


def _depths(graph: Graph, sources: dict[Stage, list[Stage]], formed: list[Group]) -> dict[Stage, int]:
    """Returns the length of the longest chain of stages that must run before each. A formed group counts as one."""
    last = {stage: group.stages[-1] for group in formed for stage in group.stages}
    before: dict[Stage, list[Stage]] = collections.defaultdict(list)
    for stage, own in sources.items():
        earlier = (last.get(source, source) for source in (*own, *graph.waits.get(stage, ())))
        before[last.get(stage, stage)] += [source for source in earlier if source is not last.get(stage)]
    depth: dict[Stage, int] = {}
    for stage in graphlib.TopologicalSorter(before).static_order():
        depth[stage] = max((depth[source] + 1 for source in before[stage]), default=0)
    return depth | {stage: depth[end] for stage, end in last.items()}


def fuse(graph: Graph, machine: Machine, formed: Iterable[Group] = ()) -> list[Group]:
    """A group that is `formed` already stays as it is, unless something else must run in the middle of it."""
    formed = list(formed)
    sources = {stage: producers(stage) for stage in graph.program.stages}
    while True:
        try:
            depth = _depths(graph, sources, formed)
            break
        except graphlib.CycleError as cycle:
            formed.remove(next(group for group in formed if group.stages[-1] in cycle.args[1]))
    group_of = {stage: group for group in formed for stage in group.stages}
    fuser = _Fuser(graph, machine)
    # In order of depth, siblings are neighbours and all of a node's operands are ready early.
    for stage in sorted(graph.program.stages, key=depth.__getitem__):
        if isinstance(stage, Collective | Loop):
            fuser.made_by[stage] = len(fuser.groups), Node((), ex.load(stage, [0] * len(stage.shape)), ex.TRUE)
        if stage in group_of:
            if (group := group_of[stage]).stages[-1] is stage:
                fuser.made_by |= {node.stage: (len(fuser.groups), node) for node in group.parallel}
                fuser.groups.append(group)
        elif isinstance(stage, Collective):
            fuser.groups.append(Group({}, closed=True, collective=stage))
        elif isinstance(stage, Loop):
            fuser.groups.append(LoopGroup({}, closed=True, loop=stage))
        elif isinstance(stage, Outcome) or stage in graph.written_by_loops:
            fuser.made_by[stage] = fuser.made_by[sources[stage][0]]
        elif not isinstance(stage, Input | Constant) and ix.ZERO not in stage.shape:
            node = parallel_node(stage, graph) if machine.strategy.joins_products else node_of(stage)
            fuser.add(node, sources[stage], closed=bool(node.ordered) or not isinstance(stage, Compute))
    return fuser.groups + [alone(node_of(stage), closed=True) for stage in graph.write_backs]


def passing_between(groups: Iterable[Group]) -> set[Stage]:
    """Returns the computed stages that are read outside their own group."""
    reads = ({source for stage in group.stages for source in producers(stage)} - {*group.stages} for group in groups)
    return {stage for own in reads for stage in own if not isinstance(stage, Input | Constant)}
