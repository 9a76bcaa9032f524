"""The still model's sizes and parameters. Its file holds the head, and only names the backbone.

It is also the teacher of `relume teach`, which is where its file format has its name from.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from relume.arrays import Array
from relume.errors import RelumeError
from relume.geometry import Size
from relume.models.base import BASIC_CONTROLS, Model, Shapes, StoredTensors

WORKING_LINES = 672  # on the shorter side of what the network sees
PATCH = 24  # pixels to one of DINOv2's patches. It sees the image shrunk to 14 of them
UNIT = 96  # working sizes are multiples of this, which patches and every level divide
WIDTHS = (32, 64, 96, 96)  # at 1/4, 1/8, 1/16 and 1/32 of the working size
HINT_LEVEL = 2  # where the backbone's features come in
COEFFICIENTS = 9  # of the edit: a gain, a slope and added light, for each of R, G and B
BACKBONE_TAPS = 4  # evenly spaced layers of DINOv2 that are read
DEFAULT_GAIN = 2.0  # for a file that states none

_MOST_AREA = 3 * WORKING_LINES**2  # attention's time grows with the square of the tokens
_MOST_GAIN = 10
_BACKBONE_DEPTHS = {1024: 24, 1536: 40}  # by width. The smaller DINOv2 models have 12 layers.


def round_to_units(height: float, width: float) -> tuple[int, int]:
    return UNIT * max(1, round(height / UNIT)), UNIT * max(1, round(width / UNIT))


def working_size(frame: Size) -> Size:
    """What the network sees of a frame. A smaller frame keeps its size, but for the rounding."""
    scale = min(1, WORKING_LINES / min(frame), math.sqrt(_MOST_AREA / frame.area))
    shorter, longer = round_to_units(min(frame) * scale, max(frame) * scale)
    longer = min(longer, _MOST_AREA // shorter // UNIT * UNIT)  # as a thin strip is rounded up
    return Size(longer, shorter) if frame.width >= frame.height else Size(shorter, longer)


class _Layer(NamedTuple):
    """A convolution, whose weight is stored as [outputs, kernel rows x kernel columns x inputs]."""

    name: str
    outputs: int
    fan_in: int
    stride: int  # pixels of the working size along each of its outputs


def _layers(features: int) -> Iterator[_Layer]:
    def residual(name: str, level: int) -> Iterator[_Layer]:
        for index in (0, 2):
            yield _Layer(f"{name}.{index}", WIDTHS[level], 9 * WIDTHS[level], 4 << level)

    for level, width in enumerate(WIDTHS):
        fan_in = 4 * WIDTHS[level - 1] if level else 16 * 3
        yield _Layer(f"encoder.{level}.0", width, fan_in, 4 << level)
        yield from residual(f"encoder.{level}.1", level)
    yield _Layer("hint", WIDTHS[HINT_LEVEL], features, PATCH)
    for index in range(2):
        yield from residual(f"bottleneck.{index}", len(WIDTHS) - 1)
    for level, width in enumerate(WIDTHS[:-1]):
        yield _Layer(f"up.{level}", width, WIDTHS[level + 1], 8 << level)
        yield from residual(f"decoder.{level}", level)
    yield _Layer("out", COEFFICIENTS, WIDTHS[0], 4)
    yield _Layer("solid", 1, WIDTHS[0], 4)


def _features(shapes: Shapes) -> int:
    """How many of the backbone's features a head with these tensors reads."""
    return math.prod(shapes.get("hint.weight", ())[1:])


def parameter_shapes(features: int) -> Shapes:
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in _layers(features):
        shapes[f"{layer.name}.weight"] = layer.outputs, layer.fan_in
        shapes[f"{layer.name}.bias"] = (layer.outputs,)
    return shapes


@dataclass(frozen=True, eq=False)
class StillModel(Model):
    noun, format, version = "a model for stills", "relume-teacher", 1
    extra, requirements = "still", ("torch", "transformers")
    precision, controls = "float", BASIC_CONTROLS

    name: str
    backbone: str = field(repr=False)  # a DINOv2 model: a Hugging Face name or a folder
    tensors: Mapping[str, Array] = field(repr=False)  # the head's, float32 or float16
    credits: str = field(default="", repr=False)
    gain: float = field(default=DEFAULT_GAIN, repr=False)  # how far the head's edit is deepened

    def __post_init__(self) -> None:
        if not 0 <= self.gain <= _MOST_GAIN:
            raise RelumeError(f"Its gain is {self.gain}, not a number from 0 to {_MOST_GAIN}.")
        self._check_tensors(parameter_shapes(self.features))

    @property
    def features(self) -> int:
        return _features({key: tensor.shape for key, tensor in self.tensors.items()})

    @classmethod
    def from_file(cls, metadata: Mapping[str, str], tensors: StoredTensors) -> Self:
        return cls(
            name=metadata.get("name", "teacher"),
            backbone=metadata["backbone"],
            tensors=tensors.read(parameter_shapes(_features(tensors.shapes))),
            credits=metadata["credits"],
            gain=float(metadata.get("gain", DEFAULT_GAIN)),
        )

    def metadata(self) -> dict[str, str]:
        texts = {"name": self.name, "backbone": self.backbone, "credits": self.credits}
        return texts | {"gain": repr(float(self.gain))}

    def _definition(self) -> object:
        return self.backbone, float(self.gain)

    def macs(self, frame: Size) -> int:
        """About the multiply-accumulates of backbone and head."""
        area, width = working_size(frame).area, self.features // BACKBONE_TAPS
        tokens = area // PATCH**2
        backbone = _BACKBONE_DEPTHS.get(width, 12) * tokens * width * (12 * width + 2 * tokens)
        layers = _layers(self.features)
        return backbone + sum(area // c.stride**2 * c.outputs * c.fan_in for c in layers)

    def describe(self, frame: Size) -> dict[str, Any]:
        return {
            "backbone": self.backbone,
            "gain": self.gain,
            "controls": sorted(self.controls),
            "field": working_size(frame),
            "macs": self.macs(frame),
        }
