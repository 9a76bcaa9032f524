"""Openly licensed photographs that the system may have."""

import importlib.util
import logging
from dataclasses import dataclass
from pathlib import Path

import cv2

from relume.arrays import Array
from relume.training.data.dataset import Source, read_image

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
    def source(self) -> Source:
        return {
            "name": f"Photograph: {self.name}",
            "licence": self.licence,
            "creators": [self.creator],
        }

    def read(self) -> Array:
        image = read_image(self.path)
        scale = min(1.0, _LONGEST_SIDE / max(image.shape))
        return cv2.resize(image, None, None, scale, scale, cv2.INTER_AREA)


def catalogue(wallpapers: Path) -> list[Photograph]:
    known = [Photograph(wallpapers / name, *terms) for name, terms in _WALLPAPERS.items()]
    if not all(photograph.path.exists() for photograph in known):
        logging.getLogger("relume").warning(
            "%s lacks some photographs, so the set will have fewer. Install Debian's "
            "lomiri-wallpapers-16.04, or pass the folder of its pictures as --photos.",
            wallpapers,
        )
    package = importlib.util.find_spec("skimage")
    if package and package.origin:
        data = Path(package.origin).parent / "data"
        known += [Photograph(data / name, *terms) for name, terms in _SKIMAGE.items()]
    return [photograph for photograph in known if photograph.path.exists()]
