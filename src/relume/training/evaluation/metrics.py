"""The metrics of docs/evaluation.md and docs/upscaler-evaluation.md.

Images are [H, W, 3] and clips [T, H, W, 3], in float32 from 0 to 1.
"""

import cv2
import numpy as np

from relume.arrays import LUMA, Array
from relume.models.upscaler.layout import MIDDLE_GREY
from relume.training.evaluation.baselines import best_filter, reprojected


def psnr(image: Array, target: Array) -> float:
    """Equal images score 100."""
    return float(-10 * np.log10(max(np.mean((image - target) ** 2, dtype=float), 1e-10)))


def flip(image: Array, target: Array) -> float:
    import flip_evaluator

    return float(flip_evaluator.evaluate(target, image, "LDR", applyMagma=False)[1])


def _blur(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _correlation(first: Array, second: Array) -> float:
    """0 if either is flat."""
    first, second = (values.ravel() - values.mean(dtype=float) for values in (first, second))
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-12))


def true_light(frame: Array, output: Array, traced: Array) -> float:
    edits = ((image - frame) @ LUMA for image in (output, traced))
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


def halved(image: Array) -> Array:
    size = image.shape[1] // 2, image.shape[0] // 2
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def same_look(small_edit: Array, large_edit: Array) -> float:
    """For the edits of one image at half and at full size."""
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


def displayed(linear: Array, reference: Array) -> Array:
    """HDR as a screen would show it, exposed for the mean of `reference`."""
    gain = MIDDLE_GREY / max(reference.mean(dtype=float), 1e-6)
    exposed = np.maximum(linear, 0) * np.float32(gain)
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
