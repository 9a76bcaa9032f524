"""`filters.py` for tensors, on their own device: the same filters, as taps along each axis."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from torch import Tensor

from relume.arrays import Array
from relume.frame.either import beside, taken
from relume.frame.filters import REACH, SIGMA
from relume.frame.guides import size_of
from relume.network.geometry import Size

Edges = Literal["clamp", "wrap", "drop"]
# From a tap's distance and an output pixel's span, both in input pixels, to the tap's weight.
Kernel = Callable[[Array, float], Array]


def _resampled(picture: Tensor, size: Size, kernel: Kernel, reach: float, edges: Edges) -> Tensor:
    """`reach` bounds the kernel, in pixels of whichever picture is coarser."""
    for axis, length, wanted in zip((1, 0), size_of(picture), size, strict=True):
        span = length / wanted
        centres = (np.arange(wanted) + 0.5) * span - 0.5
        radius = math.ceil(reach * max(1, span))
        places = np.floor(centres).astype(np.int64) + np.arange(-radius, radius + 2)[:, None]
        weights = kernel(np.abs(places - centres), span)
        if edges == "drop":
            weights = weights * ((places >= 0) & (places < length))
        weights, used = (weights / weights.sum(0)).astype(np.float32), weights.any(1)
        places = places % length if edges == "wrap" else places.clip(0, length - 1)
        shape = [-1 if d == axis else 1 for d in range(picture.ndim)]
        taps = zip(beside(picture, places[used]), beside(picture, weights[used]), strict=True)
        parts = (picture.index_select(axis, at).mul_(weight.view(shape)) for at, weight in taps)
        total = next(parts)
        for part in parts:
            total += part
        picture = total
    return picture


def _overlap(distance: Array, span: float) -> Array:
    return np.clip((span + 1) / 2 - distance, 0, min(1, span))


def _triangle(distance: Array, span: float) -> Array:
    return np.maximum(1 - distance, 0)


def _lanczos(distance: Array, span: float) -> Array:
    x = distance / max(1, span)
    return np.sinc(x) * np.sinc(x / 3) * (x < 3)


def _gaussian(distance: Array, span: float) -> Array:
    return np.exp(-0.5 * (distance / SIGMA) ** 2) * (distance <= REACH)


def area_mean(picture: Tensor, size: Size) -> Tensor:
    return _resampled(picture, size, _overlap, 1, "clamp")


def nearest(picture: Tensor, size: Size) -> Tensor:
    for axis, length, wanted in zip((1, 0), size_of(picture), size, strict=True):
        picture = taken(picture, (2 * np.arange(wanted) + 1) * length // (2 * wanted), axis)
    return picture


def bilinear(picture: Tensor, size: Size, *, repeats: bool = False) -> Tensor:
    return _resampled(picture, size, _triangle, 1, "wrap" if repeats else "clamp")


def lanczos(picture: Tensor, size: Size, *, repeats: bool) -> Tensor:
    return _resampled(picture, size, _lanczos, 3, "wrap" if repeats else "drop")


def reweighted(edit: Tensor, *, detail: float, colour: float, repeats: bool) -> Tensor:
    broad = _resampled(edit, size_of(edit), _gaussian, REACH, "wrap" if repeats else "clamp")
    return edit.mul_(detail).add_(broad, alpha=colour - detail)
