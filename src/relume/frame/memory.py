"""How much memory rendering a frame takes."""

from relume.network.geometry import Size, field_size
from relume.network.layout import HEAD_VALUES, Layout
from relume.network.plan import make_plan

_STILL, _HISTORY = 40, 60  # bytes a pixel: colour, neural picture and result; history and flow


def peak_bytes(layout: Layout, size: Size, *, precision: str, history: bool = False) -> int:
    """About the most that a native `Renderer` holds at once, with its packed weights.

    The caller's frame, the model's own tensors and the interpreter are not counted.
    """
    # Only now, as a GPU needs none of the compiled modules.
    from relume.engines.native.buffers import activation_bytes, level_pack
    from relume.engines.native.engine import instruction_set
    from relume.engines.native.packing import packed_bytes

    plan, isa = make_plan(layout, field_size(layout, size)), instruction_set()
    weights = sum(packed_bytes(block, precision, isa.pack) for block in plan.blocks)
    pixels = 4 * HEAD_VALUES * plan.field.area + (_STILL + _HISTORY * history) * size.area
    return weights + activation_bytes(plan, level_pack(isa, precision)) + pixels
