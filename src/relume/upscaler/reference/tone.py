"""Exposure, and the compressed range that the network and the history work in."""

import math

import torch
from torch import Tensor

from relume.upscaler.layout import (
    LEAST_MEAN,
    MIDDLE_GREY,
    MOST_LUMA,
    RANGE_CEILING,
    RANGE_FLOOR,
    RANGE_GAIN,
    RANGE_SLOPE,
)

_SLOPE = RANGE_SLOPE / math.log(10)


def exposure_of(colour: Tensor, hdr: bool) -> Tensor:
    """[B, 1, 1, 1], from whole frames."""
    if not hdr:
        return colour.new_ones(len(colour), 1, 1, 1)
    red, green, blue = colour.nan_to_num(0, 0, 0).split(1, 1)
    mean = (red / 4 + green / 2 + blue / 4).clamp(0, MOST_LUMA).mean((2, 3), keepdim=True)
    return MIDDLE_GREY / mean.clamp(min=LEAST_MEAN)


def compress(light: Tensor, hdr: bool) -> Tensor:
    return _SLOPE * (1 + RANGE_GAIN * light).clamp(min=RANGE_FLOOR).log() if hdr else light


def expand(value: Tensor, hdr: bool) -> Tensor:
    if not hdr:
        return value
    return (torch.exp(value.clamp(RANGE_FLOOR, RANGE_CEILING) / _SLOPE) - 1) / RANGE_GAIN
