"""Filling a clip set: seeded, resumable, one process per core."""

import functools
import io
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation
from numpy.random import Generator
from PIL import Image

from relume.arrays import Array
from relume.backends import flow
from relume.errors import RelumeError
from relume.training.data.clips import STILL, VIDEO, Clip, ClipSet, to_float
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
from relume.training.scenes.animation import ClipSpec, SceneAnimator, render_clip, with_trails
from relume.training.scenes.layers import SourceImage, random_layers, text_page
from relume.training.scenes.library import LOOK
from relume.training.scenes.pack import PILLOW_FONT, Pack, Sources, cached_pack

_HOLD_OUT_EVERY = 12
_FRAMES, _HELD_OUT_FRAMES = 12, 20
_OTHER_FACTORS = (1, 1.25, 1.5, 1.5, 1.5, 1.75, 2.5, 3, 3)
_LAYERED, _STILLS = 4, 6  # of each view of a scene
_DENSITY = 2.5  # of a rendered source image
_HDR = 0.2
# Small video and stills as people have them: scaled down, compressed, and without guides.
_KERNELS = (
    Image.Resampling.BICUBIC,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
    Image.Resampling.BOX,
    Image.Resampling.BILINEAR,
)
# Encoder, decoder, and the range of its constant rate factor from very good to poor streaming.
_CODECS = (("libx264", "h264", 12, 28), ("libx264", "h264", 12, 28), ("libvpx-vp9", "vp9", 12, 40))
_CAREFUL = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND


def _reduced(rng: Generator, target: Array, side: int) -> Array:
    kernel = _KERNELS[rng.integers(len(_KERNELS))]
    return np.array([Image.fromarray(frame).resize((side, side), kernel) for frame in target])


def _through_codec(rng: Generator, frames: Array) -> Array:
    writer, reader, best, worst = _CODECS[rng.integers(len(_CODECS))]
    encoder, decoder = av.CodecContext.create(writer, "w"), av.CodecContext.create(reader, "r")
    assert isinstance(encoder, av.VideoCodecContext)
    assert isinstance(decoder, av.VideoCodecContext)
    encoder.height, encoder.width = frames.shape[1:3]
    encoder.pix_fmt, encoder.time_base, encoder.bit_rate = "yuv420p", Fraction(1, 30), 0
    encoder.framerate, encoder.thread_count, decoder.thread_count = Fraction(30), 1, 1
    encoder.options = {"crf": str(rng.integers(best, worst + 1))}
    if writer == "libx264":  # or with AVX-512, each run gives other images
        encoder.options["x264-params"] = "cpu-independent=1"
    packets = []
    for number, rgb in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
        frame = frame.reformat(format="yuv420p", interpolation=_CAREFUL, threads=1)
        frame.pts = number
        packets += encoder.encode(frame)
    decoded = (
        f for packet in (*packets, *encoder.encode(None), None) for f in decoder.decode(packet)
    )
    return np.array(
        [f.to_ndarray(format="rgb24", interpolation=_CAREFUL, threads=1) for f in decoded]
    )


def degraded_video(rng: Generator, target: Array, side: int) -> Clip:
    """From targets of 8 bits. The motion is optical flow, so that training meets its errors."""
    colour, estimator = _through_codec(rng, _reduced(rng, target, side)), flow.Estimator()
    motion = np.zeros((*colour.shape[:3], 2), np.float16)
    for index, frames in enumerate(itertools.pairwise(to_float(colour)), 1):
        if found := estimator(*frames):
            motion[index] = found.vectors
    return Clip(VIDEO, colour, target, np.zeros((len(colour), 2), np.float32), motion)


def degraded_still(rng: Generator, target: Array, side: int) -> Clip:
    """From one target of 8 bits. A third have been through JPEG."""
    colour = _reduced(rng, target[None], side)
    if rng.random() < 1 / 3:
        quality, subsampling = int(rng.integers(70, 96)), int(rng.choice([0, 2]))
        file = io.BytesIO()
        Image.fromarray(colour[0]).save(file, "JPEG", quality=quality, subsampling=subsampling)
        colour = np.asarray(Image.open(file))[None]
    return Clip(STILL, colour, target[None], np.zeros((1, 2), np.float32))


class _Scene:
    """The clips of one scene. Held-out ones are larger, longer, and all at a factor of 2."""

    def __init__(
        self,
        rng: Generator,
        animator: SceneAnimator,
        photos: list[Array],
        side: int,
        held_out: bool,
    ) -> None:
        self._rng, self._animator, self._photos = rng, animator, photos
        self._side, self._held_out = side, held_out

    def _spec(self) -> ClipSpec:
        if self._held_out:
            return ClipSpec(self._side * 3 // 2, 2, _HELD_OUT_FRAMES)
        factor = 2 if self._rng.random() < 0.7 else float(self._rng.choice(_OTHER_FACTORS))
        return ClipSpec(self._side, factor, _FRAMES)

    def _source(self, kind: str, rendered: SourceImage) -> SourceImage:
        if kind == "text":
            return text_page(self._rng)
        if kind == "photo" and self._photos:
            return SourceImage.photographed(
                self._rng, self._photos[self._rng.integers(len(self._photos))]
            )
        return rendered

    def _animated(self, view: int) -> Iterator[tuple[str, Clip]]:
        """Of every four, one has a still camera, one has no props, and one is in HDR."""
        rng, spec = self._rng, self._spec()
        props = 0 if view % 4 == 2 else int(rng.integers(1, 4))
        animation = self._animator.animation(rng, spec, moving=view % 4 != 1, props=props)
        clip = render_clip(rng, animation, spec, hdr=view % 4 == 3)
        yield "game", with_trails(clip, animation) if self._held_out else clip
        if not clip.hdr:
            yield "video", degraded_video(rng, clip.target, spec.side)

    def _layered(self, rendered: SourceImage) -> Iterator[tuple[str, Clip]]:
        """Held-out figures for games come from true scenes alone."""
        rng = self._rng
        for index in range(1 if self._held_out else _LAYERED):
            kind = "photo" if index % 2 == 0 else "text" if rng.random() < 0.15 else "scene"
            spec, sources = self._spec(), [rendered, self._source("photo", rendered)]
            world = random_layers(rng, self._source(kind, rendered), sources, spec)
            clip = render_clip(rng, world, spec, hdr=not self._held_out and rng.random() < _HDR)
            if not self._held_out:
                yield f"game-{kind}-{index}", clip
            if not clip.hdr and (kind == "photo" or rng.random() < 0.4):
                yield f"video-{kind}-{index}", degraded_video(rng, clip.target, spec.side)

    def _stills(self, rendered: SourceImage) -> Iterator[tuple[str, Clip]]:
        for index in range(_STILLS):
            kind, spec = ("photo", "scene", "photo", "text", "photo", "scene")[index], self._spec()
            target = self._source(kind, rendered).crop(self._rng, spec.target)
            yield f"still-{kind}-{index}", degraded_still(self._rng, target, spec.side)

    def view(self, view: int) -> Iterator[tuple[str, Clip]]:
        rendered = SourceImage(self._animator.still(self._rng, 8 * self._side, _DENSITY), _DENSITY)
        yield from self._animated(view)
        yield from self._layered(rendered)
        yield from self._stills(rendered)


@functools.cache
def _photograph(photograph: Photograph) -> Array:
    return to_float(photograph.read())


def _render_scene(clips: ClipSet, assets: Assets, catalogue: list[Photograph], index: int) -> None:
    held_out = index % _HOLD_OUT_EVERY == 0
    split, settings = HELD_OUT if held_out else TRAIN, clips.settings
    if clips.is_whole(split, f"{index:05d}"):
        return
    rng, names = np.random.default_rng([settings["seed"], index]), []
    with one_thread():
        animator = SceneAnimator(open_library(assets), rng, held_out=held_out)
        photos = [_photograph(photo) for photo in catalogue if photo.held_out == held_out]
        scene = _Scene(rng, animator, photos, settings["size"], held_out)
        for view in range(settings["views"]):
            for suffix, clip in scene.view(view):
                names.append(f"{index:05d}-{view:02d}-{suffix}")
                clips.write(split, names[-1], clip)
    clips.list_scene(split, f"{index:05d}", names)


def generate_clips(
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
) -> ClipSet:
    """Render the scenes that `folder` lacks. Held-out scenes use held-out assets only."""
    if size % 8:
        raise RelumeError(f"--size is {size}. For the upscaler's clips, give a multiple of 8.")
    pack, catalogue = cached_pack(sources), find_photographs(photos)
    settings = {"look": LOOK, "seed": seed, "size": size, "views": views, "variety": variety}
    credits = [*Pack.open(pack).sources, *(photograph.source for photograph in catalogue)]
    clips = ClipSet(
        folder, settings, credits if PILLOW_FONT in credits else [*credits, PILLOW_FONT]
    )
    begin(clips)
    assets = share_assets(pack, folder, variety, threads)
    render = functools.partial(_render_scene, clips, assets, catalogue)
    with parallel_map(
        render, scenes, [assets.pack, *(photo.path for photo in catalogue)]
    ) as rendered:
        for done, _ in enumerate(rendered, 1):
            progress(done, scenes)
    return clips
