"""Relume's own model file: safetensors with the layout in its metadata. See docs/storage.md."""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from relume.errors import RelumeError
from relume.files import atomic_write
from relume.network.layout import Layout
from relume.weights.model import ALL_CONTROLS, BASIC_CONTROLS, Model

FORMAT, VERSION = "relume-model", 1


def metadata_of(model: Model) -> dict[str, str]:
    return {
        "name": model.name,
        "layout": json.dumps(model.layout.to_dict()),
        "precision": model.precision,
        "blend_scale": repr(model.blend_scale),
        "credits": model.credits,
        "controls": " ".join(sorted(model.controls)),
    }


def to_bytes(model: Model) -> bytes:
    metadata = {"format": FORMAT, "version": str(VERSION)} | metadata_of(model)
    tensors = {key: np.ascontiguousarray(tensor) for key, tensor in model.tensors.items()}
    return safetensors.numpy.save(tensors, metadata)


def save(model: Model, path: Path) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(to_bytes(model))


def _controls(metadata: dict[str, str]) -> frozenset[str]:
    if "controls" in metadata:
        return frozenset(metadata["controls"].split())
    return BASIC_CONTROLS if metadata["precision"] == "float" else ALL_CONTROLS


def read(path: Path) -> Model:
    try:
        with safetensors.safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise RelumeError("It is a safetensors file, but not a Relume model.")
            if metadata["version"] != str(VERSION):
                raise RelumeError(
                    f"It has format version {metadata['version']!r}, and this Relume reads "
                    f"version {VERSION}. Upgrade Relume."
                )
            return Model(
                name=metadata["name"],
                precision=metadata["precision"],
                layout=Layout.from_dict(json.loads(metadata["layout"])),
                tensors={key: file.get_tensor(key) for key in file.keys()},  # noqa: SIM118
                blend_scale=float(metadata["blend_scale"]),
                credits=metadata["credits"],
                controls=_controls(metadata),
            )
    except KeyError as error:
        raise RelumeError(f"Its metadata lacks {error}.") from error
    # NumPy has no BF16 or FP8, which safetensors reports as a TypeError or an AttributeError.
    except (
        safetensors.SafetensorError,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise RelumeError(f"It is damaged ({error}).") from error
