"""The learned residual, which is ours: a sharp picture at three times the render size.

A Gaussian has no negative weights, so alone it is blurrier than Lanczos wherever there is no
history. A gate mixes this picture into the filter's colour.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.upscaler.layout import AROUND, COLOUR, DETAIL_NEIGHBOURS, DETAIL_SCALE, PAST_C
from relume.upscaler.reference.network import Weights, activate, linear
from relume.upscaler.reference.sampling import neighbours


def draw_detail(weights: Weights, inputs: Tensor, codes: Tensor) -> Tensor:
    """[B, 3, 3h, 3w], compressed. The 27 outputs are ordered by channel, row, then column."""
    colour = inputs[:, COLOUR]
    contrast = neighbours(colour, DETAIL_NEIGHBOURS) - colour[:, None]  # [B, 20, 3, h, w]
    news = neighbours(colour - inputs[:, PAST_C], AROUND)  # [B, 9, 3, h, w]
    x = torch.cat([contrast.flatten(1, 2), news.flatten(1, 2), codes], 1).permute(0, 2, 3, 1)
    hidden = activate(linear(x, weights, "detail.first"))
    hidden = activate(linear(hidden, weights, "detail.second"))
    drawn = linear(hidden, weights, "detail.out") + x @ weights["detail.direct"]
    drawn = drawn.permute(0, 3, 1, 2) + colour.repeat_interleave(DETAIL_SCALE**2, 1)
    return F.pixel_shuffle(drawn, DETAIL_SCALE)
