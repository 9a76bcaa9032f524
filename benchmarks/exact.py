"""Makes the figures of exact precision in docs/controls.md."""

import functools

import numpy as np

import relume
from relume.bench.timing import best_seconds
from relume.engines.base import FrameInputs
from relume.frame.lanes import make_lanes
from relume.network.geometry import Size
from relume.network.layout import NVIDIA_71
from relume.weights.stand_in import stand_in

if __name__ == "__main__":
    model, field = stand_in(NVIDIA_71), Size(320, 320)
    colour = np.random.default_rng(0).random((field.height, field.width, 3), np.float32)
    lanes = make_lanes(FrameInputs(colour), field)
    seconds = {}
    for precision, repeats in (("fp8", 5), ("exact", 1), ("exact-blackwell", 1)):
        engine = relume.create_engine(model, precision=precision)
        seconds[precision] = taken = best_seconds(functools.partial(engine.run, lanes), repeats)
        print(f"{precision} at {field}: {taken:.2f} s, {taken / seconds['fp8']:.0f} times fp8")
