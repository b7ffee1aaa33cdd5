"""Converters for sequences and optionals, which exist only while a model is imported."""

from typing import Any

from texpr import ops
from texpr.dsl import shapes, trace
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidType, InvalidValue, Unsupported
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.onnx.node import Node, converts
from texpr.onnx.values import Known, TensorList, as_tensor, known, known_sizes
from texpr.ops.movement import pieces, window

_MOST_LISTED = 256  # parts of a split. More than these stay in one tensor


def _sequence(node: Node, may_be_open: bool = False) -> TensorList:
    if not isinstance(found := node.inputs[0] if node.inputs else None, TensorList):
        raise InvalidType("its first input must be a sequence")
    if found.is_open and not may_be_open:
        raise Unsupported("a loop whose number of steps is not fixed can only append to a sequence that it carries")
    return found


def _position(node: Node, position: int, sequence: TensorList, spare: int = 0) -> int:
    """Returns a fixed place in a sequence of a fixed length. It may be `spare` places beyond the last."""
    if sequence.stack is not None:
        raise Unsupported("the sequence's length must be fixed")
    at, length = int(node.number(position, "position")), len(sequence.items)
    if not -length <= at < length + spare:
        raise InvalidValue(f"the position {at} is out of range for a sequence of {length}")
    return at + length * (at < 0)


@converts("SequenceEmpty", "SequenceConstruct")
def _construct(node: Node) -> Any:
    node.attribute("dtype", None)
    return TensorList(tuple(map(node.value, range(len(node.inputs)))))


@converts("SequenceInsert")
def _insert(node: Node) -> Any:
    sequence, item = _sequence(node, may_be_open=not node.has(2)), node.value(1)
    if sequence.stack is not None and not node.has(2):
        return sequence.with_stack(tensor(as_tensor(item)[None]))
    at = _position(node, 2, sequence, spare=1) if node.has(2) else len(sequence.items)
    return TensorList((*sequence.items[:at], item, *sequence.items[at:]), is_open=sequence.is_open)


@converts("SequenceErase")
def _erase(node: Node) -> Any:
    sequence = _sequence(node)
    if sequence.stack is not None or not sequence.items:
        raise Unsupported("the sequence must have a fixed length above 0")
    at = _position(node, 1, sequence) if node.has(1) else len(sequence.items) - 1
    return TensorList((*sequence.items[:at], *sequence.items[at + 1 :]))


@converts("SequenceAt")
def _at(node: Node) -> Any:
    sequence, position = _sequence(node), node.value(1)
    if sequence.stack is None and isinstance(position, Known) and not position.is_symbolic:
        return sequence.items[_position(node, 1, sequence)]
    at = node.sizes(1, "position")[0] if isinstance(position, Known) else node.tensor(1).reshape(())
    return tensor(ops.take(sequence.stacked(), at, 0))


@converts("SequenceLength")
def _length(node: Node) -> Any:
    sequence = _sequence(node)
    return known_sizes(len(sequence.items) + (ix.ZERO if sequence.stack is None else sequence.stack.dims[0]))


@converts("ConcatFromSequence")
def _concatenate(node: Node) -> Any:
    sequence, axis, is_new = _sequence(node), node.attribute("axis"), node.attribute("new_axis", 0)
    parts = list(map(as_tensor, sequence.items))
    if sequence.stack is None:
        return (ops.stack if is_new else ops.concatenate)(parts, axis)
    stack = sequence.stacked() if is_new else sequence.stack
    axis = shapes.axis_number(axis, stack.ndim - (not is_new))
    turned = stack.transpose([*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)])
    if is_new:
        return turned
    sizes = turned.dims
    return ops.concatenate(
        [*parts, turned.reshape(*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])], axis
    )


@converts("SplitToSequence")
def _split(node: Node) -> Any:
    x, axis, keeps = node.tensor(0), node.axis(0), node.attribute("keepdims", 1) or node.has(1)
    length = x.dims[axis]
    if node.has(1) and node.value(1).dims:
        return TensorList(tuple(pieces(x, axis, node.sizes(1, "sizes"))))
    each = int(node.number(1, "size")) if node.has(1) else 1
    if each < 1:
        raise InvalidValue(f"its parts have the size {each}")

    def part(p: shapes.Point) -> Any:
        return x.at([*p[1 : axis + 1], p[0] * each + (p[axis + 1] if keeps else 0), *p[axis + 1 + bool(keeps) :]])

    if length.const is not None and (length.const <= _MOST_LISTED * each or length.const % each):
        starts = range(0, length.const, each)
        parts: list[Tensor] = [window(x, axis, ix.index(at), ix.index(min(each, length.const - at))) for at in starts]
        return TensorList(tuple(parts if keeps else (ops.squeeze(y, axis) for y in parts)))
    trace.require(ex.compare("eq", length % each, 0), "the parts of an axis of a symbolic size must be equal")
    shape = [length // each, *x.dims[:axis], *[ix.index(each)] * bool(keeps), *x.dims[axis + 1 :]]
    return TensorList((), define("parts", shape, part))


@converts("Optional", "OptionalGetElement")
def _optional(node: Node) -> Any:
    """An optional is its element, or a missing input."""
    node.attribute("type", None)
    if node.op_type == "OptionalGetElement" and not node.has(0):
        raise InvalidValue("the optional is empty")
    return [node.inputs[0] if node.inputs else None]


@converts("OptionalHasElement")
def _has_element(node: Node) -> Any:
    return known(node.has(0))
