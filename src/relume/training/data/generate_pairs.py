"""Filling a pair set with rendered scenes: seeded, resumable, one process per core."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator

from relume.arrays import Array
from relume.backends.torch.device import check_device, using_threads
from relume.errors import RelumeError
from relume.training.data.dataset import HELD_OUT, TRAIN
from relume.training.data.generate import (
    Assets,
    ParallelMap,
    Photograph,
    begin,
    find_photographs,
    one_thread,
    open_library,
    share_assets,
)
from relume.training.data.pairs import PairSet
from relume.training.scenes.library import LOOK
from relume.training.scenes.pack import Pack, Sources, cached_pack
from relume.training.scenes.path_tracer import PathTracer, plain
from relume.training.scenes.post import PostProcess, levels
from relume.training.scenes.tracer import Tracer, as_image, as_tensor, load_cuda, whole_frame
from relume.training.scenes.views import SceneViews, camera_move, compose, motion

_HOLD_OUT_EVERY = 20
_WIDE_EVERY = 60
_CLIP = 3  # frames
_PATHS, _ROUGH_PATHS = 8, 4  # a pixel. Training averages the noise away
_GPU_BYTES = 3 << 30  # for each process: the library, a context and a view's buffers
_MOST_ON_GPU = 8  # processes


def choose_device(device: str, threads: int) -> tuple[str, int]:
    """Where to trace, and how many processes can do so at once."""
    log = logging.getLogger("relume")
    if device == "auto" and not torch.cuda.is_available():
        return "cpu", threads
    try:
        place = check_device("cuda" if device == "auto" else device)
        if place.type == "cpu":
            return "cpu", threads
        load_cuda(place)
    except RelumeError as error:
        if device != "auto":
            raise
        log.warning("Tracing on the CPU, and not on the GPU. %s", error)
        return "cpu", threads
    log.info("Tracing on %s.", torch.cuda.get_device_name(place))
    fitting = torch.cuda.mem_get_info(place)[0] // _GPU_BYTES
    return str(place), max(min(threads, fitting, _MOST_ON_GPU), 1)


@functools.lru_cache(1)
def _tracer(assets: Assets, device: str) -> Tracer:
    return Tracer(open_library(assets), device)


def _pairs(
    assets: Assets,
    device: str,
    scene_views: SceneViews,
    stills: int,
    paths: list[int],
    rng: Generator,
) -> Iterator[dict[str, Array]]:
    """The views after the `stills` are a camera move. `paths` has each view's count, or 0."""
    library, tracer = open_library(assets), _tracer(assets, device)
    path_tracer = functools.cache(lambda: PathTracer(library, scene_views))
    for number, (view, aovs) in enumerate(
        zip(scene_views.views, tracer.aovs(scene_views), strict=True)
    ):
        post = PostProcess(view, aovs.game, aovs.emission)
        pair = post.pair(aovs)
        names = "input", "target", "normal", "occlusion"
        layers = {name: as_image(getattr(pair, name)) for name in names}
        if view.hud is not None:
            layers["hud"] = as_image(pair.hud)
        if number > stills:
            layers["motion"] = motion(
                library, scene_views, view.camera, scene_views.views[number - 1].camera
            )
        if paths[number]:
            linear = as_tensor(path_tracer().image(rng, view, paths[number]), tracer.device)
            layers["traced"] = as_image(levels(post.finish(post.tone_map(linear))))
        yield layers


def render_scene(pairs: PairSet, assets: Assets, device: str, index: int) -> None:
    """Odd scenes end in a camera move. Every second held-out view is path-traced too."""
    held_out, settings = index % _HOLD_OUT_EVERY == 0, pairs.settings
    split, side, count = HELD_OUT if held_out else TRAIN, settings["size"], settings["views"]
    names = [f"{index:05d}-{view:02d}" for view in range(count)]
    if all(pairs.has(split, name) for name in names):
        return
    library, seed = open_library(assets), [settings["seed"], index]
    rng = np.random.default_rng([*seed, 1])
    with one_thread(), using_threads(1):
        if index % _WIDE_EVERY == 0:
            width = min(8 * side, 2560)
            wide = whole_frame(library, [*seed, 2], (width, width * 9 // 16), held_out=True)
            pairs.write(split, names[0], {"wide": wide})
        stills = count - _CLIP if index % 2 and count >= _CLIP else count
        size, cameras = (side, side), min(stills + 1, count)
        scene_views = compose(library, seed, size=size, views=cameras, held_out=held_out)
        views = list(scene_views.views)
        paths = [_ROUGH_PATHS if "traced" in settings else 0] * count
        if stills < count:
            views[stills:] = camera_move(rng, views[stills], _CLIP)
        if held_out:
            views[::2] = map(plain, views[::2])
            paths = [0 if number % 2 else _PATHS for number in range(count)]
        made = _pairs(assets, device, replace(scene_views, views=views), stills, paths, rng)
        for name, layers in zip(names, made, strict=True):
            pairs.write(split, name, layers)


def _add_photographs(pairs: PairSet, catalogue: list[Photograph]) -> None:
    for photograph in catalogue:
        split = HELD_OUT if photograph.held_out else TRAIN
        if not (pairs.place(split, "photos") / f"{photograph.name}.png").exists():
            pairs.write(split, photograph.name, {"photos": photograph.read()})


def generate_pairs(
    folder: Path,
    *,
    sources: Sources,
    photos: Path,
    scenes: int,
    views: int,
    size: int,
    seed: int,
    parallel_map: ParallelMap,
    progress: Callable[[int, int], None],
    variety: float = 1.0,
    threads: int = 1,
    device: str = "cpu",
    traced: bool = False,
) -> PairSet:
    """Render the scenes that `folder` still lacks. Held-out scenes use held-out furniture only.

    `traced` adds a path-traced image to each training pair.
    """
    pack, catalogue = cached_pack(sources), find_photographs(photos)
    settings = {"look": LOOK, "seed": seed, "size": size, "views": views, "variety": variety}
    settings |= {"traced": True} if traced else {}
    credits = [*Pack.open(pack).sources, *(photograph.source for photograph in catalogue)]
    pairs = PairSet(folder, settings, credits)
    begin(pairs)
    assets = share_assets(pack, folder, variety, threads)
    render = functools.partial(render_scene, pairs, assets, device)
    with parallel_map(render, scenes, [assets.pack]) as finished:
        _add_photographs(pairs, catalogue)
        for done, _ in enumerate(finished, 1):
            progress(done, scenes)
    return pairs
