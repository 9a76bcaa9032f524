"""The reference as an engine: one stream, NumPy arrays in and out."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from relume.arrays import Array
from relume.engines.torch.device import Device
from relume.upscaler.model import UpscalerModel
from relume.upscaler.reference.state import Frame, State
from relume.upscaler.reference.step import step
from relume.upscaler.reference.tone import expand, exposure_of


def _array(picture: Tensor) -> Array:
    return np.array(picture[0].permute(1, 2, 0).cpu().numpy(), order="C")


class ReferenceEngine:
    backend, precision = "torch", "float"

    def __init__(self, model: UpscalerModel, threads: int = 1, device: str = "cpu") -> None:
        self.threads, self.device = threads, device
        self._layout, self._home = model.layout, Device(device, threads)
        self._weights = {key: self._tensor(value) for key, value in model.weights().items()}
        self._state: State | None = None
        self._hdr = self._odd = False  # of the last frame

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.array(array, np.float32)).to(self._home.place)

    def _picture(self, array: Array) -> Tensor:
        """From [h, w, C], or from [C] for one pixel."""
        pixels = np.reshape(array, (1, 1, -1)) if np.ndim(array) == 1 else np.atleast_3d(array)
        return self._tensor(pixels).permute(2, 0, 1)[None].contiguous()

    def _carries_on(self, colour: Array, size: tuple[int, int], hdr: bool) -> bool:
        return (
            self._state is not None
            and self._hdr == hdr
            and self._state.features.shape[2:] == colour.shape[:2]
            and self._state.history.shape[2:] == (size[0] * 3 // 2, size[1] * 3 // 2)
        )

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
        past = self._state if not reset and self._carries_on(colour, size, hdr) else None
        odd = past is not None and not self._odd
        with self._home.working(f"upscaling to {size[1]}x{size[0]}"), torch.no_grad():
            picture = self._picture(colour)
            frame = Frame(
                colour=picture,
                motion=self._picture(np.zeros_like(colour[..., :2]) if motion is None else motion),
                depth=None if depth is None else self._picture(depth),
                jitter=self._picture(np.array(jitter)),
                exposure=exposure_of(picture, hdr),
                height=picture.new_full((1, 1, 1, 1), len(colour)),
                reset=picture.new_full((1, 1, 1, 1), past is None, dtype=torch.bool),
            )
            past = past or State.blank(frame, size)
            shown, state = step(self._layout, self._weights, frame, past, hdr=hdr, odd=odd)
            self._state, self._hdr, self._odd = State(*(t.contiguous() for t in state)), hdr, odd
            return _array(expand(shown, hdr) / frame.exposure)

    def export_state(self) -> dict[str, Array] | None:
        if self._state is None:
            return None
        state = {name: _array(tensor) for name, tensor in self._state._asdict().items()}
        state |= {name: state[name].reshape(-1) for name in ("jitter", "exposure")}
        return state | {"hdr": np.full(1, self._hdr, "f4"), "odd": np.full(1, self._odd, "f4")}

    def import_state(self, state: Mapping[str, Array] | None) -> None:
        self._state = None
        if state is not None:
            self._state = State(*(self._picture(state[name]) for name in State._fields))
            self._hdr, self._odd = bool(state["hdr"][0]), bool(state["odd"][0])
