"""Whether a frame will fit in memory, settled before it is rendered."""

from dataclasses import replace

from relume.backends.base import Engine
from relume.errors import RelumeError
from relume.geometry import Size
from relume.pipeline.canvas import scale_for
from relume.pipeline.controls import Controls
from relume.pipeline.memory import render_bytes, upscale_bytes
from relume.pipeline.upscaler import Upscaler, checked_size
from relume.system import free_bytes

_ALWAYS_FITS = 1 << 27  # bytes. Small jobs do not wait for psutil to be imported.
_SCALES = (1, 0.75, 0.5, 0.35, 0.25, 0.1)


class Room:
    """For one job. Free memory is measured once, before the job's own frames take any."""

    def __init__(
        self, engine: Engine | None, controls: Controls, upscaler: Upscaler | None = None
    ) -> None:
        self._engine, self._controls, self._upscaler = engine, controls, upscaler
        self._free: int | None = None

    def _rendering(self, size: Size, controls: Controls, history: bool) -> int:
        if not self._engine or self._engine.device != "cpu":
            return 0  # the device's memory is the engine's to report
        layout, precision = self._engine.layout, self._engine.precision
        return render_bytes(layout, size, controls, precision=precision, history=history)

    def check(self, name: object, width: int, height: int, held: float, *, history: bool) -> None:
        """`held` is the bytes for each pixel that the job needs beside the networks'."""
        size, controls = Size(width, height), self._controls
        around = held * size.area
        if upscaler := self._upscaler:
            output = checked_size(name, size, upscaler.factor)
            around += upscale_bytes(upscaler.engine, size, output)
        needed = around + self._rendering(size, controls, history)
        if needed < _ALWAYS_FITS:
            return
        if self._free is None:
            self._free = free_bytes()
        if needed <= self._free:
            return
        cure = "Even a low --scale would need more. Close other programs, or cut it into parts."
        if self._upscaler:
            cure = "Lower the factor, close other programs, or cut it into parts."
        engine = self._engine
        asked = scale_for(size, controls, engine.layout, engine.precision) if engine else 0
        for scale in (scale for scale in _SCALES if scale < asked):
            less = around + self._rendering(size, replace(controls, scale=scale), history)
            if less <= self._free:
                cure = f"Pass --scale {scale}, which needs {less / 1e9:.1f} GB and keeps the size."
                break
        raise RelumeError(
            f"{name} is {size} and needs about {needed / 1e9:.1f} GB of memory, but "
            f"{self._free / 1e9:.1f} GB is free. {cure}"
        )
