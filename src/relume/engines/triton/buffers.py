"""All the device memory that a plan needs besides its weights."""

import itertools
import math

import torch
from torch import Tensor

from relume.engines.triton.targets import Target
from relume.network.geometry import WINDOW, round_up
from relume.network.layout import HEAD_VALUES
from relume.network.plan import Block, Plan
from relume.weights.model import Precision

GROUP = WINDOW**2  # tokens that a program takes at once
_ALIGNMENT = 256


class Buffers:
    """Blocks work in place, so each level has one buffer, which is also its skip."""

    def __init__(
        self, plan: Plan, target: Target, precision: Precision, place: torch.device
    ) -> None:
        self.plan, self.fp8 = plan, precision == "fp8"
        self._widest_fused = target.widest_fused(precision)
        operand, half = target.operand(precision), target.half

        def empty(*shape: int, dtype: torch.dtype = operand) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=place)

        widths = {block.level: block.width for block in plan.blocks}
        shapes = [(grid.height, grid.width, widths[i]) for i, grid in enumerate(plan.grids)]
        # The last block writes the head, and by then only the two finest levels are in use.
        sizes = [round_up(math.prod(shape) * operand.itemsize, _ALIGNMENT) for shape in shapes[2:]]
        head = plan.field.height, plan.field.width, HEAD_VALUES
        shared = empty(max(sum(sizes), math.prod(head) * half.itemsize), dtype=torch.uint8)

        def part(start: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return shared[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

        starts = itertools.accumulate(sizes, initial=0)
        self.levels = [empty(*shape) for shape in shapes[:2]]
        self.levels += [part(at, shape, operand) for at, shape in zip(starts, shapes[2:])]  # noqa: B905
        self.head = part(0, head, half)

        inner = spare = 0
        for block in plan.blocks:
            if block.kind != "bridge" and not self.is_fused(block):
                values = round_up(plan.grids[block.level].area, GROUP) * block.width
                inner = max(inner, values * (4 if block.ffn == "dense" else 1))
                if block.kind == "global":
                    spare = max(spare, 3 * values)
                elif block.exit == "down":
                    spare = max(spare, plan.grids[block.level + 1].area * block.width)
        self.inner = empty(inner)  # what an FFN or an attention hands to its last product
        self.spare = empty(spare)  # global queries, keys and values, or pooled tokens

    def is_fused(self, block: Block) -> bool:
        return block.kind == "window" and block.width <= self._widest_fused
