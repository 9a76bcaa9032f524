"""JPEG. Metadata is carried over segment by segment, and so is what follows the image.

Phones put an HDR gain map, a depth map or a short video there. A gain map is a ratio to the
image, so it still holds after the edit.
"""

import logging
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
from PIL import JpegImagePlugin

from relume.errors import RelumeError
from relume.media.colour import space as spaces
from relume.media.image import DecodedImage, Metadata, ReadRequest, exif, from_samples, pillow
from relume.media.image.exif import resized_exif, resized_xmp

Segment = tuple[int, bytes]  # its marker and its content

_START, _END, _COMMENT, _JFIF, _ADOBE, _JUMBF = b"\xff\xd8", 0xD9, 0xFE, 0xE0, 0xEE, 0xEB
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_ICC, _INDEX, _XMP = b"ICC_PROFILE\0", b"MPF\0", b"http://ns.adobe.com/xap/1.0/\0"
_CROSSING = (b"JFIF\0", exif.PREFIX, _XMP, _ICC, _INDEX)
_ENTRIES = 0xB002
_log = logging.getLogger("relume")


@dataclass(frozen=True)
class _Own:
    segments: list[Segment]
    trailer: bytes
    index_to_end: int  # bytes from the MPF index, if any, to the end of the image


def _split(data: bytes) -> tuple[list[tuple[int, int, int]], int]:
    """The marker, start and end of each segment's content, and the end of the image."""
    segments, position = list[tuple[int, int, int]](), len(_START)
    while match := _MARKER.search(data, position):
        marker, position = match[0][1], match.end()
        if marker == _END:
            return segments, position
        length = int.from_bytes(data[position : position + 2])
        segments.append((marker, position + 2, position + length))
        position += length
    return segments, len(data)


def _is_metadata(marker: int) -> bool:
    return marker == _COMMENT or marker >> 4 == 0xE


def _name(marker: int, content: bytes) -> str:
    if content.startswith(b"Photoshop"):
        return "the IPTC and Photoshop data"
    return f"the APP{marker & 15} segment"


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    pil_image = JpegImagePlugin.JpegImageFile(file)
    request.admit(*pil_image.size)
    info, icc = pil_image.info, pil_image.info.get("icc_profile")
    if is_cmyk := pil_image.mode == "CMYK":
        _log.warning("%s is CMYK; the output is sRGB.", request.path)
        samples, icc = spaces.from_cmyk(np.asarray(pil_image), icc), None
    else:
        samples = pillow.samples(pil_image)
    file.seek(0)
    data = file.read()
    places, end = _split(data)
    kept, index_to_end, lost = [], 0, set()
    for marker, start, stop in places:
        content = data[start:stop] if _is_metadata(marker) else None
        if marker == _JUMBF:
            lost.add("the content credentials, which hold only for the old pixels")
        elif content and marker != _ADOBE and not (is_cmyk and content.startswith(_ICC)):
            kept.append((marker, content))
            index_to_end = end - start if content.startswith(_INDEX) else index_to_end
    trailer = data[end:] if data[end:].strip(b"\0\xff") else b""
    names = {_name(*s) for s in kept if s[0] != _COMMENT and not s[1].startswith(_CROSSING)}
    names |= {"the gain map or other data after the picture"} if trailer else set()
    if index_to_end and trailer:
        _log.info("Pictures attached to a JPEG, such as a gain map, are not rendered.")
    x, y = info.get("jfif_density", (0, 0))
    per_inch = {1: 1.0, 2: 2.54}.get(info.get("jfif_unit", 0))
    metadata = Metadata(
        exif=exif.bare(info.get("exif")),
        xmp=info.get("xmp"),
        comment=info.get("comment"),
        **pillow.density(x, y, per_inch),
    )
    yield from_samples(
        samples,
        lossy=True,
        space=request.space(icc, samples),
        orientation=exif.orientation(request.path, metadata.exif, metadata.xmp),
        metadata=metadata,
        own=_Own(kept, trailer, index_to_end),
        own_names=tuple(sorted(names)),
        lost=tuple(lost),
    )


def enlarged(image: DecodedImage, factor: float) -> DecodedImage:
    """A gain map is stretched over the image by its viewer, so it may keep its size."""

    def corrected(content: bytes) -> bytes:
        if content.startswith(exif.PREFIX):
            tags = content.removeprefix(exif.PREFIX)
            return exif.PREFIX + resized_exif(tags, image.stored_size, factor)
        if content.startswith(_XMP):
            return resized_xmp(content, image.stored_size, factor)
        return content

    segments = [(marker, corrected(content)) for marker, content in image.own.segments]
    return replace(image, own=replace(image.own, segments=segments))


def _moved_index(index: bytes, image_bytes: int, shift: int) -> bytes:
    """An MPF index for a first image of a new length. Its offsets count from itself."""
    changed, order = bytearray(index), "<" if index[4:6] == b"II" else ">"
    try:
        start = 4 + struct.unpack_from(order + "I", index, 8)[0]
        for entry in range(struct.unpack_from(order + "H", index, start)[0]):
            tag, _, length, place = struct.unpack_from(
                order + "HHII", index, start + 2 + 12 * entry
            )
            for row in range(8 + place, 8 + place + length, 16) if tag == _ENTRIES else ():
                size, offset = struct.unpack_from(order + "II", index, row)
                fields = (size, offset + shift) if offset else (image_bytes, 0)
                struct.pack_into(order + "II", changed, row, *fields)
    except struct.error:
        return index  # no viewer could follow it before, either
    return bytes(changed)


def _segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    own, metadata = image.own, image.metadata
    described = {
        "icc_profile": image.space.icc,
        "exif": metadata.exif and exif.PREFIX + metadata.exif,
        "xmp": metadata.xmp,
        "comment": metadata.comment,
    }
    options = {key: value for key, value in described.items() if value and not own}
    try:
        data = pillow.encoded(
            image.samples(), "JPEG", quality=quality or 95, subsampling=0, **options
        )
    except (ValueError, OSError) as error:
        raise RelumeError(
            f"JPEG cannot hold this picture's metadata ({error}). Write a .png."
        ) from error
    rest = data[4 + int.from_bytes(data[4:6]) :]  # after libjpeg's own JFIF segment
    if not own:
        x, y = pillow.ratio(metadata.aspect)[::-1]
        if metadata.dpi:
            x, y = (min(round(dots), 65535) for dots in metadata.dpi)
        jfif = struct.pack(">5s3B2H2x", b"JFIF", 1, 1, bool(metadata.dpi), x or 1, y or 1)
        own = _Own([(_JFIF, jfif)], b"", 0)
    total = len(_START) + sum(4 + len(content) for _, content in own.segments) + len(rest)
    position = file.write(_START)
    for marker, content in own.segments:
        if content.startswith(_INDEX):
            content = _moved_index(content, total, total - position - 4 - own.index_to_end)
        position += file.write(_segment(marker, content))
    file.writelines([rest, own.trailer])
