"""The 20 values per render pixel that the network sees."""

import torch
from torch import Tensor

from relume.upscaler.layout import AROUND, MOTION_GAIN, MOTION_HEIGHT, MOTION_SLOPE
from relume.upscaler.reference.sampling import bilinear, centres, inside, neighbours, pair
from relume.upscaler.reference.state import Frame, State
from relume.upscaler.reference.tone import compress, expand

Candidates = tuple[Tensor, Tensor, Tensor]  # motion A (farthest), C (centre) and B (nearest)


def motion_candidates(motion: Tensor, depth: Tensor | None) -> Candidates:
    """The centre wins ties, then the first neighbour by rows."""
    if depth is None:
        return motion, motion, motion
    far, near, farthest, nearest = motion, motion, depth, depth
    around = neighbours(torch.cat([depth, motion], 1), AROUND)
    for there, moved in zip(around[:, :, :1].unbind(1), around[:, :, 1:].unbind(1), strict=True):
        far, farthest = moved.where(there > farthest, far), there.maximum(farthest)
        near, nearest = moved.where(there < nearest, near), there.minimum(nearest)
    return far, motion, near


def gather_inputs(frame: Frame, candidates: Candidates, state: State, hdr: bool) -> Tensor:
    """[B, 20, h, w]."""
    (height, width), canvas = frame.colour.shape[2:], state.history.shape[2:]
    colour = compress(frame.exposure * frame.colour, hdr)
    scale = pair(canvas[1] / width, canvas[0] / height, colour)
    pixel = centres(height, width, colour)
    scene = pixel - frame.jitter

    def valid(at: Tensor) -> Tensor:
        return inside(at, height, width) & ~frame.reset

    def past(at: Tensor) -> Tensor:
        light = expand(bilinear(state.reduced, scale * at / 2), hdr)
        return compress(frame.exposure / state.exposure * light, hdr).where(valid(at), colour)

    far, centre, _ = candidates
    before = scene + far + state.jitter  # in the old render image
    features = bilinear(state.features, before) * valid(scene + far)
    change = (far - bilinear(state.motion, before)).square().sum(1, keepdim=True).sqrt()
    change = MOTION_SLOPE * torch.log1p(MOTION_GAIN * MOTION_HEIGHT / frame.height * change)
    pasts = [past(scene + motion) for motion in candidates]
    return torch.cat([colour, *pasts, past(pixel + centre), features, change * ~frame.reset], 1)
