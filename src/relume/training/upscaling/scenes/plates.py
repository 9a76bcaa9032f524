"""Large still pictures to cut clips from: photographs, rendered views and pages of text."""

import string
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from relume.arrays import LUMA, Array
from relume.training.scenes.textures import colour

_LETTERS = list(string.ascii_lowercase * 4 + string.ascii_uppercase + string.digits + " " * 24)
_LETTERS += list(".,:/%()-")
_AUDITIONS = 3  # places, of which the one with most to see is taken


@dataclass(frozen=True)
class Plate:
    picture: Array  # [H, W, 3] float32, with a gamma of 2.2
    density: float  # its pixels across one of a target's

    @classmethod
    def painted(cls, rng: Generator) -> "Plate":
        paint = (
            colour(rng, saturation=(0, 1)) if rng.random() < 0.5 else np.full(3, rng.integers(2))
        )
        return cls(np.full((4, 4, 3), paint, np.float32), 1)

    @classmethod
    def photographed(cls, rng: Generator, picture: Array) -> "Plate":
        return cls(picture, float(np.exp(rng.uniform(0, 1))))

    def _reach(self, side: int) -> int:
        return min(round(side * self.density), *self.picture.shape[:2])

    def _window(self, corner: Array, reach: int) -> Array:
        return self.picture[corner[1] : corner[1] + reach, corner[0] : corner[0] + reach]

    def _corner(self, rng: Generator, reach: int) -> Array:
        def detail(corner: Array) -> float:
            return float(np.abs(np.diff(self._window(corner, reach)[::4, ::2], axis=1)).mean())

        room = np.array(self.picture.shape[1::-1]) - reach + 1
        return max(rng.integers(room, size=(_AUDITIONS, 2)), key=detail)

    def spot(self, rng: Generator, side: int) -> Array:
        """The centre, x and y, of a window for a target of that side."""
        reach = self._reach(side)
        return self._corner(rng, reach) + reach / 2

    def crop(self, rng: Generator, side: int) -> Array:
        """[side, side, 3] uint8."""
        reach = self._reach(side)
        window = self._window(self._corner(rng, reach), reach).clip(0, 1)
        small = cv2.resize(window, (side, side), interpolation=cv2.INTER_AREA)
        return np.round(small * 255).astype(np.uint8)


def lettering(rng: Generator, side: int, size: int, lines: int) -> Array:
    """The mask [side, side] uint8 of lines of random letters, `size` pixels high."""
    sheet, font = Image.new("L", (side, side)), ImageFont.load_default(size)
    rows = ("".join(rng.choice(_LETTERS, 2 * side // size)) for _ in range(lines))
    bold = rng.choice([0, 0, size / 50, size / 25])
    ImageDraw.Draw(sheet).text(
        (side / 2, side / 2), "\n".join(rows), 255, font, "mm", size / 4, stroke_width=bold
    )
    return np.asarray(sheet)


def page(rng: Generator) -> Plate:
    """Text of 9 to 40 pixels on plain paper, with some rules and frames, as in a menu."""
    side, density = 768, 3
    size = round(np.exp(rng.uniform(np.log(9), np.log(40))) * density)
    mask = lettering(rng, side, size, side // size).copy()
    for box in rng.integers(side, size=(rng.integers(4), 4)).tolist():
        cv2.rectangle(mask, box, 255, int(rng.integers(2, 8)))
    paper = Plate.painted(rng).picture[0, 0]
    ink = colour(rng) * rng.choice([0, 0.4])
    ink = ink if paper @ LUMA > 0.5 else 1 - ink
    picture = paper + (ink - paper) * (mask[..., None] / np.float32(255))
    return Plate(picture.astype(np.float32), density)
