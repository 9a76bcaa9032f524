"""The U-Net. Tokens are [B, rows, columns, C]."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from relume.engines.torch.functions import from_patches, to_patches
from relume.upscaler.layout import (
    FIELD,
    MERGE_LIMIT,
    NORM_EPSILON,
    Block,
    Layout,
)
from relume.upscaler.reference.operations import Operations
from relume.upscaler.reference.tokens import crop, mix_by_table, reflect

Weights = Mapping[str, Tensor]


def linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return F.linear(x.contiguous(), weights[f"{name}.weight"].T, weights[f"{name}.bias"])


def _normalise(x: Tensor, gain: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() * gain


def run_network(
    layout: Layout, weights: Weights, inputs: Tensor, odd: bool, operations: Operations
) -> Tensor:
    """From [B, 20, h, w] to the head's values, [B, values, h, w]."""

    def mix(name: str, x: Tensor, shifts: tuple[int, int]) -> Tensor:
        x = _normalise(x, weights[f"{name}.gain"])
        values, table = x @ weights[f"{name}.value"], weights[f"{name}.table"]
        if f"{name}.query" in weights:
            mixed = operations.attend(x @ weights[f"{name}.query"], values, table, shifts)
        else:
            mixed = mix_by_table(values, table, shifts)
        return linear(mixed, weights, f"{name}.out")

    def run(block: Block, x: Tensor) -> Tensor:
        shifts = block.shifts(odd)
        if layout.table_mixer:  # it reads what attention makes of the reflected tokens
            x = reflect(x, shifts)
            x = x + mix(f"{block.name}.attention", x, (0, 0))
            x = crop(x + mix(f"{block.name}.mixer", x, (0, 0)), shifts)
        else:
            x = x + mix(f"{block.name}.attention", x, shifts)
        mlp = f"{block.name}.mlp"
        hidden = linear(_normalise(x, weights[f"{mlp}.gain"]), weights, f"{mlp}.up")
        return x + linear(operations.activate(hidden), weights, f"{mlp}.down")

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
    return expand("head", x)[:, :height, :width].permute(0, 3, 1, 2).contiguous()
