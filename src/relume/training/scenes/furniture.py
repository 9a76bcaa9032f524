"""Reading Sweet Home 3D's furniture libraries (.sh3f: OBJ files in a ZIP)."""

import io
import posixpath
import re
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from relume.arrays import Array
from relume.errors import RelumeError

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


@dataclass(frozen=True)
class Part:
    """The triangles of a model that share a material."""

    corners: Array  # [N, 3, 3], the whole model filling [-.5, .5] x [0, 1] x [-.5, .5]
    uv: Array  # [N, 3, 2], with v up
    image: Image.Image | None
    tint: tuple[float, ...]  # linear


def _read_catalogue(path: Path) -> list[Item]:
    with zipfile.ZipFile(path) as archive:
        text = archive.read("PluginFurnitureCatalog.properties").decode("latin-1")
        sizes = {info.filename: info.file_size for info in archive.infolist()}
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
    entries: dict[str, dict[str, str]] = {}
    for key, number, value in re.findall(r"^(\w+)#(\d+)=(.*)$", text, re.MULTILINE):
        entries.setdefault(number, {})[key] = value.strip()
    members = ((entry, entry["model"].lstrip("/")) for entry in entries.values())
    return [
        Item(
            path,
            member,
            entry.get("creator", "unnamed"),
            entry.get("category", ""),
            tuple(float(entry[side]) / 100 for side in ("width", "height", "depth")),
            tuple(map(float, entry.get("modelRotation", "1 0 0 0 1 0 0 0 1").split())),
        )
        for entry, member in members
        if member.endswith(".obj") and sizes[member] < _LARGEST_OBJ
    ]


def catalogue(folder: Path) -> list[Item]:
    items = []
    for path in (folder / f"{name}.sh3f" for name in LICENCES):
        try:
            items += _read_catalogue(path) if path.exists() else []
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


def _part(mesh: Any, rotation: Array) -> Part:
    corners = (mesh.vertices @ rotation)[mesh.faces]
    uv, material = getattr(mesh.visual, "uv", None), getattr(mesh.visual, "material", None)
    uv = np.zeros_like(corners[..., :2]) if uv is None else uv[mesh.faces]
    if (image := getattr(material, "image", None)) is not None:
        return Part(corners, uv, image, (1.0, 1.0, 1.0))
    diffuse = np.asarray(getattr(material, "diffuse", (160, 160, 160)))[:3] / 255
    return Part(corners, uv, None, tuple(np.clip(diffuse**2.2, 0.015, 0.85).tolist()))


def load(archive: zipfile.ZipFile, item: Item) -> list[Part]:
    """`archive` is the item's library."""
    import trimesh

    folder = posixpath.dirname(item.member) + "/"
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
    parts = [
        _part(mesh, np.reshape(item.rotation, (3, 3)).T)
        for mesh in scene.geometry.values()
        if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces)
    ]
    points = np.concatenate([part.corners.reshape(-1, 3) for part in parts])
    low, extent = points.min(0), np.maximum(np.ptp(points, axis=0), 1e-6)
    return [replace(p, corners=(p.corners - low) / extent - (0.5, 0, 0.5)) for p in parts]
