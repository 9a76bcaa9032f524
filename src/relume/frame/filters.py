"""Resizing and blurring float32 pictures. With `repeats`, a filter reaches across the edges."""

import math

import cv2
import numpy as np
from PIL import Image

from relume.arrays import Array
from relume.frame import wrap
from relume.frame.guides import size_of
from relume.network.geometry import Size

SIGMA = 4  # pixels: where the broad part of an edit ends and the fine part begins
REACH = 3 * SIGMA


def _by_pillow(picture: Array, size: Size, kernel: Image.Resampling, repeats: bool) -> Array:
    """OpenCV's filters neither widen when shrinking nor wrap."""
    width, height = size_of(picture)
    margin = math.ceil(3 * max(1, width / size.width, height / size.height)) if repeats else 0
    box = margin, margin, margin + width, margin + height
    result = np.empty((size.height, size.width, 3), np.float32)
    for channel in range(3):
        plane = Image.fromarray(wrap.padded(picture[..., channel], margin))
        result[..., channel] = np.asarray(plane.resize(size, kernel, box))
    return result


def area_mean(picture: Array, size: Size) -> Array:
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def nearest(picture: Array, size: Size) -> Array:
    return cv2.resize(picture, size, interpolation=cv2.INTER_NEAREST_EXACT)


def bilinear(picture: Array, size: Size, *, repeats: bool = False) -> Array:
    if repeats:
        return _by_pillow(picture, size, Image.Resampling.BILINEAR, repeats)
    return cv2.resize(picture, size, interpolation=cv2.INTER_LINEAR)


def lanczos(picture: Array, size: Size, *, repeats: bool) -> Array:
    return _by_pillow(picture, size, Image.Resampling.LANCZOS, repeats)


def reweighted(edit: Array, *, detail: float, colour: float, repeats: bool) -> Array:
    """`colour` times the edit's Gaussian blur, plus `detail` times the rest."""
    source = wrap.padded(edit, REACH) if repeats else edit
    broad = cv2.GaussianBlur(source, (2 * REACH + 1,) * 2, SIGMA, borderType=cv2.BORDER_REPLICATE)
    if repeats:
        broad = broad[REACH:-REACH, REACH:-REACH]
    return cv2.addWeighted(edit, detail, broad, colour - detail, 0, dst=edit)
