"""The training loop."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

import torch

from relume.errors import RelumeError
from relume.models.registry import shipped_models
from relume.models.renderer.model import RendererModel
from relume.training import checkpoint
from relume.training.dataset import Dataset
from relume.training.logs import Logs
from relume.training.pairs import PairSet
from relume.training.recipe import Recipe
from relume.training.run import Run
from relume.training.samples import EPISODE, Sampler
from relume.training.team import Team

if TYPE_CHECKING:
    from relume.training.live_samples import LiveSampler
    from relume.training.scenes.library import Library

_SAVE_EVERY = 15  # seconds, on a GPU
_READ_EVERY = 20  # steps, where reading the loss would make the host wait for the GPU


@contextlib.contextmanager
def _enough_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RelumeError(
            f"There is not enough memory on {device} for this recipe. Lower its batch or crop, or "
            "close other programs."
        ) from error


def _live_sampler(
    library: "Library", recipe: Recipe, team: Team, first: int, stack: contextlib.ExitStack
) -> "LiveSampler":
    from relume.training.live import LivePairs
    from relume.training.live_samples import LiveSampler

    pairs = stack.enter_context(contextlib.closing(LivePairs(library, recipe, team, first)))
    return LiveSampler(pairs, recipe, team)


def train(
    data: "Sequence[PairSet] | Library",
    recipe: Recipe,
    *,
    team: Team,
    name: str,
    state: Path,
    logs: Path | None,
    resume: bool,
    compiled: bool,
    progress: Callable[[int, int], None],
    seconds: float = math.inf,
) -> RendererModel:
    """Train on pair sets, or on scenes from a library as they are traced, saving to `state`.

    The run ends after the recipe's steps or after `seconds`, whichever comes first. `progress` gets
    the steps done, and their likely total.
    """
    begun = saved = monotonic()
    recipe = checkpoint.recipe_of(state, recipe) if resume else recipe
    recipe = recipe.pinned({name: path.stem for name, path in shipped_models().items()})
    sampler: Sampler | LiveSampler
    if isinstance(data, Sequence):
        sampler = Sampler(Dataset(data, recipe.crop, photos=recipe.adversarial > 0), recipe, team)
        credits = [line for pairs in data for line in pairs.credits]
    elif recipe.adversarial:
        raise RelumeError(
            "The adversarial term needs photographs, and traced scenes have none. Give a folder "
            "with photos/, or set adversarial to 0."
        )
    else:
        credits = data.credits
    with _enough_memory(team.device), contextlib.ExitStack() as stack:
        run = Run(recipe, team, compiled=compiled)
        done = first = checkpoint.restore(state, run.state, run.optimisers) if resume else 0
        if not isinstance(data, Sequence):
            sampler = _live_sampler(data, recipe, team, first, stack)
        log = stack.enter_context(contextlib.closing(Logs(logs if team.leads else None, first)))

        def spent() -> float:
            return team.agreed((monotonic() - begun) / seconds) if seconds < math.inf else 0.0

        while done < recipe.steps and (share := spent()) < 1:
            results = run.learn(done, sampler, share)
            if not run.scaled or done % _READ_EVERY == 0:
                log.add(done, *results)
                run.check(done)
            done += 1
            on_cpu = team.device.type == "cpu"
            if team.leads and (
                done % EPISODE == 0 if on_cpu else monotonic() > saved + _SAVE_EVERY
            ):
                saved = monotonic()
                checkpoint.save(state, recipe, done, run.state, run.optimisers)
            likely = first + math.ceil((done - first) / share) if share else recipe.steps
            progress(done, min(recipe.steps, likely))
    if done == first < recipe.steps:
        raise RelumeError(f"The {seconds:g} seconds ran out before the first step. Allow more.")
    run.check(done)
    if run.scaled and (skipped := int(run.scaled.skipped)):
        note = "%d of %d steps overflowed FP16 and were skipped."
        logging.getLogger("relume").info(note, skipped, done - first)
    if done < recipe.steps and team.leads:
        checkpoint.save(state, recipe, done, run.state, run.optimisers)
    return run.finish(name, credits)
