"""Converters for constants, shapes, and operators that move elements to places that no data decides."""

from typing import Any

import numpy as np

from texpr import ops
from texpr.dsl import shapes, trace
from texpr.dsl.scalar import Scalar, apply, scalar
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define
from texpr.errors import InvalidValue, OutOfRange, Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir import limits
from texpr.ir.dtypes import F64, I64
from texpr.ir.expr import Apply, Const, Expr, Load
from texpr.ir.index import Call, Index
from texpr.onnx.decisions import holds_when_large
from texpr.onnx.node import Node, converts
from texpr.onnx.sizes import condition_of, sizes_of
from texpr.onnx.values import as_tensor, element_type, known, known_sizes
from texpr.ops.movement import padded, pieces, window

_ENDLESS = (1 << 31) - 1  # exporters write "to the end" as a huge bound


@converts("Constant")
def _constant(node: Node) -> Any:
    for name in node.attributes:
        if name in ("value", "sparse_value"):
            return node.attribute(name)
        if name in ("value_float", "value_floats", "value_int", "value_ints"):
            return known(np.array(node.attribute(name), np.float32 if "float" in name else np.int64))
    raise Unsupported(f"a Constant given by {', '.join(node.attributes) or 'nothing'} is not supported")


def _shape_in(node: Node, position: int) -> list[Index]:
    return [shapes.extent_of(size, "a size") for size in node.sizes(position, "shape")]


@converts("ConstantOfShape")
def _filled(node: Node) -> Any:
    value = as_tensor(node.attribute("value", known(np.float32(0)))).reshape(())
    return define("filled", _shape_in(node, 0), lambda _: value.at([]))


@converts("EyeLike")
def _eye(node: Node) -> Any:
    x, code, k = node.value(0), node.attribute("dtype", None), node.attribute("k", 0)
    return define("eye", x.dims, lambda p: apply("eq", p[1] - p[0], k).astype(element_type(code) if code else x.dtype))


@converts("Range")
def _range(node: Node) -> Any:
    start, _, step = (x.reshape(()) for x in node.tensors())
    first, limit, delta = (node.expressions(n, what)[0] for n, what in enumerate(("start", "limit", "delta")))
    if any(ex.contains(e, Load) for e in (first, limit, delta)):
        return _range_from_data(node, first, limit, delta)
    if node.decisions.holds(ex.op("eq", *_widened(delta, ex.const(0, delta.dtype))), "delta", usual=False):
        raise InvalidValue("its delta is 0")
    if start.dtype.is_float:
        first, limit, delta = _widened(first, limit, delta)
        steps = ex.cast(ex.op("ceil", ex.op("div", ex.op("sub", limit, first), delta)), I64)
        (count,) = sizes_of([ex.op("max", steps, ex.const(0, I64))], node.decisions, "length")
        return define("range", [count], lambda p: start.at([]) + scalar(p[0]) * step.at([]))
    begin, end, stride = sizes_of([first, limit, delta], node.decisions, "length", signed=True)
    if any(abs(x.const or 0) > limits.ELEMENTS for x in (begin, end, stride)):  # a formula in them could overflow
        begin, end, stride = (ix.index(node.decisions.value(ex.value_of(x), "length")) for x in (begin, end, stride))
    sign = 1 if node.decisions.holds(ex.compare("lt", 0, stride), "delta", holds_when_large(stride)) else -1
    count = ix.maximum(ix.ceildiv((end - begin) * sign, stride * sign), 0, trace.current().facts)
    return define("range", [count], lambda p: (scalar(begin) + scalar(p[0]) * scalar(stride)).astype(start.dtype))


def _range_from_data(node: Node, *numbers: Expr) -> Tensor:
    first, limit, delta = (ex.cast(x, x.dtype.computed if x.dtype.is_float else I64) for x in numbers)
    distance = ex.op("sub", limit, first)
    if distance.dtype.is_float:
        steps = ex.op("ceil", ex.op("div", distance, delta))
    else:
        is_unit = delta is ex.const(1, I64)
        steps = distance if is_unit else ex.op("neg", ex.op("floordiv", ex.op("neg", distance), delta))
    count, dtype = node.size_of(steps, "length"), node.value(0).dtype
    return define("range", [count], lambda p: (Scalar(first) + scalar(p[0]) * Scalar(delta)).astype(dtype))


def _widened(*numbers: Expr) -> list[Expr]:
    return [ex.cast(number, F64 if number.dtype.is_float else I64) for number in numbers]


@converts("Identity")
def _identity(node: Node) -> Any:
    return [node.inputs[0]] if node.has(0) else node.value(0)


@converts("Shape")
def _shape(node: Node) -> Any:
    return known_sizes(node.value(0).dims[node.attribute("start", 0) : node.attribute("end", None)])


@converts("Size")
def _size(node: Node) -> Any:
    return known_sizes(ix.product(node.value(0).dims))


def _chosen(node: Node, size: Expr) -> Expr:
    """Decides a choice between a size and 0 or -1, since those two have meanings of their own in a Reshape."""
    while isinstance(size, Apply) and size.op in ("cast", "select"):
        if size.op == "cast":
            return ex.cast(_chosen(node, size.args[0]), size.dtype)
        condition, yes, no = size.args
        is_special = [isinstance(arm, Const) and arm.value <= 0 for arm in (yes, no)]
        if not any(is_special) or ex.contains(condition, Load):
            break
        holds = node.decisions.holds(condition_of(condition, node.decisions, "shape"), "shape", not is_special[0])
        size = yes if holds else no
    return size


@converts("Reshape")
def _reshape(node: Node) -> Any:
    x = node.tensor(0)
    new = sizes_of([_chosen(node, size) for size in node.expressions(1, "shape")], node.decisions, "shape")
    if not node.attribute("allowzero", 0):
        if any(size is ix.ZERO for size in new[x.ndim :]):
            raise InvalidValue(f"the shape {shapes.show(new)} copies an axis that {shapes.show(x.dims)} lacks")
        new = [x.dims[axis] if size is ix.ZERO else size for axis, size in enumerate(new)]
    return x.reshape(new)


@converts("Flatten")
def _flatten(node: Node) -> Any:
    x = node.tensor(0)
    axis = x.ndim if node.attribute("axis", 1) == x.ndim else node.axis(1)
    return x.reshape(ix.product(x.dims[:axis]), ix.product(x.dims[axis:]))


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Any:
    return ops.expand_dims(node.tensor(0), node.axes() or [])


@converts("Squeeze")
def _squeeze(node: Node) -> Any:
    x = node.tensor(0)

    def is_one(extent: Index) -> bool:
        return node.decisions.holds(ex.compare("eq", extent, 1), "rank", usual=trace.proves(1 - extent))

    return ops.squeeze(x, node.axes() or [axis for axis, extent in enumerate(x.dims) if is_one(extent)])


@converts("Transpose")
def _transpose(node: Node) -> Any:
    return node.tensor(0).transpose(node.attribute("perm", ()))


@converts("Expand")
def _expand(node: Node) -> Any:
    x = node.tensor(0)
    full = shapes.broadcast([x.dims, tuple(_shape_in(node, 1))])
    return x if full == x.dims else define("expand", full, lambda point: x.broadcast_at(point, full))


@converts("Tile")
def _tile(node: Node) -> Any:
    return ops.tile(node.tensor(0), node.sizes(1, "repeats"))


@converts("Concat")
def _concat(node: Node) -> Any:
    parts = node.tensors()
    # Exporters stand [0] in for an empty past of any rank.
    parts = [part for part in parts if part.dims != (ix.ZERO,)] or parts
    return ops.concatenate(parts, node.attribute("axis"))


@converts("Split")
def _split(node: Node) -> Any:
    x, axis, count = node.tensor(0), node.axis(0), node.attribute("num_outputs", len(node.outputs))
    lengths = node.sizes(1, "sizes") if node.has(1) else [*map(ix.index, node.attribute("split", ()))]
    if not lengths:
        each = ix.ceildiv(x.dims[axis], count)
        lengths = [each] * (count - 1) + [x.dims[axis] - each * (count - 1)]
    return pieces(x, axis, lengths)


def _slice(start: Index, end: Index, step: int, extent: Index) -> slice:
    def bound(x: Index, is_start: bool) -> Any:
        if x.const is not None and abs(x.const) >= _ENDLESS:
            inside = (x.const < 0) == ((step > 0) == is_start)
            return None if inside else (extent if x.const > 0 else 0)
        # Unlike Python, ONNX clamps the start of a backward slice to the first element.
        return ix.maximum(shapes.from_start(x, extent), 0) if is_start and step < 0 and not trace.proves(x) else x

    return slice(bound(start, True), bound(end, False), step)


def _bounds(node: Node, position: int, what: str) -> list[Index]:
    """A negative bound is unusual where it follows from the dims, but nothing is known of one from data."""
    return [node.size_of(item, what, signed=ex.contains(item, Load)) for item in node.expressions(position, what)]


@converts("Slice")
def _slices(node: Node) -> Any:
    x = node.tensor(0)
    if node.opset < 10:
        starts, ends = ([ix.index(n) for n in node.attribute(name)] for name in ("starts", "ends"))
    else:
        starts, ends = _bounds(node, 1, "starts"), _bounds(node, 2, "ends")
    axes = shapes.axis_numbers(node.axes(3) or list(range(len(starts))), x.ndim)
    steps = node.integers(4, "steps") if node.has(4) else [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise InvalidValue("its starts, ends, axes and steps must have one length, and no step may be 0")
    key, loops = [slice(None)] * x.ndim, trace.current().steps
    for start, end, axis, step in zip(starts, ends, axes, steps):
        if step == 1 and end - start is ix.ONE and trace.proves(start) and not start.free.isdisjoint(loops):
            # Otherwise the one row that a step takes could be empty, and every later size would change with the step.
            trace.require(ex.compare("lt", start, x.dims[axis]), f"a step of the loop slices beyond {x!r}", OutOfRange)
        key[axis] = _slice(start, end, step, x.dims[axis])
    return x[(*key, ...)]


def _congruent(x: Index, modulus: Index) -> Index:
    """Returns a size with the same remainder as `x`, in which each `a % modulus` has become `a`."""

    def opened(atom: ix.Atom) -> ix.IndexLike:
        if isinstance(atom, Call) and atom.op == "%" and atom.b is modulus:
            return _congruent(atom.a, modulus)
        return atom

    return ix.total(ix.product([coefficient, *map(opened, monomial)]) for monomial, coefficient in x.terms)


def _padded_extent(extent: Index, width: Index) -> Index:
    """Returns `extent + width`. A size padded to a multiple is written as one, so that it divides into windows."""
    for atom in width.atoms():
        if isinstance(atom, Call) and atom.op == "%" and _congruent(extent + width, atom.b) % atom.b is ix.ZERO:
            for least in (0, 1):
                if ix.in_range(width - least, atom.b, trace.current().facts):
                    return ix.round_up(extent + least, atom.b)
    return extent + width


@converts("Pad")
def _pad(node: Node) -> Any:
    x, mode = node.tensor(0), node.attribute("mode", "constant")
    widths = [*map(ix.index, node.attribute("pads"))] if node.opset < 11 else node.sizes(1, "pads", signed=True)
    axes = shapes.axis_numbers(node.axes(3), x.ndim)
    if len(widths) != 2 * len(axes):
        raise InvalidValue(f"it has {len(widths)} pads for {len(axes)} axes")
    pairs = [(ix.ZERO, ix.ZERO)] * x.ndim
    for axis, pair in zip(axes, zip(widths, widths[len(axes) :])):
        pairs[axis] = pair
    shape = [_padded_extent(extent, before + after) for extent, (before, after) in zip(x.dims, pairs)]
    if mode == "constant":
        fill = node.tensor(2).reshape(()).at([]) if node.has(2) else scalar(node.attribute("value", 0)).astype(x.dtype)
        return padded(x, [before for before, _ in pairs], [shapes.extent_of(n, "a size") for n in shape], fill)
    for axis, pair in enumerate(pairs):  # a negative width cuts first
        before, after = (ix.maximum(-width, 0) for width in pair)
        x = window(x, axis, before, shapes.extent_of(x.dims[axis] - before - after, "a size"))
    befores = [ix.maximum(before, 0) for before, _ in pairs]
    return ops.pad(x, [[before, new - old - before] for before, old, new in zip(befores, x.dims, shape)], mode)


@converts("Trilu")
def _triangle(node: Node) -> Any:
    return (ops.triu if node.attribute("upper", 1) else ops.tril)(node.tensor(0), node.single(1) if node.has(1) else 0)


def _image(node: Node) -> tuple[Tensor, int, bool]:
    x, block = node.tensor(0), node.attribute("blocksize")
    if x.ndim != 4 or block < 1:
        raise InvalidValue(f"{x!r} must have four axes, and the block size must be positive")
    return x, block, node.choice("mode", "DCR", {"DCR": True, "CRD": False})


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Any:
    x, block, depth_first = _image(node)
    batch, depth, height, width = x.dims
    trace.require_equal(depth % block**2, ix.ZERO, f"the channels of {x!r} do not fill whole blocks")
    channels = depth // block**2

    def element(p: Point) -> Any:
        place = p[2] % block * block + p[3] % block
        return x.at(
            [p[0], place * channels + p[1] if depth_first else p[1] * block**2 + place, p[2] // block, p[3] // block]
        )

    return define("depth_to_space", [batch, channels, height * block, width * block], element)


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Any:
    x, block, depth_first = _image(node)
    batch, channels, height, width = x.dims
    for extent in (height, width):
        trace.require(ex.compare("eq", extent % block, 0), f"{x!r} does not divide into blocks of {block}")

    def element(p: Point) -> Any:
        place, channel = ix.divide(p[1], channels) if depth_first else ix.divide(p[1], ix.index(block**2))[::-1]
        return x.at([p[0], channel, p[2] * block + place // block, p[3] * block + place % block])

    return define("space_to_depth", [batch, channels * block**2, height // block, width // block], element)
