"""The arithmetic and the traffic that formulas cannot do without, and the least time that those take."""

import collections
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from texpr.graph.axes import points
from texpr.graph.storage import Graph
from texpr.ir import contraction, primitives
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I8, DType
from texpr.ir.expr import Apply, Expr, Load, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import Compute, Constant, Loop, Scan, Scatter, formulas
from texpr.schedule import library
from texpr.schedule.cost.counting import description_of
from texpr.schedule.machine import Machine, unwidened
from texpr.schedule.packing import Packed
from texpr.schedule.steps import KernelCall


class Product(NamedTuple):
    """One sum of products."""

    operands: DType
    multiply_adds: int
    narrower_side: int  # the lesser of its rows and its columns


@dataclass(frozen=True)
class Work:
    """What the formulas of one launch need."""

    flops: int  # a math function counts as many, and a multiply-add as two
    operations: int  # each counts as one; those of `products` are left out
    products: tuple[Product, ...]
    bytes: dict[Stage, int]  # of each argument

    @property
    def weight_bytes(self) -> int:
        return sum(size for stage, size in self.bytes.items() if isinstance(stage, Packed | Constant))

    @property
    def data_bytes(self) -> int:
        return sum(self.bytes.values()) - self.weight_bytes


def _value(size: Index, dims: Mapping[Var, int]) -> int:
    """An extent that data or another axis decides counts as 1, so that the work is never overstated."""
    return ix.evaluate(size, dims) if size.is_size else 1


def _evaluations(e: Expr, loops: Sequence[Var], dims: Mapping[Var, int]) -> Iterator[tuple[Expr, int]]:
    """Yields each node, and how many different values it has."""
    for node in ex.walk(e, scopes=False):
        inner = (*loops, *node.axes) if isinstance(node, Reduce) else loops
        count = 1
        for axis in (axis for axis in inner if axis in node.free or axis not in loops):
            count *= _value(axis.size, dims)
        yield node, count
        is_skipped = isinstance(node, Apply) and bool(ex.loads(node.args[0]))  # by data
        for part in () if is_skipped else node.scoped():
            yield from _evaluations(part, inner, dims)


def _product(form: contraction.Contraction, count: int, dims: Mapping[Var, int]) -> Product:
    types = [unwidened(side).dtype for side in (form.a, form.b)]
    is_bytes = all(dtype.is_int and dtype.size == 1 for dtype in types)
    sides = [_value(points([axis for axis in axes if axis.size.is_size]), dims) for axes in (form.rows, form.columns)]
    asked = form.total.narrow or form.total.dtype
    return Product(I8 if is_bytes else asked, count, min(sides))


def works_of(launches: Sequence[KernelCall], graph: Graph, dims: Mapping[Var, int]) -> list[Work]:
    """Where several launches compute a stage, its arithmetic counts for the first, and the others join its parts."""
    found, counted, called, homes = dict[int, Work](), set[Stage](), set[Stage](), _homes(graph)
    for launch in {id(launch): launch for launch in launches}.values():  # a loop of the host repeats its launches
        work = _work_of(launch, homes, dims, called, _repeats(launch, graph, dims))
        found[id(launch)] = Work(0, 0, (), work.bytes) if counted.issuperset(launch.stages) else work
        counted.update(launch.stages)
        called.update(launch.stages if isinstance(launch.kernel, library.Product) else ())
    return [found[id(launch)] for launch in launches]


def _homes(graph: Graph) -> dict[Stage, Stage]:
    """Returns the tensor of the whole program that each stage lies in, if that is another."""
    homes = dict(graph.homes)
    for step in graph.steps.values():
        stacks = {kept: ex.loads(place.body)[0].stage for kept, place in step.graph.slices.items()}
        inner = _homes(step.graph) | stacks
        homes |= step.memory | {stage: step.memory.get(home, home) for stage, home in inner.items()}
    return homes


def _repeats(launch: KernelCall, graph: Graph, dims: Mapping[Var, int]) -> dict[Stage, int]:
    """Returns how often one launch computes the stages of a step, if it runs a whole loop."""
    found: dict[Stage, int] = {}
    for loop, step in graph.steps.items():
        is_run = loop in launch.stages
        found |= dict.fromkeys(step.graph.program.stages, _value(loop.extent, dims)) if is_run else {}
        found |= _repeats(launch, step.graph, dims)
    return found


def _work_of(
    launch: KernelCall,
    homes: Mapping[Stage, Stage],
    dims: Mapping[Var, int],
    called: Container[Stage],
    repeats: Mapping[Stage, int],
) -> Work:
    """The arithmetic of the stages in `called` has been counted for a library's call."""
    flops, operations, products, touched = 0, 0, [], collections.Counter[Stage]()
    for stage in launch.stages:
        times = repeats.get(stage, 1)
        written = times * _value(points(stage.axes) if isinstance(stage, Scatter) else ix.product(stage.shape), dims)
        touched[homes.get(stage, stage)] += written
        if isinstance(stage, Scan):
            flops, operations = flops + written, operations + written
            touched[homes.get(stage.source, stage.source)] += written
        for formula in formulas(stage):
            assert isinstance(stage, Compute | Scatter)
            multiplies: set[Expr] = set()
            for node, once in _evaluations(formula, stage.axes, dims):
                count = once * times
                if isinstance(node, Load):
                    touched[homes.get(node.stage, node.stage)] += count
                elif stage in called:
                    continue
                elif isinstance(node, Reduce) or (isinstance(node, Apply) and node.op != "cast"):
                    flops += count * (primitives.cost(node.op) if isinstance(node, Apply) else 1)
                    if isinstance(node, Reduce) and (form := contraction.as_written(node)) is not None:
                        products.append(_product(form, count, dims))
                        multiplies.add(node.body)
                    elif node not in multiplies:
                        operations += count
    sizes = {}
    for stage in launch.arguments:
        elements = _value(ix.product(stage.shape), dims)
        used = touched[stage] or elements * any(isinstance(x, Loop) for x in launch.stages)  # a loop's last state
        sizes[stage] = (elements if isinstance(stage, Packed) else min(elements, used)) * stage.dtype.size
    return Work(flops, operations, tuple(products), sizes)


def least_seconds(graph: Graph, works: Sequence[Work], machine: Machine, cores: int) -> float:
    """Returns the roofline of a whole program, at the hardware's peak rates and with no intermediate stored."""
    rates, _ = description_of(machine)
    outside = {*graph.program.inputs, *graph.results.values()}
    moved: dict[Stage, int] = {}
    for stage, size in (pair for work in works for pair in work.bytes.items()):
        if stage in outside or isinstance(stage, Packed | Constant):
            moved[stage] = max(moved.get(stage, 0), size)
    vector, matrix = float(sum(work.operations for work in works)), 0.0
    for dtype, count, *_ in (product for work in works for product in work.products):
        if dtype in rates.multiply_adds:
            matrix += count / rates.multiply_adds[dtype]
        else:
            vector += count / max((dot.group for dot in machine.dots if dot.a.size >= dtype.size), default=1)
    return max(sum(moved.values()) / rates.memory.bandwidth, vector / rates.main_unit.rate / cores, matrix / cores)
