"""Converters for InfiniTensor's collectives and its KV cache."""

from collections.abc import Container
from typing import Any

from texpr import ops, ranks
from texpr.onnx.node import ANY_DOMAIN, Node, converts
from texpr.onnx.values import element_type


def is_collective(op_type: str, attributes: Container[str]) -> bool:
    names = ("AllReduce", "AllGather", "Broadcast", "Send", "Recv")
    return op_type.startswith(names) or "communicator" in attributes


STATE = {"AttentionKVCache": 2}  # how many of its first inputs a node updates; its converter gives those last


@converts(*(f"AllReduce{name}" for name in ("Sum", "Prod", "Min", "Max", "Avg")), domain=ANY_DOMAIN)
def _all_reduce(node: Node) -> Any:
    return ops.all_reduce(node.tensor(0), node.op_type.removeprefix("AllReduce").lower())


@converts("AllGather", domain=ANY_DOMAIN)
def _all_gather(node: Node) -> Any:
    gathered = ops.all_gather(node.tensor(0))
    return [gathered[rank, ...] for rank in range(ranks.count())]


@converts("Broadcast", domain=ANY_DOMAIN)
def _broadcast(node: Node) -> Any:
    return ops.broadcast(node.tensor(0), node.attribute("root", 0))


@converts("Send", domain=ANY_DOMAIN)
def _send(node: Node) -> Any:
    return ops.send(node.tensor(0), node.attribute("destination"), node.attribute("source"))


@converts("Recv", domain=ANY_DOMAIN)
def _recv(node: Node) -> Any:
    shape, dtype = node.attribute("shape"), element_type(node.attribute("dataType"))
    return ops.recv(shape, dtype, node.attribute("source"), node.attribute("destination"))


@converts(*STATE, domain=ANY_DOMAIN)
def _cached_attention(node: Node) -> Any:
    keys, values, q, k, v, position = map(node.tensor, range(6))
    return ops.cached_attention(q, k, v, keys, values, position[(..., *[0] * (position.ndim - 1))])
