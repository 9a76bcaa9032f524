"""An EXR's windows and other passes at a larger size."""

import struct

import numpy as np

from relume import resample
from relume.arrays import Array
from relume.media.formats.exr_parts import Attributes, Part

_WINDOWS = (b"dataWindow", b"displayWindow", b"originalDataWindow")


def _window(stated: bytes, factor: float) -> bytes:
    left, top, right, bottom = struct.unpack("<4i", stated)
    x, y, width, height = (
        round(n * factor) for n in (left, top, right - left + 1, bottom - top + 1)
    )
    return struct.pack("<4i", x, y, x + width - 1, y + height - 1)


def windows(part: Part, factor: float) -> Attributes:
    stated = (name for name in _WINDOWS if name in part.attributes)
    return {name: (b"box2i", _window(part.value(name), factor)) for name in stated}


def plane(name: str, values: Array, size: tuple[int, int], factor: float) -> Array:
    """Pixels are repeated, since a mixture of two depths or identities is neither."""
    larger = resample.nearest(values, size)
    is_in_pixels = name.lower().split(".")[-2:-1] == ["vector"] and values.dtype.kind == "f"
    with np.errstate(over="ignore"):
        return larger * factor if is_in_pixels else larger
