"""BMP. Pillow reads the pixels, but writes no header that can state alpha or a profile."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import BmpImagePlugin

from relume.arrays import Array
from relume.media import colour
from relume.media.colour import space as spaces
from relume.media.colour.space import ColourSpace
from relume.media.image import DecodedImage, Metadata, ReadRequest, as_rgb, from_samples, pillow

_FILE_HEADER, _PLAIN_HEADER, _FULL_HEADER = 14, 40, 124
_EMBEDDED, _LINKED, _CALIBRATED, _SRGB = b"DEBM", b"KNIL", bytes(4), b"BGRs"
_INCH = 0.0254


def _calibrated(fields: bytes) -> ColourSpace:
    """From three end points in 2.30 fixed point, and three gammas in 16.16. Most are junk."""
    *points, gamma = struct.unpack_from("<9iI", fields)
    xyz = np.reshape(points, (3, 3)) / 2**30
    white = xyz.sum(0)
    if not (0.9 < white[1] < 1.1 and 1 <= gamma / 2**16 <= 3 and (xyz.sum(1) > 0).all()):
        return ColourSpace()
    xy = [float(value) for row in (*xyz, white) for value in row[:2] / row.sum()]
    return ColourSpace(colour.gamma(gamma / 2**16), spaces.known_primaries(tuple(xy)))


def _with_spare_alpha(file: BinaryIO, samples: Array) -> Array:
    """Many programs put alpha in the fourth byte of a plain 32-bit pixel. The others leave it 0."""
    file.seek(0)
    start, size, height, depth, compression = struct.unpack("<10xII4xi2xHI", file.read(34))
    if size < _PLAIN_HEADER or (depth, compression) != (32, 0) or samples.shape[2] != 3:
        return samples
    file.seek(start)
    stored = np.frombuffer(file.read(4 * samples[..., 0].size), np.uint8)
    alpha = stored[3::4].reshape(samples.shape[:2])[:: -1 if height > 0 else 1]
    return np.dstack([samples, alpha]) if alpha.any() else samples


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    pil_image = BmpImagePlugin.BmpImageFile(file)
    request.admit(*pil_image.size)
    samples = pillow.samples(pil_image)
    samples = _with_spare_alpha(file, samples) if samples.ndim == 3 else samples
    file.seek(_FILE_HEADER)
    header = file.read(_FULL_HEADER)
    header = header[: int.from_bytes(header[:4], "little")]
    kind, space = header[56:60], ColourSpace()
    if kind == _EMBEDDED:
        start, length = struct.unpack_from("<II", header, 112)
        file.seek(_FILE_HEADER + start)
        space = request.space(file.read(min(length, 2**26)), samples)
    elif kind == _CALIBRATED:
        space = _calibrated(header[60:])
    x, y = pil_image.info.get("dpi", (0, 0))
    yield from_samples(
        samples,
        space=space,
        metadata=Metadata(**pillow.density(x, y, 1.0)),
        lost=("the link to a colour profile",) if kind == _LINKED else (),
    )


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    space, samples = image.space, image.samples()
    profile = space.icc or (b"" if space.is_srgb else spaces.profile_for(space))
    if samples.shape[2] > 1:
        samples = as_rgb(samples)[..., [2, 1, 0, 3][: 3 + image.has_alpha]]
    height, width, channels = samples.shape
    if channels > 1 and spaces.is_grey_profile(profile):
        profile = spaces.profile_for(space)
    rows = np.pad(samples[::-1].reshape(height, -1), ((0, 0), (0, -width * channels % 4)))
    palette = np.repeat(np.arange(256, dtype=np.uint8), 4).tobytes() if channels == 1 else b""
    size = _FULL_HEADER if profile or channels == 4 else _PLAIN_HEADER
    start = _FILE_HEADER + size + len(palette)
    x, y = (min(round(dots / _INCH), 2**31 - 1) for dots in image.metadata.dpi or (0, 0))
    layout = 1, 8 * channels, 3 if channels == 4 else 0  # one plane; with masks or without
    header = struct.pack("<IiiHHIIii8x", size, width, height, *layout, rows.size, x, y)
    header += struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000 * (channels == 4))
    place = (start - _FILE_HEADER + rows.size, len(profile)) if profile else (0, 0)
    header += struct.pack("<4s48x3I4x", _EMBEDDED if profile else _SRGB, 4, *place)
    file.write(struct.pack("<2sI4xI", b"BM", start + rows.size + len(profile), start))
    file.writelines([header[:size], palette, rows.tobytes(), profile])
