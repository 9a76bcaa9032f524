"""The steps on the canvas: the Gaussian filter, the warped history, and the output's reduction."""

import torch
from torch import Tensor

from relume.upscaler.layout import LEAST_SECOND_WEIGHT, REDUCTION
from relume.upscaler.reference.inputs import Candidates
from relume.upscaler.reference.sampling import (
    bilinear_lines,
    catmull_rom,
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


def gaussian(values: Tensor, shapes: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`values` on the canvas, and the sum of the weights. `shapes` are a, b and rho."""
    a, b, rho = shapes.split(1, 1)
    taps = torch.cat([-a * a / 2, -b * b / 2, -a * b * rho, values], 1)
    total, weights = values.new_zeros(()), values.new_zeros(())
    for column in ((x - 0.5).floor() + i for i in (-1, 0, 1)):
        columns, dx = take(taps, column, 3), (column + 0.5 - x).to(values)[:, None, None, :]
        for row in ((y - 0.5).floor() + i for i in (-1, 0, 1)):
            xx, yy, xy, value = take(columns, row, 2).split([1, 1, 1, values.shape[1]], 1)
            dy = (row + 0.5 - y).to(values)[:, None, :, None]
            weight = torch.exp(xx * dx**2 + yy * dy**2 + xy * (dx * dy))
            total, weights = total + weight * value, weights + weight
    return total / weights, weights


def warp_history(
    frame: Frame, candidates: Candidates, shares: Tensor, state: State, hdr: bool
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
        return catmull_rom(state.history, at).where(valid, fallback)

    far, centre, near = under(candidates[0]), bilinear_lines(candidates[1], x, y), candidates[2]
    near, (a, c, b) = under(near), shares.split(1, 1)
    without_b = (b <= a) & (b <= c)  # ties favour A, then C
    without_a = ~without_b & (a < c)
    one = (1.1 * c.where(without_a, a) - 0.05).clamp(0, 1)
    other = (1.1 * c.where(without_b, b) - 0.05).clamp(0, 1)
    share = other / (one + other)
    share = (share * (share >= LEAST_SECOND_WEIGHT)).where(1 - share >= LEAST_SECOND_WEIGHT, 1)
    return fetch(centre.where(without_a, far)).lerp(fetch(centre.where(without_b, near)), share)


def reduce(picture: Tensor) -> Tensor:
    """Three pixels to two, across and then down, without overshoot."""
    for _ in range(2):
        count = picture.shape[3]
        padded = torch.cat([picture[..., :1]] * 2 + [picture] + [picture[..., -1:]] * 2, 3)
        halves = []
        for start, weights in ((0, REDUCTION), (2, REDUCTION[::-1])):
            taps = torch.stack([padded[..., start + i :: 3][..., : count // 3] for i in range(5)])
            total = (taps * picture.new_tensor(weights)[:, None, None, None, None]).sum(0)
            halves.append(total.clamp(taps.amin(0), taps.amax(0)))
        picture = torch.stack(halves, 4).flatten(3).mT
    return picture
