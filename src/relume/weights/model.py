"""A model: a layout and its parameters."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.network.layout import Layout
from relume.network.plan import FP8_MATRICES, Block, parameter_shapes
from relume.weights import e4m3

Precision = Literal["float", "fp8"]
PRECISIONS: tuple[Precision, ...] = ("float", "fp8")
BASIC_CONTROLS = frozenset({"tone", "structure"})
ALL_CONTROLS = BASIC_CONTROLS | {"style", "skin", "auto_mask"}  # that a network can see


def check_shapes(layout: Layout, found: Mapping[str, tuple[int, ...]]) -> None:
    match_shapes(parameter_shapes(layout), found)


def match_shapes(
    shapes: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]]
) -> None:
    if odd := sorted(shapes.keys() ^ found.keys()):
        fault = "missing" if odd[0] in shapes else "unknown"
        raise RelumeError(f"Tensor {odd[0][:80]!r} is {fault}.")
    for key, shape in found.items():
        if shape != shapes[key]:
            raise RelumeError(f"Tensor {key} has shape {shape[:8]}, not {shapes[key]}.")


@dataclass(frozen=True, eq=False)
class Model:
    """A network and its weights, from `load_model`. Only `name` and `precision` are public."""

    name: str
    precision: Precision  # what it was trained for, and so its default
    layout: Layout = field(repr=False)
    tensors: Mapping[str, Array] = field(repr=False)  # float32, float16, or uint8 E4M3 codes
    blend_scale: float = field(repr=False)  # caps the weight of the history
    credits: str = field(default="", repr=False)
    controls: frozenset[str] = field(default=BASIC_CONTROLS, repr=False)  # it was trained for
    # If it came from NVIDIA's records: their order, and each one's bytes that no engine reads.
    unread: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise RelumeError(f"Its precision is {self.precision!r}, not one of {PRECISIONS}.")
        if not 0 <= self.blend_scale < float("inf"):
            raise RelumeError(f"Its blend scale is {self.blend_scale}, not a number from 0 up.")
        if odd := sorted(self.controls - ALL_CONTROLS):
            raise RelumeError(f"Its control {odd[0]!r} is not one of {sorted(ALL_CONTROLS)}.")
        check_shapes(self.layout, {key: tensor.shape for key, tensor in self.tensors.items()})
        for key, tensor in self.tensors.items():
            if tensor.dtype not in (np.float32, np.float16, np.uint8):
                raise RelumeError(f"Tensor {key} is {tensor.dtype}, not float32, float16 or E4M3.")
            if e4m3.has_nan(tensor) if tensor.dtype == np.uint8 else not np.isfinite(tensor).all():
                raise RelumeError(f"Tensor {key} holds NaN or infinity.")

    def digest(self) -> str:
        """A SHA-256 of all that decides the model's pictures."""
        total = hashlib.sha256(repr((self.layout, self.precision, self.blend_scale)).encode())
        for _, tensor in sorted(self.tensors.items()):
            total.update(np.ascontiguousarray(tensor).data)
        return total.hexdigest()

    def block_weights(
        self, block: Block, precision: Precision, *, without: Collection[str] = ()
    ) -> dict[str, Array]:
        """One block's parameters in float32, as `precision` uses them."""
        weights = {}
        for name in block.shapes():
            if name in without:
                continue
            tensor = self.tensors[block.key(name)]
            if tensor.dtype == np.uint8:
                tensor = e4m3.widen(tensor)
            elif precision == "fp8" and name in FP8_MATRICES:
                tensor = e4m3.nearest(tensor)
            weights[name] = np.ascontiguousarray(tensor, np.float32)
        return weights
