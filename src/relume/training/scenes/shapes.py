"""Procedural meshes. Each fills about the box [-.5, .5] x [0, 1] x [-.5, .5], with y up."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from relume.arrays import Array
from relume.training.scenes.textures import noise

TERRAIN_CELLS = 96  # along a side
FIRST_SLOT, SECOND_SLOT = -1, -2  # the instance's materials. From 0 up: the library's
Profile = Sequence[tuple[float, float]]  # radius and height
_UP = np.array([0, 1, 0])


class Mesh(NamedTuple):
    corners: Array  # [N, 3, 3]
    normals: Array  # [N, 3, 3]
    uv: Array  # [N, 3, 2]
    material: Array  # [N]
    cutout: Array  # [N] bool: whether the texture's alpha is tested


class Terrain(NamedTuple):
    mesh: Mesh  # u is the signed distance from the road
    heights: Array  # [z, x] at the vertices
    road: Array  # the x of its middle, by z


def unit(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-20)


def mesh(
    corners: Array,
    uv: Array | None = None,
    material: int = FIRST_SLOT,
    *,
    crease: float = 0.75,
    cutout: bool = False,
    size: ArrayLike = 1.0,
) -> Mesh:
    """Normals are smoothed where the cosine to the face's, at the real `size`, is over `crease`."""
    corners, scale = corners.astype(np.float32), np.asarray(size, np.float32)
    a, b, c = np.moveaxis(corners * scale, 1, 0)
    flat = unit(np.cross(b - a, c - a)).repeat(3, 0)
    cells = np.round(corners.reshape(-1, 3) * 4000).astype(np.int64)
    _, vertex = np.unique(cells @ (1, 1 << 20, 1 << 40), return_inverse=True)
    smooth = unit(np.stack([np.bincount(vertex, axis) for axis in flat.T], 1))[vertex]
    normals = np.where((smooth * flat).sum(-1, keepdims=True) > crease, smooth, flat) * scale
    count = len(corners)
    uv = np.zeros((count, 3, 2)) if uv is None else uv
    return Mesh(
        corners, normals.reshape(-1, 3, 3), uv, np.full(count, material), np.full(count, cutout)
    )


def join(*meshes: Mesh) -> Mesh:
    return Mesh(*(np.concatenate(field) for field in zip(*meshes, strict=True)))


def _triangulate(grid: Array) -> Array:
    """[rows, columns, C] vertices as [N, 3, C]."""
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    halves = np.stack([np.stack([a, b, c], 2), np.stack([a, c, d], 2)])
    return halves.reshape(-1, 3, grid.shape[-1])


def _revolve(profile: Profile, sides: int) -> Array:
    angle = (np.arange(sides + 1) + 0.5) * 2 * np.pi / sides
    radius, y = np.array(profile, float).T[..., None]
    return np.stack(np.broadcast_arrays(radius * np.cos(angle), y, radius * np.sin(angle)), -1)


def _lathe(profile: Profile, sides: int, crease: float = 0.8) -> Mesh:
    return mesh(_triangulate(_revolve(profile, sides)), crease=crease)


def _extrude(outline: Sequence[tuple[float, float, float]]) -> Mesh:
    """A strip of (x, bottom, top), one unit thick."""
    x, bottom, top = np.array(outline, float).T
    section = ((bottom, -0.5), (top, -0.5), (top, 0.5), (bottom, 0.5), (bottom, -0.5))
    grid = np.stack([np.stack([x, y, np.full_like(x, z)], -1) for y, z in section], 1)
    caps = [_triangulate(grid[end, [0, 1, 3, 2]].reshape(2, 2, 3)) for end in (0, -1)]
    return mesh(np.concatenate([_triangulate(grid), *caps]), crease=0.97)


def _box(size: ArrayLike = 1.0, foot: ArrayLike = 0.0) -> Mesh:
    box, scale = _extrude([(-0.5, 0, 1), (0.5, 0, 1)]), np.asarray(size)
    return box._replace(corners=box.corners * scale + foot, normals=box.normals / scale)


def _cards(centres: Array, across: Array, along: Array, normals: Array | None = None) -> Mesh:
    """Alpha-tested quads. With `normals` they are foliage, which takes the second material."""
    quad = np.array([(-1, -1), (1, -1), (1, 1), (-1, -1), (1, 1), (-1, 1)], float)
    corners = centres[:, None] + quad[:, :1] * across[:, None] + quad[:, 1:] * along[:, None]
    uv = np.tile(0.5 + quad * (0.495, -0.495), (len(centres), 1)).reshape(-1, 3, 2)
    slot = FIRST_SLOT if normals is None else SECOND_SLOT
    cards = mesh(corners.reshape(-1, 3, 3), uv, slot, cutout=True)
    if normals is None:
        return cards
    return cards._replace(normals=np.repeat(unit(normals), 6, 0).reshape(-1, 3, 3))


_BALL = [(0.5 * np.sin(t), 0.5 - 0.5 * np.cos(t)) for t in np.linspace(0, np.pi, 15)]
_RING = [(0.4 + 0.1 * np.cos(t), 0.5 + 0.5 * np.sin(t)) for t in np.linspace(0, 2 * np.pi, 11)]


def _framed_crate() -> Mesh:
    beams = []
    for axis in range(3):
        size = np.roll((1.0, 0.12, 0.12), axis)
        for a, b in ((-0.44, -0.44), (-0.44, 0.44), (0.44, -0.44), (0.44, 0.44)):
            beams.append(_box(size, np.roll((0, a, b), axis) + _UP * (1 - size[1]) / 2))
    return join(_box(0.92, (0, 0.04, 0)), *beams)


def _column(rng: Generator) -> Mesh:
    heights = np.sort(rng.random(rng.integers(2, 8)))
    radii = rng.uniform(0.28, 0.5, len(heights) + 1)
    profile = [(0.0, 0.0), (radii[0], 0.0)]
    for y, below, above in zip(heights, radii[:-1], radii[1:], strict=True):
        profile += [(below, y), (above, min(y + 0.02, 1))]
    return _lathe([*profile, (radii[-1], 1), (0, 1)], rng.choice([4, 6, 8, 16, 24]))


def _stairs(steps: int) -> Mesh:
    edges = [(step + end, step + 1) for step in range(steps) for end in (0, 0.999)]
    return _extrude([(x / steps - 0.5, 0, y / steps) for x, y in edges])


def _arch(radius: float, rise: float) -> Mesh:
    curve = [(-radius * np.cos(t), 0.55 + rise * np.sin(t), 1) for t in np.linspace(0, np.pi, 13)]
    return _extrude([(-0.5, 0, 1), (-radius, 0, 1), *curve, (radius, 0, 1), (0.5, 0, 1)])


def _railing(posts: int) -> Mesh:
    rails = _box((1, 0.07, 1), (0, 0.93, 0)), _box((1, 0.05, 0.6), (0, 0.45, 0))
    return join(
        *rails, *(_box((0.025, 1, 0.8), (x, 0, 0)) for x in np.linspace(-0.48, 0.48, posts))
    )


def _directions(rng: Generator, count: int) -> Array:
    return unit(rng.standard_normal((count, 3)))


def _boulder(rng: Generator) -> Mesh:
    points = _revolve(_BALL[:: rng.choice([1, 1, 2])], rng.choice([7, 12, 20])) - 0.5 * _UP
    swell = np.ones(points.shape[:2])
    for frequency in (3, 4, 5, 8, 12, 16):
        swell += np.sin(points @ rng.normal(0, frequency, 3) + rng.uniform(0, 6)) * 0.3 / frequency
    points *= swell[..., None]
    for normal in _directions(rng, int(rng.integers(0, 12))):  # flat facets
        points -= np.maximum(points @ normal - 0.36, 0)[..., None] * normal
    return mesh(_triangulate(points + 0.3 * _UP), crease=rng.choice([0.3, 0.95]))


def _crown(rng: Generator, height: float) -> Mesh:
    count = int(rng.integers(14, 70))
    clumps = _directions(rng, 6) * 0.2
    offsets = clumps[rng.integers(6, size=count)] + _directions(rng, count) * 0.14
    across, size = _directions(rng, count), 0.75 / count**0.4
    along = unit(np.cross(across, rng.standard_normal((count, 3))))
    centres = offsets * (1, 0.8, 1) + height * _UP
    return _cards(centres, across * size, along * size, offsets + 0.15 * _UP)


def _spiral(count: int) -> tuple[Array, Array]:
    """Level directions, a golden angle apart, and those at right angles to them."""
    angle = np.arange(count) * 2.4
    outward = np.stack([np.cos(angle), np.zeros(count), np.sin(angle)], 1)
    return outward, np.cross(outward, _UP)


def _fronds(height: ArrayLike, reach: ArrayLike, slope: Array) -> Mesh:
    outward, sideways = _spiral(len(slope))
    height, reach = np.reshape(height, (-1, 1)), np.reshape(reach, (-1, 1))
    along = (outward + slope[:, None] * _UP) * reach
    return _cards(along + height * _UP, sideways * reach * 0.6, along, outward + _UP)


def _fir(rng: Generator) -> Mesh:
    heights = np.linspace(0.22, 0.98, rng.integers(25, 70))
    return _fronds(heights, 0.27 * (1.12 - heights), rng.uniform(-0.6, -0.1, len(heights)))


def _tuft() -> Mesh:
    (outward, sideways), up = _spiral(3), np.tile(0.5 * _UP, (3, 1))
    return _cards(up + outward * 0.08, sideways * 0.5, up, up)


def terrain(rng: Generator) -> Terrain:
    """Hills, with a road's bed that winds along z."""
    z, x = np.indices((TERRAIN_CELLS + 1, TERRAIN_CELLS + 1)) / TERRAIN_CELLS - 0.5
    hills = noise(rng, rng.uniform(1.9, 2.7), rng.uniform(2, 6))
    if rng.random() < 0.4:  # terraces
        hills = hills + 0.15 * np.sin(hills * 6)
    hills = cv2.resize(hills, x.shape, interpolation=cv2.INTER_AREA) * 0.16 + 0.4
    road = rng.uniform(0.02, 0.1) * np.sin(z * rng.uniform(5, 14) + rng.uniform(0, 6))
    bank = np.clip((abs(x - road) - 0.028) / rng.uniform(0.015, 0.12), 0, 1)
    bed = 0.3 + 0.05 * np.sin(z * 9)
    heights = bed + (hills + rng.choice([0, 0, 0.4]) - bed) * bank * bank * (3 - 2 * bank)
    grid = _triangulate(np.stack([x, heights, z, x - road, z], -1))
    crease = -1 if rng.random() < 0.85 else 2  # all smooth, or low-poly
    ground = mesh(grid[..., :3], grid[..., 3:], crease=crease, size=(1, 0.15, 1))
    return Terrain(ground, heights, road[:, 0])


def primitives(rng: Generator) -> dict[str, list[Mesh]]:
    """Variants by name. A plant's first material is bark, and its second leaves."""
    trunk = _lathe([(0.07, -0.05), (0.04, 0.1), (0.03, 0.5), (0.01, 0.85)], 7, 0.5)
    half_up, plants = 0.5 * _UP[None], range(12)
    return {
        "box": [_box()],
        "crate": [_box(), _framed_crate()],
        "tube": [_lathe([(0, 0), (0.5, 0), (0.5, 1), (0, 1)], n) for n in (6, 8, 16, 24)],
        "column": [_column(rng) for _ in range(40)],
        "cone": [_lathe([(0, 0), (0.5, 0), (0, 1)], n) for n in (4, 6, 16)],
        "ball": [_lathe(_BALL, 24)],
        "ring": [_lathe(_RING, 24, 0.5)],
        "ramp": [_extrude([(-0.5, 0, 0.001), (0.5, 0, 1)])],
        "roof": [_extrude([(-0.5, 0, 0.05), (0, 0, 1), (0.5, 0, 0.05)])],
        "stairs": [_stairs(steps) for steps in (3, 5, 8, 12)],
        "arch": [_arch(0.4, 0.35), _arch(0.3, 0.25), _arch(0.42, 0.1)],
        "railing": [_railing(posts) for posts in (3, 8, 16)],
        "card": [_cards(half_up, np.array([[0.5, 0, 0]]), half_up)],
        "boulder": [_boulder(rng) for _ in range(60)],
        "tree": [join(trunk, _crown(rng, 0.65)) for _ in plants],
        "bush": [_crown(rng, 0.3) for _ in plants],
        "fir": [join(trunk, _fir(rng)) for _ in plants],
        "palm": [join(trunk, _fronds(0.85, 0.26, rng.uniform(-0.5, 0.5, 14))) for _ in plants],
        "fern": [_fronds(0, 0.26, rng.uniform(0.5, 1.8, 10)) for _ in plants],
        "tuft": [_tuft()] * len(plants),
    }
