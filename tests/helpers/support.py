"""Helpers that several test files share."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from relume.backends.cpu import _kernels
from relume.models.renderer.layout import Layout, Level
from relume.models.renderer.model import stand_in

FIXTURES = Path(__file__).parents[1] / "fixtures"
INSTRUCTION_SETS = [option.name for option in _kernels.usable_instruction_sets()]
SMALL = Layout((Level(32, 1), Level(64, 1, "expert")), Level(64, 1), patch=2, field=8)
# Between them, every kind of block, entry and exit, at widths that are no power of two.
LAYOUTS = {
    "like-nvidia": Layout(
        (Level(32, 1), Level(32, 2), Level(64, 2, "expert"), Level(128, 2, "split")),
        Level(256, 2),
        plain_stem=True,
    ),
    "odd": Layout(
        (Level(96, 3), Level(32, 1, "expert"), Level(192, 1, "split")),
        Level(96, 1, "expert"),
        patch=2,
    ),
    "one-level": Layout((Level(32, 2),), Level(32, 1)),
}


def small_model():
    return replace(stand_in(SMALL), precision="float")


def relative_rms(got, want):
    want = np.asarray(want, float)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def scenery(width, height, seed=0):
    """A smooth, textured uint8 picture that optical flow can follow."""
    rng = np.random.default_rng(seed)
    layers = [
        cv2.resize(
            rng.random((height // s + 2, width // s + 2, 3)),
            (width, height),
            interpolation=cv2.INTER_CUBIC,
        )
        for s in (4, 16)
    ]
    return (np.clip(0.15 + 0.35 * sum(layers), 0, 1) * 255).astype(np.uint8)


def relume_command(*arguments, **options):
    command = [sys.executable, "-m", "relume", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
