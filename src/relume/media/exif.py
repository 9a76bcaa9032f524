"""Which way up EXIF and XMP say that a picture is."""

import logging
import re
import struct
from pathlib import Path

from PIL import Image

from relume.media.orientation import Orientation

PREFIX = b"Exif\0\0"
_ORIENTATION = 0x0112
_IN_XMP = re.compile(rb"""(tiff:Orientation(?:=["']|>))([1-8])""")
_log = logging.getLogger("relume")


def bare(exif: object) -> bytes | None:
    return exif.removeprefix(PREFIX) or None if isinstance(exif, bytes) else None


def _field(exif: bytes) -> tuple[str, int] | None:
    """The struct format and the place of the orientation's value."""
    order = {b"II": "<", b"MM": ">"}[exif[:2]]
    (start,) = struct.unpack_from(order + "I", exif, 4)
    (count,) = struct.unpack_from(order + "H", exif, start)
    for entry in range(start + 2, start + 2 + 12 * count, 12):
        tag, kind, _, _ = struct.unpack_from(order + "HHII", exif, entry)
        if tag == _ORIENTATION:
            return order + ("I" if kind == 4 else "H"), entry + 8
    return None


def orientation(path: Path, exif: bytes | None, xmp: bytes | None) -> Orientation:
    try:
        if exif and (field := _field(exif)):
            return Orientation.from_exif(struct.unpack_from(field[0], exif, field[1])[0])
    except (KeyError, struct.error):
        _log.warning("The EXIF data of %s is unreadable, so it is taken to be upright.", path)
    match = _IN_XMP.search(xmp or b"")
    return Orientation.from_exif(match and int(match[2]))


def code(turn: Orientation) -> int:
    return next(number for number in range(1, 9) if Orientation.from_exif(number) == turn)


def turned(exif: bytes | None, turn: Orientation) -> bytes | None:
    """`exif`, saying `turn`. The value is changed in place, as makers' notes hold offsets."""
    try:
        field = _field(exif) if exif else None
    except (KeyError, struct.error):
        if turn == Orientation():
            return exif
        exif = field = None
    if exif and field:
        changed = bytearray(exif)
        struct.pack_into(field[0], changed, field[1], code(turn))
        return bytes(changed)
    if turn == Orientation():
        return exif
    tags = Image.Exif()
    tags.load(exif or b"")
    tags[_ORIENTATION] = code(turn)
    return bare(tags.tobytes())


def turned_xmp(xmp: bytes | None, turn: Orientation) -> bytes | None:
    return xmp and _IN_XMP.sub(lambda match: b"%s%d" % (match[1], code(turn)), xmp)
