"""Forward error analysis: how far rounding can move each element of a program's outputs.

`with_error_bounds` adds stages that carry a bound beside every inexact value, and the reference evaluates them. For

    y[i] = sum[k](a[i, k] * b[k])        it adds        y.error[i] = c * sum[k](abs(a[i, k]) * abs(b[k]))

so a row of small terms gets a small bound, and a row whose terms cancel does not. A bound is infinite or NaN where
rounding could change a subscript, a choice or an integer. The bounds are worst cases, which grow quickly with depth.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from texpr.graph.activations import activations
from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir.dtypes import BF16, BOOL, F16, F32, F64, TF32, DType
from texpr.ir.expr import Apply, Expr, Load, Reduce, Stage
from texpr.ir.primitives import COMPARISONS, MATH
from texpr.ir.program import Collective, Compute, Loop, Outcome, Program, Scan, Scatter, axes_for, compute, copy_of

Bound = Expr | None  # an f64, or None for a value that is exact
Term = Callable[[Expr, Expr], Expr]  # of a value and its bound
Fold = Callable[[str, Term], Expr]  # combines such a term over all that a reduction, a scan or a scatter combines

# The relative error of one operation. A narrow float may round the other way, by one unit in the last place. The wider
# ones get 64 such units, for the targets' math functions and for the rewrites that reorder arithmetic.
_UNIT = {F64: 2.0**-44, F32: 2.0**-17, TF32: 2.0**-10, F16: 2.0**-10, BF16: 2.0**-7}
# A device may flush subnormals.
_UNDERFLOW = {F64: 2.0**-1022, F32: 2.0**-126, TF32: 2.0**-126, F16: 2.0**-24, BF16: 2.0**-126}
_SUM_UNITS = 4
_EXACT = {"neg", "abs", "min", "max", "floor", "ceil", "round", "trunc", "copysign", "select", "branch", "bitcast"}
# Devices promise a relative error only for these. Near a zero of the others, the error is absolute.
_RELATIVE = {"exp", "exp2", "rsqrt", "cbrt", "hypot", "sigmoid"}


def _number(value: float) -> Expr:
    return ex.const(value, F64)


_ZERO, _INFINITY = _number(0), _number(math.inf)


def _wide(e: Expr) -> Expr:
    return ex.cast(e, F64)


def _size(e: Expr) -> Expr:
    return ex.op("abs", _wide(e))


def _times(*factors: Expr | float) -> Expr:
    return ex.fold("mul", [factor if isinstance(factor, Expr) else _number(factor) for factor in factors])


def _total(*bounds: Bound) -> Bound:
    given = [bound for bound in bounds if bound is not None]
    return ex.fold("add", given) if given else None


def _unbounded_if(bound: Bound) -> Bound:
    """The bound of a value that any change in something else could change at will."""
    return bound and ex.op("select", ex.op("eq", bound, _ZERO), _ZERO, _INFINITY)


def _rounding(size: Expr, dtype: DType) -> Expr:
    return ex.op("add", _times(size, _UNIT[dtype]), _number(_UNDERFLOW[dtype]))


def _moved(name: str, args: Sequence[Expr], bounds: Sequence[Bound]) -> Bound:
    """How far a primitive's result moves when each operand in turn moves to either end of its bound."""
    values, changes = list(map(_wide, args)), []
    for position, bound in enumerate(bounds):
        if bound is not None:
            ends = [ex.op(way, values[position], bound) for way in ("add", "sub")]
            results = [ex.op(name, *values[:position], end, *values[position + 1 :]) for end in ends]
            changes.append(ex.fold("max", [_size(ex.op("sub", result, ex.op(name, *values))) for result in results]))
    return _total(*changes)


def _carried(node: Apply, bounds: Sequence[Bound]) -> Bound:
    """The part of an operation's error that comes from its operands."""
    name, args, summed = node.op, node.args, _total(*bounds)
    if summed is None:
        return None
    if name in ("select", "branch"):
        chosen = ex.op(name, args[0], bounds[1] or _ZERO, bounds[2] or _ZERO)
        if name == "branch" or bounds[0] is None:  # the other arm of a branch may not be evaluated
            return _total(chosen, _unbounded_if(bounds[0]))
        either = _total(_size(ex.op("sub", _wide(args[1]), _wide(args[2]))), *bounds[1:]) or _ZERO
        return ex.op("select", ex.op("eq", bounds[0], _ZERO), chosen, either)
    if name in COMPARISONS and args[0].dtype.is_float and args[0] is not args[1]:
        return ex.op("select", ex.op("lt", _size(ex.op("sub", *map(_wide, args))), summed), _INFINITY, _ZERO)
    if name == "cast" and node.dtype.is_float and node.dtype.is_emulated:
        # Its steps are so coarse that only a value near the middle of one may round either way.
        ends = (ex.cast(ex.op(way, _wide(args[0]), summed), node.dtype) for way in ("add", "sub"))
        return ex.fold("max", [_size(ex.op("sub", _wide(end), _wide(node))) for end in ends])
    if name == "cast" and args[0].dtype.is_float and node.dtype is not BOOL:
        return summed if node.dtype.is_float else _moved("trunc", args, bounds)
    if not args[0].dtype.is_float or not node.dtype.is_float or name == "bitcast":
        return None if name in COMPARISONS and args[0] is args[1] else _unbounded_if(summed)
    if name in ("add", "sub", "neg", "abs"):
        return summed
    if name == "mul":
        return _total(*(bound and _times(bound, _size(other)) for bound, other in zip(bounds, reversed(args))))
    return _moved(name, args, bounds)


def _of_operation(node: Apply, bounds: Sequence[Bound]) -> Bound:
    source = node.args[0].dtype
    is_widening = node.op == "cast" and source.size < node.dtype.size
    if not node.dtype.is_float or node.op in _EXACT or is_widening or node.dtype.is_emulated:
        return _carried(node, bounds)
    size = _size(node)
    if node.op in MATH or node.op == "pow":
        # Such a function starts by scaling its argument, which rounds.
        sizes = [ex.op("min", _size(arg), _number(1e300)) for arg in node.args]  # -inf must stay -inf when it is moved
        bounds = [_total(bound, _times(own, _UNIT[source] / 16)) for own, bound in zip(sizes, bounds)]
        if node.op in MATH and node.op not in _RELATIVE:
            size = ex.op("add", size, _number(1 / 16))
    bound = _total(_carried(node, bounds), _rounding(size, node.dtype)) or _ZERO
    return ex.op("select", ex.op("lt", _size(node), _INFINITY), bound, _ZERO)  # an infinite result is exact


def _of_combining(combine: str, result: Expr, fold: Fold, is_exact: bool) -> Bound:
    """The bound of a sum, a product, a maximum or a minimum. `is_exact` says that its terms are."""
    dtype = result.dtype
    if is_exact and (not dtype.is_float or combine in ("min", "max")):
        return None
    if not dtype.is_float:
        return _unbounded_if(fold("sum", lambda _, bound: bound))
    if combine == "sum":
        return fold("sum", lambda value, bound: ex.op("add", bound, _rounding(_times(_size(value), _SUM_UNITS), dtype)))
    if combine == "prod":
        share = fold("sum", lambda value, bound: ex.op("add", ex.op("div", bound, _size(value)), _number(_UNIT[dtype])))
        return ex.op("add", _times(share, _size(result)), _number(_UNDERFLOW[dtype]))
    furthest = fold(combine, lambda value, bound: ex.op("add" if combine == "max" else "sub", _wide(value), bound))
    return ex.op("select", ex.op("eq", furthest, _wide(result)), _ZERO, _size(ex.op("sub", furthest, _wide(result))))


class _Analysis:
    def __init__(self, rounded: Mapping[Stage, DType]) -> None:
        self.activations = rounded  # the target may round these where it stores them
        self.stages: dict[Stage, Stage] = {}  # the bounds of the stages that are not exact
        self.nodes: dict[Expr, Bound] = {}

    def of(self, root: Expr) -> Bound:
        for node in ex.walk(root, done=self.nodes):
            if isinstance(node, Apply):
                self.nodes[node] = _of_operation(node, [self.nodes[arg] for arg in node.args])
                continue
            own = self._of_reduction(node) if isinstance(node, Reduce) else None
            if isinstance(node, Load) and node.stage in self.stages:
                own = ex.load(self.stages[node.stage], node.subscripts)
            # The operands of any other node are its subscripts and extents.
            self.nodes[node] = _total(own, _unbounded_if(_total(*map(self.nodes.__getitem__, node.operands()))))
        return self.nodes[root]

    def _of_reduction(self, node: Reduce) -> Bound:
        body, bound = node.body, self.nodes[node.body]

        def fold(combine: str, term: Term) -> Expr:
            return ex.reduce(combine, node.axes, term(body, bound or _ZERO))

        if node.combine.startswith("arg"):
            if bound is None:
                return None
            # It is certain if no rival's best case beats the winner's worst.
            value = _wide(body) if node.combine == "argmax" else ex.op("neg", _wide(body))
            worst = fold("max", lambda _, bound: ex.op("sub", value, bound))
            rivals = fold("sum", lambda _, bound: _wide(ex.op("lt", worst, ex.op("add", value, bound))))
            return ex.op("select", ex.op("le", rivals, _number(1)), _ZERO, _INFINITY)
        if node.dtype.is_float and len(factors := contraction.factors(node)) > 1:
            return self._of_contraction(node, factors)
        return _of_combining(node.combine, node, fold, bound is None)

    def _of_contraction(self, node: Reduce, factors: Sequence[Expr]) -> Bound:
        """Each part is a sum of products again, which the reference evaluates without forming the products."""
        sizes, parts = list(map(_size, factors)), []
        for position, factor in enumerate(factors):
            narrowed = _rounding(_times(sizes[position], 0.5), node.narrow) if node.narrow else None
            own = _rounding(_times(sizes[position], _SUM_UNITS), node.dtype) if not position else None
            if (bound := _total(self.nodes[factor], narrowed, own)) is not None:
                parts.append(_times(bound, *sizes[:position], *sizes[position + 1 :]))
        if len(factors) > 2 or not all(axis.size.is_size for axis in node.axes):
            parts = [ex.fold("add", parts)]
        return _total(*(ex.reduce("sum", node.axes, part) for part in parts), _number(_UNDERFLOW[node.dtype] * 2**12))

    def _mapped(self, stage: Stage, term: Term) -> Compute:
        axes = axes_for(stage.shape)
        read = ex.load(stage, axes)
        return compute("term", axes, term(read, self.of(read) or _ZERO))

    def add(self, stage: Stage) -> None:
        whole = stage if isinstance(stage, Compute) else copy_of(stage, "whole")
        bound: Bound = None
        if isinstance(stage, Compute):
            bound = self.of(stage.body)
            if stage in self.activations and not isinstance(stage.body, Load):
                size = ex.op("select", ex.op("lt", _size(stage.body), _INFINITY), _size(stage.body), _ZERO)
                bound = _total(bound, _rounding(_times(size, 0.5), self.activations[stage]))
        elif isinstance(stage, Scan):
            bound = self._of_scan(stage, whole)
        elif isinstance(stage, Scatter):
            bound = self._of_scatter(stage, whole)
        elif isinstance(stage, Collective):
            bound = _INFINITY  # the other ranks' bounds are not known
        elif isinstance(stage, Outcome) and not self._is_exact(stage.loop):
            bound = _INFINITY  # a worst case would grow with every step, and soon say nothing
        if bound is not None:
            self.stages[stage] = compute(f"{stage.name}.error", whole.axes, bound)

    def _is_exact(self, loop: Loop) -> bool:
        inner = _Analysis({})
        for stage in loop.body.stages:
            inner.add(stage)
        return (self.stages | inner.stages).keys().isdisjoint([*loop.sources, *loop.body.outputs.values()])

    def _of_scan(self, scan: Scan, whole: Compute) -> Bound:
        def fold(combine: str, term: Term) -> Expr:
            source = self._mapped(scan.source, term)
            return ex.load(replace(scan, dtype=F64, source=source, combine=combine), whole.axes)

        return _of_combining(scan.combine, whole.body, fold, scan.source not in self.stages)

    def _of_scatter(self, scatter: Scatter, whole: Compute) -> Bound:
        bound = self.of(scatter.value)

        def fold(combine: str | None, term: Term) -> Expr:
            target, value = self._mapped(scatter.target, term), term(scatter.value, bound or _ZERO)
            return ex.load(replace(scatter, dtype=F64, target=target, value=value, combine=combine), whole.axes)

        is_exact = bound is None and scatter.target not in self.stages
        if scatter.combine is not None:
            written = _of_combining(scatter.combine, whole.body, fold, is_exact)
        else:
            written = None if is_exact else fold(None, lambda _, bound: bound)
        places = _total(*(self.of(atom.value) for x in scatter.subscripts for atom in x.data))
        places = _total(places, self.of(scatter.where))
        return _total(written, _unbounded_if(places and ex.reduce("sum", scatter.axes, places)))


def with_error_bounds(program: Program, stores_narrow: bool = False) -> tuple[Program, dict[str, str]]:
    """The program with further outputs, and for each output that is not exact, the name of its bound."""
    analysis = _Analysis(activations(program) if stores_narrow else {})
    for stage in program.stages:
        analysis.add(stage)
    # No name of an output is as long as these.
    suffix = ".error" + "'" * max(map(len, program.outputs))
    names = {name: name + suffix for name, stage in program.outputs.items() if stage in analysis.stages}
    bounds = {names[name]: analysis.stages[program.outputs[name]] for name in names}
    return replace(program, outputs=program.outputs | bounds), names
