"""A scene whose camera moves, and through which objects fly."""

import functools
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from relume.arrays import LUMA, Array
from relume.training.scenes.geometry import Camera, Geometry, Placement, radiance
from relume.training.scenes.library import Library
from relume.training.scenes.scene import Scene, Viewpoint
from relume.training.scenes.views import camera_at, is_worth_drawing, random_look, random_scene
from relume.training.upscaling.scenes.film import Path, Seen, Shot, centres, pace

_SKY = 1e6  # metres: so far that only turning moves it
_AUDITIONS = 3  # views, of which the one with most to see is filmed


@dataclass(frozen=True)
class _Prop:
    mesh: int
    shape: Array  # its sides, in a ball of radius 1
    material: int


def _props(scene: Scene) -> list[_Prop]:
    """Furniture, a bush and a piece of fence. Their textures follow their own uv as they move."""
    leaves = scene.add(*[scene.cutout("leaves")] * 2)
    chosen = [(scene.mesh("any"), 0) for _ in range(4)]
    chosen += [(scene.mesh("bush"), leaves), (scene.mesh("card"), scene.add(scene.cutout("fence")))]
    sizes = (scene.real_size(mesh) + 1e-3 for mesh, _ in chosen)
    return [
        _Prop(mesh, 2 * size / np.linalg.norm(size), material)
        for (mesh, material), size in zip(chosen, sizes, strict=True)
    ]


@dataclass(frozen=True)
class _Flight:
    prop: _Prop
    centre: Array
    radius: float
    travel: Path
    facing: Array  # a rotation vector
    spin: Path

    def placement(self, frame: int) -> Placement:
        rotation = cv2.Rodrigues(self.spin(frame))[0] @ cv2.Rodrigues(self.facing)[0]
        matrix = rotation * self.prop.shape * self.radius
        foot = self.centre + self.travel(frame) - matrix[:, 1] / 2
        return Placement(self.prop.mesh, foot, matrix, self.prop.material)

    def earlier(self, frame: int, before: int, positions: Array) -> Array:
        now, then = self.placement(frame), self.placement(before)
        change = then.matrix @ np.linalg.inv(now.matrix)
        return (positions - now.position) @ change.T + then.position


@dataclass(frozen=True)
class Take:
    """One clip's camera, flying props and look: a `World`."""

    scene: Scene
    look: Array
    exposure: float
    camera: Camera
    step: Path
    turn: Path
    flights: list[_Flight]

    @functools.cached_property
    def _geometries(self) -> dict[int, Geometry]:
        return {}

    def _geometry(self, frame: int) -> Geometry:
        scene, key = self.scene, frame if self.flights else 0
        if key not in self._geometries:
            placements = [*(flight.placement(frame) for flight in self.flights), *scene.placements]
            self._geometries[key] = Geometry.assemble(scene.library, placements, scene.materials)
        return self._geometries[key]

    def _camera(self, frame: int) -> Camera:
        return self.camera.moved(self.step(frame), self.turn(frame))

    def light(self, frame: int, points: Array) -> Array:
        shaded = self._geometry(frame).shade(
            self.scene.library, self._camera(frame), self.look, points
        )
        return np.maximum(radiance(shaded), 0) * np.float32(self.exposure)

    def colour(self, frame: int, points: Array) -> Array:
        return self.light(frame, points) ** (1 / 2.2)

    def seen(self, frame: int, points: Array, back: int) -> Seen:
        camera, geometry = self._camera(frame), self._geometry(frame)
        hits, rays = geometry.cast(self.scene.library, camera, points), camera.rays(points)
        solid, owner = hits["instance"] >= 0, geometry.placements[hits["instance"]]
        distance = np.where(solid, hits["distance"], _SKY).astype(float)
        position, earlier = camera.eye + rays * distance[..., None], []
        for before in range(frame - 1, frame - back - 1, -1):
            was = position.copy()
            for number, flight in enumerate(self.flights):
                on_it = solid & (owner == number)
                was[on_it] = flight.earlier(frame, before, position[on_it])
            earlier.append(self._camera(before).project(was))
        return Seen(
            distance * (rays @ camera.axes[2]), solid & (owner < len(self.flights)), earlier
        )


def _good_viewpoints(scene: Scene) -> list[Viewpoint]:
    """Those that are good for a square picture of 60 degrees."""
    geometry, centre = scene.geometry(), np.full(2, 0.5)
    return [
        viewpoint
        for viewpoint in scene.viewpoints
        if is_worth_drawing(scene, geometry, camera_at(viewpoint, centre, 0.87, 1), (1, 1))
    ]


class Stage:
    """One random scene, to film in."""

    def __init__(self, library: Library, rng: Generator, *, held_out: bool) -> None:
        self._viewpoints: list[Viewpoint] = []
        while len(self._viewpoints) < _AUDITIONS:
            self._scene = random_scene(library, rng, held_out=held_out)
            self._viewpoints = _good_viewpoints(self._scene)
        self._props = _props(self._scene)

    def _still(self, rng: Generator, side: int, focal: float, mip_bias: float) -> Take:
        viewpoint = self._viewpoints[rng.integers(len(self._viewpoints))]
        camera = camera_at(viewpoint, np.full(2, side / 2), focal, side)
        camera = camera.moved(np.zeros(3), rng.normal(size=3) * 0.15)
        look, rest = random_look(self._scene, camera), Path(np.zeros(3), np.zeros(3), 0)
        look["mip_bias"] = mip_bias
        take = Take(self._scene, look, 1, camera, rest, rest, [])
        screen = (centres(16) / 16 - 0.5) * focal + side / 2
        level = np.minimum(take.light(0, screen) @ LUMA, 1).mean()
        return replace(take, exposure=np.exp(rng.uniform(-3, -1)) / (level + 0.01))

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
        return self._view(rng, side, density).colour(0, centres(side))

    def _flight(self, rng: Generator, prop: _Prop, take: Take, shot: Shot, clear: float) -> _Flight:
        """Across the view, nearer than `clear`. Some keep up with the camera, as a player does."""
        camera, distance = take.camera, clear * rng.uniform(0.45, 0.85)
        metres = distance / camera.focal  # across a pixel
        ray = camera.rays(rng.uniform(0.2, 0.8, 2) * shot.target)
        travel = Path.random(rng, np.full(3, pace(rng, shot, 0.6) * metres), shot)
        if rng.random() < 0.3:
            along = take.step.velocity + take.turn.velocity * distance
            travel = replace(travel, velocity=travel.velocity * 0.2 + along)
        spin = Path.random(rng, np.full(3, rng.choice([0, 0.01, 0.04])), shot)
        radius = rng.uniform(0.15, 0.4) * shot.target * metres
        return _Flight(prop, camera.eye + ray * distance, radius, travel, rng.normal(size=3), spin)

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
        chosen = [self._props[number] for number in rng.permutation(len(self._props))[:props]]
        return replace(take, flights=[self._flight(rng, p, take, shot, clear) for p in chosen])
