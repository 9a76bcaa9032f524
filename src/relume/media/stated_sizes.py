"""Correcting what EXIF and XMP say in pixels. A size is that of the picture as it is stored."""

import contextlib
import re
import struct
from collections.abc import Iterator
from fractions import Fraction

_EXIF_DIRECTORY, _SHORT, _LONG, _RATIONAL = 0x8769, 3, 4, 5
_AXES = {0x0100: 0, 0x0101: 1, 0xA002: 0, 0xA003: 1}
_PER_UNIT = (0xA20E, 0xA20F)  # of the sensor, from which programs work out the angle of view
_IN_XMP = re.compile(
    rb"""(?P<name>\b(?:(?P<x>tiff:ImageWidth|exif:PixelXDimension)"""
    rb"""|(?P<y>tiff:ImageLength|exif:PixelYDimension)|GPano:\w{1,40}Pixels)"""
    rb"""(?:=["']|>))(?P<value>\d{1,9})(?=["'<])"""
)


def _entries(exif: bytes, order: str, pointer: int) -> Iterator[tuple[int, int, int]]:
    """The tag, type and place of each single value in the directory that `pointer` leads to."""
    (start,) = struct.unpack_from(order + "I", exif, pointer)
    (count,) = struct.unpack_from(order + "H", exif, start)
    for entry in range(start + 2, start + 2 + 12 * count, 12):
        tag, kind, values = struct.unpack_from(order + "HHI", exif, entry)
        if values == 1:
            yield tag, kind, entry + 8


def in_exif(exif: bytes, size: tuple[int, int], factor: float) -> bytes:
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


def in_xmp(xmp: bytes, size: tuple[int, int], factor: float) -> bytes:
    def corrected(match: re.Match[bytes]) -> bytes:
        scaled = round(int(match["value"]) * factor)
        return b"%s%d" % (
            match["name"],
            size[0] if match["x"] else size[1] if match["y"] else scaled,
        )

    return _IN_XMP.sub(corrected, xmp)
