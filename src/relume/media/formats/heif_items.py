"""The container of HEIC and AVIF: items, their properties, and the references between them."""

import struct
from dataclasses import dataclass, field

from relume.media.formats import boxes
from relume.media.formats.boxes import Fields, box

Property = tuple[bytes, bytes, bool]  # its type, its content, and whether a reader must know it
_VERSION_0 = bytes(4)


@dataclass
class Item:
    kind: bytes
    names: bytes = b"\0"  # its name, and for `mime` its media type
    hidden: bool = False
    data: bytes = b""
    properties: list[Property] = field(default_factory=list)
    references: list[tuple[bytes, list[int]]] = field(default_factory=list)

    def get(self, kind: bytes, start: bytes = b"") -> bytes | None:
        found = (c for k, c, _ in self.properties if k == kind and c.startswith(start))
        return next(found, None)

    def targets(self, kind: bytes) -> list[int]:
        return [number for k, numbers in self.references if k == kind for number in numbers]


@dataclass
class Container:
    brands: bytes
    primary: int
    items: dict[int, Item]
    groups: bytes | None = None


def _items(content: bytes) -> dict[int, Item]:
    items = {}
    for _, entry in boxes.split(content[8 if content[0] else 6 :]):
        fields = Fields(entry)
        version, flags = fields.take(1), fields.take(3)
        number, _, kind = fields.take(4 if version > 2 else 2), fields.take(2), fields.take(4)
        items[number] = Item(kind.to_bytes(4), fields.rest(), bool(flags & 1))
    return items


def _locate(items: dict[int, Item], content: bytes, sources: tuple[bytes, bytes]) -> None:
    fields = Fields(content)
    version, _, sizes = fields.take(1), fields.take(3), fields.take(2)
    offset_size, length_size, base_size, index_size = (sizes >> s & 15 for s in (12, 8, 4, 0))
    wide, room = 4 if version > 1 else 2, 2 * len(sources[0])
    for _ in range(fields.take(wide)):
        item, method = items[fields.take(wide)], fields.take(2) & 15 if version else 0
        _, base, pieces = fields.take(2), fields.take(base_size), []
        for _ in range(fields.take(2)):
            fields.take(index_size if version else 0)
            start, length = base + fields.take(offset_size), fields.take(length_size)
            pieces.append(sources[method][start : start + length if length else None])
            room -= len(pieces[-1]) + 1
            if len(pieces[-1]) < length or room < 0:
                raise ValueError("an item lies past its end")
        item.data = b"".join(pieces)


def _associate(items: dict[int, Item], content: bytes) -> None:
    parts = list(boxes.split(content))
    properties = list(boxes.split(dict(parts)[b"ipco"]))
    for fields in (Fields(part) for kind, part in parts if kind == b"ipma"):
        version, size = fields.take(1), 1 + (fields.take(3) & 1)
        for _ in range(fields.take(4)):
            item = items[fields.take(4 if version else 2)]
            for _ in range(fields.take(1)):
                essential, index = divmod(fields.take(size), 1 << 8 * size - 1)
                if index:
                    item.properties.append((*properties[index - 1], bool(essential)))


def parse(data: bytes) -> Container:
    top = {kind: content for kind, content in boxes.split(data) if kind in (b"ftyp", b"meta")}
    meta = dict(boxes.split(top[b"meta"][4:]))
    items = _items(meta[b"iinf"])
    _locate(items, meta[b"iloc"], (data, meta.get(b"idat", b"")))
    _associate(items, meta[b"iprp"])
    references = meta.get(b"iref", _VERSION_0)
    wide = 4 if references[0] else 2
    for kind, content in boxes.split(references[4:]):
        fields = Fields(content)
        item, count = items[fields.take(wide)], fields.take(2)
        item.references.append((kind, [fields.take(wide) for _ in range(count)]))
    return Container(top[b"ftyp"], int.from_bytes(meta[b"pitm"][4:]), items, meta.get(b"grpl"))


def _meta(container: Container, start: int) -> bytes:
    """`start` is the place in the file of the first item's data."""
    items, indices = sorted(container.items.items()), dict[tuple[bytes, bytes], int]()
    entries, places, links, references = [], [], [], []
    for number, item in items:
        head = struct.pack(">B3sH2x4s", 2, item.hidden.to_bytes(3), number, item.kind)
        entries.append(box(b"infe", head, item.names))
        places.append(struct.pack(">H2xHII", number, 1, start, len(item.data)))
        start += len(item.data)
        marks = [
            indices.setdefault((kind, content), len(indices) + 1) | essential << 15
            for kind, content, essential in item.properties
        ]
        if marks:
            links.append(struct.pack(f">HB{len(marks)}H", number, len(marks), *marks))
        for kind, targets in item.references:
            references.append(
                box(kind, struct.pack(f">HH{len(targets)}H", number, len(targets), *targets))
            )
    count = len(items).to_bytes(2)
    return box(
        b"meta",
        _VERSION_0,
        box(b"hdlr", bytes(8), b"pict", bytes(13)),
        box(b"pitm", _VERSION_0, container.primary.to_bytes(2)),
        box(b"iloc", _VERSION_0, b"\x44\0", count, *places),
        box(b"iinf", _VERSION_0, count, *entries),
        box(b"iref", _VERSION_0, *references) if references else b"",
        box(
            b"iprp",
            box(b"ipco", *(box(*entry) for entry in indices)),
            box(b"ipma", b"\0\0\0\1", len(links).to_bytes(4), *links),
        ),
        box(b"grpl", container.groups) if container.groups else b"",
    )


def build(container: Container) -> bytes:
    brands = box(b"ftyp", container.brands)
    start = len(brands) + len(_meta(container, 0)) + 8
    data = box(b"mdat", *(item.data for _, item in sorted(container.items.items())))
    return brands + _meta(container, start) + data
