"""The part of a training step that is the same for every kind of model."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relume.errors import RelumeError
from relume.training.team import Team


def descend(
    step: int, loss: Tensor, learner: nn.Module, by: Sequence[Optimizer], team: Team
) -> None:
    learner.zero_grad()
    torch.autograd.backward(loss, inputs=list(learner.parameters()))
    team.average_gradients(learner)
    if not math.isfinite(torch.nn.utils.clip_grad_norm_(learner.parameters(), 0.5)):
        raise RelumeError(
            f"Training diverged at step {step}. Lower the recipe's learning_rate, or try "
            "another --seed."
        )
    for optimiser in by:
        optimiser.step()


def follow(
    step: int, means: Mapping[str, Tensor], values: Mapping[str, Tensor], decay: float
) -> None:
    """Move the weights' running means. Early on, they reach back a tenth of the run."""
    for name, mean in means.items():
        mean.lerp_(values[name].detach(), max(1 - decay, 10 / (step + 10)))
