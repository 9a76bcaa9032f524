"""Filling a pair set with rendered scenes: seeded, resumable, one process per core."""

import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import threadpoolctl

from relume.errors import RelumeError
from relume.training.pairs import HELD_OUT, TRAIN, PairSet
from relume.training.scenes import furniture
from relume.training.scenes.views import views

_HOLD_OUT_EVERY = 20
_LOOK = 1  # raise it with any change to `scenes` that alters the pictures, so that sets never mix


def _render_scene(pairs: PairSet, items: list[furniture.Item], index: int) -> None:
    held_out = index % _HOLD_OUT_EVERY == 0
    split, size = HELD_OUT if held_out else TRAIN, pairs.settings["size"]
    names = [f"{index:05d}-{view:02d}" for view in range(pairs.settings["views"])]
    if all(pairs.has(split, name) for name in names):
        return
    cv2.setNumThreads(1)
    rng = np.random.default_rng([pairs.settings["seed"], index])
    props = [item for item in items if item.held_out == held_out]
    with threadpoolctl.threadpool_limits(1):
        for name, pair in zip(names, views(rng, props, size, size), strict=False):
            pairs.write(split, name, *pair)


def generate(
    folder: Path,
    *,
    assets: Path,
    scenes: int,
    views: int,
    size: int,
    seed: int,
    workers: int,
    progress: Callable[[int, int], None],
) -> PairSet:
    """Render the scenes that `folder` still lacks. Held-out scenes use held-out furniture only."""
    items = furniture.catalogue(assets)
    settings = {"look": _LOOK, "seed": seed, "size": size, "views": views}
    pairs = PairSet(folder, settings, furniture.sources(items))
    if (folder / "pairs.json").exists() and (found := PairSet.open(folder)) != pairs:
        raise RelumeError(
            f"{folder} was made with other settings or assets ({found.settings}, not {settings}). "
            "Repeat those, or choose another folder."
        )
    pairs.save()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        finished = pool.map(functools.partial(_render_scene, pairs, items), range(scenes))
        for done, _ in enumerate(finished, 1):
            progress(done, scenes)
    finally:
        pool.shutdown(cancel_futures=True)
    return pairs
