"""Finds which parts of a formula have a vector form along an axis, and says why the others do not."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from texpr.codegen.accesses import stride_of
from texpr.codegen.buffers import buffer_of
from texpr.ir import expr as ex
from texpr.ir.dtypes import BF16, BOOL, F16, F32, I32, I64, U32
from texpr.ir.expr import Apply, Expr, Load, Reduce
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMPARISONS
from texpr.targets.xpu import formulas
from texpr.targets.xpu.core import Core
from texpr.targets.xpu.integers import LANE_NUMBERS, REPORT, Integers, comparable_index, has_lanes
from texpr.targets.xpu.machine import LANES
from texpr.targets.xpu.memory import can_scatter, gather_weight, is_dense

_WORTH = 3  # vector operations that repay one operand's trip through scalar code

_CHOICES = {"select", "branch"}
_INTEGER = {*_CHOICES, *COMPARISONS, "add", "sub", "mul", "neg", "min", "max", "and", "or", "xor", "not", "shl", "shr"}
_VECTOR_OPS = {
    F32: {*_CHOICES, *COMPARISONS, "add", "sub", "mul", "fma", "neg", "min", "max", "sin", "cos", *formulas.FORMULAS},
    I32: {*_INTEGER, "abs"},
    U32: _INTEGER,
    BOOL: {*_CHOICES, "and", "or", "xor", "not", REPORT},
    F16: _CHOICES,
    BF16: _CHOICES,
}
_VECTOR_CASTS = {(I32, U32), (U32, I32), *((BOOL, dtype) for dtype in (F32, I32, U32))}
_VECTOR_CASTS |= {cast for dtype in (I32, U32, F16, BF16) for cast in ((dtype, F32), (F32, dtype))}


def index_gap(node: Expr, axis: Var) -> Index | None:
    """Returns `b - a`, if the node compares two indices that move apart by one with each step of the axis.

    One of the two may be data that is the same all along the axis.
    """
    if not isinstance(node, Apply) or node.op not in COMPARISONS or node.args[0].dtype is not I64:
        return None
    a, b = (ex.plain_index(side) if axis in side.free else comparable_index(side) for side in node.args)
    step = None if a is None or b is None else (b - a).stride(axis)
    return b - a if a and b and step is not None and step.const in (1, -1) else None


class Forms:
    """Says what has a vector form along an axis, in a vector whose first lane has the axis at `first`."""

    def __init__(self, core: Core, axis: Var, first: Index | None = None) -> None:
        self.core, self.axis = core, axis
        self.obstacles: dict[Expr, str | None] = {}
        first = first or LANES * Var("vector")
        self.integers = Integers(axis, first, core.sizes.facts, lambda read: self.load_obstacle(read) is None)

    def load_obstacle(self, read: Load) -> str | None:
        name = read.stage.name.removesuffix(".lm")
        if not buffer_of(read).local:
            return f"{name} is fetched an element at a time"
        if stride_of(read, self.axis) is None and self.integers.words(ex.value_of(read.subscripts[0])) is None:
            return f"the subscripts of {name} are computed one by one"
        return None

    def store_obstacle(self, out: Load, value: Expr) -> str | None:
        name = out.stage.name.removesuffix(".lm")
        if not buffer_of(out).local:
            return f"{name} is stored an element at a time"
        if not is_dense(self.core, out, self.axis) and not can_scatter(out, self.axis):
            return f"{name} is not contiguous and aligned along {self.axis}"
        return self._without_form(value) if self.stored(out, value) is None else None

    def stored(self, out: Load, value: Expr) -> list[tuple[Load, Expr]] | None:
        """Returns an assignment as assignments of types that vectors have."""
        if has_lanes(out.dtype) and out.dtype is not BOOL:
            return [(out, value)]
        words = self.integers.words(value)
        return None if words is None else [(self.integers.view(out, half), word) for half, word in enumerate(words)]

    def rewritten(self, node: Expr) -> Expr | None:
        """Returns what vector code computes in the place of a node, if that is anything else."""
        is_needed = self.integers.needs_rewriting(node) and not index_gap(node, self.axis)
        return self.integers.rewritten(node) if is_needed else None

    def _without_form(self, root: Expr) -> str:
        """Returns why an integer formula has no vector form."""
        node = self.integers.first_failure(root)
        if isinstance(node, Load):
            return self.load_obstacle(node) or ""
        if isinstance(node, Reduce):
            return f"there is no vector {node.combine} of {node.body.dtype}"
        return _lacking(node) if isinstance(node, Apply) else "there is no vector division of these indices"

    def obstacle(self, node: Expr) -> str | None:
        """Returns why a node has no vector form, whatever those of its operands are that vectors can hold."""
        if node not in self.obstacles:
            self.obstacles[node] = self._obstacle(node)
        return self.obstacles[node]

    def _obstacle(self, node: Expr) -> str | None:
        if index_gap(node, self.axis):
            return None
        if self.integers.needs_rewriting(node):
            return self._without_form(node) if self.rewritten(node) is None else None
        if isinstance(node, Load):
            return self.load_obstacle(node)
        if isinstance(node, Reduce):
            ragged = any(self.axis in var.size.free for var in node.axes)
            return "its reductions differ in length" if ragged else None if node.dtype.size == 4 else "it reduces bool"
        assert isinstance(node, Apply)
        source = node.args[-1].dtype
        if node.op in ("cast", "bitcast"):
            is_known = (source, node.dtype) in _VECTOR_CASTS if node.op == "cast" else source.size == 4
        else:
            is_known = node.op in _VECTOR_OPS[source]
        if node.op == "branch" and self.axis in node.args[0].free:
            # Gathers can leave out the lanes that do not take an arm, and scalar code would not.
            parts = (part for arm in node.scoped() for part in ex.walk(arm) if self.axis in part.free)
            needs_scalars = any(isinstance(part, Apply) and part.op in ("sin", "cos") for part in parts)
            is_known = not needs_scalars and not survey_of(self, node.scoped()).obstacles
        return None if is_known else _lacking(node)


def _lacking(node: Apply) -> str:
    source = node.args[-1].dtype
    if node.op == "branch":
        return "a read depends on a condition"
    if node.op in ("cast", "bitcast"):
        return f"there is no vector conversion from {source} to {node.dtype}"
    return f"there is no vector {'division' if node.op == 'quotient' else node.op} of {source}"


@dataclass
class Survey:
    """How formulas would fare with an axis spread over the lanes."""

    work: int = 0
    gathers: int = 0  # and scatters; one of narrow elements counts twice
    obstacles: dict[Expr, str] = field(default_factory=dict)

    @property
    def pays(self) -> bool:
        return self.work >= _WORTH * len(self.obstacles)


def survey_of(forms: Forms, roots: Sequence[Expr]) -> Survey:
    found, axis, seen, waiting = Survey(), forms.axis, set[Expr]([LANE_NUMBERS.at(forms.axis)]), list(roots)
    while waiting:
        node = waiting.pop()
        if node in seen or axis not in node.free or index_gap(node, axis):
            continue
        seen.add(node)
        if (why := forms.obstacle(node)) is not None:
            found.obstacles[node] = why
        elif (other := forms.rewritten(node)) is not None:
            waiting.append(other)
        elif isinstance(node, Load):
            found.gathers += gather_weight(forms.core, node, axis)
        else:
            found.work += formulas.cost(node.op) if isinstance(node, Apply) else 1
            waiting += [*node.operands(), *node.scoped()]
    return found


def first_obstacle(core: Core, value: Expr, axis: Var) -> str | None:
    """Returns why some part of a formula takes scalar code along an axis, if one does."""
    return next(iter(survey_of(Forms(core, axis), [value]).obstacles.values()), None)
