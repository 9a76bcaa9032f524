"""One picture's way from its file to the networks, and back."""

import contextlib
import logging
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.jobs.guides import GuideFiles, path_for
from relume.jobs.networks import Networks
from relume.jobs.passes import request_for, supplied_depth, supplied_motion
from relume.jobs.plan import Task
from relume.jobs.room import Room
from relume.jobs.settings import Settings
from relume.media import alpha, compare, fitting, formats, images
from relume.media.display import Shown, Viewing, needs_floats
from relume.media.enlarged import enlarged
from relume.media.formats import Format
from relume.media.picture import Picture, Request, to_type
from relume.pipeline.stage import StageInputs

# Bytes a pixel, for the proxy and its rendering, the fill under alpha, and a modern encoder.
_FLOATS, _CUT_OUT, _ENCODER = 28, 32, 40
_log = logging.getLogger("relume")


@dataclass
class Work:
    task: Task
    format: Format
    picture: Picture  # as the format can hold it
    follows: bool
    shown: Shown | None = None  # of `picture`, if it is to be rendered
    to_render: dict[str, Any] = field(default_factory=dict)  # arguments of `Renderer.render`
    to_upscale: dict[str, Any] = field(default_factory=dict)  # and of `Upscaler.upscale`
    result: Array | None = None  # of the last network


def _holdable(picture: Picture, format: Format, viewing: Viewing) -> Picture:
    if not picture.space.is_hdr or fitting.keeps_hdr(picture, format):
        return picture
    _log.warning(
        "%s cannot hold this HDR, so the output is tone-mapped. Write an .exr to keep it.",
        format.name,
    )
    return replace(Shown(picture, viewing).as_sdr(), bits=min(format.integers[-1], 16))


class Pictures:
    """`unpack`, `render` and `pack` share no state, so each may have a thread of its own."""

    def __init__(self, settings: Settings, networks: Networks, room: Room, at_once: int) -> None:
        """`at_once` is how many pictures the job may hold."""
        self._settings, self._networks, self._room = settings, networks, room
        self._guides, self._at_once = GuideFiles(settings), at_once
        self._origin: tuple[int, int] | None = None
        # An upscaler's motion is scaled as it is read, and the renderer then shares it.
        self._controls = settings.controls
        if settings.upscaling:
            self._controls = replace(settings.controls, motion_scale=(1, 1))

    def unpack(self, task: Task) -> Generator[Work]:
        """Each frame or page of the task's file."""

        def admit(width: int, height: int, held: int) -> None:
            self._room.check(task.source, width, height, held, history=task.number is not None)

        request = replace(request_for(self._settings, task), check_memory=admit)
        with contextlib.closing(images.read_all(request)) as pictures:
            for index, picture in enumerate(pictures):
                yield self._work(task, picture, index)

    def _admit(self, task: Task, picture: Picture, format: Format) -> None:
        size = self._settings.output_size(picture.size)
        fitting.check_fits(picture, size, format, task.source)
        growth = size[0] * size[1] / (picture.size[0] * picture.size[1])
        # The picture, its result, and two copies of that on the way into a file.
        held = picture.pixels[0, 0].nbytes * (1 + 3 * growth)
        held += _FLOATS * needs_floats(picture) + _CUT_OUT * (not alpha.is_unused(picture))
        held += _ENCODER * growth * (format in (formats.AVIF, formats.HEIC, formats.JXL))
        history = task.number is not None or picture.duration is not None
        self._room.check(task.source, *picture.size, held * self._at_once, history=history)

    def _work(self, task: Task, picture: Picture, index: int) -> Work:
        settings = self._settings
        format = task.format or formats.BY_NAME[picture.format]
        self._admit(task, picture, format)
        viewing = settings.viewing.exposed_for(picture)
        if task.number is None and index == 0:
            explain(task.source, picture, format, settings, viewing)
        follows = picture.duration is not None if index else task.follows
        work = Work(task, format, _holdable(picture, format, viewing), follows)
        if settings.renders:
            self._show(work, viewing)
        vectors = supplied_motion(settings, task, picture) if task.follows else None
        if settings.upscaling:
            work.to_upscale = {
                "jitter": task.jitter,
                "depth": supplied_depth(settings, task, picture),
            }
            if vectors is not None:
                vectors *= np.array(settings.controls.motion_scale, np.float32)
                work.to_upscale["motion"] = vectors
                vectors = vectors + np.array(task.shake, np.float32)
        if vectors is not None:
            work.to_render["motion"] = vectors
        return work

    def _show(self, work: Work, viewing: Viewing) -> None:
        settings, task = self._settings, work.task
        work.shown = shown = Shown(work.picture, viewing)
        work.to_render = {"frame": shown.pixels, **self._guides.of_frame(task.number)}
        if settings.backbuffer and settings.controls.ui_correction:
            if work.picture.count > 1:
                raise RelumeError(f"{task.source} has several frames. Leave out --backbuffer.")
            finished = images.read(Request(path_for(settings.backbuffer, task.number)))
            work.picture = _holdable(
                replace(finished, count=1, duration=None), work.format, viewing
            )
            work.shown = Shown(work.picture, viewing)
            scene = to_type(shown.pixels[..., :3], work.shown.pixels.dtype)
            work.to_render |= {"frame": scene, "backbuffer": work.shown.pixels}

    def render(self, work: Work) -> Work:
        picture, renderer = work.picture, self._networks.renderer
        # A data window that moves shifts every pixel, in a way that no vector tells.
        follows = work.follows and self._origin in (None, picture.origin)
        self._origin = picture.origin
        flow: dict[str, Any] = {"motion": self._settings.estimation if follows else None}
        if renderer:
            arguments = flow | work.to_render
            frame = arguments.pop("frame")
            work.result = renderer.process(
                frame, StageInputs(controls=self._controls, reset=not follows, **arguments)
            )
        if self._networks.upscaler:
            work.result = self._networks.upscale(
                self._rendered(work).pixels,
                hdr=picture.space.is_linear,
                premultiplied=picture.premultiplied,
                reset=not follows,
                **flow | work.to_upscale,
            )
        return work

    @staticmethod
    def _rendered(work: Work) -> Picture:
        if not work.shown:
            return work.picture
        assert work.result is not None
        return work.shown.edited(work.result)

    def pack(self, work: Work) -> Picture:
        before, layout, upscaling = work.picture, self._settings.compare, self._settings.upscaling
        if upscaling:
            assert work.result is not None
            after = enlarged(before, work.result, upscaling.factor, None if layout else work.format)
        else:
            after = self._rendered(work)
        if not layout:
            return after
        # Other passes and attached pictures would no longer line up.
        pixels = compare.compose(layout, before.pixels, after.pixels)
        return replace(
            after, pixels=pixels, own=None, own_names=(), lost=(*after.lost, *after.own_names)
        )


def explain(
    name: object, picture: Picture, format: Format, given: Settings, viewing: Viewing
) -> None:
    """State the exposure that was settled on, or the options that have nothing to act on."""
    if picture.space.is_hdr and not given.renders and fitting.keeps_hdr(picture, format):
        if given.viewing != Viewing():
            _log.warning("%s stays HDR, so the options for tone mapping have no effect.", name)
    elif picture.space.is_hdr:
        _log.info(
            "%s is HDR (%s). The network sees a tone-mapped proxy at --exposure %g.",
            name,
            picture.space.transfer.name,
            viewing.exposure,
        )
    elif given.viewing != Viewing():
        _log.warning("%s is not HDR, so the HDR options have no effect on it.", name)
    if given.layer is not None and picture.format != formats.EXR.name:
        _log.warning("%s is no EXR, so --layer has no effect on it.", name)
    if picture.has_alpha and not picture.pixels[..., 3].any() and picture.pixels[..., :3].any():
        _log.info("The alpha of %s is 0 all over, so all of its colour is rendered.", name)
