"""Catching supplied motion of the wrong sign or scale, by trying the others on a few frames."""

import itertools
from dataclasses import dataclass

import numpy as np

from relume.arrays import LUMA, Array
from relume.frame.controls import Controls
from relume.frame.guides import fitted_guides, rendered_part, size_of
from relume.media.picture import to_float

Factors = tuple[float, float]
_POINTS = 20_000
_CLEARLY = 0.6  # the share of the given motion's error that another reading must stay under
_NOISE = 0.002  # errors this small, of a range of 1, say nothing


@dataclass(frozen=True)
class Trial:
    errors: dict[Factors, float]  # of the warped previous frame, where the vectors are not zero
    change: float  # between the two frames, all over


def _candidates(width: int, height: int) -> list[Factors]:
    """Pixels; half and twice that; and screen units from 0 to 1, or from -1 to 1."""
    sizes = [
        (1, 1),
        (0.5, 0.5),
        (2, 2),
        (0.25, 0.25),
        (4, 4),
        (width, height),
        (width / 2, height / 2),
    ]
    signs = list(itertools.product((1, -1), repeat=2))
    return [(0, 0), *((x * a, y * b) for x, y in sizes for a, b in signs)]


def _sampled(picture: Array, x: Array, y: Array) -> Array:
    height, width = picture.shape
    x, y = x.clip(0, width - 1), y.clip(0, height - 1)
    left, top = x.astype(int), y.astype(int)
    right, bottom = np.minimum(left + 1, width - 1), np.minimum(top + 1, height - 1)
    upper, lower = (
        picture[row, left] + (picture[row, right] - picture[row, left]) * (x - left)
        for row in (top, bottom)
    )
    return upper + (lower - upper) * (y - top)


def trial(previous: Array, current: Array, vectors: Array, controls: Controls) -> Trial:
    """Of two frames as the network sees them, and the second one's motion as its file holds it."""
    size = size_of(current)
    left, top, width, height = part = rendered_part(size, controls)
    fitted = fitted_guides(size, part, controls, vectors, None, None).motion
    assert isinstance(fitted, np.ndarray)
    inside = np.s_[top : top + height, left : left + width, :3]
    before, after = (to_float(frame[inside]) @ LUMA for frame in (previous, current))
    change = float(np.abs(after - before).mean())
    moving = np.flatnonzero(fitted.any(2))
    if not moving.size:
        return Trial({}, change)
    y, x = np.divmod(moving[:: 1 + moving.size // _POINTS], width)
    (u, v), seen = fitted[y, x].T, after[y, x]
    errors = {
        (a, b): float(np.abs(_sampled(before, x + a * u, y + b * v) - seen).mean())
        for a, b in _candidates(*size)
    }
    return Trial(errors, change)


def is_blank(trials: list[Trial]) -> bool:
    return not any(t.errors for t in trials) and any(t.change > _NOISE for t in trials)


def doubt(trials: list[Trial], controls: Controls) -> str | None:
    """What is wrong with the motion and how to put it right, if anything is."""
    tables = [t.errors for t in trials if t.errors]
    if not tables:
        return (
            "The supplied motion is all zero, but the frames change." if is_blank(trials) else None
        )
    errors = {key: np.mean([t.get(key, np.inf) for t in tables]) for key in tables[0]}
    given, least = errors[1, 1], min(errors.values())
    if least > _CLEARLY * given - _NOISE:
        return None
    # Along an axis on which nothing moves, both signs do as well, and the earlier one is plainer.
    best = next(key for key, error in errors.items() if error <= 1.02 * least)
    found = (
        f"it predicts the frames with an error of {given:.3f}, where {errors[best]:.3f} is possible"
    )
    if best == (0, 0):
        return (
            f"The supplied motion does not fit the frames: {found} with no motion at all. Check "
            "that it is theirs, or pass --motion estimate."
        )
    x, y = np.multiply(best, controls.motion_scale)
    return (
        f"The supplied motion seems to have the wrong sign or scale: {found}. "
        f"Pass --motion-scale {x:g} {y:g}."
    )
