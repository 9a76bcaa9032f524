"""What a frame brings, and what it leaves for the next."""

from typing import NamedTuple

from torch import Tensor


class Frame(NamedTuple):
    colour: Tensor  # [B, 3, h, w]
    motion: Tensor  # [B, 2, h, w]
    depth: Tensor | None  # [B, 1, h, w]
    jitter: Tensor  # [B, 2, 1, 1]
    # These two are the whole frame's, of which training sees only a crop.
    exposure: Tensor  # [B, 1, 1, 1]
    height: Tensor  # [B, 1, 1, 1], in render pixels
    reset: Tensor  # [B, 1, 1, 1], boolean


class State(NamedTuple):
    history: Tensor  # [B, 3, Hc, Wc], compressed
    reduced: Tensor  # the history at half its size, rounded up
    features: Tensor  # [B, 4, h, w]
    motion: Tensor  # [B, 2, h, w], of the farthest neighbours
    jitter: Tensor
    exposure: Tensor

    @classmethod
    def blank(cls, frame: Frame, size: tuple[int, int]) -> "State":
        """For outputs of `size`. Only a frame that resets may follow it."""
        (batch, _, *render), zeros = frame.colour.shape, frame.colour.new_zeros
        height, width = (side * 3 // 2 for side in size)
        return cls(
            zeros(batch, 3, height, width),
            zeros(batch, 3, (height + 1) // 2, (width + 1) // 2),
            zeros(batch, 4, *render),
            zeros(batch, 2, *render),
            frame.jitter,
            frame.exposure,
        )
