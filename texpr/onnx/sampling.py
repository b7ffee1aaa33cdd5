"""Converters that interpolate an image at coordinates from data."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from texpr.dsl import functions as fn
from texpr.dsl import trace
from texpr.dsl.scalar import Scalar, apply, scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import I32
from texpr.ir.index import Index
from texpr.onnx.layers import typed
from texpr.onnx.node import Node, converts
from texpr.onnx.windows import windows_of
from texpr.ops import convolution
from texpr.ops.resize import Filter
from texpr.ops.sorting import clamped
from texpr.ops.windows import Window, all_of, over

Taps = list[tuple[Any, Any]]  # whole coordinates as floats, and their weights


def _taps(at: Scalar, kind: Filter | None) -> Taps:
    if kind is None:
        return [(fn.round(at), 1)]
    low = fn.floor(at)
    return [(low + k, kind.weight(at - low - k)) for k in range(1 - kind.radius, 1 + kind.radius)]


def _weighted(x: Tensor, lead: Point, taps: Sequence[Taps]) -> list[Any]:
    """Each tap's share. Outside the image it is 0."""
    shares = []
    for extent in x.dims[2:]:
        trace.require(ex.compare("lt", 0, extent), f"{x!r} has no pixels to sample")
    for chosen in itertools.product(*taps):
        edges = [(at, extent) for (at, _), extent in zip(chosen, x.dims[2:])]
        is_inside = all_of([(at >= 0) & (at < extent) for at, extent in edges])
        value = x.at([*lead, *(clamped(at.astype(I32), extent) for at, extent in edges)])
        shares.append(math.prod([weight for _, weight in chosen], start=apply("select", is_inside, value, 0)))
    return shares


def _reflected(at: Scalar, low: Any, high: Any) -> Any:
    span = high - low
    return apply("select", span > 0, high - fn.abs(fn.abs(at - low) % (2 * span) - span), 0)


@converts("GridSample")
def _grid_sample(node: Node) -> Any:
    x, grid, corners = node.tensor(0), node.tensor(1), node.attribute("align_corners", 0)
    kinds = {
        "nearest": None,
        "linear": Filter(),
        "bilinear": Filter(),
        "cubic": Filter(-0.75),
        "bicubic": Filter(-0.75),
    }
    kind, margin = node.choice("mode", "linear", kinds), 0.0 if corners else 0.5
    edges: dict[str, Callable[[Any, Any], Any]] = {
        "zeros": lambda at, last: at,
        "border": lambda at, last: fn.clip(at, 0, last),
        "reflection": lambda at, last: fn.clip(_reflected(at, -margin, last + margin), 0, last),
    }
    edge = node.choice("padding_mode", "zeros", edges)
    if grid.ndim != x.ndim or x.ndim < 3:
        raise InvalidValue(f"{x!r} and its grid {grid!r} must have one rank, of at least 3")

    def along(p: Point, axis: int) -> Taps:
        last = scalar(x.dims[axis] - 1).astype(grid.dtype.computed)
        unit = grid.at([p[0], *p[2:], ix.index(x.ndim - 1 - axis)])
        at = (unit + 1) / 2 * last if corners else ((unit + 1) * (last + 1) - 1) / 2
        if kind is not None and kind.cubic:
            return [(edge(tap, last), weight) for tap, weight in _taps(at, kind)]
        return _taps(edge(at, last), kind)

    def element(p: Point) -> Any:
        return sum(_weighted(x, p[:2], [along(p, axis) for axis in range(2, x.ndim)]))

    return typed(define("sample", [*x.dims[:2], *grid.dims[1:-1]], element), x)


def _images(node: Node) -> tuple[Tensor, Tensor]:
    x, boxes = node.tensor(0), node.tensor(1)
    if x.ndim != 4 or boxes.ndim != 2:
        raise InvalidValue(f"it takes images with four axes and a matrix of regions, not {x!r} and {boxes!r}")
    return x, boxes


@converts("RoiAlign")
def _roi_align(node: Node) -> Any:
    (x, boxes), images = _images(node), node.tensor(2)
    bins = [node.attribute(f"output_{side}", 1) for side in ("height", "width")]
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    shift = node.choice("coordinate_transformation_mode", default, {"half_pixel": 0.5, "output_half_pixel": 0.0})
    is_max, scale = node.choice("mode", "avg", {"avg": False, "max": True}), node.attribute("spatial_scale", 1.0)
    ratio = node.attribute("sampling_ratio", 0)

    def element(p: Point) -> Any:
        starts, ends = ([boxes.at([p[0], ix.index(n)]) * scale - shift for n in pair] for pair in ((1, 0), (3, 2)))
        steps = [(b - a if shift else fn.maximum(b - a, 1)) / count for a, b, count in zip(starts, ends, bins)]
        counts = [scalar(ratio) if ratio > 0 else fn.maximum(fn.ceil(step), 0).astype(I32) for step in steps]

        def along(axis: int, k: Index) -> Taps:
            last = scalar(x.dims[2 + axis] - 1)
            at = starts[axis] + steps[axis] * (scalar(p[2 + axis]) + (scalar(k) + 0.5) / counts[axis])
            is_near = (at >= -1) & (at <= last + 1)
            return [(tap, apply("select", is_near, weight, 0)) for tap, weight in _taps(fn.clip(at, 0, last), Filter())]

        def sample(k: Point) -> Any:
            lead = [size(images.at([p[0]]), "an image's index"), p[1]]
            first, *others = _weighted(x, lead, [along(axis, k[axis]) for axis in (0, 1)])
            for other in others:
                first = fn.maximum(first, other) if is_max else first + other
            return first

        total, count = (
            over("max" if is_max else "sum", [size(n, "a count") for n in counts], sample),
            counts[0] * counts[1],
        )
        return apply("select", count > 0, total if is_max else total / count, 0)

    return typed(define("align", [boxes.dims[0], x.dims[1], *map(ix.index, bins)], element), x)


@converts("MaxRoiPool")
def _roi_pool(node: Node) -> Any:
    (x, boxes), bins, scale = _images(node), node.attribute("pooled_shape"), node.attribute("spatial_scale", 1.0)

    def element(p: Point) -> Any:
        def corner(column: int) -> Any:
            at = boxes.at([p[0], ix.index(column)]) * scale
            return fn.trunc(at + fn.copysign(0.5, at))

        starts, lengths = [], []
        for axis, (low, high) in enumerate(((2, 4), (1, 3))):
            step, place = fn.maximum(corner(high) - corner(low) + 1, 1) / bins[axis], scalar(p[2 + axis])
            edges = (fn.floor(place * step), fn.ceil((place + 1) * step))
            first, end = (fn.clip(edge + corner(low), 0, x.dims[2 + axis]).astype(I32) for edge in edges)
            starts.append(size(first, "a start"))
            lengths.append(end - first)
        image = size(boxes.at([p[0], ix.ZERO]).astype(I32), "an image's index")
        extents = [size(length, "a length") for length in lengths]
        top = over("max", extents, lambda k: x.at([image, p[1], starts[0] + k[0], starts[1] + k[1]]))
        return apply("select", (lengths[0] > 0) & (lengths[1] > 0), top, 0)

    return define("roi_pool", [boxes.dims[0], x.dims[1], *map(ix.index, bins)], element)


@converts("DeformConv")
def _deform_conv(node: Node) -> Any:
    x, weight, offsets, mask = node.tensor(0), node.tensor(1), node.tensor(2), node.optional(4)
    kernel, rank = convolution.kernel_of(weight, x), x.ndim - 2
    windows, taps = windows_of(node, x, kernel), ix.product(kernel)
    places = [w.count(n) for w, n in zip(windows, x.dims[2:])]
    each = convolution.per_group(x.dims[1], node.attribute("offset_group", 1), x)

    def sample(p: Point) -> Any:
        channel, tap = ix.divide(p[1], taps)
        row, found = channel // each * taps + tap, []
        for axis, w in enumerate(windows):
            usual = w.at(p[2 + axis], tap // ix.product(kernel[axis + 1 :]) % w.taps) - w.before
            found.append(_taps(offsets.at([p[0], row * rank + axis, *p[2:]]) + usual, Filter()))
        value = sum(_weighted(x, [p[0], channel], found))
        return value if mask is None else value * mask.at([p[0], row, *p[2:]])

    samples = define("samples", [x.dims[0], x.dims[1] * taps, *places], sample)
    flat = weight.reshape(weight.dims[0], weight.dims[1] * taps, *[1] * rank)
    y = convolution.convolve(samples, flat, [Window(ix.ONE)] * rank, node.attribute("group", 1))
    return convolution.add_bias(y, node.optional(3))
