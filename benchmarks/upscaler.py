"""Measures the upscaler for docs/performance.md, and prints it. Run it on an idle machine."""

import argparse
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import numpy as np

from relume.arrays import Array
from relume.backends.cpu.upscaler import CpuUpscalerEngine
from relume.bench import (
    best_seconds,
    camera_step,
    in_fresh_process,
    matmul_throughput,
    moving_frames,
    peak_megabytes,
)
from relume.geometry import Size, round_up
from relume.models.registry import as_upscaler
from relume.models.upscaler.layout import PAD_MULTIPLE, Layout
from relume.models.upscaler.model import macs_per_pixel, stand_in
from relume.system import usable_cores

STREAMS = {
    "video": "display colour and motion",
    "rendered": "HDR, jitter, motion and depth",
    "noise": "the same with random motion",
}


def network_macs(layout: Layout, size: Size) -> float:
    """Those of the U-Net's matrices and attention. The residual counts as the rest of the frame."""
    padded = Size(*(round_up(side, PAD_MULTIPLE) for side in size))
    return padded.area * macs_per_pixel(replace(layout, residual=False))


def _frames(kind: str, size: Size) -> Iterator[tuple[Array, Array, Array | None, tuple]]:
    """A camera that pans, rolls and zooms. With depth, there are cards that move before it."""
    import cv2

    places = np.dstack(np.indices(size[::-1], np.float32)[::-1])
    for colour, steps in zip(moving_frames(size, 2), (-1, 1), strict=True):
        colour = colour / np.float32(255)
        motion = cv2.transform(places, camera_step(size, steps)) - places
        if kind == "video":
            yield colour, motion, None, (0, 0)
            continue
        cards = (places % 150 < 70).all(2)
        motion[cards] += 5.3 * steps
        if kind == "noise":
            motion += 8 * np.random.default_rng(0).standard_normal(motion.shape, np.float32)
        depth = np.where(cards, 1, 2 + places[..., 1])
        yield 4 * colour**2, motion, depth, (0.25 * steps, -0.1 * steps)


def time_stream(
    source: str | None, kind: str, size: Size, factor: float, threads: int, repeats: int
) -> tuple[float, float, float, float, float | None]:
    """A frame's seconds, the network's, its GMAC/s, the median of their ratio, and the peak."""
    model = as_upscaler(source) if source else stand_in(Layout(residual=True))
    engine, frames = CpuUpscalerEngine(model, threads), itertools.cycle(list(_frames(kind, size)))
    height, width = (2 * round(side * factor / 2) for side in size[::-1])
    run_network, inner = engine.run_network, []

    def timed_network(*arguments: object) -> None:
        started = time.perf_counter()
        run_network(*arguments)
        inner.append(time.perf_counter() - started)

    def step() -> None:
        engine.step(*next(frames), size=(height, width), hdr=kind != "video", reset=False)

    with mock.patch.object(engine, "run_network", timed_network):
        # The first two frames touch the memory of the two states.
        whole = [best_seconds(step, 1, warm=True) for _ in range(2 + repeats)][2:]
    network = inner[2:]
    rate = network_macs(model.layout, size) / min(network) / 1e9
    return min(whole), min(network), rate, np.median(np.divide(whole, network)), peak_megabytes()


def bf16_rate(threads: int) -> float:
    """PyTorch's BF16 throughput on any CPU. It is smaller, since without BF16 it is slow."""
    import torch

    torch.set_num_threads(threads)
    left, right = torch.randn(2, 1024, 1024).bfloat16()
    return 1024**3 / 1e9 / best_seconds(lambda: left @ right, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or a path; by default, stand-in weights")
    parser.add_argument("--size", type=int, nargs=2, default=(960, 540), metavar=("W", "H"))
    parser.add_argument("--factor", type=float, nargs="+", default=[2])
    parser.add_argument("--stream", nargs="+", choices=STREAMS, default=list(STREAMS))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=6)
    options = parser.parse_args()
    size, threads = Size(*options.size), options.threads
    cases = list(itertools.product(options.factor, options.stream))
    before = in_fresh_process(matmul_throughput, threads)
    results = [
        in_fresh_process(time_stream, options.model, kind, size, factor, threads, options.repeats)
        for factor, kind in cases
    ]
    throughput = max(before.gmacs, in_fresh_process(matmul_throughput, threads).gmacs)
    print(
        f"On {threads} threads, the matmul throughput is {throughput:.0f} GMAC/s ({before.name})."
    )
    if before.name == "PyTorch FP32":
        bf16 = in_fresh_process(bf16_rate, threads)
        print(f"PyTorch's BF16 throughput, which this CPU must emulate, runs at {bf16:.3g} GMAC/s.")
    print(f"\n| From {size} | Frame | Network | Its share | Frame over network | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for (factor, kind), (whole, network, rate, ratio, peak) in zip(cases, results, strict=True):
        print(
            f"| {factor:g}x, {STREAMS[kind]} | {whole:.3f} s | {network:.3f} s, {rate:.0f} GMAC/s "
            f"| {rate / throughput:.0%} | {ratio:.2f} | {f'{peak:.0f} MB' if peak else 'unknown'} |"
        )


if __name__ == "__main__":
    main()
