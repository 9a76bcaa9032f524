"""Kinds of scene under the sky: a street, a landscape, floating platforms and a world of cubes."""

import math
from typing import NamedTuple

import numpy as np

from relume.arrays import Array
from relume.training.scenes import records
from relume.training.scenes.scene import (
    FLOORS,
    QUARTER,
    THINGS,
    TURN,
    VEHICLES,
    WALLS,
    Scene,
    rotation,
    vector,
)
from relume.training.scenes.shapes import TERRAIN_CELLS

_STOREY = 3.2
_PLANTS = {  # the texture of its leaves, and its height
    "tree": ("leaves", 7.0),
    "bush": ("leaves", 1.6),
    "fir": ("frond", 10.0),
    "palm": ("frond", 7.0),
    "fern": ("frond", 1.0),
    "tuft": ("grass", 0.6),
}


class _Plant(NamedTuple):
    shape: str
    material: int
    height: float


def _flora(scene: Scene) -> list[_Plant]:
    """Four species, from trees down to grass."""
    storeys = ("tree", "tree", "fir", "palm"), ("tree", "fir", "bush"), ("bush", "fern")
    plants = []
    for shape in [*map(scene.pick, storeys), "tuft"]:
        (leaves, height), bark = _PLANTS[shape], scene.material(("rock", "wood"), 1)
        plants.append(_Plant(shape, scene.add(bark, scene.cutout(leaves)), height))
    if scene.chance(0.15):  # stylised trees
        plants[0] = _Plant(scene.pick(("cone", "boulder")), scene.surface(("soil", "paint")), 5)
    return plants


def _building(scene: Scene, foot: Array, size: Array, yaw: float, walls: int) -> None:
    axes, (width, height, depth) = rotation(yaw), size

    def put(shape: str, x: float, y: float, size: tuple[float, ...], material: int) -> None:
        scene.put(shape, foot + axes @ (x, y, 0), size, material, yaw)

    put("box", 0, -2, (width, height + 2, depth), walls)
    roof, rise = scene.pick(("roof", "roof", "box", "crate")), scene.uniform(0.4, 2.6)
    put(roof, 0, height, (width + 0.8, rise, depth + 0.8), scene.pick(scene.things))
    has_ledges, glass = scene.chance(0.6), records.material(tint=(0.02, 0.03, 0.05), gloss=1)
    panes = scene.pick((*scene.things, scene.glows[0], scene.add(glass)))
    trim, spacing = scene.pick(scene.things), scene.uniform(2, 3.5)
    has_windows, sill = scene.chance(0.7), scene.pick((0.3, 0.3, 1.6))
    for y in np.arange(0, min(height - 2, 10), _STOREY).tolist():
        if has_ledges:
            put("box", 0, y + 2.9, (width + 0.5, 0.25, depth + 0.5), trim)
        if has_windows:  # each goes through the building, to show on both sides
            for x in np.arange(1.3 - width / 2, width / 2 - 1, spacing).tolist():
                put("box", x, y + 1, (1.0, 1.4, depth + 0.06), panes)
                put("box", x, y + 0.85, (1.3, 0.15, depth + (sill if y else 0.3)), trim)


def _pavement(scene: Scene, side: int, kerb: float, plants: list[_Plant], fence: int) -> None:
    """What lines one `side` of a street, -1 or 1, whose kerb is so far from its middle."""

    def place(from_kerb: float, y: float, z: float) -> Array:
        return vector(side * (kerb + from_kerb), y, z)

    z = -55.0
    while z < 55:
        width, setback = scene.uniform(5, 14), scene.uniform(2, 5)
        if scene.chance(0.85):
            size = vector(width, scene.pick((3.5, 6.5, 10, 14, 28)), 8)
            walls = scene.surface(("facade", "facade", "wall", "plain", "metal"), 6)
            _building(scene, place(setback + 4, 0, z + width / 2), size, QUARTER, walls)
        else:
            scene.put("railing", place(2, 0.15, z + width / 2), (width, 1.2, 0.08), fence, QUARTER)
        if scene.chance(0.5):
            scene.put("column", place(0.5, 0, z), (0.2, 4.5, 0.2), scene.things[0])
            scene.put_lamp(place(0.4, 4.5, z), 7)
        if scene.chance(0.4):
            shape, material, height = scene.pick(plants[:3])
            size = vector(0.7, 0.8, 0.7) * height
            scene.put(shape, place(1.2, 0.15, z + 2), size, material, scene.uniform(0, 6))
        if scene.chance(0.6):
            yaw, length = scene.pick((0, math.pi)), scene.uniform(2.5, 4.6)
            scene.put_model(VEHICLES, place(-1.3, 0, z + 3), yaw, longest=length, repainted=0.1)
        for _ in range(scene.integer(0, 4)):
            scene.put_prop(place(scene.uniform(0.3, setback), 0.15, z + scene.uniform(0, width)))
        z += width + scene.pick((0, 0, 1, 4))


def street(scene: Scene) -> None:
    kerb, plants = scene.uniform(3.5, 8), _flora(scene)
    scene.put("box", (0, -1, 0), (600, 1, 600), scene.surface(("road", "road", "wall", "soil"), 5))
    paving, fence = scene.surface(FLOORS, 2), scene.surface(THINGS)
    for side in (-1, 1):
        scene.put("box", (side * (kerb + 10), 0, 0), (20, 0.15, 130), paving)
        _pavement(scene, side, kerb, plants, fence)
    for _ in range(20):
        aerial, x = scene.chance(0.12), scene.uniform(-kerb, kerb)
        eye = x, scene.uniform(6, 16) if aerial else scene.uniform(1.2, 2.8), scene.uniform(-35, 35)
        yaw = scene.normal(scene.pick((0, math.pi)), 0.6)
        if aerial:
            scene.add_viewpoint(eye, yaw, scene.uniform(-0.9, -0.4))
        else:
            scene.add_viewpoint(eye, yaw, ground=lambda x, z: 0, follows=0.45)


class _Land:
    """One of the library's terrains, at some size, in a sea of water or lava."""

    def __init__(self, scene: Scene) -> None:
        terrains = scene.library.tables["terrains"]
        number, self._scene = scene.integer(0, len(terrains)), scene
        self._heights, self._road = terrains["heights"][number], terrains["road"][number]
        self._side = side = scene.uniform(110, 260)
        self._relief = side * scene.uniform(0.04, 0.24)
        road_width = scene.sometimes(0.65, 0.01, 0.026)
        self.verge = road_width * side  # from the road's middle; 0 if there is no road
        kinds = "soil", "soil", "soil", "rock"
        soil = scene.material(kinds, 4, mapping=records.TERRAIN, road_width=road_width)
        self.rock = scene.material(("rock", "rock", "soil"), 7)
        road = scene.material(("road", "road", "soil", "wall", "wood"), 8)
        mesh, size = scene.pools.meshes["terrain"][number], (side, self._relief, side)
        scene.put(mesh, (0, 0, 0), size, scene.add(soil, self.rock, road))
        sea_level = self._relief * scene.pick((0, 0, 0.2, 0.24))
        sea = scene.lava(9) if scene.chance(0.3) else scene.surface(("water",), 12)
        scene.put("box", (0, -5, 0), (3000, 5 + sea_level, 3000), sea)

    def _cells(self, along: float) -> float:
        return min(max(along / self._side + 0.5, 0), 0.999) * TERRAIN_CELLS

    def height(self, x: float, z: float) -> float:
        """On the mesh's own triangles."""
        (column, u), (row, v) = divmod(self._cells(x), 1), divmod(self._cells(z), 1)
        cell = self._heights[int(row) :, int(column) :]
        beside = cell[0, 1] if u > v else cell[1, 0]
        height = cell[0, 0] * (1 - max(u, v)) + beside * abs(u - v) + cell[1, 1] * min(u, v)
        return float(self._relief * height)

    def road(self, z: float) -> float:
        """The x of its middle."""
        return float(self._side * self._road[int(self._cells(z))])

    def roadside(self, across: float, along: float) -> Array:
        """A point of the ground off the road, with those deviations from the road's middle."""
        while True:
            z = self._scene.normal(0, along)
            x = self._scene.normal(self.road(z), across)
            if abs(x - self.road(z)) > self.verge and max(abs(x), abs(z)) < self._side / 2:
                return vector(x, self.height(x, z), z)


def _plant_woods(scene: Scene, land: _Land) -> None:
    density, plants = scene.pick((0, 0.15, 0.5, 1)), _flora(scene)
    counts, spreads = (220, 120, 200, 700 if scene.chance(0.6) else 0), (30, 25, 14, 7)
    for plant, count, spread in zip(plants, counts, spreads, strict=True):
        width = 0.8 if plant.height > 2 else 1.4
        for _ in range(int(count * (max(density, 0.6) if plant.height < 1 else density))):
            size = vector(width, 1, width) * plant.height * scene.uniform(0.6, 1.4)
            foot = land.roadside(spread, spread * 2)
            scene.put(plant.shape, foot, size, plant.material, scene.uniform(0, TURN))


def _fence_road(scene: Scene, land: _Land) -> None:
    shape = scene.pick(("railing", "railing", "box", "card"))
    material = scene.add(scene.cutout("fence")) if shape == "card" else scene.pick(scene.things)
    size = 3.05, scene.uniform(0.5, 1.4), 0.4 if shape == "box" else 0.1
    for z in range(-50, 50, 3):
        yaw = math.atan2(land.road(z + 3) - land.road(z - 3), 6) + QUARTER
        for side in (-1, 1):
            x = land.road(z) + side * (land.verge + 0.5)
            scene.put(shape, (x, land.height(x, z) - 0.1, z), size, material, yaw)


def landscape(scene: Scene) -> None:
    land = _Land(scene)
    rock = scene.add(land.rock)
    _plant_woods(scene, land)
    for _ in range(scene.pick((10, 50, 200))):
        girth = math.exp(scene.uniform(-1.2, 2.3))
        foot, size = land.roadside(8 + 4 * girth, 30), girth * scene.rng.uniform(0.6, 1.4, 3)
        scene.put("boulder", foot, size, rock, scene.uniform(0, TURN))
    walls = scene.surface(WALLS)
    for _ in range(scene.pick((0, 3, 10))):
        foot, size = land.roadside(22, 30), scene.rng.uniform((4, 3, 4), (10, 8, 8))
        _building(scene, foot, size, scene.uniform(0, 3), walls + scene.integer(0, 3))
    for _ in range(scene.pick((0, 4, 14))):  # ruins
        shape = scene.pick(("arch", "column", "box", "stairs", "column"))
        foot = land.roadside(16, 25) - vector(0, 0.4, 0)
        scene.put(shape, foot, scene.rng.uniform((1, 2, 1), (6, 8, 3)), walls, scene.uniform(0, 3))
    for _ in range(scene.pick((5, 25, 70))):
        scene.put_prop(land.roadside(8, 22) - vector(0, 0.04, 0))
    if land.verge and scene.chance(0.55):
        _fence_road(scene, land)
    for _ in range(20):
        z, aerial = scene.normal(0, 15), scene.chance(0.15)
        x = scene.normal(land.road(z), scene.pick((1.5, 1.5, 10)))
        yaw = scene.normal(scene.pick((0, math.pi)), scene.pick((0.25, 1.5)))
        y = land.height(x, z) + (scene.uniform(6, 25) if aerial else scene.uniform(1.3, 3))
        if aerial:
            scene.add_viewpoint((x, y, z), yaw, scene.uniform(-1, -0.3))
        else:
            scene.add_viewpoint((x, y, z), yaw, ground=land.height, follows=0.5)


class _Steps(NamedTuple):
    """A square of cells, whose heights are a sum of waves in whole steps."""

    cells: int  # along a side
    cell: float  # its width
    waves: Array  # [N, 3]: radians a cell along x and z, and a phase
    amplitude: float  # steps
    step: float

    def height(self, x: float, z: float) -> float:
        angles = self.waves @ (round(x / self.cell), round(z / self.cell), 20)
        return float(np.round(np.sin(angles).sum() * self.amplitude) * self.step)

    def put(self, scene: Scene, i: int, j: int, depth: float, materials: int) -> Array:
        """Returns the middle of that cell's top."""
        x, z = i * self.cell, j * self.cell
        y = self.height(x, z)
        material = materials + (1 if y > 1 else 2 if y < -1 else 0)
        scene.put("box", (x, y - depth, z), (self.cell, depth, self.cell), material)
        return vector(x, y, z)

    def add_viewpoints(self, scene: Scene) -> None:
        side = self.cells * self.cell
        for _ in range(20):
            (x, z), lift = scene.rng.uniform(0.15, 0.85, 2) * side, scene.pick((1.7, 1.7, 3, 6))
            yaw = scene.normal(math.atan2(side / 2 - x, side / 2 - z), 0.5)
            eye, pitch = (x, self.height(x, z) + lift, z), scene.normal(-0.1 * lift, 0.1)
            scene.add_viewpoint(eye, yaw, pitch, self.height, follows=0.2)


def _cubes(scene: Scene) -> None:
    ground = scene.surface(("soil", "rock", "wall"), 1, scale=1, blotches=0)
    for material in scene.materials[ground:]:
        material["blocky"] = scene.pick((16, 16, 32))
    steps, bark = _Steps(36, 1, scene.rng.normal(0, 0.22, (5, 3)), 1.1, 1), scene.pick(scene.things)
    for i, j in np.ndindex(steps.cells, steps.cells):
        top = steps.put(scene, i, j, 6, ground)
        if scene.chance(0.012):  # a tree
            scene.put("box", top, (1, 4, 1), bark)
            scene.put("box", top + vector(0, 3, 0), (3, 2, 3), ground)
        elif scene.chance(0.012):
            scene.put_prop(top, 0.8)
    steps.add_viewpoints(scene)


def _platforms(scene: Scene) -> None:
    scene.floating, floors = True, scene.surface((*FLOORS, "paint", "plain"), 2)
    steps = _Steps(12, scene.uniform(1.5, 3), scene.rng.normal(0, 0.6, (5, 3)), 0.6, 0.6)
    rim = scene.pick(scene.things)
    for i, j in np.ndindex(steps.cells, steps.cells):
        if np.sin(steps.waves[0] @ (j, i, 3)) + np.sin(steps.waves[1] @ (j, i, 7)) < -0.5:
            continue  # a gap
        top = steps.put(scene, i, j, scene.pick((0.4, 0.4, 2)), floors)
        if scene.chance(0.25):
            scene.put_prop(top, 0.8)
        elif scene.chance(0.3):
            shape = scene.pick(("box", "railing", "ramp", "ring", "arch"))
            foot = top + vector(0, 0, steps.cell * 0.4)
            size = steps.cell, scene.uniform(0.3, 2), scene.uniform(0.2, 1)
            material = rim if scene.chance(0.9) else scene.glows[0]
            scene.put(shape, foot, size, material, QUARTER * scene.integer(0, 2))
    steps.add_viewpoints(scene)


def blocks(scene: Scene) -> None:
    (_cubes if scene.chance(0.35) else _platforms)(scene)
