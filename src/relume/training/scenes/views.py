"""From a seed to the pictures of one scene."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes import game, hud, light
from relume.training.scenes.build import build
from relume.training.scenes.camera import Camera, find_camera
from relume.training.scenes.furniture import Item
from relume.training.scenes.look import View, encode
from relume.training.scenes.tracer import Tracer

Layers = dict[str, Array]
_PATHS, _ROUGH_PATHS = 8, 4  # per pixel. Training averages the noise away


def _levels(values: Array) -> Array:
    return np.round(np.clip(values, 0, 1) * 255).astype(np.uint8)


class Studio:
    """One random scene, to take pictures in.

    With `rough_paths` every pair gets a quick path-traced picture, and is otherwise the same.
    """

    def __init__(self, rng: Generator, items: list[Item], *, rough_paths: bool = False) -> None:
        self._rng, self._scene, self._rough_paths = rng, build(rng, items), rough_paths
        self._tracer = Tracer(self._scene.parts)

    def _view(
        self, style: Generator, camera: Camera, size: tuple[int, int], samples: int
    ) -> tuple[View, game.Lights]:
        lights, rays = game.choose_lights(style, self._scene), camera.rays(*size, samples)
        surface = self._tracer.surface(camera.eye, rays, camera.focal, style.uniform(-0.7, 0.7))
        return View(surface, game.shade(style, lights, self._tracer, surface), samples), lights

    def _pair(
        self, seed: int, camera: Camera, previous: Camera | None, side: int, traced: bool
    ) -> Layers:
        """The frames of a clip share `seed`, which decides light, style and HUD."""
        rng, style, tracer = self._rng, np.random.default_rng(seed), self._tracer
        samples = 2 if style.random() < 0.35 else 1  # with and without anti-aliasing
        view, lights = self._view(style, camera, (side, side), samples)
        surface = view.surface
        contact = light.contact(rng, tracer, surface, camera.focal, samples)
        # Where the game draws no shadows, a far caster may be off screen, so only near ones count.
        fading = camera.focal * (view.shading.shadow is None)
        shadow = light.soft_shadow(rng, tracer, surface, lights, samples, fading)
        baked = 0 if traced else style.choice([0, 0, 0, 0.5, 1])
        occlusion = contact.mean(-1, keepdims=True)
        normal = light.shrink(surface.normal * surface.hit[..., None], samples) @ camera.axes.T
        layers = {
            "input": encode(view.frame(occlusion**baked)),
            "target": encode(view.target(contact, shadow)),
            "albedo": encode(view.albedo()),
            "normal": _levels(normal / 2 + 0.5),
            "occlusion": _levels(occlusion[..., 0]),
        }
        if previous:
            motion = previous.project(surface.position) - camera.project(surface.position)
            layers["motion"] = light.shrink(motion, samples).clip(-side, side)
        if traced or self._rough_paths:
            rays, count = (rng, _PATHS) if traced else (rng.spawn(1)[0], _ROUGH_PATHS)
            lit = light.paths(rays, tracer, surface, lights, samples, count)
            layers["traced"] = encode(view.traced(lit))
        if not traced and style.random() < 0.4:
            hud.overlay(style, layers)
        return layers

    def clip(self, side: int, frames: int, *, traced: bool = False) -> Iterator[Layers]:
        """The pairs of a short camera move, or a still if `frames` is 1."""
        rng = self._rng
        camera, previous = find_camera(rng, self._scene, self._tracer, side, side), None
        seed, pace = int(rng.integers(2**63)), rng.choice([0.2, 1.0])
        step, turn = rng.normal(size=3) * 0.03 * pace, rng.normal(size=3) * 0.008 * pace
        for _ in range(frames):
            yield self._pair(seed, camera, previous, side, traced)
            camera, previous = camera.moved(step, turn), camera

    def wide_frame(self, width: int, height: int) -> Array:
        """A game's whole screen, without a target."""
        camera = find_camera(self._rng, self._scene, self._tracer, width, height)
        view, _ = self._view(self._rng, replace(camera, focal=0.6 * width), (width, height), 1)
        return encode(view.frame())
