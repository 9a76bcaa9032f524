"""The upscaler's model file: safetensors with the layout in its metadata. See docs/storage.md."""

import json
import os
from pathlib import Path

import numpy as np

from relume.errors import RelumeError
from relume.files import atomic_write
from relume.upscaler.layout import Layout
from relume.upscaler.model import UpscalerModel
from relume.weights import load, store
from relume.weights.model import match_shapes

FORMAT, VERSION = store.UPSCALER_FORMAT, 1
_SHIPPED = Path(__file__).parent / "shipped"


def save(model: UpscalerModel, path: Path) -> None:
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "name": model.name,
        "layout": json.dumps(model.layout.to_dict()),
        "credits": model.credits,
    }
    tensors = {key: np.ascontiguousarray(tensor) for key, tensor in model.tensors.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(store.serialise(tensors, metadata))


def read(file: store.TensorFile) -> UpscalerModel:
    metadata = file.metadata() or {}
    if metadata.get("format") == store.FORMAT:
        raise RelumeError("It is a model for `relume render`, not an upscaler.")
    if metadata.get("format") != FORMAT:
        raise RelumeError("It is a safetensors file, but not one of Relume's upscalers.")
    with store.decoding(metadata, VERSION):
        layout, keys = Layout.from_dict(json.loads(metadata["layout"])), file.keys()
        # Before any is read, so that an oversized tensor costs no memory.
        match_shapes(layout.shapes(), {key: tuple(file.get_slice(key).get_shape()) for key in keys})
        tensors = {key: file.get_tensor(key) for key in keys}
        return UpscalerModel(metadata["name"], layout, tensors, metadata["credits"])


def shipped_upscalers() -> dict[str, Path]:
    """By name. `upscaler` stands for the newest."""
    return load.shipped_models(_SHIPPED)


def load_upscaler(source: str | os.PathLike[str] = "upscaler") -> UpscalerModel:
    """A shipped upscaler by name, or a file that `relume train` wrote."""
    if not isinstance(source, str | os.PathLike):
        raise RelumeError(f"The upscaler is a {type(source).__name__}. Give a name or a path.")
    shipped = shipped_upscalers()
    path = shipped[source] if isinstance(source, str) and source in shipped else Path(source)
    try:
        if not os.path.isfile(path):  # noqa: PTH113 - pathlib raises for a name that is too long
            raise RelumeError("It is neither a file nor a shipped upscaler.")
        with store.opened(path) as file:
            return read(file)
    except (OSError, RelumeError) as error:
        cause = f"{error.strerror or error}." if isinstance(error, OSError) else error
        raise RelumeError(
            f"Cannot load the upscaler {os.fspath(source)}. {cause} Give one of the names "
            f"{', '.join(sorted(shipped))}, or a model that `relume train` made from clips."
        ) from error
