"""Tiles rows in runs, which are found as the kernel runs.

In `sum[k](x[t, k] * w[expert[t], k, n])` the second operand varies with the rows, but only through the *key*
`expert[t]`. Neighbouring rows with equal keys form a run, and within a run that sum is a plain matrix product.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from texpr.ir import contraction
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Expr, Load, Stage
from texpr.ir.index import Facts, Var
from texpr.schedule.machine import Machine
from texpr.schedule.nodes import Node, contraction_of
from texpr.schedule.reindex import rewritten


@dataclass(frozen=True)
class Runs:
    rows: Var
    first: Var  # the first row of the run at hand, at which formulas read their keys
    ends: Expr  # whether a run ends with this row, which is not the last of its tile


def _is_in_range(read: Load, facts: Facts) -> bool:
    extents = read.stage.shape if len(read.subscripts) == len(read.stage.shape) else [ix.product(read.stage.shape)]
    return all(ix.in_range(x, extent, facts) for x, extent in zip(read.subscripts, extents))


def keys_of(operands: Iterable[Load], rows: Var, outer: Collection[Var], facts: Facts) -> list[Load]:
    """Returns the reads that choose the operands for a row. They vary with no axes but the `outer` ones."""
    inner = (read for operand in operands for value in operand.operands() for read in ex.loads(value))
    keys = (read for read in inner if rows in read.free and contraction.loop_axes(read) <= {*outer})
    return [key for key in dict.fromkeys(keys) if not key.operands() and _is_in_range(key, facts)]


def at_first(keys: Iterable[Load], rows: Var, first: Var) -> dict[Expr, Expr]:
    """Returns the replacements that read each key at the first row of its run."""
    return {key: ex.substitute(key, {rows: first}) for key in keys}


def changes(keys: Iterable[Expr], rows: Var) -> Expr:
    """Returns whether some key of the next row differs from that of this one."""
    return ex.fold("or", [ex.FALSE, *(ex.op("ne", key, ex.substitute(key, {rows: rows + 1})) for key in keys)])


def in_runs_of_rows(
    nodes: Sequence[Node], parallel: Sequence[Var], machine: Machine, constants: set[Stage], facts: Facts
) -> tuple[list[Node], Runs] | None:
    """Returns the nodes with their keys read once for each run, if that makes a matrix product of one of them."""
    for node in nodes:
        total, stored = node.reduction, {other.stage for other in nodes}
        operands = [read for read in ex.loads(total.body) if read.operands()] if total else []
        if not operands or contraction_of(node, machine, constants, parallel) is not None:
            continue
        for rows, operand in itertools.product(reversed(parallel), reversed(operands)):
            keys = [key for key in keys_of([operand], rows, parallel, facts) if key.stage not in stored]
            first = Var(f"{rows.name}_first", rows.size)
            keyed = [rewritten(each, lambda e: ex.replace(e, at_first(keys, rows, first))) for each in nodes]
            form = contraction_of(keyed[nodes.index(node)], machine, constants, parallel) if keys else None
            if form is not None and form.m is rows:
                return keyed, Runs(rows, first, changes(keys, rows))
    return None
