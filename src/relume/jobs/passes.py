"""A frame's motion and depth, from files of their own or from the picture's."""

from pathlib import Path

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.geometry import Size
from relume.jobs.guides import path_for
from relume.jobs.plan import Task
from relume.jobs.settings import Settings
from relume.media import passes
from relume.media.patterns import Pattern
from relume.media.picture import Picture, Request
from relume.pipeline.upscaler import fitted_depth, fitted_motion


def request_for(settings: Settings, task: Task) -> Request:
    """It asks for the passes that the task has a use for."""
    upscaling = settings.upscaling
    return Request(
        task.source,
        settings.layer,
        motion=task.follows and settings.motion == "auto",
        depth=task.number is not None and upscaling is not None and upscaling.depth == "auto",
    )


def file_of(choice: Pattern | str, task: Task) -> Path:
    return path_for(choice, task.number) if isinstance(choice, Pattern) else task.source


def _stored_motion(settings: Settings, task: Task, picture: Picture) -> Array | None:
    if not isinstance(settings.motion, Pattern):
        return picture.motion
    path = file_of(settings.motion, task)
    return passes.read_motion(path) if path.exists() else None


def supplied_motion(settings: Settings, task: Task, picture: Picture) -> Array | None:
    """Before `motion_scale`. For an upscaler it has the picture's size, and is checked."""
    if (vectors := _stored_motion(settings, task, picture)) is None:
        return None
    if not settings.upscaling:
        return passes.known(vectors)
    name = f"The motion in {file_of(settings.motion, task)}"
    if unknown := np.count_nonzero(~np.isfinite(vectors).all(2)):
        raise RelumeError(
            f"{name} holds NaN or infinity in {unknown:,} pixels. Export it again with zero for "
            "unknown vectors, or pass --motion estimate."
        )
    size, factor = Size(*picture.size), settings.upscaling.factor
    return fitted_motion(name, passes.known(vectors), size, factor)


def supplied_depth(settings: Settings, task: Task, picture: Picture) -> Array | None:
    """With the picture's size, and larger where farther."""
    upscaling, depth = settings.upscaling, picture.depth
    assert upscaling
    path = file_of(upscaling.depth, task)
    if isinstance(upscaling.depth, Pattern):
        depth = passes.read_depth(path) if path.exists() else None
    if depth is None:
        return None
    depth = fitted_depth(f"The depth in {path}", depth, Size(*picture.size), upscaling.factor)
    return -depth if upscaling.reversed_depth else depth
