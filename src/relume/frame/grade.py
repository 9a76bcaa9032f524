"""The colour grade that styles 1 and 2 put on the network's picture."""

import numpy as np

from relume.arrays import Array

_GRADES = {1: (-0.10, -0.25, -0.10), 2: (0.0, 0.0, -0.15)}  # exposure, contrast, saturation
_STRIP = 1 << 14  # pixels at a time, so that the steps between stay in cache


def graded(picture: Array, style: int, tone: float) -> Array:
    """`picture` is [H, W, 3] float32 encoded values. `tone`, up to 1, scales the whole grade."""
    exposure, contrast, saturation = (min(tone, 1) * value for value in _GRADES[style])
    pixels = picture.reshape(-1, 3)
    result = np.empty_like(pixels)
    for start in range(0, len(pixels), _STRIP):
        a = np.clip(np.ascontiguousarray(pixels[start : start + _STRIP].T), 0, 1) * 2**exposure
        b = a + contrast * a * (a * (3 - 2 * a) - 1)  # in 0..1, as no grade brightens or hardens
        lightness = (b.max(0) + b.min(0)) / 2
        result[start : start + _STRIP] = (lightness + (1 + saturation) * (b - lightness)).T
    return result.reshape(picture.shape)
