"""The settings of a training run."""

from dataclasses import dataclass

from relume.network.layout import Layout, Level


@dataclass(frozen=True)
class Recipe:
    layout: Layout
    steps: int
    batch: int = 12
    crop: int = 128
    # Small crops learn fastest, but leave the deepest windows mostly empty, and a model that saw
    # nothing else runs wild on whole frames. So some steps take fewer crops of twice the side.
    large_batch: int = 4
    learning_rate: float = 2e-3
    blend_scale: float = 0.75
    seed: int = 0

    def shape(self, step: int) -> tuple[int, int]:
        """The number of crops at `step`, and their side."""
        large = step % 10 >= 6
        return (self.large_batch, 2 * self.crop) if large else (self.batch, self.crop)

    def rate(self, step: int) -> float:
        """The learning rate's factor: a warm-up, a plateau, and a linear fall to zero."""
        progress = step / self.steps
        return min(1.0, (step + 1) / min(100, self.steps / 4), (1 - progress) / 0.7)


RECIPES = {
    "default": Recipe(
        Layout((Level(32, 1), Level(64, 2), Level(96, 2), Level(128, 2)), Level(128, 1), patch=2),
        steps=14_000,
    ),
    "tiny": Recipe(Layout((Level(32, 1),), Level(32, 1), patch=2), steps=300, crop=32),
}
