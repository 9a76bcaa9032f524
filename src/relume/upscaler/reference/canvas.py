"""Where the canvas lies, and the history warped onto it."""

import torch
from torch import Tensor

from relume.upscaler.layout import LEAST_SECOND_WEIGHT
from relume.upscaler.reference.inputs import Candidates
from relume.upscaler.reference.operations import Operations
from relume.upscaler.reference.sampling import (
    bilinear_lines,
    centres,
    inside,
    pair,
    take,
)
from relume.upscaler.reference.state import Frame, State
from relume.upscaler.reference.tone import compress


def canvas_lines(frame: Frame, state: State) -> tuple[Tensor, Tensor]:
    """Where the canvas' columns [B, Wc] and rows [B, Hc] lie in the render image.

    The filter's footprint jumps at pixel centres, where lines fall exactly if there is no jitter.
    So they are placed in double precision, on the CPU because some devices have none.
    """

    def lines(axis: int, jitter: Tensor) -> Tensor:
        count = state.history.shape[axis]
        at = torch.arange(count, dtype=torch.float64) + 0.5
        return at * frame.colour.shape[axis] / count + jitter.cpu()

    return lines(3, frame.jitter[:, 0, 0]), lines(2, frame.jitter[:, 1, 0])


def warp_history(
    frame: Frame,
    candidates: Candidates,
    shares: Tensor,
    state: State,
    hdr: bool,
    operations: Operations,
) -> Tensor:
    """The compressed history, under the two candidates with the most of `shares` [B, 3, Hc, Wc]."""
    x, y = canvas_lines(frame, state)
    height, width = state.history.shape[2:]
    scale = pair(width / frame.colour.shape[3], height / frame.colour.shape[2], shares)

    def under(picture: Tensor) -> Tensor:
        return take(take(picture, x.floor(), 3), y.floor(), 2)

    fallback = under(compress(state.exposure * frame.colour, hdr))

    def fetch(motion: Tensor) -> Tensor:
        at = centres(height, width, motion) + scale * motion
        valid = inside(at, height, width) & ~frame.reset
        return operations.catmull_rom(state.history, at).where(valid, fallback)

    far, centre, near = under(candidates[0]), bilinear_lines(candidates[1], x, y), candidates[2]
    near, (a, c, b) = under(near), shares.split(1, 1)
    without_b = (b <= a) & (b <= c)  # ties favour A, then C
    without_a = ~without_b & (a < c)
    one = (1.1 * c.where(without_a, a) - 0.05).clamp(0, 1)
    other = (1.1 * c.where(without_b, b) - 0.05).clamp(0, 1)
    share = other / (one + other)
    share = (share * (share >= LEAST_SECOND_WEIGHT)).where(1 - share >= LEAST_SECOND_WEIGHT, 1)
    return fetch(centre.where(without_a, far)).lerp(fetch(centre.where(without_b, near)), share)
