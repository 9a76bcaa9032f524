"""The network's arithmetic, free of parameters.

Letters in shapes: B pictures of H x W tokens with C channels; N windows; A heads of D = 32.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.network.constants import (
    GLOBAL_EXP,
    GLOBAL_QUERY_GAIN,
    KAPPA,
    LEAST_SQUARED_LENGTH,
    WINDOW_EXP,
    Exponential,
)
from relume.network.geometry import SHIFTS, WINDOW, round_up
from relume.network.layout import HEAD_WIDTH

Rounding = Callable[[Tensor], Tensor]


def unrounded(x: Tensor) -> Tensor:
    return x


def nearest_e4m3(x: Tensor) -> Tensor:
    """For -448..448 without the type: adding 1.5 * 2**20 times x's power of two rounds the rest."""
    exponent = (x.float().view(torch.int32) & 0x7F800000).clamp(min=0x3C800000)  # from 2**-6 up
    big = (exponent + 0x0A400000).view(torch.float32)
    return ((x + big) - big).to(x.dtype)


def round_e4m3(x: Tensor) -> Tensor:
    """The nearest E4M3 value, saturating. Gradients pass straight through the rounding."""
    x = x.clamp(-448, 448)
    value = x.detach()  # Apple's GPUs have no FP8 types
    rounded = nearest_e4m3(value) if x.is_mps else value.to(torch.float8_e4m3fn).to(x.dtype)
    return rounded + (x - value)


def cubic(v: Tensor) -> Tensor:
    """The activation: zero below -4, and about 1.8 times SiLU."""
    t = v.clamp(-4, 4)
    return v * (t * (KAPPA - KAPPA / 8 * t.abs()) + 2 * KAPPA)


def bounded_exp(score: Tensor, by: Exponential) -> Tensor:
    return torch.exp2((by.slope * score + by.offset).clamp(by.low, by.high) / by.steps - 15)


def split_heads(qkv: Tensor, scale: Tensor, r8: Rounding) -> tuple[Tensor, Tensor, Tensor]:
    """From [N, T, 3C] to queries of length `scale`, keys of length 1 and values: [N, A, T, D]."""

    def normalise(w: Tensor) -> Tensor:
        return w * w.square().sum(-1, keepdim=True).clamp(min=LEAST_SQUARED_LENGTH).rsqrt()

    q, k, v = qkv.float().unflatten(-1, (-1, 3, HEAD_WIDTH)).permute(3, 0, 2, 1, 4)
    return r8(normalise(q) * scale[:, None, None]), r8(normalise(k)), r8(v)


def window_attention(qkv: Tensor, scale: Tensor, prior: Tensor, phase: int, r8: Rounding) -> Tensor:
    """[B, H, W, 3C] to [B, H, W, C]. Positions outside the grid are zero tokens, not masked."""
    (dx, dy), (batch, height, width, _) = SHIFTS[phase], qkv.shape
    rows, columns = (round_up(side, WINDOW) // WINDOW for side in (height + dy, width + dx))
    qkv = F.pad(qkv, (0, 0, dx, columns * WINDOW - width - dx, dy, rows * WINDOW - height - dy))
    # A window's slots are numbered by 4x4 quadrant, then by rows within the quadrant.
    slots = qkv.reshape(batch, rows, 2, 4, columns, 2, 4, -1).permute(0, 1, 4, 2, 5, 3, 6, 7)
    q, k, v = split_heads(slots.reshape(batch * rows * columns, WINDOW**2, -1), scale, r8)
    weight = bounded_exp(q @ k.mT + prior, WINDOW_EXP)  # [N, A, 64, 64]
    out = r8(r8(weight / weight.sum(-1, keepdim=True)) @ v)  # [N, A, 64, D]
    out = out.transpose(1, 2).reshape(batch, rows, columns, 2, 2, 4, 4, -1)
    out = out.permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(batch, rows * WINDOW, columns * WINDOW, -1)
    return out[:, dy : dy + height, dx : dx + width]


def global_attention(qkv: Tensor, scale: Tensor, r8: Rounding) -> Tensor:
    """[B, H, W, 3C] to [B, H, W, C]. The weights are rounded before they are normalised."""
    q, k, v = split_heads(qkv.flatten(1, 2), scale * GLOBAL_QUERY_GAIN, r8)
    parts = []
    for queries in q.split(1024, dim=2):  # so that memory does not grow with the square of the size
        weight = bounded_exp((queries @ k.mT).float(), GLOBAL_EXP)
        parts.append(r8(r8(weight) @ v / weight.sum(-1, keepdim=True)))
    return torch.cat(parts, 2).transpose(1, 2).reshape(*qkv.shape[:3], -1)


def pool(z: Tensor) -> Tensor:
    """Means of 2x2 tokens, with a margin of zeros up to a multiple of 4."""
    z = F.avg_pool2d(z.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    return F.pad(z, (0, 0, 0, -z.shape[2] % 4, 0, -z.shape[1] % 4))


def upsample(t: Tensor, like: Tensor) -> Tensor:
    """Each token repeated 2x2 times, without the coarse level's margin."""
    t = t[:, : like.shape[1] // 2, : like.shape[2] // 2].permute(0, 3, 1, 2)
    return F.interpolate(t, scale_factor=2).permute(0, 2, 3, 1)


def to_patches(pixels: Tensor, patch: int) -> Tensor:
    return pixels.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3).flatten(3)


def from_patches(tokens: Tensor, patch: int) -> Tensor:
    return tokens.unflatten(3, (patch, patch, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
