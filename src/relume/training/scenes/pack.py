"""The asset pack: all that the scenes take from others, in one file. See docs/storage.md."""

import io
import json
import logging
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from relume.arrays import Array
from relume.errors import RelumeError, first_line, require
from relume.files import atomic_write, cached
from relume.training.scenes import freedoom, furniture

FORMAT, VERSION = "relume-assets", 1
IMAGE_SIDE = 256
PILLOW_FONT = {
    "name": "Font: Aileron, as in Pillow",
    "licence": "CC0-1.0",
    "creators": ["Sora Sagano"],
}
_DEJAVU = {
    "name": "Fonts: DejaVu",
    "licence": "Bitstream-Vera",
    "creators": ["Bitstream, Inc.", "the DejaVu authors"],
}
_FONTS = ("DejaVuSans-Bold.ttf", "DejaVuSansMono.ttf", "DejaVuSerif.ttf")
_FILE_KINDS = ("skin", "photo", "wall", "floor", "sprite", "font")
_MOST_TRIANGLES = 14_000  # twice as many for people and vehicles
_POSITION_STEPS, _UV_STEPS = 2047, 512
_log = logging.getLogger("relume")


@dataclass(frozen=True)
class Sources:
    """By default, where Debian puts them."""

    furniture: Path = Path("/usr/share/sweethome3d/furniture")  # or a finished pack
    freedoom: Path = Path("/usr/share/games/doom/freedoom2.wad")
    fonts: Path = Path("/usr/share/fonts/truetype/dejavu")

    def files(self) -> list[Path]:
        """Those that exist."""
        if self.furniture.is_file():
            return [self.furniture]
        paths = [self.furniture / f"{name}.sh3f" for name in furniture.LICENCES]
        paths += [self.freedoom, *(self.fonts / name for name in _FONTS)]
        return [path for path in paths if path.is_file()]


class File(NamedTuple):
    """An encoded image or a font. A "skin" belongs to a model; a "photo" shows one material."""

    kind: str
    data: bytes
    held_out: bool = False


class Part(NamedTuple):
    vertices: Array  # [V, 5] int16: x, y, z, u, v in steps
    indices: Array  # [3 N] int32
    skin: int  # its place among the pack's files, or -1
    tint: tuple[float, ...]

    def triangles(self) -> tuple[Array, Array]:
        """Corners [N, 3, 3], as `furniture.Part` has them, and uv [N, 3, 2]."""
        rows = self.vertices[self.indices].reshape(-1, 3, 5)
        return rows[..., :3] / _POSITION_STEPS - (0.5, 0, 0.5), rows[..., 3:] / _UV_STEPS


class Model(NamedTuple):
    name: str
    category: str
    size: tuple[float, ...]  # metres along x, y, z
    held_out: bool
    parts: list[Part]


@dataclass(frozen=True)
class Pack:
    models: list[Model]
    files: list[File]
    sources: list[dict[str, Any]]  # each with a name, a licence and creators

    def save(self, path: Path) -> None:
        def describe(part: Part) -> dict[str, Any]:
            return part._asdict() | {"vertices": len(part.vertices), "indices": len(part.indices)}

        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "sources": self.sources,
            "models": [m._asdict() | {"parts": list(map(describe, m.parts))} for m in self.models],
            "files": [file._asdict() | {"data": len(file.data)} for file in self.files],
        }
        parts = [part for model in self.models for part in model.parts]
        vertices = np.concatenate([part.vertices for part in parts]).T
        indices = np.concatenate([part.indices for part in parts])
        with atomic_write(path) as partial, partial.open("wb") as output:
            np.savez_compressed(  # differences between neighbours compress far better
                output,
                manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8),
                vertices=np.diff(vertices, prepend=0).astype(np.int16, order="C"),
                indices=np.diff(indices, prepend=0).astype(np.int32),
                files=np.frombuffer(b"".join(file.data for file in self.files), np.uint8),
            )

    @classmethod
    def open(cls, path: Path) -> "Pack":
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                manifest = json.loads(stored["manifest"].tobytes())
                kind, version = manifest["format"], manifest["version"]
                if (kind, version) == (FORMAT, VERSION):
                    return _decode(manifest, stored)
        except Exception as error:  # zipfile, zlib, NumPy and JSON each fail in several ways
            raise RelumeError(
                f"{path} is not a readable asset pack ({first_line(error)}). Copy it again, or "
                "pass the folder of Sweet Home 3D's furniture libraries as --assets."
            ) from error
        raise RelumeError(
            f"{path} holds {kind!r} version {version!r}, but this Relume reads {FORMAT!r} up to "
            f"version {VERSION}. Upgrade Relume."
        )


def _pieces(array: Array, lengths: list[int]) -> Iterator[Array]:
    if sum(lengths) != len(array) or min(lengths, default=0) < 0:
        raise ValueError("its arrays do not match its manifest")
    return iter(np.split(array, np.cumsum(lengths[:-1], dtype=int)))


def _vector(values: list[float]) -> tuple[float, ...]:
    if len(values) != 3 or not all(0 <= value < 1e4 for value in values):
        raise ValueError(f"{values} is no size or colour")
    return tuple(values)


def _decode(manifest: dict[str, Any], stored: Any) -> Pack:
    """Checks every index, since the tracer trusts them."""
    data = _pieces(stored["files"], [file["data"] for file in manifest["files"]])
    files = [File(f["kind"], next(data).tobytes(), bool(f["held_out"])) for f in manifest["files"]]
    if any(file.kind not in _FILE_KINDS for file in files):
        raise ValueError("a file is of an unknown kind")
    skins = {-1} | {number for number, file in enumerate(files) if file.kind == "skin"}
    entries = [part for model in manifest["models"] for part in model["parts"]]
    all_vertices = stored["vertices"].reshape(5, -1).cumsum(1, np.int16).T
    vertices = _pieces(all_vertices, [entry["vertices"] for entry in entries])
    indices = _pieces(stored["indices"].cumsum(dtype=np.int32), [e["indices"] for e in entries])

    def decode_part(entry: dict[str, Any]) -> Part:
        part = Part(next(vertices), next(indices), int(entry["skin"]), _vector(entry["tint"]))
        in_range = 0 <= part.indices.min() <= part.indices.max() < len(part.vertices)
        if not in_range or len(part.indices) % 3 or part.skin not in skins:
            raise ValueError("an index is out of range")
        return part

    models = []
    for entry in manifest["models"]:
        name, category, parts = str(entry["name"]), str(entry["category"]), entry["parts"]
        size, held_out = _vector(entry["size"]), bool(entry["held_out"])
        models.append(Model(name, category, size, held_out, list(map(decode_part, parts))))
    if {model.held_out for model in models} != {True, False} or not all(m.parts for m in models):
        raise ValueError("it holds too little furniture")
    sources = [
        {"name": s["name"], "licence": s["licence"], "creators": list(map(str, s["creators"]))}
        for s in manifest["sources"]
    ]
    return Pack(models, files, sources)


def _encode(image: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "WEBP" if image.mode == "RGBA" else "JPEG", quality=quality)
    return file.getvalue()


def _indexed(part: furniture.Part, skin: int) -> Part:
    position = (part.corners.reshape(-1, 3) + np.array([0.5, 0, 0.5])) * _POSITION_STEPS
    uv = part.uv.reshape(-1, 2).clip(-60, 60) * (_UV_STEPS if skin >= 0 else 0)
    rows = np.nan_to_num(np.hstack([position, uv])).round().astype(np.int16)
    keys = rows.view(f"V{rows.strides[0]}").ravel()
    _, first, indices = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)  # by first use, so that differences are small
    return Part(rows[first[order]], np.argsort(order)[indices].astype(np.int32), skin, part.tint)


class _Packer:
    def __init__(self) -> None:
        self.models: list[Model] = []
        self.files: list[File] = []
        self._skins: dict[int, int] = {}  # by checksum
        self._photos: set[int] = set()

    def _add_skin(self, image: Image.Image, held_out: bool) -> int:
        image = image.convert("RGB").resize((IMAGE_SIDE, IMAGE_SIDE))
        if (checksum := zlib.crc32(image.tobytes())) not in self._skins:
            self._skins[checksum] = len(self.files)
            flipped = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)  # so that v counts rows
            self.files.append(File("skin", _encode(flipped, 72), held_out))
        return self._skins[checksum]

    def add_model(self, archive: zipfile.ZipFile, item: furniture.Item) -> None:
        parts = furniture.load(archive, item)
        limit = _MOST_TRIANGLES * (2 if item.category in ("Characters", "Vehicles") else 1)
        if sum(len(part.corners) for part in parts) <= limit:
            skins = [self._add_skin(p.image, item.held_out) if p.image else -1 for p in parts]
            packed = list(map(_indexed, parts, skins))
            self.models.append(Model(item.member, item.category, item.size, item.held_out, packed))

    def add_photo(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, held_out: bool) -> None:
        """Only if it shows one material, with fine detail and an even tone."""
        if member.CRC in self._photos:
            return
        self._photos.add(member.CRC)
        image = Image.open(archive.open(member)).convert("RGB")
        small = image.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.LANCZOS)
        coarse, fine = (
            np.asarray(level, float).std((0, 1)).max()
            for level in (small.resize((4, 4), Image.Resampling.BOX), small)
        )
        if min(image.size) >= 160 and fine > 6 and coarse < 0.5 * fine:
            self.files.append(File("photo", _encode(small, 80), held_out))

    def add_library(self, path: Path, items: list[furniture.Item], held_out: bool) -> None:
        """One split of the library that holds `items`."""
        reserved = {posixpath.dirname(item.member) for item in items if item.held_out}
        with zipfile.ZipFile(path) as archive:
            for item in (item for item in items if item.held_out == held_out):
                try:
                    self.add_model(archive, item)
                except (ValueError, LookupError) as error:
                    _log.warning("%s in %s is left out (%s).", item.member, path, first_line(error))
            for member in archive.infolist():
                in_split = (posixpath.dirname(member.filename) in reserved) == held_out
                if in_split and member.filename.lower().endswith((".jpg", ".jpeg")):
                    self.add_photo(archive, member, held_out)


def make_pack(sources: Sources) -> Pack:
    """Freedoom and the fonts are left out if they are not there."""
    require("train", "trimesh")
    items, packer = furniture.catalogue(sources.furniture), _Packer()
    for held_out in (False, True):  # so that an image which both splits use counts as training's
        for path in sorted({item.library for item in items}):
            try:
                packer.add_library(path, [i for i in items if i.library == path], held_out)
            except (OSError, zipfile.BadZipFile, zlib.error) as error:
                raise RelumeError(f"{path} is damaged ({error}). Install it again.") from error
    credits = furniture.sources(items)
    if sources.freedoom.is_file():
        credits.append(freedoom.SOURCE)
        for kind, pixels in freedoom.images(sources.freedoom):
            packer.files.append(File(kind, _encode(Image.fromarray(pixels), 85)))
    fonts = [path for path in sources.files() if path.name in _FONTS]
    packer.files += [File("font", path.read_bytes()) for path in fonts]
    return Pack(packer.models, packer.files, [*credits, _DEJAVU if fonts else PILLOW_FONT])


def cached_pack(sources: Sources) -> Path:
    """The pack of these sources, made on first use."""
    if sources.furniture.is_file():
        return sources.furniture
    furniture.catalogue(sources.furniture)  # without furniture, the rest is not worth a word
    files = sources.files()
    if sources.freedoom not in files:
        _log.warning(
            "%s is missing, so the scenes will lack its walls, floors and sprites. Install "
            "Debian's freedoom, or pass freedoom2.wad as --freedoom.",
            sources.freedoom,
        )
    if not any(path.name in _FONTS for path in files):
        _log.warning(
            "%s lacks the DejaVu fonts, so HUDs will have only one font. Install Debian's "
            "fonts-dejavu-core, or pass the folder of its fonts as --fonts.",
            sources.fonts,
        )

    def make(folder: Path) -> None:
        _log.info("Packing the assets, which is done once.")
        make_pack(sources).save(folder / "assets.npz")

    stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in files]
    return cached("pack", (VERSION, stamps), make) / "assets.npz"
