"""Relume's own model file: safetensors with the layout in its metadata. See docs/storage.md."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import atomic_write
from relume.network.layout import Layout
from relume.weights.model import ALL_CONTROLS, BASIC_CONTROLS, Model, check_shapes

FORMAT, VERSION = "relume-model", 1
UPSCALER_FORMAT = "relume-upscaler"
TensorFile = Any  # what `safetensors.safe_open` gives, which has no annotations


def metadata_of(model: Model) -> dict[str, str]:
    return {
        "name": model.name,
        "layout": json.dumps(model.layout.to_dict()),
        "precision": model.precision,
        "blend_scale": repr(model.blend_scale),
        "credits": model.credits,
        "controls": " ".join(sorted(model.controls)),
    }


def serialise(tensors: dict[str, Array], metadata: dict[str, str]) -> bytes:
    """A safetensors file that is the same every time. The library shuffles the metadata."""
    plain = memoryview(safetensors.numpy.save(tensors))
    start = 8 + int.from_bytes(plain[:8], "little")
    header = json.dumps({"__metadata__": metadata} | json.loads(bytes(plain[8:start]))).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, plain[start:]])


def to_bytes(model: Model) -> bytes:
    metadata = {"format": FORMAT, "version": str(VERSION)} | metadata_of(model)
    if model.unread:
        metadata["unread"] = json.dumps({name: data.hex() for name, data in model.unread.items()})
    tensors = {key: np.ascontiguousarray(tensor) for key, tensor in model.tensors.items()}
    return serialise(tensors, metadata)


def save(model: Model, path: Path) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(to_bytes(model))


def _controls(metadata: dict[str, str]) -> frozenset[str]:
    if "controls" in metadata:
        return frozenset(metadata["controls"].split())
    return BASIC_CONTROLS if metadata["precision"] == "float" else ALL_CONTROLS


@contextlib.contextmanager
def opened(path: Path) -> Iterator[TensorFile]:
    """Any safetensors file. The library has checked that its tensors fill it and do not overlap."""
    try:
        with safetensors.safe_open(path, framework="np") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise RelumeError(f"It is damaged or cut short ({str(error)[:200]}).") from error


@contextlib.contextmanager
def decoding(metadata: dict[str, str], version: int) -> Iterator[None]:
    """Check a model file's version, and put what goes wrong in reading it into words."""
    try:
        if metadata["version"] != str(version):
            raise RelumeError(
                f"It has format version {metadata['version']!r}, and this Relume reads "
                f"version {version}. Upgrade Relume."
            )
        yield
    except KeyError as error:
        raise RelumeError(f"Its metadata lacks {error}.") from error
    # NumPy has no BF16 or FP8, which safetensors reports as a TypeError or an AttributeError.
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RelumeError(f"It is damaged ({error}).") from error


def read(file: TensorFile) -> Model:
    metadata = file.metadata()
    with decoding(metadata, VERSION):
        unread = json.loads(metadata.get("unread", "{}"))
        name, keys = metadata["name"], file.keys()
        layout = Layout.from_dict(json.loads(metadata["layout"]))
        # Before any is read, so that an oversized tensor costs no memory.
        check_shapes(layout, {key: tuple(file.get_slice(key).get_shape()) for key in keys})
        return Model(
            name=name,
            precision=metadata["precision"],
            layout=layout,
            tensors={key: file.get_tensor(key) for key in keys},
            blend_scale=float(metadata["blend_scale"]),
            credits=metadata["credits"],
            controls=_controls(metadata),
            unread={record: bytes.fromhex(digits) for record, digits in unread.items()},
        )
