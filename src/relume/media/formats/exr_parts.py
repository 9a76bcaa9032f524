"""An OpenEXR file as parts, whose attributes and compressed blocks are plain bytes.

So a part that is not rendered is copied without being decoded, be it deep, mipmapped or lossy,
and attributes of any type come through as they were.
"""

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from relume.media.formats import EXR

Attributes = dict[bytes, tuple[bytes, bytes]]  # the type and the value of each
_TILED, _LONG_NAMES, _DEEP, _MULTIPART = 0x200, 0x400, 0x800, 0x1000


@dataclass(frozen=True)
class Part:
    attributes: Attributes
    blocks: list[tuple[int, bytes]]  # in the file's order, with each one's place in the table

    def value(self, name: bytes) -> bytes:
        return self.attributes.get(name, (b"", b""))[1]

    @property
    def is_deep(self) -> bool:
        return self.value(b"type").startswith(b"deep")

    @property
    def window(self) -> tuple[int, int, int, int]:
        """Left, top, width and height."""
        left, top, right, bottom = struct.unpack("<4i", self.value(b"dataWindow"))
        return left, top, right - left + 1, bottom - top + 1

    @property
    def channels(self) -> list[str]:
        rest, names = self.value(b"channels"), []
        while len(rest) > 1:
            name, _, rest = rest.partition(b"\0")
            names.append(name.decode())
            rest = rest[16:]
        return names


def _exactly(file: BinaryIO, length: int, size: int) -> bytes:
    if not 0 <= length <= size - file.tell():
        raise EOFError("it ends too soon")
    return file.read(length)


def _name(file: BinaryIO) -> bytes:
    start = file.tell()
    name, ended, _ = file.read(256).partition(b"\0")
    if not ended:
        raise ValueError("a name in its header has no end")
    file.seek(start + len(name) + 1)
    return name


def _attributes(file: BinaryIO, size: int) -> Attributes:
    attributes = {}
    while name := _name(file):
        kind = _name(file)
        attributes[name] = kind, _exactly(file, struct.unpack("<i", file.read(4))[0], size)
    return attributes


def _block(file: BinaryIO, part: Part, size: int) -> bytes:
    place = 16 if b"tiles" in part.attributes and b"scan" not in part.value(b"type") else 4
    head = _exactly(file, place + (24 if part.is_deep else 4), size)
    lengths = struct.unpack_from("<QQ" if part.is_deep else "<i", head, place)
    return head + _exactly(file, sum(lengths), size)


def split(file: BinaryIO, admit: Callable[[int, int], None]) -> list[Part]:
    """`admit` is given each part's size before any block is read."""
    size = file.seek(0, io.SEEK_END)
    file.seek(4)
    several = struct.unpack("<I", file.read(4))[0] & _MULTIPART
    parts = [Part(_attributes(file, size), [])]
    while several and (attributes := _attributes(file, size)):
        parts.append(Part(attributes, []))
    tables, first = [], size
    for part in parts:
        admit(*part.window[2:])
    for part in parts:
        # A file of one part need not count its blocks: its table ends where they begin.
        count, table = int.from_bytes(part.value(b"chunkCount"), "little"), list[int]()
        while len(table) < count if several else file.tell() < first:
            table.append(*struct.unpack("<Q", file.read(8)))
            if not file.tell() <= table[-1] < size:
                raise EOFError("it was never written to the end")
            first = min(first, table[-1])
        tables.append(table)
    room = size
    for part, table in zip(parts, tables, strict=True):
        for index, offset in sorted(enumerate(table), key=lambda entry: entry[1]):
            file.seek(offset + (4 if several else 0))
            part.blocks.append((index, _block(file, part, size)))
            if (room := room - len(part.blocks[-1][1])) < 0:
                raise ValueError("its blocks overlap")
    return parts


def _header(part: Part, counted: bool) -> bytes:
    attributes = dict(part.attributes)
    if counted or b"chunkCount" in attributes:
        attributes[b"chunkCount"] = b"int", struct.pack("<i", len(part.blocks))
    entries = (
        b"%s\0%s\0%s%s" % (name, kind, struct.pack("<i", len(value)), value)
        for name, (kind, value) in attributes.items()
    )
    return b"".join([*entries, b"\0"])


def join(file: BinaryIO, parts: list[Part]) -> None:
    several = len(parts) > 1
    flags = _MULTIPART if several else _TILED * (b"tiles" in parts[0].attributes)
    flags |= _DEEP * any(part.is_deep for part in parts)
    for part in parts:
        kinds = (kind for kind, _ in part.attributes.values())
        names = [*part.attributes, *kinds, *map(str.encode, part.channels)]
        flags |= _LONG_NAMES * (max(map(len, names)) > 31)
    head = [EXR.signatures[0], struct.pack("<I", 2 | flags)]
    head += [*(_header(part, several) for part in parts), b"\0" * several]
    position = sum(map(len, head)) + 8 * sum(len(part.blocks) for part in parts)
    file.writelines(head)
    for part in parts:
        table = [0] * len(part.blocks)
        for index, block in part.blocks:
            table[index] = position
            position += 4 * several + len(block)
        file.write(struct.pack(f"<{len(table)}Q", *table))
    for number, part in enumerate(parts):
        for _, block in part.blocks:
            file.writelines([struct.pack("<i", number) * several, block])
