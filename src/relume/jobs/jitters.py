"""Giving each frame of a sequence its jitter."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.jobs.plan import Task
from relume.jobs.settings import Upscaling
from relume.jobs.spans import listed
from relume.media import jitter
from relume.media.patterns import Pattern
from relume.pipeline.upscaler import MOST_JITTER

_log = logging.getLogger("relume")


def _check_range(path: Path, numbers: list[int], values: Array, scale: jitter.Jitter) -> None:
    if not (beyond := np.flatnonzero(~(np.abs(values) <= MOST_JITTER).all(1))).size:
        return
    most = np.abs(values).max()
    if values.min() >= 0 and most <= 1:
        cure = "These run from 0 to 1, so subtract 0.5 from each."
    else:
        x, y = np.divide(scale, np.ceil(2 * most))
        cure = (
            "Give it in the input's pixels, or convert it with --jitter-scale: "
            f"{x:.4g} {y:.4g} would bring it within range."
        )
    x, y = values[beyond[0]]
    raise RelumeError(
        f"{path} gives frame {numbers[beyond[0]]} the jitter {x:g}, {y:g}, but jitter lies between "
        f"-0.5 and 0.5. {cure}"
    )


def with_jitter(
    source: Pattern, tasks: list[Task], upscaling: Upscaling
) -> tuple[list[Task], Upscaling]:
    """If a side file is used, the result names it."""
    path = upscaling.jitter
    if path == "auto" and os.path.lexists(source.folder / jitter.NAME):
        _log.info("Jitter comes from %s.", path := source.folder / jitter.NAME)
    if not isinstance(path, Path):
        if upscaling.jitter_scale != (1, 1):
            raise RelumeError("--jitter-scale has no jitter to scale. Name a file with --jitter.")
        return tasks, upscaling
    table, numbers = jitter.read(path), [task.number or 0 for task in tasks]
    if missing := [number for number in numbers if number not in table]:
        raise RelumeError(
            f"{path} has no jitter for frames {listed(missing)}, only for {listed(table)}. Give it "
            f"a line for each frame of {source}, with the number that is in the frame's name."
        )
    with np.errstate(over="ignore"):
        values = np.array([table[number] for number in numbers]) * upscaling.jitter_scale
        _check_range(path, numbers, values, upscaling.jitter_scale)
    shakes = -np.diff(values, axis=0, prepend=values[:1])
    tasks = [
        replace(task, jitter=tuple(own), shake=tuple(shake))
        for task, own, shake in zip(tasks, values.tolist(), shakes.tolist(), strict=True)
    ]
    return tasks, replace(upscaling, jitter=path)
