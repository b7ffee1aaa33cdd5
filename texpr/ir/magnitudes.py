"""One polynomial in the dims that bounds all of a program's size arithmetic.

The index algebra works on unbounded integers, and the generated code on 64 bits. They agree as long as no size,
subscript or operand of a quotient overflows, so a call at which the bound exceeds `limits.MAGNITUDE` is refused.
Arithmetic on data, and a polynomial of indices that is used as a plain value, wrap as NumPy's integers do.
"""

import weakref
from collections.abc import Iterable

from texpr.errors import Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import limits, primitives
from texpr.ir.dtypes import I64
from texpr.ir.expr import Apply, Const, Expr, IndexValue, Load, Reduce, Stage
from texpr.ir.index import Atom, Call, Data, Index, Monomial, Var
from texpr.ir.program import Loop, Program, Scatter, all_stages, formulas

TOO_LARGE = "which is too large for 64-bit indices"
_LONG_STRIDE = 1 << 16
_known: "weakref.WeakKeyDictionary[Program, Index]" = weakref.WeakKeyDictionary()


class _Bound:
    def __init__(self) -> None:
        self.terms: dict[Monomial, int] = {}  # the largest coefficient that each product has in any bound
        self.indices: dict[Index, Index] = {}
        self.atoms: dict[Atom, Index] = {}
        self.boxes: set[tuple[Index, ...]] = set()
        self.steps: dict[Var, Index] = {}  # the bound of each loop's step

    def cover(self, bound: Index) -> Index:
        for monomial, coefficient in bound.terms:
            self.terms[monomial] = max(self.terms.get(monomial, 0), coefficient)
        return bound

    def index(self, x: Index) -> Index:
        """Covers `x`, and returns a size without negative terms that its magnitude never exceeds."""
        if x not in self.indices:
            self.indices[x] = self.cover(ix.total(ix.product([*map(self._atom, m), abs(c)]) for m, c in x.terms))
        return self.indices[x]

    def _atom(self, atom: Atom) -> Index:
        if atom not in self.atoms:
            self.atoms[atom] = self._call(atom) if isinstance(atom, Call) else self._leaf(atom)
        return self.atoms[atom]

    def _leaf(self, atom: Atom) -> Index:
        assert isinstance(atom, Var | Data)
        if atom.extent is not None:
            return self.index(atom.extent)
        return self.steps.get(atom, ix.index(atom)) if isinstance(atom, Var) else ix.ZERO

    def _call(self, call: Call) -> Index:
        # A clamp only compares its constant, which may therefore be the largest integer.
        is_clamp = call.op in ("min", "max") and call.b.const is not None and abs(call.b.const) <= I64.highest
        a, b = self.index(call.a), ix.index(abs(call.b.const or 0)) if is_clamp else self.index(call.b)
        if call.alone.is_size and call.free.isdisjoint(self.steps):
            return call.alone if call.nonnegative else ix.maximum(call, -call)
        if call.op == "//":
            return a // b + 1 if call.b.const is not None else a
        if call.op == "%":
            return b
        return a if is_clamp and (call.op == "min") == ((call.b.const or 0) > 0) else a + b

    def box(self, extents: Iterable[Index]) -> None:
        if (bounds := tuple(map(self.index, extents))) not in self.boxes:
            self.boxes.add(bounds)
            self.cover(ix.product(bounds))

    def access(self, stage: Stage, subscripts: tuple[Index, ...]) -> None:
        bounds = [self.index(x) for x in subscripts if x.var is None]
        if any(coefficient > _LONG_STRIDE for bound in bounds for _, coefficient in bound.terms):
            # Kernels multiply a stride by the pitch of its axis, even if no step is ever taken.
            self.cover(ix.flat(map(self.index, subscripts), map(self.index, stage.shape)))

    def formula(self, root: Expr) -> None:
        sizes: dict[Expr, Index] = {}  # the bounds of the integers that are made of dims alone
        for node in ex.walk(root):
            if isinstance(node, Load):
                self.access(node.stage, node.subscripts)
            elif isinstance(node, Reduce):
                self.box(node.indices())
            elif isinstance(node, IndexValue) and node.index.is_size:
                sizes[node] = self.index(node.index)
            elif isinstance(node, IndexValue):
                for atom in node.index.atoms():
                    self._atom(atom)
            elif isinstance(node, Const) and node.dtype is I64:
                sizes[node] = ix.index(abs(node.value))
            elif isinstance(node, Apply) and node.op in primitives.COMPARISONS:
                for side in (side for side in node.args if isinstance(side, IndexValue)):
                    self.index(side.index)
            elif isinstance(node, Apply) and all(arg in sizes for arg in node.args):
                if (bound := _of_operation(node, [sizes[arg] for arg in node.args])) is not None:
                    sizes[node] = self.cover(bound)


def _of_operation(node: Apply, bounds: list[Index]) -> Index | None:
    """Returns the bound of an operation on sizes that is no index, as one with a huge constant is not."""
    if node.op in ("add", "sub", "neg", "abs"):
        return ix.total(bounds)
    if node.op == "mul":
        return ix.product(bounds)
    if node.op in ("pow", "shl") and (count := bounds[1].const) is not None and len(bounds[0].terms) < 4:
        return ix.product([bounds[0]] * min(count, 64)) if node.op == "pow" else bounds[0] * (1 << min(count, 64))
    return None


def magnitude(program: Program) -> Index:
    """Returns the bound. A program whose constants alone are too large is refused."""
    if program not in _known:
        _known[program] = _magnitude(program)
    return _known[program]


def _magnitude(program: Program) -> Index:
    bound = _Bound()
    for guard in program.guards:
        bound.formula(guard.condition)
    for stage in (*program.inputs, *all_stages(program)):
        bound.box(stage.shape)
        if isinstance(stage, Loop):
            bound.steps[stage.step] = bound.index(stage.extent)
        if isinstance(stage, Scatter):
            bound.box(axis.size for axis in stage.axes)
            bound.access(stage, stage.subscripts)
        for formula in formulas(stage):
            bound.formula(formula)
        if (largest := max(bound.terms.values(), default=0)) > limits.MAGNITUDE:
            raise Unsupported(f"{program.name}: the size arithmetic of {stage.name} reaches {largest}, {TOO_LARGE}")
    return ix.total(ix.product([*monomial, coefficient]) for monomial, coefficient in bound.terms.items())
