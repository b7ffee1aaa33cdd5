"""Turns a sum over dequantised values into a contraction of the 8-bit integers themselves.

With a = s (p - y) and b = t (q - z), the sum of a b is s t (sum p q - z sum p - y sum q + n y z), exactly in i32.
"""

import functools
from dataclasses import dataclass, replace

from texpr.graph.axes import points
from texpr.graph.normalize import always_in_range
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I4, I8, I32, U4, U8, DType
from texpr.ir.expr import Apply, Const, Expr, Load, Reduce, Stage
from texpr.ir.index import Facts, Var
from texpr.ir.program import Compute, Constant, Program, StageRewriter, rebound, transform

_MOST_TERMS = int(I32.highest) // 255**2  # of a float sum, which must not wrap
_DEEPEST = 12
_ZERO: Expr = ex.const(0, I32)


@dataclass(frozen=True)
class _Quantised:
    """`(values - zero)` times the scales. Only `values` varies along the sum."""

    values: Expr
    zero: Expr = _ZERO
    scales: tuple[Expr, ...] = ()

    def held_as(self, dtype: DType) -> "_Quantised":
        if self.values.dtype is dtype:
            return self
        flipped = ex.op("xor", ex.cast(self.values, dtype), ex.const(dtype.lowest or 128, dtype))
        return replace(self, values=flipped, zero=ex.op("add", self.zero, ex.const(128 if dtype is U8 else -128, I32)))


def _opened(e: Expr) -> Expr:
    if isinstance(e, Load) and isinstance(e.stage, Compute) and not ex.contains(e.stage.body, Reduce):
        return e.stage.at(e.subscripts)
    return e


def _byte(e: Expr) -> Expr | None:
    """The 8-bit integer that `e` is, however it was widened."""
    for _ in range(_DEEPEST):
        if e.dtype in (I8, U8):
            return e
        if e.dtype in (I4, U4):
            return ex.cast(e, I8)
        if isinstance(e, Const):
            fits = (dtype for dtype in (U8, I8) if e.value in range(int(dtype.lowest), int(dtype.highest) + 1))
            return next((ex.const(e.value, dtype) for dtype in fits), None)
        if not isinstance(e, Load) and not _widens(e):
            break
        e = _opened(e) if isinstance(e, Load) else e.operands()[0]
    return None


def _widens(e: Expr) -> bool:
    if not isinstance(e, Apply) or e.op != "cast":
        return False
    source = e.args[0].dtype
    return (
        e.dtype.kind in "if"
        and e.dtype.size >= 4
        and (source.is_int or (e.dtype.is_float and e.dtype.size >= source.size))
    )


def _quantised(e: Expr, summed: frozenset[Var], depth: int = 0) -> _Quantised | None:
    if e.dtype in (I8, U8):
        return _Quantised(e)
    if e.dtype in (I4, U4):
        return _Quantised(ex.cast(e, I8))
    if depth > _DEEPEST or not isinstance(e, Load | Apply):
        return None
    inner = functools.partial(_quantised, summed=summed, depth=depth + 1)
    if isinstance(e, Load) and (padded := _padded_bytes(e.stage)) is not None:
        return replace(padded, values=ex.load(ex.loads(padded.values)[0].stage, e.subscripts))
    if isinstance(e, Load):
        return None if (opened := _opened(e)) is e else inner(opened)
    if _widens(e):
        found = inner(e.args[0])
        return found if found is None or not found.scales or e.args[0].dtype.is_float else None
    if e.op == "mul":
        values, scale = e.args if summed.isdisjoint(e.args[1].free) else e.args[::-1]
        found = inner(values) if summed.isdisjoint(scale.free) else None
        return found and replace(found, scales=(*found.scales, scale))
    if e.op == "sub" and summed.isdisjoint(e.args[1].free) and (zero := _byte(e.args[1])) is not None:
        found = inner(e.args[0])
        is_plain = found is not None and found.zero is _ZERO and not found.scales and found.values.dtype is zero.dtype
        return _Quantised(found.values, ex.cast(zero, I32)) if found and is_plain else None
    if e.op == "branch" and isinstance(e.args[2], Const) and e.args[2].value == 0 and (found := inner(e.args[1])):
        # Padding with 0 is padding with the zero point. The scales are then read outside the branch.
        if all(map(always_in_range, (found.zero, *found.scales))):
            fill = ex.cast(found.zero, found.values.dtype)
            return replace(found, values=ex.op("branch", e.args[0], found.values, fill))
    return None


def _padded_bytes(stage: Stage) -> _Quantised | None:
    """Returns a padded tensor as a stage of bytes. Whether to store that is then decided as it is for floats."""
    if not isinstance(stage, Compute) or not isinstance(stage.body, Apply) or stage.body.op != "branch":
        return None
    if (found := _quantised(stage.body, frozenset(stage.axes))) is None:
        return None
    return replace(found, values=ex.load(rebound(stage.name, stage.axes, found.values), stage.axes))


def _sum(total: Reduce, *factors: Expr) -> Expr:
    fresh = ex.Rewriter()
    axes = fresh.bind(total.axes)
    terms = (ex.cast(fresh.expr(factor), I32) for factor in factors)
    return ex.reduce("sum", axes, ex.fold("mul", terms))


class _Folder(StageRewriter):
    def __init__(
        self, new: dict[Stage, Stage], facts: Facts, types: tuple[DType, DType] | None, last: Var | None
    ) -> None:
        super().__init__(new)
        self.known, self.types, self.last = facts, types, last

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        return (self._fold(result) or result) if isinstance(result, Reduce) else result

    def _fold(self, total: Reduce) -> Expr | None:
        found, count = contraction.as_written(total), points(total.axes)
        if found is None or not count.is_size:
            return None
        if total.dtype is not I32 and not (total.dtype.is_float and ix.nonneg(_MOST_TERMS - count, self.known)):
            return None
        a, b = (_quantised(operand, found.terms) for operand in (found.a, found.b))
        if a is None or b is None:
            return None
        if self._is_second(a.values) > self._is_second(b.values):
            a, b = b, a
        if not contraction.classify(total, a.values, b.values).reuses_a:  # nothing is gained by the longer form
            centred = (ex.op("sub", ex.cast(side.values, I32), side.zero) for side in (a, b))
            result = _sum(total, *centred)
        else:
            a, b = (a.held_as(self.types[0]), b.held_as(self.types[1])) if self.types else (a, b)
            result = _sum(total, a.values, b.values)
            if b.zero is not _ZERO:
                result = ex.op("sub", result, ex.op("mul", b.zero, _sum(total, a.values)))
            if a.zero is not _ZERO:
                rest = ex.op("sub", _sum(total, b.values), ex.op("mul", ex.cast(ex.value_of(count), I32), b.zero))
                result = ex.op("sub", result, ex.op("mul", a.zero, rest))
        scales = [ex.cast(scale, total.dtype) for scale in (*a.scales, *b.scales)]
        scale = ex.fold("mul", scales or [ex.const(1, total.dtype)])
        return ex.op("mul", ex.cast(result, total.dtype), scale)

    def _is_second(self, values: Expr) -> tuple[bool, bool]:
        """The operand whose panels are packed: a constant, or else the one that runs along the result."""
        is_along = self.last is not None and self.values[self.last] in values.free
        return all(isinstance(read.stage, Constant) for read in ex.loads(values)), is_along


def fold_quantisation(program: Program, types: tuple[DType, DType] | None) -> Program:
    """`types` are those that the machine multiplies fastest, if it cares."""
    if not any(stage.dtype in (I8, U8, I4, U4) for stage in program.stages):
        return program
    facts = program.facts

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        return _Folder(new, facts, types, stage.axes[-1] if isinstance(stage, Compute) and stage.axes else None).stage(
            stage
        )

    return transform(program, rebuild)
