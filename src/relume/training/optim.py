"""The optimizer step: Muon, gradient clipping, FP16 loss scaling, and the EMA of the weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relume.errors import RelumeError
from relume.training.runtime import ProcessGroup

_MOMENTUM, _WEIGHT_DECAY = 0.95, 0.05
_MAX_GRADIENT_NORM = 0.5
_GROWTH_INTERVAL = 200  # steps without an overflow, after which the loss's scale doubles
_MAX_SCALE = 2.0**40


def _newton_schulz(matrix: Tensor) -> Tensor:
    """Brings every singular value near 1, by five Newton-Schulz steps."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024), for matrices and stacks of them, with steps as large as AdamW's.

    PyTorch's own works in BF16, which is very slow on CPUs without it.

    As with PyTorch's fused optimizers, `found_inf` may be set to a tensor that is 1 when a step is
    to be skipped. The rate may then be a tensor too, and the host reads neither.
    """

    found_inf: Tensor | None = None

    def __init__(self, matrices: list[Tensor], *, bf16: bool) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self._dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        rate = self.param_groups[0]["lr"]
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in self.param_groups[0]["params"]:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        for shape, matrices in by_shape.items():  # stacked, since small GEMMs are mostly overhead
            size = 0.2 * max(shape[-2:]) ** 0.5
            if self.found_inf is not None:
                self._step_unless(self.found_inf > 0, matrices, rate, size)
                continue
            directions = _newton_schulz(
                torch.stack([self._nesterov(matrix) for matrix in matrices])
            )
            for matrix, direction in zip(matrices, directions, strict=True):
                matrix.mul_(1 - rate * _WEIGHT_DECAY).sub_(direction, alpha=rate * size)

    def _momentum(self, matrix: Tensor) -> Tensor:
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        return state["momentum_buffer"]

    def _nesterov(self, matrix: Tensor) -> Tensor:
        """The gradient, with Nesterov's momentum."""
        assert matrix.grad is not None
        momentum = self._momentum(matrix).lerp_(matrix.grad, 1 - _MOMENTUM)
        return matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype)

    def _step_unless(self, skip: Tensor, matrices: list[Tensor], rate: Tensor, size: float) -> None:
        """The same step on whole stacks, which takes a GPU few launches."""
        buffers = [self._momentum(matrix) for matrix in matrices]
        gradients = torch.stack([cast(Tensor, matrix.grad) for matrix in matrices])
        weights, before = torch.stack(matrices), torch.stack(buffers)
        momenta = before.lerp(gradients, 1 - _MOMENTUM)
        directions = _newton_schulz(gradients.lerp(momenta, _MOMENTUM).to(self._dtype)).float()
        moved = weights * (1 - rate * _WEIGHT_DECAY) - directions * (rate * size)
        torch._foreach_copy_(buffers, torch.where(skip, before, momenta).unbind())
        torch._foreach_copy_(matrices, torch.where(skip, weights, moved).contiguous().unbind())


def _diverged(when: str) -> RelumeError:
    return RelumeError(
        f"Training diverged {when}. Lower the recipe's learning_rate, or try another --seed."
    )


def _backward(loss: Tensor, module: nn.Module, group: ProcessGroup) -> None:
    module.zero_grad()
    torch.autograd.backward(loss, inputs=list(module.parameters()))
    group.average_gradients(module)


def optimizer_step(
    step: int, loss: Tensor, module: nn.Module, optimizers: Sequence[Optimizer], group: ProcessGroup
) -> None:
    _backward(loss, module, group)
    if not math.isfinite(torch.nn.utils.clip_grad_norm_(module.parameters(), _MAX_GRADIENT_NORM)):
        raise _diverged(f"at step {step}")
    for optimizer in optimizers:
        optimizer.step()


class LossScaler:
    """`optimizer_step` with dynamic loss scaling, for FP16 gradients. A CUDA graph can hold it.

    A step whose gradients are not finite is skipped and counted, and halves the scale. PyTorch's
    GradScaler decides that for each optimizer alone, and never gives up on a run.
    """

    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], group: ProcessGroup, scale: float
    ) -> None:
        self._module, self._optimizers, self._group = module, optimizers, group
        self.rate, self.skipped, self._streak = (
            torch.zeros((), device=group.device) for _ in range(3)
        )
        self.scale = torch.full_like(self.rate, scale)

    def step(self, loss: Tensor) -> None:
        _backward(loss * self.scale, self._module, self._group)
        parameters = list(self._module.parameters())
        torch._foreach_mul_([p.grad for p in parameters if p.grad is not None], 1 / self.scale)
        overflow = ~torch.nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM).isfinite()
        capturing = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        for optimizer in self._optimizers:
            optimizer.param_groups[0].update(lr=self.rate, capturable=capturing)
            optimizer.found_inf = overflow.float()  # type: ignore[attr-defined]
            optimizer.step()
        self.skipped.add_(overflow)
        grow = self._streak.add_(1).mul_(~overflow) >= _GROWTH_INTERVAL
        self._streak.mul_(~grow)
        self.scale.mul_(1 + grow.float() - overflow.float() / 2).clamp_(max=_MAX_SCALE)

    def check(self, step: int) -> None:
        """Raise an error if no scale is small enough. This waits for the device."""
        if self.scale < 1:
            raise _diverged(f"before step {step}")


@torch.no_grad()
def update_ema(
    step: int, ema: Mapping[str, Tensor], weights: Mapping[str, Tensor], decay: float
) -> None:
    """Update the exponential moving average. Early on, it reaches back a tenth of the run."""
    if ema:
        share = max(1 - decay, 10 / (step + 10))
        torch._foreach_lerp_(list(ema.values()), [weights[name] for name in ema], share)
