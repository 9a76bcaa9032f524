"""The training loop."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from relume.training import checkpoint
from relume.training.dataset import Dataset
from relume.training.logs import Logs
from relume.training.pairs import PairSet
from relume.training.recipe import Recipe
from relume.training.run import Run
from relume.training.samples import EPISODE, Sampler
from relume.training.team import Team
from relume.weights.load import shipped_models
from relume.weights.model import Model


def train(
    sets: Sequence[PairSet],
    recipe: Recipe,
    *,
    team: Team,
    name: str,
    state: Path,
    logs: Path | None,
    resume: bool,
    compiled: bool,
    progress: Callable[[int, int], None],
) -> Model:
    """Train, saving to `state` on the way. `progress` gets the steps done and their total."""
    recipe = checkpoint.recipe_of(state, recipe) if resume else recipe
    recipe = recipe.pinned({name: path.stem for name, path in shipped_models().items()})
    sampler = Sampler(Dataset(sets, recipe.crop, photos=recipe.adversarial > 0), recipe, team)
    run = Run(recipe, team, compiled=compiled)
    first = checkpoint.restore(state, run.state, run.optimisers) if resume else 0
    with contextlib.closing(Logs(logs if team.leads else None, first)) as log:
        for step in range(first, recipe.steps):
            log.add(step, *run.learn(step, sampler))
            if (step + 1) % EPISODE == 0 and team.leads:
                checkpoint.save(state, recipe, step + 1, run.state, run.optimisers)
            progress(step + 1, recipe.steps)
    return run.finish(name, [line for pairs in sets for line in pairs.credits])
