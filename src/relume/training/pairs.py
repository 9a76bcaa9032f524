"""Pair sets on disk: `pairs.json`, and `<split>/input|target/<name>.png`. See docs/storage.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import atomic_write

FORMAT, VERSION = "relume-pairs", 1
TRAIN, HELD_OUT = "train", "held-out"
_SIDES = ("input", "target")


@dataclass(frozen=True)
class PairSet:
    folder: Path
    settings: dict[str, Any]  # what decides the pictures
    sources: list[dict[str, Any]]  # each with a name, a licence and creators

    @classmethod
    def open(cls, folder: Path) -> "PairSet":
        try:
            manifest = json.loads((folder / "pairs.json").read_bytes())
            kind, version = manifest["format"], manifest["version"]
            if (kind, version) == (FORMAT, VERSION):
                return cls(folder, dict(manifest["settings"]), list(manifest["sources"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RelumeError(
                f"{folder} has no readable pairs.json ({error}). Make one with `relume pairs`."
            ) from error
        raise RelumeError(
            f"{folder} holds {kind!r} version {version!r}, but this Relume reads {FORMAT!r} "
            f"version {VERSION}. Upgrade Relume."
        )

    def save(self) -> None:
        manifest = {"format": FORMAT, "version": VERSION}
        manifest |= {"settings": self.settings, "sources": self.sources}
        with atomic_write(self.folder / "pairs.json") as partial:
            partial.write_text(json.dumps(manifest, indent=1) + "\n")

    def _path(self, split: str, side: str, name: str) -> Path:
        return self.folder / split / side / f"{name}.png"

    def has(self, split: str, name: str) -> bool:
        return all(self._path(split, side, name).exists() for side in _SIDES)

    def names(self, split: str) -> list[str]:
        names = sorted(path.stem for path in (self.folder / split / "target").glob("*.png"))
        if not names:
            raise RelumeError(
                f"{self.folder} has no {split} pairs. Run `relume pairs` on it with more --scenes."
            )
        return names

    def read(self, split: str, name: str) -> tuple[Array, Array]:
        """The input and the target, both [H, W, 3] uint8."""
        pictures = []
        for path in (self._path(split, side, name) for side in _SIDES):
            try:
                with Image.open(path) as picture:
                    pictures.append(np.asarray(picture.convert("RGB")))
            except (OSError, SyntaxError) as error:
                raise RelumeError(
                    f"Cannot read {path}: {error}. Delete it and run `relume pairs` again."
                ) from error
        frame, target = pictures
        if frame.shape != target.shape:
            raise RelumeError(
                f"The input of {split} pair {name} is {frame.shape[1]}x{frame.shape[0]}, but its "
                f"target is {target.shape[1]}x{target.shape[0]}. Give both the same size."
            )
        return frame, target

    def write(self, split: str, name: str, frame: Array, target: Array) -> None:
        for side, picture in zip(_SIDES, (frame, target), strict=True):
            with atomic_write(self._path(split, side, name)) as partial:
                Image.fromarray(picture).save(partial, "PNG", compress_level=1)
