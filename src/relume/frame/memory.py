"""How much memory rendering a frame takes."""

import math

from relume.engines.native.buffers import activation_bytes
from relume.engines.native.engine import instruction_set
from relume.network.geometry import Size, field_size
from relume.network.layout import HEAD_VALUES, Layout
from relume.network.plan import make_plan, parameter_shapes

_STILL, _HISTORY = 40, 60  # bytes a pixel: colour, neural picture and result; history and flow


def peak_bytes(layout: Layout, size: Size, *, precision: str, history: bool = False) -> int:
    """About the most that a native `Renderer` holds at once, with its packed weights.

    The caller's frame, the model's own tensors and the interpreter are not counted.
    """
    plan, pack = make_plan(layout, field_size(layout, size)), instruction_set().pack
    weights = 4 // pack * sum(map(math.prod, parameter_shapes(layout).values()))
    pixels = 4 * HEAD_VALUES * plan.field.area + (_STILL + _HISTORY * history) * size.area
    return weights + activation_bytes(plan, pack) + pixels
