"""The cheap side of a pair: direct light and flat ambient light, varied as games vary."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes import textures
from relume.training.scenes.build import Scene
from relume.training.scenes.mesh import unit, waves
from relume.training.scenes.tracer import Surface, Tracer


@dataclass(frozen=True)
class Lights:
    """A key light, which is a bulb indoors and the sun outdoors; lamps; and ambient light."""

    position: Array
    falloff: float  # per square metre
    size: float  # the key light's radius in metres. Games draw it as a point
    colour: Array
    ambient: float
    lamps: list[tuple[Array, Array]]  # position, colour
    level: float  # of day or night

    def key(self, points: Array, jitter: Array | float = 0.0) -> tuple[Array, Array, Array]:
        """Direction, distance and strength of the key light. `jitter` picks a point of it."""
        offset = self.position + np.float32(self.size) * jitter - points
        reach = np.sqrt(np.einsum("...c,...c->...", offset, offset))
        return offset / reach[..., None], reach, 1 / (1 + np.float32(self.falloff) * reach**2)

    def from_lamps(self, points: Array, normals: Array) -> Array:
        light = np.zeros_like(points)
        for position, colour in self.lamps:
            offset = position - points
            squared = np.einsum("yxc,yxc->yx", offset, offset)
            facing = np.maximum(np.einsum("yxc,yxc->yx", offset, normals), 0)
            light += (facing / (squared + 0.7) ** 1.5)[..., None] * colour
        return light


def choose_lights(rng: Generator, scene: Scene) -> Lights:
    level = rng.uniform(0.06, 0.35) if rng.random() < 0.35 else rng.uniform(0.6, 1.3)
    cast = textures.colour(rng, "bright") if rng.random() < 0.25 else np.array([1.0, 0.96, 0.88])
    ambient = rng.uniform(0.15, 0.55) if rng.random() < 0.8 else rng.uniform(0.7, 0.95)
    colour = (cast / cast.max() * 0.8 + 0.2) * (1 - ambient) * 1.5 * level
    if scene.ceiling:
        position = rng.uniform(-0.7, 0.7, 3) * scene.radius
        position[1] = scene.ceiling - 0.7
        falloff, size, colour = 2 / scene.radius**2, 0.3, colour * 1.5
    else:
        position = 1000 * unit(np.array([rng.normal(), rng.uniform(0.4, 1.8), rng.normal()]))
        falloff, size = 0.0, 50.0
    power = rng.choice([0, 0.5, 1.5])
    lamps = [(at.astype(np.float32), (hue * power).astype(np.float32)) for at, hue in scene.lamps]
    key = position.astype(np.float32), falloff, size, colour.astype(np.float32)
    return Lights(*key, ambient * level, lamps if power else [], level)


@dataclass(frozen=True)
class Shading:
    """A frame in linear light: surface * (key * shadow + fill) + shine, seen through haze.

    All are [H, W, C].
    """

    key: Array
    shadow: Array | None  # None in a game that draws none
    fill: Array
    patches: Array  # a light map's broad light and dark, which key and fill include
    shine: Array
    clarity: Array  # 1 for a clear view of the surface, 0 for sky
    haze: Array


def _sky(rng: Generator, view: Array, brightness: float) -> tuple[Array, Array]:
    """The sky's colour along each ray, and at the horizon."""
    zenith, horizon = np.array([0.12, 0.3, 0.75]), np.array([0.6, 0.7, 0.85])
    if rng.random() < 0.4:
        zenith, horizon = textures.colour(rng) ** 2.2, textures.colour(rng) ** 1.5
    up = np.abs(view[..., 1:2])
    sky = zenith + (horizon - zenith) * np.exp(-up * rng.uniform(2, 7))
    x, y = cv2.split((view[..., ::2] / (up + 0.25) * rng.uniform(40, 120)).astype(np.float32))
    pattern = textures.noise(rng, rng.uniform(1.5, 2.0))
    clouds = cv2.remap(pattern, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP)
    cover = np.clip(clouds * rng.uniform(0.2, 0.7) + rng.uniform(-0.5, 0.7), 0, 1)[..., None]
    glare = rng.choice([1, 1, 1.8])  # a white sky is no lamp
    return (sky + cover * (rng.uniform(0.4, 1.0) - sky)) * brightness * glare, horizon * brightness


def shade(rng: Generator, lights: Lights, tracer: Tracer, surface: Surface) -> Shading:
    """The same state of `rng` gives the same style, whatever the view."""
    toward, reach, strength = lights.key(surface.position)
    shadow = None
    if rng.random() < 0.55:
        shadow = np.isinf(tracer.cast(surface.position, toward, reach)[0])[..., None]
    patches = np.exp(waves(rng, surface.position, 9.0, 2) * rng.choice([0, 0.2, 0.5]))[..., None]
    beam = strength[..., None] * lights.colour * patches
    key = beam * np.maximum((surface.normal * toward).sum(-1, keepdims=True), 0)
    fill = lights.ambient * patches * (1 + rng.uniform(0, 0.3) * surface.normal[..., 1:2])
    fill = fill + lights.from_lamps(surface.position, surface.normal)

    mirror = np.maximum((surface.normal * unit(toward - surface.view)).sum(-1), 0)
    shine = beam * (surface.gloss * mirror ** rng.uniform(15, 80) * rng.choice([0, 0.5]))[..., None]
    sky, fog = _sky(rng, surface.view, min(lights.level, 1.0))
    clarity = surface.hit * np.exp(-surface.distance * rng.choice([0.0002, 0.001, 0.006]))
    haze = np.where(surface.hit[..., None], fog * 0.7, sky) * (1 - clarity[..., None])
    shine = shine if shadow is None else shine * shadow
    parts = (part.astype(np.float32) for part in (fill, patches, shine, clarity[..., None], haze))
    return Shading(key.astype(np.float32), shadow, *parts)
