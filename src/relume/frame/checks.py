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


def checked_frame(frame: object) -> Array:
    if not (
        isinstance(frame, np.ndarray)
        and frame.dtype in _PIXEL_TYPES
        and frame.shape[2:] in ((3,), (4,))
        and frame.size
    ):
        raise RelumeError(
            f"The frame is {_describe(frame)}. Give a NumPy array of shape [height, width, 3 or 4] "
            "that is uint8, uint16, or float32 in 0..1."
        )
    check_size("The frame", frame.shape[1], frame.shape[0])
    return np.ascontiguousarray(frame)


def checked_motion(motion: object, frame: Array) -> Array:
    shape = (*frame.shape[:2], 2)
    if not isinstance(motion, np.ndarray) or motion.shape != shape or motion.dtype.kind not in "fi":
        raise RelumeError(
            f"The motion is {_describe(motion)}. Give an array of shape {list(shape)} in pixels, "
            '"estimate" or None.'
        )
    vectors = np.ascontiguousarray(motion, np.float32)
    if not np.isfinite(vectors).all():
        raise RelumeError("The motion holds NaN or infinity. Replace unknown vectors with zero.")
    return vectors


def checked_mask(mask: object, frame: Array) -> Array:
    """As [H, W, 3] float32. One channel stands for all three."""
    if not (
        isinstance(mask, np.ndarray)
        and mask.shape[:2] == frame.shape[:2]
        and mask.shape[2:] in ((), (1,), (3,), (4,))
        and (mask.dtype in _PIXEL_TYPES or mask.dtype.kind in "fb")
    ):
        raise RelumeError(
            f"The mask is {_describe(mask)}. Give an array of shape {list(frame.shape[:2])}, with "
            "1, 3 or 4 channels, that is bool, uint8, uint16, or float in 0..1."
        )
    white = np.iinfo(mask.dtype).max if mask.dtype.kind == "u" else 1
    shares = np.atleast_3d(mask)[..., :3].astype(np.float32) / white
    if not ((shares >= 0) & (shares <= 1)).all():
        raise RelumeError("The mask has values outside 0..1. Scale or clip it to that range.")
    return np.ascontiguousarray(np.broadcast_to(shares, (*frame.shape[:2], 3)))
