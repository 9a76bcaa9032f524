"""TGA, with its identifying text and the extension area of version 2."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from PIL import TgaImagePlugin

from relume.media import colour
from relume.media.formats import pillow
from relume.media.picture import Metadata, Picture, Request, from_samples
from relume.media.space import Space

_SIGNATURE = b"TRUEVISION-XFILE.\0"
_FOOTER, _EXTENSION = 26, 495
_RATIOS, _OFFSETS, _ALPHA_KIND = 474, 482, 494  # places in the extension area
_PREMULTIPLIED = 4


@dataclass(frozen=True)
class _Own:
    options: dict[str, Any]
    extension: bytes


def read(file: BinaryIO, request: Request) -> Iterator[Picture]:
    image = TgaImagePlugin.TgaImageFile(file)
    request.admit(*image.size)
    samples = pillow.samples(image)
    file.seek(max(file.seek(0, io.SEEK_END) - _FOOTER, 0))
    footer, extension, lost = file.read(), b"", []
    start, developer = struct.unpack_from("<II", footer) if footer[8:] == _SIGNATURE else (0, 0)
    if start:
        file.seek(start)
        extension = file.read(_EXTENSION)
    fields = extension.ljust(_EXTENSION, b"\0")
    wide, tall, gamma, divisor = struct.unpack_from("<4H", fields, _RATIOS)
    if developer or any(fields[_OFFSETS:_ALPHA_KIND]):
        lost.append("the thumbnail, tables and developer's area")
    # Writers that know nothing of gamma put 1 here.
    tagged = divisor and 1 < gamma / divisor <= 10 and abs(gamma / divisor - 2.2) > 0.05
    options = {key: image.info.get(key) for key in ("compression", "id_section", "orientation")}
    names = ["the identifying text"] * bool(options["id_section"])
    yield from_samples(
        samples,
        premultiplied=image.mode.endswith("A") and fields[_ALPHA_KIND] == _PREMULTIPLIED,
        space=Space(colour.gamma(gamma / divisor)) if tagged else Space(),
        metadata=Metadata(aspect=wide / tall if wide and tall else 1.0),
        own=_Own(options, extension and fields[:_OFFSETS] + bytes(12) + fields[_ALPHA_KIND:]),
        own_names=(*names, *["the author, date and comments"] * any(fields[2:_RATIOS])),
        lost=tuple(lost),
    )


def write(file: BinaryIO, picture: Picture, quality: int | None) -> None:
    own = picture.own or _Own({}, b"")
    options = {key: value for key, value in own.options.items() if value}
    start = file.write(pillow.encoded(picture.samples(), "TGA", **options)[:-_FOOTER])
    file.write(own.extension + struct.pack("<II", start if own.extension else 0, 0) + _SIGNATURE)
