"""From one frame to a larger one, with the history of a stream."""

import os
from typing import TYPE_CHECKING, Literal, NamedTuple

from relume.arrays import Array
from relume.engines.base import enough_memory
from relume.errors import RelumeError
from relume.frame.checks import checked_frame
from relume.frame.either import Picture, is_tensor, to_numpy
from relume.frame.guides import size_of
from relume.frame.host import Host
from relume.upscaler import checks
from relume.upscaler.choice import create_engine
from relume.upscaler.geometry import Geometry
from relume.upscaler.model import UpscalerModel
from relume.upscaler.store import load_upscaler
from relume.weights.load import shipped_models
from relume.weights.model import Model

if TYPE_CHECKING:
    from relume.upscaler.tracking import Seen

UpscalerSource = UpscalerModel | str | os.PathLike[str]


class Past(NamedTuple):
    seen: "Seen"
    state: dict[str, Array]  # the engine's


def as_upscaler(model: UpscalerSource) -> UpscalerModel:
    if isinstance(model, Model) or (isinstance(model, str) and model in shipped_models()):
        raise RelumeError(
            f"{getattr(model, 'name', model)} is a model for `relume render`, not an upscaler. "
            "Give the name upscaler, or a model that `relume train` made from clips."
        )
    return model if isinstance(model, UpscalerModel) else load_upscaler(model)


class Upscaler:
    """Enlarges the frames of one stream, in order.

    `upscale`, `factor`, `model_name`, `backend` and `device` are public. The engine is the native
    one, unless `backend` is "torch" or `device` is one that only PyTorch has.
    """

    def __init__(
        self,
        model: UpscalerSource = "upscaler",
        *,
        factor: float = 2,
        device: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        from relume.upscaler.tracking import Tracker  # OpenCV is slow to import

        self.factor, model = checks.checked_factor(factor), as_upscaler(model)
        self.engine = create_engine(model, backend, device, threads)
        self.model_name, self._tracker = model.name, Tracker()
        self.backend, self.device = self.engine.backend, self.engine.device

    def upscale(
        self,
        frame: Picture,
        *,
        motion: Picture | Literal["estimate"] | None = None,
        depth: Picture | None = None,
        jitter: tuple[float, float] | None = None,
        hdr: bool = False,
        premultiplied: bool = False,
        reset: bool = False,
    ) -> Picture:
        """Return a new array like `frame`, with each side times the factor and rounded.

        frame: [H, W, 3 or 4] display-referred RGB(A); uint8, uint16, or float32 in 0..1.
        motion: [H, W, 2] pixels, previous minus current, with y down and without jitter; or
            "estimate" for optical flow. With None the history is not used.
        depth: [H, W], larger where farther. It picks the motion at the edges of things.
        jitter: (x, y) from -0.5 to 0.5: the pixels by which the picture is shifted right and down.
        hdr: the frame is float32 linear light, of any brightness.
        premultiplied: its colour has been multiplied by its alpha, and so is the result's.
        reset: start afresh, as also happens at a cut, and when the size or `hdr` changes.

        Motion and depth may also have the output's size, and such motion is in its pixels. Each
        picture may be a NumPy array or a PyTorch tensor.
        """
        from relume.upscaler.layers import Layers

        pixels = to_numpy(checked_frame(frame))
        if hdr and pixels.dtype.kind != "f":
            raise RelumeError(f"The frame is {pixels.dtype}, but hdr is for float32. Leave it out.")
        checks.checked_size("The frame", size := size_of(pixels), self.factor)
        geometry, shift = Geometry.of(size, self.factor), checks.checked_jitter(jitter)
        with enough_memory(f"a {geometry.output} frame", "Lower the factor"):
            motion = checks.checked_motion(motion, size, self.factor)
            depth = checks.checked_depth(depth, size, self.factor)
            layers = Layers.of(pixels, hdr=hdr, premultiplied=premultiplied)
            vectors = self._tracker.follow(layers.colour, motion, shift, hdr=hdr, reset=reset)
            try:
                made = self.engine.step(
                    geometry.pad(layers.colour),
                    None if vectors is None else geometry.pad(vectors),
                    None if vectors is None or depth is None else geometry.pad(depth),
                    shift,
                    size=(geometry.made.height, geometry.made.width),
                    hdr=bool(hdr),
                    reset=vectors is None,
                )
            except BaseException:
                self._tracker.last = None  # the engine's history may be half written
                raise
            result = layers.joined(geometry.crop(made), shift, pixels)
        return Host().hand_over(result, frame.device) if is_tensor(frame) else result

    @property
    def frames_since_reset(self) -> int:
        return self._tracker.frames

    def export_past(self) -> Past | None:
        seen = self._tracker.last
        return Past(seen, state) if seen and (state := self.engine.export_state()) else None

    def import_past(self, past: Past | None) -> None:
        """Go on from what `export_past` gave, as the upscaler that gave it would."""
        self._tracker.last = past.seen if past else None
        self.engine.import_state(past.state if past else None)
