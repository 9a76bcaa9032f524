"""HEIF (ISO/IEC 23008-12), the container that HEIC and AVIF share: all but the codec.

The encoders cannot state everything that an image says, so what they make is taken apart into
items, properties and references, and described here. Items that are not part of the image, such as
a gain map, are carried over.
"""

import itertools
import logging
import struct
from dataclasses import dataclass, field, replace
from typing import Any

from relume.media import boxes
from relume.media.boxes import Fields, box
from relume.media.colour import space as spaces
from relume.media.image import DecodedImage, Metadata, ReadRequest, exif, pillow
from relume.media.pixels import Orientation

Property = tuple[bytes, bytes, bool]  # its type, its content, and whether a reader must know it
_VERSION_0 = bytes(4)

_XMP = b"application/rdf+xml"
_ALPHA = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1")
# Properties that the encoder or this module sets afresh.
_REMADE = {
    b"av1C", b"hvcC", b"ispe", b"pixi", b"colr", b"clap", b"irot", b"imir", b"pasp", b"mdcv",
    b"clli", b"a1op", b"a1lx", b"lsel",
}  # fmt: skip

_log = logging.getLogger("relume")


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
class HeifFile:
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


def parse(data: bytes) -> HeifFile:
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
    return HeifFile(top[b"ftyp"], int.from_bytes(meta[b"pitm"][4:]), items, meta.get(b"grpl"))


def _meta(container: HeifFile, start: int) -> bytes:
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


def build(container: HeifFile) -> bytes:
    brands = box(b"ftyp", container.brands)
    start = len(brands) + len(_meta(container, 0)) + 8
    data = box(b"mdat", *(item.data for _, item in sorted(container.items.items())))
    return brands + _meta(container, start) + data


def _orientation(properties: list[Property]) -> Orientation:
    transpose = flip_x = flip_y = False
    for kind, content, _ in properties:
        for _ in range(content[0] & 3 if kind == b"irot" else 0):  # quarter turns, anticlockwise
            transpose, flip_x, flip_y = not transpose, flip_y, not flip_x
        if kind == b"imir":
            flip_x, flip_y = (not flip_x, flip_y) if content[0] & 1 else (flip_x, not flip_y)
    return Orientation(transpose, flip_x, flip_y)


def _turning(turn: Orientation) -> list[Property]:
    for mirror, angle in itertools.product((False, True), range(4)):
        found: list[Property] = [(b"irot", bytes([angle]), True)] if angle else []
        if mirror:
            found.append((b"imir", b"\1", True))
        if _orientation(found) == turn:
            break
    return found


def _is_alpha(item: Item) -> bool:
    return (item.get(b"auxC") or b"")[4:].startswith(_ALPHA)


def _attached(container: HeifFile, reference: bytes) -> dict[int, Item]:
    items = container.items.items()
    return {number: item for number, item in items if container.primary in item.targets(reference)}


def _notes(container: HeifFile) -> tuple[int | None, int | None]:
    """The numbers of the image's EXIF and XMP."""
    notes = _attached(container, b"cdsc").items()
    return (
        next((number for number, item in notes if item.kind == b"Exif"), None),
        next((number for number, item in notes if _XMP in item.names), None),
    )


def _others(container: HeifFile) -> dict[int, Item]:
    """All but the image, with its alpha, thumbnails, tiles, EXIF and XMP."""
    alpha = [number for number, item in _attached(container, b"auxl").items() if _is_alpha(item)]
    parts = {container.primary, *alpha, *_attached(container, b"thmb")}
    parts |= {tile for number in parts for tile in container.items[number].targets(b"dimg")}
    return {n: item for n, item in container.items.items() if n not in {*parts, *_notes(container)}}


def tiles(container: HeifFile) -> list[Item]:
    """The image and the coded items that it is made of."""
    primary = container.items[container.primary]
    return [primary, *(container.items[number] for number in primary.targets(b"dimg"))]


def describe(container: HeifFile, request: ReadRequest, samples_like: Any) -> dict[str, Any]:
    """The fields of a `DecodedImage`."""
    primary, parts = container.items[container.primary], tiles(container)[:2]

    def find(kind: bytes, *starts: bytes) -> bytes:
        found = (part.get(kind, start) for part in parts for start in starts or [b""])
        return next(filter(None, found), b"")

    icc, nclx = find(b"colr", b"prof", b"rICC")[4:] or None, find(b"colr", b"nclx")
    primaries, transfer, matrix = struct.unpack_from(">3H", nclx, 4) if nclx else (2, 2, 2)
    space = spaces.from_codes(primaries, transfer)
    if space.is_hdr:
        space = replace(space, icc=icc)
    elif icc or (primaries, transfer) == (2, 2):
        space = request.space(icc, samples_like)
    tags, xmp = (container.items[number].data if number else b"" for number in _notes(container))
    wide, tall = struct.unpack(">II", find(b"pasp") or bytes(8))
    others = _others(container)
    kept = [entry for entry in primary.properties if entry[0] not in _REMADE]
    if any(item.get(b"ispe") for item in others.values()):
        _log.info("Pictures attached to a HEIC or AVIF, such as a gain map, are not rendered.")
    return {
        "lossy": matrix != 0,
        "space": space,
        "orientation": _orientation(primary.properties),
        "metadata": Metadata(
            exif=exif.bare(tags[4 + int.from_bytes(tags[:4]) :]),
            xmp=xmp or None,
            aspect=wide / tall if wide and tall else 1.0,
            mastering=find(b"mdcv") or None,
            light_level=struct.unpack(">HH", find(b"clli")) if find(b"clli") else None,
        ),
        "premultiplied": bool(primary.targets(b"prem")),
        "own": HeifFile(
            container.brands,
            container.primary,
            {**others, container.primary: Item(b"", properties=kept)},
            container.groups,
        ),
        "own_names": (
            *(["the gain map or other attached items"] if others else []),
            *(f"the {kind.decode('latin-1')} property" for kind, _, _ in kept),
        ),
    }


def codes(image: DecodedImage) -> tuple[int, int]:
    """The primaries and transfer to give the encoder. Beside a profile they are unspecified."""
    return image.space.codes or ((2, 2) if image.space.icc else (1, 13))


def _properties(image: DecodedImage) -> list[Property]:
    metadata, icc = image.metadata, image.space.icc
    contents = {
        b"colr": icc and b"prof" + icc,
        b"pasp": metadata.aspect != 1 and struct.pack(">II", *pillow.ratio(metadata.aspect)),
        b"mdcv": metadata.mastering,
        b"clli": metadata.light_level and struct.pack(">HH", *metadata.light_level),
    }
    return [(kind, content, False) for kind, content in contents.items() if content]


def described(encoded: bytes, image: DecodedImage) -> bytes:
    """The file that an encoder made of `image.samples()`, with all else that is known."""
    made = parse(encoded)
    old = image.own or HeifFile(made.brands, 1, {1: Item(b"")})
    # The image keeps its number, so that references to it hold. Groups have numbers too.
    groups = [int.from_bytes(group[4:8]) for _, group in boxes.split(old.groups or b"")]
    free = (n for n in itertools.count(1) if n not in old.items and n not in groups)
    numbers = {n: old.primary if n == made.primary else next(free) for n in made.items}
    items = dict(old.items)
    for number, item in made.items.items():
        item.references = [(k, [numbers[n] for n in targets]) for k, targets in item.references]
        if number == made.primary:
            # What describes the image must come before what turns it.
            item.properties[:0] = _properties(image) + items[old.primary].properties
        if number == made.primary or _is_alpha(item):
            item.properties += _turning(image.orientation)
        items[numbers[number]] = item
    about = [(b"cdsc", [old.primary])]
    if tags := image.metadata.exif:
        data = (6).to_bytes(4) + exif.PREFIX + tags
        items[next(free)] = Item(b"Exif", hidden=True, data=data, references=about)
    if xmp := image.metadata.xmp:
        items[next(free)] = Item(b"mime", b"\0%s\0" % _XMP, True, xmp, references=about)
    brands = made.brands
    if any(item.kind == b"tmap" for item in items.values()):
        brands += b"tmap"
    return build(HeifFile(brands, old.primary, items, old.groups))
