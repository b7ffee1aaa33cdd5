"""Passes that bring every way of writing a formula to one form, before anything is fused."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from texpr.graph.jumps import already_rounded, feeding_jumps, is_rounded
from texpr.graph.narrow import must_stay_wide
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.common import Keys
from texpr.ir.dtypes import BOOL, F16
from texpr.ir.expr import Apply, Const, Expr, Load, Reduce, Stage
from texpr.ir.index import Call, Facts, Index, IndexLike, Var
from texpr.ir.primitives import COMPARISONS
from texpr.ir.program import (
    Compute,
    Constant,
    Input,
    Program,
    Scan,
    StageRewriter,
    compute,
    copy_of,
    formulas,
    relinked,
    transform,
)
from texpr.ir.text import Names

_COSTLIEST_MASK = 40  # instructions, which allows two divisions
_LEAST_SCALE = 1 / 16
_DEEPEST_VIEW = 8  # of minima and maxima in its subscripts, which would pile up along a chain of views


def _dim_values(facts: Facts) -> dict[Var, IndexLike]:
    """Dims that the guards fix in terms of others: `a == b`, or `h == 64 * (h // 64)`."""
    values: dict[Var, IndexLike] = {}
    multiples: dict[Var, IndexLike] = {}
    for zero in (ix.substitute(fact, values) for fact in facts if -fact in facts):
        for var in sorted(zero.free, key=lambda var: var.name, reverse=True):
            scale = zero.stride(var)
            if scale is not None and scale.const in (1, -1) and ix.nonneg(value := var - zero * scale):
                if not any(value.calls()):
                    values = {old: ix.substitute(ix.index(x), {var: value}) for old, x in values.items()}
                    values[var] = value
                    break
        rest = zero.atom
        if isinstance(rest, Call) and rest.op == "%" and rest.a.var is not None and rest.b.const is not None:
            multiples.setdefault(rest.a.var, rest.a // rest.b * rest.b)
    multiples = {var: value for var, value in multiples.items() if var not in values}
    return {var: ix.substitute(ix.index(value), multiples) for var, value in values.items()} | multiples


def _is_view(stage: Stage) -> bool:
    """Whether reading it through its formula costs next to nothing."""
    if not isinstance(stage, Compute) or stage.body.depth > _DEEPEST_VIEW:
        return False
    if isinstance(stage.body, Load):
        # A reshape's floordiv and mod are better undone where its source is computed.
        return not any(x.data or any(c.op in "//%" for c in x.calls()) for x in stage.body.subscripts)
    if ex.contains(stage.body, Reduce):
        return False
    return _is_mask(stage) or (not ex.contains(stage.body, Load) and ex.cost(stage.body) <= 4)


def _is_mask(stage: Compute) -> bool:
    """Returns whether a stage compares integers of different axes. Its readers can then tell which terms matter."""
    if ex.cost(stage.body) > _COSTLIEST_MASK or (stage.dtype is not BOOL and not _picks_numbers(stage.body)):
        return False
    axes = contraction.loop_axes(stage.body)
    if any(contraction.loop_axes(read) == axes for read in ex.loads(stage.body)):
        return False
    tests = (node for node in ex.walk(stage.body) if isinstance(node, Apply) and node.op in COMPARISONS)
    return any(test.args[0].dtype.is_int and len(contraction.loop_axes(test)) > 1 for test in tests)


def _picks_numbers(e: Expr) -> bool:
    """Returns whether a formula only turns a condition into one of two numbers."""
    if isinstance(e, Apply) and e.op == "cast":
        return e.args[0].dtype is BOOL or _picks_numbers(e.args[0])
    return isinstance(e, Apply) and e.op == "select" and all(isinstance(arm, Const) for arm in e.args[1:])


class _ThroughViews(StageRewriter):
    def read(self, stage: Stage, subscripts: tuple[Index, ...]) -> Expr:
        source = self.new[stage]
        if isinstance(source, Compute) and _is_view(source):
            return _literal(source.at(subscripts))
        return _literal(ex.load(source, subscripts))


def _literal(e: Expr) -> Expr:
    if isinstance(e, Load) and isinstance(e.stage, Constant):
        at = tuple(x.const for x in e.subscripts)
        if all(i is not None and 0 <= i < n for i, n in zip(at, e.stage.array.shape)):
            return ex.const(e.stage.array[at], e.dtype)
    return e


def simplify(program: Program) -> Program:
    """Uses what the guards say, dissolves views and scalar constants, and makes names distinct."""
    values = _dim_values(program.facts)
    facts = tuple(ix.substitute(fact, values) for fact in program.facts)
    facts = tuple(dict.fromkeys(fact for fact in facts if fact.const is None))
    names = Names(stage.name for stage in program.inputs)
    outputs = {stage: name for name, stage in reversed(program.outputs.items()) if stage.name == "compute"}

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = _ThroughViews(new, values, facts).stage(stage)
        if isinstance(result, Scan) and result.shape[result.axis] is ix.ONE:
            result = copy_of(result.source, result.name)
        if isinstance(result, Constant):
            array = result.array
            if result.dtype is BOOL and array.view(np.uint8).max(initial=0) > 1:  # any byte but 0 is true
                array = array.view(np.uint8).astype(bool)
            return Constant(names.fresh(stage.name), result.dtype, result.shape, array)
        if not isinstance(result, Input):
            result.name = names.fresh(outputs.get(stage, stage.name))
        return result

    return transform(program, rebuild)


def always_in_range(e: Expr, facts: Facts = ()) -> bool:
    return all(ix.in_range(x, n, facts) for r in ex.loads(e) for x, n in zip(r.subscripts, r.stage.shape))


class _Hoister(StageRewriter):
    """Gives each reduction a stage of its own, over just the axes that it depends on."""

    def __init__(self, new: dict[Stage, Stage], name: str, facts: Facts, hoisted: "_Hoisted") -> None:
        super().__init__(new)
        self.name, self.known, self.hoisted = name, facts, hoisted
        self.loops: list[Var] = []
        self.conditional = 0

    def bind(self, axes: Sequence[Var]) -> tuple[Var, ...]:
        fresh = super().bind(axes)
        self.loops += fresh
        return fresh

    def visit(self, node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op == "branch":
            self.conditional += 1
            result = super().visit(node)
            self.conditional -= 1
            return result
        depth = len(self.loops)
        result = super().visit(node)
        del self.loops[depth:]
        return self._hoist(result) if isinstance(node, Reduce) and not self.conditional else result

    def _hoist(self, reduction: Expr) -> Expr:
        used = [axis for axis in self.loops if axis in reduction.free]
        dropped = [axis.size for axis in self.loops if axis not in used and not ix.nonneg(axis.size - 1)]
        if not all(axis.size.is_size for axis in used):
            return reduction
        body = reduction
        if dropped and not always_in_range(reduction, self.known):
            # Its reads are in range only while the loops that it leaves are not empty.
            if not all(size.is_size for size in dropped):
                return reduction
            nonempty = ex.compare("lt", 0, ix.product(dropped))
            body = ex.op("branch", nonempty, reduction, ex.const(0, reduction.dtype))
        return self.hoisted.read(self.name, used, body)


class _Hoisted:
    """The stages made for reductions. One that a user's helper repeats in several formulas is made once."""

    def __init__(self) -> None:
        self.made: dict[tuple[Stage, ...], list[Compute]] = collections.defaultdict(list)  # by what they read

    def read(self, name: str, loops: Sequence[Var], body: Expr) -> Load:
        alike = self.made[tuple(read.stage for read in ex.loads(body))]
        for stage in alike:
            theirs, ours = _in_order_of_use(stage.axes, stage.body), _in_order_of_use(loops, body)
            if len(theirs) == len(ours) and all(a.size is b.size for a, b in zip(theirs, ours)):
                keys, same = Keys(), dict(zip(theirs, ours))
                if keys.expr(ex.substitute(stage.body, same)) is keys.expr(body):
                    return ex.load(stage, [same[axis] for axis in stage.axes])
        axes = [Var(axis.name, axis.size) for axis in loops]
        alike.append(compute(name, axes, ex.substitute(body, dict(zip(loops, axes)))))
        return ex.load(alike[-1], loops)


def _in_order_of_use(axes: Sequence[Var], body: Expr) -> list[Var]:
    used = (var for node in ex.walk(body) for x in node.indices() for var in sorted(x.free, key=lambda var: var.key))
    return [var for var in dict.fromkeys((*used, *axes)) if var in axes]


class Hoisting:
    """Moves the reductions of one stage after another into stages of their own."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.hoisted = facts, _Hoisted()

    def stage(self, stage: Stage, new: dict[Stage, Stage]) -> Stage:
        if not any(ex.contains(formula, Reduce) for formula in formulas(stage)):
            return relinked(stage, new)
        result = _Hoister(new, f"{stage.name}.reduce", self.facts, self.hoisted).stage(stage)
        if isinstance(stage, Compute) and isinstance(result, Compute) and isinstance(stage.body, Reduce):
            read = result.body
            if isinstance(read, Load) and read.subscripts == tuple(map(ix.index, result.axes)):
                read.stage.name = stage.name if read.stage.name == f"{stage.name}.reduce" else read.stage.name
                assert isinstance(read.stage, Compute)
                read.stage.narrow = stage.narrow
                return read.stage
        return result


def hoist_reductions(program: Program) -> Program:
    return transform(program, Hoisting(program.facts).stage)


def extract_factors(program: Program, past_casts: bool = False) -> Program:
    """Moves a scale or a divisor that does not vary along a contraction out of its sum.

    That changes the rounding, so before a jump it is done only where the remaining terms are not exact anyway.
    With `past_casts`, a constant scale is also moved out of an operand that is rounded to 16 bits.
    """
    exact = feeding_jumps(program)
    rounded = already_rounded(program) if exact else set()
    readers = program.consumers()
    only_read_once = {stage for stage, users in readers.items() if len(users) == 1} - {*program.outputs.values()}
    replaced: set[Stage] = set()

    def rebuild(stage: Stage, new: dict[Stage, Stage]) -> Stage:
        result = relinked(stage, new)
        if stage in only_read_once:
            replaced.add(result)
        if isinstance(result, Compute) and isinstance(result.body, Reduce) and result.dtype.is_float:
            total = _scaled_after_casts(result.body, replaced) if past_casts else result.body
            body = _factored(total, replaced, rounded if stage in exact else None)
            result = compute(result.name, result.axes, body, result.narrow)
        if stage in rounded:
            rounded.add(result)
        return result

    return transform(program, rebuild)


def _scaled_after_casts(total: Reduce, private: set[Stage]) -> Reduce:
    """Rewrites each factor `round(x * c)` of a 16-bit contraction as `round(x) * c`, which rounds no worse."""

    def moved(factor: Expr) -> Expr:
        rounding = factor.args[0] if isinstance(factor, Apply) and factor.op == "cast" else factor
        read = rounding.args[0] if isinstance(rounding, Apply) and rounding.op == "cast" else None
        if rounding.dtype is not total.narrow or not isinstance(read, Load) or read.stage not in private:
            return factor
        value = read.stage.at(read.subscripts) if isinstance(read.stage, Compute) else read
        if not isinstance(value, Apply) or value.op != "mul" or not isinstance(scale := value.args[1], Const):
            return factor
        if not _LEAST_SCALE <= abs(scale.value) <= 1:  # any other may be there to keep the operand in range
            return factor
        return ex.op("mul", ex.cast(ex.cast(value.args[0], rounding.dtype), factor.dtype), scale)

    old = contraction.factors(total)
    new = list(map(moved, old))
    return total if new == old else Reduce(total.dtype, total.combine, total.axes, ex.fold("mul", new), total.narrow)


def _factored(total: Reduce, private: set[Stage], rounded: set[Stage] | None) -> Expr:
    """For a sum that reaches a jump, `rounded` holds the stages that are not exact anyway."""
    summed = set(total.axes)
    if total.combine != "sum" or not all(axis.size.is_size for axis in total.axes):
        return total
    inside: list[Expr] = []
    outside: list[tuple[str, Expr]] = []
    pending = [total.body]
    while pending and len(inside) + len(outside) + len(pending) < 16:
        factor = opened = pending.pop()
        if isinstance(factor, Load) and isinstance(factor.stage, Compute) and factor.stage in private:
            opened = factor.stage.at(factor.subscripts)
        scales = isinstance(opened, Apply) and opened.op in ("mul", "div")
        if summed.isdisjoint(factor.free):
            outside.append(("mul", factor))
        elif isinstance(opened, Apply) and scales and summed.isdisjoint(opened.args[1].free):
            outside.append((opened.op, opened.args[1]))
            pending.append(opened.args[0])
        elif (
            isinstance(opened, Apply)
            and opened.op == "mul"
            and (opened is factor or summed.isdisjoint(opened.args[0].free))
        ):
            pending += reversed(opened.args)
        else:
            inside.append(factor)
    # Only a contraction gains, and only there is the order of the products left open.
    if pending or not outside or not contraction.vary_differently(inside):
        return total
    if rounded is not None and not any(is_rounded(factor, rounded) for factor in inside):
        if not all(isinstance(factor, Const) and abs(math.frexp(factor.value)[0]) == 0.5 for _, factor in outside):
            return total
    # An engine may round the operands that remain, and without their scale they could overflow.
    sources = [f.stage.body if isinstance(f, Load) and isinstance(f.stage, Compute) else f for f in inside]
    if total.narrow is F16 and (len(inside) > 2 or any(map(must_stay_wide, sources))):
        return total
    result = ex.reduce("sum", total.axes, ex.fold("mul", inside), total.narrow)
    for name, factor in outside:
        result = ex.op(name, result, factor)
    count = ix.product(axis.size for axis in total.axes)
    if not ix.nonneg(count - 1) and not all(always_in_range(factor) for _, factor in outside):
        return total  # an empty sum must read nothing
    return ex.op("select", ex.compare("lt", 0, count), result, ex.const(0, total.dtype))
