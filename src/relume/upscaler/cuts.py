"""Where an upscaler would start afresh, found without running a network."""

from relume.arrays import Array
from relume.media.jitter import Jitter
from relume.upscaler.checks import checked_jitter
from relume.upscaler.layers import Layers
from relume.upscaler.tracking import Tracker
from relume.upscaler.upscaler import Past


class CutFinder:
    """Takes an `Upscaler`'s place in a job, and keeps the same `frames_since_reset`."""

    def __init__(self) -> None:
        self._tracker = Tracker()

    @property
    def frames_since_reset(self) -> int:
        return self._tracker.frames

    def import_past(self, past: Past | None) -> None:
        self._tracker.last = past.seen if past else None

    def upscale(
        self,
        frame: Array,
        *,
        motion: Array | str | None = None,
        jitter: Jitter | None = None,
        hdr: bool = False,
        premultiplied: bool = False,
        reset: bool = False,
        **_: object,
    ) -> Array:
        colour = Layers.of(frame, hdr=hdr, premultiplied=premultiplied).colour
        self._tracker.follow(colour, motion, checked_jitter(jitter), hdr=hdr, reset=reset)
        return frame
