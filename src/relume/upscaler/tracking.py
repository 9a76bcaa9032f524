"""Whether a frame follows the one before, and with what motion."""

from typing import NamedTuple

import cv2
import numpy as np

from relume.arrays import Array
from relume.frame import flow
from relume.media.jitter import Jitter
from relume.upscaler import layout
from relume.upscaler.layers import exposure

# By how much the pictures are shrunk, the mean error after true motion that makes a cut. Aliased
# detail differs from frame to frame, so at full size it takes a large one.
_CUTS = {1: 0.3, 4: 0.12}
_SAMPLED = np.s_[::5]


class Seen(NamedTuple):
    colour: Array
    jitter: Jitter
    hdr: bool
    frames: int  # since the last reset, this one included


def _compressed(previous: Array, current: Array) -> tuple[Array, Array]:
    """Linear light in 0..1. Both get one exposure, so that a jump in brightness shows."""
    gain = layout.RANGE_GAIN * exposure(current)
    before, now = (
        np.minimum(layout.RANGE_SLOPE * np.log10(1 + gain * light), 1)
        for light in (previous, current)
    )
    return before, now


def _is_cut(previous: Array, current: Array, vectors: Array) -> bool:
    change = cv2.norm(previous[_SAMPLED], current[_SAMPLED], cv2.NORM_L1) / current[_SAMPLED].size
    for shrink, limit in _CUTS.items():
        if change > limit:
            size = [max(side // shrink, 1) for side in current.shape[1::-1]]
            before, now, steps = (
                cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
                for picture in (previous, current, vectors / shrink)
            )
            flow.mismatch_of(before, now, steps, errors := np.empty(size[::-1], np.float32))
            if errors.mean() > limit:
                return True
    return False


class Tracker:
    def __init__(self) -> None:
        self.last: Seen | None = None
        self._estimator = flow.Estimator()

    @property
    def frames(self) -> int:
        return self.last.frames if self.last else 0

    def _vectors(self, last: Seen, now: Seen, motion: Array | str) -> Array | None:
        pictures = _compressed(last.colour, now.colour) if now.hdr else (last.colour, now.colour)
        shake = np.subtract(last.jitter, now.jitter, dtype=np.float32)  # which flow sees as motion
        if isinstance(motion, str):
            moved = self._estimator(*pictures)
            return None if moved is None else moved.vectors - shake
        return None if _is_cut(*pictures, motion + shake) else motion

    def follow(
        self, colour: Array, motion: Array | str | None, jitter: Jitter, *, hdr: bool, reset: bool
    ) -> Array | None:
        """The motion, or None where history starts afresh. `colour` must not change afterwards."""
        last, now, vectors = self.last, Seen(colour, jitter, hdr, 1), None
        if reset or (last and (last.colour.shape, last.hdr) != (colour.shape, hdr)):
            last = None
        if last and motion is not None:
            vectors = self._vectors(last, now, motion)
        self.last = now if vectors is None else now._replace(frames=self.frames + 1)
        return vectors
