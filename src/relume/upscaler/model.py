"""An upscaler's layout and parameters."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.upscaler.layout import Layout
from relume.weights.model import match_shapes


@dataclass(frozen=True, eq=False)
class UpscalerModel:
    name: str
    layout: Layout = field(repr=False)
    tensors: Mapping[str, Array] = field(repr=False)  # float32 or float16
    credits: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        match_shapes(self.layout.shapes(), {key: t.shape for key, t in self.tensors.items()})
        for key, tensor in self.tensors.items():
            if tensor.dtype not in (np.float32, np.float16):
                raise RelumeError(f"Tensor {key} is {tensor.dtype}, not float32 or float16.")
            if not np.isfinite(tensor).all():
                raise RelumeError(f"Tensor {key} holds NaN or infinity.")

    def weights(self) -> dict[str, Array]:
        """Copies of the parameters, in float32."""
        return {key: np.array(t, np.float32, order="C") for key, t in self.tensors.items()}

    def digest(self) -> str:
        """A SHA-256 of all that decides the model's pictures."""
        total = hashlib.sha256(repr(self.layout).encode())
        for _, tensor in sorted(self.tensors.items()):
            total.update(np.ascontiguousarray(tensor).data)
        return total.hexdigest()
