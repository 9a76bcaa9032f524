"""Transparency: straight and premultiplied colour, and what to show where nothing is."""

from dataclasses import replace

import numpy as np

from relume.arrays import Array
from relume.media.bands import by_bands
from relume.media.picture import Picture, to_float, to_type

_TRUSTED = 0.25  # below this opacity, a pixel's colour is more and more its neighbours'


def opacity(pixels: Array) -> Array:
    """[H, W, 1] float32 in 0..1."""
    return np.nan_to_num(to_float(pixels[..., 3:])).clip(0, 1)


def is_unused(picture: Picture) -> bool:
    """Opaque all over, or clear all over, as games leave the alpha of their screenshots."""
    if not picture.has_alpha:
        return True
    stored = picture.pixels[..., 3]
    return not stored.any() or bool(to_float(stored.min()) >= 1)


def straight_colour(pixels: Array) -> Array:
    """Float32 RGB from premultiplied RGBA. Light that covers nothing stays as it is."""
    shares = opacity(pixels)
    with np.errstate(over="ignore"):
        return to_float(pixels[..., :3]) / np.where(shares > 0, shares, np.float32(1))


def _with_colour(picture: Picture, rgb: Array, *, premultiplied: bool) -> Picture:
    pixels = np.dstack([to_type(rgb, picture.pixels.dtype), picture.pixels[..., 3:]])
    return replace(picture, pixels=pixels, premultiplied=premultiplied)


def straight(picture: Picture) -> Picture:
    if not picture.premultiplied:
        return picture
    return _with_colour(picture, by_bands(straight_colour, picture.pixels), premultiplied=False)


def premultiplied(picture: Picture) -> Picture:
    if picture.premultiplied:
        return picture
    with np.errstate(invalid="ignore"):
        rgb = by_bands(lambda band: to_float(band[..., :3]) * opacity(band), picture.pixels)
    return _with_colour(picture, rgb, premultiplied=True)


def filled(rgb: Array, shares: Array) -> Array:
    """`rgb` with the visible colours spread smoothly under what is clear.

    The network then sees neither hidden colour nor a black edge that it would take for a shadow.
    """
    import cv2

    weights = np.minimum(shares / _TRUSTED, 1)
    levels = [np.dstack([rgb * weights, weights])]
    while (shape := levels[-1].shape[1::-1]) != (1, 1):
        halved = [(side + 1) // 2 for side in shape]
        levels.append(cv2.resize(levels[-1], halved, interpolation=cv2.INTER_AREA))
    top = levels.pop()
    result = top[..., :3] / np.maximum(top[..., 3:], 1e-30)
    while levels:
        level = levels.pop()
        result = cv2.resize(result, level.shape[1::-1], interpolation=cv2.INTER_LINEAR)
        result *= 1 - level[..., 3:]
        result += level[..., :3]
    return result
