"""ATen's reductions, scans, sorts and softmaxes."""

from collections.abc import Sequence
from typing import Any

from texpr import ops
from texpr.dsl import build
from texpr.dsl import functions as fn
from texpr.dsl.scalar import apply
from texpr.dsl.tensor import Tensor, tensor
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, DType
from texpr.ops.sorting import taken
from texpr.torch.aten.movement import axis_of
from texpr.torch.aten.table import Call, converts


def _axes(x: Tensor, dim: Any) -> list[int]:
    """No axis means all of them."""
    dims = [] if dim is None else dim if isinstance(dim, list | tuple) else [dim]
    return [axis_of(each, x) for each in dims] if dims and x.ndim else list(range(x.ndim))


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Unlike `astype`, this does not round a value that already counts as that type."""
    return x if x.dtype is dtype else x.astype(dtype)


def _reduction(names: str, combine: str) -> None:
    @converts(names)
    def convert(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        return build.REDUCTIONS[combine](cast(x, call.dtype), _axes(x, dim), keepdim)


_reduction("sum.default sum.dim_IntList prims::sum", "sum")
_reduction("mean.default mean.dim", "mean")
_reduction("prod.default prod.dim_int", "prod")
_reduction("amax max.default", "max")
_reduction("amin min.default", "min")


def _logical(names: str, combine: str) -> None:
    @converts(names)
    def convert(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        truths = cast(x, BOOL)
        return truths if dim in ([], ()) else build.REDUCTIONS[combine](truths, _axes(x, dim), keepdim)


_logical("any.default any.dim any.dims", "max")
_logical("all.default all.dim all.dims", "min")


def _extreme(name: str) -> None:
    @converts(f"arg{name}")
    def position(call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        return build.REDUCTIONS[f"arg{name}"](x, dim if x.ndim else None, keepdim)

    @converts(f"{name}.dim")
    def both(call: Call, x: Tensor, dim: int, keepdim: bool = False) -> Any:
        return build.REDUCTIONS[name](x, _axes(x, dim), keepdim), position(call, x, dim, keepdim)


_extreme("max")
_extreme("min")


@converts("var_mean.correction")
def _var_mean(call: Call, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    axes, wide = _axes(x, dim), cast(x, x.dtype.computed)
    mean, count = build.mean(wide, axes, True), ix.product(x.dims[axis] for axis in axes)
    freedom = apply("max", apply("sub", count, 1 if correction is None else correction), 0)
    return build.sum(fn.square(wide - mean), axes, keepdim) / freedom, mean if keepdim else build.sum(mean, axes)


converts("var.correction")(lambda *args, **options: _var_mean(*args, **options)[0])
converts("prims::var")(
    lambda call, x, dims, correction=1, **options: _var_mean(call, x, dims, correction=correction)[0]
)


def _scan(name: str, combine: str) -> None:
    @converts(f"{name}.default")
    def convert(call: Call, x: Tensor, dim: int, **options: Any) -> Tensor:
        return build.scan(cast(x, call.dtype), dim, combine) if x.ndim else x


_scan("cumsum", "sum")
_scan("cumprod", "prod")


@converts("sort.default")
def _sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    order = ops.argsort(x, dim, descending)
    return taken(x, order, dim), order


converts("sort.stable")(lambda call, x, *, stable, dim=-1, descending=False: _sort(call, x, dim, descending))


@converts("topk")
def _topk(call: Call, x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return ops.topk(x, k, dim, largest)


converts("_softmax")(lambda call, x, dim, _: ops.softmax(cast(x, call.dtype), _axes(x, dim)))
converts("_log_softmax")(lambda call, x, dim, _: ops.log_softmax(cast(x, call.dtype), _axes(x, dim)))


@converts("_safe_softmax")
def _safe_softmax(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Any:
    """A row of nothing but -inf gives zeros."""
    x, axes = cast(x, call.dtype), _axes(x, dim)
    top = build.max(x, axes, True)
    weights = fn.exp(x - top)
    return fn.where(top == -float("inf"), 0, weights / build.sum(weights, axes, True))


@converts("_softmax_backward_data")
def _softmax_backward(call: Call, g: Tensor, y: Tensor, dim: int, _: Any) -> Any:
    return y * (g - build.sum(g * y, _axes(y, dim), True))


@converts("_log_softmax_backward_data")
def _log_softmax_backward(call: Call, g: Tensor, y: Tensor, dim: int, _: Any) -> Any:
    return g - fn.exp(y) * build.sum(g, _axes(y, dim), True)


@converts("logsumexp.default")
def _logsumexp(call: Call, x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    return tensor(ops.logsumexp(cast(x, call.dtype), _axes(x, dim), keepdim))
