"""The per-pixel work around the network, on the native engine's threads."""

import numpy as np

from relume.arrays import Array
from relume.engines.base import FrameInputs
from relume.engines.native import _kernels
from relume.engines.native.engine import NativeEngine
from relume.frame.reference import Pixels


class NativePixels(Pixels):
    engine: NativeEngine

    def to_colour(self, frame: Array) -> Array:
        colour = np.empty((*frame.shape[:2], 3), np.float32)
        _kernels.to_colour(self.engine.pool, frame, colour)
        return colour

    def reproject(self, history: Array, motion: Array) -> Array:
        result = np.empty_like(history)
        _kernels.reproject(self.engine.pool, history, motion, result)
        return result

    def head(self, inputs: FrameInputs) -> Array:
        return self.engine.run_frame(inputs)

    def blend_history(self, inputs: FrameInputs, head: Array, blend_scale: float) -> Array:
        neural = np.empty_like(inputs.colour)
        past = inputs.history, inputs.confidence
        _kernels.blend_history(self.engine.pool, inputs.colour, head, *past, blend_scale, neural)
        return neural

    def apply_edit(
        self, frame: Array, inputs: FrameInputs, neural: Array, intensity: float
    ) -> Array:
        result, pool = np.empty_like(frame), self.engine.pool
        _kernels.apply_edit(pool, frame, inputs.colour, neural, inputs.mask, intensity, result)
        return result
