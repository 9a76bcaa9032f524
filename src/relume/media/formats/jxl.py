"""JPEG XL. OpenImageIO knows its colour tags but decodes as it opens, so the header is ours."""

import errno
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import imagecodecs
import numpy as np
import OpenImageIO

from relume.errors import RelumeError
from relume.media import exif
from relume.media import space as spaces
from relume.media.formats import JXL, boxes
from relume.media.orientation import Orientation
from relume.media.picture import Metadata, Picture, Request, from_samples, to_half

_BARE, _BOXED = JXL.signatures
_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_STRUCTURE = {b"JXL ", b"ftyp", b"jxll", b"jxlc", b"jxlp", b"jxli", b"jbrd", b"Exif", b"xml "}
_log = logging.getLogger("relume")


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._value = int.from_bytes(data, "little")

    def take(self, count: int) -> int:
        self._value, bits = divmod(self._value, 1 << count)
        return bits

    def choose(self, *options: tuple[int, int]) -> int:
        """One of four (offset, bits)."""
        offset, count = options[self.take(2)]
        return offset + self.take(count)

    def size(self) -> tuple[int, int]:
        small = self.take(1)

        def side() -> int:
            return 8 + 8 * self.take(5) if small else self.choose((1, 9), (1, 13), (1, 18), (1, 30))

        height, ratio = side(), self.take(3)
        return height * _RATIOS[ratio - 1][0] // _RATIOS[ratio - 1][1] if ratio else side(), height

    def skip_preview(self) -> None:
        eighths = ((16, 0), (32, 0), (1, 5), (33, 9))
        sides = eighths if self.take(1) else ((1, 6), (65, 8), (321, 10), (1345, 12))
        self.choose(*sides)
        if not self.take(3):
            self.choose(*sides)

    def skip_depth(self) -> None:
        floats = self.take(1)
        self.choose((0, 0), (0, 0), (0, 0), (0, 6))
        self.take(4 * floats)


@dataclass
class _Header:
    size: tuple[int, int]
    turn: int = 1
    premultiplied: bool = False
    lossy: bool = True


def _header(stream: bytes, request: Request) -> _Header:
    bits = _Bits(stream[2:256])
    header = _Header(bits.size())
    request.admit(*header.size)
    if bits.take(1):  # all defaults
        return header
    if bits.take(1):
        header.turn = 1 + bits.take(3)
        if bits.take(1):
            bits.size()
        if bits.take(1):
            bits.skip_preview()
        if bits.take(1):
            raise RelumeError(
                f"{request.path} is an animated JPEG XL, which Relume cannot read. "
                "Convert it to animated PNG, as `djxl IN.jxl OUT.apng` does."
            )
    bits.skip_depth()
    bits.take(1)
    for _ in range(bits.choose((0, 0), (1, 0), (2, 4), (1, 12))):
        if bits.take(1):  # plain alpha
            continue
        if bits.choose((0, 0), (1, 0), (2, 4), (18, 6)):
            raise RelumeError(
                f"{request.path} has channels besides colour and alpha, which Relume cannot read. "
                "Export it as RGB or RGBA."
            )
        bits.skip_depth()
        bits.choose((0, 0), (3, 0), (4, 0), (1, 3))
        bits.take(8 * bits.choose((0, 0), (0, 4), (16, 5), (48, 10)))
        header.premultiplied = bool(bits.take(1))
    header.lossy = bool(bits.take(1))
    return header


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    for kind, content in [(b"jxlc", data)] if data.startswith(_BARE) else boxes.split(data):
        if kind == b"brob":
            kind, content = content[:4], bytes(imagecodecs.brotli_decode(content[4:], out=2**26))
        yield kind, content


def _stream(parts: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(c[4 * (k == b"jxlp") :] for k, c in parts if k in (b"jxlc", b"jxlp"))


def read(file: BinaryIO, request: Request) -> Iterator[Picture]:
    parts = list(_boxes(file.read()))
    header, found = _header(_stream(parts), request), dict(parts)
    settings = OpenImageIO.ImageSpec()
    settings["oiio:UnassociatedAlpha"] = 1
    source = OpenImageIO.ImageInput.create("jpegxl")
    if not source or not source.open(os.fsencode(request.path), settings):
        raise ValueError((source or OpenImageIO).geterror().strip() or "it does not decode")
    try:
        spec = source.spec()
        samples, profile, codes = (
            source.read_image(spec.format),
            spec.getattribute("ICCProfile"),
            spec.getattribute("CICP"),
        )
    finally:
        source.close()
    space = request.space(None if profile is None else bytes(profile), samples)
    if codes and codes[0] and spaces.codes_for(space):
        space = replace(space, codes=codes[:2])
    if header.lossy and samples.dtype == np.uint8 and codes and codes[1] == 8:
        _log.warning(
            "%s decodes as 8-bit linear sRGB, which bands its shadows. For full quality, convert "
            "it to PNG with djxl first.",
            request.path,
        )
    tags = found.get(b"Exif", b"")
    others = [part for part in parts if part[0] not in {*_STRUCTURE, b"jumb"}]
    # The decoder has turned the pixels upright already.
    picture = from_samples(
        samples,
        premultiplied=header.premultiplied,
        lossy=header.lossy or b"jbrd" in found,
        space=space,
        metadata=Metadata(
            exif=tags[4 + int.from_bytes(tags[:4]) :] or None, xmp=found.get(b"xml ")
        ),
        own=others,
        own_names=tuple(f"the {kind.decode('latin-1')} box" for kind, _ in others),
        lost=("the content credentials",) * (b"jumb" in found),
    )
    yield replace(picture, orientation=Orientation.from_exif(header.turn))


def _tagged(file: BinaryIO, picture: Picture, samples: np.ndarray, quality: int) -> bytes:
    """OpenImageIO writes only to a name, so the output's own file serves as scratch."""
    height, width, channels = samples.shape
    kind = {"float32": "float", "float16": "half"}.get(samples.dtype.name, samples.dtype.name)
    spec = OpenImageIO.ImageSpec(width, height, channels, kind)
    spec["compression"], spec["oiio:UnassociatedAlpha"] = f"jpegxl:{quality}", 1
    space = picture.space
    if codes := spaces.codes_for(space) if space.codes or not space.icc else None:
        spec.attribute("CICP", "int[4]", (*codes, 0, 1))
    else:
        fits = space.icc and not spaces.is_grey_profile(space.icc)
        profile = np.frombuffer(
            space.icc if space.icc and fits else spaces.profile_for(space), "u1"
        )
        spec.attribute("ICCProfile", f"uint8[{profile.size}]", profile)
    output = OpenImageIO.ImageOutput.create("jpegxl")
    if not (
        output
        and output.open(os.fsencode(file.name), spec)
        and output.write_image(samples)
        and output.close()
    ):
        raise OSError(errno.EIO, (output or OpenImageIO).geterror().strip())
    data = file.read()
    file.seek(0)
    file.truncate()
    return data


def write(file: BinaryIO, picture: Picture, quality: int | None) -> None:
    quality = quality or (95 if picture.lossy else 100)
    if picture.grey and picture.space.is_srgb and picture.pixels.dtype.kind == "u":
        samples = picture.samples()  # OpenImageIO cannot write grey with alpha or with tags
        samples = samples[..., 0] if samples.shape[2] == 1 else samples
        data = bytes(imagecodecs.jpegxl_encode(samples, quality, lossless=quality == 100))
    else:
        samples = np.ascontiguousarray(picture.pixels)
        halves = samples.dtype.kind == "f" and picture.bits == 16
        data = _tagged(file, picture, to_half(samples) if halves else samples, quality)
    parts, metadata = list(_boxes(data)), picture.metadata
    file.writelines([_BOXED, boxes.box(b"ftyp", b"jxl \0\0\0\0jxl ")])
    file.writelines(boxes.box(*part) for part in parts if part[0] == b"jxll")
    if tags := exif.bare(metadata.exif):
        file.write(boxes.box(b"Exif", bytes(4), tags))
    if metadata.xmp:
        file.write(boxes.box(b"xml ", metadata.xmp))
    file.writelines(boxes.box(*part) for part in [*(picture.own or []), (b"jxlc", _stream(parts))])
