"""Divides an FX graph into segments that are compiled, and the nodes between them that run in torch.

A view belongs to no one segment. Each segment that reads it has its formula, and torch makes it again from its base for
whoever needs the tensor, so that it shares memory just as it does in eager mode.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from texpr.torch.translation import is_number, is_part, value_of

_QUERIES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset")


def is_view(node: Node) -> bool:
    if is_part(node):
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def is_work(node: Node) -> bool:
    """Returns whether a node is an operator on tensors, and not arithmetic on sizes or a check of them."""
    return node.op == "call_function" and not is_part(node) and not is_number(node) and value_of(node) is not None


def is_query(node: Node) -> bool:
    """Returns whether a node asks only for a size of a tensor."""
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", None) in _QUERIES


@dataclass(frozen=True)
class Source:
    """Where a call finds the value of one of torch's symbols: in a node, or in a size or a stride of its tensor."""

    node: Node
    method: str | None = None
    axis: int = 0


def _symbols_in(node: Node) -> Iterator[tuple[Any, Source]]:
    value = value_of(node)
    if isinstance(value, torch.SymInt):
        yield value.node.expr, Source(node)
    for method in ("size", "stride") if isinstance(value, torch.Tensor) and value.layout is torch.strided else ():
        sizes = enumerate(getattr(value, method)())
        yield from ((x.node.expr, Source(node, method, axis)) for axis, x in sizes if isinstance(x, torch.SymInt))


@dataclass
class Segment:
    nodes: list[Node] = field(default_factory=list)  # in order, with the views that they read
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)


class Partition:
    """Gives each node a phase. In each phase some nodes run in torch, in their own order, and then one segment."""

    def __init__(self, graph: Graph, compiled: Collection[Node]) -> None:
        self.graph = graph
        self.compiled = {node for node in graph.nodes if (node.args[0] if is_part(node) else node) in compiled}
        self.sources: dict[Any, Source] = {}  # by sympy expression
        self.phases: dict[Node, int] = {}
        self._assign()
        self.segments = self._segments()

    def _is_stored(self, node: Node) -> bool:
        return node in self.compiled and not is_view(node)

    def _assign(self) -> None:
        ready: dict[Node, int] = {}  # the first segment that can use each value
        done: dict[Node, int] = {}  # the first phase in which torch can
        latest = 0
        for node in self.graph.nodes:
            inputs, own = node.all_input_nodes, list(_symbols_in(node))
            symbols = {symbol for expr, _ in own for symbol in expr.free_symbols}
            known = [ready[self.sources[symbol].node] for symbol in symbols if symbol in self.sources]
            if self.is_derived(node):
                ready[node] = done[node] = max(known, default=0)
            elif node in self.compiled or (is_number(node) and not any(map(_has_tensors, inputs))):
                ready[node] = max([*known, *(ready[each] for each in inputs)], default=0)
                done[node] = ready[node] + 1 if self._is_stored(node) else max((done[x] for x in inputs), default=0)
            else:
                ready[node] = done[node] = latest = max([latest, *(done[each] for each in inputs)])
            if node not in self.compiled and not self.is_derived(node):
                self.sources = (
                    dict(own) | self.sources if node.op == "placeholder" or len(known) < len(symbols) else self.sources
                )
            self.phases[node] = ready[node] if self._is_stored(node) else done[node]

    def is_derived(self, node: Node) -> bool:
        """Returns whether a node asks for a size that follows from earlier symbols, and so does not need its tensor."""
        if not is_query(node):
            return False
        symbols = value_of(node).node.expr.free_symbols if isinstance(value_of(node), torch.SymInt) else ()
        return all(symbol in self.sources and self.sources[symbol].node is not node for symbol in symbols)

    def in_torch(self) -> list[Node]:
        """Returns the nodes that torch must run: those with no formula, and the views and sizes that those need."""
        needed: set[Node] = set()
        for node in reversed(self.graph.nodes):
            is_optional = node in self.compiled or (node.op == "call_function" and self.is_derived(node))
            if not self._is_stored(node) and (node in needed or not is_optional):
                needed.update([node] if self.is_derived(node) else [node, *node.all_input_nodes])
        self.needed = needed
        return [node for node in self.graph.nodes if node in needed and not self._is_stored(node)]

    def _segments(self) -> dict[int, Segment]:
        self.in_torch()
        members: dict[int, set[Node]] = {}
        inputs: dict[int, dict[Node, None]] = {}
        for node in filter(self._is_stored, self.graph.nodes):
            phase, pending = self.phases[node], [node]
            own, given = members.setdefault(phase, set()), inputs.setdefault(phase, {})
            while pending:
                if (each := pending.pop()) in own or is_number(each):
                    continue
                if each in self.compiled and (is_view(each) or self.phases[each] == phase):
                    own.add(each)
                    pending += reversed(each.all_input_nodes)
                else:
                    given[each] = None
        wanted = self.needed.union(*inputs.values())
        return {
            phase: Segment(nodes, list(inputs[phase]), [x for x in nodes if x in wanted and self._is_stored(x)])
            for phase, own in members.items()
            for nodes in [[node for node in self.graph.nodes if node in own]]
        }


def _has_tensors(node: Node) -> bool:
    return not is_number(node)


def symbol_values(sources: Mapping[Any, Source], expr: Any) -> list[Any] | None:
    """Returns the expressions with sources from which another follows, or None if there are not enough of those."""
    if expr in sources:
        return [expr]
    return sorted(expr.free_symbols, key=str) if all(symbol in sources for symbol in expr.free_symbols) else None
