"""What EXIF and XMP say of an image's orientation and size. A size is that of the stored pixels."""

import contextlib
import logging
import re
import struct
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from PIL import Image

from relume.media.pixels import Orientation

PREFIX = b"Exif\0\0"
_ORIENTATION = 0x0112
_IN_XMP = re.compile(rb"""(tiff:Orientation(?:=["']|>))([1-8])""")

_EXIF_DIRECTORY, _SHORT, _LONG, _RATIONAL = 0x8769, 3, 4, 5
_AXES = {0x0100: 0, 0x0101: 1, 0xA002: 0, 0xA003: 1}
_PER_UNIT = (0xA20E, 0xA20F)  # of the sensor, from which programs work out the angle of view
_SIZES_IN_XMP = re.compile(
    rb"""(?P<name>\b(?:(?P<x>tiff:ImageWidth|exif:PixelXDimension)"""
    rb"""|(?P<y>tiff:ImageLength|exif:PixelYDimension)|GPano:\w{1,40}Pixels)"""
    rb"""(?:=["']|>))(?P<value>\d{1,9})(?=["'<])"""
)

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


def _entries(exif: bytes, order: str, pointer: int) -> Iterator[tuple[int, int, int]]:
    """The tag, type and place of each single value in the directory that `pointer` leads to."""
    (start,) = struct.unpack_from(order + "I", exif, pointer)
    (count,) = struct.unpack_from(order + "H", exif, start)
    for entry in range(start + 2, start + 2 + 12 * count, 12):
        tag, kind, values = struct.unpack_from(order + "HHI", exif, entry)
        if values == 1:
            yield tag, kind, entry + 8


def resized_exif(exif: bytes, size: tuple[int, int], factor: float) -> bytes:
    """The values are changed in place, as makers' notes hold offsets."""
    changed = bytearray(exif)
    with contextlib.suppress(KeyError, struct.error, ZeroDivisionError):  # no viewer reads it
        order = {b"II": "<", b"MM": ">"}[exif[:2]]
        entries = list(_entries(exif, order, 4))
        for place in [place for tag, _, place in entries if tag == _EXIF_DIRECTORY][:1]:
            entries += _entries(exif, order, place)
        for tag, kind, place in entries:
            if tag in _AXES and kind in (_SHORT, _LONG):
                struct.pack_into(order + "HI"[kind - _SHORT], changed, place, size[_AXES[tag]])
            elif tag in _PER_UNIT and kind == _RATIONAL:
                (start,) = struct.unpack_from(order + "I", exif, place)
                old = Fraction(*struct.unpack_from(order + "II", exif, start))
                new = (old * Fraction(factor)).limit_denominator(1000)
                struct.pack_into(order + "II", changed, start, new.numerator, new.denominator)
    return bytes(changed)


def resized_xmp(xmp: bytes, size: tuple[int, int], factor: float) -> bytes:
    def corrected(match: re.Match[bytes]) -> bytes:
        scaled = round(int(match["value"]) * factor)
        return b"%s%d" % (
            match["name"],
            size[0] if match["x"] else size[1] if match["y"] else scaled,
        )

    return _SIZES_IN_XMP.sub(corrected, xmp)
