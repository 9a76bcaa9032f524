"""The costliest operations, which training on a CPU replaces with native twins."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from relume.upscaler.reference import filters, sampling, tokens


class Operations(NamedTuple):
    activate: Callable[[Tensor], Tensor]
    attend: Callable[[Tensor, Tensor, Tensor, tuple[int, int]], Tensor]
    gaussian: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    catmull_rom: Callable[[Tensor, Tensor], Tensor]
    reduce: Callable[[Tensor], Tensor]


PLAIN = Operations(
    tokens.activate, tokens.attend, filters.gaussian, sampling.catmull_rom, filters.reduce
)
