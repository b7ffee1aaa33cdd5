"""Converters for operators that sort, or whose results have a size that the data decides."""

from typing import Any

from texpr import ops
from texpr.dsl import trace
from texpr.dsl.tensor import define
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I64
from texpr.onnx.node import Node, converts
from texpr.ops.selection import distinct, marked, suppressed

_ENDLESS = (1 << 31) - 1


@converts("TopK")
def _top(node: Node) -> Any:
    count = ix.index(node.attribute("k")) if node.opset < 10 else node.sizes(1, "k")[0]
    return ops.topk(node.tensor(0), count, node.axis(-1), bool(node.attribute("largest", 1)))


@converts("NonZero")
def _nonzero(node: Node) -> Any:
    """Exporters write one for each use of a mask. Their results must have the same dim, not merely an equal one."""
    x = node.tensor(0)
    if not x.ndim:
        return define("nonzero", [ix.ZERO, *marked(x.astype(BOOL).reshape(1)).dims], lambda _: 0).astype(I64)
    return trace.remembered(("nonzero", x.stage), lambda: ops.stack(list(ops.nonzero(x))))


@converts("Compress")
def _compress(node: Node) -> Any:
    return ops.compress(node.tensor(1), node.tensor(0), node.attribute("axis", None))


@converts("Unique")
def _unique(node: Node) -> Any:
    return distinct(node.tensor(0), node.attribute("axis", None), bool(node.attribute("sorted", 1)))


@converts("NonMaxSuppression")
def _suppress(node: Node) -> Any:
    boxes, overlap = node.tensor(0), node.single(3)
    if node.attribute("center_point_box", 0):
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = ops.concatenate([centres - halves, centres + halves], -1)
    most = node.size_of(node.expressions(2, "most boxes", asks=False)[0], "most boxes") if node.has(2) else ix.ZERO
    limit = None if (most.const or 0) >= _ENDLESS else ix.maximum(most, 0)
    return suppressed(boxes, node.tensor(1), 0 if overlap is None else overlap[()], limit, node.single(4))
