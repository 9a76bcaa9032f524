"""The frame pipeline in PyTorch, so that gradients pass between frames. All is [B, H, W, C]."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.backends import passes as lane


def constant(values: Iterable[float], like: Tensor) -> Tensor:
    """`like.new_tensor(values)` without an upload, which a CUDA graph could not hold."""
    return torch.stack([like.new_full((), value) for value in values])


def reproject(past: Tensor, motion: Tensor) -> tuple[Tensor, Tensor]:
    """`past` read at each pixel plus its motion, and 1 where that lies inside it."""
    height, width = past.shape[1:3]
    x, y = (torch.arange(side, device=past.device) + 0.5 for side in (width, height))
    position = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1) + motion
    grid = position / constant([width, height], position) * 2 - 1
    moved = F.grid_sample(past.permute(0, 3, 1, 2), grid, "bicubic", "border", align_corners=False)
    return moved.permute(0, 2, 3, 1), (grid.abs() < 1).all(-1, keepdim=True).float()


def with_history(lanes: Tensor, history: Tensor, confidence: Tensor) -> Tensor:
    mixed = lanes[..., lane.COLOUR].lerp((history - 0.5) / 8, confidence)
    return torch.cat([lanes[..., : lane.HISTORY.start], mixed, lanes[..., lane.HISTORY.stop :]], -1)


def fresh(head: Tensor, colour: Tensor) -> Tensor:
    """The edited frame. Clipped pixels still get gradients."""
    edited = colour + head[..., :3] / 4
    return edited + (edited.clamp(0, 1) - edited).detach()


def picture(head: Tensor, colour: Tensor, history: Tensor, cap: Tensor) -> Tensor:
    """The edit blended with the history. `cap` is the blend scale times the confidence."""
    new = fresh(head, colour)
    return new + cap * head[..., 3:].sigmoid() * (history - new)
