"""Runs a whole loop in one kernel, in which each task holds its share of the state in local memory.

That needs axes along which the elements of the state never meet. Tasks divide those, and cover the others whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from texpr.codegen.buffers import Buffer, Space, buffer
from texpr.graph.axes import points
from texpr.graph.steps import opaque
from texpr.graph.storage import StepGraph
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Stage
from texpr.ir.index import IndexLike, Var
from texpr.ir.program import Compute, Constant, Input, Loop, axes_for, copy_of
from texpr.ir.text import Names
from texpr.schedule.conditions import Condition
from texpr.schedule.fusion import Group, LoopGroup, fuse
from texpr.schedule.kernels import Part
from texpr.schedule.machine import Dispatch
from texpr.schedule.nest import Flattener, Nest, Nester, Recurrence
from texpr.schedule.nodes import Node, contraction_of, node_of
from texpr.schedule.reindex import remaining, rewritten

_LAUNCH_WORK = 1 << 16  # about as many elements as a core works through while the host starts one kernel
_MOST_NODES = 64

Place = tuple[Stage, int]  # an axis of a tensor that a step computes, or of a state


class _Linker(ex.Rewriter):
    """Reads each tensor where it lies, and takes the step for the variable of a loop in the kernel."""

    def __init__(self, homes: dict[Stage, Stage], slices: dict[Stage, Compute], loop: Loop, step: Var) -> None:
        super().__init__({loop.step: step})
        self.homes, self.slices, self.done[opaque(loop.step)] = homes, slices, ex.value_of(step)

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.stage in self.slices:
            return self.expr(self.slices[node.stage].at(node.subscripts))
        if isinstance(node, Load):
            return ex.load(self.homes.get(node.stage, node.stage), [self.index(x) for x in node.subscripts])
        return super().visit(node)


def _accesses(node: Node, held: set[Stage]) -> list[Load]:
    return [access for access in (node.out, *node.reads) if access.stage in held]


def _independent_axes(nodes: Sequence[Node], held: set[Stage]) -> list[dict[Node, Var]]:
    """Returns sets of axes, with one of each node, along which every access to a `held` tensor stays at its point."""
    found = []
    for first in (axis for axis in nodes[0].axes if axis.size is not ix.ONE):
        axes, places, pending = {nodes[0]: first}, dict[Stage, int](), [nodes[0]]
        while pending:
            node = pending.pop()
            for access in _accesses(node, held):
                at = [position for position, x in enumerate(access.subscripts) if x.var is axes[node]]
                if at and access.stage not in places:
                    places[access.stage] = at[0]
                    for other in (other for other in nodes if other not in axes):
                        own = (x.subscripts[at[0]].var for x in _accesses(other, held) if x.stage is access.stage)
                        if (axis := next(own, None)) in other.axes and axis is not None:
                            axes[other] = axis
                            pending.append(other)

        def stays(access: Load, axis: Var) -> bool:
            at = places.get(access.stage)
            return at is not None and access.subscripts[at].var is axis and access.stage.shape[at] is axis.size

        if all(node in axes and all(stays(x, axes[node]) for x in _accesses(node, held)) for node in nodes):
            found.append(axes)
    return found


def _step_nodes(step: StepGraph, nester: Nester) -> list[Node] | None:
    """Returns the nodes of a step in an order in which they may run, or None if some need a kernel of their own."""
    stages = [stage for stage in step.graph.program.stages if not isinstance(stage, Input | Constant)]
    if len(stages) > _MOST_NODES or not all(
        isinstance(stage, Compute) and ix.ZERO not in stage.shape for stage in stages
    ):
        return None
    return [node for group in fuse(step.graph, nester.machine) for node in group.parallel]


def _with_held_operands(node: Node, is_wanted: Callable[[Node, Load], bool]) -> tuple[Node, list[Node]]:
    """Returns a node that reads local copies of some of its operands, and the nodes that make those."""
    copies = {}
    for read in ex.walk(node.value, scopes=False):
        if isinstance(read, Load) and not read.operands() and is_wanted(node, read):
            room = Stage(f"{read.stage.name}.held", read.dtype, tuple(axis.size for axis in node.axes))
            copies[read] = Node(node.axes, ex.load(room, node.axes), read)
    value = ex.replace(node.value, {read: copy.out for read, copy in copies.items()})
    return replace(node, value=value) if copies else node, list(copies.values())


def _worth_holding(
    body: Sequence[Node], columns: dict[Node, Var], held: set[Stage], step: Var, has_cache: bool
) -> Callable[[Node, Load], bool]:
    """Returns the test for an operand that every step would fetch again.

    A cache serves those well, unless the steps run along columns and the operand does not.
    """
    stepping = ((columns[node], read) for node in body for read in node.reads if step in read.free)
    runs_along_columns = any(column in read.subscripts[-1].free for column, read in stepping)

    def is_wanted(node: Node, read: Load) -> bool:
        if read.stage in held or step in read.free:
            return False
        is_strided = columns[node] in read.free and columns[node] not in read.subscripts[-1].free
        return (is_strided and runs_along_columns) or (not has_cache and read.free.issuperset(node.axes))

    return is_wanted


def in_one_kernel(group: LoopGroup, nester: Nester) -> Part | None:
    """Returns the launch that runs a whole loop, with the condition under which that is better than the host's loop."""
    loop, outer = group.loop, nester.graph
    step = outer.steps[loop]
    states, counter = step.graph.program.inputs[: loop.states], Var(loop.step.name, loop.extent)
    if not (body := _step_nodes(step, nester)) or any(ix.ZERO in state.shape for state in states):
        return None
    owned = {node.stage: node for node in group.parallel}
    starts, ends = [], []
    for number, (state, source) in enumerate(zip(states, loop.sources)):
        first = owned.get(source) or node_of(copy_of(source, state.name))
        starts.append(replace(first, out=ex.load(state, first.out.subscripts)))
        if number in step.outcomes:
            axes = [axis if axis.size is not ix.ONE else ix.ZERO for axis in axes_for(state.shape)]
            long = tuple(axis for axis in axes if isinstance(axis, Var))
            ends.append(Node(long, ex.load(step.outcomes[number], axes), ex.load(state, axes)))
    homes = {inner: home for inner, home in step.memory.items() if isinstance(inner, Input) and inner not in states}
    linker = _Linker(homes | step.graph.homes, step.graph.slices, loop, counter)
    body = [rewritten(node, linker.expr) for node in body]
    held = {*states, *(node.stage for node in body if node.stage not in step.memory)}
    nodes = [*body, *starts, *ends]
    independent = _independent_axes(nodes, held)
    has_cache = nester.machine.dispatch is not Dispatch.STRIDED
    is_wanted = _worth_holding(body, independent[-1], held, counter, has_cache) if independent else lambda *_: False
    for position, node in enumerate(body):
        body[position], copies = _with_held_operands(node, is_wanted)
        held.update(copy.stage for copy in copies)
        starts += copies
        for same in independent:
            same |= dict.fromkeys((body[position], *copies), same[node])
    nodes = [*body, *starts, *ends]
    parallel = tuple(axes[nodes[0]] for axes in independent)
    nest = Nest(parallel, [], {}, facts=nester.facts, recurrence=Recurrence(counter, len(starts), len(body)))
    nest.exact = any(map(step.graph.must_be_exact, step.graph.program.stages)) or any(map(outer.must_be_exact, owned))
    divided = {
        (x.stage, position)
        for axes in independent
        for node in nodes
        for x in _accesses(node, held)[:1]
        for position, subscript in enumerate(x.subscripts)
        if subscript.var is axes[node]
    }
    places: dict[Stage, tuple[Buffer, list[int]]] = {}
    names = Names()

    def place(stage: Stage) -> tuple[Buffer, list[int]]:
        home = stage if stage in held else step.memory.get(stage) or outer.home(stage)
        if home not in places:
            positions = [position for position in range(len(stage.shape)) if (stage, position) not in divided]
            dtype, space = (stage.dtype, Space.LOCAL) if stage in held else (outer.element_type(home), Space.GLOBAL)
            places[home] = buffer(names.fresh(home.name), dtype, [stage.shape[n] for n in positions], space), positions
            nest.arguments[places[home][0]] = home
        return places[home]

    for node in (*starts, *body, *ends):
        values: dict[Var, IndexLike] = {axes[node]: own for axes, own in zip(independent, parallel)}
        nest.nodes.append(rewritten(node, Flattener(values, place).expr, axes=remaining(node.axes, values)))
    has_product = any(contraction_of(node, nester.machine, set()) for node in body if _shares_operand(node, held))
    nest = nester.completed(nest, contract=bool(nester.machine.strategy.blocked_types))
    stages = (*owned, *(stage for stage in step.graph.program.stages if isinstance(stage, Compute)), loop)
    whole = Group({node_of(stages[-2]): []}, covers=stages, reasons=["each task holds its share of the state"])
    return Part(whole, nest, (_is_worthwhile(nest, nester, has_product),), word="loop")


def _shares_operand(node: Node, held: set[Stage]) -> bool:
    """Returns whether a node's reduction reads a matrix from memory, which a product would read once for many rows."""
    total = node.reduction
    reads = [] if total is None else ex.loads(total.body)
    return any(read.stage not in held and len({v for v in read.free if v.extent is not None}) > 1 for read in reads)


def _is_worthwhile(nest: Nest, nester: Nester, has_product: bool) -> Condition:
    """The host's loop pays for a launch at each step, but can share a step among all cores and use a matrix unit."""
    machine, tasks = nester.machine, points(nest.parallel)
    work = ix.total(points(nest.inner(node)) * node.work for node in nest.repeated_nodes)
    launches = _LAUNCH_WORK * (1 + sum(node.reduction is not None for node in nest.repeated_nodes))
    if has_product and not nest.contractions:
        margin = ix.minimum(launches - work, machine.workers * launches - work * tasks)
    else:
        margin = ix.maximum(launches - work, tasks - machine.workers)
    return Condition(margin, "a step is short, or there are tasks for every core")
