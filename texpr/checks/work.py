"""An upper estimate of the work in one run, by which a check keeps its sizes small enough to end soon."""

import math
from collections.abc import Callable, Mapping

from texpr.checks.draws import Sampler
from texpr.checks.intervals import Intervals, with_own_sizes
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.program import Compute, Loop, Program, Scatter, dims_used, formulas

# The unit is about one scalar operation under a simulator.
_ELEMENT = 8  # to store and compare one
_MULTIPLY_ADD = 1 / 2  # in a product of matrices
_TILE = 32  # a simulator computes whole tiles of a product, however little of them is used
_STEP = 1 << 14  # for the reference to take one step of a loop, however small
_START = 1 << 17  # to start the threads of one product in a batch, which outweighs a tiny one

Extent = Callable[[Index], float]


def _of_product(total: Reduce, extent: Extent) -> float | None:
    """The work for each result, if it is a product of matrices whose operands the sizes alone decide."""
    found = contraction.of_two_factors(total)
    if found is None or not (found.rows and found.columns) or any(ex.contains(x, Reduce) for x in (found.a, found.b)):
        return None
    if any(x.data for node in ex.walk(total) for x in node.indices()):
        return None
    classes = found.rows, found.columns, found.terms
    rows, columns, terms = (math.prod(extent(axis.size) for axis in axes) for axes in classes)
    padded = math.prod(math.ceil(size / _TILE) * _TILE for size in (rows, columns, terms))
    return (_START + _MULTIPLY_ADD * padded) / max(rows * columns, 1)


def _of_formula(root: Expr, extent: Extent) -> float:
    """A nested reduction counts once for each term of the one around it."""
    work, seen, pending = 0.0, set[Expr](), [root]
    while pending:
        for node in [*ex.walk(pending.pop(), scopes=False, done=seen)]:
            seen.add(node)
            if isinstance(node, Reduce):
                terms = math.prod(extent(axis.size) for axis in node.axes)
                work += _of_product(node, extent) or terms * _of_formula(node.body, extent)
            else:
                work += 1
                pending += node.scoped()
    return work


def work(program: Program, dims: Mapping[Var, int], longest: int = 1 << 62) -> float:
    """An extent from data counts at the most that a draw can make it, of which `longest` is the limit."""
    intervals, dims = None, with_own_sizes(program, dims)

    def extent(size: Index) -> float:
        nonlocal intervals
        if size.is_size:
            return max(ix.evaluate(size, dims), 0)
        intervals = intervals or Intervals(program, dims, Sampler(program, dims, {}, longest).intervals())
        bound = intervals.of_index(size).high
        return max(bound, 0) if math.isfinite(bound) else max([1, *dims.values()])

    total = 0.0
    for stage in dict.fromkeys((*program.inputs, *program.stages)):
        if dims_used(stage) or not program.dims:  # no choice of sizes makes a weight smaller
            total += _ELEMENT * math.prod(map(extent, stage.shape))
        if isinstance(stage, Compute | Scatter):
            points = math.prod(extent(axis.size) for axis in stage.axes)
            total += points * sum(_of_formula(root, extent) for root in formulas(stage))
        if isinstance(stage, Loop):
            total += extent(stage.extent) * (_STEP + work(stage.body, dims, longest))
    return total
