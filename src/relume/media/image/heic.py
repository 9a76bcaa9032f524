"""HEIC, the format of phones' photographs."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pillow_heif

from relume.media.image import DecodedImage, ReadRequest, from_samples, heif
from relume.media.image.heif import parse
from relume.media.pixels import low_bits


def read(file: BinaryIO, request: ReadRequest) -> Iterator[DecodedImage]:
    data = file.read()
    container = parse(data)
    request.admit(*struct.unpack(">4xII", heif.tiles(container)[0].get(b"ispe") or b""))
    heif_image = pillow_heif.open_heif(
        io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False
    )
    samples = np.asarray(heif_image)  # cropped and upright
    fields = heif.describe(container, request, samples)
    yield from_samples(
        fields["orientation"].stored(samples), bits=heif_image.info["bit_depth"], **fields
    )


def write(file: BinaryIO, image: DecodedImage, quality: int | None) -> None:
    was_exact = image.own is not None and not image.lossy
    exact = quality == 100 or (quality is None and was_exact)
    samples, bits = low_bits(image.samples(), image.bits), image.bits
    mode = ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]
    primaries, transfer = heif.codes(image)
    buffer = io.BytesIO()
    pillow_heif.encode(
        mode if bits == 8 else f"{mode};{bits}",
        samples.shape[1::-1],
        samples.tobytes(),
        buffer,
        quality=-1 if exact else quality or 80,
        chroma=444 if exact else 420,  # phones and Windows decode only the latter
        save_nclx_profile=True,
        color_primaries=primaries,
        transfer_characteristics=transfer,
        matrix_coefficients=0 if exact and not image.grey else 9 if primaries == 9 else 6,
        full_range_flag=1,
        enc_params={"preset": "fast"},
    )
    file.write(heif.described(buffer.getvalue(), image))
