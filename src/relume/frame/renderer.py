"""From one frame to the next picture, with the history of a stream."""

import logging
from dataclasses import replace
from typing import Literal

import numpy as np

from relume.arrays import Array
from relume.engines import EXACT_PRECISIONS, ModelSource, as_model, create_engine
from relume.engines.base import Engine, FrameInputs
from relume.engines.native.engine import NativeEngine
from relume.errors import RelumeError
from relume.frame import checks, exact
from relume.frame.canvas import Canvas
from relume.frame.controls import Controls, weighs_bands
from relume.frame.grade import graded
from relume.frame.guides import Guides, fitted_guides, rendered_part, size_of
from relume.frame.history import Past
from relume.frame.native import NativePixels
from relume.frame.reference import Pixels
from relume.frame.steering import idle_controls, steer
from relume.limits import SEEDS
from relume.network.geometry import Size

_log = logging.getLogger("relume")


def _pixels_for(engine: Engine) -> Pixels:
    if engine.precision in EXACT_PRECISIONS:
        return exact.ExactPixels(engine)
    return NativePixels(engine) if isinstance(engine, NativeEngine) else Pixels(engine)


def _edited(
    colour: Array, edit: Array, canvas: Canvas, controls: Controls, shares: Array | None
) -> Array:
    """The frame's colour with the edit that was made on the canvas, which this uses up."""
    edit = canvas.edit_at_source(edit)
    if weighs_bands(controls):
        from relume.frame.filters import reweighted

        strengths = {"detail": controls.detail, "colour": controls.colour}
        edit = reweighted(edit, **strengths, repeats=canvas.repeats)
    if shares is not None:
        edit *= shares[..., :1] > 0  # resizing and blurring spread it to pixels that were kept out
    return np.clip(np.add(edit, colour, out=edit), 0, 1, out=edit)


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
        if model.precision == "float" and engine.precision != "float":
            _log.warning(
                "%s was trained for float precision; %s adds grain.", model.name, engine.precision
            )
        self.model_name, self._blend_scale, self._seed = model.name, model.blend_scale, seed
        self._trained, self._exact = model.controls, engine.precision in EXACT_PRECISIONS
        self._pixels = _pixels_for(engine)
        self._warned: set[str] = set()
        self._past: Past | None = None

    def render(
        self,
        frame: Array,
        *,
        controls: Controls | None = None,
        motion: Array | Literal["estimate"] | None = None,
        mask: Array | None = None,
        ui: Array | None = None,
        backbuffer: Array | None = None,
        reset: bool = False,
    ) -> Array:
        """Return a new array with the shape and type of `frame`.

        frame: [H, W, 3 or 4] display-referred RGB(A); uint8, uint16, or float32 in 0..1.
        motion: [H, W, 2] pixels, previous minus current, with y down; or "estimate" for optical
            flow. With None the history is not used.
        mask: [H, W] or [H, W, 3]. Red scales intensity, green tone and blue structure.
        ui: the interface's opacity [H, W], or its picture [H, W, 4]. The edit fades under it.
        backbuffer: the finished frame, interface included, where `frame` is the scene alone. With
            `ui`, the scene's edit is added to it; without, it is rendered in place of `frame`.
        reset: start afresh, as also happens at a cut, and when the size changes or a control does
            that the network sees.

        Motion, mask and UI may have any size with the frame's proportions.
        """
        frame = checks.checked_frame(frame)
        controls = Controls() if controls is None else controls
        if not isinstance(controls, Controls):
            raise RelumeError(f"controls is {controls!r}. Give a relume.Controls.")
        controls = replace(controls, reset=True) if reset else controls
        size = size_of(frame)
        left, top, width, height = part = rendered_part(size, controls)
        canvas = Canvas.fit(Size(width, height), controls)
        try:
            guides = fitted_guides(size, part, controls, motion, mask, ui)
            base = frame if backbuffer is None else checks.checked_backbuffer(backbuffer, frame)
            scene = base if guides.ui is None else frame
            if not controls.enabled:
                return self._skip(base)
            if canvas.source == size:
                return self._render(scene, base, canvas, controls, guides)
            inside, result = np.s_[top : top + height, left : left + width], base.copy()
            cut = np.ascontiguousarray(scene[inside])
            under = cut if base is scene else np.ascontiguousarray(base[inside])
            result[inside] = self._render(cut, under, canvas, controls, guides)
            return result
        except MemoryError as error:
            raise RelumeError(
                f"There is not enough memory for a {size} frame with {self.model_name}. "
                "Lower --scale, or close other programs."
            ) from error

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)

    def _skip(self, base: Array) -> Array:
        self._warn("enabled is off, so frames come back without an edit.")
        self._past = None
        if self._exact:
            return exact.written(base / np.float32(checks.white_of(base)), base)
        return base.copy()

    def _render(
        self, scene: Array, base: Array, canvas: Canvas, controls: Controls, guides: Guides
    ) -> Array:
        """`base` with the edit that the network makes to `scene`."""
        for message in idle_controls(controls, guides, self.model_name, self._trained):
            self._warn(message)
        if self._exact and (base[..., 3:] != checks.white_of(base)).any():
            self._warn("Exact precision makes the output opaque, as the original does.")
        pixels, colour = self._pixels, self._pixels.to_colour(scene)
        passes, next_past = self._prepare(colour, canvas, controls, guides)
        shares = guides.edit_shares()
        on_canvas = passes[0].mask if guides.ui is None else canvas.shares(shares)
        lines_up = canvas.is_source and base is scene and not weighs_bands(controls)
        direct = lines_up and len(passes) == 1  # then the one blend writes the result itself
        picture = passes[0].colour
        for inputs in passes:
            inputs = replace(inputs, colour=picture)
            neural = pixels.blend_history(inputs, pixels.head(inputs), self._blend_scale)
            next_past.neurals.append(kept := exact.truncated(neural) if self._exact else neural)
            if controls.style and controls.tone:
                neural = graded(kept, controls.style, controls.tone)
            elif guides.ui is not None:
                neural = kept  # the original does both in a later step, from the stored picture
            under, inputs = base if direct else picture, replace(inputs, mask=on_canvas)
            picture = pixels.apply_edit(under, inputs, neural, controls.intensity)
        if not direct:
            colour = colour if base is scene else pixels.to_colour(base)
            if not lines_up:
                picture = _edited(colour, picture - passes[0].colour, canvas, controls, shares)
            picture = pixels.apply_edit(base, FrameInputs(colour), picture, 1.0)
        self._past = next_past
        return picture

    def _prepare(
        self, colour: Array, canvas: Canvas, controls: Controls, guides: Guides
    ) -> tuple[list[FrameInputs], Past]:
        """Each pass's inputs, with the first one's colour, and a past that awaits its pictures."""
        steering = steer(controls, self._trained, masked=guides.mask is not None)
        past, scaled = self._past, canvas.scale(colour)
        watched = scaled if canvas.shrinks else colour
        if controls.reset or not (past and past.goes_on_with(canvas, steering, controls.passes)):
            past = None
        histories: list[Array | None] = [None] * controls.passes
        confidence = None
        if past and guides.motion is not None:
            if moved := past.motion_to(self._pixels, watched, guides.motion):
                histories = [self._pixels.reproject(old, moved.vectors) for old in past.neurals]
                confidence = moved.confidence
            else:
                past = None
        frames = past.frames if past else 0
        first = FrameInputs(
            canvas.pad(scaled),
            confidence=confidence,
            mask=canvas.shares(guides.mask),
            counter=(self._seed + controls.seed + frames) % SEEDS,
            **steering._asdict(),
        )
        passes = [replace(first, history=history) for history in histories]
        return passes, Past(watched, [], canvas, steering, frames + 1)
