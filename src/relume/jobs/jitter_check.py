"""Catching jitter that is wrong or missing, by measuring how far whole frames shift."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from relume.arrays import LUMA, Array
from relume.backends import flow
from relume.geometry import Size
from relume.jobs.motion_check import evened, sampled
from relume.jobs.settings import Upscaling
from relume.media.jitter import NAME, Jitter

_LEAST_POINTS, _POINTS, _STEPS, _MARGIN = 200, 20_000, 8, 3
_LEAST_SLOPE = 0.004  # of the brightness, a pixel
_NOISE = 0.1  # pixels
_LEAST_ESTIMATED = 4  # pairs of frames, to tell jitter from motion that is not known


class Trial(NamedTuple):
    measured: Array  # the shift in x and y that known motion leaves unexplained
    given: Jitter  # what the jitter makes of it
    is_exact: bool  # otherwise the motion is not known, and `measured` includes it


def _shift(before: Array, after: Array, is_usable: Array) -> Array | None:
    """Lucas and Kanade's method. Each textured pixel has one vote, and less if it was hidden."""
    before, after = evened(before), evened(after)
    down, across = np.gradient(after)
    steepness = np.hypot(down, across)
    textured = np.flatnonzero(is_usable & (steepness > _LEAST_SLOPE))
    if textured.size < _LEAST_POINTS:
        return None
    y, x = np.divmod(textured[:: 1 + textured.size // _POINTS], after.shape[1])
    normals, shift = np.stack([across[y, x], down[y, x]]) / steepness[y, x], np.zeros(2)
    for _ in range(_STEPS):
        offsets = (after[y, x] - sampled(before, x + shift[0], y + shift[1])) / steepness[y, x]
        weighted = normals / (1 + (offsets / (np.median(np.abs(offsets)) + 0.01)) ** 2)
        least, most = np.linalg.eigvalsh(weighted @ normals.T)
        if least < most / 50:  # stripes tell nothing of a shift along them
            return None
        shift += np.linalg.solve(weighted @ normals.T, weighted @ offsets)
    return shift


def trial(previous: Array, current: Array, vectors: Array | None, shake: Jitter) -> Trial | None:
    """Of two frames [H, W, 3] in 0..1. None at a cut, or where they are too plain to tell."""
    height, width = current.shape[:2]
    if min(height, width) <= 2 * _MARGIN:
        return None
    if (steps := vectors) is None:
        if not (moved := flow.estimate(previous, current)):
            return None
        steps = np.broadcast_to(np.median(moved.vectors, (0, 1)), moved.vectors.shape)
    y, x = np.mgrid[:height, :width].astype(np.float32)
    is_usable = np.ones((height, width), bool)
    for places, side in (
        (x, width),
        (x + steps[..., 0], width),
        (y, height),
        (y + steps[..., 1], height),
    ):
        is_usable &= (places >= _MARGIN) & (places < side - _MARGIN)
    warped = sampled(previous @ LUMA, x + steps[..., 0], y + steps[..., 1])
    if (shift := _shift(warped, current @ LUMA, is_usable)) is None:
        return None
    return Trial(shift if vectors is not None else shift + steps[0, 0], shake, vectors is not None)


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
        unfit = (
            f"The jitter in {path} does not fit, or the motion does not: {found}. Check that its "
            "frame numbers are theirs, and the motion's sign and units."
        )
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
