"""A group as flat loop nests over buffers: the form that is planned and tiled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from texpr.codegen.buffers import Buffer, Space, buffer, buffer_of
from texpr.codegen.spread import Spread
from texpr.codegen.tile import Block, Let
from texpr.graph.axes import points
from texpr.graph.storage import Graph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Check, Expr, Load, Reduce, Stage
from texpr.ir.index import Facts, Index, IndexLike, Var
from texpr.ir.program import Compute, Constant
from texpr.ir.text import Names
from texpr.schedule.fusion import Group
from texpr.schedule.machine import Machine
from texpr.schedule.nodes import AnonymousPrinter, MatrixForm, Node, contraction_of, is_constant
from texpr.schedule.packing import Packer, is_ready
from texpr.schedule.reindex import Recombiner, as_one, merges, remaining, rewritten, stride, substituted
from texpr.schedule.runs import Runs, in_runs_of_rows
from texpr.schedule.windows import Window, window_of

if TYPE_CHECKING:
    from texpr.schedule.chains.chain import Chain

_SHORTEST_RUN = 8  # terms that are worth a loop of their own on a matrix unit


@dataclass(frozen=True)
class Roles:
    """What the parallel axes of a nest are for."""

    rows: Var | None  # the axis whose tile is cut down to fit local memory
    columns: Var | None  # the axis along which memory is contiguous, if tasks divide it
    transposes: bool = False  # whether an operand runs along the rows instead

    @property
    def axes(self) -> tuple[Var | None, Var | None]:
        return self.rows, self.columns


@dataclass(frozen=True)
class ColumnTotal:
    """What becomes of a node whose values are the terms of a reduction over all the rows."""

    combine: str
    stored: Buffer | None = None  # where each part of the rows leaves its totals


@dataclass(frozen=True)
class Team:
    """The threads that share one point of a recurrence."""

    threads: int
    each: int  # how many elements of a vector each has room for


@dataclass(frozen=True)
class Recurrence:
    """The loop that a task runs over some of a nest's nodes. Those before it write the initial state."""

    step: Var
    first: int  # the position of the first node that is repeated
    count: int
    team: Team | None = None


@dataclass
class Nest:
    parallel: tuple[Var, ...]  # the axes that tasks divide; every node has them
    nodes: list[Node]
    arguments: dict[Buffer, Stage]
    contractions: dict[Node, MatrixForm] = field(default_factory=dict)
    packed: set[Node] = field(default_factory=set)
    guarded: bool = False  # whether it must not run after a fault
    facts: Facts = ()  # what the guards say about the dims
    chain: "Chain | None" = None  # how it streams along one axis; then the contractions are those of its steps
    runs: Runs | None = None
    recurrence: Recurrence | None = None
    shared: Var | None = None  # the axis along its rows, if a team of cores divides that among themselves
    shares_panels: bool = False  # whether the cores of a cluster read its contractions' operands from shared panels
    spread: Spread | None = None  # how threads share its nodes, if those run straight from global memory
    # By the local row that such a node writes. The first of `sizes` then counts the parts.
    column_totals: dict[Buffer, ColumnTotal] = field(default_factory=dict)
    sizes: tuple[Let, ...] = ()  # names for the long formulas of dims that its offsets use
    name: str = ""  # that of its kernel, once it is planned
    regime: int = 0  # which of its blocks it is for
    bulk: int = 0  # how many neighbouring tasks share the boxes of its bulk copies; 0 if it has none
    is_tall: bool = False  # whether its blocks have half as many rows again, for a third group of consumers
    exact: bool = False  # whether its divisions must be correctly rounded
    approximate: bool = False  # whether its math is rounded to 16 bits, so that a target may use short forms

    @property
    def online(self) -> bool:
        return self.chain is not None

    @property
    def is_fused(self) -> bool:
        """Whether it keeps in local memory what could be stored, so that it may not fit at every size."""
        return len(self.nodes) > 1 or self.online

    @property
    def window(self) -> Window | None:
        """The window that the matrix unit slides itself, if the nest has one contraction and it is of that kind."""
        if len(self.contractions) != 1 or self.online or self.runs is not None:
            return None
        return window_of(next(iter(self.contractions.values())), self.parallel)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The blocks to choose from, if its contractions run on matrix units: the smallest set that those offer."""
        units = [form.unit for form in self.contractions.values() if form.unit is not None]
        if self.window is not None:
            return units[0].window_blocks
        offers = [unit.online_blocks if self.online else unit.blocks for unit in units]
        found = min(offers, key=lambda blocks: blocks[0].rows * blocks[0].columns if blocks else 0, default=())
        if self.is_tall:
            found = tuple(replace(block, rows=block.rows * 3 // 2) for block in found)
        if self.chain is not None and not self.chain.columns:  # its slabs have the room that wide results would take
            return tuple(replace(block, columns=2 * block.columns) for block in found)
        return found

    @property
    def roles(self) -> Roles:
        if self.chain is not None:
            return Roles(self.chain.rows, None)
        if self.contractions:
            first = next(iter(self.contractions.values()))
            return Roles(first.m, first.n if first.n in self.parallel else None)
        if not self.parallel:
            return Roles(None, None)
        last = self.parallel[-1]
        # With loops inside the tile, the last parallel axis is a column only if memory runs along it there.
        accesses = [read for node in self.nodes for read in (node.out, *node.reads) if read.stage in self.arguments]
        outer = {*self.parallel, *([self.recurrence.step] if self.recurrence else ())}
        deep = [read for read in accesses if any(not v.is_dim and v not in outer for v in read.free)]
        if self.recurrence is not None:
            # What every step takes from memory outweighs what is read once, before the loop.
            reads = [read for node in self.repeated_nodes for read in node.reads if read in accesses]
            streamed = [read for read in reads if {last, self.recurrence.step} <= read.free]
            deep = [read for read in deep if last in read.free and (read in reads or not streamed)]
            if not deep:
                return Roles(self.parallel[-2] if len(self.parallel) > 1 else None, last)
        if deep and not any(stride(read.subscripts[0], last) is ix.ONE for read in deep):
            return Roles(last, None)
        for read in () if deep else (read for node in self.nodes for read in node.reads if last in read.free):
            steps = {axis: stride(read.subscripts[0], axis) for axis in self.parallel}
            if steps[last] not in (None, ix.ONE) and (along := [axis for axis in steps if steps[axis] is ix.ONE]):
                return Roles(along[-1], last, transposes=True)
        return Roles(self.parallel[-2] if len(self.parallel) > 1 else None, last)

    @property
    def intermediates(self) -> list[Buffer]:
        """Results that stay in local memory. Each is sized, and read, for one point of `parallel`."""
        return list(dict.fromkeys(buffer_of(node.out) for node in self.nodes if buffer_of(node.out).local))

    @property
    def repeated_nodes(self) -> list[Node]:
        """The nodes that run at each step of its recurrence."""
        loop = self.recurrence
        return [] if loop is None else self.nodes[loop.first : loop.first + loop.count]

    def inner(self, node: Node) -> list[Var]:
        return [axis for axis in node.axes if axis not in self.parallel]

    @property
    def work(self) -> Index:
        """The elements that the largest node visits for one point of `parallel`."""
        result = ix.ONE
        for node in self.nodes:
            result = ix.maximum(result, points(self.inner(node)) * node.work)
        return result

    @property
    def covered_sizes(self) -> list[Index]:
        """The sizes of the axes that a fused task covers whole, apart from those of contractions."""
        plain = [node for node in self.nodes if node not in self.contractions and len(self.nodes) > 1]
        plain = [] if self.online else plain
        axes = [
            axis for node in plain for axis in (*self.inner(node), *(node.reduction.axes if node.reduction else ()))
        ]
        return list(dict.fromkeys(axis.size for axis in axes if axis.size.is_size))

    def key(self) -> str:
        """Equal for nests that differ only in names, which one kernel can serve."""
        text = AnonymousPrinter()
        parts = [f"{text.name(let.var)} = {text.index(let.value)}" for let in self.sizes]
        parts += [*map(text.bind, self.parallel), f"{self.guarded} {self.regime} {self.exact}"]
        parts += ["shared"] * (self.shared is not None) + ["panels"] * self.shares_panels
        parts += ["approximate"] * self.approximate + ["bulk"] * self.bulk + ["tall"] * self.is_tall
        parts += [*map(str, (*self.spread.every_share, *self.facts)), f"{self.spread.is_held}"] if self.spread else []
        parts += [total.combine for total in self.column_totals.values()]
        parts += [text.bind(self.runs.first), text.formula(self.runs.ends)] if self.runs else []
        parts += [text.bind(loop.step), f"{loop.first} {loop.count} {loop.team}"] if (loop := self.recurrence) else []
        if (chain := self.chain) is not None:
            parts += [f"{chain.width} {chain.spills} {chain.deepest}"]
            parts += [f"{form.total.narrow}" for form in self.contractions.values()]
        for node in self.nodes:
            parts += [*map(text.bind, (*node.axes, *node.ordered)), f"{node.scan} {len(node.ordered)}"]
            parts += [text.formula(node.out), text.formula(node.value), str(node in self.packed)]
            form = self.contractions.get(node)
            parts += ["map" if form is None else f"{form.total.narrow} {form.unit and form.unit.name}"]
            parts += [n.site for e in (node.out, node.value) for n in ex.walk(e) if isinstance(n, Check)]
        parts += [
            f"{text.name(b)}: {b.dtype}[{text.index(b.size)}] {b.local}" for b in (*self.arguments, *self.intermediates)
        ]
        return "\n".join(parts)


class Flattener(ex.Rewriter):
    """Rewrites reads of stages as reads of buffers. `place` gives a stage's buffer, and the axes that are in it."""

    def __init__(
        self,
        values: dict[Var, IndexLike],
        place: Callable[[Stage], tuple[Buffer, list[int]]],
        slices: Mapping[Stage, Compute] | None = None,
    ) -> None:
        super().__init__(values)
        self.place, self.slices = place, slices or {}

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.stage in self.slices:
            return self.expr(self.slices[node.stage].at(node.subscripts))
        if isinstance(node, Load):
            target, positions = self.place(node.stage)
            offset = ix.flat(
                (self.index(node.subscripts[n]) for n in positions), (node.stage.shape[n] for n in positions)
            )
            return ex.cast(target.at(ix.recombine(offset)), node.dtype)
        result = super().visit(node)
        if isinstance(result, Reduce) and (merged := merges(result.axes, [result.body])):
            body = ex.substitute(result.body, merged)
            return ex.reduce(result.combine, remaining(result.axes, merged), body, result.narrow)
        return result


class Nester:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.machine = graph, machine
        self.readers = graph.program.consumers()
        self.outputs = set(graph.program.outputs.values())
        self.order = {stage: number for number, stage in enumerate(graph.program.stages)}
        self.facts = graph.program.facts
        self.packer = Packer()

    def nest(self, group: Group, contract: bool = True, joins_rows: bool = False) -> Nest:
        """With `joins_rows`, a contraction gets one axis of rows even if the strategy would usually keep them apart."""
        return self.completed(self._flatten(group), contract, joins_rows)

    def completed(self, nest: Nest, contract: bool, joins_rows: bool = False) -> Nest:
        """Merges the contiguous axes of a nest that has just been flattened, and finds its contractions."""
        merged = merges(nest.parallel, [e for node in nest.nodes for e in (node.out, node.value)])
        nest.parallel = remaining(nest.parallel, merged)
        for position, node in enumerate(nest.nodes):
            node = substituted(node, merged)
            nest.nodes[position] = substituted(node, merges(nest.inner(node), [node.out, node.value]))
        if contract:
            if joins_rows or self.machine.strategy.joins_row_axes:
                self._join_rows(nest)
            keyed = in_runs_of_rows(nest.nodes, nest.parallel, self.machine, self._constants(nest), self.facts)
            if keyed and not nest.recurrence:
                nest.nodes, nest.runs = keyed
            self._find_contractions(nest)
        used = dict.fromkeys(read.stage for node in nest.nodes for read in node.reads)
        used |= dict.fromkeys(node.stage for node in nest.nodes)
        nest.arguments = {b: nest.arguments[b] for b in used if isinstance(b, Buffer) and not b.local}
        return nest

    def _flatten(self, group: Group) -> Nest:
        members = {node.stage: node for node in group.parallel}
        parallel = tuple(next(iter(group.parallel.values())))
        guarded = self.graph.can_fault and any(map(self.graph.writes_state, members))
        exact = any(map(self.graph.must_be_exact, group.stages))
        nest = Nest(parallel, [], {}, guarded=guarded, facts=self.facts, exact=exact)
        nest.approximate = self.graph.may_approximate(group.stages)
        places: dict[Stage, tuple[Buffer, list[int]]] = {}
        names = Names()

        def place(stage: Stage) -> tuple[Buffer, list[int]]:
            home = self.graph.home(stage)
            if home not in places:
                local = home in members and home not in self.outputs and group.streamed is None
                local = local and {*group.stages}.issuperset(self.readers.get(home, ()))
                positions = list(range(len(stage.shape)))
                if local:
                    node = members[stage]
                    positions = [p for p in positions if node.out.subscripts[p].var not in group.parallel[node]]
                shape, dtype = [stage.shape[n] for n in positions], self.graph.element_type(home)
                space = Space.LOCAL if local else Space.GLOBAL
                places[home] = buffer(names.fresh(home.name), dtype, shape, space), positions
                nest.arguments[places[home][0]] = home
            return places[home]

        for node, axes in group.parallel.items():
            values: dict[Var, IndexLike] = dict(zip(axes, parallel))
            flattener = Flattener(values, place, self.graph.slices)
            nest.nodes.append(rewritten(node, flattener.expr, axes=remaining(node.axes, values)))
        return nest

    def _find_contractions(self, nest: Nest) -> None:
        """Keeps the contractions that can share the first one's tiling. The others stay plain reductions."""
        constants, strategy = self._constants(nest), self.machine.strategy
        tilings: set[tuple[object, ...]] = set()
        for position, node in enumerate(nest.nodes):
            found = contraction_of(node, self.machine, constants, nest.parallel)
            if found is None or any(axis is not found.n for axis in nest.inner(node)):
                continue
            is_tiled = found.m in nest.parallel and found.n in nest.parallel
            unit = self.machine.matrix_unit(found.total) if is_tiled else None
            if unit is None and found.total.dtype not in strategy.blocked_types:
                continue
            tiling = (found.m, found.n if found.n in nest.parallel else None, found.total.dtype, unit is None)
            reads_group = any(read.stage is other.stage for read in ex.loads(found.b) for other in nest.nodes)
            changes = nest.recurrence is not None and nest.recurrence.step in found.b.free
            if (tilings and tiling not in tilings) or reads_group or changes:
                continue
            tilings.add(tiling)
            form = _in_runs(replace(found, unit=unit), strategy.gathers_operands)
            packed = self._prepacked(nest, form) if form.depth.const is not None else None
            form = form.with_terms(form.total.axes, form.a, packed or form.b)
            node = nest.nodes[position] = replace(node, value=ex.replace(node.value, {found.total: form.total}))
            nest.contractions[node] = form
            if packed is not None and (unit is not None or is_ready(nest.arguments, packed)):
                nest.packed.add(node)

    def _prepacked(self, nest: Nest, form: MatrixForm) -> Expr | None:
        """Weights among which data chooses, as it does an expert's, are all packed, as if that were a batch axis."""
        checks = (node for node in ex.walk(form.b) if isinstance(node, Check))
        choices = [c for c in checks if c.extent.const and c.free.isdisjoint([form.n, *form.total.axes])]
        axes = {check: Var("choice", check.extent) for check in choices}
        b = ex.replace(form.b, {check: ex.value_of(axis) for check, axis in axes.items()}) if axes else form.b
        if not is_constant(b, self._constants(nest)):
            return None
        batched = replace(nest, parallel=(*axes.values(), *nest.parallel))
        packed = self.machine.strategy.prepacked(self.packer, batched, replace(form, b=b), self.machine)
        return packed and ex.substitute(packed, {axis: ex.index_of(check) for check, axis in axes.items()})

    def _join_rows(self, nest: Nest) -> None:
        """Makes one axis of all that only first operands vary with, so that blocks are full however short each is."""
        forms = [
            form
            for node in nest.nodes
            if (form := contraction_of(node, self.machine, self._constants(nest), nest.parallel))
        ]
        rows = [axis for axis in nest.parallel if all(axis not in form.b.free for form in forms)]
        if forms and len(rows) > 1 and all(form.m in rows for form in forms):
            joined, values = as_one(rows)
            rewriter = Recombiner(values)
            nest.parallel = remaining(nest.parallel, dict.fromkeys(rows, 0) | {rows[-1]: joined})
            axes = [remaining(node.axes, dict.fromkeys(rows, 0) | {rows[-1]: joined}) for node in nest.nodes]
            nest.nodes = [rewritten(node, rewriter.expr, axes=own) for node, own in zip(nest.nodes, axes)]

    def _constants(self, nest: Nest) -> set[Stage]:
        return {argument for argument, stage in nest.arguments.items() if isinstance(stage, Constant)}


def _in_runs(form: MatrixForm, gathers: bool) -> MatrixForm:
    """Returns the contraction with its terms as one axis, or as two: runs, and the terms of a run."""
    *outer, last = form.total.axes
    is_short = ix.nonneg(_SHORTEST_RUN - 1 - last.size) or (gathers and last.size.const is not None)
    is_whole = not outer or (form.unit is not None and is_short)
    parts = [as_one(axes) for axes in ([form.total.axes] if is_whole else [outer, [last]])]
    rewriter = Recombiner({axis: value for _, values in parts for axis, value in values.items()})
    return form.with_terms([joined for joined, _ in parts], rewriter.expr(form.a), rewriter.expr(form.b))
