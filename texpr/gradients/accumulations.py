"""The gradients of the stages that accumulate values in order: scans and scatters."""

from texpr.dsl import build
from texpr.dsl.scalar import Scalar
from texpr.dsl.tensor import Tensor, define, elementwise, tensor
from texpr.gradients.derivatives import choose
from texpr.gradients.scattering import scatter_of
from texpr.gradients.terms import Term
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I64
from texpr.ir.expr import Expr, Stage
from texpr.ir.program import Scan, Scatter


def _where(condition: Tensor, a: object, b: object) -> Tensor:
    return tensor(elementwise("where", choose, [condition, a, b]))


def _sums_from_the_end(x: Tensor, axis: int) -> Tensor:
    def flipped(t: Tensor) -> Tensor:
        return define("flip", t.dims, lambda p: t.at([*p[:axis], t.dims[axis] - 1 - p[axis], *p[axis + 1 :]]))

    return flipped(build.scan(flipped(x), axis))


def scan_gradient(scan: Scan, gradient: Stage) -> Stage:
    """Returns the gradient of a scan's source."""
    x, y, g, axis = Tensor(scan.source), Tensor(scan), Tensor(gradient), scan.axis
    if scan.combine == "sum":
        return _sums_from_the_end(g, axis).stage
    if scan.combine == "prod":
        # The first zero cannot be divided out, so its products are taken without it. Nothing after it matters.
        zeros = build.scan(x == 0, axis)
        is_first = (x == 0) & (zeros == 1)
        without = build.scan(_where(is_first, 1, x), axis, "prod")
        at_first = _where(is_first, _sums_from_the_end(g * without, axis), 0)
        return _where(zeros == 0, _sums_from_the_end(g * y, axis) / x, at_first).stage
    # As in torch's cummax, the last of equal elements takes the gradient.
    leaders = define("leaders", x.dims, lambda p: choose((x.at(p) == y.at(p)) | (x.at(p) != x.at(p)), p[axis], 0))
    chosen = build.scan(leaders, axis, "max")
    names, nothing = [f"i{number}" for number in range(x.ndim)], _filled(scan, ex.const(0, scan.dtype))
    return build.scatter_named(
        Tensor(nothing), names, x.dims, lambda *i: g[i], lambda *i: (*i[:axis], chosen[i], *i[axis + 1 :]), "sum"
    ).stage


def _filled(like: Stage, value: Expr) -> Stage:
    return define("full", like.shape, lambda _: Scalar(value)).stage


def scatter_gradients(scatter: Scatter, gradient: Stage) -> tuple[Stage, Term]:
    """Returns the gradient of a scatter's target, and that of its value as a term over its axes."""
    dtype, g = gradient.dtype, Tensor(gradient)
    zero, one, value = ex.const(0, dtype), ex.const(1, dtype), ex.cast(scatter.value, dtype)
    written = Term(scatter.axes, ex.load(gradient, scatter.subscripts)).under(scatter.where)

    def alike(name: str, target: Stage, each: Expr, combine: str | None) -> Stage:
        return scatter_of(name, target, scatter.axes, scatter.subscripts, each, combine, scatter.where)

    def at_place(x: Stage) -> Expr:
        return ex.load(x, scatter.subscripts)

    if scatter.combine == "sum":
        return gradient, written
    if scatter.combine is None:
        remaining = alike(gradient.name, gradient, zero, None)
        if {x.var for x in scatter.subscripts}.issuperset(axis for axis in scatter.axes if axis.size is not ix.ONE):
            return remaining, written
        number = ex.value_of(ix.flat(scatter.axes, [axis.size for axis in scatter.axes]))
        last = alike("last", _filled(scatter, ex.const(-1, I64)), number, "max")
        return remaining, written.under(ex.op("eq", at_place(last), number))

    x, y = Tensor(scatter.target), Tensor(scatter)
    if scatter.combine == "prod":
        is_zero = ex.op("eq", value, zero)
        zeros = Tensor(alike("zeros", (x == 0).astype(dtype).stage, ex.cast(is_zero, dtype), "sum"))
        others = alike("others", _where(x == 0, 1, x).stage, ex.op("select", is_zero, one, value), "prod")
        whole, of_a_zero = g * y, _where(zeros == 1, g * Tensor(others), 0)
        own = ex.op("select", is_zero, at_place(of_a_zero.stage), ex.op("div", at_place(whole.stage), value))
        return _where(x == 0, of_a_zero, whole / x).stage, Term(written.steps, own)
    # Equal values share the gradient, and the target's own value is one of them.
    wins = ex.op("eq", value, at_place(scatter))
    share = g / Tensor(alike("ties", (x == y).astype(dtype).stage, ex.cast(wins, dtype), "sum"))
    return _where(x == y, share, 0).stage, Term(written.steps, at_place(share.stage)).under(wins)
