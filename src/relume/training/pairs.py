"""Pair sets on disk: one that `relume pairs` made, or a user's folders. See docs/storage.md."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import atomic_write

FORMAT, VERSION = "relume-pairs", 2
TRAIN, HELD_OUT = "train", "held-out"
_HOLD_OUT_EVERY = 10  # of a user's pictures


def read_picture(path: Path) -> Array:
    """[H, W, 3] uint8, upright."""
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return np.asarray(picture.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RelumeError(f"{path} is not a readable picture ({error}).") from error


def _read_motion(path: Path) -> Array:
    try:
        motion = np.load(path, allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise RelumeError(f"{path} is not a readable NumPy array ({error}).") from error
    if motion.ndim != 3 or motion.shape[2] != 2 or not np.isfinite(motion).all():
        raise RelumeError(f"{path} does not hold finite motion of shape [height, width, 2].")
    return motion


def files_in(folder: Path) -> list[Path]:
    """In order of name, without hidden files and those that file managers leave."""
    found = sorted(folder.iterdir(), key=lambda path: path.stem) if folder.is_dir() else []
    litter = ("thumbs.db", "desktop.ini")
    return [p for p in found if p.is_file() and p.name[0] != "." and p.name.lower() not in litter]


@dataclass(frozen=True)
class PairSet:
    """Pictures by split, layer and name. The layers are listed in docs/storage.md."""

    folder: Path
    settings: dict[str, Any]  # what decides the pictures; empty for a user's folders
    sources: list[dict[str, Any]]  # each with a name, a licence and creators

    @classmethod
    def open(cls, folder: Path) -> "PairSet":
        own = (folder / "input").is_dir() or (folder / TRAIN / "input").is_dir()
        if own and not (folder / "pairs.json").exists():
            return cls(folder, {}, [])
        try:
            manifest = json.loads((folder / "pairs.json").read_bytes())
            kind, version = manifest["format"], manifest["version"]
            if kind == FORMAT and version in (1, VERSION):
                return cls(folder, dict(manifest["settings"]), list(manifest["sources"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RelumeError(
                f"{folder} has no readable pairs.json ({error}). Make one with `relume pairs`, or "
                "put your own pictures in its subfolders input/ and target/."
            ) from error
        raise RelumeError(
            f"{folder} holds {kind!r} version {version!r}, but this Relume reads {FORMAT!r} "
            f"up to version {VERSION}. Upgrade Relume."
        )

    def save(self) -> None:
        manifest = {"format": FORMAT, "version": VERSION}
        manifest |= {"settings": self.settings, "sources": self.sources}
        with atomic_write(self.folder / "pairs.json") as partial:
            partial.write_text(json.dumps(manifest, indent=1) + "\n")

    @property
    def credits(self) -> list[str]:
        lines = [
            f"{s['name']} ({s['licence']}), by {', '.join(s['creators'])}" for s in self.sources
        ]
        if (own := self.folder / "credits.txt").is_file():
            lines += own.read_text("utf-8-sig", "replace").strip().splitlines()
        return lines

    @property
    def _is_split(self) -> bool:
        return bool(self.settings) or not (self.folder / "input").is_dir()

    def place(self, split: str, layer: str) -> Path:
        return self.folder / split / layer if self._is_split else self.folder / layer

    @functools.cached_property
    def _listings(self) -> dict[Path, dict[str, Path]]:
        return {}

    def _listing(self, split: str, layer: str) -> dict[str, Path]:
        if (place := self.place(split, layer)) not in self._listings:
            self._listings[place] = {path.stem: path for path in files_in(place)}
        return self._listings[place]

    def names(self, split: str, layer: str = "input") -> list[str]:
        names = list(self._listing(split, layer))
        if self._is_split:
            return names
        # The last of every ten is held out, and at least one, unless there is only one.
        counted = names if layer == "photos" else list(self._listing(split, "input"))
        held = set(counted[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY] or counted[1:][-1:])
        return [name for name in names if (name in held) == (split == HELD_OUT)]

    def path(self, split: str, layer: str, name: str) -> Path | None:
        return self._listing(split, layer).get(name)

    def layer(self, split: str, layer: str, name: str) -> Array | None:
        """[H, W, 3] uint8, or [H, W, 2] float32 for motion. None if the pair lacks the layer."""
        read = _read_motion if layer == "motion" else read_picture
        return read(path) if (path := self.path(split, layer, name)) else None

    def pictures(self, split: str, layer: str) -> dict[str, Array]:
        listing = self._listing(split, layer)
        return {name: read_picture(listing[name]) for name in self.names(split, layer)}

    def has(self, split: str, name: str) -> bool:
        return all(
            (self.place(split, side) / f"{name}.png").exists() for side in ("input", "target")
        )

    def write(self, split: str, name: str, layers: dict[str, Array]) -> None:
        for layer in sorted(layers, key="input".__eq__):  # the input last: it marks a whole pair
            suffix = ".npy" if layer == "motion" else ".png"
            with atomic_write(self.place(split, layer) / f"{name}{suffix}") as partial:
                if layer == "motion":
                    with partial.open("wb") as file:
                        np.save(file, layers[layer].astype(np.float16))
                else:
                    Image.fromarray(layers[layer]).save(partial, "PNG", compress_level=1)
