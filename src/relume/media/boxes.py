"""ISO-BMFF (ISO/IEC 14496-12) boxes, which MP4, HEIC, AVIF and JPEG XL are made of."""

import struct
from collections.abc import Iterator


def split(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The type and the content of each."""
    position = 0
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        header = 16 if length == 1 else 8
        if length == 1:
            (length,) = struct.unpack_from(">Q", data, position + 8)
        length = length or len(data) - position
        if length < header:
            raise ValueError("a box is shorter than its header")
        yield kind, data[position + header : position + length]
        position += length


def box(kind: bytes, *parts: bytes) -> bytes:
    return b"".join([struct.pack(">I4s", 8 + sum(map(len, parts)), kind), *parts])


class Fields:
    """Reads big-endian numbers in order."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0

    def take(self, size: int) -> int:
        self._position += size
        if self._position > len(self._data):
            raise ValueError("a box ends too soon")
        return int.from_bytes(self._data[self._position - size : self._position])

    def rest(self) -> bytes:
        return self._data[self._position :]
