"""Sizes from data: dims whose values a run computes."""

from collections.abc import Sequence
from typing import Any

from texpr.dsl import shapes, trace
from texpr.dsl.scalar import Scalar, scalar
from texpr.dsl.tensor import finish, outside_op
from texpr.errors import InvalidType
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I64
from texpr.ir.expr import Stage
from texpr.ir.index import Index
from texpr.ir.program import DataSize, Guard, dims_used, toposort


def data_size(count: Any, at_most: Any = None, name: str = "count") -> Index:
    """Returns a new dim whose value is that of an integer which the op computes."""
    if not trace.active():
        raise outside_op("size_from")
    value = scalar(count)
    if not value.dtype.is_int:
        raise InvalidType(f"a size must be an integer, but {value} is {value.dtype}")
    most = None if at_most is None else shapes.extent_of(at_most, "a capacity")
    read = ex.cast(value.expr, I64)
    is_stored = isinstance(read, ex.Load) and not read.subscripts
    source = ex.loads(read)[0].stage if is_stored else finish(f"{name}.value", (), Scalar(read), speculates=True).stage
    define_size(DataSize(dim := trace.new_dim(name), source, most))
    return ix.index(dim)


def define_size(size: DataSize) -> None:
    state = trace.current()
    state.sizes.append(size)
    state.facts += () if size.most is None else (size.most - size.dim,)


def size_from(count: Any, at_most: Any = None) -> Any:
    """A dim with the value of an integer that the op computes, for use in shapes. A call refuses one out of range.

    With `at_most`, a size in the other dims, light work on tensors of this size need not wait for the host.
    """
    return scalar(data_size(count, at_most, trace.stage_name("count")))


def needed_by(roots: Sequence[Stage], state: trace.Trace) -> tuple[tuple[Guard, ...], tuple[DataSize, ...]]:
    """Returns a trace's guards, and those of its sizes from data that the guards or some stages depend on."""
    guards, kept = tuple(state.guards.values()), list[DataSize]()
    if state.sizes:
        seen = set(toposort(roots))
        used = set().union(*map(dims_used, seen), *(guard.condition.free for guard in guards))
        for size in reversed(state.sizes):
            if size.dim in used:
                kept.append(size)
                seen |= (further := set(toposort([size.source])) - seen)
                used = used.union(*map(dims_used, further), size.most.free if size.most else ())
    return guards, tuple(reversed(kept))
