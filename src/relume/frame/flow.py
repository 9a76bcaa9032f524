"""Motion for video that comes without any: optical flow, its confidence, and cuts."""

from dataclasses import dataclass

import cv2
import numpy as np

from relume.arrays import LUMA, Array

_MEAN = np.full((1, 3), 1 / 3, np.float32)
_LEAST_SIDE = 64  # DIS refuses smaller pictures, and can crash on thin ones


@dataclass(frozen=True)
class Motion:
    vectors: Array  # [H, W, 2] pixels, previous minus current
    confidence: Array | None  # [H, W] in 0..1; None is full


def _luma(colour: Array) -> Array:
    return cv2.transform(colour, LUMA[None])


def _mean_difference(first: Array, second: Array) -> float:
    return cv2.norm(first, second, cv2.NORM_L1) / first.size


def _squared_length(vectors: Array) -> Array:
    return cv2.transform(vectors * vectors, np.ones((1, 2), np.float32))


def _both_flows(previous: Array, current: Array) -> tuple[Array, Array]:
    """From the current luma to the previous, and from the previous to the current."""
    height, width = current.shape
    margin = 0, max(0, _LEAST_SIDE - height), 0, max(0, _LEAST_SIDE - width)
    before, now = (
        cv2.copyMakeBorder(cv2.convertScaleAbs(luma, alpha=255), *margin, cv2.BORDER_REPLICATE)
        for luma in (previous, current)
    )
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)

    def flow(first: Array, second: Array) -> Array:
        return np.ascontiguousarray(dis.calc(first, second, None)[:height, :width])  # type: ignore[call-overload]

    return flow(now, before), flow(before, now)


def confidence_of(
    previous: Array, current: Array, back: Array, forth: Array
) -> tuple[Array, Array]:
    """How far to trust the flow `back`, and the previous frame moved along it."""
    height, width = current.shape[:2]
    x = back[..., 0] + np.arange(width, dtype=np.float32)
    y = back[..., 1] + np.arange(height, dtype=np.float32)[:, None]
    warped, forth = (
        cv2.remap(picture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for picture in (previous, forth)
    )
    inside = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
    slack = 0.01 * (_squared_length(back) + _squared_length(forth)) + 0.5
    difference = cv2.transform(cv2.absdiff(current, warped), _MEAN)
    confidence = np.clip((0.12 - difference) / 0.09, 0, 1)
    confidence *= inside & (_squared_length(back + forth) <= slack)
    confidence *= cv2.erode((confidence > 0).view(np.uint8), np.ones((7, 7), np.uint8))
    return confidence, warped


def estimate(previous: Array, current: Array) -> Motion | None:
    """The motion between two frames [H, W, 3] in 0..1, or None if there is a cut between them."""
    luma = _luma(current)
    back, forth = _both_flows(_luma(previous), luma)
    confidence, warped = confidence_of(previous, current, back, forth)
    trusted = np.count_nonzero(confidence > 0.5) / confidence.size
    error = _mean_difference(luma, _luma(warped))
    if (trusted < 0.5 and error > 0.3) or (trusted < 0.15 and error > 0.12):
        return None
    return Motion(back, confidence)


def supplied(previous: Array, current: Array, vectors: Array) -> Motion | None:
    """True motion is trusted in full, unless there is a cut."""
    return (
        None if _mean_difference(_luma(previous), _luma(current)) > 0.3 else Motion(vectors, None)
    )
