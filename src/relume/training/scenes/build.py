"""Random rooms, halls, streets and landscapes, with their lights."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.training.scenes import furniture, mesh, textures
from relume.training.scenes.mesh import Material, Part


@dataclass
class Scene:
    radius: float  # cameras stay this close to the origin
    ceiling: float | None = None
    hills: Array = field(default_factory=lambda: np.zeros((5, 3)))  # amplitude, kx, kz
    parts: list[Part] = field(default_factory=list)
    lamps: list[tuple[Array, Array]] = field(default_factory=list)  # position, linear colour
    sights: list[Array] = field(default_factory=list)  # points worth aiming a camera at

    def ground(self, points: Array) -> Array:
        """`points` [..., 3] dropped onto the terrain."""
        height = np.sin(points[..., ::2] @ self.hills[:, 1:].T) @ self.hills[:, 0]
        return np.stack([points[..., 0], height, points[..., 2]], -1)


class _Builder:
    def __init__(self, rng: Generator, items: list[furniture.Item], scene: Scene) -> None:
        self.rng, self.items, self.scene = rng, items, scene
        self.photographs = furniture.photographs(rng, items)
        self.palette = [self.built() for _ in range(5)]

    def built(self) -> Material:
        rng = self.rng
        if rng.random() < 0.1:
            return self.painted()
        if self.photographs and rng.random() < 0.1:
            return Material(self.photographs[rng.integers(len(self.photographs))])
        return Material(textures.surface(rng, self.photographs), gloss=rng.choice([0, 0, 0.4]))

    def natural(self, kind: str) -> Material:
        return Material(textures.surface(self.rng, self.photographs, natural=True, kind=kind))

    def painted(self) -> Material:
        return Material(tint=tuple(textures.colour(self.rng) ** 2.2), gloss=self.rng.random())

    def pick(self) -> tuple[Material, float]:
        """A material of the scene's palette, and the metres over which it repeats."""
        return self.palette[self.rng.integers(len(self.palette))], self.rng.uniform(1.0, 3.5)

    def spot(self, reach: float = 1.0) -> Array:
        return self.scene.ground(self.rng.uniform(-1, 1, 3) * self.scene.radius * reach)

    def add(self, parts: list[Part], at: Array, turn: float = 0.0, scale: float = 1.0) -> None:
        self.scene.parts += [part.placed(at, turn, scale) for part in parts]
        self.scene.sights.append(at + np.array([0, 0.6, 0]))

    def props(self, count: int, categories: tuple[str, ...] = ()) -> None:
        rng = self.rng
        items = [item for item in self.items if item.category in categories] or self.items
        for index in rng.integers(len(items), size=count):
            item, parts = items[index], list(furniture.load(items[index]))
            if rng.random() < 0.35:
                parts = [p if p.material.texture is not None else self.repaint(p) for p in parts]
            longest = max(item.size)
            scale = np.clip(longest, rng.uniform(0.7, 1.8), 4.5) / longest
            self.add(parts, self.spot(0.9), rng.uniform(0, 7), scale)

    def repaint(self, part: Part) -> Part:
        if self.rng.random() < 0.6:
            return replace(part, material=self.painted())
        return replace(mesh.faceted(part.corners, self.pick()[0]), normals=part.normals)

    def structures(self, count: int, height: float) -> None:
        """Crates, stairs, columns, arches, pergolas and balls."""
        rng = self.rng
        for kind in rng.integers(7, size=count):
            look = self.pick()
            w, h, d = rng.uniform(0.3, 1.2), rng.uniform(0.3, 1.8), rng.uniform(0.3, 1.2)
            if kind == 0:
                steps = range(rng.integers(3, 9))
                parts = [
                    _box((-w, -1, 0.3 * i), (w, 0.2 + 0.2 * i, 3 + i / 99), look) for i in steps
                ]
            elif kind == 1:
                radii = np.repeat(rng.uniform(0.2, 0.5, 5), 3)
                heights = np.sort(rng.uniform(0, height, 15))
                parts = [mesh.lathe(np.r_[radii[0], radii, 0], np.r_[-1, heights, height], *look)]
            elif kind == 2:
                w += 0.5
                parts = [_box((x, -1, -d / 2), (x + 0.5, h, d / 2), look) for x in (-w - 0.5, w)]
                parts.append(mesh.arch(w, 0.5, d, *look).placed(np.array([0, h, 0])))
            elif kind == 3:
                posts = np.arange(0, 4, rng.uniform(0.3, 1.0))
                parts = [_box((x, -1, 0), (x + 0.14, h + 0.6, 0.14), look) for x in posts]
                parts.append(_box((-0.2, h + 0.6, -0.05), (4, h + 0.75, 2 * d - 0.4), self.pick()))
            elif kind == 4:
                ball = mesh.boulder(rng, self.painted(), 0, 1)
                parts = [ball.placed(np.array([0, w * 0.4, 0]), 0, w / 2)]
            else:
                parts = [_box((-w, -1, -d), (w, h, d), look)]
                parts.append(
                    _box((-w - 0.1, h, -d - 0.1), (w + 0.1, h + 0.15, d + 0.1), self.pick())
                )
            self.add(parts, self.spot(), rng.choice([0, np.pi / 2, rng.uniform(0, 7)]))

    def facade(self, length: float, height: float) -> list[Part]:
        """A wall along x that faces +z, with ledges, pilasters and framed windows."""
        rng, trim, half = self.rng, self.pick(), length / 2
        parts = [_box((-half, -2, -3), (half, height, 0), self.pick())]
        for y in (0.0, rng.uniform(2.2, 3.0), height - 0.3):
            if rng.random() < 0.65:
                ledge = (half, y + rng.uniform(0.12, 0.5), rng.uniform(0.05, 0.5))
                parts.append(_box((-half, y, 0), ledge, trim))
        bay, pier, pane = rng.uniform(1.8, 3.5), rng.choice([0, 0.15, 0.45]), self.painted()
        floors = np.arange(1.0, height - 1.5, 2.8) if rng.random() < 0.6 else np.empty(0)
        for x in np.arange(-half, half - 1.6, bay):
            if pier:
                parts.append(_box((x, -2, 0), (x + 0.4, height, pier), trim))
            for y in floors:
                parts.append(_box((x + 0.7, y, 0), (x + 1.6, y + 1.2, 0.02), (pane, 1.0)))
                parts += [
                    _box((x + 0.6, v - 0.1, 0), (x + 1.7, v, 0.2), trim) for v in (y, y + 1.3)
                ]
                parts += [
                    _box((u, y, 0), (u + 0.1, y + 1.2, 0.1), trim) for u in (x + 0.6, x + 1.6)
                ]
        return parts

    def enclosure(self, height: float, chance: float) -> None:
        radius = self.scene.radius
        for turn in np.arange(4) * np.pi / 2:
            if self.rng.random() < chance:
                at = -(radius + 0.3) * np.array([np.sin(turn), 0, np.cos(turn)])
                self.add(self.facade(2 * radius + 1, height), at, turn)

    def lamps(self, count: int) -> None:
        rng = self.rng
        for _ in range(count):
            hue = textures.colour(rng, "bright") if rng.random() < 0.4 else np.array([1, 0.85, 0.6])
            light = (hue / hue.max()) ** 2.2
            glowing = Material(tint=tuple(light + 0.1), emission=rng.uniform(1.5, 6))
            at = self.spot() + np.array([0, rng.uniform(0.2, 2.4), 0])
            size = rng.uniform(0.05, 0.25, 3) * rng.permutation([1, 1, rng.choice([1, 3])])
            bulb = mesh.boulder(rng, glowing, 0, 1).placed(np.zeros(3), 0, size.min() * 1.5)
            self.add([bulb if rng.random() < 0.4 else mesh.box(-size, size, glowing, 1)], at)
            self.scene.lamps.append((at, light))

    def terrain(self, material: Material) -> None:
        axis = np.sinh(np.linspace(-3, 3, 70)) * self.scene.radius * 0.6
        x, z = np.meshgrid(axis, axis, indexing="ij")
        points = self.scene.ground(np.stack([x, x * 0, z], -1))
        part = mesh.sheet(points, material, 1)
        self.scene.parts.append(replace(part, uv=part.corners[..., ::2] / self.rng.uniform(1.5, 5)))

    def plants(self, count: int) -> None:
        rng, bark = self.rng, self.natural("earth")
        greens, flat = [self.natural("plant") for _ in range(3)], rng.random() < 0.5
        for _ in range(count):
            green, trunk = greens[rng.integers(3)], rng.choice([0.3, rng.uniform(1.5, 4.5)])
            clumps = rng.normal(size=(rng.integers(1, 9), 3)) * (0.3 + trunk / 6) + [0, trunk, 0]
            leaf = rng.choice([0.15, 0.25, 0.45, 0.9])
            reach = mesh.unit(rng.normal(size=(int(260 / leaf), 3)))
            roots = clumps[rng.integers(len(clumps), size=len(reach))] + reach * 0.45
            reach = (reach + rng.normal(size=reach.shape) * 0.5 - [0, 0.4, 0]) * leaf
            radii = np.array([1.6, 1.0, 0.9, 0.5]) * trunk / 14
            stem = mesh.lathe(radii, np.array([-0.3, 0.1, 0.6, 1]) * trunk, bark, 1.0, 8)
            crown = mesh.leaves(rng, roots, reach, leaf * rng.uniform(0.1, 0.3), green, flat)
            self.add([stem, crown], self.spot(1.4))
        for _ in range(count // 2):
            scatter = rng.normal(size=(1200, 3)) * rng.uniform(0.2, 1.2)
            blades = (rng.normal(size=(1200, 3)) * 0.25 + [0, 1, 0]) * rng.uniform(0.15, 0.8)
            roots = self.scene.ground(self.spot() + scatter)
            self.scene.parts.append(mesh.leaves(rng, roots, blades, 0.015, greens[0], flat))

    def rocks(self, count: int) -> None:
        rng, stone = self.rng, self.natural(str(self.rng.choice(["earth", "grey"])))
        for size in rng.choice([0.15, 0.3, 0.6, 1.2, 3.0], count):
            rock = mesh.boulder(rng, stone, rng.uniform(0.1, 0.25), 2.5 / size)
            self.add([rock], self.spot(1 + size / 3), 0, size)


def _box(low: tuple[float, ...], high: tuple[float, ...], look: tuple[Material, float]) -> Part:
    return mesh.box(np.array(low), np.array(high), *look)


def build(rng: Generator, items: list[furniture.Item]) -> Scene:
    kind = rng.choice(["room", "hall", "street", "landscape"], p=[0.15, 0.25, 0.3, 0.3])
    scene = Scene(radius=rng.uniform(3, 5) if kind == "room" else rng.uniform(6, 11))
    builder = _Builder(rng, items, scene)
    outdoors = ("Exterior", "Vehicles", "Characters")
    if kind in ("room", "hall"):
        scene.ceiling = top = rng.uniform(2.8, 3.5) if kind == "room" else rng.uniform(4, 7)
        builder.terrain(builder.built())
        builder.enclosure(top, 1.0)
        edge, beam = scene.radius + 1, builder.pick()
        scene.parts.append(_box((-edge, top, -edge), (edge, top + 1, edge), builder.pick()))
        for x in np.arange(-edge, edge, rng.uniform(1.5, 5)):
            scene.parts.append(_box((x, top - 0.3, -edge), (x + 0.3, top, edge), beam))
        builder.props(16 if kind == "room" else 10)
        builder.props(3, ("Characters",))
        builder.structures(1 if kind == "room" else 18, top)
    elif kind == "street":
        builder.terrain(builder.built() if rng.random() < 0.6 else builder.natural("any"))
        builder.enclosure(rng.uniform(3.5, 9), 0.7)
        builder.props(14, outdoors)
        builder.structures(14, 4)
        builder.plants(int(rng.integers(0, 8)))
    else:
        scene.hills = rng.normal(size=(5, 3)) * [rng.uniform(0.1, 0.7), 0.17, 0.17]
        builder.terrain(builder.natural(str(rng.choice(["earth", "plant", "any"]))))
        builder.props(10, outdoors)
        builder.structures(4, 3)
        builder.plants(int(rng.integers(6, 40)))
        builder.rocks(int(rng.integers(10, 45)))
    builder.lamps(int(rng.integers(3, 9) if scene.ceiling else rng.integers(0, 5)))
    return scene
