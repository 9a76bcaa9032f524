"""What opening any kind of weight file gives, and the steps that their readers share."""

import hashlib
import json
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relume.errors import RelumeError
from relume.weights.model import Model

Bytes = bytes | memoryview
MAX_FOREIGN_BYTES = 1 << 30  # the largest known container has 296 MB
_MAX_MANIFEST_BYTES = 1 << 22


@dataclass(frozen=True)
class Container:
    kind: str  # as `relume inspect` names it
    model: Model
    file: Path | None = None  # the one that holds the weights, unless several do
    resource_sha256: str | None = None  # of the resource that it holds, or says it was made from
    networks: Mapping[str, str] = field(default_factory=dict)  # of a DLL: resources, by network


def check_bytes(subject: str, size: int, limit: int = MAX_FOREIGN_BYTES) -> None:
    if size > limit:
        raise RelumeError(f"{subject} has {size:,} bytes, and the limit is {limit:,}.")


def mapped(path: Path) -> mmap.mmap:
    """A file's bytes, read as they are touched. It is closed with the last view of it."""
    check_bytes(path.name, path.stat().st_size)
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def sha256(data: Bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_sha256(subject: str, data: Bytes, listed: object) -> None:
    if not isinstance(listed, str) or sha256(data) != listed.lower():
        raise RelumeError(f"{subject} does not have the SHA-256 listed for it, so it is damaged.")


def file_inside(folder: Path, name: str) -> Path:
    """The regular file that a manifest names. Neither `..` nor a link may lead out of `folder`."""
    try:
        path = (folder / name.replace("\\", "/")).resolve()
    except (ValueError, RuntimeError) as error:  # a NUL; a loop of links
        raise RelumeError(f"{name[:200]!r} is not a file's name.") from error
    if not path.is_relative_to(folder):
        raise RelumeError(f"Its file {name[:200]!r} leads out of {folder}.")
    if not path.is_file():
        raise RelumeError(f"Its file {name[:200]!r} is missing from {folder}.")
    return path


def read_manifest(folder: Path) -> dict[str, Any]:
    path = file_inside(folder, "manifest.json")
    check_bytes("Its manifest.json", path.stat().st_size, _MAX_MANIFEST_BYTES)
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RelumeError(f"Its manifest.json is not JSON ({error}).") from error
    if not isinstance(manifest, dict):
        raise RelumeError("Its manifest.json is not a JSON object.")
    return manifest
