"""How many frames make a segment.

A lossy encoder starts afresh with each segment, so where they end decides the output's bytes. The
length is therefore estimated, not timed: every run of one command on one machine gets the same.
"""

from relume.backends.base import Engine
from relume.backends.cpu.renderer import CpuEngine
from relume.geometry import Size
from relume.models.renderer.plan import make_plan, padded_size
from relume.pipeline.canvas import Canvas
from relume.pipeline.controls import Controls
from relume.pipeline.upscaler import Upscaler

SECONDS = 60
MOST_FRAMES = 6000
# Multiply-adds a second. The CPU's are for one thread.
_BF16, _FP32, _SLOW, _GPU = 150e9, 50e9, 5e9, 5e12
_PIXEL, _PIXEL_THREADS = 100e-9, 4  # seconds for flow and codecs, which few threads share
_UPSCALER_WORK = 80_000  # multiply-adds for each pixel of its input


def _rate(engine: Engine) -> float:
    if engine.device != "cpu":
        return _GPU
    if not isinstance(engine, CpuEngine) or engine.isa.name == "portable":
        return _SLOW * engine.threads
    return (_BF16 if engine.isa.pack == 2 else _FP32) * engine.threads


def _rendering(engine: Engine, frame: Size, controls: Controls) -> float:
    canvas = Canvas.fit(frame, controls, engine.layout, engine.precision)
    work = (
        make_plan(engine.layout, padded_size(engine.layout, canvas.size)).macs() * controls.passes
    )
    return work / _rate(engine) + frame.area * _PIXEL / min(engine.threads, _PIXEL_THREADS)


def _upscaling(upscaler: Upscaler, frame: Size) -> float:
    threads, rate = upscaler.engine.threads, _FP32 if upscaler.backend == "native" else _SLOW
    rate = rate * threads if upscaler.device == "cpu" else _GPU
    around = upscaler.factor**2 * _PIXEL / min(threads, _PIXEL_THREADS)
    return frame.area * (_UPSCALER_WORK / rate + around)


def frames_per_segment(
    engine: Engine | None, frame: Size, controls: Controls, upscaler: Upscaler | None = None
) -> int:
    seconds = _rendering(engine, frame, controls) if engine else 0
    seconds += _upscaling(upscaler, frame) if upscaler else 0
    return max(1, min(int(SECONDS / seconds), MOST_FRAMES))
