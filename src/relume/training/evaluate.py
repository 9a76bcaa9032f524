"""Scoring a model on held-out pairs, beside what simple filters achieve."""

from dataclasses import dataclass

import cv2
import numpy as np

from relume.arrays import Array
from relume.frame.renderer import Renderer
from relume.training.pairs import HELD_OUT, PairSet

_KNOTS = 17
_UNSHARP_RADII = (1, 3, 10)


@dataclass(frozen=True)
class Scores:
    """PSNR against the target in dB, averaged over the pairs."""

    pairs: int
    input: float
    filter: float  # the best tone curve plus unsharp masks
    model: float


def psnr(picture: Array, target: Array) -> float:
    """For pictures in 0..1. Equal ones score 100."""
    return float(-10 * np.log10(max(np.mean((picture - target) ** 2, dtype=float), 1e-10)))


def _filter_terms(frame: Array) -> Array:
    """[H, W, 3, terms]: a piecewise linear curve, and unsharp masks."""
    curve = np.maximum(1 - np.abs(frame[..., None] * (_KNOTS - 1) - np.arange(_KNOTS)), 0)
    masks = [frame - cv2.GaussianBlur(frame, (0, 0), radius) for radius in _UNSHARP_RADII]
    return np.concatenate([curve, np.stack(masks, -1)], -1)


def best_filter_scores(pairs: list[tuple[Array, Array]]) -> list[float]:
    """Fit one filter per colour channel to these very pairs, which can only flatter the filter."""
    count = _KNOTS + len(_UNSHARP_RADII)
    moments = np.zeros((len(pairs), 3, count + 1, count + 1))
    for moment, (frame, target) in zip(moments, pairs, strict=True):
        terms = np.concatenate([_filter_terms(frame), (target - frame)[..., None]], -1)
        terms = terms.reshape(-1, 3, count + 1).transpose(1, 0, 2)
        moment[:] = terms.mT @ terms / terms.shape[1]
    # The score is a mean of logarithms, which least squares reaches by reweighting the pairs.
    weights = np.ones(len(pairs))
    for _ in range(20):
        total = np.tensordot(weights, moments, 1)
        gains = (np.linalg.pinv(total[:, :-1, :-1]) @ total[:, :-1, -1:])[..., 0]
        mix = np.concatenate([gains, -np.ones((3, 1))], 1)
        weights = 1 / np.maximum(np.einsum("ci,pcij,cj->p", mix, moments, mix), 1e-10)
    return [
        psnr(np.clip(frame + np.einsum("yxct,ct->yxc", _filter_terms(frame), gains), 0, 1), target)
        for frame, target in pairs
    ]


def evaluate(renderer: Renderer, pair_set: PairSet) -> Scores:
    stored = (pair_set.read(HELD_OUT, name) for name in pair_set.names(HELD_OUT))
    pairs = [(frame / np.float32(255), target / np.float32(255)) for frame, target in stored]
    columns = (
        [psnr(frame, target) for frame, target in pairs],
        best_filter_scores(pairs),
        [psnr(renderer.render(frame, reset=True), target) for frame, target in pairs],
    )
    return Scores(len(pairs), *(float(np.mean(column)) for column in columns))
