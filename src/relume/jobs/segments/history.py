"""The networks' histories and frame counters as a file. docs/scaling.md has the format."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from relume.frame.canvas import Canvas
from relume.frame.history import Past
from relume.frame.steering import Steering
from relume.jobs.networks import Networks
from relume.network.geometry import Size
from relume.upscaler import upscaler
from relume.weights.store import TensorFile, opened

_NEURAL, _SEEN, _STATE = "neural.", "upscaler.seen", "upscaler.state."


def save(networks: Networks, path: Path) -> None:
    arrays, records = {}, dict[str, Any](past=None)
    if networks.renderer and (past := networks.renderer.export_past()):
        arrays = {"watched": past.watched} | {
            f"{_NEURAL}{n}": p for n, p in enumerate(past.neurals)
        }
        rest = {"canvas": asdict(past.canvas), "steering": past.steering._asdict()}
        records["past"] = rest | {"frames": past.frames}
    if networks.upscaler and (gathered := networks.upscaler.export_past()):
        records["upscaler"] = seen = gathered.seen._asdict()
        arrays[_SEEN] = seen.pop("colour")
        arrays |= {_STATE + name: values for name, values in gathered.state.items()}
    arrays = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    metadata = {name: json.dumps(record) for name, record in records.items()}
    # The library's own writer would report a full disk as no OSError.
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def _names(file: TensorFile, prefix: str) -> list[str]:
    keys = file.keys()
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def _rendered(file: TensorFile, past: dict[str, Any]) -> Past:
    canvas = past["canvas"]
    return Past(
        watched=file.get_tensor("watched"),
        neurals=[file.get_tensor(f"{_NEURAL}{n}") for n in range(len(_names(file, _NEURAL)))],
        canvas=Canvas(Size(*canvas["source"]), Size(*canvas["scaled"]), canvas["repeats"]),
        steering=Steering(**past["steering"]),
        frames=past["frames"],
    )


def _upscaled(file: TensorFile, seen: dict[str, Any]) -> upscaler.Past:
    from relume.upscaler.tracking import Seen  # OpenCV is slow to import

    state = {name: file.get_tensor(_STATE + name) for name in _names(file, _STATE)}
    return upscaler.Past(Seen(colour=file.get_tensor(_SEEN), **seen), state)


def load(networks: Networks, path: Path) -> None:
    with opened(path) as file:
        records = {name: json.loads(text) for name, text in file.metadata().items()}
        if networks.renderer and records["past"]:
            networks.renderer.import_past(_rendered(file, records["past"]))
        if networks.upscaler and "upscaler" in records:
            networks.upscaler.import_past(_upscaled(file, records["upscaler"]))
