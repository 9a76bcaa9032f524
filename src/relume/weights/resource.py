"""The framing of NVIDIA's weight resource: a length, then named records back to back."""

import struct

from relume.errors import RelumeError

_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<QQQI")  # bytes left in the record (twice), payload bytes, kind
_TRAILER_BYTES = 20
_MAX_NAME, _MAX_RECORDS = 64, 1024


def split(resource: memoryview) -> dict[str, memoryview]:
    """Each record's payload, by name, without copying."""
    size = len(resource)
    if size < _LENGTH.size or _LENGTH.unpack_from(resource)[0] != size:
        raise RelumeError(f"Its weights are {size} bytes, which is not the length they declare.")
    records: dict[str, memoryview] = {}
    position = _LENGTH.size
    while position < size:
        damaged = RelumeError(f"The record at byte {position} of its weights is damaged.")
        name_start = position + _LENGTH.size
        if name_start > size:
            raise damaged
        name_end = name_start + _LENGTH.unpack_from(resource, position)[0]
        start = name_end + _HEADER.size
        if name_end - name_start > _MAX_NAME or start > size or len(records) == _MAX_RECORDS:
            raise damaged
        name = bytes(resource[name_start:name_end]).decode("ascii", "replace")
        left, again, length, _ = _HEADER.unpack_from(resource, name_end)
        position = start + length + _TRAILER_BYTES
        if not left == again == length + 40 or position > size or name in records:
            raise damaged
        records[name] = resource[start : start + length]
    return records
