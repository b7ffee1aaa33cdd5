"""Reads an ONNX model as the definition of an op."""

from collections import ChainMap
from collections.abc import Container, Mapping, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from texpr.dsl import trace
from texpr.dsl.definition import Definition
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidValue, ParseError, Unsupported
from texpr.onnx import converters, folding, functions
from texpr.onnx.cases import Oracle, Undecided
from texpr.onnx.decisions import Decisions
from texpr.onnx.distributed import STATE, is_collective
from texpr.onnx.graphs import Call, Graph, Reader, Reference, check_names, opsets_of
from texpr.onnx.node import Node, Outputs
from texpr.onnx.signature import Signature
from texpr.onnx.sizes import condition_of
from texpr.onnx.values import Known, Value, as_tensor, known
from texpr.onnx.wire import Raw

_OLDEST_OPSET = 7
_DEEPEST = 32  # functions and branches within each other
# These change nothing in the types that texpr has, or say again what the shapes say.
_HARMLESS = {"saturate", "round_mode", "stash_type", "kernel_shape", "hidden_size", "seed", "momentum", "sorted"}


class Importer:
    def __init__(
        self, model: onnx.ModelProto, name: str, origin: str, path: Path | None = None, raw: Raw | None = None
    ) -> None:
        if not model.graph.output:
            raise ParseError(f"{origin} has no graph with outputs: it is empty, truncated or not an ONNX model")
        check_names(model, origin)
        reader, opsets = Reader(origin, path), opsets_of(model.opset_import)
        self.name, self.origin = name, origin
        self.graph = reader.graph(model.graph, opsets, raw)
        self.functions = {(f.domain, f.name, f.overload): reader.function(f, opsets) for f in model.functions}
        self.self_contained = reader.self_contained
        self._refuse_unknown()
        calls = [call for graph in (self.graph, *self.functions.values()) for call in graph.all_calls()]
        self.exchanges = any(is_collective(call.op_type, call.attributes) for call in calls)
        self.states = [name for call in self.graph.calls for name in call.inputs[: STATE.get(call.op_type, 0)]]
        self.signature = Signature(model.graph, self.graph.weights, self.states)
        if len(self.states) != sum(p.name in self.states for p in self.signature.parameters()):
            raise Unsupported(f"each KV cache of {origin} must be an input of its own, which is updated in place")

    def _refusal(self, call: Call, graph: Graph) -> str | None:
        if (call.domain, call.op_type, call.overload) in self.functions:
            return None
        opset = graph.opsets.get(call.domain)
        schema = functions.schema_of(call.domain, call.op_type, opset or functions.NEWEST_OPSET)
        if not call.domain and call.op_type in converters.REFUSED:
            return f" ({converters.REFUSED[call.op_type]})"
        if converters.find(call.domain, call.op_type) or call.kind == "If":
            is_newer = not call.domain and schema is not None and schema.since_version > functions.NEWEST_OPSET
            return f" (its version {schema.since_version} is newer than texpr)" if is_newer else None
        return None if not call.domain and functions.has_body(schema) else ""

    def _refuse_unknown(self) -> None:
        unknown: dict[str, list[str]] = {}
        for graph in (self.graph, *self.functions.values()):
            for call in graph.all_calls():
                if (why := self._refusal(call, graph)) is not None:
                    unknown.setdefault(call.kind + why, []).append(call.label)
        if unknown:
            lines = [
                f"  {kind}: {', '.join(names[:5])}" + (f" and {len(names) - 5} more" if names[5:] else "")
                for kind, names in unknown.items()
            ]
            raise Unsupported("\n".join([f"{self.origin} uses operators that texpr cannot import:", *lines]))
        opset, newest = self.graph.opsets.get(""), max(onnx.defs.onnx_opset_version(), functions.NEWEST_OPSET)
        is_needed = opset is not None or any(not call.domain for call in self.graph.calls)
        if is_needed and not _OLDEST_OPSET <= (opset or 0) <= newest:
            raise Unsupported(f"{self.origin} has opset {opset}, but texpr reads {_OLDEST_OPSET} to {newest}")

    def definition(self, oracle: Oracle | None, fixed: Mapping[str, Any], typed: Container[str] = ()) -> Definition:
        """`fixed` turns inputs into constants. An initializer that is listed as an input stays one if it is `typed`."""
        constants = {name: self.signature.constant(name, value) for name, value in fixed.items()}
        parameters = tuple(p for p in self.signature.parameters(typed) if p.name not in fixed)
        replaced = {*constants, *(p.name for p in parameters)}
        graph = replace(
            self.graph,
            outputs=tuple(dict.fromkeys((*self.graph.outputs, *self.states))),
            weights={name: weight for name, weight in self.graph.weights.items() if name not in replaced},
        )

        def build(arguments: dict[str, Any]) -> Any:
            given = {name: value if isinstance(value, Tensor) else known(value) for name, value in arguments.items()}
            decisions = Decisions(oracle)
            try:
                results = tuple(map(as_tensor, _Tracer(self, decisions).run(graph, given | constants, _Frame())))
            except InvalidValue as error:
                if not decisions.has_assumed:
                    raise
                # The model may be meant for the other side, as one that squeezes its batch is meant for a batch of 1.
                raise Undecided(f"{error}, at the usual sizes; fix the dims with dims= (--dim)") from None
            return results[0] if len(results) == 1 else results

        return Definition(self.name, parameters, build, self.origin, graph.outputs)


@dataclass(frozen=True)
class _Frame:
    label: str = ""  # of the call whose body this is
    is_standard: bool = False  # whether that call is of a standard operator, whose parts users never see
    attributes: Mapping[str, Any] | None = None
    depth: int = 0


class _Tracer:
    def __init__(self, importer: Importer, decisions: Decisions) -> None:
        self.importer, self.decisions = importer, decisions

    def run(self, graph: Graph, outer: Mapping[str, Any], frame: _Frame) -> list[Value]:
        if frame.depth > _DEEPEST:
            raise ParseError(f"functions or branches nest more than {_DEEPEST} deep")
        values: MutableMapping[str, Value | None] = ChainMap(dict(graph.weights), outer)  # type: ignore[arg-type]

        def find(name: str) -> Any:
            if name not in values:
                raise ParseError(f"{name} is used before anything defines it")
            return values[name]

        for call in _needed(graph):
            label = frame.label if frame.is_standard else "/".join(filter(None, (frame.label, call.label)))
            place = trace.current().place if frame.is_standard else f"{call.op_type} node {label}"
            with trace.at(place or "", label):
                inputs = [find(name) if name else None for name in call.inputs]
                made = self._call(call, inputs, graph, values, replace(frame, depth=frame.depth + 1), label)
                if any(name and number >= len(made) for number, name in enumerate(call.outputs)):
                    raise ParseError(f"it has {len(call.outputs)} outputs, but {call.op_type} gives {len(made)}")
                is_known = (
                    all(isinstance(x, Known | None) for x in inputs) and not _branches(call) and not _has_effect(call)
                )
                if count := STATE.get(call.op_type):
                    values.update(zip(call.inputs, made[-count:]))
                values.update((name, _folded(x) if is_known else x) for name, x in zip(call.outputs, made) if name)
        return [values.get(name) if frame.is_standard else find(name) for name in graph.outputs]  # type: ignore[misc]

    def _call(
        self, call: Call, inputs: list[Any], graph: Graph, values: Mapping[str, Any], frame: _Frame, label: str
    ) -> Outputs:
        passed = frame.attributes or {}
        attributes = {
            name: passed.get(a.name) if isinstance(a, Reference) else a for name, a in call.attributes.items()
        }
        attributes = {name: value for name, value in attributes.items() if value is not None}
        opset = graph.opsets.get(call.domain, 1)
        node = Node(call.op_type, opset, inputs, attributes, call.outputs, self.decisions)
        schema = functions.schema_of(call.domain, call.op_type, opset)
        functions.check_attributes(schema, attributes)
        if call.kind == "If":
            return self.run(node.attribute("then_branch" if _holds(node) else "else_branch"), values, frame)
        body = self.importer.functions.get((call.domain, call.op_type, call.overload))
        if body is None and (converter := converters.find(call.domain, call.op_type)) is not None:
            made = converter(node)
            _refuse_unread(node, schema)
            return made if isinstance(made, list | tuple) else [made]
        is_standard = body is None
        if body is None:
            if not functions.has_body(schema):
                raise Unsupported(f"its definition uses {call.kind}, which texpr cannot import")
            body = functions.body_of(schema, call, attributes, inputs, graph.opsets)
        arguments = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs))
        return self.run(body, arguments, _Frame(label, is_standard, body.defaults | attributes, frame.depth))


def _holds(node: Node) -> bool:
    """Returns the condition of an If."""
    conditions = node.expressions(0, "condition")
    if len(conditions) != 1:
        raise ParseError("its condition must be one bool")
    return node.decisions.holds(condition_of(conditions[0], node.decisions, "branch"), "branch")


def _branches(call: Call) -> list[Graph]:
    return [value for value in call.attributes.values() if isinstance(value, Graph)]


def _has_effect(call: Call) -> bool:
    return call.op_type in STATE or is_collective(call.op_type, call.attributes)


def _needed(graph: Graph) -> list[Call]:
    """A node that no output needs must not add its guards."""
    names, kept = set(graph.outputs), []
    for call in reversed(graph.calls):
        if _has_effect(call) or not names.isdisjoint(filter(None, call.outputs)):
            kept.append(call)
            names.update(call.inputs)
            for branch in _branches(call):
                names.update(branch.outputs, *(inner.inputs for inner in branch.all_calls()))
    return kept[::-1]


def _folded(x: Value | None) -> Value | None:
    return (folding.evaluated(x, {}) or x) if isinstance(x, Tensor) and folding.is_small(x.dims) else x


def _refuse_unread(node: Node, schema: Any) -> None:
    """An attribute that a converter does not know must not be ignored."""
    for name in node.attributes.keys() - node.read - _HARMLESS if schema is not None else ():
        if name in schema.attributes and node.attributes[name] != functions.defaults_of(schema).get(name):
            raise Unsupported(f"its attribute {name} = {node.attributes[name]!r} is not supported")
