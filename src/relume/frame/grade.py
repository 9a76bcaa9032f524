"""The colour grade that styles 1 and 2 put on the network's picture."""

from relume.frame.either import Picture, contiguous, is_tensor, library

_GRADES = {1: (-0.10, -0.25, -0.10), 2: (0.0, 0.0, -0.15)}  # exposure, contrast, saturation
_STRIP = 1 << 14  # pixels at a time, so that the steps between stay in cache
_TENSOR_STRIP = 1 << 21  # on a GPU, each step is a launch


def graded(picture: Picture, style: int, tone: float) -> Picture:
    """`picture` is [H, W, 3] float32 encoded values. `tone`, up to 1, scales the whole grade."""
    exposure, contrast, saturation = (min(tone, 1) * value for value in _GRADES[style])
    pixels = picture.reshape(-1, 3)
    xp, strip = library(picture), _TENSOR_STRIP if is_tensor(picture) else _STRIP
    result = xp.empty_like(pixels)
    for start in range(0, len(pixels), strip):
        a = contiguous(pixels[start : start + strip].T).clip(0, 1) * 2**exposure
        b = a + contrast * a * (a * (3 - 2 * a) - 1)  # in 0..1, as no grade brightens or hardens
        lightness = (xp.amax(b, 0) + xp.amin(b, 0)) / 2
        result[start : start + strip] = (lightness + (1 + saturation) * (b - lightness)).T
    return result.reshape(picture.shape)
