"""What Pillow leaves out of PNG: 16-bit colour, and carrying metadata over byte for byte."""

import struct
from collections.abc import Iterator

import numpy as np

from relume.arrays import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_AFTER_HEADER = 33  # the signature and the IHDR chunk
_COLOUR_CHUNKS = {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI"}
_PIXEL_FORMATS = {1: "gray16be", 2: "ya16be", 3: "rgb48be", 4: "rgba64be"}


def _chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The type and the whole bytes of each chunk of a file that Pillow has verified."""
    position, kind = len(SIGNATURE), b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, position)
        yield kind, data[position : position + length + 12]
        position += length + 12


def metadata(data: bytes) -> list[tuple[bytes, bytes]]:
    """The chunks that stay true when the pixels change: colour, and all marked safe to copy."""
    return [(k, chunk) for k, chunk in _chunks(data) if k in _COLOUR_CHUNKS or k[3:].islower()]


def with_metadata(data: bytes, chunks: list[tuple[bytes, bytes]]) -> bytes:
    pixels = [chunk for kind, chunk in _chunks(data) if kind in (b"IDAT", b"IEND")]
    return b"".join([data[:_AFTER_HEADER], *(chunk for _, chunk in chunks), *pixels])


def is_16_bit(data: bytes) -> bool:
    return data.startswith(SIGNATURE) and data[24] == 16


def decode_16_bit(data: bytes) -> Array:
    """[H, W, 1 to 4] uint16."""
    import av

    decoder = av.CodecContext.create("png", "r")
    try:
        (frame,) = [*decoder.decode(av.Packet(data)), *decoder.decode()]
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    plane, channels = frame.planes[0], len(frame.format.components)
    rows = np.frombuffer(memoryview(plane), ">u2").reshape(frame.height, -1)
    return rows[:, : frame.width * channels].reshape(frame.height, -1, channels).astype(np.uint16)


def encode_16_bit(pixels: Array) -> bytes:
    import av

    height, width, channels = pixels.shape
    frame = av.VideoFrame(width, height, _PIXEL_FORMATS[channels])
    rows = np.frombuffer(memoryview(frame.planes[0]), ">u2").reshape(height, -1)
    rows[:, : width * channels] = pixels.reshape(height, -1)
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = width, height, frame.format.name
    encoder.options = {"pred": "paeth"}
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode()]))
