"""Relume's own model files: safetensors, with all else in the metadata. See docs/storage.md."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from relume.arrays import Array
from relume.errors import RelumeError
from relume.files import atomic_write
from relume.models.base import Model, StoredTensors

TensorFile = Any  # what `safetensors.safe_open` gives, which has no annotations
Kind = TypeVar("Kind", bound=Model)


def serialise(tensors: dict[str, Array], metadata: dict[str, str]) -> bytes:
    """A safetensors file that is the same every time. The library shuffles the metadata."""
    plain = memoryview(safetensors.numpy.save(tensors))
    start = 8 + int.from_bytes(plain[:8], "little")
    header = json.dumps({"__metadata__": metadata} | json.loads(bytes(plain[8:start]))).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, plain[start:]])


def to_bytes(model: Model) -> bytes:
    metadata = {"format": model.format, "version": str(model.version)} | model.metadata()
    tensors = {key: np.ascontiguousarray(tensor) for key, tensor in model.tensors.items()}
    return serialise(tensors, metadata)


def save(model: Model, path: Path) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(to_bytes(model))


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


def read(file: TensorFile, kind: type[Kind]) -> Kind:
    metadata, keys = file.metadata(), file.keys()
    with decoding(metadata, kind.version):
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        return kind.from_file(metadata, StoredTensors(shapes, file.get_tensor))
