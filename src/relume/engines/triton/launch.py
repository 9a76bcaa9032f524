"""One call of a kernel, as data, so that it can be run, tuned, recorded or only compiled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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
        return f"{self.name} {constants}".replace("ENTRY=lanes", "ENTRY=frame")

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
