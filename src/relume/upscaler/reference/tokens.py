"""A block's arithmetic. Tokens are [B, rows, columns, C], in A heads of D = 32 channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.upscaler.layout import ACT_CURVE, ACT_SLOPE, HEAD_WIDTH, SCORE_CAP, SCORE_LIMIT, WINDOW


def activate(z: Tensor) -> Tensor:
    r = z.clamp(-2, 2)
    return z * (0.5 + r * (ACT_SLOPE - ACT_CURVE * r.abs()))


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
    x = x.unflatten(3, (-1, HEAD_WIDTH)).unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW))
    return x.permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5)


def _from_windows(x: Tensor, shifts: tuple[int, int]) -> Tensor:
    x = x.unflatten(4, (WINDOW, WINDOW)).permute(0, 1, 4, 2, 5, 3, 6)
    return crop(x.flatten(5).flatten(3, 4).flatten(1, 2), shifts)


def mix_by_table(values: Tensor, table: Tensor, shifts: tuple[int, int]) -> Tensor:
    return _from_windows(table @ _to_windows(values, shifts), shifts)


def attend(queries: Tensor, values: Tensor, table: Tensor, shifts: tuple[int, int]) -> Tensor:
    """The queries are their own keys. `table` is [A, 16, 16]."""
    queries = _to_windows(queries, shifts)
    t = ((queries @ queries.mT + table) / SCORE_LIMIT).clamp(-1, 1)
    return mix_by_table(values, torch.softmax(SCORE_CAP * t * (1.5 - 0.5 * t * t), -1), shifts)
