"""Catching jitter that is wrong or missing, by measuring how far whole frames shift."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from relume.arrays import LUMA, Array
from relume.frame import flow
from relume.jobs.motion_check import sampled
from relume.jobs.settings import Upscaling
from relume.media.jitter import NAME, Jitter
from relume.network.geometry import Size

_POINTS, _STEPS, _MARGIN = 20_000, 4, 4
_BLUR = 1.2  # pixels. It evens out aliasing, and lets a gradient reach across a whole pixel.
_FIRMNESS = 1e-2  # the least sum of squared gradients, in any direction, that shows a shift
_NOISE = 0.1  # pixels
_LEAST_ESTIMATED = 4  # pairs of frames, to tell jitter from motion that is not known


class Trial(NamedTuple):
    measured: Array  # the shift in x and y that known motion leaves unexplained
    given: Jitter  # what the jitter makes of it
    is_exact: bool  # otherwise the motion is not known, and `measured` includes it


def trial(previous: Array, current: Array, vectors: Array | None, shake: Jitter) -> Trial | None:
    """Of two frames [H, W, 3] in 0..1. None at a cut, or where they are too plain to tell."""
    steps, shift = vectors, np.zeros(2)
    if steps is None:
        if not (moved := flow.estimate(previous, current)):
            return None
        steps = moved.vectors
    before, after = (cv2.GaussianBlur(frame @ LUMA, (0, 0), _BLUR) for frame in (previous, current))
    height, width = after.shape
    if min(height, width) <= 4 * _MARGIN:
        return None
    rng = np.random.default_rng(0)
    x, y = (rng.integers(_MARGIN, side - _MARGIN, _POINTS) for side in (width, height))
    u, v = steps[y, x].T
    slopes = np.stack([after[y, x + 1] - after[y, x - 1], after[y + 1, x] - after[y - 1, x]], 1) / 2
    inside = (x + u >= 0) & (x + u <= width - 1) & (y + v >= 0) & (y + v <= height - 1)
    for _ in range(_STEPS):  # Lucas and Kanade's method, with little weight for what was hidden
        errors = after[y, x] - sampled(before, x + u + shift[0], y + v + shift[1])
        weights = inside / (1 + (errors / (2 * np.abs(errors).mean() + 1e-6)) ** 2)
        weighted = slopes.T * weights
        if np.linalg.eigvalsh(weighted @ slopes)[0] < _FIRMNESS:
            return None
        shift += np.linalg.solve(weighted @ slopes, weighted @ errors)
    measured = shift if vectors is not None else shift + np.array([u.mean(), v.mean()])
    return Trial(measured, shake, vectors is not None)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _best_scale(measured: Array, given: Array, side: int) -> float:
    """Of pixels; of half, twice or three times that; of screen units; and of none at all."""
    sizes = (1, 2, 0.5, 3, 1 / 3, side, side / 2)
    scales = [*(sign * size for size in sizes for sign in (1, -1)), 0]
    errors = [_rms(measured - scale * given) for scale in scales]
    return next(s for s, e in zip(scales, errors, strict=True) if e <= min(errors) + _NOISE / 5)


def doubt(trials: list[Trial], size: Size, upscaling: Upscaling, source: object) -> str | None:
    """What is wrong with the jitter and how to put it right, if anything is."""
    is_exact = all(each.is_exact for each in trials)
    if len(trials) < (1 if is_exact else _LEAST_ESTIMATED):
        return None
    measured, given = (np.array([each[n] for each in trials]) for n in (0, 1))
    if not is_exact:  # steady motion is taken out
        measured, given = measured - measured.mean(0), given - given.mean(0)
    path, error = upscaling.jitter, _rms(measured - given)
    if error < _NOISE:
        return None
    if not isinstance(path, Path):
        return (
            f"The frames of {source} shift by {error:.2f} pixels more than their motion says, as "
            f"jittered ones do. Put their jitter in {NAME} beside them, or name it with --jitter."
        )
    scale = np.array([_best_scale(measured[:, n], given[:, n], size[n]) for n in (0, 1)])
    found = f"it misses the frames' shifts by {error:.2f} pixels"
    if _rms(measured - scale * given) > error / 2:
        unfit = f"The jitter in {path} does not fit: {found}. Check that its numbers are theirs."
        return unfit if is_exact and error > _rms(given) / 2 else None
    if not scale.any():
        return (
            f"The frames do not show the jitter in {path}: {found}. If they have none, pass "
            "--jitter none." + " If their motion includes it, export that without." * is_exact
        )
    x, y = scale * upscaling.jitter_scale
    return (
        f"The jitter in {path} seems to have the wrong sign or units: {found}. "
        f"Pass --jitter-scale {x:g} {y:g}."
    )
