"""Traced light: occlusion and soft shadows for the targets, and whole paths for evaluation."""

from collections.abc import Iterator

import cv2
import numpy as np
import pyoidn
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes.game import Lights
from relume.training.scenes.mesh import unit
from relume.training.scenes.tracer import Surface, Tracer

_RAYS = 8  # per pixel
_NEAR, _FAR = 28.0, 100.0  # reach of occlusion, in pixels at the depth of the surface
_BOUNCES = 3


def shrink(picture: Array, samples: int) -> Array:
    """Average each pixel's samples x samples values."""
    height, width = picture.shape[0] // samples, picture.shape[1] // samples
    small = cv2.resize(picture.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    return small.reshape(height, width, -1)


def _spheres(rng: Generator, shape: tuple[int, ...], count: int) -> Iterator[Array]:
    """`count` well-spread points of the unit sphere for each pixel.

    One added to a normal gives a cosine-weighted direction.
    """
    jitter = rng.random((2, *shape), np.float32)
    for ray in range(count):
        y = 2 * (ray + jitter[0]) / count - 1
        angle, ring = 2 * np.pi * (jitter[1] + ray * 0.618), np.sqrt(np.maximum(1 - y * y, 0))
        yield np.stack([ring * np.cos(angle), y, ring * np.sin(angle)], -1)


def _denoise(light: Array, surface: Surface, samples: int, *, hdr: bool) -> Array:
    """Light alone is denoised, so that textures stay sharp."""
    noisy, normal = shrink(light, samples), shrink(surface.normal, samples)
    return pyoidn.denoise(noisy, np.ones_like(noisy), normal, hdr=hdr, quality="fast")


def contact(rng: Generator, tracer: Tracer, surface: Surface, focal: float, samples: int) -> Array:
    """The share of light that nearby things let through or bounce back, in their colour."""
    metres_per_pixel = surface.distance / np.float32(focal)
    count, total = _RAYS // samples**2, np.zeros_like(surface.albedo)
    for sphere in _spheres(rng, surface.hit.shape, count):
        direction = unit(surface.plane * 1.01 + sphere)
        distance, face, _ = tracer.cast(surface.position, direction, metres_per_pixel * _FAR)
        pixels = np.minimum(distance / metres_per_pixel, _FAR)
        weight = 0.5 * np.maximum(1 - (pixels / _NEAR) ** 2, 0) + 0.5 * (1 - (pixels / _FAR) ** 2)
        total += 1 - (weight * surface.hit)[..., None] * (1 - 0.7 * tracer.face_albedo[face])
    return np.clip(_denoise(total / count, surface, samples, hdr=False), 0, 1)


def soft_shadow(
    rng: Generator, tracer: Tracer, surface: Surface, lights: Lights, samples: int, focal: float
) -> Array:
    """The share of the key light that each sample sees, [H, W, 1].

    With a `focal` length, shadows fade with the caster's distance in pixels. With 0 they do not.
    """
    count, seen = _RAYS // samples**2, np.zeros(surface.hit.shape, np.float32)
    for sphere in _spheres(rng, surface.hit.shape, count):
        toward, reach, _ = lights.key(surface.position, sphere)
        distance = np.minimum(tracer.cast(surface.position, toward, reach)[0], 1e6)
        far = np.minimum(distance * focal / surface.distance / _FAR, 1)
        seen += np.where(distance < 1e6, far**2, 1)
    return seen[..., None] / count


def paths(
    rng: Generator, tracer: Tracer, surface: Surface, lights: Lights, samples: int, per_pixel: int
) -> Array:
    """All diffuse light that reaches each pixel, with the ambient light as a sky."""
    shape, count = surface.hit.shape, per_pixel // samples**2
    total = np.zeros_like(surface.albedo)
    for sphere in _spheres(rng, shape, count):
        position, normal, plane = surface.position, surface.normal, surface.plane
        carried = np.ones_like(total)
        for _ in range(_BOUNCES):
            toward, reach, strength = lights.key(position, next(_spheres(rng, shape, 1)))
            strength *= np.isinf(tracer.cast(position, toward, reach)[0])
            strength *= np.maximum((normal * toward).sum(-1), 0)
            total += carried * (strength[..., None] * lights.colour)
            total += carried * lights.from_lamps(position, normal)
            direction = unit(plane * 1.01 + sphere)
            distance, face, _ = tracer.cast(position, direction, np.array(1e4))
            hit = np.isfinite(distance)[..., None]
            total += carried * ~hit * lights.ambient
            carried *= hit * tracer.face_albedo[face]
            normal = plane = tracer.plane(face, direction)
            position = position + direction * np.where(hit, distance[..., None], 0) + plane * 2e-3
            sphere = next(_spheres(rng, shape, 1))
        total += carried * lights.ambient  # stands in for all later bounces
    return _denoise(total / count, surface, samples, hdr=True)
