"""Exchanges between the processes that `mpiexec` started. They happen in the order that they are written."""

from typing import Any

from texpr import ranks
from texpr.dsl import shapes, trace
from texpr.dsl.scalar import scalar
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidType, InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.dtypes import I32, I64, U32, U64, DType, dtype_of
from texpr.ir.expr import Stage
from texpr.ir.index import Index
from texpr.ir.program import Collective
from texpr.operator import op


def _collective(kind: str, source: Stage | None, dtype: DType, shape: tuple[Index, ...], peer: int = 0) -> Tensor:
    state = trace.current()
    if state.is_step:
        raise Unsupported("the step of a loop cannot exchange data between ranks")
    state.collective = Collective(trace.stage_name(kind), dtype, shape, kind, source, peer, state.collective)
    return Tensor(state.collective)


def _rounded(x: Tensor) -> Stage:
    return tensor(x).astype(tensor(x).dtype).stage


def _rank(value: Any, what: str) -> int:
    if not isinstance(value, int) or not 0 <= value < ranks.count():
        raise InvalidValue(
            f"the {what} is {value!r}, but the ranks are 0 to {ranks.count() - 1}; start more with mpiexec"
        )
    return value


@op
def all_reduce(x: Tensor, combine: str = "sum") -> Any:
    """The "sum", "prod", "min", "max" or "avg" over the ranks, on every rank."""
    x = tensor(x)
    if combine not in (*ranks.REDUCTIONS, "avg"):
        raise InvalidValue(f"combine must be one of {', '.join(ranks.REDUCTIONS)} and avg, not {combine!r}")
    if x.dtype is U64:
        raise InvalidType("all_reduce takes no u64, which the vendors' libraries lack")
    wide = x.dtype.computed if x.dtype.is_float else I64 if x.dtype in (I64, U32) else I32
    y = _collective("sum" if combine == "avg" else combine, x.astype(wide).stage, wide, x.dims)
    if combine == "avg":
        y = y / ranks.count() if wide.is_float else y // ranks.count()
    return y if y.dtype is x.dtype else y.astype(x.dtype)


@op
def all_gather(x: Tensor) -> Any:
    """Every rank's `x`, along a new first axis."""
    source = _rounded(x)
    return _collective("gather", source, source.dtype, (ix.index(ranks.count()), *source.shape))


@op
def broadcast(x: Tensor, root: int = 0) -> Any:
    """The root's `x`, on every rank."""
    source = _rounded(x)
    return _collective("broadcast", source, source.dtype, source.shape, _rank(root, "root"))


def _other(peer: int, own: int | None, what: str) -> int | None:
    """The other end, unless this rank takes no part."""
    if _rank(peer, what) == (ranks.rank() if own is None else _rank(own, "rank")):
        raise InvalidValue(f"rank {peer} cannot be both the source and the destination")
    return peer if own in (None, ranks.rank()) else None


@op
def send(x: Tensor, destination: int, source: int | None = None) -> Any:
    """Sends `x`, and returns it. With `source`, only that rank sends."""
    if (peer := _other(destination, source, "destination")) is not None:
        _collective("send", _rounded(x), tensor(x).dtype, (ix.ZERO,), peer)
    return x


@op
def recv(shape: Any, dtype: Any, source: int, destination: int | None = None) -> Any:
    """What `source` sends. With `destination`, the other ranks get zeros."""
    sizes = tuple(shapes.extent_of(size, "a size") for size in (shape if isinstance(shape, tuple | list) else [shape]))
    if (peer := _other(source, destination, "source")) is None:
        return define("zeros", sizes, lambda _: scalar(0).astype(dtype)).astype(dtype)
    return _collective("recv", None, dtype_of(dtype), sizes, peer)
