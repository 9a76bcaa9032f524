"""The plan for a numbered sequence: its frames, its one exposure, and where its motion is from."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from relume.errors import RelumeError
from relume.jobs import motion_check
from relume.jobs.jitters import with_jitter
from relume.jobs.passes import request_for, supplied_motion
from relume.jobs.pictures import explain
from relume.jobs.plan import Plan, Task
from relume.jobs.settings import Settings
from relume.jobs.spans import listed, spans, spread
from relume.media import formats, images, passes
from relume.media.display import Shown
from relume.media.patterns import Pattern
from relume.media.picture import Picture, Request

_METERED, _CHECKED = 5, 3  # frames
_log = logging.getLogger("relume")


def _frame_number(name: str, value: object) -> int | None:
    if value is None or re.fullmatch(r"-?[0-9]{1,18}", str(value)):
        return None if value is None else int(str(value))
    raise RelumeError(f"{name} is {value!r}. For a sequence, give the number of a frame.")


def _output(source: Pattern, output: Path | None, tag: str) -> Pattern:
    if output is None:
        stem, dot, suffix = source.after.rpartition(".")
        if not dot or f".{suffix.lower()}" not in formats.BY_SUFFIX:
            return replace(source, after=f"{source.after}{tag}.png")
        return replace(source, after=f"{stem}{tag}.{suffix}")
    if pattern := Pattern.parse(output):
        return pattern
    if output.is_dir() or not output.suffix:
        return replace(source, folder=output)
    raise RelumeError(
        f"The input is a sequence, but {output} is one file. Give a folder, or a pattern such as "
        "out/f%04d.png."
    )


def _readable(tasks: Iterable[Task], settings: Settings) -> Iterator[Picture]:
    """A bad frame is passed over here, and reported when its turn comes."""
    for task in tasks:
        with contextlib.suppress(RelumeError):
            yield images.read(Request(task.source, settings.layer))


def _with_exposure(source: Pattern, tasks: list[Task], settings: Settings) -> Settings:
    pictures = _readable(spread(tasks, _METERED), settings)
    first = next(pictures, None) or images.read(Request(tasks[0].source, settings.layer))
    viewing = settings.viewing.exposed_for(first, pictures)
    assert tasks[0].format
    explain(source, first, tasks[0].format, settings, viewing)
    return replace(settings, viewing=viewing)


def _trials(source: Pattern, tasks: list[Task], settings: Settings) -> Iterator[motion_check.Trial]:
    for task in spread(tasks, _CHECKED):
        assert task.number is not None
        with contextlib.suppress(RelumeError):
            picture = images.read(request_for(settings, task))
            if (vectors := supplied_motion(settings, task, picture)) is None:
                return
            before = images.read(Request(source[task.number - 1], settings.layer))
            if (before.size, before.origin) == (picture.size, picture.origin):
                previous, current = (Shown(p, settings.viewing).pixels for p in (before, picture))
                controls, shake = settings.controls, task.shake if settings.upscaling else None
                yield motion_check.trial(previous, current, vectors, controls, shake)


def _with_motion(source: Pattern, tasks: list[Task], settings: Settings) -> tuple[Settings, bool]:
    """And whether any supplied motion can be trusted."""
    following = [task for task in tasks if task.follows]
    if isinstance(settings.motion, Pattern):
        present = set(settings.motion.numbers())
        numbers = [task.number or 0 for task in following]
        if missing := [number for number in numbers if number not in present]:
            _log.warning(
                "%s has no file for frames %s, whose motion is estimated. Each file has the number "
                "of the frame that it leads back from.",
                settings.motion,
                listed(missing),
            )
        following = [task for task in following if task.number in present]
        if following:  # files of the wrong kind would fail every frame
            passes.read_motion(settings.motion[following[0].number or 0])
    if settings.motion in ("estimate", "none") or not following:
        return settings, True
    trials = list(_trials(source, following, settings))
    where = settings.motion if isinstance(settings.motion, Pattern) else source
    if settings.motion == "auto":
        if not trials:
            return settings, True
        if motion_check.is_blank(trials):
            _log.warning(
                "The frames of %s change, but their motion pass is empty, as Blender's is with "
                "motion blur on. Motion is estimated instead.",
                where,
            )
            return replace(settings, motion="estimate"), True
        _log.info("Motion comes from the frames' own pass.")
    if doubt := motion_check.doubt(trials, settings.controls, where):
        _log.warning("%s", doubt)
    return settings, not doubt


def _for_upscaling(
    source: Pattern, tasks: list[Task], settings: Settings
) -> tuple[list[Task], Settings]:
    from relume.jobs import survey  # OpenCV is slow to import

    assert settings.upscaling
    tasks, upscaling = with_jitter(source, tasks, settings.upscaling)
    survey.check_passes(source, tasks, settings := replace(settings, upscaling=upscaling))
    settings, trusted = _with_motion(source, tasks, settings)
    survey.check_fit(source, tasks, settings, trusted=trusted)
    return tasks, settings


def plan_sequence(
    source: Pattern, output: Path | None, settings: Settings, start: object, end: object
) -> Plan:
    """Of the frames from `start` to `end`, both included. History stops at a missing number."""
    first, last = _frame_number("start", start), _frame_number("end", end)
    numbers, target = source.numbers(), _output(source, output, settings.tag)
    format, present = images.format_for(target[0]), set(numbers)
    whole = [Task(source[n], target[n], format, n, n - 1 in present) for n in numbers]
    low, high = numbers[0] if first is None else first, numbers[-1] if last is None else last
    tasks = [task for n, task in zip(numbers, whole, strict=True) if low <= n <= high]
    if not tasks:
        raise RelumeError(
            f"{source} has frames {listed(numbers)}, and none from {low} to {high}. "
            "Change --start or --end."
        )
    tasks[0] = replace(tasks[0], follows=False)
    pairs = itertools.pairwise(number for number in numbers if low <= number <= high)
    if gaps := [(before + 1, after - 1) for before, after in pairs if after > before + 1]:
        _log.warning("Frames %s are missing. History starts afresh after them.", spans(gaps))
    for guide in settings.sources.values():
        if isinstance(guide, Pattern):
            guide.numbers()
    # All frames are metered, so that a trial of a few looks as the whole will.
    settings = _with_exposure(source, whole, settings)
    if settings.upscaling:
        tasks, settings = _for_upscaling(source, tasks, settings)
    else:
        settings, _ = _with_motion(source, tasks, settings)
    return Plan(tasks, settings, Path(str(target)))
