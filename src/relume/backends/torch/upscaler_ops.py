"""The upscaler's operations without parameters: sampling, filters, attention and tone curve."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.models.upscaler import layout as L

# Looking images up. Every lookup clamps at the edge.


def pair(x: float, y: float, like: Tensor) -> Tensor:
    """[2, 1, 1], to scale or move positions."""
    return like.new_tensor([x, y])[:, None, None]


def centres(height: int, width: int, like: Tensor) -> Tensor:
    """The position of each pixel, [2, height, width]."""
    x, y = (torch.arange(n, dtype=like.dtype, device=like.device) for n in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy")) + 0.5


def inside(at: Tensor, height: int, width: int) -> Tensor:
    """From positions [B, 2, ...] to [B, 1, ...]."""
    x, y = at[:, :1], at[:, 1:]
    return (x >= 0) & (x <= width) & (y >= 0) & (y <= height)


def neighbours(image: Tensor, offsets: Iterable[tuple[int, int]]) -> Tensor:
    """The image at each (dy, dx), up to 2 away: [B, offsets, C, h, w]."""
    height, width = image.shape[2:]
    padded = F.pad(image, (2, 2, 2, 2), "replicate")
    moved = [padded[:, :, 2 + y : 2 + y + height, 2 + x : 2 + x + width] for y, x in offsets]
    return torch.stack(moved, 1)


def take(image: Tensor, index: Tensor, axis: int) -> Tensor:
    """Each stream's own rows (axis 2) or columns (axis 3). `index` is [B, n] whole numbers."""
    index = index.long().clamp(0, image.shape[axis] - 1).to(image.device)
    index = index[:, None, :, None] if axis == 2 else index[:, None, None, :]
    shape = list(image.shape)
    shape[axis] = -1
    return image.gather(axis, index.expand(shape))


def bilinear(image: Tensor, at: Tensor) -> Tensor:
    """At positions [B, 2, rows, columns]."""
    height, width = image.shape[2:]
    # With plain numbers, since a CUDA graph cannot hold the upload of a tensor of them.
    grid = torch.stack([at[:, 0] * (2 / width), at[:, 1] * (2 / height)], -1) - 1
    return F.grid_sample(image, grid, "bilinear", "border", False)


def bilinear_lines(image: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Where the columns x [B, columns] cross the rows y [B, rows]."""
    for at, axis in ((x - 0.5, 3), (y - 0.5, 2)):
        low = at.floor()
        share = (at - low).to(image)
        share = share[:, None, :, None] if axis == 2 else share[:, None, None, :]
        image = take(image, low, axis).lerp(take(image, low + 1, axis), share)
    return image


def catmull_rom(image: Tensor, at: Tensor) -> Tensor:
    """4x4 taps without the corners, renormalised. Each axis' middle pair is one bilinear tap."""
    first = (at - 0.5).floor() + 0.5
    t = at - first
    before, after = -0.5 * t * (1 - t) ** 2, -0.5 * t * t * (1 - t)
    middle = 1 - before - after
    between = first + t * (0.5 + t * (2 - 1.5 * t)) / middle
    taps = ((first - 1, before), (between, middle), (first + 2, after))
    total, weights = image.new_zeros(()), image.new_zeros(())
    for column, row in ((1, 1), (0, 1), (2, 1), (1, 0), (1, 2)):
        (x, across), (y, down) = taps[column], taps[row]
        weight = across[:, :1] * down[:, 1:]
        total = total + weight * bilinear(image, torch.cat([x[:, :1], y[:, 1:]], 1))
        weights = weights + weight
    return total / weights


# The Gaussian filter onto the canvas, and the reduction from it.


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


def reduce(image: Tensor) -> Tensor:
    """Three pixels to two, across and then down, without overshoot."""
    for _ in range(2):
        count = image.shape[3]
        padded = torch.cat([image[..., :1]] * 2 + [image] + [image[..., -1:]] * 2, 3)
        halves = []
        for start, weights in ((0, L.REDUCTION), (2, L.REDUCTION[::-1])):
            taps = torch.stack([padded[..., start + i :: 3][..., : count // 3] for i in range(5)])
            total = (taps * image.new_tensor(weights)[:, None, None, None, None]).sum(0)
            halves.append(total.clamp(taps.amin(0), taps.amax(0)))
        image = torch.stack(halves, 4).flatten(3).mT
    return image


# A block's arithmetic. Tokens are [B, rows, columns, C], in A heads of D = 32 channels.


def activate(z: Tensor) -> Tensor:
    r = z.clamp(-2, 2)
    return z * (0.5 + r * (L.ACT_SLOPE - L.ACT_CURVE * r.abs()))


def reflect(x: Tensor, shifts: tuple[int, int]) -> Tensor:
    dy, dx = shifts
    if not (dy or dx):
        return x
    return F.pad(x.permute(0, 3, 1, 2), (dx, dx, dy, dy), "reflect").permute(0, 2, 3, 1)


def crop(x: Tensor, shifts: tuple[int, int]) -> Tensor:
    dy, dx = shifts
    return x[:, dy : x.shape[1] - dy, dx : x.shape[2] - dx]


def _to_windows(x: Tensor, shifts: tuple[int, int]) -> Tensor:
    """[B, rows, columns, A D] to [B, windows down, windows across, A, 16, D]."""
    x = reflect(x, shifts)
    x = x.unflatten(3, (-1, L.HEAD_WIDTH)).unflatten(2, (-1, L.WINDOW)).unflatten(1, (-1, L.WINDOW))
    return x.permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5)


def _from_windows(x: Tensor, shifts: tuple[int, int]) -> Tensor:
    x = x.unflatten(4, (L.WINDOW, L.WINDOW)).permute(0, 1, 4, 2, 5, 3, 6)
    return crop(x.flatten(5).flatten(3, 4).flatten(1, 2), shifts)


def mix_by_table(values: Tensor, table: Tensor, shifts: tuple[int, int]) -> Tensor:
    return _from_windows(table @ _to_windows(values, shifts), shifts)


def attend(queries: Tensor, values: Tensor, table: Tensor, shifts: tuple[int, int]) -> Tensor:
    """The queries are their own keys. `table` is [A, 16, 16]."""
    queries = _to_windows(queries, shifts)
    t = ((queries @ queries.mT + table) / L.SCORE_LIMIT).clamp(-1, 1)
    return mix_by_table(values, torch.softmax(L.SCORE_CAP * t * (1.5 - 0.5 * t * t), -1), shifts)


# Exposure, and the compressed range that the network and the history work in.

_SLOPE = L.RANGE_SLOPE / math.log(10)


def exposure_of(colour: Tensor, hdr: bool) -> Tensor:
    """[B, 1, 1, 1], from whole frames."""
    if not hdr:
        return colour.new_ones(len(colour), 1, 1, 1)
    red, green, blue = colour.nan_to_num(0, 0, 0).split(1, 1)
    mean = (red / 4 + green / 2 + blue / 4).clamp(0, L.MOST_LUMA).mean((2, 3), keepdim=True)
    return L.MIDDLE_GREY / mean.clamp(min=L.LEAST_MEAN)


def compress(light: Tensor, hdr: bool) -> Tensor:
    return _SLOPE * (1 + L.RANGE_GAIN * light).clamp(min=L.RANGE_FLOOR).log() if hdr else light


def expand(value: Tensor, hdr: bool) -> Tensor:
    if not hdr:
        return value
    return (torch.exp(value.clamp(L.RANGE_FLOOR, L.RANGE_CEILING) / _SLOPE) - 1) / L.RANGE_GAIN


# The costliest operations, which training on a CPU replaces with native kernels.


class Operations(NamedTuple):
    activate: Callable[[Tensor], Tensor]
    attend: Callable[[Tensor, Tensor, Tensor, tuple[int, int]], Tensor]
    gaussian: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    catmull_rom: Callable[[Tensor, Tensor], Tensor]
    reduce: Callable[[Tensor], Tensor]


PLAIN = Operations(activate, attend, gaussian, catmull_rom, reduce)
