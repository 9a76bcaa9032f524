"""The named recipes of Relume 0.1, so that a command that began a run there still resumes it."""

from dataclasses import replace

from relume.network.layout import Layout, Level
from relume.training.recipe import Recipe


def _layout(*depths: int) -> Layout:
    return Layout(tuple(map(Level, (32, 64, 96, 128), depths)), Level(128, 1), patch=2)


_TINY = Layout((Level(32, 1),), Level(32, 1), patch=2)
LAYOUTS = {"default": _layout(2, 2, 2, 2), "fast": _layout(1, 1, 1, 1), "tiny": _TINY}
DEFAULT_1_LAYOUT = _layout(1, 2, 2, 2)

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
_TUNE = replace(_DEFAULT, layout=None, start="default-4", steps=1000, batch=4, learning_rate=5e-4)
RECIPES = {
    "default": _DEFAULT,
    "fast": replace(
        _DEFAULT, layout=LAYOUTS["fast"], start="default-4", teacher="default-4", steps=8000
    ),
    "tune": _TUNE,
    "look": replace(_TUNE, light=0.0, steady=2.0, grid=0.01, adversarial=0.01, features=0.02),
    "tiny": Recipe(_TINY, steps=300, crop=32, frames=2),
}
