"""WebP, still or animated. Frames are written as they come, and equal frames are not merged."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import BinaryIO

from PIL import WebPImagePlugin

from relume.media.image import DecodedImage, Metadata, ReadRequest, exif, from_samples, pillow

_PIXELS = (b"ALPH", b"VP8 ", b"VP8L")
_KNOWN = (*_PIXELS, b"VP8X", b"ICCP", b"ANIM", b"ANMF", b"EXIF", b"XMP ")
_FLAGS = {"icc": 0x20, "alpha": 0x10, "exif": 0x08, "xmp": 0x04, "animated": 0x02}
_NO_BLENDING = b"\x02"


@dataclass(frozen=True)
class _Own:
    background: bytes
    chunks: list[bytes]


def _chunks(data: bytes, position: int = 12) -> Iterator[tuple[bytes, bytes]]:
    while position + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, position)
        yield kind, data[position + 8 : position + 8 + length]
        position += 8 + length + length % 2


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(content)) + content + bytes(len(content) % 2)


def _three_bytes(*values: int) -> bytes:
    return b"".join(min(value, 2**24 - 1).to_bytes(3, "little") for value in values)


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    data = file.read(30)
    if data[12:16] == b"VP8X":  # without it, no side can pass 16,384
        request.admit(*(int.from_bytes(data[i : i + 3], "little") + 1 for i in (24, 27)))
    data += file.read(max(int.from_bytes(data[4:8], "little") - 22, 0))
    pil_image = WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    request.admit(*pil_image.size)
    lossy, background, others = False, bytes(4), []
    for kind, content in _chunks(data):
        lossy |= b"VP8 " in (dict(_chunks(content, 16)) if kind == b"ANMF" else [kind])
        background = content[:4] if kind == b"ANIM" else background
        if kind not in _KNOWN:
            others.append(_chunk(kind, content))
    info, count = pil_image.info, pil_image.n_frames
    metadata = Metadata(
        exif=exif.bare(info.get("exif")),
        xmp=info.get("xmp"),
        plays=info["loop"] if count > 1 else 1,
    )
    turn = exif.orientation(request.path, metadata.exif, metadata.xmp)
    for index in range(count):
        pil_image.seek(index)
        samples = pillow.samples(pil_image)
        yield from_samples(
            samples,
            lossy=lossy,
            space=request.space(info.get("icc_profile"), samples),
            orientation=turn,
            metadata=metadata,
            count=count,
            duration=Fraction(info["duration"], 1000) if count > 1 else None,
            own=_Own(background, others),
            own_names=tuple(f"the {chunk[:4].decode('latin-1')} chunk" for chunk in others),
        )


def _start(image: DecodedImage) -> Iterator[bytes]:
    metadata, (height, width) = image.metadata, image.samples().shape[:2]
    present = image.space.icc, image.has_alpha, metadata.exif, metadata.xmp, image.count > 1
    flags = sum(flag for flag, value in zip(_FLAGS.values(), present, strict=True) if value)
    yield b"RIFF\0\0\0\0WEBP"
    yield _chunk(b"VP8X", struct.pack("<I", flags) + _three_bytes(width - 1, height - 1))
    if image.space.icc:
        yield _chunk(b"ICCP", image.space.icc)
    if image.count > 1:
        background = image.own.background if image.own else bytes(4)
        yield _chunk(b"ANIM", background + struct.pack("<H", min(metadata.plays, 65535)))


def write_frames(file: BinaryIO, images: Iterable[DecodedImage], quality: int | None) -> None:
    elapsed = Fraction(0)
    for index, image in enumerate(images):
        if index == 0:
            file.writelines(_start(image))
        level, samples = quality or (95 if image.lossy else 100), image.samples()
        # Without loss, Pillow's quality is the effort spent.
        options = {"lossless": True, "quality": 40} if level == 100 else {"quality": level}
        still = pillow.encoded(samples, "WEBP", exact=True, **options)
        body = b"".join(_chunk(*chunk) for chunk in _chunks(still) if chunk[0] in _PIXELS)
        if image.duration is not None:
            delay = round(1000 * (elapsed + image.duration)) - round(1000 * elapsed)
            elapsed += image.duration
            place = _three_bytes(0, 0, samples.shape[1] - 1, samples.shape[0] - 1, delay)
            body = _chunk(b"ANMF", place + _NO_BLENDING + body)
        file.write(body)
    for kind, content in ((b"EXIF", image.metadata.exif), (b"XMP ", image.metadata.xmp)):
        if content:
            file.write(_chunk(kind, content))
    file.writelines(image.own.chunks if image.own else [])
    length = file.tell() - 8
    file.seek(4)
    file.write(struct.pack("<I", length))


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    write_frames(file, [image], quality)
