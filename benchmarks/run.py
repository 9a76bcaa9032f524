"""Makes the figures of docs/performance.md. Run it on an otherwise idle machine."""

import os
import subprocess
import sys

import numpy as np

import relume
from relume.bench.timing import best_seconds
from relume.engines.base import FrameInputs
from relume.engines.native import _kernels
from relume.frame.lanes import make_lanes
from relume.network.geometry import Size, field_size


def bench(*arguments: str, isa: str = "") -> None:
    command = [sys.executable, "-m", "relume", "bench", *arguments]
    subprocess.run(command, env=os.environ | {"RELUME_ISA": isa}, check=True)


def frame_overheads(size: Size) -> None:
    """`Renderer.render` over `engine.run`, for the default model."""
    renderer = relume.Renderer()
    frame = np.random.default_rng(0).integers(256, size=(size.height, size.width, 3), dtype="u1")
    field = field_size(renderer.engine.layout, size)
    lanes = make_lanes(FrameInputs(frame / np.float32(255)), field)
    vectors = np.full((size.height, size.width, 2), 0.3, np.float32)
    network = best_seconds(lambda: renderer.engine.run(lanes), 5)
    for name, motion in (("no", None), ("supplied", vectors), ("estimated", "estimate")):
        seconds = best_seconds(lambda motion=motion: renderer.render(frame, motion=motion), 5)
        print(f"Renderer.render at {size}, {name} motion: {seconds / network:.2f} times engine.run")


if __name__ == "__main__":
    bench("--model", "default", "--model", "nvidia-71", "--model", "nvidia-31")
    for slower in _kernels.usable_instruction_sets()[1:]:
        bench("--model", "default", "--reference-size", "64x64", isa=slower.name)
    frame_overheads(Size(1920, 1080))
