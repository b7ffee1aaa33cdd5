"""The NumPy interpreter, which defines what every program computes.

Each variable in scope owns one array axis, the innermost on the left, so that values broadcast.
Float sums and products accumulate in f64.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from texpr import ranks
from texpr.errors import OutOfMemory, OutOfRange
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import primitives
from texpr.ir.dtypes import I64, Array, DType
from texpr.ir.expr import Apply, Check, Const, Expr, IndexValue, Load, Reduce, Stage
from texpr.ir.index import Call, Data, Index, Var
from texpr.ir.program import (
    Collective,
    Compute,
    Constant,
    DataSize,
    Guard,
    Loop,
    Outcome,
    Program,
    Scan,
    Scatter,
    producers,
)

_CHUNK = 1 << 22  # elements of a reduction's body that are held at once
_PART = 1 << 16
_CALLS = {"//": "floordiv", "%": "mod", "min": "min", "max": "max"}


def run(program: Program, inputs: Sequence[Array], dims: Mapping[Var, int]) -> dict[str, Array]:
    arrays: dict[Stage, Array] = dict(zip(program.inputs, inputs))
    readers = {stage: len(users) for stage, users in program.consumers().items()}
    outputs, dims = set(program.outputs.values()), dict(dims)
    for stage in program.stages:
        if stage not in arrays:
            arrays[stage] = evaluate_stage(stage, arrays, dims)
        for size in (size for size in program.sizes if size.source is stage):
            dims[size.dim] = size.checked(_size_given_by(size, arrays[stage]), program.name, dims)
            _check([guard for guard in program.guards if size.dim in guard.condition.free], program.name, dims)
        for source in producers(stage):
            readers[source] -= 1
            if not readers[source] and source not in outputs:
                del arrays[source]
    return {name: arrays[stage] for name, stage in program.outputs.items()}


def _size_given_by(size: DataSize, value: Array) -> int:
    if isinstance(size.source, Loop):
        return int(value[-1])
    return value.shape[size.source.shape.index(ix.index(size.dim))] if value.ndim else int(value)


def _check(guards: Sequence[Guard], name: str, dims: Mapping[Var, int]) -> None:
    """Raises the error of the first guard that fails, among those whose dims are known."""
    for guard in guards:
        if guard.condition.free <= dims.keys() and not holds(guard.condition, dims):
            raise guard.failure(name, dims)


def evaluate_stage(stage: Stage, arrays: Mapping[Stage, Array], dims: Mapping[Var, int]) -> Array:
    """The value of one stage. It may be a read-only view of another array."""
    try:
        return _evaluate(stage, arrays, dims)
    except MemoryError as error:
        raise OutOfMemory(f"there is not enough memory to evaluate {stage!r}: {error}") from None


def _evaluate(stage: Stage, arrays: Mapping[Stage, Array], dims: Mapping[Var, int]) -> Array:
    if isinstance(stage, Constant):
        return stage.array
    if isinstance(stage, Scan):
        source = _array_of(stage.source, arrays)
        with np.errstate(all="ignore"):
            running = _ufunc(stage.combine).accumulate(source, stage.axis, _accumulator(stage.dtype))
            return np.asarray(running).astype(stage.dtype.numpy)
    if isinstance(stage, Loop):
        return _outcomes(stage, [_array_of(source, arrays) for source in stage.sources], dims)
    if isinstance(stage, Outcome):
        outcome: Array = arrays[stage.loop][stage.number]
        return outcome
    if isinstance(stage, Collective):
        result = np.zeros([ix.evaluate(extent, dims) for extent in stage.shape], stage.dtype.numpy)
        given = np.array(_array_of(stage.source, arrays), order="C") if stage.source else result
        if result.size or given.size:
            ranks.exchange(stage.kind, stage.peer, given.reshape(-1), result.reshape(-1))
        return result
    assert isinstance(stage, Compute | Scatter)
    shape = tuple(ix.evaluate(axis.size, dims) for axis in stage.axes)
    scope = _Scope(arrays, {var: np.array(size) for var, size in dims.items()}, (), None)
    ranges = [range(size) for size in shape]
    if isinstance(stage, Compute) and math.prod(shape) > _PART and not dims and not isinstance(stage.body, Load):
        return _in_parts(stage, scope, ranges)
    scope = scope.enter(stage.axes, ranges)
    if isinstance(stage, Compute):
        return np.broadcast_to(scope.value(stage.body) if all(shape) else np.zeros((), stage.dtype.numpy), shape)
    result = np.array(_array_of(stage.target, arrays), order="C")
    if all(shape):
        _scatter(stage, scope, shape, result)
    return result


def _scatter(stage: Scatter, scope: "_Scope", shape: tuple[int, ...], result: Array) -> None:
    chosen = ... if stage.where is ex.TRUE else np.broadcast_to(scope.value(stage.where), shape)
    places = [np.broadcast_to(scope.index(x), shape)[chosen].ravel() for x in stage.subscripts]
    values = np.broadcast_to(scope.value(stage.value), shape)[chosen].ravel()
    if not values.size:
        return
    at = np.broadcast_to(np.ravel_multi_index(places, result.shape), values.shape)
    if stage.combine is None:
        at, last = np.unique(at[::-1], return_index=True)
        result.reshape(-1)[at] = values[::-1][last]
    else:
        with np.errstate(all="ignore"):
            _ufunc(stage.combine).at(result.reshape(-1), at, values)


def _outcomes(loop: Loop, sources: list[Array], dims: Mapping[Var, int]) -> Array:
    """Returns an array of objects: the last state of a loop, then all that it keeps, and then its number of steps."""
    body, states, step, dims = loop.body, loop.states, 0, dict(dims)
    kept: list[list[Array]] = [[] for _ in range(states, len(body.outputs))]
    guards = [guard for guard in body.guards if not guard.condition.free.isdisjoint((loop.step, *loop.varying))]
    while bool(sources[0]) if loop.stops else step < ix.evaluate(loop.extent, dims):
        dims[loop.step] = step
        for state, array in zip(body.inputs[:states], sources):
            dims.update((x.var, size) for x, size in zip(state.shape, array.shape) if x.var in loop.varying)
        _check(guards if step else body.guards, body.name, dims)
        values = list(run(body, sources, dims).values())
        sources[:states], step = values[:states], step + 1
        for each, value in zip(kept, values[states:]):
            each.append(value)
    stacks = (
        np.array(each, stage.dtype.numpy).reshape(step, *(max(ix.evaluate(size, dims), 0) for size in stage.shape))
        for each, stage in zip(kept, list(body.outputs.values())[states:])
    )
    return np.fromiter([*sources[:states], *stacks, step], object)


def _in_parts(stage: Compute, scope: "_Scope", ranges: list[range]) -> Array:
    """A large weight, whose intermediates would otherwise take many times its memory."""
    result = np.empty([*map(len, ranges)], stage.dtype.numpy)
    axis = int(np.argmax(result.shape))
    step = max(_PART * result.shape[axis] // result.size, 1)
    for first in ranges[axis][::step]:
        part = [*ranges[:axis], ranges[axis][first : first + step], *ranges[axis + 1 :]]
        result[(*[slice(None)] * axis, slice(first, first + step))] = scope.enter(stage.axes, part).value(stage.body)
    return result


def holds(condition: Expr, dims: Mapping[Var, int]) -> bool:
    return bool(_Scope({}, {var: np.array(size) for var, size in dims.items()}, (), None).value(condition))


def out_of_range(site: str, extent: int) -> OutOfRange:
    return OutOfRange(f"{site}, whose size is {extent}")


def _array_of(stage: Stage, arrays: Mapping[Stage, Array]) -> Array:
    return stage.array if isinstance(stage, Constant) else arrays[stage]


def _ufunc(combine: str) -> Any:
    return primitives.EXACT[primitives.COMBINERS[combine]]


def _accumulator(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.is_float else dtype.numpy


class _Scope:
    """Values at every point of a box at once. Only the `active` points may fault."""

    def __init__(
        self, arrays: Mapping[Stage, Array], values: dict[Var, Array], box: tuple[int, ...], active: Array | None
    ) -> None:
        self.arrays, self.values, self.box, self.active = arrays, values, box, active
        self.done: dict[Expr, Array] = {}

    def enter(self, axes: Sequence[Var], ranges: Sequence[range]) -> "_Scope":
        values, box = dict(self.values), self.box
        for axis, steps in reversed(list(zip(axes, ranges))):
            values[axis] = np.arange(steps.start, steps.stop).reshape(-1, *[1] * len(box))
            box = (len(steps), *box)
        return _Scope(self.arrays, values, box, self.active)

    def where(self, condition: Array) -> "_Scope":
        active = condition if self.active is None else condition & self.active
        inner = _Scope(self.arrays, self.values, self.box, active)
        inner.done = dict(self.done)
        return inner

    def index(self, x: Index) -> Array:
        result = np.array(0)
        for monomial, coefficient in x.terms:
            term = np.array(coefficient)
            for atom in monomial:
                if isinstance(atom, Call):
                    term = term * primitives.apply(_CALLS[atom.op], [self.index(atom.a), self.index(atom.b)], I64)
                else:
                    assert isinstance(atom, Var | Data)
                    term = term * (self.values[atom] if isinstance(atom, Var) else self.value(atom.value))
            result = result + term
        return np.asarray(result)

    def value(self, root: Expr) -> Array:
        for node in ex.walk(root, scopes=False, done=self.done):
            self.done[node] = np.asarray(self._visit(node))
        return self.done[root]

    def _visit(self, node: Expr) -> Any:
        if isinstance(node, Const):
            return np.array(node.value, node.dtype.numpy)
        if isinstance(node, IndexValue):
            return self.index(node.index)
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Check):
            value, extent = self.done[node.value], self.index(node.extent)
            value = np.where(value < 0, value + extent, value) if node.wrap else value
            bad = (value < 0) | (value >= extent)
            if np.any(bad if self.active is None else bad & self.active):
                raise out_of_range(node.site, int(extent))
            return np.where(bad, 0, value)
        if isinstance(node, Reduce):
            with np.errstate(all="ignore"):
                return np.asarray(self._reduce(node)).astype(node.dtype.numpy)
        assert isinstance(node, Apply)
        if node.op == "branch":
            condition = self.done[node.args[0]]
            arms = self.where(condition).value(node.args[1]), self.where(~condition).value(node.args[2])
            return np.where(condition, *arms)
        return primitives.apply(node.op, [self.done[arg] for arg in node.args], node.dtype)

    def _load(self, node: Load) -> Any:
        array = _array_of(node.stage, self.arrays)
        terms = [monomial for x in node.subscripts for monomial, _ in x.terms if monomial]
        if self.active is None and all(len(monomial) == 1 and isinstance(monomial[0], Var) for monomial in terms):
            return self._view(node, array)
        at = [self.index(x) for x in node.subscripts]
        for subscript, size in zip(at, array.shape):
            outside = (subscript < 0) | (subscript >= size)
            assert not np.any(outside if self.active is None else outside & self.active), f"{node} is unsafe"
        if not array.size:
            return np.zeros((), array.dtype)
        if self.active is not None:
            return array[tuple(np.clip(subscript, 0, size - 1) for subscript, size in zip(at, array.shape))]
        return array[tuple(at)]

    def _view(self, node: Load, array: Array) -> Array:
        """Affine subscripts make a view, which spares a large weight a gather."""
        shape, strides, corner = [1] * len(self.box), [0] * len(self.box), []
        for x, size, stride in zip(node.subscripts, array.shape, array.strides):
            first = ix.evaluate(x, {var: int(self.values[var].flat[0]) for var in x.free})
            low = high = first
            for monomial, step in x.terms:
                if monomial and isinstance(var := monomial[0], Var) and (values := self.values[var]).size > 1:
                    shape[-values.ndim] = values.size
                    strides[-values.ndim] += step * stride
                    low, high = low + min(step, 0) * (values.size - 1), high + max(step, 0) * (values.size - 1)
            assert low >= 0 and high < size, f"{node} is unsafe"
            corner.append(slice(first, None))
        key: Any = (*corner, ...)
        raw = np.lib.stride_tricks.as_strided(array[key].view(f"u{array.itemsize}"), shape, strides, writeable=False)
        return raw.view(array.dtype)

    def _reduce(self, node: Reduce) -> Any:
        extents = [self.index(axis.size) for axis in node.axes]
        if self.active is not None:
            extents = [extent if not extent.ndim else np.where(self.active, extent, 0) for extent in extents]
        first, *others = [max(int(extent.max()), 0) for extent in extents]
        start = np.array(primitives.identity(node.combine, node.body.dtype), _accumulator(node.body.dtype))
        result, position = start, np.array(0)
        if not all(others):
            return result
        ragged = any(extent.ndim for extent in extents)
        terms = ex.factors(node.body) if node.combine == "sum" and not ragged else [node.body]
        points = max(math.prod(self.values[var].size for var in term.free & self.values.keys()) for term in terms)
        step = max(1, _CHUNK // (points * math.prod(others)))
        for begin in range(0, first, step):
            inner = self.enter(node.axes, [range(begin, min(begin + step, first)), *map(range, others)])
            valid = np.array(True)
            if ragged:
                for axis, extent in zip(node.axes, extents):
                    valid = valid & (inner.values[axis] < extent)
                inner = inner.where(valid)
            if len(terms) == 2 and node.body.dtype.is_float:
                result = result + inner.contract(terms, len(node.axes))
                continue
            body = inner.value(node.body)
            body = np.where(valid, body, start) if ragged else body.astype(start.dtype)
            body = np.broadcast_to(body, np.broadcast_shapes(body.shape, inner.box_of(len(node.axes))))
            if node.combine in primitives.COMBINERS:
                partial = _ufunc(node.combine).reduce(body, tuple(range(len(node.axes))), start.dtype)
                result = _ufunc(node.combine)(result, partial)
            else:
                best = _ufunc(node.combine[3:]).reduce(body, 0)
                better = ~((best <= result) if node.combine == "argmax" else (best >= result)) & (result == result)
                position = np.where(better, begin + getattr(np, node.combine)(body, 0), position)
                result = np.where(better, best, result)
        return result if node.combine in primitives.COMBINERS else position

    def box_of(self, reduced: int) -> tuple[int, ...]:
        return self.box[:reduced] + (1,) * (len(self.box) - reduced)

    def contract(self, terms: list[Expr], reduced: int) -> Any:
        """A sum of products of two factors, without forming the products."""
        values = [self.value(term).astype(np.float64) for term in terms]
        values = [np.broadcast_to(v, np.broadcast_shapes(v.shape, self.box_of(reduced))) for v in values]
        shape = np.broadcast_shapes(*(value.shape for value in values))
        axes = [[axis for axis, size in enumerate(value.shape) if size > 1] for value in values]
        kept = [axis for axis in range(reduced, len(shape)) if shape[axis] > 1]
        operands: list[Any] = [values[0].squeeze(), axes[0], values[1].squeeze(), axes[1], kept]
        return np.einsum(*operands, optimize=True).reshape(shape[reduced:])
