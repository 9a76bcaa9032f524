"""The work that `tests/sanitize` watches."""

import itertools
import os

import numpy as np
from support import INSTRUCTION_SETS, LAYOUTS

import relume
from relume.weights.stand_in import stand_in

rng = np.random.default_rng(0)
for isa, layout, precision in itertools.product(INSTRUCTION_SETS, LAYOUTS, ("float", "fp8")):
    os.environ["RELUME_ISA"] = isa
    renderer = relume.Renderer(stand_in(LAYOUTS[layout]), precision=precision, threads=3)
    renderer.engine.run(rng.random((8, 104, 16), np.float32))
    for height, width in ((1, 1), (3, 70), (97, 33)):
        frame = rng.integers(256, size=(height, width, 4), dtype=np.uint8)
        motion = rng.normal(size=(height, width, 2)) * rng.choice([1, 1e30], (height, width, 1))
        for _ in range(2):
            renderer.render(frame, motion=motion, mask=frame)
print(f"No fault found on {', '.join(INSTRUCTION_SETS)} in {relume.__file__}")
