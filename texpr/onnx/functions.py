"""What the installed onnx says about standard operators: their versions, their defaults and their function bodies."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from texpr.errors import ParseError
from texpr.onnx.graphs import Call, Graph, Opsets, Reader
from texpr.onnx.values import Known, Value

NEWEST_OPSET = 29  # that the converters were written for
_KINDS: dict[str, Any] = {"INT": int, "FLOAT": int | float, "STRING": str, "GRAPH": Graph}
_KINDS |= {"TENSOR": Known, "SPARSE_TENSOR": Known}


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # the second for an opset beyond 32 bits
        return None


@functools.cache
def defaults_of(schema: Any) -> dict[str, Any]:
    given = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.name}
    return {name: Reader("onnx").attribute(value, schema.name, {}) for name, value in given.items()}


def check_attributes(schema: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items() if schema is not None else ():
        if name in schema.attributes:
            kind = schema.attributes[name].type.name
            items = value if kind.endswith("S") and isinstance(value, list) else [value]
            if not all(isinstance(item, _KINDS.get(kind.removesuffix("S"), object)) for item in items):
                raise ParseError(f"its attribute {name} must be of type {kind}")


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _type_of(value: Value | None) -> bytes:
    if value is None:
        return b""
    code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy)
    shape = [str(size) if size.const is None else size.const for size in value.dims]
    return bytes(onnx.helper.make_tensor_type_proto(code, shape).SerializeToString())


def _version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def body_of(
    schema: Any, call: Call, attributes: Mapping[str, Any], inputs: Sequence[Value | None], opsets: Opsets
) -> Graph:
    """The body for a call, which may depend on its attributes and on the types of its inputs."""
    opset = opsets[call.domain]
    if schema.has_context_dependent_function:
        node = onnx.helper.make_node(call.op_type, call.inputs, call.outputs, domain=call.domain)
        version = _version(schema.context_dependent_function_opset_versions, opset)
        types = list(map(_type_of, inputs))
        try:
            for name, value in attributes.items():
                if name in schema.attributes and not isinstance(value, Known):
                    kind, value = schema.attributes[name].type, value.proto if isinstance(value, Graph) else value
                    node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
            text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except Exception as error:  # onnx's own, whose classes vary
            raise ParseError(f"its inputs or attributes are not valid: {error}") from None
    else:
        text = schema.get_function_with_opset_version(_version(schema.function_opset_versions, opset))
    if not text:
        raise ParseError("its inputs or attributes are not valid")
    body = Reader("onnx").function(onnx.FunctionProto.FromString(text), opsets)
    body.defaults.update(defaults_of(schema))
    return body
