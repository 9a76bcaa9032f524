"""Makes the figures of exact precision in docs/performance.md."""

import time

import numpy as np

import relume
from relume.arrays import Array
from relume.backends.base import FrameInputs
from relume.backends.passes import make_input
from relume.geometry import Size
from relume.models.renderer.layout import NVIDIA_71
from relume.models.renderer.model import stand_in


def timed(engine: relume.Engine, net_input: Array) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time, which other programs disturb far less."""
    clock, cpu = time.perf_counter(), time.process_time()
    engine.run(net_input)
    return time.perf_counter() - clock, time.process_time() - cpu


def main() -> None:
    model, padded = stand_in(NVIDIA_71), Size(320, 320)
    colour = np.random.default_rng(0).random((padded.height, padded.width, 3), np.float32)
    net_input = make_input(FrameInputs(colour), padded)
    best = {}
    for precision, repeats in (("fp8", 5), ("exact", 1), ("exact-blackwell", 1)):
        engine = relume.create_engine(model, precision=precision)
        best[precision] = clock, cpu = np.min([timed(engine, net_input) for _ in range(repeats)], 0)
        ratios = best[precision] / best["fp8"]
        print(
            f"{precision} at {padded}: {clock:.2f} s, {ratios[0]:.0f} times fp8; "
            f"{cpu:.2f} s of CPU, {ratios[1]:.0f} times fp8"
        )


if __name__ == "__main__":
    main()
