"""Procedural repeating textures: masonry, planks, panels, cobbles, rock and soil."""

import colorsys

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import Array

SIZE = 256


def noise(rng: Generator, slope: float = 1.0, stretch: float = 1.0, size: int = SIZE) -> Array:
    """Repeating noise of unit variance, whose amplitude falls as frequency ** -slope."""
    fy, fx = np.fft.fftfreq(size, 1 / size)[:, None], np.fft.rfftfreq(size, 1 / size)[None]
    spectrum = np.fft.rfft2(rng.normal(size=(size, size)))
    field = np.fft.irfft2(spectrum * (4 + (fx * stretch) ** 2 + fy**2) ** (-slope / 2))
    return ((field - field.mean()) / field.std()).astype(np.float32)


def colour(rng: Generator, kind: str = "any") -> Array:
    """A random sRGB colour: "earth", "plant", "bright" or "any"."""
    if kind == "any":
        kind = str(rng.choice(["earth", "grey", "bright"], p=[0.45, 0.3, 0.25]))
    ranges = {
        "earth": ((0.02, 0.14), (0.1, 0.7), (0.3, 0.85)),
        "plant": ((0.16, 0.42), (0.4, 0.9), (0.25, 0.7)),
        "grey": ((0.0, 1.0), (0.0, 0.18), (0.25, 0.85)),
        "bright": ((0.0, 1.0), (0.3, 1.0), (0.4, 0.95)),
    }[kind]
    return np.array(colorsys.hsv_to_rgb(*(rng.uniform(*span) for span in ranges)), np.float32)


def _courses(rng: Generator, y: Array, x: Array) -> tuple[Array, Array]:
    """Bricks, tiles or planks: each texel's cell number, and its distance to a joint."""
    rows = int(rng.choice([2, 4, 4, 6, 8, 8, 12]))
    columns = max(1, rows // int(rng.choice([1, 2, 2, 3, 8])))
    row, down = np.divmod(y * rows / SIZE, 1)
    row = row.astype(int) % rows
    offsets = (np.zeros(rows), np.arange(rows) % 2 / 2, rng.random(rows))[rng.integers(3)]
    column, across = np.divmod(x * columns / SIZE + offsets[row], 1)
    distance = np.minimum(
        np.minimum(down, 1 - down) / rows, np.minimum(across, 1 - across) / columns
    )
    return row * columns + column.astype(int) % columns, distance * SIZE


def _cobbles(rng: Generator, y: Array, x: Array) -> tuple[Array, Array]:
    count = int(rng.integers(3, 14))
    centres = rng.uniform(0.1, 0.9, (count, count, 2))
    y, x = y * count / SIZE, x * count / SIZE
    cells, distances = [], []
    for dy, dx in np.ndindex(3, 3):
        row, column = np.floor(y).astype(int) + dy - 1, np.floor(x).astype(int) + dx - 1
        centre = centres[row % count, column % count]
        cells.append(row % count * count + column % count)
        distances.append(np.hypot(row + centre[..., 0] - y, column + centre[..., 1] - x))
    nearest = np.sort(distances, axis=0)
    cell = np.take_along_axis(np.array(cells), np.argmin(distances, axis=0)[None], 0)[0]
    return cell, (nearest[1] - nearest[0]) * SIZE / count / 2


def _panels(rng: Generator) -> Array:
    """Log brightness of machined plates with seams, vents and rivets."""
    plates = np.full((SIZE, SIZE), 128, np.uint8)
    for _ in range(rng.integers(5, 22)):
        x, y, w, h = (int(v) * 16 for v in (*rng.integers(-1, 14, 2), *rng.integers(1, 10, 2)))
        cv2.rectangle(plates, (x, y, w, h), int(rng.integers(100, 156)), -1)
        cv2.rectangle(plates, (x, y, w, h), int(rng.integers(30, 90)), int(rng.integers(1, 4)))
        for along in range(x + 7, x + w - 4, int(rng.choice([8, 16, 200]))):
            if h <= 48:
                cv2.line(plates, (along, y + 6), (along, y + h - 6), 50, 2)
            else:
                cv2.circle(plates, (along, y + 8), 2, 180, -1, cv2.LINE_AA)
    return (plates.astype(np.float32) - 128) / 110


def _jointed(rng: Generator) -> Array:
    """Log brightness [H, W, 3] of stones set in mortar."""
    wobble = rng.choice([0, 0, 0.6, 1.5])
    y, x = (axis + 0.5 + wobble * noise(rng, 1.7) for axis in np.indices((SIZE, SIZE)))
    cell, distance = (_courses if rng.random() < 0.68 else _cobbles)(rng, y, x)
    stones = rng.normal(size=(256, 1)) + 0.2 * rng.normal(size=(256, 3))
    joint = np.clip((rng.uniform(0.8, 3.0) - distance) / rng.uniform(0.7, 2.5) + 0.3, 0, 1)[
        ..., None
    ]
    rounding = rng.uniform(0, 0.25) * np.exp(-distance / 5)[..., None]
    mortar = rng.uniform(-0.9, -0.2) if rng.random() < 0.85 else rng.uniform(0.1, 0.4)
    return (rng.uniform(0.02, 0.16) * stones[cell] - rounding) * (1 - joint) + mortar * joint


def surface(
    rng: Generator, photographs: list[Array], *, natural: bool = False, kind: str = "any"
) -> Array:
    """A texture [256, 256, 3] uint8. One of `photographs` may lend it its grain."""
    stretch = 1.0 if natural else float(rng.choice([1, 1, 1, 8]))
    grain = noise(rng, rng.uniform(0.6, 1.5), stretch) * rng.uniform(0.02, 0.13)
    if photographs and rng.random() < 0.45:
        grey = np.log(photographs[rng.integers(len(photographs))].mean(-1) + 20)
        grain = 0.5 * grain + (grey - grey.mean()) * min(1.5, 0.16 / (grey.std() + 1e-3))
    shade = np.repeat(grain[..., None], 3, -1)
    pattern = rng.random()
    if natural or pattern < 0.12:
        cracks = np.exp(-np.abs(noise(rng, 1.8)) * rng.uniform(5, 20)) * rng.choice([0, 0, 0.4])
        specks = np.maximum(np.abs(noise(rng, 0.7)) - 1.5, 0) * rng.uniform(-0.3, 0.3)
        shade += (specks - cracks)[..., None]
    elif pattern < 0.78:
        shade += _jointed(rng)
    elif pattern < 0.94:
        shade += _panels(rng)[..., None]
    else:
        y, x = np.indices((SIZE, SIZE)) // int(rng.choice([32, 64, 128]))
        shade = shade * 0.3 + ((x + y * rng.integers(2)) % 2)[..., None] * rng.normal(-0.2, 0.1, 3)
    if rng.random() < 0.35:  # artists paint light into their textures
        shade += rng.uniform(0.2, 0.7) * (np.roll(shade, 1, 0) - np.roll(shade, -1, 0))
    stain = np.clip(noise(rng, 1.4) - rng.uniform(0, 2), 0, 1)[..., None] * rng.uniform(0, 0.6)
    base = colour(rng, kind) * (1 - stain) + colour(rng, "earth") * 0.7 * stain
    texels = np.clip(base * np.exp(shade) * 255, 0, 255).astype(np.uint8)
    return np.ascontiguousarray(texels.swapaxes(0, 1)) if rng.random() < 0.15 else texels
