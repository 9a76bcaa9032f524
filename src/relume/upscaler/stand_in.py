"""Random weights for any layout, for timing and tests. They draw nothing useful."""

import numpy as np

from relume.upscaler.layout import Layout
from relume.upscaler.model import UpscalerModel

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
