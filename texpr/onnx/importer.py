"""Reads an ONNX model as the definition of an op."""

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from texpr.dsl import trace
from texpr.dsl.definition import Definition, Parameter
from texpr.errors import ParseError, Unsupported
from texpr.ir import index as ix
from texpr.ir.program import TensorType
from texpr.ir.text import Names
from texpr.onnx import converters, movement
from texpr.onnx.node import Node
from texpr.onnx.values import Value, as_tensor, element_type

_STANDARD = ("", "ai.onnx")
_OLDEST_OPSET = 7


def read_model(content: bytes, path: Path) -> tuple[onnx.ModelProto, bool]:
    """The model in a file's bytes, and whether those hold all of it."""
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        is_pointer = content.startswith(b"version https://git-lfs")
        cause = (
            "a Git LFS pointer; fetch the model with `git lfs pull`"
            if is_pointer
            else "truncated, or not an ONNX model"
        )
        raise ParseError(f"{path} is {cause}") from None
    tensors = [*model.graph.initializer, *(attribute.t for node in model.graph.node for attribute in node.attribute)]
    if not any(map(onnx.external_data_helper.uses_external_data, tensors)):
        return model, True
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ParseError(f"cannot read the external data of {path}: {error}") from None
    return model, False


def _domain(node: onnx.NodeProto) -> str:
    return "" if node.domain in _STANDARD else node.domain


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if proto.type == proto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if proto.type == proto.STRING else value


def _refuse_unknown(graph: onnx.GraphProto, origin: str) -> None:
    unknown: dict[str, list[str]] = {}
    for node in graph.node:
        if converters.find(_domain(node), node.op_type) is None:
            kind = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
            unknown.setdefault(kind, []).append(node.name or f"the one that makes {', '.join(node.output)}")
    if unknown:
        lines = [
            f"  {kind}: {', '.join(names[:5])}" + (f" and {len(names) - 5} more" if names[5:] else "")
            for kind, names in unknown.items()
        ]
        raise Unsupported("\n".join([f"{origin} uses operators that texpr cannot import:", *lines]))


def _parameters(graph: onnx.GraphProto) -> list[Parameter]:
    weights = {initializer.name for initializer in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    names = Names(dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim)
    parameters = []
    for value in inputs:
        if not value.type.HasField("tensor_type"):
            raise Unsupported(f"the input {value.name} is not a tensor")
        declared, shape = value.type.tensor_type, []
        for axis, dim in enumerate(declared.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(ix.index(dim.dim_value))
            else:
                anonymous = dim.dim_param in ("", "?", "-1")
                shape.append(ix.index(ix.dim(names.fresh(f"{value.name}_{axis}") if anonymous else dim.dim_param)))
        ranked = declared.HasField("shape")
        parameters.append(
            Parameter(value.name, TensorType(element_type(declared.elem_type), tuple(shape)) if ranked else None)
        )
    return parameters


def import_model(model: onnx.ModelProto, name: str, origin: str) -> Definition:
    graph = model.graph
    opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD), None)
    if not graph.output:
        raise ParseError(f"{origin} has no graph with outputs: it is empty, truncated or not an ONNX model")
    _refuse_unknown(graph, origin)
    if opset is None or opset < _OLDEST_OPSET:
        raise Unsupported(f"{origin} has opset {opset}, but the oldest that texpr reads is {_OLDEST_OPSET}")
    try:
        weights: dict[str, Value] = {proto.name: movement.constant_of(proto, proto.name) for proto in graph.initializer}
    except ValueError as error:
        raise ParseError(f"{origin} has a damaged weight: {error}") from None
    # Copies, so that the model's own bytes of the weights can be freed.
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
    outputs = [output.name for output in graph.output]

    def build(arguments: dict[str, Any]) -> Any:
        values = weights | arguments

        def find(name: str) -> Value:
            if name not in values:
                raise ParseError(f"{name} is used before anything defines it")
            return values[name]

        for number, proto in enumerate(nodes):
            label = proto.name or (proto.output[0] if proto.output else f"node {number}")
            with trace.at(f"{proto.op_type} node {label}", label):
                attributes = {a.name: _attribute(a) for a in proto.attribute}
                inputs = [find(name) if name else None for name in proto.input]
                converter = converters.find(_domain(proto), proto.op_type)
                assert converter is not None
                made = converter(Node(proto.op_type, opset, inputs, attributes, tuple(proto.output)))
                values.update(zip(proto.output, made if isinstance(made, list | tuple) else [made]))
        results = tuple(as_tensor(find(name)) for name in outputs)
        return results[0] if len(results) == 1 else results

    return Definition(name, tuple(_parameters(graph)), build, origin, tuple(outputs))
