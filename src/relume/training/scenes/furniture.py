"""Props for the scenes, from Sweet Home 3D's furniture libraries (.sh3f: OBJ files in a ZIP)."""

import functools
import io
import posixpath
import re
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from numpy.random import Generator

from relume.arrays import Array
from relume.errors import RelumeError
from relume.training.scenes.mesh import Material, Part, unit
from relume.training.scenes.textures import SIZE

# Only libraries known to allow commercial use without share-alike are ever read.
LICENCES = {
    "BlendSwap-CC-0": "CC0-1.0",
    "BlendSwap-CC-BY": "CC-BY-3.0",
    "KatorLegaz": "CC-BY-3.0-US",
    "Reallusion": "CC-BY-3.0-US",
    "Scopia": "CC-BY-3.0",
}
_LARGEST_OBJ = 1_500_000  # bytes; larger models slow the tracer and add little
_CURE = (
    "Install Debian's sweethome3d-furniture, or put the .sh3f files of "
    f"{', '.join(LICENCES)} from sweethome3d.com in a folder and pass it as --assets."
)


@dataclass(frozen=True)
class Item:
    library: Path
    member: str
    creator: str
    category: str
    size: tuple[float, ...]  # metres along x, y, z
    rotation: tuple[float, ...]

    @property
    def held_out(self) -> bool:
        return zlib.crc32(self.member.encode()) % 8 == 0


def _read_library(path: Path) -> list[Item]:
    with zipfile.ZipFile(path) as archive:
        text = archive.read("PluginFurnitureCatalog.properties").decode("latin-1")
        sizes = {info.filename: info.file_size for info in archive.infolist()}
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
    entries: dict[str, dict[str, str]] = {}
    for key, number, value in re.findall(r"^(\w+)#(\d+)=(.*)$", text, re.MULTILINE):
        entries.setdefault(number, {})[key] = value.strip()
    return [
        Item(
            path,
            member,
            entry.get("creator", "unnamed"),
            entry.get("category", ""),
            tuple(float(entry[side]) / 100 for side in ("width", "height", "depth")),
            tuple(map(float, entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split())),
        )
        for entry in entries.values()
        if (member := entry["model"].lstrip("/")).endswith(".obj") and sizes[member] < _LARGEST_OBJ
    ]


def catalogue(folder: Path) -> list[Item]:
    items = []
    for path in (folder / f"{name}.sh3f" for name in LICENCES):
        try:
            items += _read_library(path) if path.exists() else []
        except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise RelumeError(f"{path} is not a furniture library ({error}). {_CURE}") from error
    if {item.held_out for item in items} != {True, False}:
        raise RelumeError(f"{folder} holds too little furniture to build scenes from. {_CURE}")
    return items


def sources(items: list[Item]) -> list[dict[str, Any]]:
    """The credit that each library is owed."""
    return [
        {
            "name": f"Sweet Home 3D furniture: {library.stem}",
            "licence": LICENCES[library.stem],
            "creators": sorted({item.creator for item in items if item.library == library}),
        }
        for library in sorted({item.library for item in items})
    ]


def _material(source: Any) -> Material:
    if getattr(source, "image", None) is not None:
        return Material(np.asarray(source.image.convert("RGB").resize((SIZE, SIZE)))[::-1].copy())
    diffuse = np.asarray(getattr(source, "diffuse", (160, 160, 160)))[:3] / 255
    return Material(tint=tuple(np.clip(diffuse**2.2, 0.015, 0.85)), gloss=0.4)


@functools.cache
def _archive(library: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(io.BytesIO(library.read_bytes()))


@functools.cache
def load(item: Item) -> tuple[Part, ...]:
    """The model at its real size, centred on the origin and standing on y = 0."""
    archive, folder = _archive(item.library), posixpath.dirname(item.member) + "/"
    files = {
        name.removeprefix(folder): io.BytesIO(archive.read(name))
        for name in archive.namelist()
        if name.startswith(folder) and "/" not in name.removeprefix(folder)
    }
    scene = trimesh.load_scene(
        files[posixpath.basename(item.member)],
        file_type="obj",
        resolver=trimesh.resolvers.ZipResolver(files),
        process=False,
    )
    rotation = np.reshape(item.rotation, (3, 3)).T
    parts = []
    for mesh in scene.geometry.values():
        if not isinstance(mesh, trimesh.Trimesh) or not len(mesh.faces):
            continue
        uv = getattr(mesh.visual, "uv", None)
        corners = (mesh.vertices @ rotation)[mesh.faces]
        smooth = (mesh.vertex_normals @ rotation)[mesh.faces]
        flat = (mesh.face_normals @ rotation)[:, None]
        normals = np.where((smooth * flat).sum(-1, keepdims=True) > 0.8, smooth, flat)
        uv = corners[..., :2] * 0 if uv is None else uv[mesh.faces]
        corners, normals, uv = (array.astype(np.float32) for array in (corners, unit(normals), uv))
        parts.append(Part(corners, normals, uv, _material(getattr(mesh.visual, "material", None))))
    points = np.concatenate([part.corners.reshape(-1, 3) for part in parts])
    low, high = points.min(0), points.max(0)
    foot = np.array([(low[0] + high[0]) / 2, low[1], (low[2] + high[2]) / 2], np.float32)
    scale = np.array(item.size, np.float32) / np.maximum(high - low, 1e-6)
    return tuple(replace(part, corners=(part.corners - foot) * scale) for part in parts)


def photographs(rng: Generator, items: list[Item], tries: int = 12) -> list[Array]:
    """The textures of a few random items."""
    parts = (part for i in rng.integers(len(items), size=tries) for part in load(items[i]))
    return [part.material.texture for part in parts if part.material.texture is not None]
