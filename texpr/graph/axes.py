"""Reasoning about loop axes that the passes and the scheduler share."""

import collections
from collections.abc import Iterable, Sequence

from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index, Var

_TYPICAL_SIZE = 128


def estimate(size: Index) -> int:
    """A size's value for typical dims. It steers choices that no variant makes at run time."""
    if not size.is_size:
        return _TYPICAL_SIZE
    return max(ix.evaluate(size, collections.defaultdict(lambda: _TYPICAL_SIZE)), 1)


def points(axes: Iterable[Var]) -> Index:
    return ix.product(axis.size for axis in axes)


def split_axes(axes: Sequence[Var], subscripts: Sequence[Index]) -> tuple[list[Var], dict[Var, Index]]:
    """Splits each axis `i` that is used as both `i // d` and `i % d` in two, which cancels both.

    Returns the new axes, and the value of each old one.
    """
    current = list(axes)
    values = {axis: ix.index(axis) for axis in axes}
    while True:
        calls = [(c.op, c.a.var, c.b) for x in subscripts for c in x.calls() if c.op in "//%"]
        quotients = {var for op, var, _ in calls if op == "//"}
        found = (
            (var, d)
            for op, var, d in calls
            if op == "%" and var is not None and var in current and var in quotients
            if d.is_size and var.size % d is ix.ZERO
        )
        var, d = next(found, (None, ix.ONE))
        if var is None:
            return current, values
        outer, inner = Var(f"{var.name}_outer", var.size // d), Var(f"{var.name}_inner", d)
        current[current.index(var) : current.index(var) + 1] = outer, inner
        step = {var: outer * d + inner}
        values = {axis: ex.substitute_index(value, step) for axis, value in values.items()}
        subscripts = [ex.substitute_index(x, step) for x in subscripts]
