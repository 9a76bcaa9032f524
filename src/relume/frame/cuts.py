"""Where a renderer would start afresh, found without running a network."""

import numpy as np

from relume.arrays import Array
from relume.engines.base import Engine
from relume.frame import checks
from relume.frame.canvas import Canvas
from relume.frame.controls import Controls
from relume.frame.guides import fitted_guides, rendered_part, size_of
from relume.frame.history import Past
from relume.frame.host import Host
from relume.frame.reference import Pixels
from relume.frame.steering import steer

# A cut needs a mean difference of 0.12 after motion is taken out. Under this one before that, only
# a flow that made things far worse would give one, so it is not worth its time.
_ALIKE = 0.07
_SAMPLES = 10_000


class CutFinder:
    """Takes a `Renderer`'s place in a job, and keeps the same `frames_since_reset`."""

    def __init__(self, engine: Engine) -> None:
        self.home, self.frames_since_reset = Host(), 0
        self._pixels = Pixels(engine)
        self._part: Array | None = None  # of the last frame
        self._past: Past | None = None  # stands for it after `import_past`

    def import_past(self, past: Past | None) -> None:
        self._part, self._past = None, past
        self.frames_since_reset = past.frames if past else 0

    def render(
        self,
        frame: Array,
        *,
        controls: Controls,
        motion: Array | str | None = None,
        ui: Array | None = None,
        backbuffer: Array | None = None,
        reset: bool = False,
        **_: object,
    ) -> Array:
        if backbuffer is not None and ui is None:
            frame = checks.fitted_backbuffer(backbuffer, frame)
        left, top, width, height = rect = rendered_part(size_of(frame), controls)
        part = frame[top : top + height, left : left + width]
        guides = fitted_guides(size_of(frame), rect, controls, motion, None, None)
        engine = self._pixels.engine
        canvas = Canvas.fit(size_of(frame), controls, engine.layout, engine.precision)
        afresh = reset or controls.reset
        goes_on = not afresh and self._goes_on(part, canvas, guides.motion, controls)
        self.frames_since_reset = (self.frames_since_reset * goes_on + 1) * controls.enabled
        self._part, self._past = part, None
        return frame

    def _watched(self, part: Array, canvas: Canvas) -> Array:
        colour = self._pixels.to_colour(part)
        return canvas.scale(colour) if canvas.shrinks else colour

    def _difference(self, before: Array, now: Array) -> float:
        """At scattered pixels, since a grid of them could miss a pattern."""
        rng = np.random.default_rng(0)
        places = tuple(rng.integers(side, size=(1, _SAMPLES)) for side in now.shape[:2])
        first, second = (self._pixels.to_colour(part[places]) for part in (before, now))
        return float(np.abs(first - second).mean())

    def _goes_on(
        self, part: Array, canvas: Canvas, motion: Array | str | None, controls: Controls
    ) -> bool:
        before = self._part
        if before is not None and before.shape[:2] == part.shape[:2]:
            if motion is None or self._difference(before, part) < _ALIKE:
                return True
            steering = steer(controls, (), masked=False)
            past = Past(self._watched(before, canvas), [], canvas, steering, 0)
        elif self._past and self._past.canvas == canvas:
            past = self._past
        else:
            return False
        watched = self._watched(part, canvas)
        return motion is None or past.motion_to(self._pixels, watched, motion) is not None
