"""Everything that a training run learns, and one step of learning it."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.optim import Optimizer

from relume.errors import RelumeError
from relume.models.registry import as_renderer
from relume.models.renderer.model import BASIC_CONTROLS, RendererModel
from relume.models.renderer.plan import FP8_MATRICES
from relume.training import fused, graphs, parameters
from relume.training.critic import disguise
from relume.training.descent import ScaledDescent, descend, follow
from relume.training.muon import Muon
from relume.training.objective import Objective, Terms, score
from relume.training.recipe import Recipe
from relume.training.samples import Sampler
from relume.training.student import Student
from relume.training.team import Team
from relume.training.tuning import has_bf16

if TYPE_CHECKING:
    from relume.training.live_samples import LiveSampler

_CRITIC_RATE = 1e-3
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _optimisers(student: nn.Module, bf16: bool) -> list[Optimizer]:
    """Muon for the network's plain matrices, AdamW for the rest."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in student.named_parameters():
        plain = name.removesuffix(".original").rpartition(".")[2] in FP8_MATRICES
        (matrices if plain else others).append(parameter)
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0.0, fused=True)
    return [Muon(matrices, bf16=bf16), adam]


def _compile(function: _Function) -> _Function:
    if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        raise RelumeError("torch.compile needs a C++ compiler. Install one, or pass --eager.")
    return cast(_Function, torch.compile(function, dynamic=False))


class Run:
    def __init__(self, recipe: Recipe, team: Team, *, compiled: bool) -> None:
        self._recipe, self._team, device = recipe, team, team.device
        self._start = start = as_renderer(recipe.start) if recipe.start else None
        if not (layout := recipe.layout or (start and start.layout)):
            raise RelumeError("The recipe has neither a layout nor a start. Give it one of them.")
        self._layout = layout
        self._precision = recipe.precision or (start.precision if start else "float")
        torch.manual_seed(recipe.seed)
        fp8 = self._precision == "fp8"
        kernels, module = fused.choose(layout, device, fp8=fp8)
        network = parameters.trainable_network(layout, start, fp8=fp8, module=module)
        self._student = student = Student(network, fp8=fp8).to(device)
        bf16, fp16 = has_bf16(device), kernels == "triton"
        autocast = fp16 or (bf16 and not kernels)

        def plain(lanes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                return student(lanes)

        fast = _compile(plain) if compiled and not kernels else None

        def forward(lanes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            # Always with gradients, so that one graph serves first and later frames.
            return fast(lanes.requires_grad_()) if fast else plain(lanes)

        scorer = _compile(score) if compiled else score
        self._objective = Objective(recipe, forward, device, scorer, static=fp16)
        self.optimisers = _optimisers(student, bf16)
        # A pixel's gradient is a share of a mean, so the scale starts at their number.
        scale = recipe.batch * recipe.crop**2 / team.size
        self.scaled = ScaledDescent(student, self.optimisers[:2], team, scale) if fp16 else None
        self._graphs = None
        # A graph holds neither other processes nor the critic, which alone reads the generator.
        repeats = fp16 and team.size == 1 and not recipe.adversarial
        if repeats and compiled and graphs.can_capture(device):
            step = functools.partial(self._descend, 0, np.random.default_rng(0))
            self._graphs = graphs.Graphs(step, device)
        self._means = {
            n: p.detach().clone() for n, p in network.named_parameters() if recipe.average
        }
        self.state = network.state_dict(keep_vars=True)  # all that a checkpoint holds
        self.state |= student.probe.state_dict(prefix="probe.", keep_vars=True)
        self.state |= {f"average.{name}": mean for name, mean in self._means.items()}
        if critic := self._objective.critic:
            self.state |= critic.state_dict(prefix="critic.", keep_vars=True)
            adam = torch.optim.Adam(critic.parameters(), _CRITIC_RATE, (0.5, 0.99), fused=True)
            self.optimisers.append(adam)

    def _descend(
        self, step: int, rng: Generator, frames: list[Terms], past: Tensor, smaller: int | None
    ) -> tuple[Terms, Tensor]:
        terms, past = self._objective(rng, frames, past, smaller)
        loss = torch.stack(list(terms.values())).sum()
        if self.scaled:
            self.scaled(loss)
        else:
            descend(step, loss, self._student, self.optimisers[:2], self._team)
        return {name: term.detach() for name, term in terms.items()}, past

    def _set_rate(self, step: int, spent: float) -> None:
        recipe = self._recipe
        later = max(step, int(spent * recipe.steps))
        rate = recipe.learning_rate * min(recipe.rate(step), recipe.rate(later))
        if self.scaled:
            self.scaled.rate.fill_(rate)
        else:
            for optimiser in self.optimisers[:2]:
                optimiser.param_groups[0]["lr"] = rate

    def learn(
        self, step: int, sampler: "Sampler | LiveSampler", spent: float = 0.0
    ) -> tuple[Terms, Tensor, Tensor]:
        """Returns the loss's terms, the last frame's colour, and its output and target.

        `spent` is the share of a time budget that is gone. The rate falls with it as with steps.
        """
        recipe, device = self._recipe, self._team.device
        rng = np.random.default_rng([recipe.seed, step, self._team.rank, 1])
        batch, before = sampler.batch(step)
        frames = [{k: torch.as_tensor(v, device=device) for k, v in c.items()} for c in batch]
        self._set_rate(step, spent)
        advance = self._graphs or functools.partial(self._descend, step, rng)
        terms, past = advance(frames, torch.as_tensor(before, device=device), recipe.smaller(step))
        if isinstance(sampler, Sampler):
            sampler.remember(past.cpu().numpy())
        else:
            sampler.remember(past)
        if critic := self._objective.critic:
            assert isinstance(sampler, Sampler)
            photos = torch.from_numpy(sampler.photos(rng, *past.shape[:2])).to(device)
            terms["critic"] = critic.own_loss(disguise(rng, photos), disguise(rng, past[..., :3]))
            descend(step, terms["critic"], critic, self.optimisers[2:], self._team)
        follow(step, self._means, self.state, recipe.average)
        return terms, frames[-1]["colour"], past

    def check(self, step: int) -> None:
        """Raise an error if the run has diverged, which scaled steps do not stop to find out."""
        if self.scaled:
            self.scaled.check(step)

    def finish(self, name: str, credits: list[str]) -> RendererModel:
        """The model, with the averaged weights if the recipe keeps them."""
        for key, mean in self._means.items():
            self.state[key].data.copy_(mean)
        start, teacher = self._start, self._recipe.teacher and as_renderer(self._recipe.teacher)
        inherited = [line for m in (start, teacher) if m for line in m.credits.splitlines()]
        return RendererModel(
            name,
            self._precision,
            self._layout,
            parameters.export(self._student.network),
            self._recipe.blend_scale,
            "\n".join(dict.fromkeys(inherited + credits)),
            BASIC_CONTROLS | (start.controls if start else frozenset()),
            start.unread if start and start.layout == self._layout else {},
        )
