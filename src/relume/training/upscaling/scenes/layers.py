"""Flat pictures that slide, turn and zoom over each other: exact motion for very little time."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.upscaling.scenes.film import Path, Seen, Shot, pace
from relume.training.upscaling.scenes.plates import Plate, lettering

_SHAPE = 512  # side of a cut-out's mask


def _read(picture: Array, points: Array) -> Array:
    return cv2.remap(picture, points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _shape(rng: Generator) -> Array:
    """A mask: a polygon, a blob, wires or letters."""
    mask, kind = np.zeros((_SHAPE, _SHAPE), np.uint8), rng.integers(4)
    if kind == 0:
        cv2.fillPoly(mask, [rng.integers(60, _SHAPE - 60, (rng.integers(3, 8), 2))], 255)
    elif kind == 1:
        for x, y, a, b, turn in rng.integers(
            (170, 170, 15, 15, 0), (340, 340, 130, 90, 180), (4, 5)
        ).tolist():
            cv2.ellipse(mask, (x, y), (a, b), turn, 0, 360, 255, -1)
    elif kind == 2:
        for line in rng.integers(20, _SHAPE - 20, (rng.integers(3, 14), 2, 2)):
            cv2.polylines(mask, [line], False, 255, int(rng.integers(2, 14)))
    else:
        mask = lettering(rng, _SHAPE, int(rng.integers(35, 110)), lines=int(rng.integers(1, 6)))
    return cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), 0.8)


@dataclass(frozen=True)
class _Layer:
    plate: Plate
    origin: Array  # the plate's point at the layer's centre
    centre: Array  # in the frame
    angle: float
    path: Path  # x, y, angle, log of size
    mask: Array | None = None
    span: float = 0.0  # of the mask, in pixels

    def _matrix(self, frame: int) -> Array:
        """From the frame's points to the layer's, which count from its centre."""
        x, y, turn, zoom = self.path(frame)
        cos, sin = np.exp(-zoom) * np.array([np.cos(self.angle + turn), np.sin(self.angle + turn)])
        linear = np.array([[cos, sin], [-sin, cos]])
        return np.column_stack([linear, -linear @ (self.centre + np.array([x, y]))])

    def covers(self, frame: int, points: Array) -> Array:
        if self.mask is None:
            return np.ones(points.shape[:2], bool)
        matrix = self._matrix(frame) * (_SHAPE / self.span)
        matrix[:, 2] += _SHAPE / 2
        return cv2.remap(self.mask, cv2.transform(points, matrix), None, cv2.INTER_LINEAR) > 0.5

    def colour(self, frame: int, points: Array) -> Array:
        matrix = self._matrix(frame) * self.plate.density
        matrix[:, 2] += self.origin
        return _read(self.plate.picture, cv2.transform(points, matrix))

    def earlier(self, frame: int, before: int, points: Array) -> Array:
        local = cv2.transform(points.astype(float), self._matrix(frame))
        return cv2.transform(local, cv2.invertAffineTransform(self._matrix(before)))


@dataclass(frozen=True)
class Layers:
    """A backdrop, and cut-outs from the farthest to the nearest: a `World`."""

    layers: list[_Layer]

    def colour(self, frame: int, points: Array) -> Array:
        picture = self.layers[0].colour(frame, points)
        for layer in self.layers[1:]:
            mask = layer.covers(frame, points).view(np.uint8)
            cv2.copyTo(layer.colour(frame, points), mask, picture)
        return picture

    def seen(self, frame: int, points: Array, back: int) -> Seen:
        top, earlier = np.zeros(points.shape[:2]), np.zeros((back, *points.shape))
        for index, layer in enumerate(self.layers):
            top[covered := layer.covers(frame, points)] = index
            for age in range(back):
                earlier[age][covered] = layer.earlier(frame, frame - age - 1, points)[covered]
        return Seen(len(self.layers) - top, top > 0, list(earlier))


def _layer(rng: Generator, plate: Plate, shot: Shot, speed: float) -> _Layer:
    turning = rng.choice([0, 0, 0.7], 2) / shot.target
    path = Path.random(rng, speed * np.r_[0.8, rng.choice([0.05, 0.6]), turning], shot)
    angle = rng.choice([0, rng.normal() * 0.1, rng.uniform(0, 7)])
    return _Layer(plate, plate.spot(rng, shot.target), np.full(2, shot.target / 2), angle, path)


def layers(rng: Generator, backdrop: Plate, plates: list[Plate], shot: Shot) -> Layers:
    """Cut-outs come from `plates` or are of one colour. Those that stand still are like a HUD."""
    stack = [_layer(rng, backdrop, shot, pace(rng, shot) * (rng.random() < 0.75))]
    for _ in range(rng.integers(4)):
        plate = plates[rng.integers(len(plates))] if rng.random() < 0.7 else Plate.painted(rng)
        layer = _layer(rng, plate, shot, pace(rng, shot, 0.4) * (rng.random() < 0.85))
        centre, span = rng.uniform(0.1, 0.9, 2) * shot.target, rng.uniform(0.5, 1.4) * shot.target
        stack.append(replace(layer, centre=centre, mask=_shape(rng), span=span))
    return Layers(stack)
