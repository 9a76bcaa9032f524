"""GPU targets, and kernel launches as data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from relume.models.base import Precision


@dataclass(frozen=True)
class Target:
    name: str  # "sm_90", "gfx942", or "interpreter"
    shared_bytes: int  # the most shared memory that one program may have

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's number for it, such as 90; otherwise 0."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def half(self) -> torch.dtype:
        """The type of the patch embedding, the head, and operands that are not FP8.

        FP16 and not BF16: the residual stream is stored in it, and needs its three more bits.
        """
        return torch.float32 if self == INTERPRETER else torch.float16

    def operand(self, precision: Precision) -> torch.dtype:
        if precision == "fp8":
            if self.capability >= 89 or self.name.startswith(("gfx95", "gfx12")):
                return torch.float8_e4m3fn
            if self.name == "gfx942":
                return torch.float8_e4m3fnuz
        return self.half

    def widest_fused(self, precision: Precision) -> int:
        """Beyond it, a window spills from its registers, and a block takes several kernels."""
        if self == INTERPRETER or self.capability == 90 or self.name.startswith("gfx9"):
            return 256
        return (128 if self.is_amd else 256) // self.operand(precision).itemsize


INTERPRETER = Target("interpreter", 1 << 20)
# Those that every kernel is compiled for in the tests. Others get tiles by the same rules.
TESTED = {
    target.name: target
    for target in (
        Target("sm_80", 163 * 1024),
        Target("sm_89", 99 * 1024),
        Target("sm_90", 227 * 1024),
        Target("sm_120", 99 * 1024),
        Target("gfx942", 64 * 1024),
        Target("gfx1100", 64 * 1024),
    )
}


Tiles = Mapping[str, int]  # a kernel's tile sizes, with num_warps and num_stages


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: Callable[[Tiles], tuple[int, ...]]
    arguments: tuple[object, ...]
    constants: Mapping[str, int | str]

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def shape(self) -> str:
        """The same for all launches that share their tiles, whatever the frame's size."""
        constants = " ".join(f"{name}={value}" for name, value in self.constants.items())
        return f"{self.name} {constants}".replace("ENTRY=input", "ENTRY=frame")

    def run(self, tiles: Tiles, *, compile_only: bool = False) -> Any:
        """Returns the compiled kernel. From 3.9 on, Triton fuses no FMA unless it is told to."""
        return self.kernel.run(
            *self.arguments,
            **self.constants,
            **tiles,
            enable_fp_fusion=True,
            grid=self.grid(tiles),
            warmup=compile_only,
        )
