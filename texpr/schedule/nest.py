"""A group as flat loop nests over buffers: the form that is planned and tiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from texpr.codegen.tile import Block, Buffer, buffer, buffer_of
from texpr.graph.axes import points
from texpr.graph.storage import Graph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.dtypes import F32, Array
from texpr.ir.expr import Check, Expr, Load, Op, Reduce, Stage
from texpr.ir.index import Data, Facts, Index, IndexLike, Var
from texpr.ir.program import Compute, Constant, compute, release
from texpr.ir.text import Names, Printer
from texpr.schedule.fusion import Group
from texpr.schedule.machine import Engine, Machine, unwidened
from texpr.schedule.nodes import Contraction, Node, contraction_of, is_constant, scaled_terms

_SHORTEST_RUN = 8  # terms that are worth a product of their own on an engine


@dataclass(eq=False, repr=False)
class Packed(Stage):
    """A constant operand `[..., run, k, n]`, laid out as `[..., n // columns, run, k // group, columns, group]`."""

    operand: Compute
    arrays: dict[Stage, Array]

    def fill(self, zeros: Array) -> None:
        values = reference.evaluate_stage(self.operand, self.arrays, {})
        columns, group = zeros.shape[-2:]
        whole, rest = divmod(values.shape[-1], columns)
        for place in range(group):
            terms = values[..., place::group, :]
            panels = terms[..., : whole * columns].reshape(*terms.shape[:-1], whole, columns)
            zeros[..., :whole, :, : terms.shape[-2], :, place] = np.moveaxis(panels, -2, -4)
            if rest:
                zeros[..., whole, :, : terms.shape[-2], :rest, place] = terms[..., whole * columns :]
        release(self.arrays.values())


@dataclass
class Nest:
    shared: tuple[Var, ...]  # the axes that tasks divide; every node has them
    nodes: list[Node]
    arguments: dict[Buffer, Stage]
    contractions: dict[Node, Contraction] = field(default_factory=dict)
    packed: set[Node] = field(default_factory=set)
    guarded: bool = False  # whether it must not run after a fault
    facts: Facts = ()  # what the guards say about the dims
    online: bool = False
    name: str = ""  # that of its kernel, once it is planned
    regime: int = 0  # which of its engine's blocks it is for
    exact: bool = False  # whether its divisions must be correctly rounded

    def engine(self, node: Node, machine: Machine) -> Engine:
        total = self.contractions[node].total
        sources = [
            n.args[0].dtype for n in ex.walk(total.body) if isinstance(n, Op) and n.op == "cast" and n.dtype.is_float
        ]
        rounds = not any(dtype.is_int and dtype.size > 1 for dtype in sources)  # an integer is no narrow float
        found = machine.engine(total.narrow if rounds else None) or machine.engine(total.dtype)
        assert found is not None
        return found

    def blocks(self, machine: Machine) -> tuple[Block, ...]:
        """One for each regime, if its contractions run on engines: the most modest of what those offer."""
        engines = [self.engine(node, machine) for node in self.contractions if machine.engines]
        offers = [engine.online_blocks if self.online else engine.blocks for engine in engines]
        return min(offers, key=lambda blocks: blocks[0].rows * blocks[0].columns, default=())

    @property
    def rows(self) -> list[Buffer]:
        """Results that stay in local memory. Each is sized, and read, for one point of `shared`."""
        return [buffer_of(node.out) for node in self.nodes if buffer_of(node.out).local]

    def inner(self, node: Node) -> list[Var]:
        return [axis for axis in node.axes if axis not in self.shared]

    @property
    def work(self) -> Index:
        """The elements that the largest node visits for one point of `shared`."""
        result = ix.ONE
        for node in self.nodes:
            result = ix.maximum(result, points(self.inner(node)) * node.work)
        return result

    def key(self) -> str:
        """Equal for nests that differ only in names, which one kernel can serve."""
        text = _Anonymous()
        parts = [*map(text.bind, self.shared), f"{self.guarded} {self.online} {self.regime} {self.exact}"]
        for node in self.nodes:
            parts += [*map(text.bind, (*node.axes, *node.ordered)), f"{node.scan} {len(node.ordered)}"]
            parts += [text.formula(node.out), text.formula(node.value), str(node in self.packed)]
            parts += [f"{self.contractions[node].total.narrow}" if node in self.contractions else "map"]
            parts += [n.site for e in (node.out, node.value) for n in ex.walk(e) if isinstance(n, Check)]
        parts += [f"{text.name(b)}: {text.type(b)} {b.local}" for b in (*self.arguments, *self.rows)]
        return "\n".join(parts)


class _Anonymous(Printer):
    def name(self, thing: Stage | Var) -> str:
        if isinstance(thing, Var) and thing.is_dim:
            return super().name(thing)
        return self.names.setdefault(thing, f"#{len(self.names)}")


def stride(x: Index, axis: Var) -> Index | None:
    """The stride of `axis`, apart from its part in any subscript that is read from data."""
    opaque: dict[Data, Var] = {}
    return ix.replace(x, lambda a: opaque.setdefault(a, Var("", signed=True)) if isinstance(a, Data) else a).stride(
        axis
    )


def _contiguous(outer: Var, inner: Var, formulas: Sequence[Expr]) -> bool:
    """Whether the formulas use the two axes only as `outer * inner.size + inner`."""
    for x in {x for e in formulas for node in ex.walk(e) for x in node.indices()}:
        if outer in x.free or inner in x.free:
            a, b = stride(x, outer), stride(x, inner)
            if a is None or b is None or a is not b * inner.size:
                return False
    return outer.size.is_size and inner.size.is_size


def _merges(axes: Sequence[Var], formulas: Sequence[Expr]) -> dict[Var, IndexLike]:
    """Values that turn each run of contiguous axes into one axis."""
    runs: list[list[Var]] = []
    for axis in axes:
        if runs and _contiguous(runs[-1][-1], axis, formulas):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    values: dict[Var, IndexLike] = {}
    for run in runs:
        if len(run) > 1:
            values |= dict.fromkeys(run[:-1], 0) | {run[-1]: Var(run[-1].name, points(run))}
    return values


def _remaining(axes: Sequence[Var], values: dict[Var, IndexLike]) -> tuple[Var, ...]:
    return tuple(var for axis in axes if isinstance(var := values.get(axis, axis), Var))


def _rewritten(node: Node, rewrite: Callable[[Expr], Expr], **changes: Any) -> Node:
    """Where the rewrite reads the output through a cast, the value is written through the inverse cast."""
    out = rewrite(node.out)
    out = out.args[0] if isinstance(out, Op) else out
    assert isinstance(out, Load)
    return replace(node, out=out, value=ex.cast(rewrite(node.value), out.dtype), **changes)


def _substituted(node: Node, values: dict[Var, IndexLike]) -> Node:
    return _rewritten(node, lambda e: ex.substitute(e, values), axes=_remaining(node.axes, values))


class _Recombiner(ex.Rewriter):
    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            return ex.load(node.stage, [ix.recombine(self.index(node.subscripts[0]))])
        return super().visit(node)


class _Flattener(ex.Rewriter):
    def __init__(self, values: dict[Var, IndexLike], place: Callable[[Stage], tuple[Buffer, list[int]]]) -> None:
        super().__init__(values)
        self.place = place

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            target, positions = self.place(node.stage)
            offset = ix.flat(
                (self.index(node.subscripts[n]) for n in positions), (node.stage.shape[n] for n in positions)
            )
            return ex.cast(target.at(ix.recombine(offset)), node.dtype)
        result = super().visit(node)
        if isinstance(result, Reduce) and (merged := _merges(result.axes, [result.body])):
            body = ex.substitute(result.body, merged)
            return ex.reduce(result.combine, _remaining(result.axes, merged), body, result.narrow)
        return result


class Nester:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.machine = graph, machine
        self.readers = graph.program.consumers()
        self.outputs = set(graph.program.outputs.values())
        self.order = {stage: number for number, stage in enumerate(graph.program.stages)}
        self.facts = graph.program.facts
        self.packs: dict[Any, Packed] = {}

    def nest(self, group: Group, contract: bool = True) -> Nest:
        nest = self._flatten(group)
        merged = _merges(nest.shared, [e for node in nest.nodes for e in (node.out, node.value)])
        nest.shared = _remaining(nest.shared, merged)
        for position, node in enumerate(nest.nodes):
            node = _substituted(node, merged)
            nest.nodes[position] = _substituted(node, _merges(nest.inner(node), [node.out, node.value]))
        if contract:
            if not self.machine.staged and not self.machine.streams:  # their transfers need even strides
                self._join_rows(nest)
            self._find_contractions(nest)
        used = dict.fromkeys(read.stage for node in nest.nodes for read in node.reads)
        used |= dict.fromkeys(node.stage for node in nest.nodes)
        nest.arguments = {b: nest.arguments[b] for b in used if isinstance(b, Buffer) and not b.local}
        return nest

    def _flatten(self, group: Group) -> Nest:
        members = {node.stage: node for node in group.shared}
        shared = tuple(next(iter(group.shared.values())))
        guarded = self.graph.can_fault and any(map(self.graph.writes_state, members))
        exact = any(map(self.graph.must_be_exact, members))
        nest = Nest(shared, [], {}, guarded=guarded, facts=self.facts, online=group.online, exact=exact)
        places: dict[Stage, tuple[Buffer, list[int]]] = {}
        names = Names()

        def place(stage: Stage) -> tuple[Buffer, list[int]]:
            home = self.graph.home(stage)
            if home not in places:
                local = home in members and home not in self.outputs and {*self.readers[home]} <= members.keys()
                positions = list(range(len(stage.shape)))
                if local:
                    node = members[stage]
                    positions = [p for p in positions if node.out.subscripts[p].var not in group.shared[node]]
                size, dtype = ix.product(stage.shape[n] for n in positions), self.graph.element_type(home)
                places[home] = buffer(names.fresh(home.name), dtype, size, local=local), positions
                nest.arguments[places[home][0]] = home
            return places[home]

        for node, axes in group.shared.items():
            values: dict[Var, IndexLike] = dict(zip(axes, shared))
            nest.nodes.append(_rewritten(node, _Flattener(values, place).expr, axes=_remaining(node.axes, values)))
        return nest

    def _find_contractions(self, nest: Nest) -> None:
        arrays = self._arrays(nest)
        roles: set[tuple[object, ...]] = set()
        for position, node in enumerate(nest.nodes):
            found = contraction_of(node, self.machine, set(arrays), nest.shared)
            if found is None or any(axis is not found.n for axis in nest.inner(node)):
                continue
            if self.machine.engines and (
                found.m not in nest.shared or (found.n not in nest.shared and not nest.online)
            ):
                continue
            role = (found.m, found.n if found.n in nest.shared else None, found.total.dtype)
            reads_group = any(read.stage is other.stage for read in ex.loads(found.b) for other in nest.nodes)
            if (roles and role not in roles) or reads_group:
                continue
            roles.add(role)
            axes, a, b = _in_runs(found, self.machine)
            packs = found.depth.const is not None and is_constant(b, set(arrays)) and self._prepacks(b, axes[-1])
            if packs:
                b = self._prepacked(nest, replace(found, a=a, b=b), axes, arrays)
            total = ex.reduce("sum", axes, ex.op("mul", a, b), found.total.narrow)
            assert isinstance(total, Reduce)
            node = nest.nodes[position] = replace(node, value=ex.replace(node.value, {found.total: total}))
            nest.contractions[node] = Contraction(total, a, b, found.m, found.n)
            if packs:
                nest.packed.add(node)

    def _prepacks(self, b: Expr, k: Var) -> bool:
        lies_right = isinstance(b, Load) and b.subscripts[0].stride(k) is ix.ONE
        return self.machine.matrix.prepacks or (self.machine.staged and not lies_right)

    def _prepacked(self, nest: Nest, form: Contraction, axes: list[Var], arrays: dict[Stage, Array]) -> Expr:
        """Weights stay as narrow as they are, and so does each scale that a run of terms shares."""
        k, dtype = axes[-1], form.b.dtype
        if not self.machine.staged and len(axes) == 1 and (found := scaled_terms(form.b, k)) is not None:
            values, scale, run = found
            runs = Var(k.name, ix.ceildiv(k.size, run))
            first = self._pack(nest, replace(form, b=values), axes, arrays)
            second = self._pack(nest, replace(form, b=ex.substitute(scale, {k: runs * run})), [runs], arrays)
            return ex.op("mul", ex.cast(first, dtype), ex.substitute(second, {runs: k // run}))
        return ex.cast(self._pack(nest, form, axes, arrays), dtype)

    def _pack(self, nest: Nest, form: Contraction, axes: list[Var], arrays: dict[Stage, Array]) -> Expr:
        b, n, (*outer, k) = form.b, form.n, axes
        batch = [axis for axis in nest.shared if axis in b.free and axis is not n]
        columns, group = 1, 1
        if self.machine.staged:  # one column to a panel, so that each column's terms lie together
            engine = self.machine.engine(form.total.narrow)
            b, batch, outer = ex.cast(b, engine.operands if engine else b.dtype), batch + outer, []
        else:
            columns = self.machine.matrix.block(n.size, b.dtype)[1]
            if dot := self.machine.matrix.dot(form.a, b):
                b, group = ex.cast(unwidened(b), dot.b), dot.group
            elif b.dtype is F32:
                b = unwidened(b)
        run = outer[0] if outer else Var("run", 1)
        sources = [nest.arguments[buffer_of(read)] for read in ex.loads(b)]
        text = _Anonymous()
        key = (*sources, *map(text.bind, (*batch, run, k, n)), text.formula(b))
        sizes = (ix.ceildiv(n.size, columns), run.size, ix.ceildiv(k.size, group), ix.index(columns), ix.index(group))
        shape = (*(axis.size for axis in batch), *sizes)
        if key not in self.packs:
            used = {read.stage: arrays[read.stage] for read in ex.loads(b)}
            name = f"{sources[0].name}.packed"
            self.packs[key] = Packed(name, b.dtype, shape, compute(name, [*batch, run, k, n], b), used)
        target = buffer(self.packs[key].name, b.dtype, ix.product(shape), local=False)
        nest.arguments[target] = self.packs[key]
        subscripts = (*batch, n // columns, run if outer else ix.ZERO, k // group, n % columns, k % group)
        return target.at(ix.flat(subscripts, shape))

    def _join_rows(self, nest: Nest) -> None:
        """Makes one axis of all that only first operands vary with, so that blocks are full however short each is."""
        forms = [
            form
            for node in nest.nodes
            if (form := contraction_of(node, self.machine, set(self._arrays(nest)), nest.shared))
        ]
        rows = [axis for axis in nest.shared if all(axis not in form.b.free for form in forms)]
        if forms and len(rows) > 1 and all(form.m in rows for form in forms):
            joined, values = _as_one(rows)
            rewriter = _Recombiner(values)
            nest.shared = _remaining(nest.shared, dict.fromkeys(rows, 0) | {rows[-1]: joined})
            axes = [_remaining(node.axes, dict.fromkeys(rows, 0) | {rows[-1]: joined}) for node in nest.nodes]
            nest.nodes = [_rewritten(node, rewriter.expr, axes=own) for node, own in zip(nest.nodes, axes)]

    def _arrays(self, nest: Nest) -> dict[Stage, Array]:
        return {b: stage.array.reshape(-1) for b, stage in nest.arguments.items() if isinstance(stage, Constant)}


def _as_one(axes: Sequence[Var]) -> tuple[Var, dict[Var, IndexLike]]:
    """An axis that counts through a box, and the value of each of the box's own."""
    joined = Var(axes[-1].name, points(axes))
    values: dict[Var, IndexLike] = {}
    rest = ix.index(joined)
    for axis in reversed(axes[1:]):
        rest, values[axis] = ix.divide(rest, axis.size)
    return joined, values | {axes[0]: rest}


def _in_runs(form: Contraction, machine: Machine) -> tuple[list[Var], Expr, Expr]:
    """The terms as one axis, or as two: runs, and the terms of a run."""
    *outer, last = form.total.axes
    is_whole = not outer or (bool(machine.engines) and ix.nonneg(_SHORTEST_RUN - 1 - last.size))
    parts = [_as_one(axes) for axes in ([form.total.axes] if is_whole else [outer, [last]])]
    rewriter = _Recombiner({axis: value for _, values in parts for axis, value in values.items()})
    return [joined for joined, _ in parts], rewriter.expr(form.a), rewriter.expr(form.b)
