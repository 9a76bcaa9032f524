"""Radiance HDR: RGB or XYZ with a shared exponent."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import imagecodecs
import numpy as np

from relume.media import colour
from relume.media.colour import space as spaces
from relume.media.colour.space import ColourSpace
from relume.media.image import DecodedImage, Metadata, ReadRequest, from_samples
from relume.media.pixels import Orientation

_LONGEST_HEADER = 1 << 20
_RESOLUTION = re.compile(rb"([-+])([XY]) +(\d{1,9}) +([-+])(?!\2)([XY]) +(\d{1,9})\s*?\n")
_XYZ: colour.Primaries = (1, 0, 0, 1, 0, 0, 1 / 3, 1 / 3)
_CROSSING = (b"#?", b"FORMAT=", b"PRIMARIES=", b"PIXASPECT=")


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    header, _, rest = file.read(_LONGEST_HEADER).partition(b"\n\n")
    if not (match := _RESOLUTION.match(rest)):
        raise ValueError("its header gives no size")
    rows, columns = int(match[3]), int(match[6])
    request.admit(columns, rows)
    signs = {match[2]: match[1], match[5]: match[4]}
    turn = Orientation(match[2] == b"X", signs[b"X"] == b"-", signs[b"Y"] == b"+")
    lines = header.split(b"\n")
    fields = {key: value for key, _, value in (line.partition(b"=") for line in lines)}
    primaries = _XYZ if b"xyze" in fields.get(b"FORMAT", b"") else colour.BT709
    if primaries != _XYZ:
        stated = tuple(map(float, fields.get(b"PRIMARIES", b"").split()))
        if any(stated):
            primaries = spaces.known_primaries(stated)
    tall = float(fields.get(b"PIXASPECT", 1))
    plain = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y %d +X %d\n" % (rows, columns)
    has_notes = any(not line.startswith(_CROSSING) for line in lines)
    yield from_samples(
        imagecodecs.rgbe_decode(plain + rest[match.end() :] + file.read(), header=True),
        space=ColourSpace(colour.LINEAR, primaries),
        orientation=turn,
        metadata=Metadata(aspect=1 / tall if 1e-4 < tall < 1e4 else 1.0),
        own=header + b"\n\n" + match[0],
        own_names=("the header's notes",) if has_notes else (),
    )


def enlarged(image: DecodedImage, factor: float) -> DecodedImage:
    header, _, old = image.own.partition(b"\n\n")
    (rows, _, columns, _), (width, height) = old.split(), image.stored_size
    return replace(image, own=b"%s\n\n%s %d %s %d\n" % (header, rows, height, columns, width))


def _header(image: DecodedImage) -> bytes:
    lines = ["#?RADIANCE", "FORMAT=32-bit_rle_rgbe"]
    if image.space.primaries != colour.BT709:
        lines.append("PRIMARIES=" + " ".join(f"{v:.5f}" for v in image.space.primaries))
    if not math.isclose(image.metadata.aspect, 1):
        lines.append(f"PIXASPECT={1 / image.metadata.aspect:.6f}")
    return "\n".join([*lines, "", "-Y {1} +X {0}".format(*image.size), ""]).encode()


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    light = np.nan_to_num(image.samples()).clip(0, 1e38)
    # The encoder cuts toward zero, so half a step is added first.
    light += np.ldexp(np.float32(1), np.frexp(light.max(2, keepdims=True))[1] - 9) * (light > 0)
    encoded = bytes(imagecodecs.rgbe_encode(light, header=True, rle=True))
    body = encoded.partition(b"\n\n")[2].partition(b"\n")[2]
    file.writelines([image.own or _header(image), body])
