"""The networks' histories and frame counters as a file. docs/scaling.md has the format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from relume.jobs.networks import Networks
from relume.models.store import opened
from relume.pipeline.stage import StageState


def save(networks: Networks, path: Path) -> None:
    arrays, records = dict[str, Any](), dict[str, Any](past=None)
    for network in networks.present:
        state = network.state_dict()
        arrays |= {name: np.asarray(values, order="C") for name, values in state.tensors.items()}
        records |= state.records
    metadata = {name: json.dumps(record) for name, record in records.items()}
    # The library's own writer would report a full disk as no OSError.
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def load(networks: Networks, path: Path) -> None:
    with opened(path) as file:
        keys = file.keys()
        records = {name: json.loads(text) for name, text in file.metadata().items()}
        state = StageState({key: file.get_tensor(key) for key in keys}, records)
    for network in networks.present:
        network.load_state_dict(state)
