"""Random changes that make many shots of one pair or clip."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.dataset import Layers


@dataclass(frozen=True)
class Framing:
    """A square of the picture, perhaps mirrored, and resized to `side`."""

    window: tuple[slice, slice]
    flip: int
    side: int

    @classmethod
    def choose(cls, rng: Generator, picture: Array, side: int) -> "Framing":
        zoom = rng.choice([1, 1, 1, rng.uniform(0.65, 1), rng.uniform(1, 2)])
        cut = min(round(side / zoom), *picture.shape[:2])
        y, x = (rng.integers(length - cut + 1) for length in picture.shape[:2])
        return cls((slice(y, y + cut), slice(x, x + cut)), int(rng.choice([1, -1])), side)

    def apply(self, layers: Layers) -> Layers:
        """In float32: motion in pixels, normals in -1..1, and the rest in 0..1."""
        framed = {}
        for key, picture in layers.items():
            cut = picture[self.window][:, :: self.flip].astype(np.float32)
            zoom = self.side / len(cut)
            if key == "motion":
                cut *= [zoom * self.flip, zoom]
            elif key == "normal":
                cut = (cut / 127.5 - 1) * np.array([self.flip, 1, 1], np.float32)
            else:
                cut /= 255
            method = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
            framed[key] = cv2.resize(cut, (self.side, self.side), interpolation=method)
        return framed


@dataclass(frozen=True)
class Grade:
    """A change of sharpness, hue, saturation and tone, for both sides of a pair."""

    sharpening: float
    matrix: Array
    gamma: float

    @classmethod
    def choose(cls, rng: Generator) -> "Grade":
        saturation = np.exp(rng.normal(0.05, 0.25))
        matrix = saturation * np.eye(3) + (1 - saturation) / 3
        if rng.random() < 0.15:
            matrix = matrix[:, rng.permutation(3)]
        matrix = matrix * np.exp(rng.normal(0, 0.03, 3) + rng.normal(0.02, 0.08))
        sharpening = rng.uniform(0.3, 1.2) * (rng.random() < 0.2)
        return cls(sharpening, matrix.T.astype(np.float32), float(np.exp(rng.normal(0.08, 0.17))))

    def apply(self, picture: Array) -> Array:
        if self.sharpening:
            picture = picture + self.sharpening * (picture - cv2.GaussianBlur(picture, (0, 0), 1.2))
        return np.clip(cv2.transform(picture, self.matrix), 1e-6, 1) ** self.gamma


def capture(frame: Array, quality: int | None) -> Array:
    """The frame in 8 bits, and as a JPEG if it has a `quality`."""
    levels = np.round(np.clip(frame, 0, 1) * 255).astype(np.uint8)
    if quality:
        stored = cv2.imencode(".jpg", levels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        levels = np.asarray(cv2.imdecode(stored, cv2.IMREAD_COLOR))
    return levels.astype(np.float32) / 255


def with_sliders(frame: Array, target: Array, tone: float, structure: float) -> Array:
    """Tone scales the edit's part below a Gaussian of 4 pixels, and structure the part above."""
    broad = cv2.GaussianBlur(target - frame, (0, 0), 4)
    return np.clip(frame + tone * broad + structure * (target - frame - broad), 0, 1)
