"""The part of a training step that is the same for every kind of model."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relume.errors import RelumeError
from relume.training.team import Team

_LONGEST_GRADIENT = 0.5
_GROWTH_EVERY = 200  # steps without an overflow, after which the loss's scale doubles
_LARGEST_SCALE = 2.0**40


def _diverged(when: str) -> RelumeError:
    return RelumeError(
        f"Training diverged {when}. Lower the recipe's learning_rate, or try another --seed."
    )


def _backward(loss: Tensor, learner: nn.Module, team: Team) -> None:
    learner.zero_grad()
    torch.autograd.backward(loss, inputs=list(learner.parameters()))
    team.average_gradients(learner)


def descend(
    step: int, loss: Tensor, learner: nn.Module, by: Sequence[Optimizer], team: Team
) -> None:
    _backward(loss, learner, team)
    if not math.isfinite(torch.nn.utils.clip_grad_norm_(learner.parameters(), _LONGEST_GRADIENT)):
        raise _diverged(f"at step {step}")
    for optimiser in by:
        optimiser.step()


class ScaledDescent:
    """`descend` for FP16 gradients, with a dynamic loss scale. A CUDA graph can hold it.

    A step whose gradients are not finite is skipped and counted, and halves the scale. PyTorch's
    GradScaler decides that for each optimiser alone, and never gives up on a run.
    """

    def __init__(
        self, learner: nn.Module, by: Sequence[Optimizer], team: Team, scale: float
    ) -> None:
        self._learner, self._by, self._team = learner, by, team
        self.rate, self.skipped, self._streak = (
            torch.zeros((), device=team.device) for _ in range(3)
        )
        self.scale = torch.full_like(self.rate, scale)

    def __call__(self, loss: Tensor) -> None:
        _backward(loss * self.scale, self._learner, self._team)
        parameters = list(self._learner.parameters())
        torch._foreach_mul_([p.grad for p in parameters if p.grad is not None], 1 / self.scale)
        overflow = ~torch.nn.utils.clip_grad_norm_(parameters, _LONGEST_GRADIENT).isfinite()
        capturing = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        for optimiser in self._by:
            optimiser.param_groups[0].update(lr=self.rate, capturable=capturing)
            optimiser.found_inf = overflow.float()  # type: ignore[attr-defined]
            optimiser.step()
        self.skipped.add_(overflow)
        grow = self._streak.add_(1).mul_(~overflow) >= _GROWTH_EVERY
        self._streak.mul_(~grow)
        self.scale.mul_(1 + grow.float() - overflow.float() / 2).clamp_(max=_LARGEST_SCALE)

    def check(self, step: int) -> None:
        """Raise an error if no scale is small enough. This waits for the device."""
        if self.scale < 1:
            raise _diverged(f"before step {step}")


@torch.no_grad()
def follow(
    step: int, means: Mapping[str, Tensor], values: Mapping[str, Tensor], decay: float
) -> None:
    """Move the weights' running means. Early on, they reach back a tenth of the run."""
    if means:
        weight = max(1 - decay, 10 / (step + 10))
        torch._foreach_lerp_(list(means.values()), [values[name] for name in means], weight)
