"""A video job, with the settings that it shares with pictures."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from relume.errors import RelumeError
from relume.frame.renderer import Renderer
from relume.jobs.guides import GuideFiles
from relume.jobs.room import Room
from relume.jobs.settings import Settings
from relume.jobs.video import Render, render_clip
from relume.jobs.video_options import VideoOptions
from relume.media import compare

_HELD = 150  # bytes a pixel, in the queues and the codecs
_log = logging.getLogger("relume")


def render_video(
    source: Path,
    target: Path,
    settings: Settings,
    options: VideoOptions,
    renderer: Renderer,
    room: Room,
    *,
    threads: int | None,
    overwrite: bool,
    progress: Callable[[int, int | None], None],
) -> int:
    """Returns the number of frames."""
    if settings.backbuffer:
        raise RelumeError(f"--backbuffer is for pictures, but {source} is a video. Leave it out.")
    if settings.layer is not None:
        _log.warning("%s is no EXR, so --layer has no effect on it.", source)

    def prepare(width: int, height: int) -> Render:
        room.check(source, width, height, _HELD, history=settings.estimation is not None)
        guides = GuideFiles(settings).of_frame(None)
        return functools.partial(
            renderer.render, controls=settings.controls, motion=settings.estimation, **guides
        )

    return render_clip(
        source,
        target,
        options,
        prepare,
        overwrite=overwrite,
        progress=progress,
        compare=functools.partial(compare.compose, settings.compare) if settings.compare else None,
        proxy=settings.viewing.proxy,
        threads=threads,
    )
