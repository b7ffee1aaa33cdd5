"""Reads ONNX's messages into plain graphs."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from texpr.errors import MissingFile, ParseError, Unsupported
from texpr.ir.dtypes import Array, dtype_of
from texpr.onnx import wire
from texpr.onnx.values import Known, element_type, known

Opsets = dict[str, int]
REFUSED = known(False, name="refused")  # stands for a value that texpr cannot have, so that an import finds all such


@dataclass(frozen=True)
class Reference:
    """An attribute inside a function that takes the value of one of the call's."""

    name: str


@dataclass(frozen=True)
class Call:
    domain: str
    op_type: str
    overload: str
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def kind(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type


@dataclass(frozen=True)
class Graph:
    """A model's graph, a branch or a function's body."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    calls: list[Call]
    opsets: Opsets
    weights: dict[str, Known] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # of a function's attributes
    proto: onnx.GraphProto | None = None  # of a graph that is an attribute, for a function that is built around it

    def all_calls(self) -> Iterator[Call]:
        for call in self.calls:
            yield call
            for value in call.attributes.values():
                yield from value.all_calls() if isinstance(value, Graph) else ()


def parse(content: Array, path: Path) -> tuple[onnx.ModelProto, wire.Raw]:
    try:
        return wire.parse(content.data)
    except DecodeError:
        problem = _lfs_pointer(content[:64].tobytes()) or "truncated, or not an ONNX model"
        raise ParseError(f"{path} is {problem}") from None


def check_names(model: onnx.ModelProto, origin: str) -> None:
    """Protobuf gives bytes for text that is not UTF-8."""
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        for name in _named_fields(message.DESCRIPTOR):
            value = getattr(message, name)
            if isinstance(value, Message):
                pending += [value] * message.HasField(name)
            elif not isinstance(value, str):
                for item in [value] if isinstance(value, bytes) else value:
                    if isinstance(item, bytes):
                        raise ParseError(f"{origin} is damaged: the name {item!r} is not UTF-8 text")
                    pending += [item] * isinstance(item, Message)


@functools.cache
def _named_fields(kind: Any) -> list[str]:
    """Returns the names of the fields that hold text or messages, and that the importer reads."""
    unread = ("doc_string", "metadata_props", "producer_name", "producer_version", "value_info", "denotation")
    return [f.name for f in kind.fields if f.type in (f.TYPE_STRING, f.TYPE_MESSAGE) and f.name not in unread]


def _lfs_pointer(content: bytes) -> str | None:
    is_pointer = content.startswith(b"version https://git-lfs")
    return "a Git LFS pointer; fetch the real file with `git lfs pull`" if is_pointer else None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in imports}


def _elements(data: Array, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """Returns the array that some bytes hold. A file has two 4-bit integers in each, and an array has one."""
    if dtype_of(dtype).bits < 8:
        data = np.stack([data & 15, data >> 4], 1).reshape(-1)[: math.prod(shape)]
    return data.view(dtype).reshape(tuple(shape))


class Reader:
    """`path` is the model's file, beside which its external data lies."""

    def __init__(self, origin: str, path: Path | None = None) -> None:
        self.origin, self.path = origin, path
        self.self_contained = True
        self.obstacles: list[tuple[str, str]] = []  # why texpr cannot take a weight, and its name

    def graph(self, proto: onnx.GraphProto, opsets: Opsets, raw: wire.Raw | None = None) -> Graph:
        weights = {w.name: self.tensor(w, w.name, (raw or {}).get(n)) for n, w in enumerate(proto.initializer)}
        weights |= {s.values.name: self._sparse(s, s.values.name) for s in proto.sparse_initializer}
        inputs, outputs = (tuple(value.name for value in side) for side in (proto.input, proto.output))
        return Graph(inputs, outputs, self._calls(proto.node, opsets), opsets, weights)

    def function(self, proto: onnx.FunctionProto, opsets: Opsets) -> Graph:
        opsets = opsets | opsets_of(proto.opset_import)
        defaults = {a.name: self.attribute(a, a.name, opsets) for a in proto.attribute_proto}
        return Graph(tuple(proto.input), tuple(proto.output), self._calls(proto.node, opsets), opsets, {}, defaults)

    def _calls(self, nodes: Sequence[onnx.NodeProto], opsets: Opsets) -> list[Call]:
        calls = []
        for number, node in enumerate(nodes):
            label = node.name or next(filter(None, node.output), f"node {number}")
            attributes = {a.name: self.attribute(a, label, opsets) for a in node.attribute}
            names = tuple(node.input), tuple(node.output)
            calls.append(Call(_domain(node.domain), node.op_type, node.overload, label, *names, attributes))
        return calls

    def attribute(self, proto: onnx.AttributeProto, owner: str, opsets: Opsets) -> Any:
        if proto.ref_attr_name:
            return Reference(proto.ref_attr_name)
        try:
            value = onnx.helper.get_attribute_value(proto)
        except ValueError:
            raise ParseError(f"the attribute {proto.name} of {owner} in {self.origin} is damaged") from None
        match proto.type:
            case proto.GRAPH:
                return replace(self.graph(value, opsets), proto=value)
            case proto.TENSOR:
                return self.tensor(value, owner)
            case proto.SPARSE_TENSOR:
                return self._sparse(value, owner)
            case proto.STRINGS:
                return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if proto.type == proto.STRING else value

    def tensor(self, proto: onnx.TensorProto, name: str, raw: memoryview | None = None) -> Known:
        try:
            dtype = element_type(proto.data_type).numpy
        except Unsupported as error:
            self.obstacles.append((str(error), name))
            return REFUSED
        if onnx.external_data_helper.uses_external_data(proto):
            return known(self._external(proto, name, dtype), name=name)
        try:
            if raw is not None:
                return known(_elements(np.frombuffer(raw.toreadonly(), np.uint8), dtype, proto.dims), name=name)
            return known(onnx.numpy_helper.to_array(proto), name=name)
        except (ValueError, TypeError) as error:
            raise ParseError(f"{self.origin} has a damaged weight, {name}: {error}") from None

    def _sparse(self, proto: onnx.SparseTensorProto, name: str) -> Known:
        values, at = (self.tensor(part, name).array for part in (proto.values, proto.indices))
        try:
            dense = np.zeros(tuple(proto.dims), values.dtype)
            dense[np.unravel_index(at, dense.shape) if at.ndim == 1 else tuple(at.T)] = values
        except (ValueError, IndexError, TypeError, MemoryError) as error:
            raise ParseError(f"{self.origin} has a damaged weight, {name}: {error}") from None
        return known(dense, name=name)

    def _file(self, location: str, about: str) -> Path:
        if self.path is None:
            raise MissingFile(f"{about}, which was not loaded; give the path of the model's file instead")
        file = self.path.parent / location
        # A model hub's cache links both the model and its data into another folder.
        folders = (os.path.realpath(self.path.parent), os.path.dirname(os.path.realpath(self.path)))
        is_plain = "\0" not in location and not os.path.isabs(location) and ".." not in Path(location).parts
        if not is_plain or not any(Path(os.path.realpath(file)).is_relative_to(folder) for folder in folders):
            raise ParseError(f"{about}, which is outside the model's folder")
        if not file.is_file():
            raise ParseError(f"{about}, which is missing; copy it to {self.path.parent} with the model")
        return file

    def _external(self, proto: onnx.TensorProto, name: str, dtype: np.dtype[Any]) -> Array:
        self.self_contained = False
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, count = entries.get("location", ""), math.prod(proto.dims)
        about = f"{self.origin} keeps {name} as external data in {location!r}"
        file, size = self._file(location, about), (count * dtype_of(dtype).bits + 7) // 8
        offset = entries.get("offset", "0")
        if not offset.isdecimal() or entries.get("length", str(size)) != str(size) or min(proto.dims, default=0) < 0:
            raise ParseError(f"{about}, with an offset or a length that does not fit its shape")
        try:
            with file.open("rb") as data:
                if pointer := _lfs_pointer(data.read(64)):
                    raise ParseError(f"{about}, which is {pointer}")
                if file.stat().st_size < int(offset) + size:
                    raise ParseError(f"{about}, which is truncated")
                data.seek(int(offset))
                return _elements(np.fromfile(data, np.uint8, size), dtype, proto.dims)
        except OSError as error:
            raise ParseError(f"{about}, which cannot be read: {error.strerror}") from None
