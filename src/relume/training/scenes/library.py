"""What all scenes share: meshes with their BVHs, and textures. Built once, then memory-mapped."""

import functools
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError, first_line
from relume.files import cached, checksum, open_input
from relume.training.data.dataset import credit_lines
from relume.training.scenes import native, records, shapes, textures
from relume.training.scenes.pack import File, Model, Pack

LOOK = 3  # raise it with any change that alters the images, so that sets and caches never mix
T = TypeVar("T")
_TERRAINS = 40
_GRID = shapes.TERRAIN_CELLS + 1
_SMALL = 0.6  # metres: what stands on a table
_TRIANGLES_PER_LEAF = 3
_TABLES: dict[str, np.dtype[Any]] = {
    "nodes": records.NODE,
    "triangles": records.TRIANGLE,
    "attributes": records.ATTRIBUTES,
    "model_materials": records.MATERIAL,
    "texels": np.dtype((np.uint32, textures.TEXELS)),
    "meshes": np.dtype([("root", "i4"), ("first", "i4"), ("count", "i4"), ("size", "3f8")]),
    "finishes": np.dtype([("gloss", "f4"), ("bump", "f4")]),  # by texture
    "terrains": np.dtype([("heights", "f8", (_GRID, _GRID)), ("road", "f8", _GRID)]),
}
_STAND_INS = {"photo": "wall", "skin": "plain", "sprite": "frond"}  # for what a pack may lack


class Pools(NamedTuple):
    """The numbers of what one split's scenes may use."""

    meshes: dict[str, list[int]]  # by shape or category; models also as "any", "small" or "large"
    textures: dict[str, list[int]]  # by kind


class Library:
    """It pickles as its folder, so processes on one machine share its memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            index = json.loads((folder / "index.json").read_bytes())
            self.tables: dict[str, Array] = {
                name: np.asarray(np.memmap(folder / name, layout, "c", shape=index["rows"][name]))
                for name, layout in _TABLES.items()
            }
            self.fonts, self.sprites = (
                [(folder / f"{kind}-{number}").read_bytes() for number in range(index[kind])]
                for kind in ("font", "sprite")
            )
        except (OSError, ValueError, KeyError) as error:
            raise RelumeError(f"{folder} is damaged ({first_line(error)}). Delete it.") from error
        self.sources: list[dict[str, Any]] = index["sources"]
        self.training, self.held_out = Pools(**index["training"]), Pools(**index["held_out"])

    def __reduce__(self) -> tuple[type["Library"], tuple[Path]]:
        return Library, (self._folder,)

    @property
    def credits(self) -> list[str]:
        return credit_lines(self.sources)

    @classmethod
    def open(cls, pack: Path, *, variety: float = 1.0, workers: int = 1) -> "Library":
        """`variety` is the share of the models and textures to use. `workers` counts threads."""

        def make(folder: Path) -> None:
            logging.getLogger("relume").info("Building the scenes' library, which is done once.")
            pool = ThreadPoolExecutor(workers)
            try:
                _Builder(folder, Pack.open(pack), variety, pool).build()
            finally:
                pool.shutdown(cancel_futures=True)

        open_input(pack).close()
        return cls(cached("library", (LOOK, checksum(pack), float(variety)), make))


def _model_mesh(model: Model, first_material: int) -> shapes.Mesh:
    size, parts = np.maximum(model.size, 1e-3), enumerate(model.parts, first_material)
    return shapes.join(*(shapes.mesh(*part.triangles(), n, size=size) for n, part in parts))


def _compile(mesh: shapes.Mesh) -> tuple[Array, Array, Array]:
    """Its nodes, triangles and attributes, numbered from zero."""
    corners = mesh.corners.astype(np.float32)
    edges, uv_edges = corners[:, 1:] - corners[:, :1], mesh.uv[:, 1:] - mesh.uv[:, :1]
    area = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1)
    kept = np.flatnonzero(area > 1e-12) if area.max() > 1e-12 else np.array([0])
    low, high = corners[kept].min(1), corners[kept].max(1)
    nodes, order = native.build_bvh(low, high, _TRIANGLES_PER_LEAF)
    triangles, attributes = (np.zeros(len(area), r) for r in (records.TRIANGLE, records.ATTRIBUTES))
    triangles["corner"], triangles["edges"] = corners[:, 0], edges
    triangles["material"], triangles["cutout"] = mesh.material, mesh.cutout
    attributes["normals"], attributes["uv"] = shapes.unit(mesh.normals), mesh.uv
    attributes["uv_density"] = np.sqrt(abs(np.linalg.det(uv_edges)) / (area + 1e-12))
    return nodes, triangles[kept[order]], attributes[kept[order]]


def _bake(make: Callable[[], textures.Texture]) -> tuple[str, tuple[float, float], Array]:
    try:
        texture = make()
    except OSError as error:
        raise RelumeError(
            f"The asset pack holds a damaged picture ({first_line(error)}). Copy it again."
        ) from error
    return texture.kind, (texture.gloss, texture.bump), texture.texels()


class _Builder:
    """Appends to each table's file as results come, so the whole is never in memory."""

    def __init__(self, folder: Path, pack: Pack, variety: float, pool: ThreadPoolExecutor) -> None:
        self._folder, self._pack, self._variety, self._pool = folder, pack, variety, pool
        self._rows = dict.fromkeys(_TABLES, 0)
        self._pools = {held: Pools(defaultdict(list), defaultdict(list)) for held in (False, True)}
        for name in _TABLES:
            (folder / name).write_bytes(b"")

    def _some(self, items: Sequence[T], least: int = 1) -> list[T]:
        count = min(max(round(len(items) * self._variety), least), len(items))
        return [items[n * len(items) // count] for n in range(count)]

    def _append(self, table: str, rows: Any) -> int:
        """Returns the number of the first."""
        first, data = self._rows[table], np.asarray(rows, _TABLES[table].base).tobytes()
        with (self._folder / table).open("ab") as file:
            file.write(data)
        self._rows[table] += len(data) // _TABLES[table].itemsize
        return first

    def _add_mesh(self, compiled: tuple[Array, Array, Array], size: Sequence[float]) -> int:
        nodes, triangles, attributes = compiled
        nodes["first"] += np.where(nodes["count"] > 0, self._rows["triangles"], self._rows["nodes"])
        self._append("attributes", attributes)
        root, first = self._append("nodes", nodes), self._append("triangles", triangles)
        return self._append("meshes", [(root, first, len(triangles), size)])

    def _add_textures(
        self, makers: Sequence[Callable[[], textures.Texture]]
    ) -> Iterator[tuple[str, int]]:
        for kind, finish, texels in self._pool.map(_bake, makers):
            self._append("finishes", [finish])
            yield kind, self._append("texels", texels)

    def _add_images(self, files: list[File]) -> list[int]:
        makers = [functools.partial(textures.from_image, file.kind, file.data) for file in files]
        numbers = [number for _, number in self._add_textures(makers)]
        for file, number in zip(files, numbers, strict=True):
            shared = file.kind not in ("skin", "photo")  # which come with the furniture
            for held_out in (False, True) if shared else (file.held_out,):
                self._pools[held_out].textures[file.kind].append(number)
        return numbers

    def _add_procedural(self) -> None:
        makers = [
            functools.partial(make, np.random.default_rng([family, number]))
            for family, (make, count) in enumerate(textures.PROCEDURAL.items())
            for number in self._some(range(count), 2)
        ]
        for kind, number in self._add_textures(makers):
            for pools in self._pools.values():
                pools.textures[kind].append(number)
        rng = np.random.default_rng(1)
        terrains = [shapes.terrain(rng) for _ in self._some(range(_TERRAINS), 2)]
        self._append("terrains", [(terrain.heights, terrain.road) for terrain in terrains])
        variants = shapes.primitives(rng) | {"terrain": [terrain.mesh for terrain in terrains]}
        for name, meshes in variants.items():
            numbers = [self._add_mesh(mesh, (1, 1, 1)) for mesh in self._pool.map(_compile, meshes)]
            for pools in self._pools.values():
                pools.meshes[name] = list(numbers)

    def _add_models(self, models: list[Model]) -> None:
        used = sorted({part.skin for model in models for part in model.parts} - {-1})
        skins = dict(zip(used, self._add_images([self._pack.files[n] for n in used]), strict=True))
        firsts = []
        for model in models:
            materials = [
                records.material(tint=part.tint, gloss=0.55)
                if part.skin < 0
                else records.material(texture=skins[part.skin], gloss=0.3)
                for part in model.parts
            ]
            firsts.append(self._append("model_materials", materials))
        meshes = self._pool.map(lambda m, first: _compile(_model_mesh(m, first)), models, firsts)
        for model, compiled in zip(models, meshes, strict=True):
            number = self._add_mesh(compiled, model.size)
            stature = "small" if max(model.size) < _SMALL else "large"
            for name in (f"category {model.category}", "any", stature):
                self._pools[model.held_out].meshes[name].append(number)

    def build(self) -> None:
        pack, index = self._pack, dict[str, Any]()
        self._add_procedural()
        splits = ([model for model in pack.models if model.held_out == h] for h in (False, True))
        self._add_models([model for split in splits for model in self._some(split)])
        self._add_images(self._some([f for f in pack.files if f.kind not in ("skin", "font")]))
        for kind in ("font", "sprite"):  # for HUDs
            files = [file.data for file in pack.files if file.kind == kind]
            index[kind] = len(files)
            for number, data in enumerate(files):
                (self._folder / f"{kind}-{number}").write_bytes(data)
        for held_out, pools in self._pools.items():
            for kind, stand_in in _STAND_INS.items():
                pools.textures.setdefault(kind, pools.textures[stand_in])
            index["held_out" if held_out else "training"] = pools._asdict()
        index |= {"rows": self._rows, "sources": pack.sources}
        (self._folder / "index.json").write_text(json.dumps(index))
