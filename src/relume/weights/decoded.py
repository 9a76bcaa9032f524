"""What the containers of decoded tensors share: making the model that the records would give."""

from collections.abc import Mapping, Sequence

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.network.plan import FP8_MATRICES
from relume.weights import e4m3
from relume.weights.known import NETWORKS
from relume.weights.model import ALL_CONTROLS, Model, Precision

Shape = tuple[int, ...]


def check_shape(name: str, shape: Sequence[int], wanted: Shape) -> None:
    if tuple(shape) != wanted:
        raise RelumeError(f"Tensor {name} has shape {list(shape)[:8]}, not {list(wanted)}.")


def narrowest(parameter: str, values: Array) -> Array:
    """In the records' own type where that loses nothing; a fine-tuned tensor may not fit it."""
    if values.dtype == np.uint8 or parameter == "head_scale":
        return np.ascontiguousarray(values, np.uint8 if values.dtype == np.uint8 else np.float32)
    if parameter in FP8_MATRICES and not e4m3.has_nan(codes := e4m3.codes(values)):
        return np.ascontiguousarray(codes)
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16, copy=False)
    return np.ascontiguousarray(halves if np.array_equal(halves, values) else values)


def assemble(
    network: str, tensors: Mapping[str, Array], blend_scale: float, unread: Mapping[str, bytes]
) -> Model:
    """Weights that were tuned off the E4M3 grid default to `float`, as `fp8` would round them."""
    tuned = any(
        key.rpartition(".")[2] in FP8_MATRICES and tensor.dtype != np.uint8
        for key, tensor in tensors.items()
    )
    precision: Precision = "float" if tuned else "fp8"
    layout = NETWORKS[network]
    return Model(
        network, precision, layout, tensors, blend_scale, controls=ALL_CONTROLS, unread=unread
    )
