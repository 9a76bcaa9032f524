"""A scene whose camera moves, and through which objects fly."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes import furniture, game, mesh, textures
from relume.training.scenes.build import build
from relume.training.scenes.camera import Camera, find_camera
from relume.training.scenes.look import View
from relume.training.scenes.mesh import Material, Part, unit
from relume.training.upscaling.scenes.film import Path, Seen, Shot, centres, pace
from relume.training.upscaling.scenes.props import Pose, PropTracer

_SKY = 1e6  # metres: so far that only turning moves it
_AUDITIONS = 3  # views, of which the one with most to see is filmed


def _props(rng: Generator, items: list[furniture.Item]) -> list[list[Part]]:
    """Furniture, a textured ball and a tuft of thin leaves."""
    props = [list(furniture.load(items[index])) for index in rng.integers(len(items), size=4)]
    props.append([mesh.boulder(rng, Material(textures.surface(rng, []), gloss=0.4), 0.1, 2.0)])
    paint, reach = Material(tint=tuple(textures.colour(rng) ** 2.2)), rng.normal(size=(60, 3))
    return [*props, [mesh.leaves(rng, reach * 0.05, unit(reach), 0.04, paint, False)]]


@dataclass(frozen=True)
class _Flight:
    centre: Array
    radius: float
    travel: Path
    facing: Array  # a rotation vector
    spin: Path

    def pose(self, frame: int) -> Pose:
        rotation = cv2.Rodrigues(self.spin(frame))[0] @ cv2.Rodrigues(self.facing)[0]
        return Pose(self.centre + self.travel(frame), rotation, self.radius)


@dataclass(frozen=True)
class Take:
    """One clip's camera, flying props and style of shading: a `World`."""

    tracer: PropTracer
    lights: game.Lights
    style: int  # a seed
    mip_bias: float  # from the level that suits the target's pixels
    side: int
    camera: Camera
    step: Path
    turn: Path
    flights: dict[int, _Flight]  # by the prop's number

    def _camera(self, frame: int) -> Camera:
        return self.camera.moved(self.step(frame), self.turn(frame))

    def _rays(self, frame: int, points: Array) -> tuple[Camera, Array]:
        self.tracer.pose({prop: flight.pose(frame) for prop, flight in self.flights.items()})
        camera = self._camera(frame)
        return camera, camera.through(points - self.side / 2)

    def colour(self, frame: int, points: Array) -> Array:
        camera, rays = self._rays(frame, points)
        surface = self.tracer.surface(camera.eye, rays, camera.focal, self.mip_bias)
        shading = game.shade(np.random.default_rng(self.style), self.lights, self.tracer, surface)
        return np.maximum(View(surface, shading, 1).frame(), 0) ** (1 / 2.2)

    def seen(self, frame: int, points: Array, back: int) -> Seen:
        camera, rays = self._rays(frame, points)
        distance, face, _ = self.tracer.cast(camera.eye, rays, np.array(1e4))
        distance, owner = np.minimum(distance, _SKY).astype(float), self.tracer.prop_of[face]
        position, earlier = camera.eye + rays * distance[..., None], []
        for before in range(frame - 1, frame - back - 1, -1):
            was = position.copy()
            for prop, flight in self.flights.items():
                local = flight.pose(frame).to_local(position[owner == prop])
                was[owner == prop] = flight.pose(before).to_world(local)
            earlier.append(self._camera(before).project(was) + self.side / 2)
        return Seen(distance * (rays @ camera.forward), owner >= 0, earlier)


class Stage:
    """One random scene, to film in."""

    def __init__(self, rng: Generator, items: list[furniture.Item]) -> None:
        self._scene, props = build(rng, items), _props(rng, items)
        self._tracer, self._props = PropTracer(self._scene.parts, props), len(props)

    def _still(self, rng: Generator, side: int, focal: float, mip_bias: float) -> Take:
        self._tracer.pose({})
        camera = replace(find_camera(rng, self._scene, self._tracer, side, side), focal=focal)
        lights, rest = game.choose_lights(rng, self._scene), Path(np.zeros(3), np.zeros(3), 0)
        style = int(rng.integers(2**63))
        return Take(self._tracer, lights, style, mip_bias, side, camera, rest, rest, {})

    def _view(self, rng: Generator, side: int, density: float = 1) -> Take:
        """A window of a screen 360 to 1080 pixels high, with `density` points across a pixel."""

        def detail(take: Take) -> float:
            glimpse = take.colour(0, centres(32) * (side / 32)).clip(0, 1)
            return float(np.abs(np.diff(glimpse, axis=0)).mean())

        focal = np.exp(rng.uniform(np.log(250), np.log(900))) * density
        # Upscalers ask games for textures as sharp as the output, or one level sharper.
        mip_bias = rng.uniform(-1, 0) + np.log2(density)
        return max((self._still(rng, side, focal, mip_bias) for _ in range(_AUDITIONS)), key=detail)

    def plate(self, rng: Generator, side: int, density: float) -> Array:
        """A still picture, with `density` of its pixels across one of a target's."""
        take, bands = self._view(rng, side, density), np.array_split(centres(side), side // 96)
        return np.concatenate([take.colour(0, band) for band in bands])

    def _flight(self, rng: Generator, take: Take, shot: Shot, clear: float) -> _Flight:
        """Across the view, nearer than `clear`. Some keep up with the camera, as a player does."""
        camera, distance = take.camera, clear * rng.uniform(0.45, 0.85)
        metres = distance / camera.focal  # across a pixel
        ray = camera.through(rng.uniform(-0.3, 0.3, (1, 1, 2)) * take.side)[0, 0]
        travel = Path.random(rng, np.full(3, pace(rng, shot, 0.6) * metres), shot)
        if rng.random() < 0.3:
            along = take.step.velocity + take.turn.velocity * distance
            travel = replace(travel, velocity=travel.velocity * 0.2 + along)
        spin = Path.random(rng, np.full(3, rng.choice([0, 0.01, 0.04])), shot)
        radius = rng.uniform(0.15, 0.4) * take.side * metres
        return _Flight(camera.eye + ray * distance, radius, travel, rng.normal(size=3), spin)

    def take(self, rng: Generator, shot: Shot, *, moving: bool, props: int) -> Take:
        """With a `moving` or a still camera, and so many flying `props`."""
        take = self._view(rng, shot.target)
        depth = take.seen(0, centres(16) * (shot.target / 16), 0).depth
        clear = min(float(np.quantile(depth, 0.2)), 8)
        if moving:
            angle = np.full(3, pace(rng, shot) / take.camera.focal)
            turn = Path.random(rng, angle * rng.choice([0.1, 0.7]), shot)
            step = Path.random(rng, angle * clear * [0.8, 0.3, 0.8], shot)
            take = replace(take, step=step, turn=turn)
        chosen = rng.permutation(self._props)[:props].tolist()
        return replace(take, flights={n: self._flight(rng, take, shot, clear) for n in chosen})
