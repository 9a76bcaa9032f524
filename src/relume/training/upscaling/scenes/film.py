"""Filming a moving world twice: with one jittered sample a pixel, as games do, and supersampled."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.random import Generator

from relume.arrays import LUMA, Array
from relume.training.scenes.geometry import pixel_centres
from relume.training.upscaling.clips import GAME, Clip

# Eight points of a pixel, no two in a row or column, so that edges of any slope get eight levels.
_SAMPLES = (np.array([(n, (3 * n + 1) % 8) for n in range(8)], np.float32) + 0.5) / 8 - 0.5
_BATCH = 70_000  # samples shaded at once, which keeps their arrays in cache
_TRAIL = 4  # frames
_LARGEST = 30_000  # within float16


@dataclass(frozen=True)
class Seen:
    """What lies under some points [H, W] of a frame."""

    depth: Array
    moving: Array  # whether it moves on its own
    earlier: list[Array]  # [H, W, 2]: where it was one frame before, two frames before, ...


class World(Protocol):
    """Points are [H, W, 2] float32, x and y in the target's pixels. Frames may be negative."""

    def colour(self, frame: int, points: Array) -> Array:
        """[H, W, 3] with a gamma of 2.2, and above 1 where a screen would clip."""

    def seen(self, frame: int, points: Array, back: int) -> Seen:
        """With the places of `back` earlier frames."""


@dataclass(frozen=True)
class Shot:
    side: int  # of the render
    factor: float
    frames: int

    @property
    def target(self) -> int:
        return round(self.side * self.factor)


@dataclass(frozen=True)
class Path:
    """Smooth travel by so many units a frame, from nothing at the clip's middle."""

    velocity: Array
    acceleration: Array
    middle: float

    @classmethod
    def random(cls, rng: Generator, speed: Array, shot: Shot) -> "Path":
        """`speed` is the typical one on each axis."""
        velocity, change = rng.normal(size=(2, len(speed))) * speed
        return cls(velocity, change * rng.choice([0, 1, 2]) / shot.frames, shot.frames / 2)

    def __call__(self, frame: int) -> Array:
        time = frame - self.middle
        return self.velocity * time + self.acceleration * time**2 / 2


def pace(rng: Generator, shot: Shot, slowest: float = 0.15) -> float:
    """A speed in the target's pixels a frame: from `slowest` to 6 of the render's."""
    return float(np.exp(rng.uniform(np.log(slowest), np.log(6))) * shot.factor)


def halton(index: int, base: int) -> float:
    return 0.0 if index == 0 else (index % base + halton(index // base, base)) / base


def jitters(rng: Generator, shot: Shot) -> Array:
    """Halton's sequence from anywhere in a cycle of eight phases for each target pixel."""
    phases = round(8 * shot.factor**2)
    indices = (rng.integers(phases) + np.arange(shot.frames)) % phases + 1
    return np.array([(halton(n, 2), halton(n, 3)) for n in indices], np.float32) - 0.5


def centres(side: int) -> Array:
    return pixel_centres(side, side)


@dataclass(frozen=True)
class _Light:
    """From a world's colour to what is averaged and stored. No `gain` means 8 bits for a screen."""

    gain: float | None
    glare: float

    def __call__(self, colour: Array) -> Array:
        if self.gain is None:
            return np.clip(colour, 0, 1)
        linear = np.maximum(colour, 0) ** 2.2
        highlights = 1 + self.glare * np.minimum(linear @ LUMA, 2)[..., None] ** 3
        return np.minimum(linear * highlights * self.gain, _LARGEST)

    def stored(self, pictures: list[Array]) -> Array:
        if self.gain is None:
            return np.round(np.array(pictures) * 255).astype(np.uint8)
        return np.array(pictures, np.float16)


def _supersampled(world: World, light: _Light, frame: int, side: int) -> Array:
    rows = []
    for band in np.array_split(centres(side), -(-(side**2) * len(_SAMPLES) // _BATCH)):
        points = (band + _SAMPLES[:, None, None]).reshape(-1, side, 2)
        rows.append(light(world.colour(frame, points)).reshape(len(_SAMPLES), -1, side, 3).mean(0))
    return np.concatenate(rows)


def film(rng: Generator, world: World, shot: Shot, *, hdr: bool) -> Clip:
    light = _Light(2 ** rng.uniform(-4, 5) if hdr else None, rng.uniform(0, 12))
    jitter, colour, target, motion, depth = jitters(rng, shot), [], [], [], []
    for frame in range(shot.frames):
        points = (centres(shot.side) - jitter[frame]) * np.float32(shot.factor)
        seen = world.seen(frame, points, 1)
        colour.append(light(world.colour(frame, points)))
        target.append(_supersampled(world, light, frame, shot.target))
        motion.append((seen.earlier[0] - points) / shot.factor * (frame > 0))
        depth.append(seen.depth)
    guides = (np.clip(layer, -_LARGEST, _LARGEST).astype(np.float16) for layer in (motion, depth))
    return Clip(GAME, light.stored(colour), light.stored(target), jitter, *guides)


def with_trails(clip: Clip, world: World) -> Clip:
    """Mark the background that a moving object has just left, and what the object looked like."""
    side = clip.target.shape[1]
    trails, ghost = np.zeros(clip.target.shape[:3], bool), np.zeros_like(clip.target)
    covered: list[Array] = []
    for frame in range(len(trails)):
        seen = world.seen(frame, centres(side), min(frame, _TRAIL))
        for age, places in enumerate(seen.earlier, 1):
            inside = ((places >= 0) & (places < side)).all(-1)
            x, y = np.moveaxis(places.clip(0, side - 1).astype(int), -1, 0)
            left = inside & covered[-age][y, x] & ~seen.moving & ~trails[frame]
            ghost[frame][left] = clip.target[frame - age][y, x][left]
            trails[frame] |= left
        covered.append(seen.moving)
    return replace(clip, trails=trails, ghost=ghost)
