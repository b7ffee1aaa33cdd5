"""Evaluates at import what depends on no input's data, with the dims left symbolic.

So converters only build formulas, and shape arithmetic may use any of them.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from texpr.dsl import trace
from texpr.dsl.tensor import Tensor
from texpr.errors import OutOfRange
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import primitives, reference
from texpr.ir.dtypes import BOOL, I32, I64, Array
from texpr.ir.expr import Check, Const, Expr, Load, Op, Reduce, Stage
from texpr.ir.index import Index, Var
from texpr.ir.program import (
    Collective,
    Compute,
    Constant,
    Input,
    Scan,
    Scatter,
    formulas,
    producers,
    toposort,
    uses_dims,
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


def _ratio(e: Expr) -> tuple[Index, Index] | None:
    """A number as a numerator and a positive denominator. Floats are taken to hold sizes exactly."""
    if isinstance(e, Const):
        exact = Fraction(e.value) if math.isfinite(e.value) else None
        return (
            (ix.index(exact.numerator), ix.index(exact.denominator))
            if exact is not None and exact.denominator <= 1024
            else None
        )
    if (plain := ex.plain_index(e)) is not None:
        return plain, ix.ONE
    parts = [part for arg in (e.args if isinstance(e, Op) else ()) if (part := _ratio(arg)) is not None]
    if not isinstance(e, Op) or len(parts) < len(e.args) or (e.dtype.size < 4 and e.op != "cast"):
        return None
    (a, b), (c, d) = parts[0], parts[-1]
    if e.op == "floor" or (e.op == "trunc" and trace.proves(a)):
        return a // b, ix.ONE
    if e.op == "ceil":
        return ix.ceildiv(a, b), ix.ONE
    if e.op == "cast" and e.dtype.size >= 4:
        return (a, b) if e.dtype.is_float or b is ix.ONE else (a // b, ix.ONE) if trace.proves(a) else None
    if b is ix.ONE and d is ix.ONE and e.op in ("min", "max"):
        return ix.call(e.op, a, c), ix.ONE
    if e.op == "div" and b is ix.ONE and trace.proves(c):
        return a * d, c
    if any(x.const is None or x.const & (x.const - 1) for x in (b, d)):
        return None  # an operand was rounded
    return {"mul": (a * c, b * d), "add": (a * d + c * b, b * d), "sub": (a * d - c * b, b * d)}.get(e.op)


def as_size(e: Expr) -> Index | None:
    """An integer in terms of the dims."""
    if isinstance(e, Const):
        return ix.index(int(e.value))
    found = _ratio(e)
    return found[0] if found is not None and found[1] is ix.ONE else None


class _Elements(ex.Rewriter):
    def __init__(self, arrays: Mapping[Stage, Array], values: Mapping[Var, int]) -> None:
        super().__init__(values, trace.current().facts)
        self.arrays = arrays

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            item = self.arrays[node.stage][tuple(_fixed(self.index(x)) for x in node.subscripts)]
            return item if isinstance(item, Expr) else ex.const(item, node.dtype)
        if isinstance(node, Check):
            position, extent = _fixed(ex.index_of(self.expr(node.value))), _fixed(self.index(node.extent))
            if not -extent * node.wrap <= position < extent:
                raise OutOfRange(f"the index {position} is out of range for size {extent}")
            return ex.const(position % extent, I64)
        if isinstance(node, Reduce):
            return self._reduce(node)
        result = super().visit(node)
        return self._on_sizes(result) if isinstance(result, Op) else result

    def _on_sizes(self, e: Op) -> Expr:
        """Arithmetic on sizes in other types is done again in the index algebra."""
        if e.op == "cast" and e.dtype in (I32, I64) and (size := as_size(e)) is not None:
            return ex.cast(ex.value_of(size), e.dtype)
        if e.op == "cast" and e.dtype is BOOL and (size := as_size(e.args[0])) is not None:
            return ex.compare("ne", size, 0, self.facts)
        if e.op != "cast" and all(arg.dtype is I32 for arg in e.args):
            sizes = [ex.value_of(size) for arg in e.args if (size := as_size(arg)) is not None]
            if len(sizes) == len(e.args):
                return ex.cast(ex.op(e.op, *sizes, facts=self.facts), e.dtype)
        return e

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
    if not is_small(stage.shape):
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


def inputs_of(x: Tensor) -> list[Input]:
    return [stage for stage in toposort([x.stage]) if isinstance(stage, Input)]


def evaluated(x: Tensor, inputs: Mapping[str, Array]) -> Known | None:
    """`inputs` has the value of each that it depends on. None if it is large and depends on the dims."""
    rounded = x.astype(x.dtype).stage
    arrays: dict[Stage, Array] = {}
    try:
        for stage in toposort([rounded]):
            if isinstance(stage, Collective):
                raise _Unknown
            if isinstance(stage, Input | Constant):
                arrays[stage] = stage.array if isinstance(stage, Constant) else inputs[stage.name]
            elif uses_dims(stage) or any(arrays[source].dtype == object for source in producers(stage)):
                arrays[stage] = known(_symbolically(stage, arrays), stage.dtype).array
            else:
                arrays[stage] = np.array(reference.evaluate_stage(stage, arrays, {}))
    except _Unknown:
        return None
    return known(arrays[rounded], x.dtype, x.stage.name)
