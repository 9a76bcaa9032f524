"""Filling a clip set: seeded, resumable, one process per core."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator

from relume.arrays import Array
from relume.errors import RelumeError
from relume.training import photographs
from relume.training.pairs import HELD_OUT, TRAIN
from relume.training.scenes.library import LOOK
from relume.training.scenes.pack import PILLOW_FONT, Pack, Sources, cached_pack
from relume.training.upscaling.clips import MANIFEST, Clip, ClipSet, floats
from relume.training.upscaling.scenes import finished
from relume.training.upscaling.scenes.film import Shot, film, with_trails
from relume.training.upscaling.scenes.layers import layers
from relume.training.upscaling.scenes.plates import Plate, page
from relume.training.upscaling.scenes.stage import Stage
from relume.training.workers import Assets, Spread, one_thread, open_library, share_assets

_HOLD_OUT_EVERY = 12
_FRAMES, _HELD_OUT_FRAMES = 12, 20
_OTHER_FACTORS = (1, 1.25, 1.5, 1.5, 1.5, 1.75, 2.5, 3, 3)
_LAYERED, _STILLS = 4, 6  # of each view of a scene
_DENSITY = 2.5  # of a rendered plate
_HDR = 0.2


class _Scene:
    """The clips of one scene. Held-out ones are larger, longer, and all at a factor of 2."""

    def __init__(
        self, rng: Generator, stage: Stage, photos: list[Array], side: int, held_out: bool
    ) -> None:
        self._rng, self._stage, self._photos = rng, stage, photos
        self._side, self._held_out = side, held_out

    def _shot(self) -> Shot:
        if self._held_out:
            return Shot(self._side * 3 // 2, 2, _HELD_OUT_FRAMES)
        factor = 2 if self._rng.random() < 0.7 else float(self._rng.choice(_OTHER_FACTORS))
        return Shot(self._side, factor, _FRAMES)

    def _plate(self, kind: str, rendered: Plate) -> Plate:
        if kind == "text":
            return page(self._rng)
        if kind == "photo" and self._photos:
            return Plate.photographed(
                self._rng, self._photos[self._rng.integers(len(self._photos))]
            )
        return rendered

    def _filmed(self, view: int) -> Iterator[tuple[str, Clip]]:
        """Of every four, one has a still camera, one has no props, and one is in HDR."""
        rng, shot = self._rng, self._shot()
        props = 0 if view % 4 == 2 else int(rng.integers(1, 4))
        take = self._stage.take(rng, shot, moving=view % 4 != 1, props=props)
        clip = film(rng, take, shot, hdr=view % 4 == 3)
        yield "game", with_trails(clip, take) if self._held_out else clip
        if not clip.hdr:
            yield "video", finished.video(rng, clip.target, shot.side)

    def _layered(self, rendered: Plate) -> Iterator[tuple[str, Clip]]:
        """Held-out figures for games come from true scenes alone."""
        rng = self._rng
        for index in range(1 if self._held_out else _LAYERED):
            kind = "photo" if index % 2 == 0 else "text" if rng.random() < 0.15 else "scene"
            shot, plates = self._shot(), [rendered, self._plate("photo", rendered)]
            world = layers(rng, self._plate(kind, rendered), plates, shot)
            clip = film(rng, world, shot, hdr=not self._held_out and rng.random() < _HDR)
            if not self._held_out:
                yield f"game-{kind}-{index}", clip
            if not clip.hdr and (kind == "photo" or rng.random() < 0.4):
                yield f"video-{kind}-{index}", finished.video(rng, clip.target, shot.side)

    def _stills(self, rendered: Plate) -> Iterator[tuple[str, Clip]]:
        for index in range(_STILLS):
            kind, shot = ("photo", "scene", "photo", "text", "photo", "scene")[index], self._shot()
            target = self._plate(kind, rendered).crop(self._rng, shot.target)
            yield f"still-{kind}-{index}", finished.still(self._rng, target, shot.side)

    def view(self, view: int) -> Iterator[tuple[str, Clip]]:
        rendered = Plate(self._stage.plate(self._rng, 8 * self._side, _DENSITY), _DENSITY)
        yield from self._filmed(view)
        yield from self._layered(rendered)
        yield from self._stills(rendered)


@functools.cache
def _photograph(photograph: photographs.Photograph) -> Array:
    return floats(photograph.read())


def _render_scene(
    clips: ClipSet, assets: Assets, album: list[photographs.Photograph], index: int
) -> None:
    held_out = index % _HOLD_OUT_EVERY == 0
    split, settings = HELD_OUT if held_out else TRAIN, clips.settings
    if clips.is_whole(split, f"{index:05d}"):
        return
    rng, names = np.random.default_rng([settings["seed"], index]), []
    with one_thread():
        stage = Stage(open_library(assets), rng, held_out=held_out)
        photos = [_photograph(photo) for photo in album if photo.held_out == held_out]
        scene = _Scene(rng, stage, photos, settings["size"], held_out)
        for view in range(settings["views"]):
            for suffix, clip in scene.view(view):
                names.append(f"{index:05d}-{view:02d}-{suffix}")
                clips.write(split, names[-1], clip)
    clips.list_scene(split, f"{index:05d}", names)


def _check_same(clips: ClipSet) -> None:
    if not (clips.folder / MANIFEST).exists():
        raise RelumeError(f"{clips.folder} holds pairs or other files. Choose another folder.")
    found = ClipSet.open(clips.folder)
    if found.settings.get("look") != LOOK:
        raise RelumeError(
            f"{clips.folder} holds clips of another kind, which cannot be added to. Choose another "
            "folder; `relume train` takes several."
        )
    if found != clips:
        raise RelumeError(
            f"{clips.folder} was made with other settings or assets ({found.settings}, not "
            f"{clips.settings}). Repeat those, or choose another folder."
        )


def generate(
    folder: Path,
    *,
    sources: Sources,
    photos: Path,
    scenes: int,
    views: int,
    size: int,
    seed: int,
    spread: Spread,
    progress: Callable[[int, int], None],
    variety: float = 1.0,
    threads: int = 1,
) -> ClipSet:
    """Render the scenes that `folder` lacks. Held-out scenes use held-out assets only."""
    if size % 8:
        raise RelumeError(f"--size is {size}. For the upscaler's clips, give a multiple of 8.")
    pack, album = cached_pack(sources), photographs.catalogue(photos)
    settings = {"look": LOOK, "seed": seed, "size": size, "views": views, "variety": variety}
    credits = [*Pack.open(pack).sources, *(photograph.source for photograph in album)]
    clips = ClipSet(
        folder, settings, credits if PILLOW_FONT in credits else [*credits, PILLOW_FONT]
    )
    if any((folder / name).exists() for name in (MANIFEST, "pairs.json", "input", TRAIN)):
        _check_same(clips)
    clips.save()
    assets = share_assets(pack, folder, variety, threads)
    render = functools.partial(_render_scene, clips, assets, album)
    with spread(render, scenes, [assets.pack, *(photo.path for photo in album)]) as rendered:
        for done, _ in enumerate(rendered, 1):
            progress(done, scenes)
    return clips
