"""Converters for convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from texpr.dsl import build, shapes, trace
from texpr.dsl import functions as fn
from texpr.dsl.scalar import apply, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidValue, Unsupported
from texpr.ir import index as ix
from texpr.ir.index import IndexLike
from texpr.onnx.node import Node, converts
from texpr.ops import convolution, pooling
from texpr.ops.movement import inside
from texpr.ops.windows import Window, all_of, over, per_axis

_AUTO_PADS = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": True, "SAME_LOWER": False}


def _explicit(node: Node, taps: Sequence[IndexLike]) -> list[Window]:
    rank = len(taps)
    strides, dilations = (per_axis(node.attribute(name, None) or 1, rank, name) for name in ("strides", "dilations"))
    pads = [*map(ix.index, per_axis(node.attribute("pads", None) or 0, 2 * rank, "pads", 0))]
    is_valid = node.attribute("auto_pad", "") == "VALID"
    ceil = bool(node.attribute("ceil_mode", 0)) and not is_valid
    pads = [ix.ZERO] * 2 * rank if is_valid else pads
    return [Window(ix.index(taps[a]), strides[a], dilations[a], pads[a], pads[rank + a], ceil) for a in range(rank)]


def windows_of(node: Node, x: Tensor, taps: Sequence[IndexLike]) -> list[Window]:
    windows, upper = _explicit(node, taps), node.choice("auto_pad", "NOTSET", _AUTO_PADS)
    if len(windows) != x.ndim - 2:
        raise InvalidValue(f"{x!r} must have a batch axis, a channel axis and {len(windows)} more")
    return windows if upper is None else [w.same(n, upper) for w, n in zip(windows, x.dims[2:])]


def convolved(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    windows = windows_of(node, x, convolution.kernel_of(weight, x))
    return convolution.convolve(x, weight, windows, node.attribute("group", 1))


@converts("Conv")
def _conv(node: Node) -> Any:
    return convolution.add_bias(convolved(node, node.tensor(0), node.tensor(1)), node.optional(2))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> Any:
    x, weight, upper = node.tensor(0), node.tensor(1), node.choice("auto_pad", "NOTSET", _AUTO_PADS)
    windows = _explicit(node, convolution.kernel_of(weight, x))
    extra = per_axis(node.attribute("output_padding", None) or 0, len(windows), "output_padding", 0)
    wanted = [*map(ix.index, node.attribute("output_shape", ()))][-len(windows) :]
    if not wanted and upper is None:
        wanted = [convolution.spread(w, n) + more for w, n, more in zip(windows, x.dims[2:], extra)]
    else:
        wanted = wanted or [n * w.stride for w, n in zip(windows, x.dims[2:])]
        for axis, (w, n, more, size) in enumerate(zip(windows, x.dims[2:], extra, wanted)):
            total = ix.maximum((n - 1) * w.stride + w.span + more - size, 0)
            windows[axis] = replace(w, before=(total if upper else total + 1) // 2)
    y = convolution.convolve_transposed(x, weight, windows, wanted, node.attribute("group", 1))
    return convolution.add_bias(y, node.optional(2))


@converts("MaxPool")
def _max_pool(node: Node) -> Any:
    x, by_column = node.tensor(0), node.attribute("storage_order", 0)
    windows = windows_of(node, x, node.attribute("kernel_shape"))
    top = pooling.pool("max", x, windows)
    if not node.wants(1):
        return top
    within, extents = pooling.positions(x, top, windows), x.dims[2:]

    def index(p: Point) -> Any:
        at = within.at(p)
        if by_column:
            parts = (at // ix.product(extents[a + 1 :]) % n * ix.product(extents[:a]) for a, n in enumerate(extents))
            at = scalar(sum(parts))
        return at + (p[0] * x.dims[1] + p[1]) * ix.product(extents)

    return top, define("indices", top.dims, index)


@converts("AveragePool")
def _average_pool(node: Node) -> Any:
    x = node.tensor(0)
    windows = windows_of(node, x, node.attribute("kernel_shape"))
    count_padding = bool(node.attribute("count_include_pad", 0))
    if count_padding and any(w.ceil and w.dilation > 1 and w.stride > 1 for w in windows):
        raise Unsupported("onnx and onnxruntime disagree on dilations with both ceil_mode and count_include_pad")
    return pooling.average(x, windows, count_padding)


@converts("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Any:
    x, p = node.tensor(0), node.attribute("p", 2)
    if node.op_type == "GlobalLpPool":
        return build.sum(fn.abs(x) ** p, tuple(range(2, x.ndim)), True) ** (1 / p)
    return pooling.pool("sum", fn.abs(x) ** p, windows_of(node, x, node.attribute("kernel_shape"))) ** (1 / p)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Any:
    x = node.tensor(0)
    return (build.max if "Max" in node.op_type else build.mean)(x, tuple(range(2, x.ndim)), True)


@converts("Col2Im")
def _columns_to_image(node: Node) -> Any:
    x = node.tensor(0)
    extents, taps = ([shapes.extent_of(n, "a size") for n in node.sizes(k, "shape")] for k in (1, 2))
    windows = _explicit(node, taps)
    counts = [w.count(n) for w, n in zip(windows, extents)]
    trace.require_equal(x.dims[2], ix.product(counts), f"{x!r} must have a column for each place of the block")
    blocks = x.reshape(x.dims[0], x.dims[1] // ix.product(taps), *taps, *counts)

    def element(p: Point) -> Any:
        def term(k: Point) -> Any:
            offsets = [i + w.before - tap * w.dilation for i, w, tap in zip(p[2:], windows, k)]
            places = [offset // w.stride for offset, w in zip(offsets, windows)]
            meets = all_of([apply("eq", offset % w.stride, 0) for offset, w in zip(offsets, windows)])
            return apply("branch", meets & inside(places, counts), blocks.at([*p[:2], *k, *places]), 0)

        return over("sum", taps, term)

    return define("image", [*blocks.dims[:2], *extents], element)
