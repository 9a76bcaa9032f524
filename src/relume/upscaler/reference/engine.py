"""The reference as an engine: one stream, NumPy arrays in and out."""

import numpy as np
import torch
from torch import Tensor

from relume.arrays import Array
from relume.upscaler.model import UpscalerModel
from relume.upscaler.reference.state import Frame, State
from relume.upscaler.reference.step import step
from relume.upscaler.reference.tone import expand, exposure_of


class ReferenceEngine:
    def __init__(self, model: UpscalerModel, *, device: str = "cpu") -> None:
        self._layout, self._device = model.layout, torch.device(device)
        self._weights = {key: self._tensor(value) for key, value in model.weights().items()}
        self._stream: object = None  # all that must stay the same for the state to carry on
        self._state: State | None = None
        self._odd = False

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.array(array, np.float32)).to(self._device)

    def _picture(self, array: Array) -> Tensor:
        return self._tensor(np.atleast_3d(array)).permute(2, 0, 1)[None].contiguous()

    @torch.inference_mode()
    def step(
        self,
        colour: Array,
        motion: Array | None,
        depth: Array | None,
        jitter: tuple[float, float],
        *,
        size: tuple[int, int],
        hdr: bool,
        reset: bool,
    ) -> Array:
        stream, picture = (colour.shape, size, hdr), self._picture(colour)
        state = None if reset or stream != self._stream else self._state
        frame = Frame(
            colour=picture,
            motion=torch.zeros_like(picture[:, :2]) if motion is None else self._picture(motion),
            depth=None if depth is None else self._picture(depth),
            jitter=self._picture(np.array([[jitter]])),
            exposure=exposure_of(picture, hdr),
            height=picture.new_full((1, 1, 1, 1), len(colour)),
            reset=picture.new_full((1, 1, 1, 1), state is None, dtype=torch.bool),
        )
        odd = state is not None and not self._odd
        shown, self._state = step(
            self._layout, self._weights, frame, state or State.blank(frame, size), hdr=hdr, odd=odd
        )
        self._stream, self._odd = stream, odd
        return (expand(shown, hdr) / frame.exposure)[0].permute(1, 2, 0).contiguous().cpu().numpy()
