"""From one frame to the next picture, with the history of a stream."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, cast

from relume.engines import EXACT_PRECISIONS, ModelSource, as_model, create_engine
from relume.engines.base import Engine, FrameInputs
from relume.errors import RelumeError
from relume.frame import checks, exact
from relume.frame.canvas import Canvas, filters_for
from relume.frame.controls import Controls, Rect, weighs_bands
from relume.frame.either import Picture, contiguous, converted, copied, is_tensor, library
from relume.frame.grade import graded
from relume.frame.guides import Guides, fitted_guides, rendered_part, size_of
from relume.frame.history import Past
from relume.frame.host import Host
from relume.frame.reference import Pixels
from relume.frame.steering import idle_controls, steer
from relume.limits import SEEDS, check_seed

if TYPE_CHECKING:
    from relume.engines.torch.device import Device
    from relume.engines.torch.engine import DeviceEngine

_log = logging.getLogger("relume")


def _pixels_for(engine: Engine, *, checked: bool) -> Pixels:
    if engine.precision in EXACT_PRECISIONS:
        return exact.ExactPixels(engine)
    if engine.backend == "native":
        from relume.frame.native import NativePixels  # a GPU needs none of the compiled modules

        return NativePixels(engine)  # type: ignore[arg-type]
    if engine.backend == "triton":
        from relume.frame.triton import TritonPixels, checked_pixels

        return checked_pixels(engine) if checked else TritonPixels(engine)  # type: ignore[arg-type]
    from relume.frame.tensors import TensorPixels

    return TensorPixels(engine)


def _home_of(engine: Engine) -> "Host | Device":
    return Host() if engine.backend == "native" else cast("DeviceEngine", engine).home


def _edited(
    colour: Picture, edit: Picture, canvas: Canvas, controls: Controls, shares: Picture | None
) -> Picture:
    """The frame's colour with an edit of its size, which this uses up."""
    if weighs_bands(controls):
        strengths = {"detail": controls.detail, "colour": controls.colour}
        edit = filters_for(edit).reweighted(edit, **strengths, repeats=canvas.repeats)
    if shares is not None:
        edit *= shares[..., :1] > 0  # resizing and blurring spread it to pixels that were kept out
    edit += colour
    return library(edit).clip(edit, 0, 1, out=edit)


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
        check_seed(seed)
        model = as_model(model)
        self.engine = engine = create_engine(
            model, backend=backend, device=device, precision=precision, threads=threads
        )
        if model.precision == "float" and engine.precision not in ("float", "int8"):
            _log.warning(
                "%s was trained for float precision; %s adds grain.", model.name, engine.precision
            )
        self.model_name, self._blend_scale, self._seed = model.name, model.blend_scale, seed
        self._trained, self._exact = model.controls, engine.precision in EXACT_PRECISIONS
        self._pixels, self.home = _pixels_for(engine, checked=backend == "auto"), _home_of(engine)
        self._warned: set[str] = set()
        self._past: Past | None = None

    def render(
        self,
        frame: Picture,
        *,
        controls: Controls | None = None,
        motion: Picture | Literal["estimate"] | None = None,
        mask: Picture | None = None,
        ui: Picture | None = None,
        backbuffer: Picture | None = None,
        reset: bool = False,
    ) -> Picture:
        """Return a new array with the shape and type of `frame`; for a tensor, on its device.

        frame: [H, W, 3 or 4] display-referred RGB(A); uint8, uint16, or float32 in 0..1.
        motion: [H, W, 2] pixels, previous minus current, with y down; or "estimate" for optical
            flow. With None the history is not used.
        mask: [H, W] or [H, W, 3]. Red scales intensity, green tone and blue structure.
        ui: the interface's opacity [H, W], or its picture [H, W, 4]. The edit fades under it.
        backbuffer: the finished frame, interface included, where `frame` is the scene alone. With
            `ui`, the scene's edit is added to it; without, it is rendered in place of `frame`.
        reset: start afresh, as also happens at a cut, and when the size changes or a control does
            that the network sees.

        Motion, mask and UI may have any size with the frame's proportions. Each picture may be a
        NumPy array or a PyTorch tensor.
        """
        controls = Controls() if controls is None else controls
        if not isinstance(controls, Controls):
            raise RelumeError(f"controls is {controls!r}. Give a relume.Controls.")
        controls = replace(controls, reset=True) if reset else controls
        if not controls.ui_correction:  # the original still copies a backbuffer when it is disabled
            ui, backbuffer = None, None if controls.enabled else backbuffer
        home, size = self.home, size_of(frame := checks.checked_frame(frame))
        part = rendered_part(size, controls)
        canvas = Canvas.fit(size, controls, self.engine.layout, self.engine.precision)
        subject = f"a {size} frame with {self.model_name}"
        try:
            with home.working(subject):
                guides = fitted_guides(size, part, controls, motion, mask, ui).moved(home.upload)
                base = scene = home.upload(frame)
                if backbuffer is not None:
                    backbuffer = home.upload(checks.checked_frame(backbuffer, "backbuffer"))
                    base = checks.fitted_backbuffer(backbuffer, scene)
                scene = base if guides.ui is None else scene
                result = self._render_part(scene, base, part, canvas, controls, guides)
            if not is_tensor(frame):
                return home.download(result)()
            if frame.device.type not in ("cpu", self.engine.device.partition(":")[0]):
                self._warn(
                    f"Frames on {frame.device} are copied to {self.engine.device} and back. "
                    f'To keep them there, give the Renderer device="{frame.device}".'
                )
            return home.hand_over(result, frame.device)
        except MemoryError as error:
            raise RelumeError(
                f"There is not enough memory for {subject}. Lower --scale, or close other programs."
            ) from error

    @property
    def frames_since_reset(self) -> int:
        return self._past.frames if self._past else 0

    def export_past(self) -> Past | None:
        """The history and the counter, with float32 NumPy arrays on every engine."""
        if (past := self._past) is None:
            return None
        with self.home.working("the history"):
            watched = past.watched  # which may have been kept in fewer bits
            if checks.white_of(watched) != 1:
                watched = self._pixels.to_colour(watched)
            watched, *neurals = (self.home.download(p)() for p in (watched, *past.neurals))
        return replace(past, watched=watched, neurals=neurals)

    def import_past(self, past: Past | None) -> None:
        """Go on from what `export_past` gave, as the renderer that gave it would."""
        if past is not None:
            with self.home.working("the history"):
                watched, *neurals = map(self.home.upload, (past.watched, *past.neurals))
                past = replace(past, watched=self._pixels.watch(watched), neurals=neurals)
        self._past = past

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)

    def _render_part(
        self,
        scene: Picture,
        base: Picture,
        part: Rect,
        canvas: Canvas,
        controls: Controls,
        guides: Guides,
    ) -> Picture:
        if not controls.enabled:
            return self._skip(base)
        if canvas.source == size_of(base):
            return self._render(scene, base, canvas, controls, guides)
        (left, top, width, height), result = part, copied(base)
        inside = slice(top, top + height), slice(left, left + width)
        cut = contiguous(scene[inside])
        under = cut if base is scene else contiguous(base[inside])
        result[inside] = self._render(cut, under, canvas, controls, guides)
        return result

    def _skip(self, base: Picture) -> Picture:
        self._warn("enabled is off, so frames come back without an edit.")
        self._past = None
        if self._exact:
            return exact.written(converted(base, "float32") / checks.white_of(base), base)
        return copied(base)

    def _render(
        self, scene: Picture, base: Picture, canvas: Canvas, controls: Controls, guides: Guides
    ) -> Picture:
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
            if not lines_up:
                edit = self._edit_at_source(picture, passes[0].colour, colour, canvas, controls)
                colour = colour if base is scene else pixels.to_colour(base)
                picture = _edited(colour, edit, canvas, controls, shares)
            picture = pixels.apply_edit(base, FrameInputs(colour), picture, 1.0)
        self._past = next_past
        return picture

    def _edit_at_source(
        self, after: Picture, before: Picture, colour: Picture, canvas: Canvas, controls: Controls
    ) -> Picture:
        """Only the edit is resampled, so the frame keeps all its own detail."""
        edit = canvas.fold(after - before)
        if canvas.shrinks and controls.edit_filter == "guided":
            return self._pixels.enlarge_edit(edit, canvas.unpad(before), colour, canvas.repeats)
        return canvas.edit_at_source(edit)

    def _prepare(
        self, colour: Picture, canvas: Canvas, controls: Controls, guides: Guides
    ) -> tuple[list[FrameInputs], Past]:
        """Each pass's inputs, with the first one's colour, and a past that awaits its pictures."""
        steering = steer(controls, self._trained, masked=guides.mask is not None)
        past, scaled = self._past, canvas.scale(colour)
        watched = self._pixels.watch(scaled if canvas.shrinks else colour)
        if controls.reset or not (past and past.goes_on_with(canvas, steering, controls.passes)):
            past = None
        histories: list[Picture | None] = [None] * controls.passes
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
