"""Dense blocks whose forward and backward passes are native kernels, for training on a CPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from relume.arrays import Array
from relume.backends.cpu.runtime import instruction_set
from relume.backends.torch.renderer import BlockModule
from relume.models.renderer.layout import HEAD_WIDTH
from relume.models.renderer.plan import SHIFTS
from relume.training.fused import _halves

_LEAST_PART = 1024  # tokens. Each part has gradients of its own to clear and to add up


def _strips(matrix: Tensor) -> Tensor:
    """[..., rows, columns] as [..., strip, rows, 32]."""
    return matrix.unflatten(-1, (-1, HEAD_WIDTH)).transpose(-3, -2)


def _arrays(tensors: list[Tensor]) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _run(
    shift: tuple[int, int], x: Tensor, parameters: list[Tensor], upstream: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The half's output; or, given that one's gradient, those of x and the parameters."""
    parts = max(1, min(torch.get_num_threads(), x.shape[:3].numel() // _LEAST_PART))
    packed = _arrays([_strips(p) if p.ndim > 1 else p for p in parameters])
    name, (picture,), result = instruction_set().name, _arrays([x]), x.new_empty(x.shape)
    pulled, transposed, sums = None, list[Array](), list[Tensor]()
    if upstream is not None:
        pulled, *transposed = _arrays([upstream, *(_strips(p.T) for p in parameters[:2])])
        sums = [x.new_zeros(parts, *array.shape) for array in packed]

    def work(part: int) -> None:
        out, own = result.numpy(), [total[part].numpy() for total in sums]
        _halves.run(name, picture, out, packed, *shift, part, parts, pulled, transposed, own)

    with ThreadPoolExecutor(parts) as threads:
        others = threads.map(work, range(1, parts))
        work(0)
        list(others)
    totals = (total.sum(0) if parts > 1 else total[0] for total in sums)
    return result, [t.transpose(-3, -2).flatten(-2) if t.ndim > 1 else t for t in totals]


class _Half(torch.autograd.Function):
    """Takes an inner and an outer matrix and the skip; for attention, also scales and priors."""

    @staticmethod
    def forward(context: Any, shift: tuple[int, int], x: Tensor, *parameters: Tensor) -> Tensor:
        context.shift = shift
        context.save_for_backward(x, *parameters)
        return _run(shift, x, list(parameters))[0]

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = context.saved_tensors
        gradient, gradients = _run(context.shift, x, parameters, upstream)
        return None, gradient, *gradients


_half: Callable[..., Tensor] = _Half.apply


class FusedBlock(BlockModule):
    """For precision `float`. Global attention has few tokens, and stays with PyTorch."""

    def transform(self, x_wide: Tensor) -> Tensor:
        if self.block.kind == "global":
            return super().transform(x_wide)
        y = _half((0, 0), x_wide, self.w1, self.w2, self.ffn_skip)
        attention = self.qkv, self.projection, self.attention_skip, self.head_scale, self.prior
        return _half(SHIFTS[self.block.phase], y, *attention)
