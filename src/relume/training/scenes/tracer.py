"""Ray casting through Mitsuba. All shading is done outside it, so its kernels compile once."""

import ctypes.util
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.training.scenes.atlas import Atlas
from relume.training.scenes.mesh import Part, area_vectors, unit
from relume.training.scenes.textures import SIZE


def _mitsuba() -> Any:
    # Left alone, Dr.Jit may pick an older LLVM that cannot compile for recent CPUs.
    if library := ctypes.util.find_library("LLVM-19"):
        os.environ.setdefault("DRJIT_LIBLLVM_PATH", library)
    import drjit
    import mitsuba

    try:
        mitsuba.set_variant("llvm_ad_rgb")
    except ImportError as error:
        raise RelumeError(
            "Mitsuba cannot find LLVM. Install LLVM 19 (Debian: libllvm19), "
            "or set DRJIT_LIBLLVM_PATH to its shared library."
        ) from error
    drjit.set_thread_count(1)  # scenes are spread over processes
    return mitsuba


@dataclass(frozen=True)
class Surface:
    """What a camera's rays hit. Every array starts with [H, W]."""

    hit: Array
    distance: Array
    view: Array  # unit direction of the ray
    position: Array  # lifted off the surface, as a start for further rays
    normal: Array  # for shading; faces the camera
    plane: Array  # the triangle's own normal; faces the camera
    albedo: Array
    mean_albedo: Array  # the texture averaged over about 24 pixels
    gloss: Array
    emission: Array


class Tracer:
    def __init__(self, parts: list[Part]) -> None:
        self._mi = mi = _mitsuba()
        self._corners, self._normals, self._uv = (
            np.concatenate([getattr(part, name) for part in parts], dtype=np.float32)
            for name in ("corners", "normals", "uv")
        )
        self._part = np.repeat(np.arange(len(parts)), [len(part.corners) for part in parts])
        materials = [part.material for part in parts]
        white = np.full((SIZE, SIZE, 3), 255, np.uint8)
        used = [white if m.texture is None else m.texture for m in materials]
        distinct = {id(texture): texture for texture in used}
        self._atlas = Atlas(list(distinct.values()))
        self._texture = np.array([list(distinct).index(id(texture)) for texture in used])
        self._tint = np.array([m.tint for m in materials], np.float32)
        self._finish = np.array([(m.gloss, m.emission) for m in materials], np.float32)
        means = np.array([(texture[::16, ::16].mean((0, 1)) / 255) ** 2.2 for texture in used])
        self.face_albedo = (means * self._tint).astype(np.float32)[self._part]

        areas = area_vectors(self._corners)
        self._planes = unit(areas)
        du, dv = np.moveaxis(self._uv[:, 1:] - self._uv[:, :1], -1, 0)
        uv_area = np.abs(du[:, 0] * dv[:, 1] - du[:, 1] * dv[:, 0])
        self._texels_per_metre = SIZE * np.sqrt(uv_area / (np.linalg.norm(areas, axis=1) + 1e-12))

        count = len(self._corners)
        mesh = mi.Mesh("scene", 3 * count, count)
        buffers = mi.traverse(mesh)
        buffers["vertex_positions"] = mi.Float(self._corners.ravel())
        buffers["faces"] = mi.UInt32(np.arange(3 * count, dtype=np.uint32))
        buffers.update()
        self._scene = mi.load_dict({"type": "scene", "mesh": mesh})

    def cast(self, origin: Array, direction: Array, reach: Array) -> tuple[Array, Array, Array]:
        """Distance (inf for a miss), face and barycentric coordinates of each ray's first hit."""
        import drjit

        mi, shape = self._mi, direction.shape[:-1]

        def columns(vectors: Array) -> list[Any]:
            rows = np.broadcast_to(vectors, direction.shape).reshape(-1, 3)
            return [mi.Float(np.ascontiguousarray(column, np.float32)) for column in rows.T]

        ray = mi.Ray3f(mi.Point3f(*columns(origin)), mi.Vector3f(*columns(direction)))
        ray.maxt = mi.Float(np.broadcast_to(reach, shape).astype(np.float32).ravel())
        found = self._scene.ray_intersect_preliminary(ray)
        results = (found.t, found.prim_index, found.prim_uv.x, found.prim_uv.y)
        drjit.eval(results)
        distance, face, u, v = (np.array(result).reshape(shape) for result in results)
        hit = np.isfinite(distance)
        face, u, v = (np.where(hit, value, 0) for value in (face, u, v))  # a miss leaves garbage
        return distance, face, np.stack([1 - u - v, u, v], -1)

    def plane(self, face: Array, direction: Array) -> Array:
        """The faces' own normals, turned to meet the rays that hit them."""
        plane = self._planes[face]
        return plane * -np.sign(np.einsum("yxc,yxc->yx", plane, direction))[..., None]

    def surface(self, eye: Array, view: Array, focal: float, softness: float) -> Surface:
        """Cast a camera's rays. `focal` is in pixels; `softness` biases the mip level."""
        distance, face, weights = self.cast(eye, view, np.array(1e4))
        hit = np.isfinite(distance)
        distance = np.where(hit, distance, np.float32(1e3))
        plane = self.plane(face, view)
        facing = np.einsum("yxc,yxc->yx", plane, view)
        normal = unit(np.einsum("yxk,yxkc->yxc", weights, self._normals[face]))
        normal[np.einsum("yxc,yxc->yx", normal, plane) < 0] *= -1
        uv = np.einsum("yxk,yxkc->yxc", weights, self._uv[face])
        footprint = self._texels_per_metre[face] * distance / focal / np.sqrt(np.abs(facing) + 0.02)
        lod, part = np.log2(footprint + 1e-6), self._part[face]
        albedo, mean_albedo = (
            self._atlas.sample(self._texture[part], uv, level) * self._tint[part]
            for level in (lod + softness, np.maximum(lod + 4.5, 2.5))
        )
        position = eye + view * distance[..., None] + plane * (1e-3 + 2e-4 * distance[..., None])
        gloss, emission = np.moveaxis(self._finish[part] * hit[..., None], -1, 0)
        return Surface(
            hit, distance, view, position, normal, plane, albedo, mean_albedo, gloss, emission
        )
