"""Checking what a caller hands to the upscaler."""

import numbers

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.frame import checks
from relume.frame.either import converted, to_numpy
from relume.frame.guides import size_of
from relume.limits import MAX_FACTOR, MAX_SIDE, check_size
from relume.media import resampling
from relume.media.jitter import Jitter
from relume.network.geometry import Size
from relume.upscaler.geometry import enlarged

MOST_JITTER = 0.5 + 1e-4  # with room for a value that was rounded to be written down
_FAR = np.finfo(np.float32).max


def checked_factor(factor: object) -> float:
    is_number = isinstance(factor, numbers.Real) and not isinstance(factor, bool)
    if not (is_number and 1 <= factor <= MAX_FACTOR):  # type: ignore[operator]
        raise RelumeError(f"The factor is {factor!r:.60}. Give a number from 1 to {MAX_FACTOR}.")
    return float(factor)  # type: ignore[arg-type]


def checked_size(name: object, size: Size, factor: float) -> Size:
    """That of the output."""
    output = enlarged(size, factor)
    check_size(f"{name} is {size}. At a factor of {factor:g} the output", *output)
    return output


def checked_jitter(jitter: object) -> Jitter:
    if jitter is None:
        return 0.0, 0.0
    try:
        values = np.asarray(to_numpy(jitter))
    except ValueError:
        values = np.empty(0)
    if not (
        values.shape == (2,) and values.dtype.kind in "fiu" and all(abs(values) <= MOST_JITTER)
    ):
        raise RelumeError(
            f"The jitter is {jitter!r:.60}. Give (x, y), each from -0.5 to 0.5 of the frame's "
            "pixels, or None."
        )
    x, y = values.clip(-0.5, 0.5).tolist()
    return float(x), float(y)


def _at_size(name: str, picture: Array, frame: Size, factor: float) -> Array:
    size, output = size_of(picture), enlarged(frame, factor)
    if size not in (frame, output):
        raise RelumeError(
            f"{name} is {size}, and the frame is {frame}. Give it the frame's size, or the "
            f"output's, {output}."
        )
    return picture if size == frame else resampling.nearest(picture, frame)


def fitted_motion(name: str, vectors: Array, frame: Size, factor: float) -> Array:
    """From finite vectors in pixels of their own picture to those of the frame."""
    texel = np.divide(frame, size_of(vectors), dtype=np.float32)
    # A longer step leaves the frame either way, and could overflow a position.
    return _at_size(name, vectors, frame, factor).clip(-2 * MAX_SIDE, 2 * MAX_SIDE) * texel


def checked_motion(motion: object, frame: Size, factor: float) -> Array | str | None:
    if motion is None or (isinstance(motion, str) and motion == "estimate"):
        return motion
    return fitted_motion("The motion", to_numpy(checks.checked_motion(motion)), frame, factor)


def fitted_depth(name: str, depth: Array, frame: Size, factor: float) -> Array:
    """Infinity is allowed, since renderers give it to the sky."""
    if unknown := np.count_nonzero(np.isnan(depth)):
        raise RelumeError(
            f"{name} holds NaN in {unknown:,} pixels. Replace it with a far distance, or do "
            "without depth (--depth none)."
        )
    return _at_size(name, depth, frame, factor).clip(-_FAR, _FAR)


def checked_depth(depth: object, frame: Size, factor: float) -> Array | None:
    if depth is None:
        return None
    picture = checks.checked_plane("depth", depth)
    with np.errstate(over="ignore"):
        return fitted_depth("The depth", to_numpy(converted(picture, "float32")), frame, factor)
