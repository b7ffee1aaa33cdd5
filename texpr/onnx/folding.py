"""Evaluates at import what depends on no input's data, with the dims left symbolic.

So converters only build formulas, and shape arithmetic may use any of them.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping

import numpy as np

from texpr.dsl import trace
from texpr.dsl.tensor import Tensor
from texpr.errors import OutOfRange
from texpr.flow.parts import compiles_whole
from texpr.ir import expr as ex
from texpr.ir import primitives, reference
from texpr.ir.dtypes import I64, Array
from texpr.ir.expr import Check, Expr, Load, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Collective,
    Compute,
    Constant,
    Input,
    Loop,
    Outcome,
    Scan,
    Scatter,
    dims_used,
    formulas,
    producers,
    taken_whole,
    toposort,
)
from texpr.onnx.values import Known, known

SMALL = 64  # elements


class _Unknown(Exception):
    pass


def _fixed(x: Index) -> int:
    if x.const is None:
        raise _Unknown
    return x.const


def is_small(shape: tuple[Index, ...]) -> bool:
    return all(n.const is not None for n in shape) and math.prod(map(_fixed, shape)) <= SMALL


class _Elements(ex.Rewriter):
    """A stage that has no array is read, as in a formula."""

    def __init__(self, arrays: Mapping[Stage, Array], values: Mapping[Var, int]) -> None:
        super().__init__(values, trace.current().facts)
        self.arrays = arrays

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.stage in self.arrays:
            item = self.arrays[node.stage][tuple(_fixed(self.index(x)) for x in node.subscripts)]
            return item if isinstance(item, Expr) else ex.const(item, node.dtype)
        if isinstance(node, Check):
            position, extent = _fixed(ex.index_of(self.expr(node.value))), _fixed(self.index(node.extent))
            if not -extent * node.wrap <= position < extent:
                raise OutOfRange(f"the index {position} is out of range for size {extent}")
            return ex.const(position % extent, I64)
        if isinstance(node, Reduce):
            return self._reduce(node)
        return super().visit(node)

    def _reduce(self, node: Reduce) -> Expr:
        shape = tuple(self.index(axis.size) for axis in node.axes)
        if node.combine not in primitives.COMBINERS or not is_small(shape):
            raise _Unknown
        points = (dict(zip(node.axes, point)) for point in np.ndindex(*map(_fixed, shape)))
        terms = [self.expr(ex.substitute(node.body, point)) for point in points]
        start = ex.const(primitives.identity(node.combine, node.dtype), node.dtype)
        return ex.fold(primitives.COMBINERS[node.combine], terms or [start])


def _expressions(array: Array, stage: Stage) -> Array:
    items = [item if isinstance(item, Expr) else ex.const(item, stage.dtype) for item in array.flat]
    return np.array(items, object).reshape(array.shape)


def _symbolically(stage: Stage, arrays: Mapping[Stage, Array]) -> Array:
    if (
        not is_small(stage.shape)
        or isinstance(stage, Loop | Outcome)
        or not all(x in arrays for x in taken_whole(stage))
    ):
        raise _Unknown
    if isinstance(stage, Scan):
        combine = functools.partial(ex.op, primitives.COMBINERS[stage.combine])
        source = _expressions(arrays[stage.source], stage)
        return np.apply_along_axis(lambda row: [*itertools.accumulate(row, combine)], stage.axis, source)
    assert isinstance(stage, Compute | Scatter)
    extents = tuple(axis.size for axis in stage.axes)
    if not is_small(extents):
        raise _Unknown
    is_scatter = isinstance(stage, Scatter)
    result = (
        _expressions(arrays[producers(stage)[0]], stage) if is_scatter else np.empty([*map(_fixed, extents)], object)
    )
    for point in np.ndindex(*map(_fixed, extents)):
        elements = _Elements(arrays, dict(zip(stage.axes, point)))
        value = elements.expr(formulas(stage)[-1])
        if isinstance(stage, Scatter):
            point = tuple(_fixed(elements.index(x)) for x in stage.subscripts)
            value = ex.op(primitives.COMBINERS[stage.combine], result.item(point), value) if stage.combine else value
        result[point] = value
    return result


def _is_symbolic(stage: Stage, arrays: Mapping[Stage, Array]) -> bool:
    return bool(dims_used(stage)) or any(arrays[read].dtype == object for read in producers(stage))


def elements(x: Tensor) -> list[Expr]:
    """Returns the elements of a small tensor as expressions, which read the stages that cannot be evaluated now."""
    root, arrays = x.astype(x.dtype).stage, dict[Stage, Array]()
    for stage in toposort([root]):
        if isinstance(stage, Constant):
            arrays[stage] = stage.array
        elif isinstance(stage, Compute | Scan | Scatter):
            with contextlib.suppress(_Unknown):
                arrays[stage] = _symbolically(stage, arrays)
    if root in arrays:
        return list(_expressions(arrays[root], root).flat)
    return [ex.load(root, point) for point in np.ndindex(*map(_fixed, root.shape))]


def inputs_of(x: Tensor) -> list[Input]:
    return [stage for stage in toposort([x.stage]) if isinstance(stage, Input)]


def dims_of(x: Tensor) -> list[Var]:
    """Returns the dims that the value of a tensor depends on."""
    found = set[Var]().union(*map(dims_used, toposort([x.stage])))
    return sorted(found, key=lambda var: var.name)


def evaluated(x: Tensor, inputs: Mapping[str, Array], dims: Mapping[Var, int] | None = None) -> Known | None:
    """Returns the value of a tensor, given that of each input that it depends on.

    Without `dims`, the result may hold expressions in the dims, and is None if a large tensor depends on them.
    """
    rounded = x.astype(x.dtype).stage
    arrays: dict[Stage, Array] = {}
    try:
        for stage in toposort([rounded]):
            if isinstance(stage, Collective) or (isinstance(stage, Loop) and not compiles_whole(stage)):
                raise _Unknown
            if isinstance(stage, Input | Constant):
                arrays[stage] = stage.array if isinstance(stage, Constant) else inputs[stage.name]
            elif dims is None and not isinstance(stage, Outcome) and _is_symbolic(stage, arrays):
                arrays[stage] = known(_symbolically(stage, arrays), stage.dtype).array
            else:
                arrays[stage] = reference.evaluate_stage(stage, arrays, dims or {}).copy()
    except _Unknown:
        return None
    return known(arrays[rounded], x.dtype, x.stage.name)
