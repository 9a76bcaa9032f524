"""Looking over a sequence's motion, depth and jitter before the upscaler is given any."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.geometry import Size
from relume.jobs import depth_check, jitter_check
from relume.jobs.passes import request_for, supplied_depth, supplied_motion
from relume.jobs.plan import Task
from relume.jobs.settings import Settings
from relume.jobs.spans import listed, spread
from relume.media import formats, images
from relume.media.display import Shown
from relume.media.patterns import Pattern
from relume.media.picture import Picture, to_float

_READ, _COMPARED = 24, 9  # frames: from all over the sequence, and from its start
_log = logging.getLogger("relume")


@dataclass(frozen=True)
class _Frame:
    task: Task
    picture: Picture
    motion: Array | None
    depth: Array | None


def _frames(tasks: list[Task], settings: Settings) -> Iterator[_Frame]:
    """Bad passes raise. A bad picture is passed over here, and reported when its turn comes."""
    for task in tasks:
        try:
            picture = images.read(request_for(settings, task))
        except RelumeError:
            continue
        motion = supplied_motion(settings, task, picture) if task.follows else None
        if motion is not None:
            motion *= np.array(settings.controls.motion_scale, np.float32)
        yield _Frame(task, picture, motion, supplied_depth(settings, task, picture))


def _may_have_passes(tasks: list[Task], settings: Settings) -> bool:
    is_exr = tasks[0].source.suffix.lower() in formats.EXR.suffixes
    return is_exr or bool(settings.sources.keys() & {"motion", "depth"})


def check_passes(source: Pattern, tasks: list[Task], settings: Settings) -> None:
    """Raises for a pass that cannot be used, and names those that are missing."""
    assert settings.upscaling
    if isinstance(depth := settings.upscaling.depth, Pattern) and (
        missing := {task.number or 0 for task in tasks} - set(depth.numbers())
    ):
        _log.warning(
            "%s has no file for frames %s, which are upscaled without depth. Export those, with "
            "the frames' own numbers.",
            depth,
            listed(missing),
        )
    if not _may_have_passes(tasks, settings):
        return
    has: dict[str, dict[Path, bool]] = {"motion": {}, "depth": {}}
    for frame in _frames(spread(tasks, _READ), settings):
        if settings.motion == "auto" and frame.task.follows:
            has["motion"][frame.task.source] = frame.motion is not None
        if depth == "auto":
            has["depth"][frame.task.source] = frame.depth is not None
    if any(has["depth"].values()):
        _log.info("Depth comes from the frames' own pass.")
    for name, found in has.items():
        if any(found.values()) and (lacking := [path for path in found if not found[path]]):
            _log.warning(
                "%s lacks the %s pass that other frames of %s have. Export it again with it.",
                lacking[0],
                name,
                source,
            )


def _pairs(tasks: list[Task], settings: Settings) -> Iterator[tuple[_Frame, _Frame, Array, Array]]:
    """Frames that follow one another, and how they look in 0..1."""
    last: tuple[_Frame, Array] | None = None
    for frame in _frames(tasks, settings):
        shown = np.ascontiguousarray(
            to_float(Shown(frame.picture, settings.viewing).pixels[..., :3])
        )
        if last and frame.task.number == (last[0].task.number or 0) + 1:
            before, now = last[0].picture, frame.picture
            if (before.size, before.origin) == (now.size, now.origin):
                yield last[0], frame, last[1], shown
        last = frame, shown


def check_fit(source: Pattern, tasks: list[Task], settings: Settings, *, trusted: bool) -> None:
    """Warns if jitter or depth contradict the frames. `trusted` is said of supplied motion."""
    upscaling = settings.upscaling
    assert upscaling
    has_jitter = isinstance(upscaling.jitter, Path)
    if settings.motion == "none" or not (has_jitter or _may_have_passes(tasks, settings)):
        return
    settings = settings if trusted else replace(settings, motion="estimate")
    jitters, depths, size = [], [], Size(1, 1)
    for before, frame, previous, current in _pairs(tasks[:_COMPARED], settings):
        motion, shake, size = frame.motion, frame.task.shake, Size(*frame.picture.size)
        is_judged = has_jitter or (motion is not None and upscaling.jitter == "auto")
        if is_judged and (trial := jitter_check.trial(previous, current, motion, shake)):
            jitters.append(trial)
        if before.depth is not None and frame.depth is not None:
            steps = None if motion is None else motion + shake
            depths.append(
                depth_check.trial((previous, current), (before.depth, frame.depth), steps)
            )
    name = upscaling.depth if isinstance(upscaling.depth, Pattern) else source
    doubt = jitter_check.doubt(jitters, size, upscaling, source)
    # Depth is judged by where pixels were, which wrong jitter misplaces.
    if doubt := doubt or depth_check.doubt(depths, name, is_reversed=upscaling.reversed_depth):
        _log.warning("%s", doubt)
