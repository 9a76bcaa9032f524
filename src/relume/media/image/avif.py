"""AVIF, still or animated."""

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import AvifImagePlugin, Image

from relume.arrays import Array
from relume.errors import RelumeError
from relume.media import boxes
from relume.media.colour import space as spaces
from relume.media.image import DecodedImage, ReadRequest, exif, from_samples, heif, pillow
from relume.media.image.heif import parse
from relume.media.pixels import low_bits, to_type


def _cropped(samples: Array, aperture: bytes | None) -> Array:
    if not aperture:
        return samples
    fields = struct.unpack(">IIIIiIiI", aperture)
    width, height, x, y = (Fraction(*fields[i : i + 2]) for i in range(0, 8, 2))
    left, top = int(x + (samples.shape[1] - width) / 2), int(y + (samples.shape[0] - height) / 2)
    samples = samples[max(top, 0) : top + int(height), max(left, 0) : left + int(width)]
    if not samples.size:
        raise ValueError("it is cropped to nothing")
    return samples


def _plays(data: bytes) -> int:
    """An edit list says whether the track repeats, and the track's duration for how long."""
    track = dict(boxes.split(dict(boxes.split(dict(boxes.split(data))[b"moov"]))[b"trak"]))
    edits, header = dict(boxes.split(track.get(b"edts", b""))).get(b"elst"), track[b"tkhd"]
    if not edits or not edits[3] & 1:
        return 1 if edits else 0
    once = int.from_bytes(edits[8:16] if edits[0] else edits[8:12])
    whole = header[28:36] if header[0] else header[20:24]
    return -(-int.from_bytes(whole) // once) if whole.strip(b"\xff") else 0


def _frames(
    data: bytes, request: ReadRequest, fields: dict[str, Any], bits: int
) -> Iterator[DecodedImage]:
    pil_image = AvifImagePlugin.AvifImageFile(io.BytesIO(data))
    request.admit(*pil_image.size)
    if fields["space"].is_hdr:
        raise RelumeError(f"{request.path} is an animation in HDR. Convert it to .mp4 first.")
    fields |= {"premultiplied": False, "metadata": replace(fields["metadata"], plays=_plays(data))}
    lost = (f"{bits - 8} of the animation's {bits} bits",) if bits > 8 else ()
    for index in range(pil_image.n_frames):
        pil_image.seek(index)
        samples = pillow.samples(pil_image)
        duration = Fraction(pil_image.info["duration"], 1000) if pil_image.n_frames > 1 else None
        yield from_samples(
            samples, count=pil_image.n_frames, duration=duration, lost=lost, **fields
        )


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    data = file.read()
    container = parse(data)
    parts = heif.tiles(container)
    request.admit(*struct.unpack(">4xII", parts[0].get(b"ispe") or b""))
    flags = next(filter(None, (part.get(b"av1C") for part in parts)), b"")[2]
    bits = 12 if flags & 0x20 else 10 if flags & 0x40 else 8
    fields = heif.describe(container, request, np.uint8(0))
    if any(kind == b"moov" for kind, _ in boxes.split(data)):
        yield from _frames(data, request, fields, bits)
        return
    # libavif undoes premultiplication, but neither crops nor turns.
    samples = _cropped(imagecodecs.avif_decode(data), parts[0].get(b"clap"))
    yield from_samples(samples, bits=bits, **fields | {"premultiplied": False})


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    quality = quality or (90 if image.lossy else 100)
    samples, (primaries, transfer) = low_bits(image.samples(), image.bits), heif.codes(image)
    encoded = imagecodecs.avif_encode(
        samples[..., 0] if samples.shape[2] == 1 else samples,
        quality,
        speed=8,
        bitspersample=image.bits,
        pixelformat=None if image.grey else "yuv444",
        primaries=primaries,
        transfer=transfer,
        matrix=0 if quality == 100 and not image.grey else 9 if primaries == 9 else 6,
    )
    file.write(heif.described(bytes(encoded), image))


class _Stream(Image.Image):
    """Hands Pillow one frame at a time, so that they need not all be held."""

    def __init__(self, first: DecodedImage, rest: Iterator[DecodedImage]) -> None:
        super().__init__()
        self.is_animated, self.durations = True, list[int]()
        self._count, self._rest = first.count, rest
        self._show(first)

    def _show(self, image: DecodedImage) -> None:
        frame = pillow.to_image(to_type(image.samples(), np.uint8))
        frame = frame.convert("RGBA") if frame.mode == "LA" else frame
        self.im, self._mode, self._size = frame.im, frame.mode, frame.size
        self.durations.append(max(round(1000 * (image.duration or 0)), 1))

    def tell(self) -> int:
        return len(self.durations) - 1

    def seek(self, frame: int) -> None:
        if frame >= self._count:
            raise EOFError
        if frame > self.tell():
            self._show(next(self._rest))


def write_frames(file: BinaryIO, images: Iterable[DecodedImage], quality: int | None) -> None:
    rest = iter(images)
    first = next(rest)
    stream, space, metadata, buffer = (
        _Stream(first, rest),
        first.space,
        first.metadata,
        io.BytesIO(),
    )
    stream.save(
        buffer,
        "AVIF",
        save_all=True,
        duration=stream.durations,
        quality=quality or 90,
        subsampling="4:0:0" if stream.mode == "L" else "4:4:4",
        icc_profile=space.icc or (None if space.is_srgb else spaces.profile_for(space)),
        exif=metadata.exif and exif.PREFIX + metadata.exif,
        xmp=metadata.xmp,
    )
    data = bytearray(buffer.getvalue())
    # Pillow's animations play for ever. Each track's duration is set to that many plays.
    position = data.index(b"moov")
    end = position + int.from_bytes(data[position - 4 : position])
    while metadata.plays and (position := data.find(b"tkhd\1", position + 1, end)) > 0:
        struct.pack_into(">Q", data, position + 32, sum(stream.durations) * metadata.plays)
    file.write(data)
