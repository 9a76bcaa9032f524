"""The network's 16 input lanes, in NumPy. The native engine makes the same window by window."""

from collections.abc import Callable

import numpy as np

from relume.arrays import Array
from relume.engines.base import FrameInputs
from relume.frame import noise
from relume.network.geometry import Size
from relume.network.layout import LANES

NOISE, COLOUR, HISTORY = slice(0, 3), slice(4, 7), slice(7, 10)
ONE, STYLE, TONE, STRUCTURE = 3, 10, 11, 12
AUTO_MASK = slice(13, 15)  # -1 while NVIDIA's automatic mask is off
_MASK_BLENDS: dict[int, Callable[[Array, Array], Array]] = {
    1: lambda first, second: (first + second) / 2,
    2: np.minimum,
    3: np.maximum,
}


def _half(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)


def centre(colour: Array) -> Array:
    """From 0..1 to -1/16..1/16, with the original's three roundings to half precision."""
    return _half(_half(_half(colour) - 0.5) / 8)


def mirror(length: int, padded: int) -> Array:
    """The source of each padded position: one reflection, then the first pixel repeated."""
    position = np.arange(padded)
    return np.where(position < length, position, np.maximum(0, 2 * length - 2 - position))


def make_lanes(frame: FrameInputs, field: Size) -> Array:
    """[Fh, Fw, 16] float32, each value a half."""
    width, height = frame.size
    lanes = np.zeros((height, width, LANES), np.float32)
    lanes[..., ONE], lanes[..., AUTO_MASK] = 1, -1
    lanes[..., COLOUR] = history = colour = centre(frame.colour)
    if frame.history is not None:
        history = centre(frame.history)
        if frame.confidence is not None:
            history = _half(colour + frame.confidence[..., None] * (history - colour))
    lanes[..., HISTORY] = history
    mask = np.ones(3, np.float32) if frame.mask is None else frame.mask
    lanes[..., TONE] = _half(np.float32(frame.tone) * mask[..., 1])
    lanes[..., STYLE] = frame.style / 128
    structure = np.float32(frame.structure) * mask[..., 2:]
    if frame.auto_mask and (frame.mask is None or frame.mask_blend):
        skin = frame.skin if frame.skin >= 0 else frame.structure
        strengths = np.array([skin, frame.structure], np.float32)
        if frame.mask is not None:
            strengths = _MASK_BLENDS[frame.mask_blend](strengths, structure)
        lanes[..., STRUCTURE], lanes[..., AUTO_MASK] = 1, _half(strengths)
    else:
        lanes[..., STRUCTURE] = _half(structure[..., 0])
    if field != frame.size:
        lanes = lanes[np.ix_(mirror(height, field.height), mirror(width, field.width))]
    x, y = np.arange(field.width)[None], np.arange(field.height)[:, None]
    lanes[..., NOISE] = noise.gaussians(x, y, frame.counter)
    return lanes
