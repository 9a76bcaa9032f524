"""The cheap side of a pair: a camera, direct light and flat ambient light, varied as games vary."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes import textures
from relume.training.scenes.build import Scene
from relume.training.scenes.mesh import unit
from relume.training.scenes.tracer import Surface, Tracer


@dataclass(frozen=True)
class Camera:
    eye: Array
    forward: Array
    focal: float  # pixels

    def rays(self, width: int, height: int, samples: float = 1) -> Array:
        """Unit directions [height * samples, width * samples, 3]."""
        right = unit(np.cross(self.forward, [0, 1, 0]))
        down = np.cross(self.forward, right)
        y, x = ((np.arange(round(n * samples)) + 0.5) / samples - n / 2 for n in (height, width))
        rays = self.forward * self.focal + y[:, None, None] * down + x[None, :, None] * right
        return unit(rays).astype(np.float32)


def find_camera(rng: Generator, scene: Scene, tracer: Tracer, width: int, height: int) -> Camera:
    """A random camera that is, if one can be found, clear of things and sees more than sky."""
    for _ in range(30):
        eye = scene.ground(rng.uniform(-0.9, 0.9, 3) * scene.radius)
        eye[1] += rng.uniform(0.7, min(scene.ceiling or 4.5, 4.5) - 0.6)
        aim = scene.sights[rng.integers(len(scene.sights))] + rng.normal(size=3) * 0.6
        camera = Camera(eye.astype(np.float32), unit(aim - eye), rng.uniform(200, 600))
        distance = tracer.cast(camera.eye, camera.rays(width, height, 1 / 16), np.array(1e4))[0]
        if np.quantile(np.minimum(distance, 1e3), 0.3) > 2.0 and np.isfinite(distance).mean() > 0.4:
            break
    return camera


@dataclass(frozen=True)
class Shading:
    """A frame in linear light: surface * light + shine, seen through haze. All [H, W, C]."""

    light: Array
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
    cover = np.clip(clouds * rng.uniform(0.2, 0.7) + rng.uniform(-0.5, 0.5), 0, 1)[..., None]
    return (sky + cover * (rng.uniform(0.4, 1.0) - sky)) * brightness, horizon * brightness


def shade(rng: Generator, scene: Scene, tracer: Tracer, surface: Surface) -> Shading:
    night = rng.random() < 0.3
    level = rng.uniform(0.06, 0.35) if night else rng.uniform(0.6, 1.3)
    cast = textures.colour(rng, "bright") if rng.random() < 0.25 else np.array([1.0, 0.96, 0.88])
    key_colour = np.float32(cast / cast.max() * 0.8 + 0.2)

    if scene.ceiling:
        bulb = rng.uniform(-0.7, 0.7, 3) * scene.radius
        bulb[1] = scene.ceiling - 0.7
        offset = np.float32(bulb) - surface.position
        reach = np.linalg.norm(offset, axis=-1)
        toward, strength = unit(offset), 1.5 / (1 + (reach / scene.radius) ** 2 * 2)
    else:
        sun = unit(np.array([rng.normal(), rng.uniform(0.4, 1.8), rng.normal()], np.float32))
        toward, reach = np.broadcast_to(sun, surface.view.shape), np.array(1e3)
        strength = np.ones_like(surface.distance)
    if rng.random() < 0.5:
        strength = strength * np.isinf(tracer.cast(surface.position, toward, reach)[0])

    ambient = np.float32(rng.uniform(0.15, 0.55) if rng.random() < 0.8 else rng.uniform(0.7, 0.95))
    key = (strength * (1 - ambient) * 1.5 * level)[..., None] * key_colour
    light = key * np.maximum((surface.normal * toward).sum(-1, keepdims=True), 0)
    light += ambient * level * (1 + rng.uniform(0, 0.3) * surface.normal[..., 1:2])
    power = rng.choice([0, 0.5, 1.5])
    for position, colour in scene.lamps if power else []:
        offset = np.float32(position) - surface.position
        squared = np.einsum("yxc,yxc->yx", offset, offset)
        facing = np.maximum(np.einsum("yxc,yxc->yx", offset, surface.normal), 0)
        light += (power * facing / (squared + 0.7) ** 1.5)[..., None] * np.float32(colour)

    mirror = np.maximum((surface.normal * unit(toward - surface.view)).sum(-1), 0)
    shine = key * (surface.gloss * mirror ** rng.uniform(15, 80) * rng.choice([0, 0.5]))[..., None]
    sky, fog = _sky(rng, surface.view, min(level, 1.0))
    clarity = (surface.hit * np.exp(-surface.distance * rng.choice([0.0002, 0.001, 0.006])))[
        ..., None
    ]
    haze = np.where(surface.hit[..., None], fog * 0.7, sky) * (1 - clarity)
    return Shading(*(part.astype(np.float32) for part in (light, shine, clarity, haze)))
