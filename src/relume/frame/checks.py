"""Checking the arrays that a caller hands to the renderer."""

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.limits import check_size

_PIXEL_TYPES = (np.uint8, np.uint16, np.float32)


def _describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {list(value.shape)}"
    return repr(value) if isinstance(value, str) else f"a {type(value).__name__}"


def white_of(picture: Array) -> int:
    return int(np.iinfo(picture.dtype).max) if picture.dtype.kind == "u" else 1


def checked_frame(frame: object, name: str = "frame") -> Array:
    if not (
        isinstance(frame, np.ndarray)
        and frame.dtype in _PIXEL_TYPES
        and frame.shape[2:] in ((3,), (4,))
        and frame.size
    ):
        raise RelumeError(
            f"The {name} is {_describe(frame)}. Give a NumPy array of shape "
            "[height, width, 3 or 4] that is uint8, uint16, or float32 in 0..1."
        )
    check_size(f"The {name}", frame.shape[1], frame.shape[0])
    return np.ascontiguousarray(frame)


def checked_backbuffer(backbuffer: object, frame: Array) -> Array:
    """With the shape and type of `frame`, whose alpha stands in if it has none."""
    given = checked_frame(backbuffer, "backbuffer")
    if given.shape[:2] != frame.shape[:2]:
        raise RelumeError(
            f"The backbuffer is {given.shape[1]}x{given.shape[0]}, and the frame is "
            f"{frame.shape[1]}x{frame.shape[0]}. Capture both at one size."
        )
    if (given.shape, given.dtype) == (frame.shape, frame.dtype):
        return given
    values = given[..., : frame.shape[2]] / np.float32(white_of(given))
    if frame.dtype != np.float32:
        values = np.clip(np.nan_to_num(values), 0, 1) * white_of(frame) + 0.5
    converted = frame.copy()
    converted[..., : values.shape[2]] = values
    return converted


def checked_motion(motion: object) -> Array:
    if not (
        isinstance(motion, np.ndarray)
        and motion.shape[2:] == (2,)
        and motion.dtype.kind in "fi"
        and motion.size
    ):
        raise RelumeError(
            f"The motion is {_describe(motion)}. Give an array of shape [height, width, 2] in "
            'pixels, "estimate" or None.'
        )
    check_size("The motion", motion.shape[1], motion.shape[0])
    vectors = np.ascontiguousarray(motion, np.float32)
    if not np.isfinite(vectors).all():
        raise RelumeError("The motion holds NaN or infinity. Replace unknown vectors with zero.")
    return vectors


def _with_channels(name: str, picture: object) -> Array:
    if not (
        isinstance(picture, np.ndarray)
        and picture.ndim >= 2
        and picture.shape[2:] in ((), (1,), (3,), (4,))
        and (picture.dtype in _PIXEL_TYPES or picture.dtype.kind in "fb")
        and picture.size
    ):
        raise RelumeError(
            f"The {name} is {_describe(picture)}. Give an array of shape [height, width], with "
            "1, 3 or 4 channels, that is bool, uint8, uint16, or float in 0..1."
        )
    check_size(f"The {name}", picture.shape[1], picture.shape[0])
    return np.atleast_3d(picture)


def _shares(name: str, picture: Array) -> Array:
    shares = picture.astype(np.float32, order="C")
    if picture.dtype.kind == "u":
        shares /= white_of(picture)
    elif not (shares.min() >= 0 and shares.max() <= 1):
        raise RelumeError(f"The {name} has values outside 0..1. Scale or clip it to that range.")
    return shares


def checked_mask(mask: object) -> Array:
    """As [H, W, 3] float32. One channel stands for all three."""
    shares = _shares("mask", _with_channels("mask", mask)[..., :3])
    return shares if shares.shape[2] == 3 else shares.repeat(3, axis=2)


def checked_ui(ui: object) -> Array:
    """Its opacity, as [H, W] float32: its alpha, or failing that its first channel."""
    picture = _with_channels("ui", ui)
    return _shares("ui", picture[..., 3 if picture.shape[2] == 4 else 0])
