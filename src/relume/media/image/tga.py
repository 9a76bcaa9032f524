"""TGA, with its identifying text and the extension area of version 2."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from PIL import TgaImagePlugin

from relume.media import colour
from relume.media.colour.space import ColourSpace
from relume.media.image import DecodedImage, Metadata, ReadRequest, from_samples, pillow

_SIGNATURE = b"TRUEVISION-XFILE.\0"
_FOOTER, _EXTENSION = 26, 495
_RATIOS, _OFFSETS, _ALPHA_KIND = 474, 482, 494  # places in the extension area
_PREMULTIPLIED = 4


@dataclass(frozen=True)
class _Own:
    options: dict[str, Any]
    extension: bytes


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    pil_image = TgaImagePlugin.TgaImageFile(file)
    request.admit(*pil_image.size)
    samples = pillow.samples(pil_image)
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
    options = {key: pil_image.info.get(key) for key in ("compression", "id_section", "orientation")}
    names = ["the identifying text"] if options["id_section"] else []
    if any(fields[2:_RATIOS]):
        names.append("the author, date and comments")
    yield from_samples(
        samples,
        premultiplied=pil_image.mode.endswith("A") and fields[_ALPHA_KIND] == _PREMULTIPLIED,
        space=ColourSpace(colour.gamma(gamma / divisor)) if tagged else ColourSpace(),
        metadata=Metadata(aspect=wide / tall if wide and tall else 1.0),
        own=_Own(options, extension and fields[:_OFFSETS] + bytes(12) + fields[_ALPHA_KIND:]),
        own_names=tuple(names),
        lost=tuple(lost),
    )


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    own = image.own or _Own({}, b"")
    options = {key: value for key, value in own.options.items() if value}
    start = file.write(pillow.encoded(image.samples(), "TGA", **options)[:-_FOOTER])
    file.write(own.extension + struct.pack("<II", start if own.extension else 0, 0) + _SIGNATURE)
