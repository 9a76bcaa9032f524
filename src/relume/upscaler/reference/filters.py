"""The Gaussian filter onto the canvas, and the reduction from it."""

import torch
from torch import Tensor

from relume.upscaler.layout import REDUCTION
from relume.upscaler.reference.sampling import take


def gaussian(values: Tensor, exponents: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`values` on the canvas, and the sum of the weights.

    `exponents` are each tap's factors of dx dx, dy dy and dx dy.
    """
    taps = torch.cat([exponents, values], 1)
    total, weights = values.new_zeros(()), values.new_zeros(())
    for column in ((x - 0.5).floor() + i for i in (-1, 0, 1)):
        columns, dx = take(taps, column, 3), (column + 0.5 - x).to(values)[:, None, None, :]
        for row in ((y - 0.5).floor() + i for i in (-1, 0, 1)):
            xx, yy, xy, value = take(columns, row, 2).split([1, 1, 1, values.shape[1]], 1)
            dy = (row + 0.5 - y).to(values)[:, None, :, None]
            weight = torch.exp(xx * dx**2 + yy * dy**2 + xy * (dx * dy))
            total, weights = total + weight * value, weights + weight
    return total / weights, weights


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
