"""Catching supplied motion of the wrong sign or scale, by trying the others on a few frames."""

import itertools
from dataclasses import dataclass

import numpy as np

from relume.arrays import LUMA, Array, size_of
from relume.media.jitter import Jitter
from relume.media.picture import to_float
from relume.pipeline.controls import Controls
from relume.pipeline.inputs import fitted_guides, rendered_part

Factors = tuple[float, float]
_POINTS = 20_000
_CLEARLY = 0.6  # the share of the given motion's error that another reading must stay under
_NOISE = 0.002  # errors this small, of a range of 1, say nothing
_BLUR, _EVENED = 1.2, (0.8, 0.0003)  # pixels; and those two numbers for frames blurred by them
_MOVING = 0.01  # the share of a frame whose flow shows that it does not stand still


@dataclass(frozen=True)
class Trial:
    errors: dict[Factors, float]  # of the warped previous frame, where the vectors are not zero
    misses: bool  # the vectors are all zero, but the frames change
    is_evened: bool = False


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


def sampled(picture: Array, x: Array, y: Array) -> Array:
    height, width = picture.shape
    x, y = x.clip(0, width - 1), y.clip(0, height - 1)
    left, top = x.astype(int), y.astype(int)
    right, bottom = np.minimum(left + 1, width - 1), np.minimum(top + 1, height - 1)
    upper, lower = (
        picture[row, left] + (picture[row, right] - picture[row, left]) * (x - left)
        for row in (top, bottom)
    )
    return upper + (lower - upper) * (y - top)


def evened(luma: Array) -> Array:
    """Without its aliasing, which jitter changes from frame to frame."""
    import cv2  # slow to import

    return cv2.GaussianBlur(luma, (0, 0), _BLUR)


def _moves(previous: Array, current: Array, shake: Jitter) -> bool:
    """Jitter changes every edge of a scene that stands still, so differences would mislead."""
    from relume.backends import flow  # OpenCV is slow to import

    moved = flow.estimate(
        *(np.ascontiguousarray(to_float(f[..., :3])) for f in (previous, current))
    )
    if moved is None:
        return False
    is_far = np.abs(moved.vectors - shake).max(2) > 1
    return bool(np.average(is_far * moved.confidence) > _MOVING)


def trial(
    previous: Array, current: Array, vectors: Array, controls: Controls, shake: Jitter | None = None
) -> Trial:
    """Of two frames as the network sees them, and the second one's motion as its file holds it.

    `shake` is for frames that may be jittered: what that adds to the motion.
    """
    size = size_of(current)
    left, top, width, height = part = rendered_part(size, controls)
    fitted = fitted_guides(size, part, controls, vectors, None, None).motion
    assert isinstance(fitted, np.ndarray)
    inside = np.s_[top : top + height, left : left + width, :3]
    before, after = (to_float(frame[inside]) @ LUMA for frame in (previous, current))
    if shake is not None:
        before, after = evened(before), evened(after)
    moving = np.flatnonzero(fitted.any(2))
    if not moving.size and shake is not None:
        return Trial({}, _moves(previous, current, shake))
    if not moving.size:
        return Trial({}, bool(np.abs(after - before).mean() > _NOISE))
    y, x = np.divmod(moving[:: 1 + moving.size // _POINTS], width)
    (u, v), seen = fitted[y, x].T, after[y, x]
    x, y = np.add((x, y), np.array(shake or (0, 0))[:, None])
    errors = {
        (a, b): float(np.abs(sampled(before, x + a * u, y + b * v) - seen).mean())
        for a, b in _candidates(*size)
    }
    return Trial(errors, False, shake is not None)


def is_blank(trials: list[Trial]) -> bool:
    return not any(t.errors for t in trials) and any(t.misses for t in trials)


def doubt(trials: list[Trial], controls: Controls, where: object) -> str | None:
    """What is wrong with the motion and how to put it right, if anything is."""
    tables = [t.errors for t in trials if t.errors]
    if not tables:
        blank = (
            f"{where}: The supplied motion is all zero, but the frames change. Export it again, or "
            "pass --motion estimate."
        )
        return blank if is_blank(trials) else None
    errors = {key: np.mean([t.get(key, np.inf) for t in tables]) for key in tables[0]}
    given, least = errors[1, 1], min(errors.values())
    clearly, noise = _EVENED if any(t.is_evened for t in trials) else (_CLEARLY, _NOISE)
    if least > clearly * given - noise:
        return None
    # Along an axis on which nothing moves, both signs do as well, and the earlier one is plainer.
    best = next(key for key, error in errors.items() if error <= 1.02 * least)
    found = (
        f"it predicts the frames with an error of {given:.3f}, where {errors[best]:.3f} is possible"
    )
    if best == (0, 0):
        return (
            f"{where}: The supplied motion does not fit the frames: {found} with no motion at all. "
            "Check that it is theirs, or pass --motion estimate."
        )
    x, y = np.multiply(best, controls.motion_scale)
    return (
        f"{where}: The supplied motion seems to have the wrong sign or scale: {found}. "
        f"Pass --motion-scale {x:g} {y:g}."
    )
