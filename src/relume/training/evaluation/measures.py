"""Measures of pictures, which are [H, W, 3] float32 in 0..1. docs/evaluation.md defines each."""

import cv2
import numpy as np

from relume.arrays import LUMA, Array
from relume.training.evaluation.baseline import best_filter


def psnr(picture: Array, target: Array) -> float:
    """Equal pictures score 100."""
    return float(-10 * np.log10(max(np.mean((picture - target) ** 2, dtype=float), 1e-10)))


def flip(picture: Array, target: Array) -> float:
    import flip_evaluator

    return float(flip_evaluator.evaluate(target, picture, "LDR", applyMagma=False)[1])


def _blur(picture: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(picture, (0, 0), sigma)


def _correlation(first: Array, second: Array) -> float:
    """0 if either is flat."""
    first, second = (values.ravel() - values.mean(dtype=float) for values in (first, second))
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-12))


def true_light(frame: Array, output: Array, traced: Array) -> float:
    edits = ((picture - frame) @ LUMA for picture in (output, traced))
    return _correlation(*(_blur(edit, 1.5) - _blur(edit, 16) for edit in edits))


def beyond_filter(frame: Array, output: Array) -> float:
    fitted = best_filter([(frame, output)], knots=9)(frame)
    return float(np.sum((output - fitted) ** 2) / (np.sum((output - frame) ** 2) + 1e-6))


def grid(frame: Array, output: Array) -> float:
    across = between = 1e-9
    for axis in (0, 1):
        steps = np.abs(np.diff(output - frame, axis=axis)).mean((1 - axis, 2))
        border = np.arange(len(steps)) % 4 == 3
        across, between = across + steps[border].mean(), between + steps[~border].mean()
    return float(across / between)


def halved(picture: Array) -> Array:
    size = picture.shape[1] // 2, picture.shape[0] // 2
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def same_look(small_edit: Array, large_edit: Array) -> float:
    """For the edits of one picture at half and at full size."""
    return _correlation(*(_blur(edit @ LUMA, 4) for edit in (small_edit, halved(large_edit))))


def kernel_distance(first: Array, second: Array) -> float:
    """The unbiased squared MMD of two sets of features [N, C], with the cubic kernel of KID.

    Features are standardised by `second`, which is the reference.
    """
    mean, deviation = second.mean(0), second.std(0) + 0.1 * second.std()
    x, y = (((f - mean) / deviation).astype(float) for f in (first, second))
    xx, yy, xy = ((a @ b.T / a.shape[1] + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
    within = sum((k.sum() - k.trace()) / (len(k) * (len(k) - 1)) for k in (xx, yy))
    return float(within - 2 * xy.mean())
