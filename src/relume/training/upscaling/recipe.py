"""The settings of an upscaler's training run. docs/upscaler-training.md explains each."""

from dataclasses import dataclass, replace
from pathlib import Path

from relume.errors import RelumeError
from relume.models.upscaler.layout import PAD_MULTIPLE, Layout
from relume.training import recipe_file
from relume.training.recipe import check_numbers

EPISODE = 24  # frames that a stream runs for
_COUNTS = {
    "steps": (1, 10**9),
    "batch": (1, 4096),
    "crop": (PAD_MULTIPLE, 4096),
    "frames": (1, EPISODE),
    "seed": (0, 2**32 - 1),
}
_AMOUNTS = {"learning_rate": 1, "average": 0.99999, "video": 1, "stills": 1, "hdr": 1}


@dataclass(frozen=True)
class UpscalerRecipe:
    layout: Layout | None  # None takes that of `start`
    steps: int
    start: str | None = None
    batch: int = 5
    crop: int = 32
    frames: int = 4
    learning_rate: float = 3e-3
    average: float = 0.99
    video: float = 0.25
    stills: float = 0.12
    hdr: float = 0.2
    seed: int = 0

    def __post_init__(self) -> None:
        check_numbers(self, _COUNTS, _AMOUNTS)
        if not isinstance(self.start, str | None):
            raise RelumeError(f"start is {self.start!r}. Give a name or a path, in quotes.")
        if self.crop % PAD_MULTIPLE:
            raise RelumeError(f"crop is {self.crop}. Give a multiple of {PAD_MULTIPLE}.")
        if EPISODE % self.frames:
            raise RelumeError(f"frames is {self.frames}. Give a number that divides {EPISODE}.")
        if self.video + self.stills > 1:
            raise RelumeError("video and stills are shares, and add up to more than 1. Lower one.")

    def rate(self, step: int) -> float:
        """A short warm-up, then a straight fall to zero."""
        return self.learning_rate * min(1, (step + 1) / 30) * (1 - step / self.steps)


LAYOUTS = {
    "default": Layout(residual=True),
    "dlss": Layout(),
    "tiny": Layout((32, 32, 32), (1, 1, 1), 1, residual=True),
}
RECIPES = {
    "default": UpscalerRecipe(LAYOUTS["default"], steps=20_000),
    "tune": UpscalerRecipe(None, steps=1000, start="upscaler", learning_rate=5e-4),
    "tiny": UpscalerRecipe(LAYOUTS["tiny"], steps=200, batch=2, frames=2),
}


def _from_toml(text: str, folder: Path) -> UpscalerRecipe:
    base, table = recipe_file.read_table(text, folder, RECIPES, LAYOUTS, Layout.from_dict)
    return replace(base, **table)


def load_recipe(source: str) -> UpscalerRecipe:
    return recipe_file.find_recipe(source, RECIPES, _from_toml)
