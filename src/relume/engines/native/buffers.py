"""The native engine's activations: [quad rows, quad columns, channel rows, 16 tokens]."""

import math

import numpy as np

from relume.arrays import Array
from relume.engines.native import _kernels
from relume.network.plan import Plan

_LINE = 16  # float32 values per cache line


def aligned(shape: tuple[int, ...]) -> Array:
    """Float32 zeros that start on a cache line."""
    count = math.prod(shape)
    memory = np.zeros(count + _LINE, np.float32)
    start = -memory.ctypes.data // 4 % _LINE
    return memory[start : start + count].reshape(shape)


def level_pack(isa: _kernels.InstructionSet, precision: str) -> int:
    """Channels to 32 bits of a level: E4M3 codes in fp8, and otherwise the products' operands."""
    return _kernels.CODE_PACK if precision == "fp8" else isa.pack


def activation_bytes(plan: Plan, pack: int) -> int:
    """What `Buffers` holds, and at most what the kernels hold of the global stage."""
    levels = {block.level: plan.grids[block.level].area * block.width for block in plan.blocks}
    between = max(plan.grids[b.level + 1].area * b.width for b in plan.blocks if b.entry == "up")
    return 4 * (sum(levels.values()) // pack + between + 8 * levels[len(plan.grids) - 1])


class Buffers:
    """All the memory that one plan needs.

    Blocks work in place, so a level has one buffer, which also holds its skip while the coarser
    levels run. One more carries values between a block and the product that changes their width.
    """

    def __init__(self, plan: Plan, pack: int) -> None:
        self.plan, self.pack = plan, pack
        widths = {block.level: block.width for block in plan.blocks}
        self.levels = [aligned(self._shape(i, widths[i] // pack)) for i in range(len(plan.grids))]
        crossings = [self._shape(b.level + 1, b.width) for b in plan.blocks if b.entry == "up"]
        self._between = aligned((max(map(math.prod, crossings)),))

    def _shape(self, level: int, rows: int) -> tuple[int, ...]:
        grid = self.plan.grids[level]
        return grid.height // 4, grid.width // 4, rows, 16

    def between(self, level: int, rows: int) -> Array:
        shape = self._shape(level, rows)
        return self._between[: math.prod(shape)].reshape(shape)
