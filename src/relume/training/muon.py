"""The Muon optimiser. PyTorch's own works in BF16, which is very slow on CPUs without it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _DECAY = 0.95, 0.05


def _orthogonal(matrix: Tensor) -> Tensor:
    """Brings every singular value near 1, by five Newton-Schulz steps."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """For matrices and stacks of them. Steps are scaled to be as large as AdamW's."""

    def __init__(self, matrices: list[Tensor], *, bf16: bool) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._kind = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        rate = self.param_groups[0]["lr"]
        alike: dict[torch.Size, list[Tensor]] = {}
        for matrix in self.param_groups[0]["params"]:
            alike.setdefault(matrix.shape, []).append(matrix)
        for shape, matrices in alike.items():  # stacked, since small products are mostly overhead
            directions = _orthogonal(torch.stack([self._pull(matrix) for matrix in matrices]))
            size = 0.2 * max(shape[-2:]) ** 0.5
            for matrix, direction in zip(matrices, directions, strict=True):
                matrix.mul_(1 - rate * _DECAY).sub_(direction, alpha=rate * size)

    def _pull(self, matrix: Tensor) -> Tensor:
        """The gradient, with Nesterov's momentum."""
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        assert matrix.grad is not None
        momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM)
        return matrix.grad.lerp(momentum, _MOMENTUM).to(self._kind)
