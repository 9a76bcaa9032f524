"""Training batches: augmented crops, some of which continue from the model's last output."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.engines.base import FrameInputs
from relume.errors import RelumeError
from relume.frame.lanes import make_lanes
from relume.network.geometry import Size
from relume.training.pairs import TRAIN, PairSet
from relume.training.recipe import Recipe
from relume.training.team import Team

EPISODE = 50  # no history crosses a multiple of this many steps, so a run resumes exactly there
_PAN = 8  # pixels that a crop may move from its first place


def _recolour(rng: Generator, pair: Array) -> Array:
    """The same change of hue, saturation and tone on both sides of [2, H, W, 3]."""
    saturation = np.exp(rng.normal(0.05, 0.25))
    matrix = saturation * np.eye(3) + (1 - saturation) / 3
    if rng.random() < 0.15:
        matrix = matrix[:, rng.permutation(3)]
    matrix = matrix * np.exp(rng.normal(0, 0.03, 3) + rng.normal(0.02, 0.08))
    flat = cv2.transform(pair.reshape(-1, *pair.shape[2:]), matrix.T.astype(np.float32))
    gamma = float(np.exp(rng.normal(0.08, 0.17)))
    return (np.clip(flat, 1e-6, 1) ** gamma).reshape(pair.shape)


def _capture(rng: Generator, frame: Array) -> Array:
    """The frame in 8 bits, now and then compressed."""
    levels = np.round(frame * 255).astype(np.uint8)
    if rng.random() < 0.15:
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 96))]
        levels = np.asarray(
            cv2.imdecode(cv2.imencode(".jpg", levels, options)[1], cv2.IMREAD_COLOR)
        )
    return levels.astype(np.float32) / 255


@dataclass
class _Shot:
    """An augmented pair a little larger than the crop, over which the crop pans."""

    frame: Array
    target: Array
    tone: float
    structure: float
    output: Array | None = None  # the model's last crop laid over the frame
    seen: Array | None = None  # 1 where it lies
    window: tuple[slice, slice] = (slice(0), slice(0))


def _new_shot(rng: Generator, pictures: tuple[Array, Array], side: int) -> _Shot:
    shortest = min(pictures[0].shape[:2])
    zoom = rng.choice([1, 1, 1, rng.uniform(0.65, 1), rng.uniform(1, 1.8)])
    cut = min(round(side / zoom), shortest)
    y, x = (rng.integers(length - cut + 1) for length in pictures[0].shape[:2])
    flip, method = rng.choice([1, -1]), cv2.INTER_AREA if cut > side else cv2.INTER_CUBIC
    crops: list[Array] = [
        p[y : y + cut, x : x + cut][:, ::flip].astype(np.float32) / 255 for p in pictures
    ]
    crops = [cv2.resize(crop, (side, side), interpolation=method) for crop in crops]
    if rng.random() < 0.2:
        amount = rng.uniform(0.3, 1.2)
        crops = [crop + amount * (crop - cv2.GaussianBlur(crop, (0, 0), 1.2)) for crop in crops]
    frame, target = _recolour(rng, np.stack(crops))
    tone, structure = np.clip(rng.uniform(-0.3, 1.2, 2), 0, 1) if rng.random() < 0.3 else (1, 1)
    broad = cv2.GaussianBlur(target - frame, (0, 0), 4)
    target = np.clip(
        frame + float(tone) * broad + float(structure) * (target - frame - broad), 0, 1
    )
    return _Shot(_capture(rng, frame), target, float(tone), float(structure))


def _shift(picture: Array, by: Array) -> Array:
    matrix = np.array([[1, 0, by[0]], [0, 1, by[1]]], np.float32)
    size = picture.shape[1], picture.shape[0]
    return cv2.warpAffine(picture, matrix, size, None, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE)


def _reproject(rng: Generator, output: Array) -> tuple[Array, bool]:
    """The last output as real motion would deliver it, and whether it is still right."""
    fate = rng.random()
    if fate < 0.17:
        return _shift(output, rng.normal(size=2) * rng.choice([0.7, 2, 6])), False
    if fate < 0.22:
        return output * np.float32(rng.uniform(0.75, 1.25)), False
    fraction = rng.uniform(-0.5, 0.5, 2) * (fate < 0.7)
    return _shift(_shift(output, fraction), -fraction), True


@dataclass(frozen=True)
class Batch:
    """B crops, each [H, W, C] float32."""

    lanes: Array
    colour: Array
    history: Array
    confidence: Array  # 0 where there is no history
    steady: Array  # 1 where the history is right, and the output should stay near it
    target: Array


class Sampler:
    def __init__(self, pairs: PairSet, recipe: Recipe, team: Team) -> None:
        self._recipe, self._team = recipe, team
        self._pairs = [pairs.read(TRAIN, name) for name in pairs.names(TRAIN)]
        self._shots: list[_Shot] = []
        if (shortest := min(min(frame.shape[:2]) for frame, _ in self._pairs)) < recipe.crop:
            raise RelumeError(
                f"{pairs.folder} has a pair with a side of {shortest} pixels, but this recipe "
                f"needs {recipe.crop}. Make the pairs with a larger --size."
            )

    def batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self._recipe.seed, step, self._team.rank])
        count, crop = self._recipe.shape(step)
        if step % EPISODE == 0 or self._recipe.shape(step - 1) != (count, crop):
            self._shots = []
        count = -(-count // self._team.size)
        self._shots = [shot for shot in self._shots if rng.random() < 0.25]
        while len(self._shots) < count:
            pictures = self._pairs[rng.integers(len(self._pairs))]
            self._shots.append(_new_shot(rng, pictures, crop + 2 * _PAN))
        crops = [self._crop(rng, shot, crop) for shot in self._shots]
        return Batch(*(np.stack(arrays) for arrays in zip(*crops, strict=True)))

    def _crop(self, rng: Generator, shot: _Shot, crop: int) -> tuple[Array, ...]:
        y, x = rng.integers(2 * _PAN + 1, size=2)
        shot.window = window = (slice(y, y + crop), slice(x, x + crop))
        colour = shot.frame[window]
        history, confidence, right = colour, np.zeros((crop, crop), np.float32), False
        if shot.output is not None and shot.seen is not None:
            moved, right = _reproject(rng, shot.output)
            history, confidence = moved[window], shot.seen[window]
        counter = int(rng.integers(2**32))
        inputs = FrameInputs(colour, history, confidence, None, shot.tone, shot.structure, counter)
        lanes, trust = make_lanes(inputs, Size(crop, crop)), confidence[..., None]
        return lanes, colour, history, trust, trust * right, shot.target[window]

    def remember(self, outputs: Array) -> None:
        """Keep the model's pictures for the last batch, as the history of the next."""
        for shot, output in zip(self._shots, outputs, strict=True):
            shot.output, shot.seen = shot.frame.copy(), np.zeros(shot.frame.shape[:2], np.float32)
            shot.output[shot.window], shot.seen[shot.window] = output, 1
