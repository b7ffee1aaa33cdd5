"""The backend of `torch.compile(model, backend="texpr")`.

AOTAutograd gives it a graph of ATen operators for the forward pass, and one for the backward pass. Each becomes as few
programs as can be. What has no formula runs in torch between them.
"""

import collections
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from texpr.artifacts.build import build
from texpr.errors import InvalidType, InvalidValue, Unsupported
from texpr.graph.precision import rules_of
from texpr.ir.collector import collecting_rarely
from texpr.ir.dtypes import F64
from texpr.runtime.module import Module
from texpr.targets import registry
from texpr.torch.aten import CONVERTERS, decompositions
from texpr.torch.floats import fix_floats
from texpr.torch.layouts import Layout
from texpr.torch.partition import Partition, is_work
from texpr.torch.segments import SegmentCall, Traced, Untranslated, evaluate
from texpr.torch.sizes import SYMBOLIC, Symbols, dtype_from
from texpr.torch.translation import name_of, tensors_of, value_of

_graph_numbers = itertools.count()


@dataclass(frozen=True)
class Settings:
    """The `options=` of `torch.compile`."""

    target: str | None = None  # by default, the one where the tensors lie
    simulate: bool | None = None  # by default, whether that is an accelerator and the tensors are on the host
    precision: str | Mapping[str, str] | None = None
    threads: int | None = None  # by default, as many as torch uses
    export: str | os.PathLike[str] | None = None  # a folder, in which each program gets one of its own

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Settings":
        known = [each.name for each in fields(Settings)]
        if unknown := [name for name in options if name not in known]:
            raise InvalidType(f"the texpr backend has no option {unknown[0]!r}; it has {', '.join(known)}")
        settings = Settings(**options)
        if settings.target not in (None, "reference"):
            registry.find(settings.target)
        elif settings.simulate:
            raise InvalidValue('the option simulate needs a target to simulate, as in {"target": "bang"}')
        return settings


def _device_of(graph: Graph) -> Any:
    devices = (x.device for node in graph.nodes for x in tensors_of(node))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


class _Compiler:
    """Compiles the forward and the backward graph of one piece of a user's code."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.number = settings, next(_graph_numbers)
        self.backward: Graph | None = None
        self.reported: set[str] = set()

    def partition(self, joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
        self.backward = backward.graph
        return forward, backward

    def compile(self, kind: str, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        with unset_fake_temporarily(), collecting_rarely():
            graph = _GraphCompiler(module, self.settings, f"graph{self.number}_{kind}")
            result = graph.compiled()
            nodes, reasons = [*filter(is_work, module.graph.nodes)], graph.reasons
            if kind == "forward" and self.backward is not None:  # it is compiled later, but one message covers both
                nodes += (later := [*filter(is_work, self.backward.nodes)])
                reasons = reasons | {node: "" for node in later if node.target not in CONVERTERS}
        self._report(len(nodes), reasons)
        boxed: Callable[..., Any] = make_boxed_func(result.forward)
        return boxed

    def _report(self, count: int, reasons: Mapping[Node, str]) -> None:
        lacking = collections.Counter(
            f"{name_of(node)} ({why})" if why else name_of(node) for node, why in reasons.items()
        )
        if not self.reported.issuperset(lacking):
            self.reported.update(lacking)
            listed = ", ".join(name if times == 1 else f"{name} x {times}" for name, times in lacking.items())
            warnings.warn(
                f"texpr compiled {count - len(reasons)} of {count} nodes. These run in torch: {listed}", stacklevel=1
            )


class _GraphCompiler:
    def __init__(self, module: GraphModule, settings: Settings, name: str) -> None:
        self.module, self.settings, self.name = module, settings, name
        self.device = _device_of(module.graph)
        self.own_target = registry.target_for([torch.empty(0, device=self.device)])
        self.target = settings.target or self.own_target
        self.symbols = Symbols()
        refusals = ((node, self._refusal(node)) for node in module.graph.nodes if is_work(node))
        self.reasons = {node: reason for node, reason in refusals if reason is not None}  # why some nodes run in torch

    def _refusal(self, node: Node) -> str | None:
        """Returns why a node cannot be compiled, as far as that is plain before it is translated."""
        if node.target not in CONVERTERS:
            return ""
        if node.meta.get("unbacked_bindings"):
            return "the data decides its size"
        results, operands = tensors_of(node), [x for each in node.all_input_nodes for x in tensors_of(each)]
        if any(x.device != self.device for x in (*results, *(x for x in operands if x.ndim))):
            return "it moves between devices"
        if self.device.type != "cpu" and self.own_target == "cpu":
            return f"texpr has no target for {self.device.type}"
        if any(x.layout is not torch.strided or x.is_conj() or x.is_nested for x in (*results, *operands)):
            return "a tensor is not a plain array"
        try:
            for x in (*results, *operands):
                Layout.of(x, self.symbols)
                if dtype_from(x.dtype) is F64 and self.target.startswith(("bang", "xpu")):
                    raise Unsupported(f"{self.target} has no f64")
            for number in (value_of(each) for each in node.all_input_nodes):
                if isinstance(number, SYMBOLIC):
                    self.symbols.number(number)
        except Unsupported as error:
            return str(error)
        return None

    def compiled(self) -> GraphModule:
        """Each failure sends some more nodes to torch, which changes the segments."""
        work = [*filter(is_work, self.module.graph.nodes)]
        while True:
            partition = Partition(self.module.graph, {node for node in work if node not in self.reasons})
            segments = partition.segments
            names = [self.name] if len(segments) == 1 else [f"{self.name}{n}" for n in range(len(segments))]
            traced: dict[int, Traced] = {}
            failures: dict[Node, str] = {}
            for name, (phase, segment) in zip(names, segments.items()):
                try:
                    traced[phase] = Traced(name, segment, partition.sources, self.device)
                except Untranslated as error:
                    failures |= error.reasons
                except Unsupported as error:
                    failures |= dict.fromkeys(segment.nodes, str(error))
            modules = {} if failures else {phase: self._built(each, failures) for phase, each in traced.items()}
            if not failures:
                return self._joined(
                    partition, {phase: (traced[phase], each) for phase, each in modules.items() if each}
                )
            self.reasons |= {node: why for node, why in failures.items() if is_work(node)}

    def _built(self, traced: Traced, failures: dict[Node, str]) -> Module | None:
        settings, is_on_host = self.settings, self.device.type == "cpu"
        simulate = settings.simulate
        if simulate is None:
            simulate = is_on_host and not self.target.startswith(("cpu", "reference"))
        threads = settings.threads or (torch.get_num_threads() if self.target.startswith("cpu") else None)
        options = registry.Options(simulate, threads, precision=rules_of(settings.precision))
        try:
            module = build(traced.program, self.target, options)
        except Unsupported as error:
            failures |= dict.fromkeys(traced.segment.nodes, str(error))
            return None
        if settings.export is not None:
            module.export(Path(settings.export, traced.program.name))
        return module

    def _joined(self, partition: Partition, compiled: Mapping[int, tuple[Traced, Module]]) -> GraphModule:
        """Returns the graph that calls the segments, with torch's own nodes between them."""
        graph, new, numbers = Graph(), dict[Node, Node](), dict[Any, Node]()

        def number(expr: Any) -> Node:
            if expr not in numbers:
                source = partition.sources[expr]
                held = new[source.node]
                numbers[expr] = graph.call_method(source.method, (held, source.axis)) if source.method else held
            return numbers[expr]

        def derived(value: Any) -> Any:
            if not isinstance(value, torch.SymInt):
                return value
            symbols = sorted(value.node.expr.free_symbols, key=str)
            size = functools.lru_cache(maxsize=1024)(lambda *given: evaluate(value.node.expr, symbols, *given))
            size.__name__ = "size"
            return graph.call_function(size, tuple(map(number, symbols)))

        *own, output = partition.in_torch
        for phase in range(max([0, *partition.phases.values()]) + 1):
            for node in (node for node in own if partition.phases[node] == phase):
                new[node] = derived(value_of(node)) if node in partition.derived else graph.node_copy(node, new.get)
            if phase in compiled:
                traced, module = compiled[phase]
                given = tuple(map(number, traced.given)), [new[node] for node in traced.segment.inputs]
                results = torch.fx.Proxy(graph.call_function(_function_of(SegmentCall(traced, module)), given))
                new |= {node: results[place].node for place, node in enumerate(traced.segment.outputs)}
        graph.node_copy(output, new.get)
        return GraphModule(self.module, graph)


def _function_of(call: SegmentCall) -> Callable[..., Any]:
    def segment(numbers: tuple[int, ...], tensors: Sequence[Any]) -> list[Any]:
        return call(numbers, tensors)

    return segment


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Is what `torch.compile` calls for each graph that it captures. `mode` is Inductor's, and is ignored."""
    compiler = _Compiler(Settings.of(options or {}))
    fix_floats(module)
    return aot_autograd(
        inference_compiler=functools.partial(compiler.compile, "inference"),
        fw_compiler=functools.partial(compiler.compile, "forward"),
        bw_compiler=functools.partial(compiler.compile, "backward"),
        partition_fn=compiler.partition,
        decompositions=decompositions(),
    )(module, inputs)
