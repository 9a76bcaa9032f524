"""The U-Net. Tokens are [B, rows, columns, C]; a block has A heads of D = 32 channels."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.engines.torch.functions import from_patches, to_patches
from relume.upscaler.layout import (
    ACT_CURVE,
    ACT_SLOPE,
    FIELD,
    HEAD_WIDTH,
    MERGE_LIMIT,
    NORM_EPSILON,
    SCORE_CAP,
    SCORE_LIMIT,
    WINDOW,
    Block,
    Layout,
)

Weights = Mapping[str, Tensor]


def linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])


def activate(z: Tensor) -> Tensor:
    r = z.clamp(-2, 2)
    return z * (0.5 + r * (ACT_SLOPE - ACT_CURVE * r.abs()))


def _normalise(x: Tensor, gain: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() * gain


def _to_windows(x: Tensor, shifts: tuple[int, int]) -> Tensor:
    """[B, rows, columns, A D] to [B, windows down, windows across, A, 16, D]."""
    dy, dx = shifts
    if dy or dx:
        x = F.pad(x.permute(0, 3, 1, 2), (dx, dx, dy, dy), "reflect").permute(0, 2, 3, 1)
    x = x.unflatten(3, (-1, HEAD_WIDTH)).unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW))
    return x.permute(0, 1, 3, 5, 2, 4, 6).flatten(4, 5)


def _from_windows(x: Tensor, shifts: tuple[int, int]) -> Tensor:
    dy, dx = shifts
    x = x.unflatten(4, (WINDOW, WINDOW)).permute(0, 1, 4, 2, 5, 3, 6)
    x = x.flatten(5).flatten(3, 4).flatten(1, 2)
    return x[:, dy : x.shape[1] - dy, dx : x.shape[2] - dx]


def _mix(x: Tensor, weights: Weights, name: str, shifts: tuple[int, int]) -> Tensor:
    """Attention without keys or, where there are no queries either, the table mixer."""
    x = _normalise(x, weights[f"{name}.gain"])
    shares = weights[f"{name}.table"]  # [A, 16, 16]
    if f"{name}.query" in weights:
        queries = _to_windows(x @ weights[f"{name}.query"], shifts)
        t = ((queries @ queries.mT + shares) / SCORE_LIMIT).clamp(-1, 1)
        shares = torch.softmax(SCORE_CAP * t * (1.5 - 0.5 * t * t), -1)
    values = _to_windows(x @ weights[f"{name}.value"], shifts)
    return linear(_from_windows(shares @ values, shifts), weights, f"{name}.out")


def run_network(layout: Layout, weights: Weights, inputs: Tensor, odd: bool) -> Tensor:
    """From [B, 20, h, w] to the head's values, [B, values, h, w]."""

    def run(block: Block, x: Tensor) -> Tensor:
        x = x + _mix(x, weights, f"{block.name}.attention", block.shifts(odd))
        if layout.table_mixer:
            x = x + _mix(x, weights, f"{block.name}.mixer", block.shifts(odd))
        mlp = f"{block.name}.mlp"
        hidden = activate(linear(_normalise(x, weights[f"{mlp}.gain"]), weights, f"{mlp}.up"))
        return x + linear(hidden, weights, f"{mlp}.down")

    def merge(name: str, x: Tensor) -> Tensor:
        return linear(to_patches(x, 2), weights, name).clamp(-MERGE_LIMIT, MERGE_LIMIT)

    def expand(name: str, x: Tensor) -> Tensor:
        return from_patches(linear(x, weights, name), 2)

    height, width = inputs.shape[2:]
    if height % FIELD or width % FIELD:
        inputs = F.pad(inputs, (0, -width % FIELD, 0, -height % FIELD), "reflect")
    encoder1, encoder2, *middle, decoder2, decoder1 = layout.blocks
    fine = run(encoder1, merge("embed", inputs.permute(0, 2, 3, 1)))
    medium = run(encoder2, merge("merge1", fine))
    x = merge("merge2", medium)
    for block in middle:
        x = run(block, x)
    x = run(decoder2, expand("expand2", x) + medium)
    x = run(decoder1, expand("expand1", x) + fine)
    return expand("head", x)[:, :height, :width].permute(0, 3, 1, 2)
