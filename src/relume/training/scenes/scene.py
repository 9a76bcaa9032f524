"""A scene while it is built: its instances, materials, lamps and viewpoints. Units are metres."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from relume.arrays import Array
from relume.training.scenes import records
from relume.training.scenes.geometry import Geometry, Placement
from relume.training.scenes.library import Library
from relume.training.scenes.textures import colour

T = TypeVar("T")
Ground = Callable[[float, float], float]  # its height at x and z
QUARTER, TURN = math.pi / 2, 6.3
# Kinds of texture, each as often as it is to be drawn. "paint" is a plain colour.
WALLS = ("wall", "wall", "wall", "metal", "metal", "rock", "photo", "plain", "wood")
FLOORS = ("floor", "floor", "floor", "wall", "metal", "wood", "photo", "road", "soil")
THINGS = ("metal", "wood", "wall", "plain", "photo", "paint", "paint")
PEOPLE, VEHICLES = "category Characters", "category Vehicles"
_LAMP_SIZES = ((0.3, 0.3, 0.3), (1.3, 0.1, 0.3), (0.25, 1.0, 0.25), (0.7, 0.15, 0.7))


def rotation(yaw: float, pitch: float = 0.0, roll: float = 0.0) -> Array:
    """Its columns are right, up and forward. A positive pitch looks up."""
    cos, sin = math.cos, math.sin
    matrix = np.array([[cos(yaw), 0, sin(yaw)], [0, 1, 0], [-sin(yaw), 0, cos(yaw)]])
    if pitch or roll:
        matrix = matrix @ [[1, 0, 0], [0, cos(pitch), sin(pitch)], [0, -sin(pitch), cos(pitch)]]
        matrix = matrix @ [[cos(roll), -sin(roll), 0], [sin(roll), cos(roll), 0], [0, 0, 1]]
    return matrix


def vector(x: float, y: float, z: float) -> Array:
    return np.array([x, y, z], float)


class Viewpoint(NamedTuple):
    eye: Array
    orientation: Array  # as `rotation` gives it
    yaw: float
    ground: Ground | None  # given if the camera follows somebody who stands on it


class Random:
    def __init__(self, rng: Generator) -> None:
        self.rng = rng

    def uniform(self, low: float, high: float) -> float:
        return float(self.rng.uniform(low, high))

    def normal(self, mean: float, deviation: float) -> float:
        return float(self.rng.normal(mean, deviation))

    def integer(self, low: int, high: int) -> int:
        """Below `high`."""
        return int(self.rng.integers(low, high))

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def sometimes(self, share: float, low: float, high: float) -> float:
        """Uniform in that share of draws, and otherwise 0."""
        value = self.uniform(low, high)
        return value if self.chance(share) else 0.0

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.integer(0, len(choices))]


class Scene(Random):
    """Methods that make materials return the number of the first."""

    def __init__(self, library: Library, rng: Generator, *, held_out: bool) -> None:
        super().__init__(rng)
        self.library, self.pools = library, library.held_out if held_out else library.training
        self.placements: list[Placement] = []
        self.materials: list[Array] = []
        self.lamps: list[Array] = []
        self.viewpoints: list[Viewpoint] = []
        self.indoors = self.floating = False
        self.ceiling = math.inf
        self.clearance = 3.2  # how far from most of what it sees a camera should be
        self._blocky = self.pick((16, 64, 64)) if self.chance(0.08) else 0
        self.things = [self.surface(THINGS, 1.2) for _ in range(5)]  # for props
        self.glows = [self._glow() for _ in range(2)]

    def geometry(self) -> Geometry:
        return Geometry.assemble(self.library, self.placements, self.materials)

    def add(self, *materials: Array) -> int:
        self.materials += materials
        return len(self.materials) - len(materials)

    def material(self, kinds: Sequence[str], repeat: float, **changes: Any) -> Array:
        """Of one of those kinds, with a texture about `repeat` metres wide."""
        if (kind := self.pick(kinds)) == "paint":
            tint = colour(self.rng, saturation=(0, 0.9), value=(0.2, 0.95)) ** 2.2
            return records.material(tint=tint, gloss=0.6, **changes)
        texture, cast = self.pick(self.pools.textures[kind]), 0.15 * self.rng.standard_normal(3)
        finish = self.library.tables["finishes"][texture]
        fields = {
            "texture": texture,
            "mapping": records.BOX,
            "tint": np.maximum(1 + cast * self.chance(0.4), 0.3) * self.uniform(0.7, 1.5),
            "emission": 2 if kind in ("metal", "facade") and self.chance(0.5) else 0,
            "emission_threshold": 0.75,
            "scale": math.exp(self.uniform(-0.7, 0.7)) / repeat,
            "blotches": self.sometimes(0.5, 0, 0.9),
            "saturation": self.uniform(0.6, 1.25),
            "gloss": finish["gloss"],
            "bump": finish["bump"],
            "blocky": self._blocky,
        }
        return records.material(**fields | changes)

    def surface(self, kinds: Sequence[str], repeat: float = 2.5, **changes: Any) -> int:
        """Three materials."""
        return self.add(*(self.material(kinds, repeat, **changes) for _ in range(3)))

    def lava(self, repeat: float) -> int:
        return self.surface(("lava",), repeat, emission=self.uniform(1, 3), emission_threshold=-1)

    def _glow(self) -> int:
        hue = (0.05, 0.15) if self.chance(0.4) else (0, 1)
        tint = colour(self.rng, hue, (0, 1), (1, 1)) ** 2.2
        return self.add(*[records.material(tint=tint, emission=self.uniform(1.5, 5))] * 3)

    def cutout(self, kind: str) -> Array:
        texture = self.pick(self.pools.textures[kind])
        return records.material(texture=texture, tint=self.uniform(0.8, 1.5))

    def mesh(self, name: str) -> int:
        """A variant of a shape, or a model of a pool. Any model stands in for an empty pool."""
        return self.pick(self.pools.meshes.get(name) or self.pools.meshes["any"])

    def real_size(self, mesh: int) -> Array:
        return np.maximum(self.library.tables["meshes"]["size"][mesh], 1e-6)

    def put(
        self,
        mesh: str | int,
        foot: ArrayLike,
        size: ArrayLike,
        material: int,
        yaw: float = 0.0,
        pitch: float = 0.0,
        *,
        recolour: float = 0.0,
    ) -> None:
        """`foot` is the middle of the mesh's underside."""
        number = self.mesh(mesh) if isinstance(mesh, str) else mesh
        matrix = rotation(yaw, pitch) * np.maximum(size, 1e-3)
        self.placements.append(Placement(number, np.array(foot, float), matrix, material, recolour))

    def put_model(
        self,
        pool: str,
        foot: ArrayLike,
        yaw: float | None = None,
        *,
        longest: float | None = None,
        repainted: float = 0.2,
    ) -> Array:
        """Returns its size. `repainted` is the chance that it takes the scene's materials."""
        mesh = self.mesh(pool)
        size = self.real_size(mesh)
        size = size * longest / size.max() if longest else size
        recolour = -1 if self.chance(repainted) else self.sometimes(0.6, 0, 1)
        material, yaw = self.pick(self.things), self.uniform(0, TURN) if yaw is None else yaw
        self.put(mesh, foot, size, material, yaw, recolour=recolour)
        return size

    def put_lamp(self, position: ArrayLike, reach: float, *, visible: bool = True) -> None:
        glow = self.pick(self.glows)
        if visible:
            size, shape = self.pick(_LAMP_SIZES), self.pick(("box", "box", "ball", "tube"))
            self.put(shape, position, size, glow, QUARTER * self.integer(0, 2))
        light = (self.materials[glow]["tint"] * 0.8 + 0.2) * self.uniform(0.3, 1.6)
        self.lamps.append(
            records.record(records.LAMP, position=position, colour=light, reach=reach)
        )

    def put_prop(self, foot: ArrayLike, scale: float = 1.0) -> None:
        """Something that stands on the ground."""
        draw, side = self.rng.random(), scale * self.uniform(0.5, 1.3)
        material = self.pick(self.things)
        if draw < 0.3:
            for level in range(self.pick((1, 1, 2, 3))):
                on_top = vector(0.15, side, 0) * level + foot
                self.put("crate", on_top, side, material, self.uniform(0, 1.6))
        elif draw < 0.45:
            shape = self.pick(("column", "column", "tube", "cone"))
            self.put(shape, foot, side * vector(0.7, self.uniform(0.8, 2.5), 0.7), material)
        elif draw < 0.53:
            self.put("ball", foot, side, material if self.chance(0.75) else self.pick(self.glows))
        elif draw < 0.65:
            self.put_model(PEOPLE, foot, longest=1.8 * scale, repainted=0.3)
        elif draw < 0.69:
            sprite = self.add(self.cutout("sprite"))
            self.put("card", foot, (side, side * 1.4, 1), sprite, self.uniform(0, TURN))
        else:
            self.put_model("any", foot, longest=side * 1.6)

    def add_viewpoint(
        self,
        eye: ArrayLike,
        yaw: float | None = None,
        pitch: float | None = None,
        ground: Ground | None = None,
        follows: float = 0.0,
    ) -> None:
        """`follows` is the chance that the camera follows somebody on that `ground`."""
        yaw = self.uniform(0, TURN) if yaw is None else yaw
        pitch = self.normal(-0.1, 0.13) if pitch is None else pitch
        orientation = rotation(yaw, pitch, self.normal(0, 0.025))
        ground = ground if self.chance(follows) else None
        self.viewpoints.append(Viewpoint(np.array(eye, float), orientation, yaw, ground))

    def put_player(self, viewpoint: Viewpoint) -> None:
        """What goes with a camera: the player seen from behind, a weapon, or nothing."""
        eye, orientation, yaw, ground = viewpoint
        if ground:
            x, _, z = eye + orientation[:, 2] * self.uniform(2.8, 5.5)
            pool, facing = self.pick((PEOPLE, VEHICLES, "any")), self.normal(yaw, 0.5)
            self.put_model(pool, (x, ground(x, z), z), facing, longest=self.uniform(1.3, 2.2))
        elif self.chance(0.25):
            held = self.uniform(0.05, 0.25), -self.uniform(0.16, 0.26), self.uniform(0.25, 0.4)
            for _ in range(self.integer(3, 8)):
                size = self.rng.uniform((0.03, 0.1, 0.03), (0.08, 0.4, 0.08))
                shape = self.pick(("column", "tube", "crate"))
                grip = eye + orientation @ held + self.rng.normal(0, 0.022, 3)
                material = self.surface(("metal", "paint", "wood"), 0.2)
                self.put(shape, grip, size, material, yaw - 0.08, 0.1 - QUARTER)
