"""Catching depth that runs the wrong way, by what comes out from behind what."""

from typing import NamedTuple

import cv2
import numpy as np

from relume.arrays import LUMA, Array

_JUMP, _CHANGE = 0.2, 0.05  # of the depth, as a share of it, and of the brightness
_LEAST_PIXELS, _CLEARLY = 30, 4
_AROUND = np.ones((3, 3), np.uint8)


class Trial(NamedTuple):
    """Counts of the pixels that were hidden in the frame before, and the depth's range."""

    behind_nearer: int
    behind_farther: int  # which cannot be
    least: float
    most: float


def trial(frames: tuple[Array, Array], depths: tuple[Array, Array], steps: Array | None) -> Trial:
    """Of two frames in 0..1. `steps` lead from the second to the first, jitter included."""
    span = float(depths[1].min()), float(depths[1].max())
    if steps is None:
        return Trial(0, 0, *span)
    height, width = depths[1].shape
    x = np.rint(np.arange(width) + steps[..., 0]).clip(0, width - 1).astype(int)
    y = np.rint(np.arange(height)[:, None] + steps[..., 1]).clip(0, height - 1).astype(int)
    changed = np.abs((frames[0] @ LUMA)[y, x] - frames[1] @ LUMA) > _CHANGE
    old, new = (depth.astype(np.float64) for depth in depths)
    nearest, farthest = cv2.erode(old, _AROUND)[y, x], cv2.dilate(old, _AROUND)[y, x]
    nearer = new - farthest > _JUMP * np.maximum(np.abs(new), np.abs(farthest))
    farther = nearest - new > _JUMP * np.maximum(np.abs(new), np.abs(nearest))
    return Trial(int((changed & nearer).sum()), int((changed & farther).sum()), *span)


def doubt(trials: list[Trial], name: object, *, is_reversed: bool) -> str | None:
    """What is wrong with the depth and how to put it right, if anything is."""
    if trials and all(each.least == each.most for each in trials):
        return (
            f"The depth in {name} is the same all over, so it has no effect. If it was clipped, "
            "export it as floats."
        )
    right, wrong = (sum(each[n] for each in trials) for n in (0, 1))
    is_negative = not is_reversed and bool(trials) and all(each.most <= 0 for each in trials)
    if wrong < max(_LEAST_PIXELS, _CLEARLY * right) and not (is_negative and right <= wrong):
        return None
    return (
        f"The depth in {name} seems to run the wrong way: it must be larger where farther. "
        f"{'Leave out' if is_reversed else 'Pass'} --reversed-depth."
    )
