"""The network's 16 input lanes, as an array or a tensor. Fast engines make them by windows."""

import numpy as np

from relume.arrays import Array
from relume.engines.base import FrameInputs
from relume.frame import noise
from relume.frame.either import Picture, converted, library, taken
from relume.network.geometry import Size
from relume.network.layout import LANES

NOISE, COLOUR, HISTORY = slice(0, 3), slice(4, 7), slice(7, 10)
ONE, STYLE, TONE, STRUCTURE = 3, 10, 11, 12
AUTO_MASK = slice(13, 15)  # -1 while NVIDIA's automatic mask is off


def _half(values: Picture) -> Picture:
    return converted(converted(values, "float16"), "float32")


def centre(colour: Picture) -> Picture:
    """From 0..1 to -1/16..1/16, with the original's three roundings to half precision."""
    return _half(_half(_half(colour) - 0.5) / 8)


def mirror(length: int, padded: int) -> Array:
    """The source of each padded position: one reflection, then the first pixel repeated."""
    position = np.arange(padded)
    return np.where(position < length, position, np.maximum(0, 2 * length - 2 - position))


def _mask_blend(mode: int, strength: float, masked: Picture) -> Picture:
    if mode == 1:
        return (strength + masked) / 2
    return masked.clip(max=strength) if mode == 2 else masked.clip(min=strength)


def make_lanes(frame: FrameInputs, field: Size) -> Picture:
    """[Fh, Fw, 16] float32, each value a half, where the frame's colour is."""
    (width, height), xp, device = frame.size, library(frame.colour), frame.colour.device
    lanes = xp.zeros((height, width, LANES), dtype=xp.float32, device=device)
    lanes[..., ONE], lanes[..., AUTO_MASK] = 1, -1
    lanes[..., COLOUR] = history = colour = centre(frame.colour)
    if frame.history is not None:
        history = centre(frame.history)
        if frame.confidence is not None:
            history = _half(colour + frame.confidence[..., None] * (history - colour))
    lanes[..., HISTORY] = history
    mask = xp.ones((1, 3), dtype=xp.float32, device=device) if frame.mask is None else frame.mask
    lanes[..., TONE] = _half(float(frame.tone) * mask[..., 1])
    lanes[..., STYLE] = frame.style / 128
    structure = float(frame.structure) * mask[..., 2]
    if frame.auto_mask and (frame.mask is None or frame.mask_blend):
        lanes[..., STRUCTURE] = 1
        skin = frame.skin if frame.skin >= 0 else frame.structure
        for lane, strength in enumerate((float(skin), float(frame.structure)), AUTO_MASK.start):
            if frame.mask is None:
                lanes[..., lane] = _half(strength * mask[..., 2])
            else:
                lanes[..., lane] = _half(_mask_blend(frame.mask_blend, strength, structure))
    else:
        lanes[..., STRUCTURE] = _half(structure)
    for axis, length, padded in ((1, width, field.width), (0, height, field.height)):
        if padded != length:
            lanes = taken(lanes, mirror(length, padded), axis)
    x, y = (xp.arange(side, device=device) for side in field)
    lanes[..., NOISE] = noise.gaussians(x[None], y[:, None], frame.counter)
    return lanes
