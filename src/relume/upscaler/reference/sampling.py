"""Looking pictures up. Every lookup clamps at the edge."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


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


def neighbours(picture: Tensor, offsets: Iterable[tuple[int, int]]) -> Tensor:
    """The picture at each (dy, dx), up to 2 away: [B, offsets, C, h, w]."""
    height, width = picture.shape[2:]
    padded = F.pad(picture, (2, 2, 2, 2), "replicate")
    moved = [padded[:, :, 2 + y : 2 + y + height, 2 + x : 2 + x + width] for y, x in offsets]
    return torch.stack(moved, 1)


def take(picture: Tensor, index: Tensor, axis: int) -> Tensor:
    """Each stream's own rows (axis 2) or columns (axis 3). `index` is [B, n] whole numbers."""
    index = index.long().clamp(0, picture.shape[axis] - 1).to(picture.device)
    index = index[:, None, :, None] if axis == 2 else index[:, None, None, :]
    shape = list(picture.shape)
    shape[axis] = -1
    return picture.gather(axis, index.expand(shape))


def bilinear(picture: Tensor, at: Tensor) -> Tensor:
    """At positions [B, 2, rows, columns]."""
    grid = at * pair(2 / picture.shape[3], 2 / picture.shape[2], at) - 1
    return F.grid_sample(picture, grid.permute(0, 2, 3, 1), "bilinear", "border", False)


def bilinear_lines(picture: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Where the columns x [B, columns] cross the rows y [B, rows]."""
    for at, axis in ((x - 0.5, 3), (y - 0.5, 2)):
        low = at.floor()
        share = (at - low).to(picture)
        share = share[:, None, :, None] if axis == 2 else share[:, None, None, :]
        picture = take(picture, low, axis).lerp(take(picture, low + 1, axis), share)
    return picture


def catmull_rom(picture: Tensor, at: Tensor) -> Tensor:
    """4x4 taps without the corners, renormalised. Each axis' middle pair is one bilinear tap."""
    first = (at - 0.5).floor() + 0.5
    t = at - first
    before, after = -0.5 * t * (1 - t) ** 2, -0.5 * t * t * (1 - t)
    middle = 1 - before - after
    between = first + t * (0.5 + t * (2 - 1.5 * t)) / middle
    taps = ((first - 1, before), (between, middle), (first + 2, after))
    total, weights = picture.new_zeros(()), picture.new_zeros(())
    for column, row in ((1, 1), (0, 1), (2, 1), (1, 0), (1, 2)):
        (x, across), (y, down) = taps[column], taps[row]
        weight = across[:, :1] * down[:, 1:]
        total = total + weight * bilinear(picture, torch.cat([x[:, :1], y[:, 1:]], 1))
        weights = weights + weight
    return total / weights
