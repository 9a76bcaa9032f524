"""Reels: batches of streams that share a factor and a range, and carry their state on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from relume.arrays import Array
from relume.backends.torch.upscaler import Frame, State
from relume.errors import RelumeError
from relume.training.team import Team
from relume.training.upscaling.clips import GAME, STILL, VIDEO, Clip
from relume.training.upscaling.recipe import EPISODE, UpscalerRecipe
from relume.training.upscaling.takes import Take, cut_take

_REELS = 8  # that take turns, so that steps in a row see different clips
_SCENE_WEIGHT = 4  # a filmed scene is dearer to make than flat layers, and more like a game
_MISSED_CUTS = 0.05


@dataclass
class Reel:
    hdr: bool
    frames: list[Frame]
    targets: list[Tensor]  # [B, 3, H, W] each
    state: State
    position: int = 0


def _pools(clips: Mapping[str, Clip], crop: int) -> dict[float, list[Clip]]:
    """By factor."""
    pools: dict[float, list[Clip]] = {}
    for name, clip in clips.items():
        height, width = clip.colour.shape[1:3]
        if min(height, width) < crop:
            raise RelumeError(
                f"The clip {name} has frames of {width}x{height}, smaller than the recipe's crop "
                f"of {crop}. Lower the crop, or make larger clips."
            )
        if crop * clip.target.shape[2] % (2 * width):
            raise RelumeError(
                f"The clip {name} has a factor of {clip.factor:.4g}, which takes the crop of "
                f"{crop} to no even size. Use factors that are multiples of 1/16."
            )
        copies = _SCENE_WEIGHT if name.endswith(f"-{GAME}") else 1
        pools.setdefault(clip.factor, []).extend([clip] * copies)
    return pools


class Reels:
    """All states end with each round of steps, so a checkpoint there needs to hold none."""

    def __init__(self, clips: Mapping[str, Clip], recipe: UpscalerRecipe, team: Team) -> None:
        if recipe.batch % team.size:
            raise RelumeError(
                f"The batch of {recipe.batch} cannot be shared among {team.size} processes. Set "
                "the recipe's batch to a multiple of that."
            )
        self._recipe, self._team, self._pools = recipe, team, _pools(clips, recipe.crop)
        self._playing: dict[int, Reel] = {}
        self.round = _REELS * EPISODE // recipe.frames

    def at(self, step: int) -> Reel:
        if step % self.round < _REELS:
            seed = [self._recipe.seed, step, self._team.rank]
            self._playing[step % _REELS] = self._load(np.random.default_rng(seed))
        return self._playing[step % _REELS]

    def _stream(self, rng: Generator, pool: list[Clip], draw: float, hdr: bool) -> Take:
        recipe = self._recipe
        kind = VIDEO if draw < recipe.video else STILL if 1 - draw <= recipe.stills else GAME
        pool = [clip for clip in pool if clip.kind == kind] or pool
        if hdr and rng.random() < 0.7:
            pool = [clip for clip in pool if clip.hdr] or pool
        takes, left = list[Take](), EPISODE
        while left:
            takes.append(cut_take(rng, pool[rng.integers(len(pool))], recipe.crop, left, hdr))
            takes[-1].reset[0] = left == EPISODE or rng.random() > _MISSED_CUTS
            left -= len(takes[-1].colour)
        return Take(*map(np.concatenate, zip(*takes, strict=True)))

    def _load(self, rng: Generator) -> Reel:
        pools, batch = list(self._pools.values()), self._recipe.batch // self._team.size
        sizes = np.array([len(pool) for pool in pools])
        pool = pools[rng.choice(len(pools), p=sizes / sizes.sum())]
        plain = [clip for clip in pool if not clip.hdr]
        hdr = not plain or rng.random() < self._recipe.hdr
        draws = (np.arange(batch) + rng.random()) / batch  # so that every batch has a fair mix
        streams = [self._stream(rng, pool if hdr else plain, draw, hdr) for draw in draws]

        def tensor(parts: tuple[Array, ...]) -> Tensor:
            """[T, B, channels, rows, columns]."""
            stack = torch.from_numpy(np.stack(parts, 1)).to(self._team.device)
            if stack.ndim == 5:
                return stack.permute(0, 1, 4, 2, 3).contiguous()
            return stack.reshape(EPISODE, batch, -1, 1, 1)

        layers = dict(zip(Take._fields, map(tensor, zip(*streams, strict=True)), strict=True))
        targets = layers.pop("target")
        frames = [Frame(**{k: layer[i] for k, layer in layers.items()}) for i in range(EPISODE)]
        size = targets.shape[3], targets.shape[4]
        return Reel(hdr, frames, list(targets), State.blank(frames[0], size))
