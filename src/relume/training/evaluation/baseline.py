"""What simple filters achieve: a tone curve plus unsharp masks. Pictures are float32 in 0..1."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from relume.arrays import Array

_UNSHARP_RADII = (1, 3, 10)


def _terms(frame: Array, knots: int) -> Array:
    """[H, W, 3, terms]: a piecewise linear curve, and unsharp masks."""
    positions = np.arange(knots, dtype=np.float32)
    curve = np.maximum(1 - np.abs(frame[..., None] * (knots - 1) - positions), 0)
    masks = [frame - cv2.GaussianBlur(frame, (0, 0), radius) for radius in _UNSHARP_RADII]
    return np.concatenate([curve, np.stack(masks, -1)], -1)


@dataclass(frozen=True)
class Filter:
    gains: Array  # [3, terms]

    def __call__(self, frame: Array) -> Array:
        terms = _terms(frame, self.gains.shape[1] - len(_UNSHARP_RADII))
        return np.clip(frame + np.einsum("yxct,ct->yxc", terms, self.gains), 0, 1)


def best_filter(pairs: Sequence[tuple[Array, Array]], knots: int = 17) -> Filter:
    """One filter per colour channel with the best mean PSNR on these very pairs."""
    count = knots + len(_UNSHARP_RADII)
    moments = np.zeros((len(pairs), 3, count + 1, count + 1))
    for moment, (frame, target) in zip(moments, pairs, strict=True):
        terms = np.concatenate([_terms(frame, knots), (target - frame)[..., None]], -1)
        for rows in np.array_split(terms, -(-len(terms) // 64)):  # in float64, a band at a time
            flat = rows.reshape(-1, 3, count + 1).transpose(1, 0, 2).astype(float)
            moment += flat.mT @ flat / frame[..., 0].size
    # The score is a mean of logarithms, which least squares reaches by reweighting the pairs.
    weights = np.ones(len(pairs))
    for _ in range(20):
        total = np.tensordot(weights, moments, 1)
        gains = (np.linalg.pinv(total[:, :-1, :-1]) @ total[:, :-1, -1:])[..., 0]
        mix = np.concatenate([gains, -np.ones((3, 1))], 1)
        weights = 1 / np.maximum(np.einsum("ci,pcij,cj->p", mix, moments, mix), 1e-10)
    return Filter(gains.astype(np.float32))
