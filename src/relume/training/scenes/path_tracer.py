"""A view under full path tracing, to score models against light that did not teach them.

Mitsuba casts every ray, and light is carried here. Only the first hit's texture, and what is not
diffuse light (highlights, glowing things, fog and sky), come from the game's own shading.
"""

import ctypes.util
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyoidn
from numpy.random import Generator

from relume.arrays import LUMA, Array
from relume.errors import RelumeError
from relume.training.scenes import textures
from relume.training.scenes.geometry import pixel_centres
from relume.training.scenes.library import Library
from relume.training.scenes.shapes import unit
from relume.training.scenes.views import SceneViews, View

_BOUNCES = 3
_FAR = 1e4  # metres
_SUN_RADIUS = 0.05  # radians
_LAMP_RADIUS, _UNDER_CEILING = 0.15, 0.7  # metres
_MOST_CUTOUTS = 16  # that a ray passes through; the next one stops it


def load_mitsuba() -> Any:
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


def plain(view: View) -> View:
    """Without a HUD, and without the game's stand-ins for light that the paths would undo."""
    look = view.look.copy()
    look["baked_occlusion"] = look["bump"] = look["flat"] = 0
    return replace(view, look=look, hud=None)


class Hits(NamedTuple):
    distance: Array  # [N], infinite for a miss
    face: Array  # [N]
    weights: Array  # [N, 3] barycentric


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("nc,nc->n", a, b)[:, None]


def _spheres(rng: Generator, points: int, count: int) -> Iterator[Array]:
    """`count` well-spread points of the unit sphere for each of so many points.

    One added to a normal gives a cosine-weighted direction.
    """
    jitter = rng.random((2, points), np.float32)
    for ray in range(count):
        y = 2 * (ray + jitter[0]) / count - 1
        angle, ring = 2 * np.pi * (jitter[1] + ray * 0.618), np.sqrt(np.maximum(1 - y * y, 0))
        yield np.stack([ring * np.cos(angle), y, ring * np.sin(angle)], -1)


def _from_lamp(lamp: Array, position: Array, normal: Array) -> Array:
    """The share of its light that would reach each point, with the game's falloff."""
    offset = lamp["position"] - position
    squared = _dot(offset, offset)
    facing = np.maximum(_dot(offset, normal), 0) / np.sqrt(squared + 1e-6)
    return facing / (1 + squared / lamp["reach"] ** 2) ** 2


class PathTracer:
    """A scene's instances, as one mesh in Mitsuba."""

    def __init__(self, library: Library, scene_views: SceneViews) -> None:
        self._mitsuba, self._library, self._shoot = load_mitsuba(), library, scene_views
        tables, instances = library.tables, scene_views.geometry.instances
        meshes = tables["meshes"][scene_views.geometry.meshes]
        self._instance = np.repeat(np.arange(len(meshes)), meshes["count"])  # by face
        self._triangle = np.concatenate([m["first"] + np.arange(m["count"]) for m in meshes])
        corners = []
        for mesh, instance in zip(meshes, instances, strict=True):
            own = tables["triangles"][mesh["first"] :][: mesh["count"]]
            local = own["corner"][:, None] + np.insert(own["edges"], 0, 0, axis=1)
            to_world = np.linalg.inv(instance["to_mesh"])
            corners.append((local.reshape(-1, 3) - instance["offset"]) @ to_world.T)
        vertices = np.concatenate(corners)
        a, b, c = (vertices[n::3] for n in range(3))
        self._planes = unit(np.cross(b - a, c - a))
        self._read_materials()

        mi = self._mitsuba
        whole = mi.Mesh("scene", len(vertices), len(vertices) // 3)
        buffers = mi.traverse(whole)
        buffers["vertex_positions"] = mi.Float(vertices.ravel())
        buffers["faces"] = mi.UInt32(np.arange(len(vertices), dtype=np.uint32))
        buffers.update()
        self._scene = mi.load_dict({"type": "scene", "mesh": whole})

    def _read_materials(self) -> None:
        """Each face's mean albedo, whether it is a lamp's, and its cut-out texture or -1."""
        tables, geometry = self._library.tables, self._shoot.geometry
        materials = np.concatenate([geometry.materials, tables["model_materials"]])
        part = tables["triangles"]["material"][self._triangle]
        keeps_own = (part >= 0) & (geometry.instances["recolour"][self._instance] >= 0)
        slot = np.where(part < 0, -1 - part, part % 3)
        given = geometry.instances["material"][self._instance] + slot
        number = np.where(keeps_own, len(geometry.materials) + part, given)
        texture = materials["texture"]
        coarsest = tables["texels"][texture, -1:].view(np.uint8)[:, :3] / np.float32(255)
        colour = np.where(texture[:, None] >= 0, coarsest**2, 1)
        grey = (colour @ LUMA)[:, None]
        colour = (grey + (colour - grey) * materials["saturation"][:, None]) * materials["tint"]
        self._albedo = colour.clip(0.004, 0.92)[number]
        self._is_lamp = ((materials["emission"] > 0) & (texture < 0))[number]
        self._cutout = np.where(tables["triangles"]["cutout"][self._triangle], texture[number], -1)

    def _intersect(self, origin: Array, direction: Array, reach: Array) -> Hits:
        import drjit

        mi = self._mitsuba

        def columns(rows: Array) -> list[Any]:
            return [mi.Float(np.ascontiguousarray(column, np.float32)) for column in rows.T]

        ray = mi.Ray3f(mi.Point3f(*columns(origin)), mi.Vector3f(*columns(direction)))
        ray.maxt = mi.Float(reach.astype(np.float32))
        found = self._scene.ray_intersect_preliminary(ray)
        results = (found.t, found.prim_index, found.prim_uv.x, found.prim_uv.y)
        drjit.eval(results)
        distance, face, u, v = map(np.array, results)
        face, u, v = (np.where(np.isfinite(distance), x, 0) for x in (face, u, v))  # else garbage
        return Hits(distance, face, np.stack([1 - u - v, u, v], -1))

    def _holes(self, hits: Hits) -> Array:
        """The numbers of the rays that met a clear part of a cut-out."""
        rays = np.flatnonzero(np.isfinite(hits.distance) & (self._cutout[hits.face] >= 0))
        tables, face = self._library.tables, hits.face[rays]
        uv = tables["attributes"]["uv"][self._triangle[face]]
        x, y = np.einsum("nk,nkc->cn", hits.weights[rays], uv * textures.SIDE).astype(int)
        alpha = tables["texels"][self._cutout[face], y * textures.SIDE + x] >> 24
        return rays[alpha < 128]

    def cast(self, origin: Array, direction: Array, reach: Array | float = _FAR) -> Hits:
        """The first opaque hit of each ray [N, 3]."""
        reach = np.broadcast_to(reach, len(origin))
        hits = self._intersect(origin, direction, reach)
        rays = self._holes(hits)
        for _ in range(_MOST_CUTOUTS):
            if not len(rays):
                break
            passed = hits.distance[rays] + 1e-3
            beyond = origin[rays] + direction[rays] * passed[:, None]
            found = self._intersect(beyond, direction[rays], np.maximum(reach[rays] - passed, 0))
            hits.distance[rays] = passed + found.distance
            hits.face[rays], hits.weights[rays] = found.face, found.weights
            rays = rays[self._holes(found)]
        return hits

    def _land(self, origin: Array, direction: Array) -> tuple[Array, Hits, Array, Array]:
        """Which rays hit; and of those the hits, points just off them, and their faces' normals."""
        hits = self.cast(origin, direction)
        landed = np.isfinite(hits.distance)
        hits, direction = Hits(*(field[landed] for field in hits)), direction[landed]
        plane, distance = self._planes[hits.face], hits.distance[:, None]
        plane = np.where(_dot(plane, direction) > 0, -plane, plane)
        position = origin[landed] + direction * distance + plane * (1e-3 + 2e-4 * distance)
        return landed, hits, position, plane

    def _smooth_normal(self, hits: Hits, plane: Array) -> Array:
        normals = self._library.tables["attributes"]["normals"][self._triangle[hits.face]]
        to_mesh = self._shoot.geometry.instances["to_mesh"][self._instance[hits.face]]
        normal = unit(np.einsum("nk,nkc,ncd->nd", hits.weights, normals, to_mesh))
        is_solid = self._cutout[hits.face, None] < 0
        return np.where(is_solid & (_dot(normal, plane) < 0), -normal, normal)

    def _sunlight(self, rng: Generator, look: Array, position: Array, normal: Array) -> Array:
        """Where a game's key light shines under a roof, it comes from just below the ceiling."""
        toward = unit(look["sun"] + _SUN_RADIUS * next(_spheres(rng, len(position), 1)))
        facing = np.maximum(_dot(normal, toward), 0)
        top = np.inf if look["shadows"] else self._shoot.ceiling - _UNDER_CEILING
        reach = np.clip((top - position[:, 1]) / toward[:, 1], 0, _FAR) * (facing[:, 0] > 0)
        return np.isinf(self.cast(position, toward, reach).distance)[:, None] * facing

    def _lamplight(self, rng: Generator, look: Array, position: Array, normal: Array) -> Array:
        """From one lamp for each point, chosen by its share of the light."""
        lamps = look["lamps"][: look["lamp_count"]]
        if not len(lamps):
            return np.zeros_like(position)
        power = lamps["colour"] @ LUMA
        sums = (np.hstack([_from_lamp(lamp, position, normal) for lamp in lamps]) * power).cumsum(1)
        total = sums[:, -1:]
        chosen = (sums < total * rng.random(total.shape, np.float32)).sum(1)
        offset = lamps["position"][chosen] - position
        offset += _LAMP_RADIUS * next(_spheres(rng, len(position), 1))
        reach = np.maximum(np.linalg.norm(offset, axis=1) - _LAMP_RADIUS, 0)
        hits = self.cast(position, unit(offset), reach)
        seen = np.isinf(hits.distance) | self._is_lamp[hits.face]  # it lies in its glowing shape
        return seen[:, None] * total * (lamps["colour"] / power[:, None])[chosen]

    def _path(
        self, rng: Generator, look: Array, start: tuple[Array, Array, Array], sphere: Array
    ) -> Array:
        """The light that one path brings to each point. The ambient light is its sky."""
        position, normal, plane = start
        light, carried = np.zeros_like(position), np.ones_like(position)
        alive, sky = np.arange(len(position)), look["ambient_up"]
        for _ in range(_BOUNCES):
            if not len(alive):
                break
            sun = self._sunlight(rng, look, position, normal) * look["sun_colour"]
            light[alive] += carried * (sun + self._lamplight(rng, look, position, normal))
            landed, hits, position, plane = self._land(position, unit(plane * 1.01 + sphere))
            light[alive[~landed]] += carried[~landed] * sky
            alive, carried = alive[landed], carried[landed] * self._albedo[hits.face]
            normal, sphere = plane, next(_spheres(rng, len(alive), 1))
        light[alive] += carried * sky  # stands in for all later bounces
        return light

    def light(self, rng: Generator, view: View, paths: int) -> Array:
        """[H, W, 3]: all diffuse light that reaches each pixel, denoised."""
        (width, height), samples = self._shoot.size, view.style.samples
        points = pixel_centres(width * samples, height * samples).reshape(-1, 2) / samples
        rays = view.camera.rays(points).astype(np.float32)
        eye = np.broadcast_to(view.camera.eye.astype(np.float32), rays.shape)
        landed, hits, position, plane = self._land(eye, rays)
        (light, normal), count = np.zeros((2, *rays.shape), np.float32), paths // samples**2
        normal[landed] = self._smooth_normal(hits, plane)
        for sphere in _spheres(rng, len(position), count):
            light[landed] += self._path(rng, view.look, (position, normal[landed], plane), sphere)

        def per_pixel(values: Array) -> Array:
            return values.reshape(height, samples, width, samples, -1).mean((1, 3))

        # Sky has no light of this kind, and must not darken the edges that it shares.
        light[~landed] = count * view.look["ambient_up"]
        noisy = per_pixel(light / count)
        return pyoidn.denoise(
            noisy, np.ones_like(noisy), per_pixel(normal), hdr=True, quality="fast"
        )

    def image(self, rng: Generator, view: View, paths: int) -> Array:
        """[H, W, 3] linear, exposed like the game's. `paths` is a multiple of 4, for each pixel."""
        scene_views, samples = self._shoot, view.style.samples
        game = scene_views.geometry.shade_frame(
            self._library, view.camera, view.look, scene_views.size, samples
        )
        lit = game["reflectance"] * np.maximum(self.light(rng, view, paths), 0)
        exposure = (np.sqrt(game["diffuse"]).sum() / (np.sqrt(lit).sum() + 1e-6)) ** 2
        return (lit * exposure + game["emission"] + game["rest"]).astype(np.float32)
