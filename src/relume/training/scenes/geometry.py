"""A scene as the tracer reads it, and rays through it on the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relume.arrays import Array
from relume.training.scenes import native, records
from relume.training.scenes.library import Library
from relume.training.scenes.shapes import unit

LIBRARY_TABLES = ("nodes", "triangles", "attributes", "model_materials", "texels")


@dataclass(frozen=True)
class Camera:
    """Points of its image are x and y, with pixel p's centre at p + 0.5."""

    eye: Array
    axes: Array  # rows: right, down, forward
    centre: Array  # the principal point
    focal: float  # pixels
    lines: float  # the height of the screen of which the image is a window

    def record(self) -> Array:
        return records.record(records.CAMERA, **vars(self))

    def rays(self, points: Array) -> Array:
        """Unit directions [..., 3] through `points` [..., 2]."""
        return unit((points - self.centre) @ self.axes[:2] + self.axes[2] * self.focal)

    def project(self, positions: Array) -> Array:
        seen = (positions - self.eye) @ self.axes.T
        return self.centre + self.focal * seen[..., :2] / np.maximum(seen[..., 2:], 1e-3)

    def moved(self, step: Array, turn: Array) -> "Camera":
        """`turn` is added to the direction of view."""
        forward = unit(self.axes[2] + turn)
        right = unit(self.axes[0] - forward * (self.axes[0] @ forward))
        axes = np.array([right, np.cross(right, forward), forward])
        return Camera(self.eye + step, axes, self.centre, self.focal, self.lines)


def pixel_centres(width: int, height: int) -> Array:
    """[height, width, 2] float32."""
    return np.dstack([*np.indices((height, width), np.float32)[::-1]]) + 0.5


class Placement(NamedTuple):
    """An instance: a mesh's points go to `matrix @ point + position`."""

    mesh: int
    position: Array
    matrix: Array
    material: int  # the first of three
    recolour: float = 0.0  # as in `records.INSTANCE`


@dataclass(frozen=True)
class Geometry:
    top_nodes: Array
    instances: Array
    materials: Array
    placements: Array  # each instance's place in the list that it was made from
    meshes: Array  # each instance's mesh

    @classmethod
    def assemble(
        cls, library: Library, placements: Sequence[Placement], materials: Sequence[Array]
    ) -> "Geometry":
        mesh, position, matrix, material, recolour = map(np.array, zip(*placements, strict=True))
        roots = library.tables["meshes"]["root"][mesh]
        boxes = library.tables["nodes"][roots]
        middle = position + np.einsum("nij,nj->ni", matrix, (boxes["low"] + boxes["high"]) / 2)
        half = np.einsum("nij,nj->ni", abs(matrix), (boxes["high"] - boxes["low"]) / 2)
        top_nodes, order = native.build_bvh(middle - half, middle + half, 1)
        instances = np.zeros(len(mesh), records.INSTANCE)
        instances["to_mesh"] = inverse = np.linalg.inv(matrix)
        instances["offset"] = -np.einsum("nij,nj->ni", inverse, position)
        instances["root"], instances["material"], instances["recolour"] = roots, material, recolour
        instances["scale"] = np.linalg.norm(matrix, axis=1).mean(1)
        spare = [records.material()] * 2  # so that the last material has three slots too
        return cls(top_nodes, instances[order], np.array([*materials, *spare]), order, mesh[order])

    @property
    def tables(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("top_nodes", "instances", "materials")}

    def _world(self, library: Library) -> Array:
        tables = {name: library.tables[name] for name in LIBRARY_TABLES} | self.tables
        return world({name: table.ctypes.data for name, table in tables.items()})

    def cast(self, library: Library, camera: Camera, points: Array) -> Array:
        """`records.HIT` for each of `points` [..., 2]."""
        points = np.ascontiguousarray(points, np.float32)
        hits = np.empty(points.shape[:-1], records.HIT)
        view = self._world(library).ctypes, camera.record().ctypes
        native.cpu().relume_cast(*view, points.ctypes, hits.size, hits.ctypes)
        return hits

    def shade(self, library: Library, camera: Camera, look: Array, points: Array) -> Array:
        """`records.SAMPLE` for each of `points`, with hard shadows and no baked occlusion."""
        points = np.ascontiguousarray(points, np.float32)
        samples = np.empty(points.shape[:-1], records.SAMPLE)
        view = self._world(library).ctypes, camera.record().ctypes, look.ctypes
        native.cpu().relume_shade(*view, points.ctypes, samples.size, samples.ctypes)
        return samples

    def shade_frame(
        self, library: Library, camera: Camera, look: Array, size: tuple[int, int], samples: int
    ) -> Array:
        """The mean of `samples` x `samples` such samples in each pixel."""
        centres = pixel_centres(*size)
        offsets = pixel_centres(samples, samples).reshape(-1, 2) / samples - 0.5
        shaded = (self.shade(library, camera, look, centres + offset) for offset in offsets)
        total = sum((part.view(np.float32) for part in shaded), np.zeros((), np.float32))
        return (total / len(offsets)).view(records.SAMPLE)


def world(addresses: Mapping[str, int]) -> Array:
    return records.record(records.WORLD, **addresses)


def radiance(samples: Array) -> Array:
    """The game's image in linear light."""
    return samples["diffuse"] + samples["emission"] + samples["rest"]
