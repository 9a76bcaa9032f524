"""One picture's way from its file to the network, and back."""

import contextlib
import logging
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from relume.arrays import Array
from relume.errors import RelumeError
from relume.frame.renderer import Renderer
from relume.jobs.guides import GuideFiles, path_for
from relume.jobs.plan import Task
from relume.jobs.room import Room
from relume.jobs.settings import Settings
from relume.media import alpha, compare, fitting, formats, images, motion
from relume.media.display import Shown, Viewing, needs_floats
from relume.media.formats import Format
from relume.media.patterns import Pattern
from relume.media.picture import Picture, Request, to_type

# Bytes a pixel, for the proxy and its rendering, the fill under alpha, and a modern encoder.
_FLOATS, _CUT_OUT, _ENCODER = 28, 32, 40
_log = logging.getLogger("relume")


@dataclass
class Work:
    task: Task
    format: Format
    shown: Shown
    arguments: dict[str, Any]  # for `Renderer.render`
    scene: Array  # what the network sees, which is not `shown` if that is a backbuffer
    follows: bool
    rendered: Array | None = None


def supplied_motion(settings: Settings, task: Task, picture: Picture) -> Array | None:
    """From a file of its own, or from the picture's."""
    if not isinstance(settings.motion, Pattern):
        return None if picture.motion is None else motion.known(picture.motion)
    path = path_for(settings.motion, task.number)
    return motion.read(path) if path.exists() else None


class Pictures:
    """`unpack`, `render` and `pack` share no state, so each may have a thread of its own."""

    def __init__(self, settings: Settings, renderer: Renderer, room: Room, at_once: int) -> None:
        """`at_once` is how many pictures the job may hold."""
        self._settings, self._renderer, self._room = settings, renderer, room
        self._guides, self._at_once = GuideFiles(settings), at_once
        self._origin: tuple[int, int] | None = None

    def unpack(self, task: Task) -> Generator[Work]:
        """Each frame or page of the task's file."""
        settings = self._settings

        def admit(width: int, height: int, held: int) -> None:
            self._room.check(task.source, width, height, held, history=task.number is not None)

        request = Request(
            task.source, settings.layer, task.follows and settings.motion == "auto", admit
        )
        with contextlib.closing(images.read_all(request)) as pictures:
            for index, picture in enumerate(pictures):
                yield self._work(task, picture, index)

    def _admit(self, task: Task, picture: Picture, format: Format) -> None:
        size = compare.size(self._settings.compare, *picture.size)
        fitting.check_fits(picture, size, format, task.source)
        # The picture, its result, and two copies of that on the way into a file.
        held = picture.pixels[0, 0].nbytes * (1 + 3 * size[0] // picture.size[0])
        held += _FLOATS * needs_floats(picture) + _CUT_OUT * (not alpha.is_unused(picture))
        held += _ENCODER * (format in (formats.AVIF, formats.HEIC, formats.JXL))
        history = task.number is not None or picture.duration is not None
        self._room.check(task.source, *picture.size, held * self._at_once, history=history)

    def _shown(self, task: Task, picture: Picture, format: Format, viewing: Viewing) -> Shown:
        shown = Shown(picture, viewing)
        if not picture.space.is_hdr or fitting.keeps_hdr(picture, format):
            return shown
        _log.warning(
            "%s cannot hold this HDR, so the output is tone-mapped. Write an .exr to keep it.",
            format.name,
        )
        return Shown(replace(shown.as_sdr(), bits=min(format.integers[-1], 16)), viewing)

    def _work(self, task: Task, picture: Picture, index: int) -> Work:
        settings = self._settings
        format = task.format or formats.BY_NAME[picture.format]
        self._admit(task, picture, format)
        viewing = settings.viewing.exposed_for(picture)
        if task.number is None and index == 0:
            explain(task.source, picture, settings, viewing)
        shown = self._shown(task, picture, format, viewing)
        scene, arguments = shown.pixels, self._guides.of_frame(task.number)
        if settings.backbuffer and settings.controls.ui_correction:
            if picture.count > 1:
                raise RelumeError(f"{task.source} has several frames. Leave out --backbuffer.")
            finished = images.read(Request(path_for(settings.backbuffer, task.number)))
            shown = self._shown(task, replace(finished, count=1, duration=None), format, viewing)
            scene = to_type(scene[..., :3], shown.pixels.dtype)
            arguments["backbuffer"] = shown.pixels
        if task.follows and (vectors := supplied_motion(settings, task, picture)) is not None:
            arguments["motion"] = vectors
        follows = picture.duration is not None if index else task.follows
        return Work(task, format, shown, arguments, scene, follows)

    def render(self, work: Work) -> Work:
        picture = work.shown.picture
        # A data window that moves shifts every pixel, in a way that no vector tells.
        follows = work.follows and self._origin in (None, picture.origin)
        self._origin = picture.origin
        arguments = {"motion": self._settings.estimation if follows else None, **work.arguments}
        work.rendered = self._renderer.render(
            work.scene,
            controls=self._settings.controls,
            reset=not follows,
            **arguments,
        )
        return work

    def pack(self, work: Work) -> Picture:
        assert work.rendered is not None
        before, after = work.shown.picture, work.shown.edited(work.rendered)
        if not self._settings.compare:
            return after
        # Other passes and attached pictures would no longer line up.
        pixels = compare.compose(self._settings.compare, before.pixels, after.pixels)
        return replace(
            after, pixels=pixels, own=None, own_names=(), lost=(*after.lost, *after.own_names)
        )


def explain(name: object, picture: Picture, given: Settings, viewing: Viewing) -> None:
    """State the exposure that was settled on, or the options that have nothing to act on."""
    if picture.space.is_hdr:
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
