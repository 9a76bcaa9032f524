"""How many frames make a segment.

A lossy encoder starts afresh with each segment, so where they end decides the output's bytes. The
length is therefore estimated, not timed: every run of one command on one machine gets the same.
"""

from relume.engines import EXACT_PRECISIONS
from relume.engines.base import Engine
from relume.frame.canvas import Canvas
from relume.frame.controls import Controls
from relume.frame.guides import rendered_part
from relume.network.geometry import Size, field_size
from relume.network.plan import make_plan

SECONDS = 60
MOST_FRAMES = 6000
# Multiply-adds a second. The CPU's are for one thread, between those of AVX2 and of AVX-512 BF16.
_NATIVE, _SLOW, _GPU = 70e9, 5e9, 5e12
_PIXEL, _PIXEL_THREADS = 150e-9, 4  # seconds for flow and codecs, which few threads share


def frames_per_segment(engine: Engine, frame: Size, controls: Controls) -> int:
    canvas = Canvas.fit(Size(*rendered_part(frame, controls)[2:]), controls)
    work = make_plan(engine.layout, field_size(engine.layout, canvas.size)).macs() * controls.passes
    if engine.device != "cpu":
        rate = _GPU
    else:
        is_fast = engine.backend == "native" and engine.precision not in EXACT_PRECISIONS
        rate = engine.threads * (_NATIVE if is_fast else _SLOW)
    seconds = work / rate + frame.area * _PIXEL / min(engine.threads, _PIXEL_THREADS)
    return max(1, min(int(SECONDS / seconds), MOST_FRAMES))
