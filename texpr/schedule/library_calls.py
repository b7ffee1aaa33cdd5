"""The ways to compute a group with its contractions in a vendor's library.

The library multiplies matrices that lie in global memory. An operand that is not such a matrix, because it is computed,
has another type or lies at other strides, is first stored by a generated kernel. A sum that has an epilogue goes to a
scratch tensor, which another generated kernel reads.

A routine that quantises has one scale for a whole operand, so a small row beside a large one would lose its digits.
Each row of the first operand and each column of the second is therefore divided by its largest magnitude, and the
epilogue multiplies those back. That also keeps NaNs and infinities, which integers lack, away from the library.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from texpr.codegen.long_sums import LONG_CONTRACTION
from texpr.graph.axes import estimate, points
from texpr.graph.normalize import always_in_range
from texpr.graph.storage import Graph
from texpr.ir import contraction, reference, values
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import Contraction
from texpr.ir.dtypes import F32, DType
from texpr.ir.expr import Apply, Check, Expr, Load, Reduce, Stage
from texpr.ir.index import Facts, Index, Var
from texpr.ir.program import Compute, Constant, dims_used, producers, rebound
from texpr.mapped import release
from texpr.schedule.candidates import Candidate, candidates
from texpr.schedule.column_totals import RowsAndColumns
from texpr.schedule.conditions import Condition, range_of
from texpr.schedule.fusion import Group, Region, alone, fuse_in_order
from texpr.schedule.kernels import LibraryPart, Part
from texpr.schedule.library import Library, Matrix, Product, Routine
from texpr.schedule.nest import Nester
from texpr.schedule.nodes import Node, node_of
from texpr.schedule.steps import Schedule

_MOST_STORED = 1 << 28  # elements in a tensor that only the library needs, unless the group has a larger one anyway
_LARGE = 1024  # what a dim that is not given counts as, in advice
_TINY = 2.0**-126  # the scale of a row of zeros
_EVEN = 2.0**-7  # weights whose columns all reach this share of the largest one keep 24 of an integer's 31 bits
_Axes = Sequence[Var]
_Launch = TypeVar("_Launch")
Way = tuple[Part | LibraryPart, ...]  # a candidate that may call the library


@dataclass(frozen=True)
class _Match:
    """A sum as a call of the library."""

    form: Contraction
    product: Product
    tensors: tuple[Stage, Stage, Stage]  # its operands and its result
    copies: tuple[Compute, ...]  # the operands that must be stored first
    value: Expr  # the sum, or its cast to the routine's type
    read: Expr  # what stands for that afterwards
    conditions: tuple[Condition, ...]
    scales: tuple[Compute, ...] = ()  # the largest magnitudes, which `copies` and `read` use


def _offset(read: Load) -> Index:
    return ix.recombine(ix.flat(read.subscripts, read.stage.shape))


def _stride(offset: Index, axes: _Axes, facts: Facts) -> Index | None:
    """Returns the stride of several axes taken as one, if they have one."""
    strides = [stride for axis in axes if (stride := offset.stride(axis)) is not None and stride.is_size]
    nested = zip(strides, strides[1:], axes[1:])
    is_even = len(strides) == len(axes) and all(ix.equal(a, b * axis.size, facts) for a, b, axis in nested)
    return strides[-1] if is_even else None


def _as_matrix(e: Expr, batch: _Axes, rows: _Axes, columns: _Axes, facts: Facts) -> Matrix | None:
    """Returns where an operand lies, if it is a plain read that the library can make itself."""
    if not isinstance(e, Load):
        return None
    offset = _offset(e)
    start = ex.substitute_index(offset, dict.fromkeys((*batch, *rows, *columns), 0))
    if not start.is_size:
        return None
    for outer, inner in ((rows, columns), (columns, rows)):
        stride = _stride(offset, outer, facts)
        if stride is None or _stride(offset, inner, facts) is not ix.ONE:
            continue
        is_dense = _stride(offset, (*batch, *outer, *inner), facts) is not None
        if is_dense or (not batch and ix.nonneg(stride - points(inner), facts)):
            return Matrix(start, stride, transposed=outer is columns)
    return None


def _stored(name: str, e: Expr, batch: _Axes, rows: _Axes, columns: _Axes) -> tuple[Compute, Matrix]:
    """Returns a dense copy of an operand. It runs along memory as the largest tensor that it reads does."""
    reads = [read for read in ex.loads(e) if read.subscripts]
    largest = max(reads, key=lambda read: estimate(ix.product(read.stage.shape)), default=None)
    along = largest.subscripts[-1].free if largest else frozenset()
    is_transposed = along.isdisjoint(columns) and not along.isdisjoint(rows)
    outer, inner = (columns, rows) if is_transposed else (rows, columns)
    return rebound(name, (*batch, *outer, *inner), e), Matrix(ix.ZERO, points(inner), is_transposed)


def _orders(axes: _Axes, operands: Sequence[Expr]) -> list[tuple[Var, ...]]:
    """Returns the axes as they are written, and in the order in which each plain read among `operands` has them."""
    offsets = [_offset(e) for e in operands if isinstance(e, Load)]
    found = (sorted(axes, key=lambda axis: -estimate(offset.stride(axis) or ix.ZERO)) for offset in offsets)
    return list(dict.fromkeys(map(tuple, (axes, *found))))


def _keeps_accuracy(dtype: DType, form: Contraction, node: Node) -> bool:
    """A narrow routine may round only what the formula rounds: it holds both operands, and the sum is cast to it."""
    if dtype is form.total.dtype:
        return True
    users = [user for user in ex.walk(node.value) if form.total in (*user.operands(), *user.scoped())]
    is_rounded = users == [ex.cast(form.total, dtype)]
    return is_rounded and values.fits(form.a, dtype) and values.fits(form.b, dtype)


def _layouts(node: Node, form: Contraction, routine: Routine, graph: Graph, is_final: bool = True) -> Iterator[_Match]:
    """Yields a call for each order in which the axes of each class might be taken as one.

    A sum that `is_final` needs no scaling, and may go straight to the node's result.
    """
    facts, name, total = graph.program.facts, node.stage.name, form.total
    a, b, value = (ex.cast(e, routine.dtype) for e in (form.a, form.b, total))
    classes = [[axis for axis in node.axes if axis in kind] for kind in (form.batch, form.rows, form.columns)]
    classes.append([axis for axis in total.axes if axis.size is not ix.ONE])
    # State is left to a kernel, which knows whether a fault forbids the write.
    is_whole = node.value is value and node.stage not in graph.homes and total.free.issuperset(node.axes)
    conditions = [Condition(points(total.axes) - 1, "the sums are not empty")]
    conditions.append(Condition(LONG_CONTRACTION - points(total.axes), "the sums are not very long"))
    if ex.contains(total, Check) or not always_in_range(total, facts):  # an empty result must read nothing
        conditions.append(Condition(points(node.axes) - 1, "the result is not empty"))
    for batch, rows, columns, terms in itertools.product(*(_orders(axes, (a, b)) for axes in classes)):
        tensors, matrices, copies = list[Stage](), [], []
        for word, operand, axes in (("first", a, (batch, rows, terms)), ("second", b, (batch, terms, columns))):
            if isinstance(operand, Load) and (matrix := _as_matrix(operand, *axes, facts)):
                tensors.append(graph.home(operand.stage))
            else:
                copy, matrix = _stored(f"{name}.{word}", operand, *axes)
                tensors.append(copy)
                copies.append(copy)
            matrices.append(matrix)
        read, result = node.out, _as_matrix(node.out, batch, rows, columns, facts) if is_whole and is_final else None
        if result is None or result.transposed:
            kept = (*batch, *rows, *columns)
            read = ex.load(Stage(f"{name}.sums", routine.dtype, tuple(axis.size for axis in kept)), kept)
            result = Matrix(ix.ZERO, points(columns))
        sizes = points(batch), points(rows), points(columns), points(terms)
        product = Product(routine, *sizes, matrices[0], matrices[1], result)
        arguments = tensors[0], tensors[1], read.stage
        yield _Match(form, product, arguments, tuple(copies), value, read, tuple(conditions))


def _match(node: Node, total: Reduce, library: Library, graph: Graph) -> _Match | None:
    """Returns the call that stores the least. Among equals, its columns run along the node's result."""
    if total.dtype is not F32 or ex.contains(total.body, Reduce):
        return None
    # A sum that reaches a jump must be exact where its terms are, and quantised terms never are.
    routines = [routine for routine in library.routines if not (routine.quantises and graph.must_be_exact(node.stage))]
    found = []
    for form in dict.fromkeys(contraction.with_columns(total, column) for column in reversed(node.axes)):
        if form is not None and form.has_fixed_terms and form.rows and form.columns:
            shaped = (routine for routine in routines if routine.batched == bool(form.batch))
            routine = next((routine for routine in shaped if _keeps_accuracy(routine.dtype, form, node)), None)
            found += list(_layouts(node, form, routine, graph)) if routine else []
    return min(found, key=_stored_elements, default=None)


def _stored_elements(match: _Match) -> int:
    scratch = [] if isinstance(match.tensors[-1], Compute) else match.tensors[-1:]
    return sum(estimate(ix.product(stage.shape)) for stage in (*match.copies, *scratch))


def _is_even(largest: Compute) -> bool:
    """Returns whether some largest magnitudes are those of finite weights, and so alike that one scale serves all."""
    sources = producers(largest)
    if not sources or dims_used(largest) or not all(isinstance(source, Constant) for source in sources):
        return False
    found = reference.evaluate_stage(largest, {}, {})
    release(source.array for source in sources if isinstance(source, Constant))
    found = found[found != _TINY]  # zeros stay exact at any scale
    return bool(np.isfinite(found).all() and (found >= _EVEN * found.max(initial=0)).all())


def _scaled(node: Node, match: _Match, graph: Graph) -> _Match:
    """Returns the call with each row and each column of its operands scaled to a largest magnitude of 1."""
    form, operands, scales, factors = match.form, [], [], []
    one, zero, tiny = (ex.const(number, F32) for number in (1, 0, _TINY))
    for word, e, own in (("first", form.a, form.a_axes), ("second", form.b, form.b_axes)):
        axes, size = [axis for axis in node.axes if axis in own], ex.op("abs", e)
        formula = ex.op("max", ex.reduce("max", form.total.axes, size), tiny)
        scale = rebound(f"{node.stage.name}.{word}.scale", axes, formula)
        if _is_even(scale):
            operands.append(e)
            continue
        largest, sign = ex.load(scale, axes), ex.op("select", ex.op("lt", e, zero), ex.op("neg", one), one)
        operands.append(ex.op("select", ex.op("lt", size, largest), ex.op("div", e, largest), sign))
        scales.append(scale)
        factors.append(largest)
    if not scales:
        return match
    form = replace(form, a=operands[0], b=operands[1])
    match = min(_layouts(node, form, match.product.routine, graph, is_final=False), key=_stored_elements)
    return replace(match, read=ex.op("mul", match.read, ex.fold("mul", factors)), scales=tuple(scales))


def _matches(node: Node, library: Library, graph: Graph) -> list[_Match]:
    totals = ex.reductions(node.value) if isinstance(node.stage, Compute) else []
    return [match for total in totals if (match := _match(node, total, library, graph))]


def _skips_by_data(region: Region) -> bool:
    """The library would multiply all that lies beyond a position or a length, and the cost model cannot see that."""
    tests = (part for node in region.parallel for part in ex.walk(node.value) if isinstance(part, Apply))
    conditions = (part.args[0] for part in tests if part.op in ("select", "branch"))
    return region.skips and any(not read.dtype.is_float for e in conditions for read in ex.loads(e))


def _room(group: Group, scratch: Sequence[Stage], nester: Nester) -> list[Condition]:
    """Returns the conditions that bound the tensors which the group's own kernels would not store."""
    private = [s for s in group.stages if s not in nester.outputs and {*group.stages}.issuperset(nester.readers[s])]
    touched = (read.stage for node in group.parallel for read in (node.out, *node.reads))
    kept = [ix.product(stage.shape) for stage in touched if stage not in private]
    sizes = (ix.product(stage.shape) for stage in (*private, *scratch))
    grown = (size for size in sizes if not any(ix.nonneg(other - size, nester.facts) for other in kept))
    return [Condition(_MOST_STORED - size, "what it stores is not very large") for size in grown]


def _in_turn(nodes: Sequence[Node], nester: Nester) -> list[Candidate]:
    """Returns ways to run generated nodes: in each kind of fused kernel that they have, and last one by one."""
    groups = []
    for group in fuse_in_order(nester.graph, nester.machine, nodes):
        fused = (way for way in candidates(group, nester) if way[0].nest.is_fused) if len(group.parallel) > 1 else ()
        apart = tuple(Part(alone(node), nester.nest(alone(node), contract=False)) for node in group.parallel)
        groups.append([*fused, apart])
    return _side_by_side(groups)


def _side_by_side(runs: Sequence[Sequence[tuple[_Launch, ...]]]) -> list[tuple[_Launch, ...]]:
    """Joins the first way of each run of launches, then the second of each, and so on. A run's last way is reused."""
    choices = range(max(map(len, runs), default=1))
    return [tuple(part for ways in runs for part in ways[min(choice, len(ways) - 1)]) for choice in choices]


def library_candidates(group: Group, nester: Nester) -> list[Way]:
    """Returns the ways to run a group's nodes in turn, with each contraction that the library takes as a call."""
    library, graph = nester.machine.library, nester.graph
    is_sparse = isinstance(group, Region) and (not group.is_dense or _skips_by_data(group))
    if library is None or is_sparse or isinstance(group, RowsAndColumns):
        return []
    matches = {
        node: [_scaled(node, m, graph) if m.product.routine.quantises else m for m in _matches(node, library, graph)]
        for node in group.parallel
    }
    every = [match for own in matches.values() for match in own]
    if not every:
        return []
    scratch = [stage for match in every for stage in (*match.copies, match.tensors[-1]) if stage not in group.stages]
    room, is_exact = _room(group, scratch, nester), any(map(graph.must_be_exact, group.stages))

    def generated(nodes: Sequence[Node]) -> list[Way]:
        ways = _in_turn(nodes, nester)
        return [tuple(replace(part, nest=replace(part.nest, exact=is_exact)) for part in way) for way in ways]

    pending: list[Node] = []
    runs: list[list[Way]] = []  # for each run of launches, the ways to make them
    for node, own in matches.items():
        if own:
            copies = [copy for match in own for copy in (*match.scales, *match.copies)]
            nester.readers |= {copy: [node.stage] for copy in copies}
            calls = (LibraryPart(node.stage, m.product, m.tensors, (*m.conditions, *room)) for m in own)
            runs += [generated([*pending, *map(node_of, copies)]), [tuple(calls)]]
            pending = []
        if (value := ex.replace(node.value, {match.value: match.read for match in own})) is not node.out:
            pending.append(replace(node, value=value) if own else node)
    runs.append(generated(pending))
    return _side_by_side(runs)


def advice(schedule: Schedule, dims: Mapping[Var, int]) -> list[str]:
    """Names the machine with a library, where that would save more time than all the rest of the program needs."""
    machine, graph = schedule.machine, schedule.graph
    library, rates = machine.unused_library, machine.rates
    if library is None or rates is None:
        return []
    sizes = collections.defaultdict[Var, int](int, dims)
    for dim in (dim for dim in graph.program.dims if dim not in dims):
        least, most = range_of(dim, graph.program.facts)
        sizes[dim] = max(least, _LARGE if most is None else min(most, _LARGE))
    stages = [stage for stage in graph.program.stages if isinstance(stage, Compute)]
    products = [match.product for stage in stages for match in _matches(node_of(stage), library, graph)]
    costs = [product.cost(rates, sizes) for product in products]
    peak = rates.main_unit.rate * (machine.cores or 1)
    saved = sum(max(cost.multiply_adds / peak - cost.seconds, 0) for cost in costs)
    moved = sum(2 * ix.evaluate(ix.product(stage.shape), sizes) * stage.dtype.size for stage in stages)
    if saved <= max(moved, 0) / rates.memory.bandwidth + len(schedule.steps) * rates.launch_seconds:
        return []
    where = "" if all(dim in dims for dim in graph.program.dims) else "at large sizes, "
    return [
        f"{where}matrix products take most of the time, and generated code cannot reach the matrix unit; "
        f"the machine {library.machine} sends them there, through {library.name}"
    ]
