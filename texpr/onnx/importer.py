"""Reads an ONNX model as the definition of an op."""

import contextlib
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from texpr.dsl import trace
from texpr.dsl.definition import Definition
from texpr.dsl.tensor import Tensor
from texpr.errors import InvalidValue, ParseError, TexprError, Unsupported
from texpr.onnx import converters, folding, functions, microsoft
from texpr.onnx.cases import Oracle, Undecided
from texpr.onnx.decisions import Decisions
from texpr.onnx.distributed import STATE, is_collective
from texpr.onnx.graphs import REFUSED, Call, Graph, Reader, Reference, check_names, opsets_of
from texpr.onnx.node import Node, Outputs
from texpr.onnx.signature import Signature
from texpr.onnx.values import Known, Value, as_tensor, element_type, known
from texpr.onnx.wire import Raw

Obstacle = tuple[str, str]  # what texpr cannot import, and the node or the value that has it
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
        calls = [call for graph in (self.graph, *self.functions.values()) for call in graph.all_calls()]
        self.exchanges = any(is_collective(call.op_type, call.attributes) for call in calls)
        self.states = [name for call in self.graph.calls for name in call.inputs[: STATE.get(call.op_type, 0)]]
        self.signature = Signature(model.graph, self.graph.weights, self.states)
        if obstacles := [*self._unknown(model), *reader.obstacles, *self.signature.obstacles]:
            raise self.refusal([*obstacles, *self._further_obstacles()])
        if len(self.states) != sum(p.name in self.states for p in self.signature.parameters()):
            raise Unsupported(f"each KV cache of {origin} must be an input of its own, which is updated in place")

    def why_unknown(self, call: Call, graph: Graph) -> str | None:
        """Returns why texpr has no way to import a kind of node, or None if it has one."""
        if (call.domain, call.op_type, call.overload) in self.functions:
            return None
        opset = graph.opsets.get(call.domain)
        schema = functions.schema_of(call.domain, call.op_type, opset or functions.NEWEST_OPSET)
        if converters.find(call.domain, call.op_type):
            is_newer = not call.domain and schema is not None and schema.since_version > functions.NEWEST_OPSET
            return f"{call.kind} (its version {schema.since_version} is newer than texpr)" if is_newer else None
        return None if functions.has_body(schema) else call.kind

    def _unknown(self, model: onnx.ModelProto) -> Iterator[Obstacle]:
        """Yields the obstacles that show without an import."""
        opset, newest = self.graph.opsets.get(""), max(onnx.defs.onnx_opset_version(), functions.NEWEST_OPSET)
        is_needed = opset is not None or any(not call.domain for call in self.graph.calls)
        if is_needed and not _OLDEST_OPSET <= (opset or 0) <= newest:
            yield f"it has opset {opset}, but texpr reads {_OLDEST_OPSET} to {newest}", ""
        for graph in (self.graph, *self.functions.values()):
            for call in graph.all_calls():
                if (why := self.why_unknown(call, graph)) is not None:
                    yield why, call.label
                elif call.kind == "Cast" and isinstance(code := call.attributes.get("to"), int):
                    try:
                        element_type(code)
                    except Unsupported as error:
                        yield str(error), call.label
        others = (value for value in model.graph.output if value.type.WhichOneof("value") not in (None, "tensor_type"))
        yield from (("an output must be a tensor", value.name) for value in others)

    def _further_obstacles(self) -> list[Obstacle]:
        """Returns what an import finds among the nodes that depend on none of the known obstacles."""
        found: list[Obstacle] = []
        refused = {name: REFUSED for _, name in self.signature.obstacles}
        tracer = _Tracer(self, Decisions(None), found)

        def build(arguments: dict[str, Any]) -> Any:
            tracer.run(self.graph, arguments | refused, _Frame())

        parameters = tuple(p for p in self.signature.parameters() if p.type is not None)
        with contextlib.suppress(TexprError):
            Definition(self.name, parameters, build, self.origin).program({p.name: p.type for p in parameters}, set())
        return found

    def refusal(self, obstacles: Sequence[Obstacle]) -> Unsupported:
        places: dict[str, list[str]] = {}
        for why, name in dict.fromkeys(obstacles):
            places.setdefault(why, []).extend(filter(None, [name]))
        lines = [
            f"  {why}{': ' * bool(names)}{', '.join(names[:5])}" + (f" and {len(names) - 5} more" if names[5:] else "")
            for why, names in places.items()
        ]
        return Unsupported("\n".join([f"{self.origin} uses operators that texpr cannot import:", *lines]))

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
            decisions = Decisions(oracle, {value.stage for value in given.values() if isinstance(value, Tensor)})
            obstacles: list[Obstacle] = []
            try:
                found = _Tracer(self, decisions, obstacles).run(graph, given | constants, _Frame())
                if obstacles:
                    trace.current().place = self.origin
                    raise self.refusal(obstacles)
                results = tuple(map(as_tensor, found))
            except InvalidValue as error:
                if not decisions.has_assumed:
                    raise
                # The model may be meant for the other side, as one that squeezes its batch is meant for a batch of 1.
                raise Undecided(f"{error}, at the usual sizes; fix the dims with dims= (--dim)") from None
            return results[0] if len(results) == 1 else results

        return Definition(self.name, parameters, build, self.origin, graph.outputs)


class _Skipped(Exception):
    """A node is not imported, because of an obstacle that is known already."""


@dataclass(frozen=True)
class _Frame:
    label: str = ""  # of the call whose body this is
    is_standard: bool = False  # whether that call is of a standard operator, whose parts users never see
    attributes: Mapping[str, Any] | None = None
    depth: int = 0


class _Tracer:
    def __init__(self, importer: Importer, decisions: Decisions, obstacles: list[Obstacle]) -> None:
        """It adds to `obstacles` each node of the model's own graph that it refuses, and goes on with the others."""
        self.importer, self.decisions, self.obstacles = importer, decisions, obstacles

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
                try:
                    if any(x is REFUSED for x in (*inputs, *call.attributes.values())):
                        raise _Skipped
                    made = self._call(call, inputs, graph, values, replace(frame, depth=frame.depth + 1), label)
                except (Unsupported, _Skipped) as error:
                    if frame.depth or (isinstance(error, Undecided) and not self.obstacles):
                        raise
                    if not isinstance(error, Undecided | _Skipped):
                        self.obstacles.append((str(error), trace.current().place or label))
                    values.update(dict.fromkeys(call.outputs, REFUSED))
                    continue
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

        def run(inner: Graph, given: Sequence[Any]) -> list[Any]:
            return self.run(inner, ChainMap(dict(zip(inner.inputs, given)), values), frame)  # type: ignore[arg-type]

        node = Node(call.op_type, opset, inputs, attributes, call.outputs, self.decisions, run)
        schema = functions.schema_of(call.domain, call.op_type, opset)
        functions.check_attributes(schema, attributes)
        body = self.importer.functions.get((call.domain, call.op_type, call.overload))
        if body is None and (converter := converters.find(call.domain, call.op_type)) is not None:
            made = converter(node)
            _refuse_unread(node, schema, call.domain)
            return made if isinstance(made, list | tuple) else [made]
        is_standard = body is None
        if body is None:
            if not functions.has_body(schema):
                if not frame.is_standard:
                    raise _Skipped  # it is listed already
                raise Unsupported(f"its definition uses {call.kind}, which texpr cannot import")
            body = functions.body_of(schema, call, attributes, inputs, graph.opsets)
        arguments = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs))
        return self.run(body, arguments, _Frame(label, is_standard, body.defaults | attributes, frame.depth))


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


def _refuse_unread(node: Node, schema: Any, domain: str) -> None:
    """An attribute that a converter does not know must not be ignored."""
    for name in sorted(node.attributes.keys() - node.read - _HARMLESS):
        if domain == microsoft.DOMAIN:
            is_usual = node.attributes[name] == microsoft.DEFAULTS.get(name, 0)
        else:
            is_foreign = schema is None or name not in schema.attributes
            is_usual = is_foreign or node.attributes[name] == functions.defaults_of(schema).get(name)
        if not is_usual:
            raise Unsupported(f"its attribute {name} = {node.attributes[name]!r} is not supported")
