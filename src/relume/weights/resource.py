"""The framing of NVIDIA's weight resource: a length, then named records back to back."""

import struct
from collections.abc import Mapping

from relume.errors import RelumeError
from relume.weights.container import Bytes
from relume.weights.records import MAX_RECORDS

_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<QQQI")  # bytes left in the record (twice), payload bytes, kind
_TRAILER = struct.Struct("<QQI")  # zero, the rank, and the payload's length in pairs of bytes
_MAX_NAME = 64


def split(resource: memoryview) -> dict[str, memoryview]:
    """Each record's payload, by name, without copying."""
    size = len(resource)
    if size < _LENGTH.size or _LENGTH.unpack_from(resource)[0] != size:
        raise RelumeError(f"Its weights are {size:,} bytes, which is not the length they declare.")
    records: dict[str, memoryview] = {}
    position = _LENGTH.size
    while position < size:
        damaged = RelumeError(f"The record at byte {position} of its weights is damaged.")
        name_start = position + _LENGTH.size
        if name_start > size:
            raise damaged
        name_end = name_start + _LENGTH.unpack_from(resource, position)[0]
        start = name_end + _HEADER.size
        if name_end - name_start > _MAX_NAME or start > size or len(records) == MAX_RECORDS:
            raise damaged
        name = bytes(resource[name_start:name_end]).decode("ascii", "replace")
        left, again, length, kind = _HEADER.unpack_from(resource, name_end)
        position = start + length + _TRAILER.size
        if not left == again == length + 40 or position > size or name in records:
            raise damaged
        if (kind, *_TRAILER.unpack_from(resource, start + length)[1:]) != (1, 1, length // 2):
            raise damaged
        records[name] = resource[start : start + length]
    return records


def join(records: Mapping[str, Bytes]) -> bytes:
    parts: list[Bytes] = []
    for name, payload in records.items():
        length = len(payload)
        parts += [_LENGTH.pack(len(name)), name.encode("ascii")]
        parts += [_HEADER.pack(length + 40, length + 40, length, 1), payload]
        parts.append(_TRAILER.pack(0, 1, length // 2))
    return b"".join([_LENGTH.pack(_LENGTH.size + sum(map(len, parts))), *parts])
