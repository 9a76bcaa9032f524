"""An upscaler's layout and parameters."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from relume.arrays import Array
from relume.geometry import Size, round_up
from relume.models.base import Model, StoredTensors
from relume.models.upscaler.layout import HEAD_WIDTH, PAD_MULTIPLE, WINDOW, Layout

# The pixels to a token, of each stage. The residual's perceptron sees each pixel.
_AREAS = {"detail": 1, "embed": 4, "encoder1": 4, "decoder1": 4, "head": 4}
_AREAS |= {"merge1": 16, "encoder2": 16, "decoder2": 16, "expand1": 16}
_COARSEST = 64


def macs_per_pixel(layout: Layout) -> float:
    total = 0.0
    for name, shape in layout.shapes().items():
        work = math.prod(shape) if len(shape) == 2 else 0
        if name.endswith("table"):  # each head mixes a window's values, and attention scores them
            work = shape[0] * WINDOW**2 * HEAD_WIDTH * (2 if ".attention." in name else 1)
        total += work / _AREAS.get(name.partition(".")[0], _COARSEST)
    return total


@dataclass(frozen=True, eq=False)
class UpscalerModel(Model):
    noun, format, version = "an upscaler", "relume-upscaler", 1
    precision, controls = "float", frozenset()

    name: str
    layout: Layout = field(repr=False)
    tensors: Mapping[str, Array] = field(repr=False)  # float32 or float16
    credits: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        self._check_tensors(self.layout.shapes())

    @classmethod
    def from_file(cls, metadata: Mapping[str, str], tensors: StoredTensors) -> Self:
        layout = Layout.from_dict(json.loads(metadata["layout"]))
        return cls(metadata["name"], layout, tensors.read(layout.shapes()), metadata["credits"])

    def metadata(self) -> dict[str, str]:
        layout = json.dumps(self.layout.to_dict())
        return {"name": self.name, "layout": layout, "credits": self.credits}

    def _definition(self) -> object:
        return self.layout

    def describe(self, frame: Size) -> dict[str, Any]:
        layout, padded = self.layout, Size(*(round_up(side, PAD_MULTIPLE) for side in frame))
        return {
            "layout": layout.to_dict(),
            "field": padded,
            "macs": round(padded.area * macs_per_pixel(layout)),
            "map": [
                asdict(block)
                | {"parameters": sum(map(math.prod, block.shapes(layout.table_mixer).values()))}
                for block in layout.blocks
            ],
        }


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
