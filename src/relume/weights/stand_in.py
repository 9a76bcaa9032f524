"""Random weights for any layout, for timing and tests. They draw nothing useful."""

import numpy as np

from relume.arrays import Array
from relume.network.layout import Layout
from relume.network.plan import FP8_MATRICES, blocks_of
from relume.weights import e4m3
from relume.weights.model import ALL_CONTROLS, Model

# Nothing normalises the residual stream, so these gains and scales are what hold it level.
_GAINS = {"w2": 0.5, "projection": 0.4, "up": 0.8, "down": 1.15, "adapter": 2.0}
_RANGES = {"prior": (-3, 3), "head_scale": (2, 12), "skip_scale": (0.45, 0.75)}


def _codes(rng: np.random.Generator, shape: tuple[int, ...], deviation: float) -> Array:
    choices = e4m3.nearest(np.linspace(-1, 1, 256) * deviation * 3**0.5)
    table = (choices[:, None] == e4m3.VALUES).argmax(1).astype(np.uint8)
    return table.take(rng.integers(256, size=shape, dtype=np.uint8))


def stand_in(layout: Layout, name: str = "stand-in", seed: int = 0) -> Model:
    rng = np.random.default_rng(seed)
    tensors = {}
    for block in blocks_of(layout):
        for parameter, shape in block.shapes().items():
            gain = _GAINS.get(parameter, 1.0)
            if parameter in FP8_MATRICES:
                tensor = _codes(rng, shape, gain / shape[-2] ** 0.5)
            elif parameter in ("adapter", "head"):
                tensor = rng.normal(0, gain / shape[0] ** 0.5, shape).astype(np.float16)
            else:
                tensor = rng.uniform(*_RANGES.get(parameter, (0.78, 0.96)), shape).astype(
                    np.float16
                )
            tensors[block.key(parameter)] = tensor
    return Model(name, "fp8", layout, tensors, 0.75, controls=ALL_CONTROLS)
