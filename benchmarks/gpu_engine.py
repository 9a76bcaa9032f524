"""The steps of gpu.py that test and time the Triton engine."""

import gc
import timeit
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from conformance import synthetic

import relume
from relume.backends.base import FrameInputs
from relume.backends.triton.check import check, relative_error
from relume.backends.triton.engine import TritonEngine
from relume.backends.triton.passes import TritonPasses, check_passes
from relume.bench import model_for, noise_input
from relume.geometry import Size
from relume.models.importers import records
from relume.models.renderer.plan import padded_size

HD, UHD = Size(1920, 1080), Size(3840, 2160)
FRAMES = 20  # in each timing
VECTORS = [  # name, records, precision, padded size, stride, tolerance
    ("float_320x320", synthetic.records, "float", Size(320, 320), 1, 0.01),
    ("float_384x640", synthetic.records, "float", Size(384, 640), 3, 0.01),
    ("small_float_320x320", synthetic.small_records, "float", Size(320, 320), 3, 0.01),
    ("exact_320x320", synthetic.records, "fp8", Size(320, 320), 1, 0.12),
]


def conformance(device: str) -> Iterator[bool]:
    for name, make, precision, padded, stride, tolerance in VECTORS:
        model = records.decode(make(1))
        engine = relume.create_engine(model, backend="triton", device=device, precision=precision)
        net_input = synthetic.features(1, padded.height, padded.width)
        want = torch.tensor(np.load(Path(synthetic.__file__).with_name(f"{name}.npz"))["head"])
        # Launched directly, recorded, and replayed.
        heads = [torch.tensor(engine.run(net_input))[::stride, ::stride] for _ in range(3)]
        errors = [relative_error(head, want.float()) for head in heads]
        print(f"{name}, in {precision}: {np.max(errors):.3%} off, of at most {tolerance:.0%}")
        yield bool(np.max(errors) <= tolerance)


def passes_check(model: relume.Model, device: str) -> bool:
    engine = TritonEngine(model, model.precision, 8, device)
    try:
        check(engine, model)
        check_passes(TritonPasses(engine))
    except relume.RelumeError as error:
        print(f"{model.name} FAILS the first-use check: {error}")
        return False
    print(f"{model.name} passes the first-use check")
    return True


def milliseconds(engine: TritonEngine, work: Callable[[], object], frames: int) -> float:
    """For one of several calls in a row, in the fastest of six such runs."""

    def run() -> None:
        with engine.context.working("the benchmark"):
            for _ in range(frames):
                work()
        engine.context.wait()

    return 1000 * min(timeit.repeat(run, number=1, repeat=6)) / frames


def stream(renderer: relume.Renderer, size: Size) -> Callable[[], object]:
    """Renders the next frame, with history, from and to tensors."""
    torch_device = renderer.context.device
    frame = torch.randint(256, (size.height, size.width, 3), dtype=torch.uint8, device=torch_device)
    motion = torch.full((size.height, size.width, 2), 0.3, device=torch_device)
    return lambda: renderer.render(frame, motion=motion, controls=relume.Controls(scale=1))


def timings(model: relume.Model, device: str, size: Size, frames: int, *, compiled: bool) -> None:
    renderer = relume.Renderer(model, backend="triton", device=device)
    engine, torch_device = renderer.engine, renderer.context.device
    inputs = FrameInputs(torch.rand((size.height, size.width, 3), device=torch_device))
    network = milliseconds(engine, lambda: engine.run_frame(inputs), frames)
    print(f"{model.name} at {size}, the network: {network:.2f} ms")
    whole = milliseconds(engine, stream(renderer, size), frames)
    print(f"  Renderer.render with history: {whole:.2f} ms")
    if compiled:  # at its fastest: without fp8's roundings, and with BF16 GEMMs
        reference = torch.compile(relume.to_module(model, precision="float").to(torch_device))
        noise = noise_input(padded_size(model.layout, size))
        net_input = torch.tensor(noise, device=torch_device)[None]
        with torch.autocast(torch_device.type, torch.bfloat16):
            rival = milliseconds(engine, lambda: reference(net_input), frames)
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


def models(options: Namespace) -> list[relume.Model]:
    names = [options.start] if options.rehearsal else [options.start, "nvidia-71"]
    return [model_for(name) for name in names]


def check_engine(options: Namespace) -> bool:
    results = [passes_check(model, options.device) for model in models(options)]
    return all([*results, *(() if options.rehearsal else conformance(options.device))])


def measure(options: Namespace) -> bool:
    size, frames = (Size(16, 16), 1) if options.rehearsal else (HD, FRAMES)
    for model in () if options.rehearsal else models(options):
        peak_memory(model, options.device)
    for model in models(options):
        timings(model, options.device, size, frames, compiled=not options.no_compile)
    print("The aims for 71 blocks on an H100: 5 ms, 4 times the speed of torch.compile, 1000 MB.")
    return True
