"""Measures of clips [T, H, W, 3] float32 in 0..1. docs/upscaler-evaluation.md defines each."""

import numpy as np

from relume.arrays import Array
from relume.training.evaluation.measures import psnr
from relume.training.upscaling.evaluation.baselines import reprojected

_GREY = 0.23547  # where the upscaler's own exposure puts a frame's mean


def displayed(linear: Array, reference: Array) -> Array:
    """HDR as a screen would show it, exposed for the mean of `reference`."""
    exposed = np.maximum(linear, 0) * np.float32(_GREY / max(reference.mean(dtype=float), 1e-6))
    return (exposed / (1 + exposed)) ** (1 / 2.2)


def mean_psnr(output: Array, target: Array) -> float:
    return float(np.mean(list(map(psnr, output, target))))


def flicker(output: Array, target: Array, motion: Array, jitter: Array) -> float:
    """How much the error changes from frame to frame along the motion, in levels of 255."""
    error, total, count = output - target, 0.0, 0
    for n in range(1, len(error)):
        before, inside = reprojected(error[n - 1], motion[n], jitter[n])
        total += np.abs(error[n] - before)[inside].sum(dtype=float)
        count += 3 * inside.sum()
    return float(255 * total / max(count, 1))


def ghost_share(output: Array, target: Array, ghost: Array) -> float:
    """How far pixels have been pulled from the target towards `ghost`: 0 is not at all, 1 fully."""
    error, pull = ((pixels - target).ravel().astype(float) for pixels in (output, ghost))
    return float(error @ pull / (pull @ pull + 1e-9))
