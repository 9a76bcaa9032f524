"""The per-pixel work around the network, on the native engine's threads."""

from typing import TYPE_CHECKING

from relume.arrays import Array
from relume.engines.base import FrameInputs
from relume.engines.native import _kernels
from relume.engines.native.engine import NativeEngine
from relume.engines.native.recycling import Recycler
from relume.frame.guided import FIT
from relume.frame.reference import Pixels

if TYPE_CHECKING:
    from relume.frame.flow import Estimator, Motion


class NativePixels(Pixels):
    engine: NativeEngine

    def __init__(self, engine: NativeEngine) -> None:
        super().__init__(engine)
        self._colours, self._histories = Recycler(), Recycler()
        self._neurals, self._edits, self._results = Recycler(), Recycler(), Recycler()
        self._estimator: Estimator | None = None

    def to_colour(self, frame: Array) -> Array:
        colour = self._colours.empty((*frame.shape[:2], 3))
        _kernels.to_colour(self.engine.isa, self.engine.pool, frame, colour)
        return colour

    def estimate_motion(self, previous: Array, current: Array) -> "Motion | None":
        if self._estimator is None:
            from relume.frame import flow  # OpenCV is slow to import, and stills do without it

            engine = self.engine
            self._estimator = flow.Estimator(
                lambda *arrays: _kernels.mismatch(engine.isa, engine.pool, *arrays)
            )
        return self._estimator(previous, current)

    def reproject(self, history: Array, motion: Array) -> Array:
        result = self._histories.empty(history.shape)
        _kernels.reproject(self.engine.isa, self.engine.pool, history, motion, result)
        return result

    def head(self, inputs: FrameInputs) -> Array:
        return self.engine.run_frame(inputs)

    def blend_history(self, inputs: FrameInputs, head: Array, blend_scale: float) -> Array:
        neural, isa, pool = (
            self._neurals.empty(inputs.colour.shape),
            self.engine.isa,
            self.engine.pool,
        )
        past = inputs.history, inputs.confidence
        _kernels.blend_history(isa, pool, inputs.colour, head, *past, blend_scale, neural)
        return neural

    def enlarge_edit(self, edit: Array, small: Array, colour: Array, repeats: bool) -> Array:
        result = self._edits.empty(colour.shape)
        _kernels.enlarge_edit(self.engine.pool, edit, small, colour, repeats, *FIT, result)
        return result

    def apply_edit(
        self, frame: Array, inputs: FrameInputs, neural: Array, intensity: float
    ) -> Array:
        result = self._results.empty(frame.shape, frame.dtype)
        isa, pool = self.engine.isa, self.engine.pool
        _kernels.apply_edit(isa, pool, frame, inputs.colour, neural, inputs.mask, intensity, result)
        return result
