"""The renderer's plan: each level's grid, and every block in running order.

It is the only description of the topology.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from relume.errors import RelumeError
from relume.geometry import Size, round_up
from relume.models.renderer.layout import HEAD_VALUES, HEAD_WIDTH, INPUT_CHANNELS, Ffn, Layout

WINDOW = 8
SHIFTS = ((0, 0), (4, 4), (4, 0), (0, 4))  # (dx, dy) of each phase


def _nvidia_padding(frame: Size) -> Size:
    # Below 33 pixels the original takes a cropping path that nobody has reproduced.
    sides = [max(side, 33) for side in frame]
    units = [
        min(64, 1 << (round_up(side, 4) // 4 - 1).bit_length()) * (2 if 1 <= side % 16 <= 8 else 1)
        for side in sides
    ]
    width, height = (max(320, round_up(s, unit)) for s, unit in zip(sides, units, strict=True))
    if width % (4 * units[0]) == 0 and height % (4 * units[1]) == 0:
        width += units[0]
    return Size(width, height)


def padded_size(layout: Layout, frame: Size) -> Size:
    if layout.field == "nvidia":
        return _nvidia_padding(frame)
    return Size(round_up(frame.width, layout.field), round_up(frame.height, layout.field))


def level_grids(layout: Layout, padded: Size) -> tuple[Size, ...]:
    """Tokens across and down at each level, the bottleneck last."""
    grids = [Size(padded.width // layout.patch, padded.height // layout.patch)]
    for _ in layout.levels:
        grids.append(Size(*(round_up(side // 2, 4) for side in grids[-1])))
    return tuple(grids)


Entry = Literal["none", "adapter", "up", "merge"]
Exit = Literal["none", "pool", "down", "head"]

FP8_MATRICES = frozenset({"w0", "w1", "w2", "w3", "qkv", "projection", "up", "down"})
_MATRICES = FP8_MATRICES | {"adapter", "head"}


@dataclass(frozen=True)
class Block:
    """An entry step, then FFN and attention (a bridge has neither), then an exit step.

    "adapter" is the patch embedding. "pool" and "merge" change level without a matrix, and "down"
    and "up" with one. A window block is a Swin block (Liu et al., 2021) with cosine attention.
    """

    index: int
    kind: Literal["window", "global", "bridge"]
    level: int  # 0 is the finest
    width: int
    ffn: Ffn
    phase: int
    entry: Entry
    exit: Exit
    skip: int | None  # the encoder block whose output the entry step merges in
    coarse_width: int  # of the next level down
    patch: int

    @property
    def heads(self) -> int:
        return self.width // HEAD_WIDTH

    @property
    def wide_residual(self) -> bool:
        """Whether the skip paths carry values that were not rounded to E4M3."""
        return self.width == 32 and self.kind == "window"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter. Matrices are [inputs, outputs].

        `adapter` is the patch embedding, and `prior` the position bias of a window.
        """
        c, pixels, groups = self.width, self.patch**2, self.width // 64
        entries: dict[Entry, dict[str, tuple[int, ...]]] = {
            "none": {},
            "adapter": {"adapter": (INPUT_CHANNELS * pixels, c)},
            "up": {"up": (self.coarse_width, c), "skip_scale": (c,)},
            "merge": {"up_scale": (c,), "skip_scale": (c,)},
        }
        shapes = entries[self.entry]
        if self.kind == "bridge":
            return shapes
        if self.ffn == "dense":
            shapes |= {"w1": (c, 4 * c), "w2": (4 * c, c)}
        elif self.ffn == "expert":
            shapes |= {"w1": (self.heads, c, 128), "w2": (self.heads, 128, 32), "w3": (c, c)}
        else:
            shapes |= {"w0": (c, c), "w1": (groups, 64, 256), "w2": (groups, 256, 64), "w3": (c, c)}
        shapes |= {"ffn_skip": (c,), "qkv": (c, 3 * c), "head_scale": (self.heads,)}
        if self.kind == "window":
            shapes["prior"] = (self.heads, WINDOW**2, WINDOW**2)
        shapes |= {"projection": (c, c), "attention_skip": (c,)}
        if self.exit == "down":
            shapes["down"] = (c, self.coarse_width)
        elif self.exit == "head":
            shapes["head"] = (c, HEAD_VALUES * pixels)
        return shapes

    def key(self, parameter: str) -> str:
        """A parameter's name in a model."""
        return f"blocks.{self.index}.{parameter}"


@functools.cache
def blocks_of(layout: Layout) -> tuple[Block, ...]:
    stages = (*layout.levels, layout.core)
    bottom = len(layout.levels)
    blocks: list[Block] = []

    def add(
        kind: Literal["window", "global", "bridge"], level: int, entry: Entry, leave: Exit
    ) -> None:
        earlier = [b for b in blocks if b.level == level and b.kind == "window"]
        skip = earlier[-1].index if entry in ("up", "merge") else None
        stage, coarse = stages[level], stages[min(level + 1, bottom)]
        phase = len(earlier) % 4 if kind == "window" else 0
        place = (len(blocks), kind, level, stage.width, stage.ffn, phase)
        blocks.append(Block(*place, entry, leave, skip, coarse.width, layout.patch))

    for level, stage in enumerate(layout.levels):
        down: Exit = "pool" if level == 0 and layout.plain_stem else "down"
        for i in range(stage.depth):
            add(
                "window",
                level,
                "none" if blocks else "adapter",
                down if i == stage.depth - 1 else "none",
            )
    for _ in range(layout.core.depth):
        add("global", bottom, "none", "none")
    add("bridge", bottom - 1, "up", "none")
    for level, stage in reversed(list(enumerate(layout.levels))):
        up: Entry = "merge" if level == 0 and layout.plain_stem else "up"
        for i in range(stage.depth):
            entry: Entry = up if i == 0 and level < bottom - 1 else "none"
            add("window", level, entry, "head" if level == 0 and i == stage.depth - 1 else "none")
    return tuple(blocks)


def parameter_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    return {b.key(name): shape for b in blocks_of(layout) for name, shape in b.shapes().items()}


@dataclass(frozen=True)
class Plan:
    size: Size  # of the padded input
    grids: tuple[Size, ...]  # by level
    blocks: tuple[Block, ...]

    def macs(self) -> int:
        """Multiply-accumulates per frame, without the discarded queries of border windows."""
        total = 0
        for block in self.blocks:
            tokens = self.grids[block.level].area
            for name, shape in block.shapes().items():
                if name in _MATRICES:
                    level = block.level + (name in ("up", "down"))
                    total += self.grids[level].area * math.prod(shape)
            keys = {"window": WINDOW**2, "global": tokens, "bridge": 0}[block.kind]
            total += 2 * tokens * keys * block.width
        return total


def make_plan(layout: Layout, padded: Size) -> Plan:
    if min(padded) <= 0 or padded.width % layout.quad or padded.height % layout.quad:
        raise RelumeError(
            f"The input is {padded}, but its sides must be multiples of {layout.quad}. "
            "Pad it, or use relume.Renderer, which does."
        )
    return Plan(padded, level_grids(layout, padded), blocks_of(layout))
