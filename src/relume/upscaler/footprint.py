"""How much memory an upscaler takes."""

from relume.network.geometry import Size
from relume.upscaler.base import Engine

# Bytes for each pixel of the input, and of the output.
_BYTES = {"native": (400, 120), "torch": (2000, 1500)}


def upscale_bytes(engine: Engine, frame: Size, output: Size) -> int:
    """About the most that a stream holds at once. A GPU's memory is not counted."""
    each_input, each_output = _BYTES[engine.backend if engine.device == "cpu" else "native"]
    return each_input * frame.area + each_output * output.area
