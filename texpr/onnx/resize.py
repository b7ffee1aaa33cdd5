"""Converters for Resize and Upsample."""

import math
from fractions import Fraction
from typing import Any

from texpr.dsl import shapes
from texpr.dsl.scalar import apply
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidValue
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.dtypes import F32, I64
from texpr.ir.expr import Const, Expr
from texpr.ir.index import Index
from texpr.onnx.node import Node, converts
from texpr.onnx.sizes import Ratio, ratio_of, sizes_of
from texpr.ops import resize
from texpr.ops.resize import Filter, Scaling, Source


def _symmetric(s: Scaling, i: Index) -> tuple[Index, Index]:
    return s.old * s.up + (2 * i + 1 - s.new) * s.down - s.up, 2 * s.up


def _half_pixel_unless_single(s: Scaling, i: Index) -> tuple[Index, Index]:
    top, bottom = resize.half_pixel(s, i)
    return top * ix.minimum(s.new - 1, 1), bottom


def _cropped(start: Fraction, end: Fraction) -> Source:
    scale = math.lcm(start.denominator, end.denominator)
    low, high = int(start * scale), int(end * scale)

    def source(s: Scaling, i: Index) -> tuple[Index, Index]:
        steps, single = ix.maximum(s.new - 1, 1), 1 - ix.minimum(s.new - 1, 1)
        return (s.old - 1) * (2 * low * steps + (2 * i + single) * (high - low)), 2 * scale * steps

    return source


_SOURCES: dict[str, Source | None] = {
    "half_pixel": resize.half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": _half_pixel_unless_single,
    "align_corners": resize.corners,
    "asymmetric": resize.asymmetric,
    "tf_half_pixel_for_nn": lambda s, i: ((2 * i + 1) * s.down, 2 * s.up),
    "tf_crop_and_resize": None,
}


def _keeping_aspect(node: Node, olds: list[Index], news: list[Index]) -> list[Scaling]:
    pick = node.choice("keep_aspect_ratio_policy", "stretch", {"stretch": None, "not_larger": min, "not_smaller": max})
    if pick is None:
        return [Scaling.to(old, new) for old, new in zip(olds, news)]

    def fixed(size: Index) -> int:
        return node.decisions.value(ex.value_of(size), "aspect ratio")

    ratio = pick(Fraction(fixed(new), fixed(old) or 1) for old, new in zip(olds, news))
    up, down = ix.index(ratio.numerator), ix.index(ratio.denominator)
    return [Scaling(old, (2 * old * up + down) // (2 * down), up, down) for old in olds]


def _scaled(node: Node, old: Index, scale: Expr) -> Scaling:
    """The new size is the product in f32, rounded down, which may be one less than the scale's ratio gives."""
    ratio = None if isinstance(scale, Const) else ratio_of(scale, node.decisions, "scale")
    if ratio is None or not node.decisions.holds(ex.compare("lt", 0, ratio.top), "scale", usual=True):
        value = scale.value if isinstance(scale, Const) else float(node.decisions.ask(scale, "scale"))
        scaling, scale = Scaling.by(old, value), ex.const(value, F32)
        if resize.fraction(value) == value:
            return scaling
        ratio = Ratio(scaling.up, scaling.down)
    product = ex.op("mul", ex.cast(scale, F32), ex.cast(ex.value_of(old), F32))
    (new,) = sizes_of([ex.cast(product, I64)], node.decisions, "size")
    return Scaling(old, new, *ratio)


def _scalings(node: Node, olds: list[Index]) -> list[Scaling]:
    if node.has(3) and node.value(3).dims != (ix.ZERO,):
        news = [shapes.extent_of(size, "a size") for size in node.sizes(3, "sizes")]
        found, count = _keeping_aspect(node, olds, news), len(news)
    else:
        node.attribute("keep_aspect_ratio_policy", None)
        if node.opset < 9:
            scales: list[Expr] = [ex.const(scale, F32) for scale in node.attribute("scales")]
        else:
            scales = node.expressions(1 + (node.opset > 10), "scales")
        found, count = [_scaled(node, old, scale) for old, scale in zip(olds, scales)], len(scales)
    if count != len(olds):
        raise InvalidValue(f"it has {count} scales or sizes for {len(olds)} axes")
    return found


def _extrapolated(y: Tensor, axis: int, scaling: Scaling, source: Source, fill: float) -> Tensor:
    def element(p: shapes.Point) -> Any:
        top, bottom = source(scaling, p[axis])
        return apply("select", apply("le", 0, top) & apply("le", top, (scaling.old - 1) * bottom), y.at(p), fill)

    return define("crop", y.dims, element)


@converts("Resize", "Upsample")
def _resize(node: Node) -> Any:
    x, is_old = node.tensor(0), node.opset < 11
    axes = shapes.axis_numbers(node.attribute("axes", None), x.ndim)
    given = node.choice("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel", _SOURCES)
    rounding = node.choice("nearest_mode", "round_prefer_floor", {name: name for name in resize.ROUNDINGS})
    cubic, fill = node.attribute("cubic_coeff_a", -0.75), node.attribute("extrapolation_value", 0.0)
    mode = node.choice(
        "mode", "nearest", {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}
    )
    antialias, exclude = (bool(node.attribute(name, 0)) for name in ("antialias", "exclude_outside"))
    box = [resize.fraction(float(edge)) for edge in node.array(1, "region").flat] if given is None else []
    if given is None and len(box) != 2 * len(axes):
        raise InvalidValue(f"its region must have a start and an end for each of {len(axes)} axes")
    y, crops = x, []
    for number, (axis, scaling) in enumerate(zip(axes, _scalings(node, [x.dims[axis] for axis in axes]))):
        source = given or _cropped(*box[number :: len(axes)])
        if scaling.is_identity and (given or box[number :: len(axes)] == [0, 1]):
            continue
        if mode == "nearest":
            old_rounding = "floor" if ix.nonneg(scaling.up - scaling.down) else "ceil"
            y = resize.nearest(y, axis, scaling, source, old_rounding if is_old else rounding)
        else:
            y = resize.filtered(
                y, axis, scaling, source, Filter(cubic if mode == "cubic" else None, antialias, exclude)
            )
        crops += [] if given else [(axis, scaling, source)]
    for crop in crops:
        y = _extrapolated(y, *crop, fill)
    return resize.in_type_of(x, y)
