"""Training an upscaler: one step of it, and the loop."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from relume.backends.torch.upscaler import State
from relume.backends.torch.upscaler import step as upscale
from relume.backends.torch.upscaler_ops import PLAIN, compress
from relume.errors import RelumeError
from relume.models.registry import as_upscaler, shipped_models
from relume.models.upscaler.layout import MOST_SHOWN
from relume.models.upscaler.model import UpscalerModel
from relume.training import checkpoint
from relume.training.descent import descend, follow
from relume.training.logs import Logs
from relume.training.muon import Muon
from relume.training.pairs import TRAIN
from relume.training.team import Team
from relume.training.tuning import has_bf16
from relume.training.upscaling.clips import ClipSet
from relume.training.upscaling.fused import FUSED
from relume.training.upscaling.parameters import Parameters
from relume.training.upscaling.recipe import UpscalerRecipe
from relume.training.upscaling.reels import Reel, Reels

_GOOD_ENOUGH = 1e-4  # a squared error of 40 dB, below which a crop counts for less and less
_NOT_FOR_MUON = ("head.weight", "detail.direct", "detail.out.weight")


class Run:
    def __init__(self, recipe: UpscalerRecipe, team: Team) -> None:
        self._recipe, self._team = recipe, team
        self._start = start = as_upscaler(recipe.start) if recipe.start else None
        if not (layout := recipe.layout or (start and start.layout)):
            raise RelumeError("The recipe has neither a layout nor a start. Give it one of them.")
        torch.manual_seed(recipe.seed)
        self._parameters = Parameters(layout, start).to(team.device)
        self._operations = FUSED if team.device.type == "cpu" else PLAIN
        learned = self._parameters.learned()
        matrices = {k: p for k, p in learned.items() if p.ndim == 2 and k not in _NOT_FOR_MUON}
        others = [p for key, p in learned.items() if key not in matrices]
        self.optimisers: list[Optimizer] = [
            Muon(list(matrices.values()), bf16=has_bf16(team.device)),
            torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0, fused=True),
        ]
        self._means = {key: p.detach().clone() for key, p in learned.items() if recipe.average}
        self.state = learned | {f"average.{key}": mean for key, mean in self._means.items()}

    def learn(self, step: int, reel: Reel) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Returns the loss, the last frame's colour, and its output and target, for the logs."""
        layout, weights = self._parameters.layout, self._parameters.weights()
        state, hdr, errors = reel.state, reel.hdr, []
        for index in range(reel.position, reel.position + self._recipe.frames):
            frame, odd = reel.frames[index], bool(index % 2)
            output, state = upscale(
                layout, weights, frame, state, hdr=hdr, odd=odd, operations=self._operations
            )
            target = compress(frame.exposure * reel.targets[index], hdr).clamp(max=MOST_SHOWN)
            errors.append((output - target).square().mean((1, 2, 3)))
        reel.state, reel.position = State(*(tensor.detach() for tensor in state)), index + 1
        # The logarithm makes this a mean of PSNRs, so that hard crops do not drown the others.
        loss = (torch.stack(errors) + _GOOD_ENOUGH).log10().mean()
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = self._recipe.rate(step)
        descend(step, loss, self._parameters, self.optimisers, self._team)
        follow(step, self._means, self.state, self._recipe.average)
        colour = F.interpolate(compress(frame.exposure * frame.colour, hdr), output.shape[2:])
        both = torch.cat([output.detach(), target], 1)
        return {"error_dB": 10 * loss}, colour.permute(0, 2, 3, 1), both.permute(0, 2, 3, 1)

    def finish(self, name: str, credits: list[str]) -> UpscalerModel:
        """The model, with the averaged weights if the recipe keeps them."""
        for key, mean in self._means.items():
            self.state[key].data.copy_(mean)
        inherited = self._start.credits.splitlines() if self._start else []
        return self._parameters.export(name, "\n".join(dict.fromkeys(inherited + credits)))


def train(
    sets: Sequence[ClipSet],
    recipe: UpscalerRecipe,
    *,
    team: Team,
    name: str,
    state: Path,
    logs: Path | None,
    resume: bool,
    progress: Callable[[int, int], None],
) -> UpscalerModel:
    """Train, saving to `state` on the way. `progress` gets the steps done and their total."""
    if shipped := shipped_models(UpscalerModel).get(recipe.start or ""):
        recipe = replace(recipe, start=shipped.stem)
    if resume:
        checkpoint.check_recipe(state, recipe)
    run = Run(recipe, team)
    clips = {f"{s.folder}/{key}": clip for s in sets for key, clip in s.load(TRAIN).items()}
    reels = Reels(clips, recipe, team)
    first = checkpoint.restore(state, run.state, run.optimisers) if resume else 0
    with contextlib.closing(Logs(logs if team.leads else None, first)) as log:
        for step in range(first, recipe.steps):
            log.add(step, *run.learn(step, reels.at(step)))
            if (step + 1) % reels.round == 0 and team.leads:
                checkpoint.save(state, recipe, step + 1, run.state, run.optimisers)
            progress(step + 1, recipe.steps)
    return run.finish(name, [line for clip_set in sets for line in clip_set.credits])
