"""Tests and times the Triton engine on a GPU. The exit status is 1 if any result is wrong.

python benchmarks/gpu.py [--device cuda:1] [--no-compile]
"""

import argparse
import gc
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import triton

import relume
from relume.bench.subjects import model_for, noise_lanes
from relume.bench.timing import best_seconds
from relume.engines.base import FrameInputs
from relume.engines.triton.check import check
from relume.engines.triton.engine import TritonEngine
from relume.frame.triton import TritonPixels, check_pixels
from relume.network.geometry import Size, field_size
from relume.weights import records

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from conformance import synthetic  # noqa: E402
from support import relative_rms  # noqa: E402

HD, UHD = Size(1920, 1080), Size(3840, 2160)
FRAMES = 20  # in each timing
VECTORS = [  # name, records, precision, field, stride, tolerance
    ("float_320x320", synthetic.records, "float", Size(320, 320), 1, 0.01),
    ("float_384x640", synthetic.records, "float", Size(384, 640), 3, 0.01),
    ("small_float_320x320", synthetic.small_records, "float", Size(320, 320), 3, 0.01),
    ("exact_320x320", synthetic.records, "fp8", Size(320, 320), 1, 0.12),
]


def conformance(device: str) -> Iterator[bool]:
    for name, make, precision, field, stride, tolerance in VECTORS:
        model = records.decode(make(1))
        engine = relume.create_engine(model, backend="triton", device=device, precision=precision)
        lanes = synthetic.features(1, field.height, field.width)
        want = np.load(TESTS / "conformance" / f"{name}.npz")["head"]
        # Launched directly, recorded, and replayed.
        errors = [relative_rms(engine.run(lanes)[::stride, ::stride], want) for _ in range(3)]
        print(f"{name}, in {precision}: {np.max(errors):.3%} off, of at most {tolerance:.0%}")
        yield bool(np.max(errors) <= tolerance)


def passes_check(model: relume.Model, device: str) -> bool:
    engine = TritonEngine(model, model.precision, 8, device)
    try:
        check(engine, model)
        check_pixels(TritonPixels(engine))
    except relume.RelumeError as error:
        print(f"{model.name} FAILS the first-use check: {error}")
        return False
    print(f"{model.name} passes the first-use check")
    return True


def milliseconds(engine: TritonEngine, work: Callable[[], object]) -> float:
    """For one of several calls in a row, in the fastest of five such runs."""

    def run() -> None:
        with engine.home.working("the benchmark"):
            for _ in range(FRAMES):
                work()
        engine.home.wait()

    return 1000 * best_seconds(run, 5) / FRAMES


def stream(renderer: relume.Renderer, size: Size) -> Callable[[], object]:
    """Renders the next frame, with history, from and to tensors."""
    place = renderer.home.place
    frame = torch.randint(256, (size.height, size.width, 3), dtype=torch.uint8, device=place)
    motion = torch.full((size.height, size.width, 2), 0.3, device=place)
    return lambda: renderer.render(frame, motion=motion)


def timings(model: relume.Model, device: str, *, compiled: bool) -> None:
    renderer = relume.Renderer(model, backend="triton", device=device)
    engine, place = renderer.engine, renderer.home.place
    inputs = FrameInputs(torch.rand((HD.height, HD.width, 3), device=place))
    network = milliseconds(engine, lambda: engine.run_frame(inputs))
    print(f"{model.name} at {HD}, the network: {network:.2f} ms")
    print(f"  Renderer.render with history: {milliseconds(engine, stream(renderer, HD)):.2f} ms")
    if compiled:  # at its fastest: without fp8's roundings, and with BF16 products
        reference = torch.compile(relume.to_module(model, precision="float").to(place))
        lanes = torch.tensor(noise_lanes(field_size(model.layout, HD)), device=place)[None]
        with torch.autocast(place.type, torch.bfloat16):
            rival = milliseconds(engine, lambda: reference(lanes))
        print(f"  torch.compile: {rival:.2f} ms, {rival / network:.1f} times as long")


def peak_memory(model: relume.Model, device: str) -> None:
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    render = stream(relume.Renderer(model, backend="triton", device=device), UHD)
    torch.cuda.reset_peak_memory_stats(device)
    for _ in range(3):
        render()
    peak = (torch.cuda.max_memory_allocated(device) - before) / 1e6
    print(f"{model.name} at {UHD}, with history, the frame and its motion: {peak:.0f} MB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile: it is slow")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no NVIDIA or AMD GPU. Run `relume doctor` to see why.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("relume").setLevel(logging.INFO)
    device, models = options.device, [model_for("default"), model_for("nvidia-71")]
    gpu = torch.cuda.get_device_name(device)
    print(f"{gpu}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    right = all([*(passes_check(model, device) for model in models), *conformance(device)])
    print("Every result is right." if right else "SOME RESULTS ARE WRONG.")
    for model in models:
        peak_memory(model, device)
    for model in models:
        timings(model, device, compiled=not options.no_compile)
    print("The aims for 71 blocks on an H100: 5 ms, 4 times the speed of torch.compile, 1000 MB.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
