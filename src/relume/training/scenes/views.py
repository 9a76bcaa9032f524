"""From a seed to the pairs of one scene."""

from collections.abc import Iterator

from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes import game, hud, look
from relume.training.scenes.build import build
from relume.training.scenes.furniture import Item
from relume.training.scenes.tracer import Tracer


def views(rng: Generator, items: list[Item], width: int, height: int) -> Iterator[list[Array]]:
    """Build a scene, and yield [frame, target] for one random view after another."""
    scene = build(rng, items)
    tracer = Tracer(scene.parts)
    while True:
        camera = game.find_camera(rng, scene, tracer, width, height)
        samples = 2 if rng.random() < 0.5 else 1  # with and without anti-aliasing
        rays = camera.rays(width, height, samples)
        surface = tracer.surface(camera.eye, rays, camera.focal, rng.uniform(-0.7, 0.5))
        shading = game.shade(rng, scene, tracer, surface)
        pair = list(look.draw(rng, tracer, camera, surface, shading, samples))
        yield hud.overlay(rng, *pair) if rng.random() < 0.25 else pair
