"""Finds the weights that a contraction reads packed or quantised, so that they are never stored widened.

Written with whole tensors, `x @ ((q - zero) * scale)` makes several stages as large as `q` and four times as wide.
They are all evaluated as the product reads its tiles, although that repeats them for each tile of the other operand.
"""

import math
from dataclasses import dataclass

from texpr.graph.axes import estimate
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.contraction import Axes, Contraction
from texpr.ir.expr import Expr, Load, Reduce, Stage
from texpr.ir.index import Call, Index, Var
from texpr.ir.program import Compute, Program, weights_of

_MOST_STAGES = 40
_COSTLIEST = 96  # instructions for each element, beyond which a stored copy is the lesser evil
_CHEAP = 16  # instructions that are worth repeating for activations
_GROUP = 10  # a stage with this many times fewer elements than the weights holds their scales, and may be stored
_LARGEST_TABLE = 256


def _is_narrow(stage: Stage) -> bool:
    return stage.dtype.is_int or stage.dtype.is_emulated


def _elements(stage: Stage) -> int:
    return math.prod(map(estimate, stage.shape))


def _is_lookup(read: Load) -> bool:
    """Returns whether it reads a small table at a position that comes from data."""
    sizes = [size.const for x, size in zip(read.subscripts, read.stage.shape) if x.data]
    return bool(sizes) and all(size is not None and size <= _LARGEST_TABLE for size in sizes)


def _fine_axes(read: Load) -> Axes:
    """Returns the axes along which each step reads another element."""
    atoms = (atom for x in read.subscripts for atom in x.atoms() if not (atom.data and _is_lookup(read)))
    return frozenset().union(*(atom.free for atom in atoms if not (isinstance(atom, Call) and atom.op == "//")))


def _slides(x: Index, terms: Axes) -> bool:
    """Returns whether a subscript is a window, in which neighbouring results read the same elements."""
    steps = {atom: estimate(x.split(atom)[0]) for atom in x.atoms() if isinstance(atom, Var) and not atom.is_dim}
    reach = sum(step * (estimate(var.size) - 1) for var, step in steps.items() if var in terms)
    return reach > 0 and any(step <= reach for var, step in steps.items() if var not in terms)


@dataclass(frozen=True)
class _Unpacked:
    """An operand in terms of the narrow tensors that it comes from, and the stages on the way."""

    value: Expr
    stages: set[Stage]


class _Opener(ex.Rewriter):
    """Replaces the reads of large elementwise stages by their formulas, back to where floats were quantised."""

    def __init__(self, closed: set[Stage], elements: int) -> None:
        super().__init__()
        self.closed, self.elements = closed, elements
        self.stages: set[Stage] = set()

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if not isinstance(result, Load) or not isinstance(stage := result.stage, Compute) or stage in self.closed:
            return result
        if _GROUP * _elements(stage) < self.elements or len(self.stages) >= _MOST_STAGES:
            return result
        self.stages.add(stage)
        return self.expr(stage.at(result.subscripts))


def _unpacked(operand: Expr, terms: Axes, closed: set[Stage]) -> _Unpacked | None:
    """Returns the operand opened, if all that it has one of for each element are narrow integers or 8-bit floats."""
    reads = ex.loads(operand)
    opener = _Opener(closed, max(map(_elements, (read.stage for read in reads)), default=0))
    value, axes = opener.expr(operand), contraction.loop_axes(operand)
    sources = ex.loads(value)
    if any(_slides(x, terms) for read in (*reads, *sources) for x in read.subscripts) or ex.cost(value) > _COSTLIEST:
        return None
    if any(read.dtype.size > 1 + read.dtype.is_int and axes <= _fine_axes(read) for read in sources):
        return None
    return _Unpacked(value, opener.stages) if any(_is_narrow(r.stage) and axes <= r.free for r in sources) else None


def _as_product(stage: Compute, total: Reduce) -> Contraction | None:
    """Returns the sum with the operand that runs along its result as the second."""
    return next(filter(None, (contraction.with_columns(total, axis) for axis in reversed(stage.axes))), None)


def _is_closed(stage: Stage) -> bool:
    """Returns whether it has a reduction, or makes narrow values of floats, which is worth doing only once."""
    if not isinstance(stage, Compute) or ex.contains(stage.body, Reduce):
        return True
    return _is_narrow(stage) and any(node.dtype.is_float and node.dtype.size > 1 for node in ex.walk(stage.body))


def rejoined(x: Index) -> Index:
    """Undoes a reshape into groups, by which the word `k // 8` becomes `4 * (k // 32) + k % 32 // 8`."""
    for atom in x.atoms():
        if isinstance(atom, Call) and atom.op == "//" and isinstance(inner := atom.a.atom, Call) and inner.op == "%":
            if atom.b.const and inner.b.const and inner.b.const % atom.b.const == 0:
                coefficient, rest = x.split(atom)
                joined = rest + coefficient * (inner.a // atom.b - inner.a // inner.b * (inner.b // atom.b))
                if len(joined.terms) < len(x.terms):
                    return rejoined(joined)
    return ix.recombine(x)


def unpacking_stages(program: Program) -> set[Stage]:
    """Returns the stages between narrow weights and the contractions that read them."""
    found: set[Stage] = set()
    if not any(map(_is_narrow, program.stages)):
        return found
    closed, weights = {*filter(_is_closed, program.stages), *program.outputs.values()}, weights_of(program)
    for stage in (stage for stage in program.stages if isinstance(stage, Compute)):
        for product in filter(None, (_as_product(stage, total) for total in ex.reductions(stage.body))):
            a, b = (_unpacked(side, product.terms, closed) for side in (product.a, product.b))
            if a and b and ex.cost(a.value) > _CHEAP and ex.cost(b.value) > _CHEAP:
                # Only one of them is a weight, and a costly decode of the activations is best done once.
                a, b = (a, None) if all(read.stage in weights for read in ex.loads(a.value)) else (None, b)
            found.update(*(side.stages for side in (a, b) if side))
    return found
