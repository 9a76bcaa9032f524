"""A renderer's history and frame counter as a file. docs/scaling.md has the format."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy

from relume.frame.canvas import Canvas
from relume.frame.history import Past
from relume.frame.steering import Steering
from relume.network.geometry import Size
from relume.weights.store import opened


def save(past: Past | None, path: Path) -> None:
    arrays, metadata = {}, {"past": "null"}
    if past:
        pictures = {"watched": past.watched} | {
            f"neural.{n}": p for n, p in enumerate(past.neurals)
        }
        arrays = {name: np.ascontiguousarray(picture) for name, picture in pictures.items()}
        rest = {"canvas": asdict(past.canvas), "steering": past.steering._asdict()}
        metadata = {"past": json.dumps(rest | {"frames": past.frames})}
    # The library's own writer would report a full disk as no OSError.
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def load(path: Path) -> Past | None:
    with opened(path) as file:
        if not (past := json.loads(file.metadata()["past"])):
            return None
        canvas = past["canvas"]
        return Past(
            watched=file.get_tensor("watched"),
            neurals=[file.get_tensor(f"neural.{n}") for n in range(len(file.keys()) - 1)],
            canvas=Canvas(Size(*canvas["source"]), Size(*canvas["scaled"]), canvas["repeats"]),
            steering=Steering(**past["steering"]),
            frames=past["frames"],
        )
