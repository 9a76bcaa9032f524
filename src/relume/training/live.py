"""Pairs that are traced while a run trains, into a ring buffer on its device."""

import collections
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from numpy.random import Generator
from torch import Tensor

from relume.geometry import round_up
from relume.training.recipe import Recipe
from relume.training.samples import PAN
from relume.training.scenes.library import Library
from relume.training.scenes.tracer import Tracer
from relume.training.scenes.views import compose
from relume.training.team import Team

INPUT, TARGET, NORMAL = slice(0, 3), slice(3, 6), slice(6, 9)  # a pair's channels
OCCLUSION, HUD = slice(9, 10), slice(10, 11)
_VIEWS = 4  # of each scene
_REUSE = 24  # pixels trained on, for each that is traced
_GPU_HEAD_START = 16  # batches' worth of pairs, traced before the first step
_MOST_WORKERS = 12
_HEIGHT = 512  # for which the scenes' reaches of light were chosen
_GPU_SHARE, _HOST_BYTES = 0.35, 2 << 30  # of the free memory; on other devices


def frame_size(recipe: Recipe) -> tuple[int, int]:
    """The width and height of the frames that its crops are cut from."""
    side = recipe.crop * (2 if recipe.large_batch else 1) + 2 * PAN
    height = round_up(max(side, min(_HEIGHT, 2 * side + side // 2)), 16)
    return round_up(height * 9 // 8, 16), height


class LivePairs:
    """The newest pairs, each [11, H, W] in uint8. Other processes compose the scenes to come."""

    def __init__(self, library: Library, recipe: Recipe, team: Team, first: int) -> None:
        """A run that resumes at step `first` sees other scenes than it saw before."""
        device, on_gpu = team.device, team.device.type == "cuda"
        self._tracer = Tracer(library, device if on_gpu else torch.device("cpu"))
        self._head_start = recipe.batch * (_GPU_HEAD_START if on_gpu else 1)
        size = frame_size(recipe)
        shape = torch.Size((HUD.stop, size[1], size[0]))
        room = int(_GPU_SHARE * torch.cuda.mem_get_info(device)[0]) if on_gpu else _HOST_BYTES
        scenes = max(1, room // shape.numel() // _VIEWS)
        self._ring = torch.empty((scenes * _VIEWS, *shape), dtype=torch.uint8, device=device)
        self.traced, self._trained = 0, 0.0  # in pairs
        workers = min(_MOST_WORKERS, max(1, torch.get_num_threads() - 1)) if on_gpu else 1
        self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        seeds = ([recipe.seed, first, team.rank, number] for number in itertools.count(1))
        self._orders = (
            self._pool.submit(compose, library, seed, size=size, views=_VIEWS) for seed in seeds
        )
        self._coming = collections.deque(itertools.islice(self._orders, 2 * workers))

    def advance(self, pixels: int) -> None:
        """Trace what training on that many more pixels calls for. No clock has a say in it."""
        while self.traced < self._head_start + self._trained / _REUSE:
            self._coming.append(next(self._orders))
            pairs = self._tracer.pairs(self._coming.popleft().result())
            layers = pairs.input, pairs.target, pairs.normal, pairs.occlusion, pairs.hud
            first = self.traced % len(self._ring)
            self._ring[first : first + _VIEWS] = torch.cat(layers, 1)
            self.traced += _VIEWS
        self._trained += pixels / self._ring.shape[2:].numel()

    def choose(self, rng: Generator) -> Tensor:
        return self._ring[int(rng.integers(min(self.traced, len(self._ring))))]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
