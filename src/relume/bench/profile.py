"""Where a frame's time goes on the native engine."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from relume.backends.base import FrameInputs
from relume.backends.cpu import _kernels
from relume.backends.cpu.renderer import CpuEngine, CpuPasses
from relume.bench.subjects import model_for, moving_frames
from relume.bench.timing import best_seconds
from relume.geometry import Size
from relume.models.renderer.layout import HEAD_VALUES
from relume.models.renderer.plan import Plan, make_plan, padded_size


@dataclass(frozen=True)
class Stage:
    name: str
    blocks: str  # empty for the steps around the network
    seconds: float
    gmacs: float | None  # None for those, which memory bounds and not arithmetic


def _block_seconds(engine: CpuEngine, plan: Plan, inputs: FrameInputs, repeats: int) -> list[float]:
    """The fastest of each block over whole frames, so that caches are as a frame leaves them."""
    buffers, frame = engine.make_buffers(plan), _kernels.Frame(**vars(inputs))
    head = np.empty((plan.size.height, plan.size.width, HEAD_VALUES), np.float32)
    seconds = np.empty((repeats + 1, len(plan.blocks)))
    for times, block in itertools.product(seconds, plan.blocks):
        started = time.perf_counter()
        engine.run_block(block, buffers, None, frame, head)
        times[block.index] = time.perf_counter() - started
    return seconds[1:].min(0).tolist()


def _network_stages(plan: Plan, seconds: list[float]) -> list[Stage]:
    stages, side = [], "Encoder"
    for (level, kind), group in itertools.groupby(plan.blocks, lambda b: (b.level, b.kind)):
        blocks = tuple(group)
        first, last = blocks[0].index, blocks[-1].index
        side = side if kind == "window" else "Decoder"
        name = side if kind == "window" else kind.capitalize()
        total = sum(seconds[first : last + 1])
        stages.append(
            Stage(
                f"{name} {blocks[0].width} at {plan.grids[level]}",
                f"{first}-{last}" if last > first else str(first),
                total,
                replace(plan, blocks=blocks).macs() / total / 1e9,
            )
        )
    return stages


def stages_of(source: str, size: Size, threads: int, repeats: int) -> list[Stage]:
    """The network's stages, then the steps around it, for a frame with estimated motion."""
    model = model_for(source)
    engine = CpuEngine(model, model.precision, threads)
    pixels, frames = CpuPasses(engine), list(moving_frames(size, 2))
    previous, current = map(pixels.to_colour, frames)
    inputs = FrameInputs(current, previous)
    vectors = np.zeros((size.height, size.width, 2), np.float32)
    if motion := pixels.estimate_motion(previous, current):
        vectors, inputs = motion.vectors, replace(inputs, confidence=motion.confidence)
    plan = make_plan(model.layout, padded_size(model.layout, size))
    stages = _network_stages(plan, _block_seconds(engine, plan, inputs, repeats))
    head = np.ones((size.height, size.width, HEAD_VALUES), np.float32)
    pairs = itertools.cycle([(current, previous), (previous, current)])  # as in a stream
    steps: dict[str, Callable[[], object]] = {
        "Frame to colour": lambda: pixels.to_colour(frames[1]),
        "Optical flow": lambda: pixels.estimate_motion(*next(pairs)),
        "History filter": lambda: pixels.reproject(previous, vectors),
        "History blend": lambda: pixels.blend_history(inputs, head, model.blend_scale),
        "Edit to frame": lambda: pixels.apply_edit(frames[1], inputs, previous, 1.0),
    }
    return stages + [Stage(name, "", best_seconds(f, repeats), None) for name, f in steps.items()]
