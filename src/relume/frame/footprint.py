"""How much memory a render takes with a set of controls."""

from relume.frame.canvas import Canvas
from relume.frame.controls import Controls, weighs_bands
from relume.frame.guides import rendered_part
from relume.frame.memory import peak_bytes
from relume.network.geometry import Size
from relume.network.layout import Layout

_PICTURE = 12  # bytes a pixel, in float32 RGB


def render_bytes(
    layout: Layout, frame: Size, controls: Controls, *, precision: str, history: bool = False
) -> int:
    """About the most that a native `Renderer` holds at once. See `peak_bytes`."""
    canvas = Canvas.fit(Size(*rendered_part(frame, controls)[2:]), controls)
    total = peak_bytes(layout, canvas.size, precision=precision, history=history)
    bands = weighs_bands(controls)
    on_canvas = (
        (controls.passes - 1) * (1 + 2 * history) + bool(controls.style) + (controls.passes > 1)
    )
    at_source = bands + 3 * (bands or not canvas.is_source)  # blur; colour, edit and result
    pixels = on_canvas * canvas.size.area + at_source * canvas.source.area
    return total + _PICTURE * (pixels + frame.area * (canvas.source != frame))
