"""The Muon optimiser. PyTorch's own works in BF16, which is very slow on CPUs without it."""

from collections.abc import Callable
from typing import Any, cast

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
    """For matrices and stacks of them. Steps are scaled to be as large as AdamW's.

    As with PyTorch's fused optimisers, `found_inf` may be set to a tensor that is 1 when a step is
    to be skipped. The rate may then be a tensor too, and the host reads neither.
    """

    found_inf: Tensor | None = None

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
            size = 0.2 * max(shape[-2:]) ** 0.5
            if self.found_inf is not None:
                self._step_unless(self.found_inf > 0, matrices, rate, size)
                continue
            directions = _orthogonal(torch.stack([self._pull(matrix) for matrix in matrices]))
            for matrix, direction in zip(matrices, directions, strict=True):
                matrix.mul_(1 - rate * _DECAY).sub_(direction, alpha=rate * size)

    def _momentum(self, matrix: Tensor) -> Tensor:
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        return state["momentum_buffer"]

    def _pull(self, matrix: Tensor) -> Tensor:
        """The gradient, with Nesterov's momentum."""
        assert matrix.grad is not None
        momentum = self._momentum(matrix).lerp_(matrix.grad, 1 - _MOMENTUM)
        return matrix.grad.lerp(momentum, _MOMENTUM).to(self._kind)

    def _step_unless(self, skip: Tensor, matrices: list[Tensor], rate: Tensor, size: float) -> None:
        """The same step on whole stacks, which takes a GPU few launches."""
        buffers = [self._momentum(matrix) for matrix in matrices]
        gradients = torch.stack([cast(Tensor, matrix.grad) for matrix in matrices])
        weights, before = torch.stack(matrices), torch.stack(buffers)
        momenta = before.lerp(gradients, 1 - _MOMENTUM)
        directions = _orthogonal(gradients.lerp(momenta, _MOMENTUM).to(self._kind)).float()
        moved = weights * (1 - rate * _DECAY) - directions * (rate * size)
        torch._foreach_copy_(buffers, torch.where(skip, before, momenta).unbind())
        torch._foreach_copy_(matrices, torch.where(skip, weights, moved).contiguous().unbind())
