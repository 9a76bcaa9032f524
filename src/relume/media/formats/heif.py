"""What HEIC and AVIF share: all but the codec.

The encoders cannot state everything that a picture says, so what they make is taken apart and
described here. Items that are not part of the picture, such as a gain map, are carried over.
"""

import itertools
import logging
import struct
from dataclasses import replace
from typing import Any

from relume.media import exif
from relume.media import space as spaces
from relume.media.formats import boxes, heif_items, pillow
from relume.media.formats.heif_items import Container, Item, Property
from relume.media.orientation import Orientation
from relume.media.picture import Metadata, Picture, Request

_XMP = b"application/rdf+xml"
_ALPHA = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1")
# Properties that the encoder or this module sets afresh.
_REMADE = {
    b"av1C", b"hvcC", b"ispe", b"pixi", b"colr", b"clap", b"irot", b"imir", b"pasp", b"mdcv",
    b"clli", b"a1op", b"a1lx", b"lsel",
}  # fmt: skip
_log = logging.getLogger("relume")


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
        found = [(b"irot", bytes([angle]), True)] * bool(angle) + [(b"imir", b"\1", True)] * mirror
        if _orientation(found) == turn:
            break
    return found


def _is_alpha(item: Item) -> bool:
    return (item.get(b"auxC") or b"")[4:].startswith(_ALPHA)


def _attached(container: Container, reference: bytes) -> dict[int, Item]:
    items = container.items.items()
    return {number: item for number, item in items if container.primary in item.targets(reference)}


def _notes(container: Container) -> tuple[int | None, int | None]:
    """The numbers of the picture's EXIF and XMP."""
    notes = _attached(container, b"cdsc").items()
    return (
        next((number for number, item in notes if item.kind == b"Exif"), None),
        next((number for number, item in notes if _XMP in item.names), None),
    )


def _others(container: Container) -> dict[int, Item]:
    """All but the picture, with its alpha, thumbnails, tiles, EXIF and XMP."""
    alpha = [number for number, item in _attached(container, b"auxl").items() if _is_alpha(item)]
    parts = {container.primary, *alpha, *_attached(container, b"thmb")}
    parts |= {tile for number in parts for tile in container.items[number].targets(b"dimg")}
    return {n: item for n, item in container.items.items() if n not in {*parts, *_notes(container)}}


def tiles(container: Container) -> list[Item]:
    """The picture and the coded items that it is made of."""
    primary = container.items[container.primary]
    return [primary, *(container.items[number] for number in primary.targets(b"dimg"))]


def describe(container: Container, request: Request, samples_like: Any) -> dict[str, Any]:
    """The fields of a `Picture`."""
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
        "own": Container(
            container.brands,
            container.primary,
            {**others, container.primary: Item(b"", properties=kept)},
            container.groups,
        ),
        "own_names": (
            *["the gain map or other attached items"] * bool(others),
            *(f"the {kind.decode('latin-1')} property" for kind, _, _ in kept),
        ),
    }


def codes(picture: Picture) -> tuple[int, int]:
    """The primaries and transfer to give the encoder. Beside a profile they are unspecified."""
    return picture.space.codes or ((2, 2) if picture.space.icc else (1, 13))


def _properties(picture: Picture) -> list[Property]:
    metadata, icc = picture.metadata, picture.space.icc
    contents = {
        b"colr": icc and b"prof" + icc,
        b"pasp": metadata.aspect != 1 and struct.pack(">II", *pillow.ratio(metadata.aspect)),
        b"mdcv": metadata.mastering,
        b"clli": metadata.light_level and struct.pack(">HH", *metadata.light_level),
    }
    return [(kind, content, False) for kind, content in contents.items() if content]


def described(encoded: bytes, picture: Picture) -> bytes:
    """The file that an encoder made of `picture.samples()`, with all else that is known."""
    made = heif_items.parse(encoded)
    old = picture.own or Container(made.brands, 1, {1: Item(b"")})
    # The picture keeps its number, so that references to it hold. Groups have numbers too.
    groups = [int.from_bytes(group[4:8]) for _, group in boxes.split(old.groups or b"")]
    free = (n for n in itertools.count(1) if n not in old.items and n not in groups)
    numbers = {n: old.primary if n == made.primary else next(free) for n in made.items}
    items = dict(old.items)
    for number, item in made.items.items():
        item.references = [(k, [numbers[n] for n in targets]) for k, targets in item.references]
        if number == made.primary:
            # What describes the picture must come before what turns it.
            item.properties[:0] = _properties(picture) + items[old.primary].properties
        if number == made.primary or _is_alpha(item):
            item.properties += _turning(picture.orientation)
        items[numbers[number]] = item
    about = [(b"cdsc", [old.primary])]
    if tags := picture.metadata.exif:
        data = (6).to_bytes(4) + exif.PREFIX + tags
        items[next(free)] = Item(b"Exif", hidden=True, data=data, references=about)
    if xmp := picture.metadata.xmp:
        items[next(free)] = Item(b"mime", b"\0%s\0" % _XMP, True, xmp, references=about)
    brands = made.brands + b"tmap" * any(item.kind == b"tmap" for item in items.values())
    return heif_items.build(Container(brands, old.primary, items, old.groups))
