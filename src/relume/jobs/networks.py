"""What a job's frames go through: a renderer, an upscaler, or one and then the other."""

from dataclasses import dataclass, replace
from typing import Any, cast

from relume.arrays import Array
from relume.engines.base import Engine
from relume.frame.controls import Controls
from relume.frame.cuts import CutFinder
from relume.frame.renderer import Renderer
from relume.upscaler.upscaler import Upscaler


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
        larger: Array = self.upscaler.upscale(frame, reset=reset or is_cut, **arguments)
        return larger

    def forget(self) -> None:
        for network in self.present:
            network.import_past(None)

    def count_from(self, frames: int) -> None:
        """Go on as if there had been this many frames since the last cut."""
        if self.renderer and (past := self.renderer.export_past()):
            self.renderer.import_past(replace(past, frames=frames))
        # Its windows lie differently on odd frames. Starting a frame later puts it in step.
        if self.upscaler and (self.upscaler.frames_since_reset - frames) % 2:
            self.upscaler.import_past(None)

    def cut_finders(self, controls: Controls) -> "Networks":
        """They keep the same `frames_since_reset`, and run no network."""
        renderer = self.renderer and cast(Renderer, CutFinder(self.renderer.engine))
        if not self.upscaler or (renderer and controls.enabled):
            return Networks(renderer, None)
        from relume.upscaler import cuts

        return Networks(renderer, cast(Upscaler, cuts.CutFinder()))
