"""One frame: inputs, network, filter, history, output."""

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.upscaler import layout as L
from relume.upscaler.reference.canvas import canvas_lines, gaussian, reduce, warp_history
from relume.upscaler.reference.detail import draw_detail
from relume.upscaler.reference.inputs import gather_inputs, motion_candidates
from relume.upscaler.reference.network import Weights, run_network
from relume.upscaler.reference.sampling import bilinear_lines
from relume.upscaler.reference.state import Frame, State
from relume.upscaler.reference.tone import compress, expand


def step(
    layout: L.Layout, weights: Weights, frame: Frame, state: State, *, hdr: bool, odd: bool
) -> tuple[Tensor, State]:
    """The output [B, 3, H, W], still exposed and compressed, and the next state."""
    colour = frame.colour.nan_to_num(0, 0, 0).minimum(L.MOST_COLOUR / frame.exposure)
    frame = frame._replace(colour=colour)
    state = state._replace(exposure=state.exposure.where(~frame.reset, 1))
    candidates = motion_candidates(frame.motion, frame.depth)
    inputs = gather_inputs(frame, candidates, state, hdr)
    head = run_network(layout, weights, inputs, odd)

    features = inputs[:, L.FEATURES].lerp(
        head[:, L.FEATURE_VALUES].tanh(), head[:, L.FEATURE_GATES].sigmoid()
    )
    gates = [L.GATE_NEW, L.GATE_KEEP, L.GATE_SHOW] + [L.GATE_DETAIL] * layout.residual
    values = [inputs[:, L.COLOUR], head[:, L.CANDIDATES].softmax(1), head[:, gates].sigmoid()]
    widths = L.MOST_INVERSE_WIDTH * head[:, L.WIDTHS].sigmoid()
    shapes = torch.cat([widths, (L.SKEW_GAIN * head[:, L.SKEW, None]).tanh()], 1)

    x, y = canvas_lines(frame, state)
    filtered, closeness = gaussian(torch.cat(values, 1), shapes, x, y)
    fresh, shares, g_new, g_keep, g_show, g_detail = filtered.tensor_split([3, 6, 7, 8, 9], 1)
    if layout.residual:
        detail = draw_detail(weights, inputs, head[:, L.CODES])
        fresh = fresh.lerp(bilinear_lines(detail, L.DETAIL_SCALE * x, L.DETAIL_SCALE * y), g_detail)

    new = expand(fresh, hdr)
    old = expand(warp_history(frame, candidates, shares, state, hdr), hdr)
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
    return reduce(compress(shown, hdr).clamp(0, L.MOST_SHOWN if hdr else 1)), state
