"""From one frame to the next picture, with the history of a stream."""

import logging
from dataclasses import dataclass
from typing import Literal

from relume.arrays import Array
from relume.engines import ModelSource, as_model, create_engine
from relume.engines.base import FrameInputs
from relume.engines.native.engine import NativeEngine
from relume.errors import RelumeError
from relume.frame import checks
from relume.frame.controls import Controls, breaks_history
from relume.frame.native import NativePixels
from relume.frame.reference import Pixels
from relume.limits import SEEDS

_log = logging.getLogger("relume")


@dataclass(frozen=True)
class _Past:
    colour: Array  # the last input
    neural: Array  # the last picture, before intensity
    controls: Controls
    frames: int  # since the last reset


class Renderer:
    """Renders the frames of one stream, in order. `render`, `model_name` and `engine` are public.

    The arguments are those of `create_engine`. `seed` offsets the counter that seeds the noise.
    """

    def __init__(
        self,
        model: ModelSource = "default",
        *,
        device: str = "auto",
        backend: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(seed, int) or not 0 <= seed < SEEDS:
            raise RelumeError(f"seed is {seed!r}. Give a whole number from 0 to {SEEDS - 1}.")
        model = as_model(model)
        self.engine = engine = create_engine(
            model, backend=backend, device=device, precision=precision, threads=threads
        )
        if (model.precision, engine.precision) == ("float", "fp8"):
            _log.warning("%s was trained for float precision; fp8 adds grain.", model.name)
        self.model_name, self._blend_scale, self._seed = model.name, model.blend_scale, seed
        self._pixels = NativePixels(engine) if isinstance(engine, NativeEngine) else Pixels(engine)
        self._past: _Past | None = None

    def render(
        self,
        frame: Array,
        *,
        controls: Controls | None = None,
        motion: Array | Literal["estimate"] | None = None,
        mask: Array | None = None,
        reset: bool = False,
    ) -> Array:
        """Return a new array with the shape and type of `frame`.

        frame: [H, W, 3 or 4] display-referred RGB(A); uint8, uint16, or float32 in 0..1.
        motion: [H, W, 2] pixels, previous minus current, with y down; or "estimate" for optical
            flow. With None the history is not used.
        mask: [H, W] or [H, W, 3]. Red scales intensity, green tone and blue structure.
        reset: start afresh, as also happens at a cut or when size, tone or structure change.
        """
        frame = checks.checked_frame(frame)
        controls = Controls() if controls is None else controls
        if not isinstance(controls, Controls):
            raise RelumeError(f"controls is {controls!r}. Give a relume.Controls.")
        if motion is not None and not (isinstance(motion, str) and motion == "estimate"):
            motion = checks.checked_motion(motion, frame)
        mask = None if mask is None else checks.checked_mask(mask, frame)
        try:
            return self._render(frame, controls, motion, mask, None if reset else self._past)
        except MemoryError as error:
            raise RelumeError(
                f"There is not enough memory for a {frame.shape[1]}x{frame.shape[0]} frame with "
                f"{self.model_name}. Scale the frame down, or close other programs."
            ) from error

    def _render(
        self,
        frame: Array,
        controls: Controls,
        motion: Array | str | None,
        mask: Array | None,
        past: _Past | None,
    ) -> Array:
        pixels = self._pixels
        colour = pixels.to_colour(frame)
        if past and (past.colour.shape != colour.shape or breaks_history(past.controls, controls)):
            past = None
        history = confidence = None
        if past and motion is not None:
            from relume.frame import flow  # OpenCV is slow to import, and stills do without it

            if isinstance(motion, str):
                moved = flow.estimate(past.colour, colour)
            else:
                moved = flow.supplied(past.colour, colour, motion)
            if moved:
                history, confidence = pixels.reproject(past.neural, moved.vectors), moved.confidence
            else:
                past = None
        frames = past.frames if past else 0
        strengths = float(controls.tone), float(controls.structure)
        counter = (self._seed + frames) % SEEDS
        inputs = FrameInputs(colour, history, confidence, mask, *strengths, counter)
        neural = pixels.blend_history(inputs, pixels.head(inputs), self._blend_scale)
        result = pixels.apply_edit(frame, inputs, neural, float(controls.intensity))
        self._past = _Past(colour, neural, controls, frames + 1)
        return result
