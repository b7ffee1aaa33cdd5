"""Lowers the operands of chosen contractions to a narrower type. Sums and all else keep theirs.

A stage that is chosen for f16 or bf16 also gets that as its `narrow` type, in which a target may store it.
"""

import difflib
import fnmatch
from collections.abc import Mapping
from typing import Any

from texpr.errors import InvalidType, InvalidValue
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir.bodies import with_bodies
from texpr.ir.contraction import Contraction
from texpr.ir.dtypes import BF16, F16, F32, I8, TF32, DType, precision_of
from texpr.ir.expr import Apply, Expr, Load, Reduce, Stage
from texpr.ir.index import Var
from texpr.ir.program import (
    Compute,
    Input,
    Program,
    StageRewriter,
    all_stages,
    axes_for,
    compute,
    producers,
    rebound,
    transform,
)

Rules = tuple[tuple[str, DType], ...]  # patterns of stage names; the last that matches wins


def rules_of(precision: Any) -> Rules:
    given = {} if precision is None else precision if isinstance(precision, Mapping) else {"*": precision}
    if not all(isinstance(pattern, str) for pattern in given):
        raise InvalidType(
            f"precision= takes a type, or a dict from patterns of stage names to types, not {precision!r}"
        )
    rules = tuple((pattern, precision_of(name)) for pattern, name in given.items())
    if wrong := [dtype for _, dtype in rules if dtype not in (F32, TF32, BF16, F16, I8)]:
        raise InvalidValue(f"a precision must be f32, tf32, bf16, f16 or i8, not {wrong[0]}")
    return rules


class _Lowering:
    def __init__(self) -> None:
        self.varying: set[Stage] = set()  # the new stages that depend on an input
        self.quantised: dict[tuple[Stage, tuple[int, ...]], tuple[Stage, Stage]] = {}

    def lowered(self, total: Reduce, dtype: DType, own: tuple[Var, ...], name: str) -> Expr:
        found = contraction.of_two_factors(total)
        if found is None or total.dtype is not F32 or not found.has_fixed_terms or not self._is_product(found):
            return total
        if dtype is TF32:  # the unit rounds the operands, which stay f32 in the formulas
            result = ex.reduce("sum", total.axes, ex.op("mul", found.a, found.b), total.narrow or TF32)
            return ex.fold("mul", [result, *found.scales])
        factors = found.a, found.b
        if dtype is I8 and not any(self._is_weight(factor) for factor in factors):
            return total  # a product of two activations gains little, and loses most
        narrow = [self._bytes(x, total, own, name) if dtype is I8 else ex.cast(ex.cast(x, dtype), F32) for x in factors]
        result = ex.reduce("sum", total.axes, ex.op("mul", *narrow), total.narrow if dtype is I8 else dtype)
        return ex.fold("mul", [result, *found.scales])

    def _is_product(self, found: Contraction) -> bool:
        """Returns whether it multiplies two matrices, or a vector and a matrix of weights."""
        if not ex.loads(found.a) or not ex.loads(found.b):
            return False
        if found.rows and found.columns:
            return True
        return not found.batch and any(side.columns and self._is_weight(side.b) for side in (found, found.swapped()))

    def _is_weight(self, factor: Expr) -> bool:
        """Whether it is a constant or an input, perhaps through a view."""
        stage = ex.loads(factor)[-1].stage
        while isinstance(stage, Compute) and isinstance(stage.body, Load):
            stage = stage.body.stage
        return isinstance(stage, Input) or stage not in self.varying

    def _bytes(self, factor: Expr, total: Reduce, own: tuple[Var, ...], name: str) -> Expr:
        """As i8 times a scale, which is shared by all that one sum reads."""
        read = factor.args[0] if isinstance(factor, Apply) and factor.op == "cast" else factor
        if not isinstance(read, Load):
            axes = [axis for axis in (*own, *total.axes) if axis in factor.free]
            read = ex.load(rebound(f"{name}.operand", axes, factor), axes)
        kept = tuple(n for n, x in enumerate(read.subscripts) if x.free.isdisjoint(total.axes))
        if (read.stage, kept) not in self.quantised:
            self.quantised[read.stage, kept] = _quantised(read.stage, kept)
        values, scale = self.quantised[read.stage, kept]
        step = ex.load(scale, [read.subscripts[n] for n in kept])
        return ex.op("mul", ex.cast(ex.load(values, read.subscripts), F32), step)


def _quantised(source: Stage, kept: tuple[int, ...]) -> tuple[Stage, Stage]:
    axes = axes_for(source.shape)
    value, rows = ex.cast(ex.load(source, axes), F32), [axes[n] for n in kept]
    top = ex.reduce("max", [axis for axis in axes if axis not in rows], ex.op("abs", value))
    largest = ex.op("max", top, ex.const(0, F32))  # the maximum of nothing is -inf
    scale = rebound(f"{source.name}.scale", rows, ex.op("div", largest, ex.const(I8.highest, F32)))
    steps = ex.op("round", ex.op("div", value, ex.load(scale, rows)))
    return rebound(f"{source.name}.i8", axes, ex.cast(steps, I8)), scale


class _Rewriter(StageRewriter):
    def __init__(self, new: dict[Stage, Stage], lowering: _Lowering, stage: Compute, dtype: DType) -> None:
        super().__init__(new)
        self.lowering, self.old, self.dtype = lowering, stage, dtype

    def visit(self, node: Expr) -> Expr:
        result = super().visit(node)
        if not isinstance(result, Reduce) or node not in ex.walk(self.old.body, scopes=False):
            return result
        own = tuple(var for axis in self.old.axes if isinstance(var := self.values[axis], Var))
        return self.lowering.lowered(result, self.dtype, own, self.old.name)


def _stage_names(program: Program) -> list[str]:
    return [stage.name for stage in all_stages(program) if isinstance(stage, Compute)]


def rules_for(program: Program, rules: Rules) -> Rules:
    """Returns the rules that match some stage of a program."""
    names = _stage_names(program) if rules else []
    return tuple(rule for rule in rules if any(_matches(name, rule[0]) for name in names))


def check_patterns(program: Program, rules: Rules) -> None:
    names = _stage_names(program) if rules else []
    for pattern, _ in rules:
        if names and not any(_matches(name, pattern) for name in names):
            near = difflib.get_close_matches(pattern, list(dict.fromkeys(names)), 3, 0)
            raise InvalidValue(
                f"the precision pattern {pattern!r} matches no stage of {program.name}, such as {', '.join(near)}"
            )


def lower_precision(program: Program, rules: Rules, has_tf32: bool = True) -> Program:
    """On a machine with no unit for tf32, that is plain f32."""
    check_patterns(program, rules)
    program = with_bodies(program, lambda loop: lower_precision(loop.body, rules_for(loop.body, rules), has_tf32))
    lowering = _Lowering()

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        dtype = next((dtype for pattern, dtype in reversed(rules) if _matches(stage.name, pattern)), F32)
        if isinstance(stage, Compute) and dtype is not F32 and (has_tf32 or dtype is not TF32):
            result = _Rewriter(new, lowering, stage, dtype).stage(stage)
            assert isinstance(result, Compute)
            if dtype is not TF32:
                result = compute(result.name, result.axes, result.body, result.narrow or dtype)
        else:
            result = StageRewriter(new).stage(stage)
        if isinstance(stage, Input) or any(new[source] in lowering.varying for source in producers(stage)):
            lowering.varying.add(result)
        return result

    return transform(program, rebuild)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
