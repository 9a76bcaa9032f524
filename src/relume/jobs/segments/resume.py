"""Deciding what an earlier run's folder is good for."""

import contextlib
import itertools
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relume.errors import RelumeError
from relume.jobs.segments import identity, orders
from relume.jobs.segments.job import Job
from relume.jobs.segments.store import HEADER, PLAN, Segment, Store
from relume.jobs.segments.worker import Order, checksum_of

_AGAIN = "start again with --overwrite and without --resume"
_MODELS = "the model", "the upscaler"
_log = logging.getLogger("relume")


@dataclass
class Earlier:
    """What is there to go on from. By default, nothing."""

    header: dict[str, Any] | None = None
    done: dict[int, Segment] = field(default_factory=dict)  # by first frame
    plan: list[Order] | None = None  # if a cluster has worked on it
    claims: set[int] = field(default_factory=set)  # outputs that it may have written


def _reads_the_same(job: Job, earlier: Earlier) -> bool:
    _log.warning(
        "The input was touched, or --end has changed. It is compared with what has been rendered."
    )
    scanned = [order for order in earlier.plan or () if order.checksum is not None]
    parts: list[tuple[int, int, int | None]] = [(o.first, o.length, o.checksum) for o in scanned]
    parts += [(s.first, s.count, s.checksum) for s in earlier.done.values()]
    end = max((first + length for first, length, _ in parts), default=0)
    with contextlib.closing(job.marks()) as marks:
        read = list(itertools.islice(marks, end + bool(scanned)))  # a plan must reach to the end
    same = (checksum_of(read[first : first + n]) == total for first, n, total in parts)
    return len(read) == end and all(same)


def _usable(job: Job, store: Store, plan: list[Order] | None, *, keep_last: bool) -> Earlier:
    found = store.segments()
    whole = {first: segment for first, segment in found.items() if segment}
    run: list[Segment] = []  # the segments that one machine rendered in order, from the start
    while (end := run[-1].end if run else 0) in whole and not (plan and end >= plan[0].first):
        run.append(whole[end])
    while run and not (
        (not job.is_stream or store.has_history(run[-1])) if run[-1].next else keep_last
    ):
        run.pop()
    if plan and plan[0].first != (run[-1].end if run else 0):
        plan = None
    kept = {segment.first: segment for segment in run}
    kept |= {order.first: whole[order.first] for order in plan or () if order.first in whole}
    if len(whole) < len(found):
        _log.warning("Some of the finished work is damaged, and is done again.")
    claims = store.claims()
    for first, end in itertools.pairwise([*found, len(job.outputs)]):
        if first not in kept:
            claims.update(range(first, end) if job.outputs else ())
    return Earlier(None, kept, plan, claims)


def settle(
    job: Job,
    store: Store,
    output: Path,
    now: dict[str, Any],
    *,
    resume: bool,
    overwrite: bool,
) -> Earlier:
    """`now` is this run's header. Nothing is removed yet."""
    if not store.has_job():
        if resume:
            _log.info("There is no unfinished job for %s to continue.", output)
        return Earlier()
    header = store.read(HEADER)
    if not (resume or overwrite):
        raise RelumeError(
            f"{output} has unfinished work, in {store.folder}. Pass --resume to continue it. "
            "To start again, delete that folder, or pass --overwrite with the new settings."
        )
    if header is None:
        if resume:
            raise RelumeError(f"{store.folder / HEADER} is damaged, so {_AGAIN}.")
        return Earlier()
    changes = identity.differences(header["identity"], now["identity"])
    if not changes:
        record, untouched = store.read(PLAN), header["stamp"] == now["stamp"]
        plan = None if record is None else orders.from_record(record)
        earlier = _usable(job, store, plan, keep_last=untouched)
        if untouched or _reads_the_same(job, earlier):
            earlier.header = header
            return earlier
        changes = ["the input"]
    changes = [f"{c} (it was {header['model']})" if c in _MODELS else c for c in changes]
    if resume:
        raise RelumeError(
            f"Cannot continue {output}, since this has changed: {', '.join(changes)}. "
            f"Repeat the first command, or {_AGAIN}."
        )
    _log.warning("The unfinished work is dropped, since this has changed: %s.", ", ".join(changes))
    return Earlier()
