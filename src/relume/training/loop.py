"""The training loop."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from relume.engines.torch.engine import cpu_has_bf16
from relume.engines.torch.network import Network
from relume.errors import RelumeError
from relume.network.plan import FP8_MATRICES
from relume.training import checkpoint, losses, parameters
from relume.training.pairs import PairSet
from relume.training.recipe import Recipe
from relume.training.samples import EPISODE, Sampler
from relume.training.team import Team
from relume.weights.model import Model


def make_optimisers(network: Network) -> list[Optimizer]:
    """Muon for the plain matrices, AdamW for the rest."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in network.named_parameters():
        plain = name.rpartition(".")[2] in FP8_MATRICES and parameter.ndim == 2
        (matrices if plain else others).append(parameter)
    return [
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0, fused=True),
    ]


def train(
    pairs: PairSet,
    recipe: Recipe,
    *,
    team: Team,
    name: str,
    state: Path,
    resume: bool,
    compiled: bool,
    progress: Callable[[int, float], None],
) -> Model:
    """Train from scratch, saving to `state` on the way. `progress` gets the steps done and loss."""
    sampler = Sampler(pairs, recipe, team)
    torch.manual_seed(recipe.seed)
    network = parameters.fresh_network(recipe.layout)
    optimisers = make_optimisers(network)
    first = checkpoint.restore(state, recipe, network, optimisers) if resume else 0
    bf16 = cpu_has_bf16()

    def objective(
        lanes: Tensor,
        colour: Tensor,
        history: Tensor,
        trust: Tensor,
        steady: Tensor,
        target: Tensor,
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            head = network(lanes)
        output = losses.picture(head, colour, history, recipe.blend_scale * trust)
        return losses.loss(output, target, history, steady), output.detach()

    forward = torch.compile(objective, dynamic=False) if compiled else objective
    for step in range(first, recipe.steps):
        loss, output = forward(*map(torch.from_numpy, vars(sampler.batch(step)).values()))
        sampler.remember(output.numpy())
        network.zero_grad()
        torch.autograd.backward(loss)
        team.average_gradients(network)
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)):
            raise RelumeError(f"Training diverged at step {step}. Try again with another --seed.")
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = recipe.learning_rate * recipe.rate(step)
            optimiser.step()
        if (step + 1) % EPISODE == 0 and team.leads:
            checkpoint.save(state, recipe, step + 1, network, optimisers)
        progress(step + 1, loss.item())
    credits = "\n".join(
        f"{source['name']} ({source['licence']}), by {', '.join(source['creators'])}"
        for source in pairs.sources
    )
    return parameters.export(network, recipe.layout, name, recipe.blend_scale, credits)
