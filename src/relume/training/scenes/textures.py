"""Tiling textures of 256x256 RGBA, with a gamma of 2. Alpha is height, or coverage in a cut-out."""

import io
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from PIL import Image

from relume.arrays import Array

SIDE = 256
TEXELS = (4 * SIDE * SIDE - 1) // 3  # with all mip levels
Range = tuple[float, float]
_Y, _X = np.indices((SIDE, SIDE), np.float32) / SIDE
_FY, _FX = np.fft.fftfreq(SIDE, 1 / SIDE)[:, None], np.fft.rfftfreq(SIDE, 1 / SIDE)


class Texture(NamedTuple):
    kind: str
    rgb: ArrayLike
    alpha: ArrayLike
    gloss: float = 0.0
    bump: float = 0.0

    def texels(self) -> Array:
        """[TEXELS] RGBA8 as uint32: the mip levels, from the largest."""
        level = np.empty((SIDE, SIDE, 4), np.float32)
        level[..., :3], level[..., 3] = self.rgb, self.alpha
        levels = [level.clip(0, 1)]
        while (side := len(levels[-1]) // 2) > 0:
            levels.append(cv2.resize(levels[-1], (side, side), interpolation=cv2.INTER_AREA))
        rows = np.concatenate([level.reshape(-1, 4) for level in levels])
        return (rows * 255 + 0.5).astype(np.uint8).view(np.uint32)[:, 0]


def noise(rng: Generator, slope: float = 1.3, lowest: float = 2.0, stretch: float = 1.0) -> Array:
    """Tiling noise of unit deviation, whose amplitude is frequency^-slope above `lowest`."""
    amplitude = ((_FX * stretch) ** 2 + _FY**2 + lowest**2) ** (-slope / 2)
    amplitude[0, 0] = 0
    field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((SIDE, SIDE))) * amplitude)
    return (field / field.std()).astype(np.float32)


def colour(
    rng: Generator, hue: Range = (0, 1), saturation: Range = (0, 0.6), value: Range = (0.3, 0.9)
) -> Array:
    hsv = rng.uniform(*hue) % 1 * 360, rng.uniform(*saturation), rng.uniform(*value)
    return cv2.cvtColor(np.array([[hsv]], np.float32), cv2.COLOR_HSV2RGB)[0, 0]


def _blur(field: Array, sigma: float) -> Array:
    """A Gaussian that wraps round."""
    response = np.exp(-2 * (np.pi * sigma / SIDE) ** 2 * (_FX**2 + _FY**2))
    return np.fft.irfft2(np.fft.rfft2(field) * response)


def _stone(rng: Generator) -> Array:
    if rng.random() < 0.7:
        return colour(rng, (0.01, 0.14), (0.05, 0.6))
    return colour(rng, saturation=(0, 0.3))


def _mix(a: Array, b: Array, share: Array) -> Array:
    return a + (b - a) * np.clip(share.astype(np.float32), 0, 1)[..., None]


def _vary(rgb: Array, change: Array) -> Array:
    return rgb * (1 + change)[..., None]


def _weathered(rng: Generator, kind: str, rgb: Array, height: Array, gloss: float) -> Texture:
    """As an artist would paint it: with some of its own shading, grime and grain."""
    emboss = np.roll(height, (-1, -1), (0, 1)) - np.roll(height, (1, 1), (0, 1))
    shading = emboss * rng.uniform(0, 0.8) + (height - _blur(height, 4)) * rng.uniform(0.1, 0.7)
    grain = noise(rng, 0.9) * rng.uniform(0, 0.11)
    grime = noise(rng, 1.6, 3, rng.choice([1, 0.2])) * rng.uniform(0, 0.07)
    return Texture(kind, _vary(_vary(rgb, shading), grain + grime), height, gloss, 1.0)


def _voronoi(rng: Generator, count: int, squash: float) -> tuple[Array, Array]:
    """Each texel's cell, and its distance to the cell's edge."""
    points = rng.random((count, 2)).astype(np.float32)
    x, y = _X + noise(rng, 1.7, 4) * 0.006, _Y + noise(rng, 1.7, 4) * 0.006
    nearest, second = np.full((2, SIDE, SIDE), np.inf, np.float32)
    cell = np.zeros((SIDE, SIDE), int)
    for number, point in enumerate(points):
        dx, dy = x - point[0], y - point[1]
        squared = (dx - np.rint(dx)) ** 2 + ((dy - np.rint(dy)) * squash) ** 2
        cell[squared < nearest] = number
        second = np.minimum(second, np.maximum(nearest, squared))
        nearest = np.minimum(nearest, squared)
    return cell, (np.sqrt(second) - np.sqrt(nearest)) * SIDE


def _courses(
    rng: Generator, rows: int, columns: int, stagger: float = 0.0, wobble: float = 0.0
) -> tuple[Array, Array]:
    """Rows of bricks: each texel's brick, and its distance to the brick's edge."""
    y = (_Y + noise(rng, 1.4, 6) * wobble) * rows
    row = np.floor(y) % rows
    x = (_X + noise(rng, 1.4, 6) * wobble) * columns + row * stagger
    edge = np.minimum((0.5 - abs(x % 1 - 0.5)) / columns, (0.5 - abs(y % 1 - 0.5)) / rows)
    return (row * columns + np.floor(x) % columns).astype(int), edge * SIDE


def _masonry(rng: Generator) -> Texture:
    style, rows = int(rng.integers(3)), rng.choice([2, 4, 4, 6, 8, 12])
    if style == 0:
        brick, edge = _voronoi(rng, int(rng.integers(8, 60)), rng.uniform(1, 1.8))
    else:
        stagger = 0.5 if style == 2 else 0.0
        brick, edge = _courses(rng, rows, rows // style, stagger, rng.uniform(0, 0.004))
    inside = edge - rng.uniform(0.3, 2.5)
    variation, base = rng.standard_normal((brick.max() + 1, 4))[brick], _stone(rng)
    face = base * (1 + variation[..., :1] * rng.uniform(0, 0.16) + variation[..., 1:] * 0.02)
    bevel = np.clip(inside / rng.uniform(1.5, 8), 0, 1) ** 0.6
    height = 0.15 + bevel * (0.62 + 0.07 * variation[..., 0])
    height += noise(rng, 1.3, 5) * rng.uniform(0.01, 0.06)
    mortar = base * rng.uniform(0.3, 0.9) + rng.choice([0, 0, 0.2])
    return _weathered(rng, "wall", _mix(mortar, face, inside + 0.5), height, 0.3)


def _tiles(rng: Generator) -> Texture:
    count = rng.choice([2, 2, 4, 8])
    tile, edge = _courses(rng, count, count)
    first, second = (_stone(rng) if rng.random() < 0.5 else colour(rng) for _ in range(2))
    rgb = _mix(first, second if rng.random() < 0.5 else first * 0.92, (tile // count + tile) % 2)
    veined = _vary(rgb, -rng.uniform(0, 0.3) * np.exp(-abs(noise(rng, 2)) * 6))
    inside = edge - rng.uniform(0, 1.5)
    height = 0.4 + 0.3 * np.clip(inside / 2, 0, 1)
    return Texture("floor", _mix(first * 0.45, veined, inside + 0.6), height, 0.95, 0.7)


def _planks(rng: Generator) -> Texture:
    plank, edge = _courses(rng, rng.choice([4, 6, 8]), 1, 0.37)
    grain, base = noise(rng, 1.0, 4, 14), colour(rng, (0.04, 0.11), (0.25, 0.7), (0.3, 0.8))
    rgb = _vary(base, 0.09 * (grain + rng.standard_normal(64)[plank]))
    rgb, height = _mix(rgb * 0.4, rgb, edge - 0.3), 0.25 + 0.45 * np.clip(edge / 2, 0, 1)
    height += 0.025 * grain
    if rng.random() < 0.5:
        rgb, height = rgb.transpose(1, 0, 2), height.T
    return _weathered(rng, "wood", rgb, height, 0.6)


def _panels(rng: Generator) -> Texture:
    base = colour(rng, saturation=(0, 0.35), value=(0.2, 0.7))
    accent = colour(rng, saturation=(0.4, 1), value=(0.4, 0.75))
    rgb, height = np.tile(base * 0.4, (SIDE, SIDE, 1)), np.full((SIDE, SIDE), 0.2, np.float32)

    def panel(left: int, top: int, right: int, bottom: int) -> None:
        area, style = np.s_[top + 1 : bottom - 1, left + 1 : right - 1], rng.random()
        rgb[area] = (accent if style < 0.12 else base) * rng.uniform(0.8, 1.1)
        height[area] = rng.uniform(0.45, 0.75)
        if style > 0.8:  # a vent
            slats = np.s_[top + 6 : bottom - 6, left + 6 : right - 6]
            wave = np.sin(_Y[slats] * 200) - 1
            rgb[slats] = _vary(rgb[slats], 0.3 * wave)
            height[slats] += 0.15 * wave
        elif style > 0.5:
            for rivet in ((x, y) for y in (top + 6, bottom - 7) for x in (left + 6, right - 7)):
                cv2.circle(height, rivet, 2, 0.95, -1)
                cv2.circle(rgb, rivet, 2, (base * 1.2).tolist(), -1)
        elif style > 0.42:  # a strip of light
            middle = (top + bottom) // 2
            rgb[middle - 2 : middle + 3, left + 6 : right - 6] = accent / accent.max()

    def split(left: int, top: int, right: int, bottom: int, depth: int) -> None:
        longest = max(right - left, bottom - top)
        if not (depth and longest > 40 and rng.random() < 0.85):
            return panel(left, top, right, bottom)
        cut = int(longest * rng.choice([0.25, 0.5, 0.5, 0.75]))
        if right - left > bottom - top:
            split(left, top, left + cut, bottom, depth - 1)
            split(left + cut, top, right, bottom, depth - 1)
        else:
            split(left, top, right, top + cut, depth - 1)
            split(left, top + cut, right, bottom, depth - 1)

    split(0, 0, SIDE, SIDE, int(rng.integers(2, 6)))
    return _weathered(rng, "metal", rgb, _blur(height, 0.8), 0.75)


def _rock(rng: Generator) -> Texture:
    height = 0.8 - 0.2 * abs(noise(rng, 1.9, 3, rng.choice([1, 1, 4]))) + 0.07 * noise(rng, 1.3, 5)
    if rng.random() < 0.5:  # cracks
        height -= 0.25 * np.exp(-_voronoi(rng, int(rng.integers(6, 30)), 1.6)[1] / 3)
    base = _stone(rng)
    rgb = _mix(base, (base + _stone(rng)) / 2, 0.5 + 0.5 * noise(rng, 1.5))
    return _weathered(rng, "rock", _vary(rgb, 0.6 * height - 0.4), height, 0.0)


def _soil(rng: Generator) -> Texture:
    style, green = rng.integers(5), colour(rng, (0.15, 0.33), (0.4, 0.85), (0.25, 0.65))
    mud, gravel, grit = _stone(rng) * 0.7, _stone(rng), _stone(rng)
    sand = colour(rng, (0.08, 0.13), (0.2, 0.5), (0.7, 0.95))
    snow = colour(rng, (0.55, 0.65), (0, 0.12), (0.85, 1))
    first, second, roughness = (
        (green, green * (1.15, 1, 0.7), 0.14),
        (green, mud, 0.12),
        (gravel, grit, 0.08),
        (sand, sand, 0.035),
        (snow, snow, 0.015),
    )[style]
    grain = roughness * noise(rng, rng.uniform(0.4, 1), 8)
    rgb = _mix(first, second, 0.4 + 0.4 * noise(rng, 1.3, 3))
    return Texture("soil", _vary(rgb, rng.uniform(0.4, 1.2) * grain), 0.5 + 0.55 * grain, 0.0, 0.8)


def _road(rng: Generator) -> Texture:
    grain, base = noise(rng, 0.5, 8), colour(rng, saturation=(0, 0.1), value=(0.2, 0.55))
    asphalt = _vary(base, 0.06 * grain + 0.05 * noise(rng, 1.4, 2, 0.2))
    sidelines = (abs(abs(_X - 0.5) - 0.45) < 0.012) & (rng.random() < 0.6)
    dashes = (abs(_X - 0.5) < 0.012) & (_Y < 0.5) & (rng.random() < 0.6)
    rgb = _mix(asphalt, np.array([0.85, 0.82, rng.choice([0.2, 0.8])]), sidelines | dashes)
    return Texture("road", rgb, 0.5 + 0.02 * grain, 0.55, 0.6)


def _plaster(rng: Generator) -> Texture:
    grain = noise(rng, rng.uniform(0.8, 1.5), 3)
    base = colour(rng, saturation=(0, 0.45), value=(0.45, 0.95))
    return Texture("plain", _vary(base, rng.uniform(0, 0.05) * grain), 0.5, 0.3)


def _water(rng: Generator) -> Texture:
    waves, base = noise(rng, 1.9, 5, 2), colour(rng, (0.42, 0.63), (0.35, 0.85), (0.3, 0.8))
    rgb = _vary(base, 0.07 * waves + 0.2 * np.exp(-abs(waves) * 5))
    return Texture("water", rgb, 0.5 + 0.05 * waves, 1.0, 0.6)


def _lava(rng: Generator) -> Texture:
    hue, saturation = ((0.02, 0.12), (0.8, 1)) if rng.random() < 0.7 else ((0.2, 0.9), (0.6, 1))
    hot = colour(rng, hue, saturation, (0.95, 1))
    heat = np.exp(-abs(noise(rng, 1.5, 4)) * rng.uniform(0.2, 1.8))
    rgb = _mix(hot**3 * rng.uniform(0.3, 0.8), hot, heat)
    return Texture("lava", rgb + rng.uniform(0, 0.3) * heat[..., None] ** 4, 0.5)


def _facade(rng: Generator) -> Texture:
    count, wall = rng.choice([2, 3, 4]), _stone(rng)
    x = abs(_X * count % 1 - 0.5) / rng.uniform(0.18, 0.44)
    y = abs(_Y * count % 1 - 0.5) / rng.uniform(0.22, 0.38)
    frame, window = np.maximum(x, y) < 1.15, np.maximum(x, y) < 1
    lit = rng.random((4, 4)) < rng.choice([0, 0, 0.4])
    lit = lit[(_Y * count).astype(int), (_X * count).astype(int)]
    glass = _vary(colour(rng, (0.5, 0.65), (0.1, 0.5), (0.1, 0.4)), 0.2 * noise(rng, 2))
    glass = _mix(glass, np.array([1, 0.88, 0.55]), lit)
    rgb = _mix(_mix(wall * 0.8, _stone(rng), frame), glass, window & (x > 0.06))
    return _weathered(rng, "facade", rgb, _blur(0.6 + 0.15 * frame - 0.5 * window, 0.8), 0.3)


def _pattern(rng: Generator) -> Texture:
    """Flat paint: dark in it is not shadow."""
    count = rng.choice([2, 4, 8])
    x, y = _X * count, _Y * count
    stripes, checks = (x + y) % 1 < 0.5, (x // 1 + y // 1) % 2
    blobs, dots = noise(rng, 2.2, 3) > 0.3, np.hypot(x % 1 - 0.5, y % 1 - 0.5) < 0.3
    mask = (stripes, checks, blobs, dots)[rng.integers(4)]
    first, second = colour(rng, saturation=(0, 1), value=(0.1, 1)), colour(rng, saturation=(0, 1))
    return Texture("plain", _mix(first, second, mask), 0.5, 0.5)


class _Foliage:
    """A clear canvas, and inks near one colour of leaf."""

    def __init__(self, rng: Generator) -> None:
        if rng.random() < 0.85:
            self._base = colour(rng, (0.17, 0.38), (0.4, 0.9), (0.25, 0.7))
        else:  # autumn, or blossom
            self._base = colour(rng, (-0.1, 0.15), (0.3, 0.9), (0.5, 0.9))
        self._rng, self.canvas = rng, np.zeros((SIDE, SIDE, 4), np.float32)
        self.canvas[..., :3] = self._base * 0.8

    def ink(self) -> list[float]:
        rgb = self._base * self._rng.uniform(0.65, 1.3) * (1 + 0.07 * self._rng.standard_normal(3))
        return [*rgb.tolist(), 1.0]

    def texture(self, kind: str) -> Texture:
        return Texture(kind, self.canvas[..., :3], self.canvas[..., 3])


def _leaves(rng: Generator) -> Texture:
    foliage, size = _Foliage(rng), rng.uniform(4, 20)
    for _ in range(int(rng.uniform(9000, 22000) / size**2)):
        angle, radius = rng.uniform(0, 6.28), (124 - size) * rng.random() ** 0.6
        centre = int(128 + radius * np.cos(angle)), int(128 + radius * np.sin(angle))
        axes = int(size), int(size / 2)
        cv2.ellipse(foliage.canvas, centre, axes, rng.uniform(0, 180), 0, 360, foliage.ink(), -1)
    return foliage.texture("leaves")


def _grass(rng: Generator) -> Texture:
    foliage = _Foliage(rng)
    for _ in range(rng.integers(25, 130)):
        x, top, lean = rng.uniform(40, 216), rng.uniform(5, 170), rng.normal(0, 20)
        half, bend, middle = rng.uniform(1.5, 5), x + lean * 0.4, (255 + top) / 2
        blade = [(x - half, 255), (x + half, 255), (bend + half * 0.7, middle)]
        blade += [(x + lean, top), (bend - half * 0.7, middle)]
        cv2.fillPoly(foliage.canvas, [np.array(blade, np.int32)], foliage.ink())
    return foliage.texture("grass")


def _frond(rng: Generator) -> Texture:
    foliage = _Foliage(rng)
    for y in range(8, 250, rng.integers(3, 9)):
        for side in (-1, 1):
            reach = 120 * np.sin(np.pi * (y / 256) ** 0.7 * 0.9) * rng.uniform(0.7, 1)
            tip = int(128 + side * reach), max(y - 30, 0)
            cv2.line(foliage.canvas, (128, y), tip, foliage.ink(), int(rng.integers(2, 6)))
    return foliage.texture("frond")


def _fence(rng: Generator) -> Texture:
    count, width = rng.choice([4, 8]), rng.uniform(0.1, 0.3)
    a, b = (_X + _Y, _X - _Y) if rng.random() < 0.4 else (_X, _Y / 2)
    bars = (a * count % 1 < width) | (b * count % 1 < width)
    return Texture("fence", _vary(_stone(rng), 0.1 * noise(rng)), bars)


def _cloud(rng: Generator) -> Texture:
    return Texture("cloud", 1.0, 0.5 + 0.14 * noise(rng, rng.uniform(1.5, 2), 3))


def from_image(kind: str, data: bytes) -> Texture:
    """Of one of the pack's images. Its height is guessed from its brightness."""
    image = Image.open(io.BytesIO(data), formats=("JPEG", "WEBP")).convert("RGBA")
    rgba = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32) / 255
    rgb = rgba[..., :3]
    if kind == "sprite":
        return Texture(kind, rgb, rgba[..., 3])
    brightness = np.log(rgb.mean(-1) + 0.08)
    height = 0.5 + 0.4 * (_blur(brightness, 1.2) - _blur(brightness, 16))
    if kind in ("wall", "floor"):  # Freedoom's are dark
        rgb = rgb * 0.4 / np.clip(rgb.mean(), 0.22, 0.4)
    gloss = {"floor": 0.6, "photo": 0.45}.get(kind, 0.35)
    return Texture(kind, rgb, height, gloss, 0.0 if kind == "skin" else 0.7)


PROCEDURAL: dict[Callable[[Generator], Texture], int] = {
    _masonry: 330,
    _tiles: 110,
    _planks: 90,
    _panels: 200,
    _rock: 170,
    _soil: 220,
    _road: 50,
    _plaster: 70,
    _water: 30,
    _lava: 30,
    _facade: 80,
    _pattern: 70,
    _leaves: 70,
    _grass: 50,
    _frond: 40,
    _fence: 20,
    _cloud: 12,
}
"""How many of each the whole library has."""
