"""What opening any kind of weight file gives, and the steps that their readers share."""

import hashlib
import json
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.models import e4m3
from relume.models.base import ALL_CONTROLS, Model, Precision
from relume.models.renderer.layout import NVIDIA_31, NVIDIA_71, Layout
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import FP8_MATRICES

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


# NVIDIA's two networks, and the published hashes of the files that hold them.

NETWORKS = {"nvidia-71": NVIDIA_71, "nvidia-31": NVIDIA_31}
# Where a build has both, the original runs the first by default.
RESOURCES = {"nvidia-31": "WEIGHTS_CC_SMALL_FP8", "nvidia-71": "WEIGHTS_HT"}

RESOURCE_HASHES = {
    "836f445d06ecd2e59bb9f17b84b91c143396fd76ccda1c9dc7fe81d5edd548f4": (
        "WEIGHTS_HT of builds 310.8.0 and 310.9.16"
    ),
    "f743e8eb320f42bc9bdc992ee2bf51f7bb7c8688ced4ecf5ce6807ec4eef7962": (
        "WEIGHTS_CC_SMALL_FP8 of build 310.9.16"
    ),
}
FILE_HASHES = {
    "e16bcf15e16e13f527491cdf7845b2fe6521a738d8f7c9c721866a8496e1fc8e": "NVIDIA's DLL 310.8.0.0",
    "2bc19bc09a7b89dd44f73e2ac0108fcc586e2154bdd0830f242f4f040e28789f": "NVIDIA's DLL 310.9.16.0",
    "984bee0f775c277d5829b8fd6775d53a7b0f75396c852b3aaf06a18375f81014": "DLL 310.8, for older GPUs",
    "e67dee209320cdafe0e93e45675d7aa34323a53acc57a72b2e40a181581c989a": "DLL 310.8, for older GPUs",
    "4b8d19bc3eff58a084f5eca7489c921501c203450169fb82ff4f649a4482ba05": "DLL 310.8, for RTX 40",
}
RECORD_HASHES = {
    "5fe2ab86289f7b21253d00368ce7a95f005ec3c8476abd7db22550b918962a5c": "block 0 of WEIGHTS_HT",
    "e7fa32bd2a8fe680eb90cfddbae7492ffedbb87fd7284cc229a2a122dc8c4fb8": "block 39 of WEIGHTS_HT",
}


def network_of(layout: Layout) -> str | None:
    return next((name for name, known in NETWORKS.items() if known == layout), None)


def identify(noun: str, names: Iterable[str], names_of: Callable[[Layout], Iterable[str]]) -> str:
    """The network that has exactly these records or tensors."""
    found = set(names)
    rosters = {network: set(names_of(layout)) for network, layout in NETWORKS.items()}
    network = min(rosters, key=lambda name: len(rosters[name] ^ found))
    differences = ("missing", rosters[network] - found), ("unknown", found - rosters[network])
    faults = [f"{min(odd)[:80]!r} is {fault}" for fault, odd in differences if odd]
    if faults:
        raise RelumeError(f"{noun} {' and '.join(faults)}; the nearest known network is {network}.")
    return network


# What the containers of decoded tensors share: making the model that the records would give.

Shape = tuple[int, ...]


def check_shape(name: str, shape: Sequence[int], wanted: Shape) -> None:
    if tuple(shape) != wanted:
        raise RelumeError(f"Tensor {name} has shape {list(shape)[:8]}, not {list(wanted)}.")


def narrowest(parameter: str, values: Array) -> Array:
    """In the records' own type where that loses nothing; a fine-tuned tensor may not fit it."""
    if values.dtype == np.uint8 or parameter == "head_scale":
        return np.ascontiguousarray(values, np.uint8 if values.dtype == np.uint8 else np.float32)
    if parameter in FP8_MATRICES:
        codes = e4m3.codes(values)
        if not e4m3.has_nan(codes):
            return np.ascontiguousarray(codes)
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16, copy=False)
    return np.ascontiguousarray(halves if np.array_equal(halves, values) else values)


def assemble(
    network: str, tensors: Mapping[str, Array], blend_scale: float, unread: Mapping[str, bytes]
) -> RendererModel:
    """Weights that were tuned off the E4M3 grid default to `float`, as `fp8` would round them."""
    tuned = any(
        key.rpartition(".")[2] in FP8_MATRICES and tensor.dtype != np.uint8
        for key, tensor in tensors.items()
    )
    precision: Precision = "float" if tuned else "fp8"
    layout = NETWORKS[network]
    return RendererModel(
        network, precision, layout, tensors, blend_scale, controls=ALL_CONTROLS, unread=unread
    )
