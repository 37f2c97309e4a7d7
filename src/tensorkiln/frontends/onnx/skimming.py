"""Reading an ONNX file without its large initializers, which become external data in that same file.

Protobuf would hold the file, its parsed copy and then each array. This walks just enough of the wire format to step
over `ModelProto.graph.initializer.raw_data`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import onnx

_PATH = (onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER)
_FEWEST_SKIPPED_BYTES = 64 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def skimmed(stream: BinaryIO, name: str) -> bytes:
    """The model in the file of that name. Raises ValueError if it is not protobuf."""
    return b"".join(_message(stream, 0, stream.seek(0, os.SEEK_END), name, _PATH))


def _message(stream: BinaryIO, start: int, stop: int, name: str, path: Sequence[int]) -> Iterator[bytes]:
    """`path` has the numbers of the fields that lead from this message to a tensor."""
    tensor = onnx.TensorProto()
    while stream.seek(start) < stop:
        number, kind = divmod(tag := _read_varint(stream), 8)
        if kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES) or not number:
            raise ValueError
        length = _FIXED_BYTES.get(kind) or _read_varint(stream) * (kind == _DELIMITED)
        if (end := (first := stream.tell()) + length) > stop:
            raise ValueError
        if length >= _FEWEST_SKIPPED_BYTES and path and number == path[0]:
            inner = b"".join(_message(stream, first, end, name, path[1:]))
            yield _varint(tag) + _varint(len(inner)) + inner
        elif length >= _FEWEST_SKIPPED_BYTES and not path and number == onnx.TensorProto.RAW_DATA_FIELD_NUMBER:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", name), ("offset", first), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))
        else:
            stream.seek(start)
            yield stream.read(end - start)
        start = end
    yield tensor.SerializeToString()  # Of a field that comes twice, the last counts.


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for place in range(_LONGEST_VARINT):
        (byte,) = stream.read(1)
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number
    raise ValueError


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
