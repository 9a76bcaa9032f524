"""Optical flow (DIS: Kroeger et al., 2016), its confidence, and the tests for a scene cut.

The flow is found on small images, since at full quality it costs half as much as the network.
Whether to trust it is decided at full size, where a flow that missed fine detail shows.
"""

from collections.abc import Callable

import cv2
import numpy as np

from relume.arrays import LUMA, Array
from relume.backends.base import BufferPool, Motion

_MEAN = np.full((1, 3), 1 / 3, np.float32)
# By the shorter side. The flow is good to about a twentieth of a pixel of the small image.
_SIDES, _SHRINKS = (128, 384, 720, 1080), (1, 3, 3, 4)
_LEAST_SIDE = 64  # DIS refuses smaller images, and can crash on thin ones
_ALIKE, _UNLIKE = 0.03, 0.12  # differences of colour at which confidence is 1 and 0
_MARGIN = np.ones((7, 7), np.uint8)  # around what is not trusted
CUT = 0.3  # the mean difference between two frames above which there may be a cut
SAMPLED_ROWS = np.s_[::5]  # the rows that stand for an image in a mean


def _luma(colour: Array, out: Array | None = None) -> Array:
    return cv2.transform(colour, LUMA[None], out)


def _squared_length(vectors: Array) -> Array:
    squares = vectors * vectors
    return squares[..., 0] + squares[..., 1]


def _sources(vectors: Array) -> tuple[Array, Array]:
    height, width = vectors.shape[:2]
    x = vectors[..., 0] + np.arange(width, dtype=np.float32)
    return x, vectors[..., 1] + np.arange(height, dtype=np.float32)[:, None]


def _read(image: Array, x: Array, y: Array) -> Array:
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def agreement(back: Array, forth: Array) -> Array:
    """Where the flow `back` stays on screen, and `forth` leads back to where it started."""
    height, width = back.shape[:2]
    x, y = _sources(back)
    forth = _read(forth, x, y)
    inside = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
    slack = 0.01 * (_squared_length(back) + _squared_length(forth)) + 0.5
    return inside & (_squared_length(back + forth) <= slack)


def mismatch_of(previous: Array, current: Array, vectors: Array, out: Array) -> None:
    """Each pixel's mean absolute difference from the place where it was."""
    cv2.transform(cv2.absdiff(current, _read(previous, *_sources(vectors))), _MEAN, out)


class _Flow:
    """DIS flow between 8-bit images, worked out at 2**-finest of their size."""

    def __init__(self, finest: int) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._dis.setFinestScale(finest)
        self._dis.setGradientDescentIterations(8)
        self._dis.setVariationalRefinementIterations(2)

    def __call__(self, first: Array, second: Array) -> Array:
        height, width = first.shape
        margin = 0, max(0, _LEAST_SIDE - height), 0, max(0, _LEAST_SIDE - width)
        padded = [cv2.copyMakeBorder(p, *margin, cv2.BORDER_REPLICATE) for p in (first, second)]
        return np.ascontiguousarray(self._dis.calc(*padded, None)[:height, :width])  # type: ignore[call-overload]


class Estimator:
    """Keeps its memory from frame to frame. A result depends only on the two frames given."""

    def __init__(
        self, mismatch: Callable[[Array, Array, Array, Array], None] = mismatch_of
    ) -> None:
        self._mismatch = mismatch
        self._back, self._forth = _Flow(0), _Flow(1)  # the second only checks the first
        self._last: tuple[Array, Array] | None = None
        self._planes, self._vectors = BufferPool(), BufferPool()
        self._bytes = BufferPool(), BufferPool()

    def _small(self, colour: Array) -> Array:
        if self._last is None or self._last[0] is not colour:
            height, width = colour.shape[:2]
            shrink = float(np.interp(min(height, width), _SIDES, _SHRINKS))
            luma = _luma(colour, self._planes.empty((height, width)))
            size = round(width / shrink), round(height / shrink)
            small = cv2.resize(luma, size, interpolation=cv2.INTER_AREA)
            self._last = colour, cv2.convertScaleAbs(small, alpha=255)
        return self._last[1]

    def confidence(self, mismatch: Array, agreed: Array) -> Array:
        """From a mismatch, which this uses up, and the flows' agreement at any size."""
        levels, known = (recycler.empty(mismatch.shape, np.uint8) for recycler in self._bytes)
        slope = 255 / (_UNLIKE - _ALIKE)
        cv2.addWeighted(mismatch, -slope, mismatch, 0, slope * _UNLIKE, levels, cv2.CV_8U)
        size = mismatch.shape[1], mismatch.shape[0]
        cv2.resize(agreed.view(np.uint8), size, known, interpolation=cv2.INTER_NEAREST_EXACT)
        levels *= cv2.erode(np.minimum(known, levels, out=known), _MARGIN, known)
        return np.divide(levels, np.float32(255), out=mismatch)

    def __call__(self, previous: Array, current: Array) -> Motion | None:
        """The motion between two frames [H, W, 3] in 0..1, or None if there is a cut between them.

        A frame must not be changed afterwards.
        """
        height, width = current.shape[:2]
        before, now = self._small(previous), self._small(current)
        back = self._back(now, before)
        agreed = agreement(back, self._forth(before, now))
        back[..., 0] *= width / back.shape[1]
        back[..., 1] *= height / back.shape[0]
        vectors = cv2.resize(back, (width, height), self._vectors.empty((height, width, 2)))
        mismatch = self._planes.empty((height, width))
        self._mismatch(previous, current, vectors, mismatch)
        error = mismatch[SAMPLED_ROWS].mean()
        confidence = self.confidence(mismatch, agreed)
        trusted = (confidence[SAMPLED_ROWS] > 0.5).mean()
        if (trusted < 0.5 and error > CUT) or (trusted < 0.15 and error > _UNLIKE):
            return None
        return Motion(vectors, confidence)


def estimate(previous: Array, current: Array) -> Motion | None:
    return Estimator()(previous, current)


def supplied(previous: Array, current: Array, vectors: Array) -> Motion | None:
    """True motion is trusted in full, unless there is a cut."""
    before, now = _luma(previous[SAMPLED_ROWS]), _luma(current[SAMPLED_ROWS])
    return None if cv2.norm(before, now, cv2.NORM_L1) > CUT * now.size else Motion(vectors, None)


def differs_after_motion(previous: Array, current: Array, vectors: Array) -> bool:
    """A stricter test for a cut than `supplied`'s: whether true motion leaves a large error."""
    rows = previous[SAMPLED_ROWS], current[SAMPLED_ROWS]
    change = cv2.norm(*rows, cv2.NORM_L1) / rows[1].size
    # Aliased detail differs from frame to frame, so at full size it takes a large error.
    for shrink, limit in ((1, CUT), (4, _UNLIKE)):
        if change > limit:
            size = [max(side // shrink, 1) for side in current.shape[1::-1]]
            before, now, steps = (
                cv2.resize(image, size, interpolation=cv2.INTER_AREA)
                for image in (previous, current, vectors / shrink)
            )
            errors = np.empty(size[::-1], np.float32)
            mismatch_of(before, now, steps, errors)
            if errors.mean() > limit:
                return True
    return False
