"""The rich side of a pair: the light and relief that a frame gives away.

Full path tracing differs from a game's frame mostly by light whose cause is off screen, and a model
regressed on it learns almost nothing. Every effect here has its cause in the picture.
"""

import cv2
import numpy as np
import pyoidn
from numpy.random import Generator

from relume.arrays import LUMA, Array
from relume.training.scenes.game import Camera, Shading
from relume.training.scenes.mesh import unit
from relume.training.scenes.tracer import Surface, Tracer

_RAYS = 12  # per pixel
_NEAR, _FAR = 36.0, 110.0  # reach of occlusion, in pixels at the depth of the surface


def _blur(picture: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(picture, (0, 0), sigma).reshape(picture.shape)


def _shrink(picture: Array, samples: int) -> Array:
    """Average each pixel's samples x samples values."""
    height, width = picture.shape[0] // samples, picture.shape[1] // samples
    small = cv2.resize(picture.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    return small.reshape(height, width, -1)


def _contact(rng: Generator, tracer: Tracer, surface: Surface, focal: float, samples: int) -> Array:
    """The share of light that nearby things let through or bounce back, in their colour."""
    metres_per_pixel = surface.distance / np.float32(focal)
    count = _RAYS // samples**2
    total = np.zeros_like(surface.albedo)
    jitter = rng.random((2, *surface.hit.shape), np.float32)
    for ray in range(count):
        # A point of the unit sphere, added to the normal, gives a cosine-weighted direction.
        y = 2 * (ray + jitter[0]) / count - 1
        angle, ring = 2 * np.pi * (jitter[1] + ray * 0.618), np.sqrt(np.maximum(1 - y * y, 0))
        sphere = np.stack([ring * np.cos(angle), y, ring * np.sin(angle)], -1)
        direction = unit(surface.plane * 1.01 + sphere)
        distance, face, _ = tracer.cast(surface.position, direction, metres_per_pixel * _FAR)
        pixels = np.minimum(distance / metres_per_pixel, _FAR)
        weight = 0.55 * np.maximum(1 - (pixels / _NEAR) ** 2, 0) + 0.45 * (1 - (pixels / _FAR) ** 2)
        total += 1 - (weight * surface.hit)[..., None] * (1 - 0.6 * tracer.face_albedo[face])
    noisy, normal = _shrink(total / count, samples), _shrink(surface.normal, samples)
    return np.clip(pyoidn.denoise(noisy, albedo=np.ones_like(noisy), normal=normal), 0, 1)


def _relief(surface: Surface, samples: int) -> Array:
    """Shading of the texture read as a height map, lit from the upper left.

    The height is the texture over its own blurred self. It has no geometric edges, so the model
    learns to deepen materials and to leave outlines without halos.
    """
    ratio = (surface.albedo @ LUMA + 0.004) / (surface.mean_albedo @ LUMA + 0.004)
    height = _shrink(0.55 * np.tanh(np.log(ratio) / 0.55) * surface.hit, samples)[..., 0]
    # Most of the weight is on forms a few pixels wide: lifting single pixels only adds grit.
    fine, broad = _blur(height, 0.8), _blur(height, 2.2)
    down, right = np.gradient(0.9 * fine + 2.4 * broad)
    return np.exp(0.3 * fine + 0.4 * broad + 1.5 * down + 0.55 * right)[..., None]


def _encode(linear: Array) -> Array:
    if not np.isfinite(linear).all():
        raise FloatingPointError("A rendered picture holds NaN or infinity.")
    return np.round(np.clip(linear, 0, 1) ** (1 / 2.2) * 255).astype(np.uint8)


def draw(
    rng: Generator, tracer: Tracer, camera: Camera, surface: Surface, shading: Shading, samples: int
) -> tuple[Array, Array]:
    """The game's frame and its target, both [H, W, 3] uint8."""
    lit = _shrink(surface.albedo * shading.light * shading.clarity, samples)
    glow = _shrink(surface.albedo * surface.emission[..., None] * shading.clarity, samples)
    shine = _shrink(shading.shine * shading.clarity, samples)
    haze, albedo = (
        _shrink(shading.haze, samples),
        _shrink(surface.albedo * shading.clarity, samples),
    )
    contact = _contact(rng, tracer, surface, camera.focal, samples)
    baked = contact.mean(-1, keepdims=True) ** rng.choice([0, 0, 0, 0.5])
    frame = lit * baked + shine + glow + haze

    # Bounced light opens up what is dim, and the sky favours what faces it.
    fill = 1 + 0.55 / (1 + (lit @ LUMA / 0.05))[..., None]
    sky = 1 + 0.12 * _shrink(surface.normal[..., 1], samples)
    relief = _relief(surface, samples)
    gain = 1.25 * fill * sky * contact**2.2 * relief
    # The shoulder keeps added light from clipping what the frame still showed.
    rich = lit * gain / (1 + np.minimum(lit.max(-1, keepdims=True), 1) * np.maximum(gain - 1, 0))
    lamps = np.minimum(glow, 1.5)
    spill = (albedo + 0.1) * contact * (0.7 * _blur(lamps, 9) + 1.4 * _blur(lamps, 26))
    bright = np.clip(frame - 0.7, 0, 0.3)
    bloom = 0.16 * _blur(lamps, 4) + 0.1 * _blur(bright, 7) * (1 - np.minimum(frame, 1))
    target = rich + 1.5 * shine * contact * relief**2 + glow + haze + spill + bloom
    return _encode(frame), _encode(target)
