"""An upscaler's layout and parameters."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from relume.arrays import Array
from relume.models.base import Model, TensorReader
from relume.models.upscaler.layout import Layout


@dataclass(frozen=True, eq=False)
class UpscalerModel(Model):
    noun, format, version = "an upscaler", "relume-upscaler", 1
    precision = "float"

    name: str
    layout: Layout = field(repr=False)
    tensors: Mapping[str, Array] = field(repr=False)  # float32 or float16
    credits: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        self._check_tensors(self.layout.shapes())

    @classmethod
    def from_file(cls, metadata: Mapping[str, str], read_tensors: TensorReader) -> Self:
        layout = Layout.from_dict(json.loads(metadata["layout"]))
        return cls(metadata["name"], layout, read_tensors(layout.shapes()), metadata["credits"])

    def metadata(self) -> dict[str, str]:
        layout = json.dumps(self.layout.to_dict())
        return {"name": self.name, "layout": layout, "credits": self.credits}

    def _definition(self) -> object:
        return self.layout


# Normalised tokens have unit length, so a gain near the root of the width gives unit entries. The
# rest keep the gates off their limits and the residual small.
_GAINS = {"out.weight": 0.4, "down.weight": 0.4, "head.weight": 0.6, "mixer.table": 0.25}
_GAINS |= {"bias": 0.1, "detail.out.weight": 0.05, "detail.out.bias": 0.01, "detail.direct": 0.05}


def stand_in(layout: Layout, name: str = "stand-in", seed: int = 0) -> UpscalerModel:
    rng = np.random.default_rng(seed)
    tensors = {}
    for key, shape in layout.shapes().items():
        if key.endswith("gain"):
            tensor = rng.uniform(0.6, 1.1, shape) * shape[0] ** 0.5
        else:
            gain = _GAINS.get(max(filter(key.endswith, _GAINS), key=len, default=""), 1.0)
            tensor = rng.normal(0, gain / (shape[0] ** 0.5 if len(shape) == 2 else 1), shape)
        tensors[key] = tensor.astype(np.float16)
    return UpscalerModel(name, layout, tensors)
