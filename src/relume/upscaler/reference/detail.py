"""The learned residual, which is ours: a sharp picture at three times the render size.

A Gaussian has no negative weights, so alone it is blurrier than Lanczos wherever there is no
history. A gate mixes this picture into the filter's colour.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.upscaler.layout import AROUND, DETAIL_NEIGHBOURS, DETAIL_SCALE
from relume.upscaler.reference.network import Weights, linear
from relume.upscaler.reference.operations import Operations
from relume.upscaler.reference.sampling import neighbours


def draw_detail(
    weights: Weights, colour: Tensor, past: Tensor, codes: Tensor, operations: Operations
) -> Tensor:
    """[B, 3, 3h, 3w], compressed. The 27 outputs are ordered by channel, row, then column."""
    contrast = neighbours(colour, DETAIL_NEIGHBOURS) - colour[:, None]  # [B, 20, 3, h, w]
    news = neighbours(colour - past, AROUND)  # [B, 9, 3, h, w]
    x = torch.cat([contrast.flatten(1, 2), news.flatten(1, 2), codes], 1)
    x = x.permute(0, 2, 3, 1).contiguous()
    hidden = operations.activate(linear(x, weights, "detail.first"))
    hidden = operations.activate(linear(hidden, weights, "detail.second"))
    drawn = linear(hidden, weights, "detail.out") + x @ weights["detail.direct"]
    drawn = drawn.permute(0, 3, 1, 2) + colour.repeat_interleave(DETAIL_SCALE**2, 1)
    return F.pixel_shuffle(drawn, DETAIL_SCALE)
