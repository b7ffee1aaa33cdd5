"""Parses a model's file, but leaves the bytes of its large weights where they lie. Protobuf would copy them twice."""

from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import DecodeError

Raw = dict[int, memoryview]  # by the position of the initializer
_LARGE = 1 << 16
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for number, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * number
        if byte < 128:
            return value, at + number + 1
    raise DecodeError("a number does not end")


def _fields(message: Any, data: memoryview, name: str) -> Iterator[memoryview]:
    """The contents of each field called `name`. All others are merged into `message`."""
    wanted = message.DESCRIPTOR.fields_by_name[name].number << 3 | _BYTES
    merged = end = 0
    while end < len(data):
        start = end
        tag, end = _varint(data, start)
        size = {_FIXED64: 8, _FIXED32: 4}.get(tag & 7, 0)
        if tag & 7 in (_VARINT, _BYTES):
            value, end = _varint(data, end)
            size = value if tag & 7 == _BYTES else 0
        end += size
        if tag == wanted and end <= len(data):
            message.MergeFromString(bytes(data[merged:start]))
            yield data[end - size : end]
            merged = end
    message.MergeFromString(bytes(data[merged:]))


def parse(content: memoryview) -> tuple[onnx.ModelProto, Raw]:
    model = onnx.ModelProto()
    raw: Raw = {}
    for graph in _fields(model, content, "graph"):
        for weight in _fields(model.graph, graph, "initializer"):
            tensor = model.graph.initializer.add()
            for data in _fields(tensor, weight, "raw_data"):
                if len(data) < _LARGE:
                    tensor.raw_data = bytes(data)
                else:
                    raw[len(model.graph.initializer) - 1] = data
    return model, raw
