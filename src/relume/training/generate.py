"""Filling a pair set with rendered scenes: seeded, resumable, one process per core."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import threadpoolctl

from relume.errors import RelumeError
from relume.training import photographs
from relume.training.memory import keep_freed_memory
from relume.training.pairs import HELD_OUT, TRAIN, PairSet, read_picture
from relume.training.scenes import furniture
from relume.training.scenes.views import Layers, Studio

Spread = Callable[
    [Callable[[int], None], int, list[Path]], contextlib.AbstractContextManager[Iterator[None]]
]
"""Calls a function, which reads those files, with each number under a count."""

_HOLD_OUT_EVERY = 20
_WIDE_EVERY = 60
_CLIP = 3  # frames
_LOOK = 2  # raise it with any change that alters the pictures, so that sets never mix


def _views(studio: Studio, side: int, count: int, scene: int) -> Iterator[Layers]:
    """Stills, of which every second held-out one is path-traced too. Odd scenes end in a clip."""
    clip = _CLIP if count >= _CLIP and scene % 2 else 0
    for view in range(count - clip):
        yield from studio.clip(side, 1, traced=scene % _HOLD_OUT_EVERY == 0 and view % 2 == 0)
    yield from studio.clip(side, clip)


def _render_scene(pairs: PairSet, items: list[furniture.Item], index: int) -> None:
    held_out = index % _HOLD_OUT_EVERY == 0
    split, side = HELD_OUT if held_out else TRAIN, pairs.settings["size"]
    names = [f"{index:05d}-{view:02d}" for view in range(pairs.settings["views"])]
    if all(pairs.has(split, name) for name in names):
        return
    cv2.setNumThreads(1)
    rng = np.random.default_rng([pairs.settings["seed"], index])
    with threadpoolctl.threadpool_limits(1):
        usable = [item for item in items if item.held_out == held_out]
        studio = Studio(rng, usable, rough_paths="traced" in pairs.settings and not held_out)
        if index % _WIDE_EVERY == 0:  # 2560x1440 at the default size
            width = min(8 * side, 2560)
            pairs.write(split, names[0], {"wide": studio.wide_frame(width, width * 9 // 16)})
        for name, layers in zip(names, _views(studio, side, len(names), index), strict=True):
            pairs.write(split, name, layers)


def _add_photographs(pairs: PairSet, album: list[photographs.Photograph], scenes: int) -> None:
    """Keep each as an example of the real thing, and cut one pair for each training scene."""
    for photograph in album:
        split = HELD_OUT if photograph.held_out else TRAIN
        if not (pairs.place(split, "photos") / f"{photograph.name}.png").exists():
            pairs.write(split, photograph.name, {"photos": photograph.read()})
    usable = [photograph.name for photograph in album if not photograph.held_out]
    for index in range(scenes if usable else 0):
        if index % _HOLD_OUT_EVERY and not pairs.has(TRAIN, name := f"photo-{index:05d}"):
            rng = np.random.default_rng([pairs.settings["seed"], index, 1])
            picture = read_picture(pairs.place(TRAIN, "photos") / f"{rng.choice(usable)}.png")
            pairs.write(TRAIN, name, photographs.pair(rng, picture, pairs.settings["size"]))


def _check_same(pairs: PairSet) -> None:
    found = PairSet.open(pairs.folder)
    if found.settings.get("look") != _LOOK:
        raise RelumeError(
            f"{pairs.folder} holds pairs of another kind, which cannot be added to. Choose another "
            "folder; `relume train` takes several."
        )
    if found != pairs:
        raise RelumeError(
            f"{pairs.folder} was made with other settings or assets ({found.settings}, not "
            f"{pairs.settings}). Repeat those, or choose another folder."
        )


@contextlib.contextmanager
def in_processes(
    workers: int, function: Callable[[int], None], count: int, _: list[Path]
) -> Iterator[Iterator[None]]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), keep_freed_memory)
    try:
        yield pool.map(function, range(count))
    finally:
        pool.shutdown(cancel_futures=True)


def generate(
    folder: Path,
    *,
    assets: Path,
    photos: Path,
    scenes: int,
    views: int,
    size: int,
    seed: int,
    spread: Spread,
    progress: Callable[[int, int], None],
    traced: bool = False,
) -> PairSet:
    """Render the scenes that `folder` still lacks. Held-out scenes use held-out furniture only.

    `traced` adds a path-traced picture to each rendered training pair.
    """
    items, album = furniture.catalogue(assets), photographs.catalogue(photos)
    settings = {"look": _LOOK, "seed": seed, "size": size, "views": views}
    settings |= {"traced": True} if traced else {}
    sources = furniture.sources(items) + [photograph.source for photograph in album]
    pairs = PairSet(folder, settings, sources)
    if any((folder / name).exists() for name in ("pairs.json", "input", TRAIN)):
        _check_same(pairs)
    pairs.save()
    render = functools.partial(_render_scene, pairs, items)
    with spread(render, scenes, sorted({item.library for item in items})) as finished:
        _add_photographs(pairs, album, scenes)
        for done, _ in enumerate(finished, 1):
            progress(done, scenes)
    return pairs
