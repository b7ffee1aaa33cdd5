"""The builders that take a function of indices: compute, the reductions and scatter; and scan."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from texpr.dsl import shapes, trace
from texpr.dsl.bounds import ScatterChecker
from texpr.dsl.ranges import infer_extent
from texpr.dsl.scalar import Scalar, apply, scalar, size, widened
from texpr.dsl.tensor import (
    Tensor,
    elementwise,
    finish,
    outside_op,
    reduce_axes,
    reduced,
    subscript,
    tensor,
    unwidened,
    varies,
)
from texpr.errors import InvalidType, InvalidValue
from texpr.ir import expr as ex
from texpr.ir.dtypes import BOOL, promote
from texpr.ir.expr import Expr
from texpr.ir.index import Index, Var
from texpr.ir.primitives import COMBINERS
from texpr.ir.program import Scan, Scatter

Formula = Callable[..., Any]


def _index_names(fn: Formula, count: int | None, keyword: str) -> list[str]:
    """One name for each index that `fn` takes. `count` is how many sizes the user gave."""
    if not callable(fn):
        raise InvalidType(f"expected a function of the indices, such as lambda i: x[i], not {fn!r}")
    names: list[str] = []
    for parameter in inspect.signature(fn).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            if count is None:
                raise InvalidValue(f"*{parameter.name} takes its count from {keyword}, which is not given")
            names += [f"{parameter.name}{n}" for n in range(count - len(names))]
        elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            names.append(parameter.name)
    if count is not None and count != len(names):
        raise InvalidValue(f"the function takes {len(names)} indices, but {keyword} has {count} sizes")
    return names


def _listed(sizes: Any) -> list[Any] | None:
    return None if sizes is None else list(sizes) if isinstance(sizes, tuple | list) else [sizes]


def _bind_all(
    names: Sequence[str], extents: Sequence[Index | None], fn: Formula, keyword: str
) -> tuple[list[Var], list[Scalar]]:
    """Calls `fn` on indices of unknown range, then gives each its range. `fn` returns a list."""
    unbounded = [Var(name) for name in names]
    values = [scalar(value) for value in fn(*map(scalar, unbounded))]
    axes = [
        Var(var.name, infer_extent(var, [value.expr for value in values], keyword) if extent is None else extent)
        for var, extent in zip(unbounded, extents)
    ]
    return axes, [Scalar(ex.substitute(v.expr, dict(zip(unbounded, axes))), v.dtype, v.weak) for v in values]


def _bind(names: Sequence[str], extents: Sequence[Index | None], fn: Formula, keyword: str) -> tuple[list[Var], Scalar]:
    axes, (value,) = _bind_all(names, extents, lambda *indices: [fn(*indices)], keyword)
    return axes, value.settled()


def compute_named(names: Sequence[str], shape: Sequence[Any], fn: Formula, name: str, keyword: str) -> Tensor:
    extents = [
        None if given is None else shapes.extent_of(given, f"the size of axis {index} of {name}")
        for index, given in zip(names, shape)
    ]
    return finish(name, *_bind(names, extents, fn, keyword), speculates=True)


def compute(fn: Formula, shape: Any = None, *, name: str | None = None) -> Tensor:
    """A tensor with one axis for each parameter of `fn`, which gives the element at those indices."""
    sizes = _listed(shape)
    names = _index_names(fn, None if sizes is None else len(sizes), "shape=")
    return compute_named(
        names, sizes or [None] * len(names), fn, str(name or "") or trace.stage_name("compute"), "shape="
    )


def reduce_named(combine: str, names: Sequence[str], sizes: Sequence[Any], fn: Formula, keyword: str) -> Scalar:
    extents = [None if given is None else size(given, "an extent") for given in sizes]
    for position, extent in enumerate(extents):
        if extent is not None and extent.is_size:
            shapes.extent_of(extent, f"the extent of {names[position]}")
    if combine.startswith("arg") and len(names) != 1:
        raise InvalidValue(f"{combine} takes one index, not {len(names)}")
    return reduced(combine, *_bind(names, extents, fn, keyword))


def _reduction(combine: str, summary: str) -> Callable[..., Any]:
    def function(x: Any, axis: Any = None, keepdims: bool = False, *, extent: Any = None) -> Any:
        if not callable(x):
            if extent is not None:
                raise InvalidType(f"tx.{combine} takes extent= with a function of an index, not with a tensor")
            if varies(x) or (isinstance(x, Scalar) and isinstance(axis, Scalar | float)):
                raise InvalidType(
                    f"tx.{combine} reduces a tensor or a function, as in tx.{combine}(lambda k: x[k]) "
                    f"or in text {combine}[k](x[k]); "
                    "for two values use tx.maximum, tx.minimum or an operator"
                )
            if not trace.active() and not isinstance(x, Tensor):
                raise outside_op(combine)
            return reduce_axes(combine, tensor(x), axis, keepdims)
        if axis is not None or keepdims:
            raise InvalidType(f"tx.{combine} takes axis= and keepdims= with a tensor; a function takes extent=")
        sizes = _listed(extent)
        names = _index_names(x, None if sizes is None else len(sizes), "extent=")
        return reduce_named(combine, names, sizes or [None] * len(names), x, "extent=")

    function.__name__ = function.__qualname__ = combine
    function.__doc__ = f"{summary} of `(fn, *, extent=None)` or of `(tensor, axis=None, keepdims=False)`."
    return function


sum = _reduction("sum", "The sum")
mean = _reduction("mean", "The mean")
prod = _reduction("prod", "The product")
max = _reduction("max", "The largest value")
min = _reduction("min", "The smallest value")
argmax = _reduction("argmax", "The first position of the largest value")
argmin = _reduction("argmin", "The first position of the smallest value")
REDUCTIONS = {function.__name__: function for function in (sum, mean, prod, max, min, argmax, argmin)}


def _check_combine(combine: Any) -> None:
    if not isinstance(combine, str) or combine not in COMBINERS:
        raise InvalidValue(f"combine must be one of {', '.join(COMBINERS)}, not {combine!r}")


def scan(x: Any, axis: int, combine: str = "sum") -> Tensor:
    """The running sum, "prod", "max" or "min" along an axis."""
    _check_combine(combine)
    source = tensor(x)
    if combine == "sum" and not source.dtype.is_float and source.dtype.size < 4:
        source = elementwise("cast", widened, [source])
    if source.dtype is BOOL:
        return scan(source.astype("u8"), axis, combine).astype(BOOL)
    wide = source.dtype.computed
    stage = source.stage if source.stage.dtype is wide else source.astype(wide).stage
    number = shapes.axis_number(axis, source.ndim)
    return Tensor(Scan(trace.stage_name("scan"), wide, source.dims, stage, number, combine), source.dtype)


def scatter_named(
    target: Tensor,
    names: Sequence[str],
    sizes: Sequence[Any],
    values: Formula,
    fn: Formula,
    combine: str | None,
    where: Formula | None = None,
    unordered: Any = False,
) -> Tensor:
    extents = [None if given is None else shapes.extent_of(given, "a scatter's range") for given in sizes]
    is_unordered = unordered.expr is ex.TRUE if isinstance(unordered, Scalar) else unordered
    if not isinstance(is_unordered, bool | np.bool_):
        raise InvalidType(f"unordered= must be True or False, not {unordered!r}")
    if is_unordered and combine != "sum":
        raise InvalidValue(f'unordered=True goes with combine="sum", not with {combine!r}')

    def parts(*indices: Scalar) -> list[Any]:
        value, places = values(*indices), _listed(fn(*indices)) or []
        if len(places) != target.ndim:
            raise InvalidValue(f"{target!r} has {target.ndim} axes, but the scatter gives {len(places)} subscripts")
        return [value, True if where is None else where(*indices), *map(subscript, places, target.dims)]

    axes, (value, condition, *places) = _bind_all(names, extents, parts, "its range")
    if value.weak and (target.dtype.is_float or value.dtype.kind == target.dtype.kind.replace("u", "i")):
        value = Scalar(value.to(target.dtype.computed), target.dtype)
    return _scatter(target, axes, value, places, combine, condition.astype(BOOL).expr, bool(is_unordered))


def _scatter(
    target: Tensor,
    axes: Sequence[Var],
    value: Scalar,
    places: list[Scalar],
    combine: str | None,
    where: Expr,
    unordered: bool,
) -> Tensor:
    if not (value.dtype.is_float and target.dtype.is_float) and promote(target.dtype, value.dtype) != target.dtype:
        raise InvalidType(f"cannot scatter {value.dtype} values into {target!r}; convert them with tx.cast")
    stage = target.stage
    if combine is not None:
        _check_combine(combine)
        if target.dtype is BOOL:
            on_bytes = "max" if combine == "sum" else combine
            return _scatter(target.astype("u8"), axes, value, places, on_bytes, where, False).astype(BOOL)
        if stage.dtype is not stage.dtype.computed:
            stage = target.astype(stage.dtype.computed).stage
    checker = ScatterChecker(axes, where)
    subscripts = checker.subscripts(stage, [size(place, "a subscript") for place in places])
    written = checker.value(ex.cast(unwidened(value.settled().expr, stage.dtype), stage.dtype))
    name = trace.stage_name("scatter")
    result = Scatter(
        name, stage.dtype, stage.shape, stage, tuple(axes), subscripts, written, combine, checker.where, unordered
    )
    return Tensor(result, target.dtype)


def scatter(
    target: Any,
    values: Any,
    fn: Formula,
    combine: str | None = None,
    where: Formula | None = None,
    *,
    unordered: bool = False,
) -> Tensor:
    """`target` with `values[i...]` written at `fn(i...)`. The last write wins, unless `combine` is given.

    An element for which `where(i...)` is false is neither written nor checked. `values` may be a number, and then the
    indices take their ranges from the tensors that `fn` and `where` read. With `unordered`, a sum of floats may take
    its terms in any order, which can be faster, but lets the last bits differ from call to call.
    """
    is_number = not isinstance(values, Tensor | np.ndarray | list | tuple)
    source = None if is_number else tensor(values)
    if source is None or not source.ndim:
        names = _index_names(fn, 0 if _takes_any_count(fn) else None, "one value")
        sizes: Sequence[Index | None] = [None] * len(names)
    else:
        names, sizes = _index_names(fn, source.ndim, f"{source!r}"), source.dims
    if where is not None:
        _index_names(where, len(names), "the scatter's range")

    def element(*indices: Scalar) -> Any:
        return values if source is None else source.at([size(x, "an index") for x in indices[: source.ndim]])

    return scatter_named(tensor(target), names, sizes, element, fn, combine, where, unordered)


def _takes_any_count(fn: Formula) -> bool:
    return callable(fn) and any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(fn).parameters.values())


def equal(a: Any, b: Any) -> Any:
    """`a == b`, also for dims, whose own `==` compares their spelling."""
    return elementwise("equal", lambda x, y: apply("eq", x, y), [a, b])


def require(condition: Any) -> None:
    """States a fact about the dims. It is checked at each call, and the compiler uses it."""
    value = scalar(condition)
    if value.dtype is not BOOL or ex.loads(value.expr) or not all(var.is_dim for var in value.expr.free):
        raise InvalidType(f"tx.require takes a comparison of dims, not {value}")
    hint = (
        " for the sizes that are fixed; if it compares symbolic dims, use tx.equal, not =="
        if condition is False
        else ""
    )
    trace.require(value.expr, f"a requirement does not hold{hint}")
