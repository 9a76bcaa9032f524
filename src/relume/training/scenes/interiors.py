"""Kinds of scene that are walled in: a game's level, a furnished room, and a close-up."""

import math
from typing import NamedTuple

import numpy as np

from relume.arrays import Array
from relume.training.scenes.scene import (
    FLOORS,
    PEOPLE,
    QUARTER,
    TURN,
    VEHICLES,
    WALLS,
    Scene,
    rotation,
    vector,
)

_CELLS = 11  # along a level's side
_SIDES = ((1, 0), (0, -1), (-1, 0), (0, 1))  # a quarter turn apart


class _Band(NamedTuple):
    """A skirting, cornice or strip of light along all walls."""

    bottom: float
    height: float
    depth: float
    material: int


class _Level:
    """Halls, corridors and yards on a grid. Floors below zero are pools."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.cell, self.top = scene, scene.uniform(1.8, 4.2), scene.uniform(3, 8)
        scene.indoors = scene.chance(0.6)
        scene.ceiling = self.top - 0.6 if scene.indoors else math.inf
        self.open = np.zeros((_CELLS, _CELLS), bool)
        for _ in range(scene.integer(5, 11)):
            i, j = scene.rng.integers(1, _CELLS - 2, 2)
            width, depth = scene.rng.permutation([scene.integer(1, 5), scene.integer(2, 8)])
            self.open[:-1, :-1][i : i + width, j : j + depth] = True
        terraces = scene.rng.choice([0, 0, 0, 0, 0.3, 0.8, 1.6, -0.7, -0.7], (6, 6))
        self.floor = np.kron(terraces, np.ones((2, 2))) * scene.chance(0.75)
        self.walls, self.floors = scene.surface(WALLS), scene.surface(FLOORS)
        self.trim, self.roof = scene.surface(WALLS, 1.5), scene.surface(WALLS)
        self.liquid = scene.lava(4) if scene.chance(0.75) else scene.surface(("water",), 4)
        self.pillar = scene.mesh(scene.pick(("column", "box", "tube")))
        self.is_cave = scene.chance(0.14)
        self.plants = scene.add(scene.material(("wood",), 1), scene.cutout("leaves"))
        self.bands = [self._band() for _ in range(scene.integer(0, 4))]
        strip = scene.uniform(0.3, self.top - 0.5), scene.uniform(0.04, 0.15), 0.12
        if scene.chance(0.2):
            self.bands.append(_Band(*strip, scene.glows[0]))
        self.has_pillars, self.has_beams, self.has_pipes = map(scene.chance, (0.55, 0.5, 0.3))
        self.clutter, self.rocks = scene.uniform(0.1, 0.9), scene.surface(("rock",), 3)

    def _band(self) -> _Band:
        scene = self.scene
        bottom = scene.pick((0, 0, 1.1, self.top - 0.5, self.top * 0.6))
        height, depth = scene.uniform(0.15, 0.9), scene.uniform(0.1, 0.6)
        return _Band(bottom, height, depth, self.trim + scene.pick((0, 0, 1, 1, 2)))

    def ground(self, x: float, z: float) -> float:
        i, j = (int(np.clip(along / self.cell + 0.5, 0, _CELLS - 1)) for along in (x, z))
        return float(self.floor[i, j])

    def solid_cell(self, i: int, j: int) -> None:
        scene, cell, top = self.scene, self.cell, self.top
        x, z = i * cell, j * cell
        height = top + (0.5 if scene.indoors else scene.pick((0, 0, 0.8, 3)))
        material = self.rocks if self.is_cave else self.walls + (i // 4 + j // 5) % 2
        scene.put("box", (x, -2, z), (cell, height + 2, cell), material)
        if self.is_cave:
            for _ in range(2):
                foot = x, scene.uniform(-1, top * 0.7), z
                size = vector(cell * 1.5, top, cell * 1.5) * scene.uniform(0.8, 1.1)
                scene.put("boulder", foot, size, self.rocks, scene.uniform(0, 6))
            return
        stagger = 0.002 * ((i + 2 * j) % 4)  # so that neighbours' faces never coincide
        for band in self.bands:
            size = vector(cell + band.depth, band.height + stagger, cell + band.depth)
            scene.put("box", (x, band.bottom, z), size, band.material)

    def _dress_wall(self, edge: Array, outward: Array, yaw: float) -> None:
        """`edge` is the middle of the wall's foot."""
        scene, cell, top = self.scene, self.cell, self.top
        along = vector(outward[2], 0, -outward[0]) * cell / 2
        if self.has_pillars and not self.is_cave:
            scene.put(self.pillar, edge + along, (0.7, top - edge[1], 0.7), self.trim + 1)
        if self.has_pipes:
            x, _, z = edge - outward * 0.2 + abs(along)
            bearing, size = QUARTER * abs(outward[2]), (0.25, cell, 0.25)
            scene.put("tube", (x, top * 0.55, z), size, scene.things[0], bearing, QUARTER)
        if scene.chance(0.2):
            position = edge - outward * 0.2 + vector(0, scene.uniform(1.5, 2.8), 0)
            scene.put_lamp(position, scene.uniform(2.5, 7))
        elif scene.chance(0.15):  # a door or a panel
            shape = scene.pick(("arch", "box", "crate"))
            foot = edge + vector(0, scene.pick((0, 0, 1)), 0)
            size = cell * 0.7, scene.uniform(1.2, 3), scene.uniform(0.05, 0.8)
            scene.put(shape, foot, size, scene.pick(scene.things), yaw + QUARTER)
        elif scene.chance(self.clutter * 0.5):
            scene.put_prop(edge - outward * 0.6)

    def _dress_passage(self, edge: Array, outward: Array, yaw: float, rise: float) -> None:
        scene, cell, y = self.scene, self.cell, edge[1]
        if rise > 0.2 and y >= 0 and scene.chance(0.5):
            shape = scene.pick(("stairs", "stairs", "ramp"))
            size = rise * 1.6, rise, cell * scene.pick((0.6, 0.99))
            scene.put(shape, edge - outward * rise * 0.8, size, self.floors + 2, yaw)
        elif rise < -0.5 and scene.chance(0.4):
            foot = edge - outward * 0.1
            scene.put("railing", foot, (cell, 1, 0.08), scene.things[1], yaw + QUARTER)
        elif scene.chance(0.035):
            scene.put("arch", edge, (cell, self.top - y, 0.5), self.trim + 2, yaw + QUARTER)

    def open_cell(self, i: int, j: int) -> None:
        scene, cell, top = self.scene, self.cell, self.top
        x, y, z = i * cell, float(self.floor[i, j]), j * cell
        material = self.liquid if y < 0 else self.floors + int(y > 0.5)
        scene.put("box", (x, -3, z), (cell, 3 + y, cell), material)
        if scene.indoors and scene.chance(0.95):
            ceiling = top - 0.6 if self.floor[j, i] > 0 else top
            roof = self.rocks if self.is_cave else self.roof
            scene.put("box", (x, ceiling, z), (cell, 2, cell), roof)
            if self.has_beams and i % 2:
                scene.put("box", (x, top - 0.9, z), (0.4, 1, cell), self.trim)
        for turn, (di, dj) in enumerate(_SIDES):
            outward = vector(di, 0, dj)
            edge = vector(x, y, z) + outward * cell / 2
            if self.open[i + di, j + dj]:
                self._dress_passage(edge, outward, turn * QUARTER, self.floor[i + di, j + dj] - y)
            else:
                self._dress_wall(edge, outward, turn * QUARTER)
        if y >= 0 and scene.chance(self.clutter * 0.35):
            scene.put_prop((x + scene.uniform(-1, 1), y, z + scene.uniform(-1, 1)))
        if not scene.indoors and scene.chance(0.06):
            scene.put("bush", (x + 1, y, z), (2, 1.6, 2), self.plants)
        if scene.chance(0.07):
            scene.put_lamp((x, top - 0.7, z), scene.uniform(4, 9), visible=scene.indoors)


def level(scene: Scene) -> None:
    plan = _Level(scene)
    for i, j in np.ndindex(_CELLS, _CELLS):
        if plan.open[i, j]:
            plan.open_cell(i, j)
        elif plan.open[max(i - 1, 0) : i + 2, max(j - 1, 0) : j + 2].any():
            plan.solid_cell(i, j)
    cells = np.argwhere(plan.open).tolist()
    for _ in range(40):
        i, j = scene.pick(cells)
        x = i * plan.cell + scene.uniform(-0.6, 0.6)
        y = min(max(plan.floor[i, j], 0) + scene.pick((1.3, 1.6, 1.8, 2.6)), plan.top - 0.8)
        z = j * plan.cell + scene.uniform(-0.6, 0.6)
        scene.add_viewpoint((x, y, z), ground=plan.ground, follows=0.15)


def _furnish_wall(scene: Scene, yaw: float, length: float, distance: float, trim: int) -> None:
    """Images and windows on it, and a row of furniture before it."""
    axes = rotation(yaw)
    scene.put("box", axes @ (0, 0, -distance), (length, 0.12, 0.05), trim, yaw)
    for _ in range(scene.integer(0, 3)):
        foot = axes @ (scene.uniform(-0.4, 0.4) * length, scene.uniform(0.9, 1.5), -distance)
        size = vector(scene.uniform(0.5, 1.5), scene.uniform(0.5, 1.2), 0.05)
        art = scene.glows[0] if scene.chance(0.3) else scene.surface(("skin", "photo", "facade"), 1)
        scene.put("box", foot, size, art, yaw)
        scene.put("box", foot - vector(0, 0.06, 0), size + vector(0.12, 0.12, -0.01), trim, yaw)
    x = -length / 2
    while x < length / 2:
        mesh = scene.mesh("large")
        size = scene.real_size(mesh)
        size = size * min(1, 2.3 / size.max())
        foot = axes @ (x + size[0] / 2, 0, size[2] / 2 + 0.04 - distance)
        material = scene.pick(scene.things)
        scene.put(mesh, foot, size, material, yaw, recolour=scene.sometimes(0.5, 0, 1))
        x += size[0] + scene.uniform(0.02, 1.2)


def _laid_table(scene: Scene, x: float, z: float, material: int) -> None:
    height = scene.uniform(0.4, 0.85)
    scene.put("box", (x, height - 0.05, z), (1.5, 0.05, 0.9), material)
    for dx, dz in ((-1, -1), (-1, 1), (1, -1), (1, 1)):
        scene.put("box", (x + dx * 0.68, 0, z + dz * 0.38), (0.06, height - 0.01, 0.06), material)
        place = x + dx * scene.uniform(0.1, 0.6), height, z + dz * scene.uniform(0, 0.3)
        scene.put_model("small", place)
    pool = scene.pick((PEOPLE, "category Living room", "category Office"))
    beside = x + scene.pick((-1.3, 1.3)), 0, z + scene.uniform(-1, 1)
    scene.put_model(pool, beside, longest=scene.uniform(0.9, 1.8))


def room(scene: Scene) -> None:
    width, depth, height = scene.uniform(3.5, 9), scene.uniform(3.5, 9), scene.uniform(2.5, 3.8)
    scene.indoors, scene.ceiling, scene.clearance = True, height, 1.0
    walls = scene.surface(("plain", "plain", "paint", "wall", "photo", "wood"), 1.5)
    trim, slab = scene.surface(("paint", "wood"), 1), (width + 2, 1, depth + 2)
    floor = scene.surface(("floor", "wood", "wood", "photo", "paint"), 1.5)
    scene.put("box", (0, -1, 0), slab, floor)
    scene.put("box", (0, height, 0), slab, walls + 2)
    rug = scene.uniform(-1, 1), 0, 0
    scene.put("box", rug, (2.5, 0.015, 1.8), scene.surface(("photo", "plain", "skin"), 1))
    for turn, (length, across) in enumerate([(width, depth), (depth, width)] * 2):
        yaw, material = turn * QUARTER, walls if turn else walls + 1
        foot = rotation(yaw) @ (0, 0, -across / 2 - 0.1)
        scene.put("box", foot, (length + 1, height, 0.2), material, yaw)
        _furnish_wall(scene, yaw, length, across / 2, trim)
    for _ in range(scene.integer(1, 4)):
        x, z = scene.uniform(-0.25, 0.25) * width, scene.uniform(-0.25, 0.25) * depth
        _laid_table(scene, x, z, trim + 1)
        scene.put_lamp((x, height - 0.3, z), scene.uniform(2, 5))
    for _ in range(30):
        x, z = scene.uniform(-0.42, 0.42) * width, scene.uniform(-0.42, 0.42) * depth
        eye = x, scene.uniform(1, 2), z
        scene.add_viewpoint(eye, scene.normal(math.atan2(-x, -z), 0.5), scene.normal(-0.22, 0.14))


def closeup(scene: Scene) -> None:
    """A few things or people, seen from near by."""
    scene.indoors, scene.clearance = scene.chance(0.5), 1.0
    scene.put("box", (0, -1, 0), (200, 1, 200), scene.surface((*FLOORS, "paint", "paint"), 2))
    for turn in range(scene.integer(0, 4)):
        foot = rotation(turn * QUARTER) @ (0, 0, scene.uniform(4, 9))
        scene.put("box", foot, (30, 6, 0.3), scene.surface(WALLS), turn * QUARTER)
    for _ in range(scene.integer(4, 30)):
        scene.put_prop((scene.normal(0, 4), 0, scene.normal(0, 4)), scene.uniform(0.4, 1.2))
    scene.put_lamp((scene.uniform(-3, 3), 2.5, scene.uniform(-3, 3)), 5)
    for x, z in scene.rng.uniform(-3, 3, (4, 2)):
        facing, pool = scene.uniform(0, TURN), scene.pick((PEOPLE, PEOPLE, VEHICLES, "any", "any"))
        height = scene.put_model(pool, (x, 0, z), facing, longest=1.8, repainted=0.1)[1]
        for _ in range(4):
            yaw, pitch = scene.normal(facing + math.pi, 0.8), scene.normal(-0.2, 0.15)
            distance = scene.uniform(0.8, 3)
            aim = vector(x, height * (0.85 - 0.13 * distance), z)
            scene.add_viewpoint(aim - rotation(yaw, pitch)[:, 2] * distance, yaw, pitch)
    scene.viewpoints = [scene.viewpoints[n] for n in scene.rng.permutation(len(scene.viewpoints))]
