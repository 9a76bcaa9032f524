"""The training objective. Pictures are [B, H, W, 3]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def picture(head: Tensor, colour: Tensor, history: Tensor, cap: Tensor) -> Tensor:
    """The frame pipeline's blend, where `cap` is the blend scale times the confidence."""
    fresh = colour + head[..., :3] / 4
    fresh = fresh + (fresh.clamp(0, 1) - fresh).detach()  # clipped pixels still get gradients
    return fresh + cap * head[..., 3:].sigmoid() * (history - fresh)


def _charbonnier(error: Tensor, knee: float) -> Tensor:
    return ((error.square() + knee**2).sqrt() - knee).mean()


def loss(output: Tensor, target: Tensor, history: Tensor, steady: Tensor) -> Tensor:
    error = (output - target).permute(0, 3, 1, 2)
    # A wide knee makes the model draw the mean of uncertain shadows; the median is often none.
    total = 1.5 * _charbonnier(error, 0.04)
    for scale, weight in ((1, 1.0), (4, 0.4)):
        band = F.avg_pool2d(error, scale)
        total = total + weight * sum(_charbonnier(torch.diff(band, dim=d), 0.004) for d in (2, 3))
    return total + 0.25 * _charbonnier((output - history) * steady, 0.004)
