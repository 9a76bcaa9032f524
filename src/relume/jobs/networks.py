"""What a job's frames go through: a renderer, an upscaler, or one and then the other."""

from dataclasses import dataclass
from typing import Any, cast

from relume.arrays import Array
from relume.backends.base import Engine
from relume.pipeline.controls import Controls
from relume.pipeline.renderer import Renderer
from relume.pipeline.stage import StageInputs
from relume.pipeline.upscaler import Upscaler


@dataclass(frozen=True)
class Networks:
    renderer: Renderer | None
    upscaler: Upscaler | None

    @property
    def present(self) -> list[Renderer | Upscaler]:
        return [network for network in (self.renderer, self.upscaler) if network]

    @property
    def engine(self) -> Engine | None:
        """The renderer's."""
        return self.renderer.engine if self.renderer else None

    @property
    def threads(self) -> int:
        return self.present[0].engine.threads

    @property
    def frames_since_reset(self) -> int:
        """The first count that is kept. A renderer that is not enabled keeps none."""
        return next(filter(None, (network.frames_since_reset for network in self.present)), 0)

    def upscale(self, frame: Array, *, reset: bool, **arguments: Any) -> Array:
        """After the renderer has had the frame, since a cut for it is one for both."""
        assert self.upscaler
        is_cut = self.renderer is not None and self.renderer.frames_since_reset == 1
        larger: Array = self.upscaler.process(
            frame, StageInputs(reset=reset or is_cut, **arguments)
        )
        return larger

    def forget(self) -> None:
        for network in self.present:
            network.reset()

    def count_from(self, frames: int) -> None:
        """Go on as if there had been this many frames since the last cut."""
        for network in self.present:
            network.set_frame_count(frames)

    def cut_finders(self, controls: Controls) -> "Networks":
        """They keep the same `frames_since_reset`, and run no network."""
        renderer = self.renderer and cast(Renderer, self.renderer.cut_finder())
        if not self.upscaler or (renderer and controls.enabled):
            return Networks(renderer, None)

        return Networks(renderer, cast(Upscaler, self.upscaler.cut_finder()))
