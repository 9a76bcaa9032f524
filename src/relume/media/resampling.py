"""Plain ways to give a picture another size, with its edges where they were.

A size is a width and a height. `shift` undoes jitter: the picture is read that many of its own
pixels further right and down.
"""

import numpy as np

from relume.arrays import Array

Shift = tuple[float, float]


def _places(old: int, new: int, shift: float) -> Array:
    """Where each new pixel's centre lies, counted from the first old pixel's."""
    return (np.arange(new) + 0.5) * old / new - 0.5 + shift


def nearest(picture: Array, size: tuple[int, int]) -> Array:
    """For values that must not be mixed, such as depth and the numbers of objects."""
    for axis, new in enumerate(size[::-1]):
        old = picture.shape[axis]
        picture = picture.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return picture


def _cubic(picture: Array, axis: int, new: int, shift: float) -> Array:
    if (new, shift) == (picture.shape[axis], 0):
        return picture
    places = _places(picture.shape[axis], new, shift)
    first = np.floor(places)
    t = (places - first).astype(np.float32).reshape(-1, *[1] * (picture.ndim - axis - 1))
    a, b, c, d = (picture.take(first.astype(int) + n, axis, mode="clip") for n in range(-1, 3))
    result = b + (c - b) * (t * t * (3 - 2 * t))
    result += (c - a) * (t * (1 - t) ** 2 / 2)
    result -= (d - b) * (t * t * (1 - t) / 2)
    return result.clip(np.minimum(b, c), np.maximum(b, c), out=result)


def smooth(picture: Array, size: tuple[int, int], shift: Shift = (0, 0)) -> Array:
    """Catmull-Rom on float32, held between the nearest values so that nothing rings."""
    return _cubic(_cubic(picture, 1, size[0], shift[0]), 0, size[1], shift[1])
