"""Resizing and blurring images [H, W, ...], with their edges where they were.

A size is a width and a height. With `repeats`, a filter reaches across the edges. Arrays go through
OpenCV or Pillow, which are imported only then: they are slow to import, and a plain render needs no
filter. Tensors get the same filters on their own device, as taps along each axis.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from relume.arrays import AnyArray, Array, as_like, is_tensor, size_of, take_lines

SIGMA = 4  # pixels: where the broad part of an edit ends and the fine part begins
REACH = 3 * SIGMA

Sides = tuple[int, int]
Edges = Literal["clamp", "wrap", "drop"]
# From a tap's distance and an output pixel's span, both in input pixels, to the tap's weight.
Kernel = Callable[[Array, float], Array]


def wrap_pad(image: AnyArray, margin: int) -> AnyArray:
    """A repeating image, padded on every side with itself."""
    for axis in (1, 0):
        length = image.shape[axis]
        image = take_lines(image, np.arange(-margin, length + margin) % length, axis)
    return image


def _by_pillow(image: Array, size: Sides, kernel: str, repeats: bool) -> Array:
    """OpenCV's filters neither widen when shrinking nor wrap."""
    from PIL import Image

    width, height = size_of(image)
    margin = math.ceil(3 * max(1, width / size[0], height / size[1])) if repeats else 0
    box = margin, margin, margin + width, margin + height
    result = np.empty((size[1], size[0], 3), np.float32)
    for channel in range(3):
        plane = Image.fromarray(wrap_pad(image[..., channel], margin))
        result[..., channel] = np.asarray(plane.resize(size, Image.Resampling[kernel], box))
    return result


def _by_taps(tensor: AnyArray, size: Sides, kernel: Kernel, reach: float, edges: Edges) -> AnyArray:
    """A separable filter. `reach` bounds the kernel, in pixels of whichever image is coarser."""
    for axis, length, wanted in zip((1, 0), size_of(tensor), size, strict=True):
        span = length / wanted
        centres = (np.arange(wanted) + 0.5) * span - 0.5
        radius = math.ceil(reach * max(1, span))
        places = np.floor(centres).astype(np.int64) + np.arange(-radius, radius + 2)[:, None]
        weights = kernel(np.abs(places - centres), span)
        if edges == "drop":
            weights = weights * ((places >= 0) & (places < length))
        weights, used = (weights / weights.sum(0)).astype(np.float32), weights.any(1)
        places = places % length if edges == "wrap" else places.clip(0, length - 1)
        shape = [-1 if d == axis else 1 for d in range(tensor.ndim)]
        taps = zip(as_like(tensor, places[used]), as_like(tensor, weights[used]), strict=True)
        parts = (tensor.index_select(axis, at).mul_(weight.view(shape)) for at, weight in taps)
        total = next(parts)
        for part in parts:
            total += part
        tensor = total
    return tensor


def _box(distance: Array, span: float) -> Array:
    return np.clip((span + 1) / 2 - distance, 0, min(1, span))


def _triangle(distance: Array, span: float) -> Array:
    return np.maximum(1 - distance, 0)


def _lanczos(distance: Array, span: float) -> Array:
    x = distance / max(1, span)
    return np.sinc(x) * np.sinc(x / 3) * (x < 3)


def _gaussian(distance: Array, span: float) -> Array:
    return np.exp(-0.5 * (distance / SIGMA) ** 2) * (distance <= REACH)


def nearest(image: AnyArray, size: Sides) -> AnyArray:
    """Of any type. For values that must not be mixed, such as depth and the numbers of objects."""
    for axis, new in enumerate(size[::-1]):
        image = take_lines(image, (2 * np.arange(new) + 1) * image.shape[axis] // (2 * new), axis)
    return image


def fast_nearest(image: AnyArray, size: Sides) -> AnyArray:
    """For float32. OpenCV counts in fixed point, so a near tie may go to the other pixel."""
    if is_tensor(image):
        return nearest(image, size)
    import cv2

    return cv2.resize(image, size, interpolation=cv2.INTER_NEAREST_EXACT)


def area_mean(image: AnyArray, size: Sides) -> AnyArray:
    if is_tensor(image):
        return _by_taps(image, size, _box, 1, "clamp")
    import cv2

    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def bilinear(image: AnyArray, size: Sides, *, repeats: bool = False) -> AnyArray:
    if is_tensor(image):
        return _by_taps(image, size, _triangle, 1, "wrap" if repeats else "clamp")
    if repeats:
        return _by_pillow(image, size, "BILINEAR", repeats)
    import cv2

    return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)


def lanczos(image: AnyArray, size: Sides, *, repeats: bool) -> AnyArray:
    if is_tensor(image):
        return _by_taps(image, size, _lanczos, 3, "wrap" if repeats else "drop")
    return _by_pillow(image, size, "LANCZOS", repeats)


def _cubic(image: Array, axis: int, new: int, shift: float) -> Array:
    if (new, shift) == (image.shape[axis], 0):
        return image
    places = (np.arange(new) + 0.5) * image.shape[axis] / new - 0.5 + shift
    first = np.floor(places)
    t = (places - first).astype(np.float32).reshape(-1, *[1] * (image.ndim - axis - 1))
    a, b, c, d = (image.take(first.astype(int) + n, axis, mode="clip") for n in range(-1, 3))
    result = b + (c - b) * (t * t * (3 - 2 * t))
    result += (c - a) * (t * (1 - t) ** 2 / 2)
    result -= (d - b) * (t * t * (1 - t) / 2)
    return result.clip(np.minimum(b, c), np.maximum(b, c), out=result)


def smooth(image: Array, size: Sides, shift: tuple[float, float] = (0, 0)) -> Array:
    """Catmull-Rom on a float32 array, held between the nearest values so that nothing rings.

    `shift` undoes jitter: the image is read that many of its own pixels further right and down.
    """
    return _cubic(_cubic(image, 1, size[0], shift[0]), 0, size[1], shift[1])


def reweighted(edit: AnyArray, *, detail: float, colour: float, repeats: bool) -> AnyArray:
    """In place: `colour` times the edit's Gaussian blur, plus `detail` times the rest."""
    if is_tensor(edit):
        broad = _by_taps(edit, size_of(edit), _gaussian, REACH, "wrap" if repeats else "clamp")
        return edit.mul_(detail).add_(broad, alpha=colour - detail)
    import cv2

    source = wrap_pad(edit, REACH) if repeats else edit
    broad = cv2.GaussianBlur(source, (2 * REACH + 1,) * 2, SIGMA, borderType=cv2.BORDER_REPLICATE)
    if repeats:
        broad = broad[REACH:-REACH, REACH:-REACH]
    return cv2.addWeighted(edit, detail, broad, colour - detail, 0, dst=edit)
