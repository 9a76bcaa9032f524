"""Openly licensed photographs, and pairs made by taking the life out of them."""

import importlib.util
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import LUMA, Array
from relume.training.pairs import read_picture

# Only files known to allow commercial use without share-alike are ever read.
_WALLPAPERS = {  # Debian's lomiri-wallpapers-16.04
    "aitzgorri_by_Aitzol_Berasategi.jpg": ("CC-BY-4.0", "Aitzol Berasategi"),
    "friends_by_Aitzol_Berasategi.jpg": ("CC-BY-4.0", "Aitzol Berasategi"),
    "life_by_Aitzol_Berasategi.jpg": ("CC-BY-4.0", "Aitzol Berasategi"),
    "picosdeeuropa_by_Aitzol_Berasategi.jpg": ("CC-BY-4.0", "Aitzol Berasategi"),
    "sunset_by_Aitzol_Berasategi.jpg": ("CC-BY-4.0", "Aitzol Berasategi"),
    "Picture_0B_by_freespace.jpg": ("CC-BY-4.0", 'Trevor "Freespace"'),
    "Picture_1A_by_freespace.jpg": ("CC-BY-4.0", 'Trevor "Freespace"'),
    "seeding_by_Clements_Engelhardt.jpg": ("CC0-1.0", "Clemens Engelhardt"),
    "Wine_by_Jakkub_Mede.jpg": ("CC-BY-4.0", "Jakub Mede"),
}
_SKIMAGE = {
    "astronaut.png": ("public domain", "NASA"),
    "brick.png": ("CC0-1.0", "CC0Textures"),
    "chelsea.png": ("CC0-1.0", "Stefan van der Walt"),
    "coffee.png": ("CC0-1.0", "Rachel Michetti"),
    "gravel.png": ("CC0-1.0", "CC0Textures"),
    "rocket.jpg": ("public domain", "SpaceX"),
}
_HELD_OUT = ("aitzgorri", "friends", "sunset", "coffee")
_LONGEST_SIDE = 1536  # at this size a camera's own blur and noise are gone


@dataclass(frozen=True)
class Photograph:
    path: Path
    licence: str
    creator: str

    @property
    def name(self) -> str:
        return self.path.stem.partition("_by_")[0]

    @property
    def held_out(self) -> bool:
        return self.name in _HELD_OUT

    @property
    def source(self) -> dict[str, Any]:
        return {
            "name": f"Photograph: {self.name}",
            "licence": self.licence,
            "creators": [self.creator],
        }

    def read(self) -> Array:
        picture = read_picture(self.path)
        scale = min(1.0, _LONGEST_SIDE / max(picture.shape))
        return cv2.resize(picture, None, None, scale, scale, cv2.INTER_AREA)


def catalogue(wallpapers: Path) -> list[Photograph]:
    known = [Photograph(wallpapers / name, *terms) for name, terms in _WALLPAPERS.items()]
    if not all(photograph.path.exists() for photograph in known):
        logging.getLogger("relume").warning(
            "%s lacks some photographs, so the set will have fewer. Install Debian's "
            "lomiri-wallpapers-16.04, or pass the folder of its pictures as --photos.",
            wallpapers,
        )
    if (package := importlib.util.find_spec("skimage")) and package.origin:
        data = Path(package.origin).parent / "data"
        known += [Photograph(data / name, *terms) for name, terms in _SKIMAGE.items()]
    return [photograph for photograph in known if photograph.path.exists()]


def _flatten(rng: Generator, picture: Array) -> Array:
    """As a game would show it: creases lifted, shading within outlines lowered, textures soft."""
    level = np.log(picture @ LUMA + 0.03).astype(np.float32)
    surround = cv2.bilateralFilter(level, -1, rng.uniform(0.4, 0.8), rng.uniform(3, 8))
    shading = level - surround
    loss = np.where(shading < 0, rng.uniform(0.4, 0.7), rng.uniform(0.2, 0.5))
    flat = (picture + 0.03) * np.exp(-loss * shading, dtype=np.float32)[..., None] - 0.03
    return cv2.bilateralFilter(flat, 5, rng.uniform(0.01, 0.12), 1.0)


def pair(rng: Generator, picture: Array, side: int) -> dict[str, Array]:
    """A random crop as the target. A fifth of the inputs are that crop, and should stay so."""
    shortest = min(picture.shape[:2])
    cut = min(round(side * np.exp(rng.uniform(0, 1.1))), shortest)
    y, x = (rng.integers(length - cut + 1) for length in picture.shape[:2])
    target = cv2.resize(
        picture[y : y + cut, x : x + cut], (side, side), interpolation=cv2.INTER_AREA
    )
    if rng.random() < 0.2:
        return {"input": target, "target": target}
    flat = _flatten(rng, target.astype(np.float32) / 255)
    return {"input": np.round(np.clip(flat, 0, 1) * 255).astype(np.uint8), "target": target}


def crop(rng: Generator, picture: Array, side: int) -> Array:
    """A random square of the picture, at a random zoom."""
    cut = min(round(side * np.exp(rng.uniform(0, 0.8))), *picture.shape[:2])
    y, x = (rng.integers(length - cut + 1) for length in picture.shape[:2])
    return cv2.resize(picture[y : y + cut, x : x + cut], (side, side), interpolation=cv2.INTER_AREA)
