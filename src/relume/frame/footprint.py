"""How much memory a render takes with a set of controls."""

from relume.engines import EXACT_PRECISIONS
from relume.frame.canvas import Canvas
from relume.frame.controls import Controls, weighs_bands
from relume.frame.memory import peak_bytes
from relume.network.geometry import Size, field_size
from relume.network.layout import Layout

_PICTURE = 12  # bytes a pixel, in float32 RGB


def _exact_bytes(layout: Layout, size: Size, history: bool) -> int:
    """Exact precision holds whole lanes, several copies of the finest level, and NumPy's steps."""
    finest = 12 * layout.levels[0].width // layout.patch**2
    return field_size(layout, size).area * (150 + finest + 200 * history)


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
