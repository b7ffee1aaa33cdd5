"""Divides an FX graph into segments that are compiled, and the nodes between them that run in torch.

A view belongs to no one segment. Each segment that reads it has its formula, and torch makes it again from its base for
whoever needs the tensor, so that it shares memory just as it does in eager mode.
"""

import collections
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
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


def _sizes_in(node: Node) -> Iterator[tuple[Any, Source]]:
    value = value_of(node)
    if isinstance(value, torch.SymInt):
        yield value.node.expr, Source(node)
    for method in ("size", "stride") if isinstance(value, torch.Tensor) and value.layout is torch.strided else ():
        sizes = enumerate(getattr(value, method)())
        yield from ((x.node.expr, Source(node, method, axis)) for axis, x in sizes if isinstance(x, torch.SymInt))


@dataclass(frozen=True)
class Segment:
    nodes: list[Node]  # in order, with the views that they read
    inputs: list[Node]
    outputs: list[Node]


class Partition:
    """Gives each node a phase. In each phase some nodes run in torch, in their own order, and then one segment."""

    def __init__(self, graph: Graph, compiled: Collection[Node]) -> None:
        self.graph = graph
        self.compiled = {node for node in graph.nodes if (node.args[0] if is_part(node) else node) in compiled}
        self.stored = {node for node in self.compiled if not is_view(node)}
        self.derived: set[Node] = set()  # those that ask for a size which earlier symbols give, and so need no tensor
        self.sources: dict[Any, Source] = {}  # by sympy expression
        self.phases: dict[Node, int] = {}
        self._assign_phases()
        needed = self._needed_by_torch()
        self.in_torch = [node for node in graph.nodes if node in needed and node not in self.stored]
        self.segments = self._segments(needed)

    def _assign_phases(self) -> None:
        ready: dict[Node, int] = {}  # the first segment that can use each value
        done: dict[Node, int] = {}  # the first phase in which torch can
        latest = 0
        for node in self.graph.nodes:
            inputs, sizes = node.all_input_nodes, dict(_sizes_in(node))
            symbols = {symbol for expr in sizes for symbol in expr.free_symbols}
            known = [ready[self.sources[symbol].node] for symbol in symbols if symbol in self.sources]
            if is_query(node) and len(known) == len(symbols):
                self.derived.add(node)
                ready[node] = done[node] = max(known, default=0)
            elif node in self.compiled or (is_number(node) and all(map(is_number, inputs))):
                ready[node] = max([*known, *(ready[each] for each in inputs)], default=0)
                done[node] = ready[node] + 1 if node in self.stored else max((done[x] for x in inputs), default=0)
            else:
                ready[node] = done[node] = latest = max([latest, *(done[each] for each in inputs)])
            if len(known) < len(symbols) and node not in self.compiled:
                self.sources = sizes | self.sources
            self.phases[node] = ready[node] if node in self.stored else done[node]

    def _needed_by_torch(self) -> set[Node]:
        """Returns the nodes with no formula, and all that they read, through any views."""
        needed: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node not in self.stored and (node in needed or not (node in self.compiled or node in self.derived)):
                needed.update([node] if node in self.derived else [node, *node.all_input_nodes])
        return needed

    def _segments(self, needed: set[Node]) -> dict[int, Segment]:
        members: dict[int, set[Node]] = collections.defaultdict(set)
        inputs: dict[int, dict[Node, None]] = collections.defaultdict(dict)
        for node in (node for node in self.graph.nodes if node in self.stored):
            phase, pending = self.phases[node], [node]
            while pending:
                if (each := pending.pop()) in members[phase] or is_number(each):
                    continue
                if each in self.compiled and (each not in self.stored or self.phases[each] == phase):
                    members[phase].add(each)
                    pending += reversed(each.all_input_nodes)
                else:
                    inputs[phase][each] = None
        results = self.stored & needed.union(*inputs.values())
        ordered = {phase: [node for node in self.graph.nodes if node in members[phase]] for phase in sorted(members)}
        return {
            phase: Segment(nodes, list(inputs[phase]), [node for node in nodes if node in results])
            for phase, nodes in ordered.items()
            if not results.isdisjoint(nodes)
        }


def symbol_values(sources: Mapping[Any, Source], expr: Any) -> list[Any] | None:
    """Returns the expressions with sources from which another follows, or None if there are not enough of those."""
    if expr in sources:
        return [expr]
    return sorted(expr.free_symbols, key=str) if all(symbol in sources for symbol in expr.free_symbols) else None
