"""The settings of a training run. docs/training.md explains each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from relume.errors import RelumeError
from relume.models.base import PRECISIONS, Precision
from relume.models.renderer.layout import NVIDIA_31, NVIDIA_71, Layout, Level

_CLIP_EVERY = 10  # steps
_COUNTS = {
    "steps": (1, 10**9),
    "batch": (1, 4096),
    "crop": (16, 4096),
    "large_batch": (0, 4096),
    "frames": (1, 16),
    "seed": (0, 2**32 - 1),
}
_WEIGHTS = ["light", "traced", "steady", "guides", "grid", "energy", "sizes"]
_WEIGHTS += ["features", "adversarial"]
_AMOUNTS = {"learning_rate": 1, "blend_scale": 1, "average": 0.99999, "anchor": 1, "lamps": 1}
_AMOUNTS |= dict.fromkeys(_WEIGHTS, 1000)


def check_numbers(
    recipe: object, counts: Mapping[str, tuple[int, int]], amounts: Mapping[str, float]
) -> None:
    for name, (least, most) in counts.items():
        if type(value := getattr(recipe, name)) is not int or not least <= value <= most:
            raise RelumeError(f"{name} is {value!r}. Give a whole number from {least} to {most}.")
    for name, greatest in amounts.items():
        if type(value := getattr(recipe, name)) not in (int, float) or not 0 <= value <= greatest:
            raise RelumeError(f"{name} is {value!r}. Give a number from 0 to {greatest}.")


@dataclass(frozen=True)
class Recipe:
    """The defaults are what a checkpoint means when it lacks a key, so they never change."""

    layout: Layout | None  # None takes that of `start`
    steps: int
    batch: int = 12
    crop: int = 128
    large_batch: int = 4
    learning_rate: float = 2e-3
    blend_scale: float = 0.75
    seed: int = 0
    start: str | None = None
    teacher: str | None = None
    precision: Precision | None = None  # None takes that of `start`, or float
    average: float = 0.0
    frames: int = 1
    steady: float = 0.25
    guides: float = 0.0
    grid: float = 0.0
    energy: float = 0.0
    features: float = 0.0
    feature_model: str = "facebook/dinov2-small"
    adversarial: float = 0.0
    anchor: float = 0.1
    lamps: float = 0.0
    light: float = 0.0
    sizes: float = 0.0
    traced: float = 0.0

    def __post_init__(self) -> None:
        check_numbers(self, _COUNTS, _AMOUNTS)
        for name in ("start", "teacher", "feature_model"):
            if not isinstance(value := getattr(self, name), str | None):
                raise RelumeError(f"{name} is {value!r}. Give a name or a path, in quotes.")
        if self.precision not in (None, *PRECISIONS):
            raise RelumeError(f"precision is {self.precision!r}. Choose {' or '.join(PRECISIONS)}.")
        if self.crop % 16:
            raise RelumeError(f"crop is {self.crop}. Give a multiple of 16.")

    def pinned(self, names: Mapping[str, str]) -> "Recipe":
        """With a `start` or `teacher` such as "default" replaced by its entry in `names`."""
        start, teacher = (name and names.get(name, name) for name in (self.start, self.teacher))
        return replace(self, start=start, teacher=teacher)

    def shape(self, step: int) -> tuple[int, int]:
        """The number of crops at `step`, and their side."""
        large = self.large_batch and step % 10 >= 6
        return (self.large_batch, 2 * self.crop) if large else (self.batch, self.crop)

    def unrolled(self, step: int) -> int:
        """The number of frames that gradients pass through at `step`."""
        return self.frames if step % _CLIP_EVERY == 3 else 1

    def smaller(self, step: int) -> int | None:
        """For `sizes`, the side at which `step` sees some crops again: 1/3 to 2/3 of `crop`."""
        if not self.sizes or step % 2:
            return None
        return 16 * max(1, round(self.crop * (2 + step // 2 % 3) / 6 / 16))

    def rate(self, step: int) -> float:
        """The learning rate's factor: a warm-up, a plateau, and a linear fall to zero."""
        warm_up = min(100, math.ceil(self.steps / 4))
        return min(1.0, (step + 1) / warm_up, (1 - step / self.steps) / 0.7)


def _ours(*levels: tuple[int, int]) -> Layout:
    return Layout(tuple(Level(*level) for level in levels), Level(levels[-1][0], 1), patch=2)


LAYOUTS = {
    "default": _ours((32, 2), (64, 2), (96, 2), (128, 2)),
    "fast": _ours((32, 1), (64, 1), (96, 1), (128, 1)),
    "tiny": _ours((32, 1)),
    "nvidia-71": NVIDIA_71,
    "nvidia-31": NVIDIA_31,
}
_DEFAULT = Recipe(
    LAYOUTS["default"],
    steps=30_000,
    batch=8,
    crop=192,
    large_batch=0,
    learning_rate=1.2e-3,
    blend_scale=0.9,
    average=0.998,
    frames=3,
    light=1.5,
    traced=0.12,
    steady=4.0,
    guides=0.3,
    grid=0.02,
    energy=1.5,
    lamps=0.35,
    sizes=8.0,
)
_TUNE = replace(_DEFAULT, layout=None, start="default", steps=1000, batch=4, learning_rate=5e-4)
RECIPES = {
    "default": _DEFAULT,
    "fast": replace(
        _DEFAULT, layout=LAYOUTS["fast"], start="default", teacher="default", steps=8000
    ),
    "tune": _TUNE,
    # Without targets, `light` would only hold each frame to itself.
    "look": replace(_TUNE, light=0.0, steady=2.0, grid=0.01, adversarial=0.01, features=0.02),
    "tiny": Recipe(LAYOUTS["tiny"], steps=300, crop=32, frames=2),
}
