"""The renderer's per-pixel passes on batches [B, H, W, C], so that gradients cross frames."""

import torch
from torch import Tensor

from relume.backends.passes import AUTO_MASK, COLOUR, HISTORY, NOISE, ONE, STRUCTURE, TONE, centre
from relume.backends.torch.upscaler_ops import catmull_rom, centres, inside
from relume.models.renderer.layout import INPUT_CHANNELS


def make_input(colour: Tensor, sliders: Tensor, random: torch.Generator) -> Tensor:
    """The network's input without history. `sliders` is tone and structure, [B, 1, 1, 2]."""
    rest = colour.new_zeros((len(colour), 1, 1, INPUT_CHANNELS))
    rest[..., ONE].fill_(1)
    rest[..., AUTO_MASK].fill_(-1)
    rest[..., TONE : STRUCTURE + 1] = sliders
    inputs = rest.repeat(1, *colour.shape[1:3], 1)
    inputs[..., NOISE] = torch.randn(colour.shape, generator=random, device=colour.device)
    inputs[..., COLOUR] = inputs[..., HISTORY] = centre(colour)
    return inputs


def reproject(previous: Tensor, motion: Tensor) -> tuple[Tensor, Tensor]:
    """`previous` read at each pixel plus its motion, and 1 where that lies inside it.

    The filter is inference's five-tap Catmull-Rom.
    """
    height, width = previous.shape[1:3]
    at = centres(height, width, motion) + motion.permute(0, 3, 1, 2)
    moved = catmull_rom(previous.permute(0, 3, 1, 2), at)
    return moved.permute(0, 2, 3, 1), inside(at, height, width).permute(0, 2, 3, 1).float()


def with_history(inputs: Tensor, history: Tensor, confidence: Tensor) -> Tensor:
    mixed = inputs[..., COLOUR].lerp((history - 0.5) / 8, confidence)
    return torch.cat([inputs[..., : HISTORY.start], mixed, inputs[..., HISTORY.stop :]], -1)


def apply_head(head: Tensor, colour: Tensor) -> Tensor:
    """The edited frame. Clipped pixels still get gradients."""
    edited = colour + head[..., :3] / 4
    return edited + (edited.clamp(0, 1) - edited).detach()


def blend_history(head: Tensor, colour: Tensor, history: Tensor, cap: Tensor) -> Tensor:
    """The edit blended with the history. `cap` is the blend scale times the confidence."""
    new = apply_head(head, colour)
    return new + cap * head[..., 3:].sigmoid() * (history - new)
