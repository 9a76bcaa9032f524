"""The per-pixel work as the original does it, with its half precision and its opaque output."""

import numpy as np

from relume.arrays import Array, white_of
from relume.backends.base import FrameInputs, Motion
from relume.backends.passes import PixelPasses

_GREATEST_HALF = 65504


def truncate_to_half(values: Array) -> Array:
    """Float32 values cut to half precision, toward zero."""
    half = np.clip(values, -_GREATEST_HALF, _GREATEST_HALF).astype(np.float16)
    half.view(np.uint16)[np.abs(half) > np.abs(values)] -= 1
    return half.astype(np.float32)


def store_as_original(values: Array, like: Array) -> Array:
    """Float32 values as the original stores them, in the type of the frame `like`."""
    half = truncate_to_half(values)
    if like.dtype == np.float32:
        return half
    return (half.clip(0, 1) * white_of(like) + 0.5).astype(like.dtype)


def _fma(a: Array | float, b: Array | float, c: Array | float) -> Array:
    return (np.asarray(a, np.float32).astype(np.float64) * b + c).astype(np.float32)


class ExactPasses(PixelPasses):
    def to_colour(self, frame: Array) -> Array:
        """Not clamped to 0..1. What the original makes of NaN is unknown; here it is 0."""
        colour = np.nan_to_num(frame[..., :3] / np.float32(white_of(frame)))
        return colour.clip(-_GREATEST_HALF, _GREATEST_HALF)

    def supplied_motion(self, previous: Array, current: Array, vectors: Array) -> "Motion":
        """The original looks for no cut."""
        return Motion(vectors, None)

    def blend_history(self, inputs: FrameInputs, head: Array, blend_scale: float) -> Array:
        head = np.nan_to_num(head[: inputs.size.height, : inputs.size.width])
        centred = _fma(head[..., :3], 1 / 32, _fma(inputs.colour, 1 / 8, -1 / 16))
        fresh = _fma(centred.clip(-1, 1), 8, 0.5).clip(0, 1)
        if inputs.history is None:
            return fresh
        weight = (blend_scale / (1 + np.exp(-head[..., 3:].clip(-80, 80)))).clip(0, 1)
        if inputs.confidence is not None:
            weight *= inputs.confidence[..., None]
        return _fma(weight, inputs.history - fresh, fresh)

    def enlarge_edit(self, edit: Array, small: Array, colour: Array, repeats: bool) -> Array:
        return super().enlarge_edit(edit, small, colour.clip(0, 1), repeats)

    def apply_edit(
        self, frame: Array, inputs: FrameInputs, predicted: Array, intensity: float
    ) -> Array:
        image = predicted  # at full strength the original neither blends nor clamps
        if inputs.mask is not None or intensity != 1:
            colour = truncate_to_half(inputs.colour) if frame.dtype == np.float32 else inputs.colour
            weight = intensity if inputs.mask is None else intensity * inputs.mask[..., :1]
            image = _fma(weight, predicted - colour, colour).clip(0, 1)
        result = np.full_like(frame, white_of(frame))
        result[..., :3] = store_as_original(image, frame)
        return result
