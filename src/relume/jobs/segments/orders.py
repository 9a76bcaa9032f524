"""Cutting a job into segments that workers can render side by side."""

import bisect
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

from relume.jobs.segments.crews import Crew
from relume.jobs.segments.job import Job, Mark, changed_midway
from relume.jobs.segments.store import Segment
from relume.jobs.segments.worker import Order, Stretch, Worker, checksum_of

WARM_UP = 4  # frames. History weighs 3/4 at most, so they shrink a join's error by 10 dB or more.
_UPSCALER_WARM_UP = 16  # it gathers detail from many frames
_LEAST_WARM_UPS = 15  # a segment's length in warm-ups, however slow its frames are
_SHARES = 4  # of a folder for each worker, so that one with large files does not hold up the end
_REACH = 0.25  # of a segment's length, within which its end moves to a cut
_SCANNED = 1000  # frames at a time
_log = logging.getLogger("relume")


def _ends(count: int, length: int, workers: int) -> list[int]:
    """Of equal segments of about `length`, as many for each worker."""
    parts = min(count, max(round(count / length / workers), 1) * workers)
    return [count * n // parts for n in range(parts + 1)]


def for_files(first: int, end: int, length: int, workers: int) -> list[Order]:
    ends = [first + n for n in _ends(end - first, length, workers * _SHARES)]
    return [Order(a, b - a, Mark(a, a), 0, None) for a, b in itertools.pairwise(ends)]


def _nearest_cut(cuts: list[int], end: int, reach: float) -> int:
    at = bisect.bisect(cuts, end)
    near = (cut for cut in cuts[max(at - 1, 0) : at + 1] if abs(cut - end) <= reach)
    return min(near, key=lambda cut: abs(cut - end), default=end)


def for_stream(
    marks: list[Mark],
    cuts: list[int],
    length: int,
    workers: int,
    after: tuple[int, int] | None,
    warm_up: int = WARM_UP,
) -> Iterator[Order]:
    """`cuts` are the indices in `marks` at which history starts afresh, in order.

    Where `marks` go on from a committed segment, `after` is its first frame and its last counter.
    """
    ends = _ends(len(marks), max(length, warm_up * _LEAST_WARM_UPS), workers)
    reach = _REACH * ends[1]
    ends = sorted({0, len(marks), *(_nearest_cut(cuts, end, reach) for end in ends[1:-1])})
    for start, end in itertools.pairwise(ends):
        cut = cuts[at - 1] if (at := bisect.bisect(cuts, start)) else None
        lead = max(start - warm_up, cut or 0)
        saved, counted = after if after and cut is None else (None, 0)
        yield Order(
            first=marks[start].place,
            length=end - start,
            lead=marks[lead],
            counter=counted + lead - (cut or 0),
            checksum=checksum_of(marks[start:end]),
            after=None if lead else saved,
        )


def _joined(stretches: list[Stretch]) -> list[tuple[Mark, bool]] | None:
    """Each must begin with the last frame of the one before, which only that one could judge."""
    found = list(zip(stretches[0].marks, stretches[0].afresh, strict=True))
    for before, stretch in itertools.pairwise(stretches):
        if not before.is_whole:
            break
        if not stretch.marks or stretch.marks[0][1:] != before.marks[-1][1:]:
            return None
        found += zip(stretch.marks[1:], stretch.afresh[1:], strict=True)
    return found


def _scan(
    job: Job, crew: Crew, last: Segment | None, expected: int | None
) -> tuple[list[Mark], list[int]]:
    """Every frame after `last`, and the indices among them of the cuts."""
    _log.info("Looking for cuts.")
    first, start, after = (last.end, last.next, last.first) if last else (0, None, None)
    borders = _ends(max((expected or 0) - first, 1), _SCANNED, len(crew))[1:-1]
    guesses = (job.guess(first + border) for border in borders)
    later = sorted({mark for mark in guesses if not start or mark.time > start.time})
    ends = [*(mark.time for mark in later), math.inf]
    calls = zip([start, *later], ends, [after, *[None] * len(later)], strict=True)
    found = _joined(sorted(crew.map(Worker.scan, calls), key=lambda stretch: stretch.until))
    if found is None:
        _log.info("The video cannot be entered midway, so one worker goes through all of it.")
        found = _joined(list(crew.map(Worker.scan, [(start, math.inf, after)])))
    if not found:
        raise changed_midway()
    marks = [mark._replace(place=place) for place, (mark, _) in enumerate(found, first)]
    return marks, [index for index, (_, afresh) in enumerate(found) if afresh]


def plan(job: Job, crew: Crew, last: Segment | None, total: int | None) -> list[Order]:
    """For all that comes after `last`. `total` is the expected number of frames."""
    length = crew.frames_per_segment()
    if not job.is_stream:
        return for_files(last.end if last else 0, len(job.outputs), length, len(crew))
    marks, cuts = _scan(job, crew, last, total)
    after = (last.first, last.counter) if last else None
    warm_up = _UPSCALER_WARM_UP if job.settings.upscaling else WARM_UP
    return list(for_stream(marks, cuts, length, len(crew), after, warm_up))


def to_record(orders: list[Order]) -> dict[str, Any]:
    return {"orders": [order._asdict() for order in orders]}


def from_record(record: dict[str, Any]) -> list[Order]:
    return [Order(**order | {"lead": Mark(*order["lead"])}) for order in record["orders"]]
