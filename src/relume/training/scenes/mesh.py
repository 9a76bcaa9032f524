"""Triangle soups with materials, and the shapes that scenes are built from. Y is up."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from relume.arrays import Array


@dataclass(frozen=True, eq=False)
class Material:
    texture: Array | None = None  # [256, 256, 3] uint8 sRGB, repeating
    tint: tuple[float, ...] = (1.0, 1.0, 1.0)  # linear
    gloss: float = 0.0
    emission: float = 0.0


@dataclass(frozen=True)
class Part:
    """F triangles of one material."""

    corners: Array  # [F, 3, 3]
    normals: Array  # [F, 3, 3]
    uv: Array  # [F, 3, 2]
    material: Material

    def placed(self, at: Array, turn: float = 0.0, scale: float = 1.0) -> "Part":
        c, s = np.cos(turn), np.sin(turn)
        rotation = np.array([[c, 0, -s], [0, 1, 0], [s, 0, c]], np.float32)
        corners = self.corners.reshape(-1, 3) @ (rotation * np.float32(scale)) + np.float32(at)
        normals = self.normals.reshape(-1, 3) @ rotation
        return replace(self, corners=corners.reshape(-1, 3, 3), normals=normals.reshape(-1, 3, 3))


def unit(vectors: Array) -> Array:
    length = np.sqrt(np.einsum("...c,...c->...", vectors, vectors))
    return vectors / np.maximum(length, 1e-12)[..., None]


def area_vectors(corners: Array) -> Array:
    """Each triangle's normal, with twice its area as the length."""
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])


def faceted(corners: Array, material: Material, tile: float = 1.0) -> Part:
    """Flat-shaded triangles, textured along their dominant axis, repeating every `tile` metres."""
    normals = unit(area_vectors(corners))
    axes = np.array([[2, 1], [0, 2], [0, 1]])[np.abs(normals).argmax(1)]
    uv = np.take_along_axis(corners, axes[:, None, :], axis=2) / tile
    return Part(corners, np.repeat(normals[:, None], 3, axis=1), uv, material)


def _triangulate(grid: Array) -> Array:
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    halves = np.concatenate([np.stack([a, b, c], 2), np.stack([a, c, d], 2)])
    return halves.reshape(-1, 3, grid.shape[-1])


def sheet(points: Array, material: Material, tile: float) -> Part:
    """A smooth-shaded surface through a grid of points [U, V, 3]."""
    along_u, along_v = np.gradient(points, axis=(0, 1))
    steps = (np.linalg.norm(d, axis=-1).mean() / tile for d in (along_u, along_v))
    v, u = (index * step for index, step in zip(np.indices(points.shape[:2]), steps, strict=True))
    normals = unit(np.cross(along_u, along_v))
    uv = np.stack([u, v], -1)
    return Part(_triangulate(points), _triangulate(normals), _triangulate(uv), material)


def box(low: Array, high: Array, material: Material, tile: float) -> Part:
    points = np.where(np.indices((2, 2, 2)).reshape(3, -1).T, high, low).reshape(2, 2, 2, 3)
    sides = [points.take(side, axis) for axis in range(3) for side in (0, 1)]
    return faceted(np.concatenate([_triangulate(side) for side in sides]), material, tile)


def lathe(radii: Array, heights: Array, material: Material, tile: float, sides: int = 16) -> Part:
    angle = np.linspace(0, 2 * np.pi, sides + 1)
    x, z = np.outer(radii, np.cos(angle)), np.outer(radii, np.sin(angle))
    return sheet(np.stack([x, np.broadcast_to(heights[:, None], x.shape), z], -1), material, tile)


def arch(radius: float, thickness: float, depth: float, material: Material, tile: float) -> Part:
    angle = np.linspace(0, np.pi, 11)
    reach = radius + thickness * np.array([0, 1, 1, 0, 0])
    x, y = np.outer(reach, np.cos(angle)), np.outer(reach, np.sin(angle))
    z = np.broadcast_to(depth * np.array([-1, -1, 1, 1, -1])[:, None] / 2, x.shape)
    return faceted(_triangulate(np.stack([x, y, z], -1)), material, tile)


def waves(rng: Generator, points: Array, wavelength: float, octaves: int = 4) -> Array:
    """A smooth random function of position, of about unit size."""
    total = np.zeros(points.shape[:-1])
    for octave in range(octaves):
        directions = rng.normal(size=(points.shape[-1], 4)) * 2**octave * 4 / wavelength
        total += np.sin(points @ directions + rng.uniform(0, 7, 4)).sum(-1) / 2 ** (octave + 1)
    return total


def boulder(rng: Generator, material: Material, roughness: float, tile: float) -> Part:
    """A ball of radius 1, dented by `roughness`."""
    rings = int(rng.choice([7, 12, 24]))
    polar, angle = np.meshgrid(
        np.linspace(0, np.pi, rings), np.linspace(0, 2 * np.pi, 2 * rings), indexing="ij"
    )
    ring = np.sin(polar)
    points = np.stack([ring * np.cos(angle), np.cos(polar), ring * np.sin(angle)], -1)
    points *= 1 + roughness * waves(rng, points, 3.0)[..., None]
    part = sheet(points * rng.uniform(0.6, 1.2, 3), material, tile)
    return faceted(part.corners, material, tile) if roughness and rng.random() < 0.3 else part


def leaves(
    rng: Generator, roots: Array, reach: Array, width: float, material: Material, flat: bool
) -> Part:
    """A diamond from each root to root + reach. Games often light them all alike (`flat`)."""
    side = unit(np.cross(reach, rng.normal(size=reach.shape))) * width
    left, right, tips = roots + 0.4 * reach - side, roots + 0.4 * reach + side, roots + reach
    corners = np.concatenate([np.stack([roots, left, right], 1), np.stack([left, tips, right], 1)])
    part = faceted(corners, material, 2.0)
    return replace(part, normals=np.broadcast_to([0.0, 1.0, 0.0], corners.shape)) if flat else part
