"""Symbolic tensors, and the whole-tensor operations that are right by construction."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from texpr.dsl import shapes, trace
from texpr.dsl.bounds import checked
from texpr.dsl.dims import is_sympy
from texpr.dsl.scalar import Scalar, Value, apply, common_type, scalar, size, widened
from texpr.dsl.shapes import Point, Shape
from texpr.dsl.spelling import shape_of
from texpr.errors import InvalidType, InvalidValue, Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import limits, program
from texpr.ir.dtypes import BF16, BOOL, F16, U16, Array, DType, dtype_of, promote
from texpr.ir.expr import Apply, Expr, Reduce, Stage
from texpr.ir.foreign import from_dlpack
from texpr.ir.index import Index, Var
from texpr.ir.masked import refuse_masked
from texpr.ir.nibbles import is_worth_packing, packed_constant

_WORTH_PROVING = 6  # divisions, minima and maxima in the shapes of a reshape


class Tensor(Value):
    """A tensor inside an op. It has a shape and a dtype, but no values until the op runs."""

    def __init__(self, stage: Stage, dtype: DType | None = None) -> None:
        shapes.check_limits(stage.name, stage.shape)
        self.stage = stage
        self.dtype = dtype or stage.dtype  # f16 where the stage holds the unrounded f32
        self.weak: Callable[[Point], Scalar] | None = None  # its formula, if that is of plain numbers

    @property
    def dims(self) -> Shape:
        return self.stage.shape

    @property
    def shape(self) -> tuple[Any, ...]:
        """Its sizes: ints, and sympy expressions for those that are symbolic."""
        return shape_of(self.dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def at(self, point: Point) -> Scalar:
        if len(point) != len(self.stage.shape):
            raise InvalidValue(f"{self!r} must have {len(point)} axes")
        return Scalar(ex.load(self.stage, point), self.dtype) if self.weak is None else self.weak(point)

    def broadcast_at(self, point: Point, full: Shape) -> Scalar:
        return self.at(shapes.broadcast_point(point, full, self.dims))

    def _apply(self, name: str, *operands: Any) -> Any:
        return elementwise(name, lambda *values: apply(name, *values), operands)

    def astype(self, dtype: Any) -> "Tensor":
        if self.dtype is self.stage.dtype is dtype_of(dtype):
            return Tensor(self.stage)
        return define("cast", self.dims, lambda point: self.at(point).astype(dtype))

    def reshape(self, *shape: Any) -> "Tensor":
        new, reindex = shapes.reshaped(self.dims, _unpacked(shape))
        if sum(size.bulk for size in (*self.dims, *new)) <= _WORTH_PROVING:
            return define("reshape", new, lambda point: self.at(reindex(point)))
        # The two shapes have equally many elements, so each read is in range. A proof of that would take long.
        shapes.check_limits("reshape", new)
        axes = program.axes_for(new)
        value = self.at(reindex([ix.ZERO if axis.size is ix.ONE else ix.index(axis) for axis in axes])).settled()
        stage = program.compute(trace.stage_name("reshape"), axes, unwidened(value.expr, value.dtype), value.dtype)
        return Tensor(stage, value.dtype)

    def transpose(self, *axes: Any) -> "Tensor":
        order = shapes.axis_numbers(list(_unpacked(axes)), self.ndim) or list(reversed(range(self.ndim)))
        if len(order) != self.ndim:
            raise InvalidValue(f"transpose needs all {self.ndim} axes of {self!r}, but got {order}")
        shape = [self.dims[axis] for axis in order]
        return define("transpose", shape, lambda point: self.at([point[order.index(a)] for a in range(self.ndim)]))

    def __matmul__(self, other: Any) -> "Tensor":
        return matmul(self, tensor(other))

    def __rmatmul__(self, other: Any) -> "Tensor":
        return matmul(tensor(other), self)

    def __getitem__(self, key: Any) -> Any:
        """One element if every axis has a scalar subscript; otherwise a tensor, as in NumPy."""
        items = list(key) if isinstance(key, tuple) else [key]
        given = [item for item in items if item is not None and item is not ...]
        whole = len(given) != len(items) or any(_is_ranged(item) for item in items)
        if len(given) > self.ndim or (len(given) < self.ndim and any(map(varies, given))):
            raise InvalidValue(f"{self!r} has {self.ndim} axes, but {len(given)} subscripts are given")
        if whole or len(given) < self.ndim:
            return self._view(items, self.ndim - len(given))
        return self.at([subscript(item, extent) for item, extent in zip(items, self.dims)])

    def _view(self, items: list[Any], skipped: int) -> "Tensor":
        if any(map(varies, items)):
            raise InvalidValue(f"a read of {self!r} mixes indices with slices; give each axis an index")
        dots = [position for position, item in enumerate(items) if item is ...] or [len(items)]
        gathers = [item for item in items if _is_ranged(item) and not isinstance(item, slice)]
        if len(dots) > 1 or len(gathers) > 1:
            raise InvalidValue("a subscript may hold one ... and one tensor at most; use tx.compute for more")
        picks = [n for n, item in enumerate(items) if not isinstance(item, slice | None) and item is not ...]
        if gathers and picks[-1] - picks[0] >= len(picks):  # NumPy would move their axes to the front
            raise InvalidValue("an integer and a tensor in one subscript must be neighbours; subscript twice instead")
        items[dots[0] : dots[0] + 1] = [slice(None)] * skipped
        shape: list[Index] = []
        readers: list[Callable[[Point], Index]] = []
        extents = iter(self.dims)
        for item in items:
            if item is None:
                shape.append(ix.ONE)
            else:
                readers.append(_axis_reader(item, next(extents), shape))

        def element(point: Point) -> Scalar:
            value = self.at([read(point) for read in readers])
            return value.settled() if picks else value

        return define("slice", shape, element)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise InvalidType("tensors cannot be assigned to; use tx.scatter or tx.where to make a new one")

    def __iter__(self) -> Iterator[Any]:
        if not self.dims or self.dims[0].const is None:
            raise InvalidType(f"cannot loop over {self!r}, whose first size is not fixed")
        return (self[row] for row in range(self.dims[0].const))

    def __repr__(self) -> str:
        return f"{self.stage.name}: {self.dtype}{shapes.show(self.dims)}"


def _unpacked(values: tuple[Any, ...]) -> Sequence[Any]:
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values


def _is_ranged(item: Any) -> bool:
    return isinstance(item, slice | list) or (isinstance(item, Tensor | np.ndarray) and item.ndim > 0)


def varies(item: Any) -> bool:
    """Whether it depends on the indices of a formula that is being built."""
    return isinstance(item, Scalar) and not all(var.is_dim for var in item.expr.free)


class FromStart(Scalar):
    """A subscript that never counts from the end. Printed text has these where a negative size is an error."""

    def __init__(self, value: Any) -> None:
        super().__init__(ex.value_of(size(value, "a subscript")), weak=True)


def subscript(item: Any, extent: Index) -> Index:
    """Returns the position that `item` names on an axis. A negative size counts from the end."""
    x = size(item, "a subscript")
    return shapes.from_start(x, extent) if x.is_size and not isinstance(item, FromStart) else x


def _axis_reader(item: Any, extent: Index, shape: list[Index]) -> Callable[[Point], Index]:
    """Adds the axes that `item` makes to `shape`, and gives the subscript that it stands for."""
    first = len(shape)
    if isinstance(item, slice):
        start, step, length = shapes.sliced(item, extent)
        shape.append(length)
        return lambda point: start + step * point[first]
    if _is_ranged(item):
        chosen = tensor(item)
        shape += chosen.dims
        return lambda point: size(chosen.at(point[first : first + chosen.ndim]), "a subscript")
    return lambda point: subscript(item, extent)


def constant(array: Any) -> Tensor:
    """A weight: its values are known at compile time, so it is folded and prepacked."""
    if isinstance(array, Value):
        raise InvalidType(f"tx.constant takes an array, not the symbolic {array!r}")
    refuse_masked(array, "the constant")
    if not isinstance(array, np.ndarray | np.generic):
        array = from_dlpack(array) if hasattr(array, "__dlpack__") else np.array(array)
        array = array.astype(np.float32) if array.dtype == np.float64 and array.base is None else array
    # A copy, so that later changes to the caller's array cannot reach some kernels and miss others.
    values = np.array(array, dtype_of(array.dtype).numpy, order="C")
    return held(values)


def held(values: Array, source: tuple[str, str] | None = None) -> Tensor:
    """Returns a constant that keeps the array itself, or for 4-bit integers, a copy with two in each byte."""
    name = trace.stage_name("constant")
    return Tensor(packed_constant(name, values) if is_worth_packing(values) else program.constant(name, values, source))


def tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and _holds_symbols(value):
        return stacked(value, 0)
    if isinstance(value, np.ndarray | list | tuple):
        return constant(value)
    return finish(trace.stage_name("scalar"), (), scalar(value), speculates=True)


def _holds_symbols(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_symbols, value))
    return isinstance(value, Value | Index) or is_sympy(value)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Returns the tensors one after another along an axis that they have."""
    if not parts:
        raise InvalidValue("concatenate needs at least one tensor")
    first, *others = parts
    axis = shapes.axis_number(axis, first.ndim)
    shape = list(first.dims)
    for part in others:
        reason = f"cannot concatenate {first!r} and {part!r} along axis {axis}"
        if part.ndim != first.ndim:
            raise InvalidValue(reason)
        shape = [
            a + b if n == axis else trace.require_equal(a, b, reason) for n, (a, b) in enumerate(zip(shape, part.dims))
        ]
    dtype = functools.reduce(promote, (part.dtype for part in parts))

    def element(point: Point, among: Sequence[Tensor], position: Index) -> Scalar:
        """A binary search for the part that holds `position`."""
        if len(among) == 1:
            return among[0].at([*point[:axis], position, *point[axis + 1 :]]).astype(dtype)
        left, right = among[: len(among) // 2], among[len(among) // 2 :]
        edge = ix.total(part.dims[axis] for part in left)
        return apply(
            "branch",
            apply("lt", position, edge),
            element(point, left, position),
            element(point, right, position - edge),
        )

    return define("concatenate", shape, lambda point: element(point, parts, point[axis]))


def stacked(items: Sequence[Any], axis: int) -> Tensor:
    """Returns the items along a new axis. A number among them takes the type of the others."""
    values = [tensor(x) if isinstance(x, Tensor | np.ndarray | list | tuple) else scalar(x) for x in items]
    dtype = common_type([x if isinstance(x, Scalar) else Scalar(ex.const(0, x.dtype)) for x in values])
    parts = [
        tensor(Scalar(x.to(dtype.computed)).astype(dtype) if isinstance(x, Scalar) and x.weak else x) for x in values
    ]
    new = shapes.axis_number(axis, parts[0].ndim + 1) if parts else 0
    return joined([part[(*[slice(None)] * min(new, part.ndim), None, ...)] for part in parts], new)


def finish(name: str, axes: Sequence[Var], value: Scalar, speculates: bool = False) -> Tensor:
    """Returns the stage that holds `value` at each point of `axes`, with every read made safe.

    With `speculates`, both arms of a branch are evaluated wherever that is safe.
    """
    value = value.settled()
    if stray := sorted(var.name for var in value.expr.free - set(axes) if not var.is_dim):
        raise InvalidValue(f"the index {stray[0]} is used outside the tx.compute or reduction that it belongs to")
    if value.expr.depth and len(axes) + _most_loops(value.expr) > limits.INDICES:
        raise Unsupported(f"{name} has more than {limits.INDICES} indices in scope at once")
    body = checked(axes, value.expr, speculates)
    return Tensor(program.compute(name, axes, unwidened(body, value.dtype), value.dtype), value.dtype)


def _most_loops(root: Expr) -> int:
    loops: dict[Expr, int] = {}
    for node in ex.walk(root):
        own = len(node.axes) if isinstance(node, Reduce) else 0
        loops[node] = own + max((loops[part] for part in (*node.operands(), *node.scoped())), default=0)
    return loops[root]


def unwidened(e: Expr, dtype: DType) -> Expr:
    """A value that was widened from the narrow float `dtype` is stored as that, with nothing lost."""
    is_widened = isinstance(e, Apply) and e.op == "cast" and e.args[0].dtype is dtype
    return e.operands()[0] if is_widened else e


def rounded_stage(x: Tensor) -> Stage:
    """Returns the stage of an output or a state, in the type that the formula gives it."""
    stage = x.stage
    if isinstance(stage, program.Compute) and stage.dtype is not x.dtype:
        return program.compute(stage.name, stage.axes, ex.cast(stage.body, x.dtype))
    return x.astype(x.dtype).stage


def define(kind: str, shape: Sequence[Index], formula: Callable[[Point], Any]) -> Tensor:
    """Returns a stage of a known shape, whose element at each point `formula` gives."""
    shapes.check_limits(kind, shape)
    axes = program.axes_for(shape)
    point = [ix.ZERO if axis.size is ix.ONE else ix.index(axis) for axis in axes]
    value = scalar(formula(point))
    result = finish(trace.stage_name(kind), axes, value)
    if value.weak:  # tx.where(c, 1.0, 0.0) takes the type of what it meets
        result.weak = lambda at: Scalar(ex.substitute(value.expr, dict(zip(axes, at))), value.dtype, weak=True)
    return result


def elementwise(name: str, function: Callable[..., Scalar], operands: Sequence[Any]) -> Any:
    """`function` of scalars, or of the elements of tensors broadcast together."""
    is_whole = [isinstance(x, Tensor | list) or (isinstance(x, np.ndarray) and x.ndim > 0) for x in operands]
    # Beside an element, a tensor without axes is an element too, so that `where` can guard a read.
    all_single = not any(getattr(x, "ndim", 1) for x, whole in zip(operands, is_whole) if whole)
    beside_element = all_single and any(isinstance(x, Scalar) and _reads(x) for x in operands)
    if not any(is_whole) or beside_element or any(map(varies, operands)):
        return function(*map(scalar, operands))
    if not trace.active() and not any(isinstance(x, Value) for x in operands):
        raise outside_op(name)
    # A scalar that reads a tensor becomes one, which checks its subscripts.
    values = [tensor(x) if whole or _reads(scalar(x)) else x for x, whole in zip(operands, is_whole)]
    full = shapes.broadcast([x.dims for x in values if isinstance(x, Tensor)])

    def formula(point: Point) -> Scalar:
        return function(*(x.broadcast_at(point, full) if isinstance(x, Tensor) else scalar(x) for x in values))

    return define(name, full, formula)


def bitcast(x: Any, dtype: Any) -> Any:
    """The bits of `x` as another type of the same width."""
    dtype = dtype_of(dtype)

    def element(value: Scalar) -> Scalar:
        if value.dtype.bits != dtype.bits or BOOL in (value.dtype, dtype):
            raise InvalidType(f"cannot take the bits of {value.dtype} as {dtype}: they must be numbers of one width")
        stored = ex.cast(value.settled().expr, value.dtype)
        if {value.dtype, dtype} == {F16, BF16}:  # targets reinterpret a float only as an integer, and back
            stored = ex.bitcast(stored, U16)
        return Scalar(ex.bitcast(stored, dtype))

    return elementwise("bitcast", element, [x])


def outside_op(name: str) -> InvalidType:
    return InvalidType(f"tx.{name} builds a formula, so it takes arrays only inside an op; tx.ops works on arrays")


def _reads(value: Scalar) -> bool:
    return bool(ex.loads(value.expr))


def reduced(combine: str, axes: Sequence[Var], term: Scalar) -> Scalar:
    """A reduction over axes whose extents are known."""
    count = ix.product(ix.maximum(axis.size, 0, trace.current().facts) for axis in axes)
    if combine == "mean":
        return apply("div", reduced("sum", axes, term if term.dtype.is_float else widened(term).astype("f32")), count)
    term = widened(term) if combine == "sum" else term.settled()
    if combine.startswith("arg"):
        if count.is_size:
            trace.require(ex.compare("lt", 0, count), f"{combine} needs at least one element")
        return Scalar(ex.reduce(combine, axes, (term.astype("u8") if term.dtype is BOOL else term).expr))
    if term.dtype is BOOL:
        return reduced(combine, axes, term.astype("u8")).astype(BOOL)
    narrow = term.dtype if term.dtype is not term.expr.dtype and not term.dtype.is_emulated else None
    return Scalar(ex.reduce(combine, axes, term.expr, narrow), term.dtype)


def reduce_axes(combine: str, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    numbers = sorted(shapes.axis_numbers(axis, x.ndim))
    if combine.startswith("arg") and len(numbers) != 1:
        if axis is not None:
            raise InvalidValue(f"{combine} takes one axis, not {axis}")
        flat = reduce_axes(combine, x.reshape(-1), 0, False)
        return flat.reshape([1] * x.ndim) if keepdims else flat
    kept = [a for a in range(x.ndim) if keepdims or a not in numbers]

    def formula(point: Point) -> Scalar:
        axes = {a: Var("k", x.dims[a]) for a in numbers}
        at = [ix.index(axes[a]) if a in axes else point[kept.index(a)] for a in range(x.ndim)]
        return reduced(combine, list(axes.values()), x.at(at))

    return define(combine, [ix.ONE if a in numbers else x.dims[a] for a in kept], formula)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not a.ndim or not b.ndim:
        raise InvalidValue(f"@ needs at least one axis on each side, but got {a!r} and {b!r}")
    rows, columns = a.dims[-2:-1], b.dims[-1:] if b.ndim > 1 else ()
    inner = b.dims[-1 - len(columns)]
    depth = trace.require_equal(a.dims[-1], inner, f"the inner sizes of {a!r} @ {b!r} differ")
    batch = shapes.broadcast([a.dims[:-2], b.dims[:-2]])

    def formula(point: Point) -> Scalar:
        k, outer, rest = Var("k", depth), point[: len(batch)], point[len(batch) :]
        left = a.at([*shapes.broadcast_point(outer, batch, a.dims[:-2]), *rest[: len(rows)], ix.index(k)])
        right = b.at([*shapes.broadcast_point(outer, batch, b.dims[:-2]), ix.index(k), *rest[len(rows) :]])
        term = apply("mul", left, right)
        return reduced("max" if term.dtype is BOOL else "sum", [k], term)

    return define("matmul", (*batch, *rows, *columns), formula)
