"""How much host memory each stage takes."""

from relume.backends.base import EXACT_PRECISIONS, UpscalerEngine
from relume.geometry import Size
from relume.models.renderer.layout import HEAD_VALUES, Layout
from relume.models.renderer.plan import make_plan, padded_size
from relume.pipeline.canvas import Canvas
from relume.pipeline.controls import Controls, weighs_bands

# How much memory rendering a frame takes.

_STILL, _HISTORY = 40, 60  # bytes a pixel: colour, predicted image and result; history and flow


def peak_bytes(layout: Layout, size: Size, *, precision: str, history: bool = False) -> int:
    """About the most that a native `Renderer` holds at once, with its packed weights.

    The caller's frame, the model's own tensors and the interpreter are not counted.
    """
    # Only now, as a GPU needs none of the compiled modules.
    from relume.backends.cpu.renderer import activation_bytes, level_pack, packed_bytes
    from relume.backends.cpu.runtime import instruction_set

    plan, isa = make_plan(layout, padded_size(layout, size)), instruction_set()
    weights = sum(packed_bytes(block, precision, isa.pack) for block in plan.blocks)
    pixels = 4 * HEAD_VALUES * plan.size.area + (_STILL + _HISTORY * history) * size.area
    return weights + activation_bytes(plan, level_pack(isa, precision)) + pixels


# How much memory a render takes with a set of controls.

_PICTURE = 12  # bytes a pixel, in float32 RGB


def _exact_bytes(layout: Layout, size: Size, history: bool) -> int:
    """Exact precision holds the input, several copies of the finest level, and NumPy's steps."""
    finest = 12 * layout.levels[0].width // layout.patch**2
    return padded_size(layout, size).area * (150 + finest + 200 * history)


def render_bytes(
    layout: Layout, frame: Size, controls: Controls, *, precision: str, history: bool = False
) -> int:
    """About the most that a native `Renderer` holds at once. See `peak_bytes`."""
    canvas = Canvas.fit(frame, controls, layout, precision)
    if precision in EXACT_PRECISIONS:
        total = _exact_bytes(layout, canvas.size, history)
    else:
        total = peak_bytes(layout, canvas.size, precision=precision, history=history)
    bands = weighs_bands(controls)
    on_canvas = (
        (controls.passes - 1) * (1 + 2 * history) + bool(controls.style) + (controls.passes > 1)
    )
    at_source = bands + 3 * (bands or not canvas.is_source)  # blur; colour, edit and result
    if precision in EXACT_PRECISIONS and canvas.shrinks:
        at_source += 3  # the guided filter's steps in NumPy
    pixels = on_canvas * canvas.size.area + at_source * canvas.source.area
    return total + _PICTURE * (pixels + frame.area * (canvas.source != frame))


# How much memory an upscaler takes.

# Bytes for each pixel of the input, and of the output.
_BYTES = {"native": (400, 120), "torch": (2000, 1500)}


def upscale_bytes(engine: UpscalerEngine, frame: Size, output: Size) -> int:
    """About the most that a stream holds at once. A GPU's memory is not counted."""
    each_input, each_output = _BYTES[engine.backend if engine.device == "cpu" else "native"]
    return each_input * frame.area + each_output * output.area
