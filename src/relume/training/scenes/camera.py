"""Cameras: where they stand, how they move, and the motion that this causes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes.build import Scene
from relume.training.scenes.mesh import unit
from relume.training.scenes.tracer import Tracer


@dataclass(frozen=True)
class Camera:
    eye: Array
    forward: Array
    focal: float  # pixels

    @property
    def axes(self) -> Array:
        """Rows: right, down, forward."""
        right = unit(np.cross(self.forward, [0, 1, 0]))
        return np.array([right, np.cross(self.forward, right), self.forward], np.float32)

    def rays(self, width: int, height: int, samples: float = 1) -> Array:
        """Unit directions [height * samples, width * samples, 3]."""
        right, down, forward = self.axes
        y, x = (
            ((np.arange(round(n * samples)) + 0.5) / samples - n / 2).astype(np.float32)
            for n in (height, width)
        )
        return unit(forward * np.float32(self.focal) + y[:, None, None] * down + x[:, None] * right)

    def through(self, points: Array) -> Array:
        """Unit directions through `points` [..., 2], which are as `project` gives them."""
        axes = self.axes
        return unit(axes[2] * np.float32(self.focal) + points @ axes[:2])

    def project(self, points: Array) -> Array:
        """Pixels right of and below the picture's centre."""
        seen = (points - self.eye) @ self.axes.T
        return self.focal * seen[..., :2] / np.maximum(seen[..., 2:], 1e-3)

    def moved(self, step: Array, turn: Array) -> "Camera":
        eye = (self.eye + step).astype(np.float32)
        return replace(self, eye=eye, forward=unit(self.forward + turn))


def find_camera(rng: Generator, scene: Scene, tracer: Tracer, width: int, height: int) -> Camera:
    """A random camera that is, if one can be found, clear of things and sees more than sky."""
    for _ in range(30):
        eye = scene.ground(rng.uniform(-0.9, 0.9, 3) * scene.radius)
        eye[1] += rng.uniform(0.7, min(scene.ceiling or 4.5, 4.5) - 0.6)
        aim = scene.sights[rng.integers(len(scene.sights))] + rng.normal(size=3) * 0.6
        camera = Camera(eye.astype(np.float32), unit(aim - eye), width * rng.uniform(0.6, 1.9))
        probes = camera.rays(width, height, 20 / width)
        distance = tracer.cast(camera.eye, probes, np.array(1e4))[0]
        if np.quantile(np.minimum(distance, 1e3), 0.3) > 2.0 and np.isfinite(distance).mean() > 0.4:
            break
    return camera
