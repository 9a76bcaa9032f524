"""Files of motion vectors: Middlebury's .flo, and EXR passes."""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import open_input
from relume.media import formats, images
from relume.media.picture import Request

_FLO = b"PIEH"
_UNKNOWN = 1e9  # .flo's mark for a vector that was not found


def known(vectors: Array) -> Array:
    return np.where(np.abs(vectors) < _UNKNOWN, vectors, np.float32(0))


def _flo(file: BinaryIO, request: Request) -> Array:
    width, height = struct.unpack("<4xii", file.read(12))
    request.admit(width, height)
    return np.frombuffer(file.read(8 * width * height), "<f4").reshape(height, width, 2)


def read(path: Path) -> Array:
    """[H, W, 2] float32, as `Renderer.render` takes it."""
    with open_input(path) as file, images.decoding(path):
        start = file.read(4)
        file.seek(0)
        if start == _FLO:
            return known(_flo(file, Request(path)))
        if start in formats.EXR.signatures:
            return known(formats.EXR.module.read_motion(file, Request(path)))
    raise RelumeError(f"{path} holds no motion that Relume reads. Give a .flo or an .exr file.")
