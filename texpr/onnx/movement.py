"""Converters for constants, shapes and operators that move elements. On sizes they are evaluated now."""

from typing import Any

import numpy as np
import onnx

from texpr import ops
from texpr.dsl import shapes, trace
from texpr.dsl.tensor import tensor
from texpr.errors import InvalidValue, OutOfRange, Unsupported
from texpr.ir import index as ix
from texpr.ir.index import Index
from texpr.onnx.node import Node, converts
from texpr.onnx.values import Known, Value, as_tensor, element_type, integers, is_sizes, known, shape_of, sizes

_ENDLESS = 1 << 62  # exporters write "to the end" as a huge bound


def constant_of(proto: onnx.TensorProto, name: str) -> Known:
    element_type(proto.data_type)
    return known(onnx.numpy_helper.to_array(proto), name=name)


@converts("Constant")
def _constant(node: Node) -> Value:
    for name, value in node.attributes.items():
        if name == "value":
            return constant_of(value, trace.stage_name("constant"))
        if name in ("value_float", "value_floats", "value_int", "value_ints"):
            return known(np.array(value, np.float32 if "float" in name else np.int64))
    raise Unsupported(f"a Constant given by {', '.join(node.attributes) or 'nothing'} is not supported")


@converts("Identity")
def _identity(node: Node) -> Value:
    return node.value(0)


@converts("Shape")
def _shape(node: Node) -> Value:
    return known(np.array(shape_of(node.value(0))[node.attribute("start", 0) : node.attribute("end", None)], object))


def _reshaped(x: Value, shape: list[Index]) -> Value:
    if isinstance(x, Known) and all(size.const is not None for size in shape):
        new, _ = shapes.reshaped(shape_of(x), shape)
        return known(x.array.reshape([ix.evaluate(size, {}) for size in new]), x.dtype, x.name)
    return as_tensor(x).reshape(shape)


@converts("Reshape")
def _reshape(node: Node) -> Value:
    old, new = shape_of(node.value(0)), sizes(node.value(1), "shape")
    if not node.attribute("allowzero", 0):
        if any(size is ix.ZERO for size in new[len(old) :]):
            raise InvalidValue(f"the shape {shapes.show(new)} copies an axis that {shapes.show(old)} lacks")
        new = [old[axis] if size is ix.ZERO else size for axis, size in enumerate(new)]
    return _reshaped(node.value(0), new)


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Value:
    x, axes = node.value(0), node.axes() or []
    if isinstance(x, Known):
        numbers = shapes.axis_numbers(axes, x.array.ndim + len(axes))
        return known(np.expand_dims(x.array, tuple(numbers)), x.dtype, x.name)
    result: Value = ops.expand_dims(x, axes)
    return result


@converts("Squeeze")
def _squeeze(node: Node) -> Value:
    x, axes = node.value(0), node.axes()
    squeezed = ops.squeeze(node.tensor(0), axes)
    return _reshaped(x, list(squeezed.dims)) if isinstance(x, Known) else tensor(squeezed)


@converts("Transpose")
def _transpose(node: Node) -> Value:
    return node.tensor(0).transpose(node.attribute("perm", ()))


@converts("Concat")
def _concat(node: Node) -> Value:
    parts = [node.value(position) for position in range(max(len(node.inputs), 1))]
    arrays = [part.array for part in parts if isinstance(part, Known) and is_sizes(part) and part.array.ndim == 1]
    if len(arrays) == len(parts):
        return known(
            np.concatenate(arrays, shapes.axis_number(node.attribute("axis"), 1), dtype=object), parts[0].dtype
        )
    result: Value = ops.concatenate([node.tensor(position) for position in range(len(parts))], node.attribute("axis"))
    return result


@converts("Gather")
def _gather(node: Node) -> Value:
    x, indices = node.value(0), node.value(1)
    axis = shapes.axis_number(node.attribute("axis", 0), len(shape_of(x)))
    if isinstance(x, Known) and is_sizes(x) and isinstance(indices, Known) and not indices.is_symbolic:
        if np.any((indices.array < -x.array.shape[axis]) | (indices.array >= x.array.shape[axis])):
            raise OutOfRange(f"the indices {indices.array.tolist()} are out of range for size {x.array.shape[axis]}")
        return known(np.array(np.take(x.array, indices.array, axis), object), x.dtype)
    single = isinstance(indices, Known) and not indices.is_symbolic and not indices.array.ndim
    return tensor(ops.take(node.tensor(0), integers(indices, "index")[0] if single else node.tensor(1), axis))


def _slice(start: Index, end: Index, step: int, extent: Index) -> slice:
    def bound(x: Index, is_start: bool) -> Any:
        if x.const is not None and abs(x.const) >= _ENDLESS:
            inside = (x.const < 0) == ((step > 0) == is_start)
            return None if inside else (extent if x.const > 0 else 0)
        # Unlike Python, ONNX clamps the start of a backward slice to the first element.
        if is_start and step < 0 and x.const is not None and x.const < 0:
            return ix.maximum(extent + x, 0).const if extent.const is not None else ix.maximum(extent + x, 0)
        return x if x.const is None else x.const

    return slice(bound(start, True), bound(end, False), step)


@converts("Slice")
def _slices(node: Node) -> Value:
    x, shape = node.value(0), shape_of(node.value(0))
    if node.opset < 10:
        starts, ends = ([ix.index(n) for n in node.attribute(name)] for name in ("starts", "ends"))
        axes, steps = node.attribute("axes", None), None
    else:
        starts, ends = sizes(node.value(1), "starts"), sizes(node.value(2), "ends")
        axes, steps = (
            None if (v := node.optional(n)) is None else integers(v, w) for n, w in ((3, "axes"), (4, "steps"))
        )
    axes, steps = shapes.axis_numbers(axes or list(range(len(starts))), len(shape)), steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise InvalidValue("its starts, ends, axes and steps must have one length, and no step may be 0")
    key = [slice(None)] * len(shape)
    for start, end, axis, step in zip(starts, ends, axes, steps):
        key[axis] = _slice(start, end, step, shape[axis])
    if isinstance(x, Known) and is_sizes(x) and all(bound.const is not None for bound in starts + ends):
        parts = [shapes.sliced(part, extent) for part, extent in zip(key, shape)]
        picks = [ix.evaluate(start, {}) + step * np.arange(ix.evaluate(count, {})) for start, step, count in parts]
        return known(x.array[np.ix_(*picks)], x.dtype)
    return tensor(node.tensor(0)[(*key, ...)])
