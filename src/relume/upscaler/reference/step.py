"""One frame: inputs, network, filter, history, output."""

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.upscaler import layout as L
from relume.upscaler.reference.canvas import canvas_lines, warp_history
from relume.upscaler.reference.detail import draw_detail
from relume.upscaler.reference.inputs import gather_inputs, motion_candidates
from relume.upscaler.reference.network import Weights, run_network
from relume.upscaler.reference.operations import PLAIN, Operations
from relume.upscaler.reference.sampling import bilinear_lines
from relume.upscaler.reference.state import Frame, State
from relume.upscaler.reference.tone import compress, expand


def step(
    layout: L.Layout,
    weights: Weights,
    frame: Frame,
    state: State,
    *,
    hdr: bool,
    odd: bool,
    operations: Operations = PLAIN,
) -> tuple[Tensor, State]:
    """The output [B, 3, H, W], still exposed and compressed, and the next state."""
    colour = frame.colour.nan_to_num(0, 0, 0).minimum(L.MOST_COLOUR / frame.exposure)
    frame = frame._replace(colour=colour)
    state = state._replace(exposure=state.exposure.where(~frame.reset, 1))
    candidates = motion_candidates(frame.motion, frame.depth)
    inputs = gather_inputs(frame, candidates, state, hdr)
    head = run_network(layout, weights, inputs, odd, operations)

    features = inputs[:, L.FEATURES].lerp(
        head[:, L.FEATURE_VALUES].tanh(), head[:, L.FEATURE_GATES].sigmoid()
    )
    gates = [L.GATE_NEW, L.GATE_KEEP, L.GATE_SHOW] + [L.GATE_DETAIL] * layout.residual
    colour = compress(frame.exposure * frame.colour, hdr)
    values = [colour, head[:, L.CANDIDATES].softmax(1), head[:, gates].sigmoid()]
    a, b = (L.MOST_INVERSE_WIDTH * head[:, L.WIDTHS].sigmoid()).unbind(1)
    rho = (L.SKEW_GAIN * head[:, L.SKEW]).tanh()
    exponents = torch.stack([-a * a / 2, -b * b / 2, -a * b * rho], 1)

    x, y = canvas_lines(frame, state)
    filtered, closeness = operations.gaussian(torch.cat(values, 1), exponents, x, y)
    fresh, shares, g_new, g_keep, g_show, g_detail = filtered.split(
        [3, 3, 1, 1, 1, int(layout.residual)], 1
    )
    if layout.residual:
        detail = draw_detail(weights, colour, inputs[:, L.PAST_C], head[:, L.CODES], operations)
        fresh = fresh.lerp(bilinear_lines(detail, L.DETAIL_SCALE * x, L.DETAIL_SCALE * y), g_detail)

    new = expand(fresh, hdr)
    old = expand(warp_history(frame, candidates, shares, state, hdr, operations), hdr)
    old = frame.exposure / state.exposure * old
    alpha = (L.ALPHA_GAIN * closeness * g_new).clamp(0, 1)

    def blend(gate: Tensor) -> Tensor:
        light = old.lerp(new, alpha + (1 - alpha) * gate)
        return light.where(light.isfinite(), new)

    kept, shown = blend(g_keep), blend(g_show)
    reduced = compress(F.avg_pool2d(kept, 2, ceil_mode=True), hdr)
    state = State(
        compress(kept, hdr), reduced, features, candidates[0], frame.jitter, frame.exposure
    )
    return operations.reduce(compress(shown, hdr).clamp(0, L.MOST_SHOWN if hdr else 1)), state
