"""Convolution and its transpose, on `[batch, channels, ...]`."""

from collections.abc import Callable, Sequence
from typing import Any

from texpr.dsl import trace
from texpr.dsl.scalar import Scalar, apply
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.index import Index
from texpr.ops.movement import padded
from texpr.ops.windows import Window, all_of, batched, for_each_rank, over, per_axis, slide, windows_of


def along_channels(values: Any, x: Tensor) -> Tensor:
    """One value for each channel of `x`, shaped to broadcast against it."""
    values = tensor(values)
    reason = f"{values!r} must hold one value for each channel of {x!r}"
    if values.ndim != 1 or x.ndim < 2:
        raise InvalidValue(reason)
    trace.require_equal(values.dims[0], x.dims[1], reason)
    return define("channels", [x.dims[1], *[ix.ONE] * (x.ndim - 2)], lambda point: values.at(point[:1]))


def add_bias(y: Tensor, bias: Any) -> Tensor:
    return y if bias is None else tensor(y + along_channels(bias, y))


def per_group(channels: Index, groups: int, owner: Tensor) -> Index:
    (groups,) = per_axis(groups, 1, "groups")
    trace.require_equal(channels % groups, ix.ZERO, f"the channels of {owner!r} do not divide into {groups} groups")
    return channels // groups


def grouped(batch: Index, groups: int, each: Index, places: Point, formula: Callable[..., Scalar]) -> Tensor:
    """`formula(n, group, channel, at)`. The group has an axis of its own, so no floordiv or mod stands in the sum."""
    if groups == 1:
        return define("conv", [batch, each, *places], lambda p: formula(p[0], ix.ZERO, p[1], p[2:]))
    if each is ix.ONE:
        return define("conv", [batch, ix.index(groups), *places], lambda p: formula(p[0], p[1], ix.ZERO, p[2:]))
    y = define("conv", [batch, ix.index(groups), each, *places], lambda p: formula(*p[:3], p[3:]))
    return define("groups", [batch, each * groups, *places], lambda p: y.at([p[0], *ix.divide(p[1], each), *p[2:]]))


def kernel_of(weight: Tensor, x: Tensor) -> Point:
    if weight.ndim != x.ndim or x.ndim < 3:
        raise InvalidValue(f"the weight {weight!r} and the input {x!r} must have one rank, of at least 3")
    return weight.dims[2:]


def convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """`weight` is `[outputs, channels / groups, *kernel]`."""
    outputs, inputs = per_group(weight.dims[0], groups, weight), weight.dims[1]
    source, places = slide(x, windows)
    trace.require_equal(x.dims[1], inputs * groups, f"with {groups} groups, {weight!r} does not fit {x!r}")

    def formula(n: Index, group: Index, channel: Index, at: Point) -> Scalar:
        def term(k: Point) -> Scalar:
            pixel = source.at([n, group * inputs + k[0], *map(Window.at, windows, at, k[1:])])
            return apply("mul", pixel, weight.at([group * outputs + channel, *k]))

        return over("sum", weight.dims[1:], term)

    return grouped(x.dims[0], groups, outputs, places, formula)


def spread(window: Window, extent: Index) -> Index:
    """The size of an axis that the window would take `extent` places along."""
    return (extent - 1) * window.stride + window.span - window.before - window.after


def convolve_transposed(x: Tensor, weight: Tensor, windows: Sequence[Window], extents: Point, groups: int) -> Tensor:
    """`weight` is `[channels, outputs / groups, *kernel]`.

    An output's position is split into a multiple of the stride and a phase. Each phase is an ordinary
    convolution with its share of the taps, so no zeros are put between the inputs.
    """
    inputs, outputs = per_group(weight.dims[0], groups, weight), weight.dims[1]
    trace.require_equal(x.dims[1], weight.dims[0], f"{weight!r} does not fit the channels of {x!r}")
    for extent in extents:
        trace.require(ex.compare("le", 0, extent), f"the padding leaves a size of {extent}")
    taps = [w.taps if w.stride == 1 else ix.ceildiv(w.span, w.stride) for w in windows]
    steps = [w.dilation if w.stride == 1 else 1 for w in windows]
    reach = [(count - 1) * step for count, step in zip(taps, steps)]
    places = [ix.ceildiv(n + w.before, w.stride) for w, n in zip(windows, extents)]
    source = padded(x, reach, [count + back for count, back in zip(places, reach)])

    def formula(n: Index, group: Index, channel: Index, at: Point) -> Scalar:
        def term(k: Point) -> Scalar:
            position = [i + back - t * step for i, back, t, step in zip(at[::2], reach, k[1:], steps)]
            offsets = [phase + t * step * w.stride for w, phase, t, step in zip(windows, at[1::2], k[1:], steps)]
            tap = [offset // w.dilation for w, offset in zip(windows, offsets)]
            exists = all_of([apply("lt", u, w.span) & apply("eq", u % w.dilation, 0) for w, u in zip(windows, offsets)])
            first = group * inputs + k[0]
            factors = source.at([n, first, *position]), weight.at([first, channel, *tap])
            return apply("mul", *(apply("branch", exists, factor, 0) for factor in factors))

        return over("sum", [inputs, *taps], term)

    split = [size for count, w in zip(places, windows) for size in (count, ix.index(w.stride))]
    phases = grouped(x.dims[0], groups, outputs, split, formula)

    def interleaved(point: Point) -> Scalar:
        parts = (ix.divide(i + w.before, ix.index(w.stride)) for i, w in zip(point[2:], windows))
        return phases.at([*point[:2], *(i for part in parts for i in part)])

    return define("conv_transpose", [*phases.dims[:2], *extents], interleaved)


def _conv(rank: int) -> Callable[..., Any]:
    def conv(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        """Convolution with a weight of `[outputs, channels / groups, *kernel]`."""
        filters = tensor(weight)

        def images(x: Tensor) -> Tensor:
            windows = windows_of(x, kernel_of(filters, x), stride, padding, dilation)
            return add_bias(convolve(x, filters, windows, groups), bias)

        return batched(x, rank, images)

    return conv


def _conv_transpose(rank: int) -> Callable[..., Any]:
    def conv_transpose(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        """The transpose of a convolution, with a weight of `[channels, outputs / groups, *kernel]`."""
        if isinstance(padding, str):
            raise InvalidValue(f"the padding of a transposed convolution must be widths, not {padding!r}")
        filters, extra = tensor(weight), per_axis(output_padding, rank, "output_padding", 0)

        def images(x: Tensor) -> Tensor:
            windows = windows_of(x, kernel_of(filters, x), stride, padding, dilation)
            extents = [spread(w, n) + more for w, n, more in zip(windows, x.dims[2:], extra)]
            return add_bias(convolve_transposed(x, filters, windows, extents, groups), bias)

        return batched(x, rank, images)

    return conv_transpose


conv1d, conv2d, conv3d = for_each_rank("conv", _conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank("conv_transpose", _conv_transpose)
