"""What every engine of the upscaler does."""

from collections.abc import Mapping
from typing import Protocol

from relume.arrays import Array


class Engine(Protocol):
    """Holds the state of one stream."""

    backend: str
    device: str
    precision: str
    threads: int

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
        """The next output frame, float32 [H, W, 3]. The arguments are not checked.

        `colour` is float32 [h, w, 3] with sides of at least 32: linear if `hdr`, else 0..1.
        `motion` is finite float32 [h, w, 2]: (x, y) in render pixels from this frame to the one
        before, without jitter. None is zero.
        `depth` is finite float32 [h, w], larger where farther.
        `jitter` is (x, y) within +-0.5: pixel p shows the scene at p + 0.5 - jitter.
        `size` is (H, W), both even.
        The first frame is a reset too, and so is a change of either size or of `hdr`. The frame of
        a reset is even.
        """
        ...

    def export_state(self) -> dict[str, Array] | None:
        """Copies of all that the next step reads, in float32. None before the first step.

        `history` [Hc, Wc, 3], `reduced` [Hc / 2, Wc / 2, 3] rounded up, `features` [h, w, 4],
        `motion` [h, w, 2], `jitter` [2], and [1] each: `exposure`, `hdr`, and `odd`, which is 1 if
        the last frame was odd.
        """
        ...

    def import_state(self, state: Mapping[str, Array] | None) -> None:
        """Go on from where any engine's `export_state` left off."""
        ...
