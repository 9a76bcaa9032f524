"""What must stay the same for a job to be resumed, and which of its stored work is still good."""

import contextlib
import itertools
import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relume.errors import RelumeError
from relume.files import open_input
from relume.jobs.segments import Job
from relume.jobs.spec import MODEL_KEYS, UNSTATED_CONTROLS, RunOptions, digest
from relume.jobs.state import HEADER, Segment, SegmentTask, Store, checksum_of

_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16
_AGAIN = "start again with --overwrite and without --resume"
_log = logging.getLogger("relume")


def _sample(path: Path) -> str:
    """A digest of a file's size, and of all its bytes up to 1 MB or as many from all over it."""
    try:
        with open_input(path) as file:
            size = file.seek(0, os.SEEK_END)
            parts: list[object] = [size]
            for index in range(_SAMPLES):
                file.seek(max(size - _SAMPLE_BYTES, 0) * index // (_SAMPLES - 1))
                parts.append(file.read(_SAMPLE_BYTES))
    except (OSError, RelumeError):
        return "unreadable"
    return digest(parts)


def _content(path: Path) -> str:
    with open_input(path) as file:
        return digest(file)


def _status(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def make_header(
    job: Job, options: RunOptions, settings: dict[str, object], stamp: str
) -> dict[str, Any]:
    """The `identity` holds no paths, so a job may be moved. `settings` are added to it.

    While the `stamp` stays the same, so do the frames. If it changes, they have to be compared.
    """
    known = {"input": digest([_sample(job.inputs[0]), *(path.name for path in job.outputs)])}
    known |= job.spec.identity(options)
    if known["ocio"] and os.path.isfile(known["ocio"]):  # noqa: PTH113
        known["ocio"] = _content(Path(known["ocio"]))
    for name, source in job.spec.sources.items():
        known[name] = _content(source) if isinstance(source, Path) else "numbered"
    return {
        "model": job.spec.model_name,
        "identity": json.loads(json.dumps(known | settings, default=str)),
        "stamp": digest([stamp, *map(_status, job.inputs)]),
    }


def _changes(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Between two headers' identities, in words."""
    before, now = stored["identity"], current["identity"]

    def describe(name: str) -> str:
        if name in MODEL_KEYS:
            return f"the {name} (it was {stored['model']})"
        is_stated_now = name in ("scale", "edit_filter")
        unstated = getattr(UNSTATED_CONTROLS, name) if is_stated_now else "the default"
        old, new = (unstated if each.get(name) is None else each[name] for each in (before, now))
        is_digest = any(isinstance(value, str) and len(value) == 32 for value in (old, new))
        return f"the {name}" if is_digest else f"{name} (from {old} to {new})"

    return [describe(name) for name in before | now if before.get(name) != now.get(name)]


@dataclass
class StoredWork:
    """What an earlier run left to go on from. By default, nothing."""

    header: dict[str, Any] | None = None
    done: dict[int, Segment] = field(default_factory=dict)  # by first frame
    tasks: list[SegmentTask] | None = None  # if a cluster has worked on it
    claims: set[int] = field(default_factory=set)  # outputs that it may have written


def _reads_the_same(job: Job, stored: StoredWork) -> bool:
    _log.warning(
        "The input was touched, or --end has changed. It is compared with what has been rendered."
    )
    scanned = [task for task in stored.tasks or () if task.checksum is not None]
    parts: list[tuple[int, int, int | None]] = [(t.first, t.length, t.checksum) for t in scanned]
    parts += [(s.first, s.count, s.checksum) for s in stored.done.values()]
    end = max((first + length for first, length, _ in parts), default=0)
    with contextlib.closing(job.cursors()) as cursors:
        # A cluster's tasks must reach to the end, so no further frame may follow them.
        read = list(itertools.islice(cursors, end + 1 if scanned else end))
    same = (checksum_of(read[first : first + n]) == total for first, n, total in parts)
    return len(read) == end and all(same)


def _usable(job: Job, store: Store, *, keep_last: bool) -> StoredWork:
    def can_go_on_from(segment: Segment) -> bool:
        if not segment.next:
            return keep_last
        return not job.is_stream or store.has_history(segment)

    tasks, found = store.read_tasks(), store.segments()
    whole = {first: segment for first, segment in found.items() if segment}
    in_order: list[Segment] = []  # the segments that one machine rendered, from the start
    end = 0
    while end in whole and not (tasks and end >= tasks[0].first):
        in_order.append(whole[end])
        end = in_order[-1].end
    while in_order and not can_go_on_from(in_order[-1]):
        end = in_order.pop().first
    if tasks and tasks[0].first != end:
        tasks = None
    kept = {segment.first: segment for segment in in_order}
    kept |= {task.first: whole[task.first] for task in tasks or () if task.first in whole}
    if len(whole) < len(found):
        _log.warning("Some of the finished work is damaged, and is done again.")
    claims = store.claims()
    for first, end in itertools.pairwise([*found, len(job.outputs)]):
        if job.outputs and first not in kept:
            claims.update(range(first, end))
    return StoredWork(None, kept, tasks, claims)


def stored_work(
    job: Job, store: Store, output: Path, current: dict[str, Any], options: RunOptions
) -> StoredWork:
    """`current` is this run's header. Nothing is removed yet."""
    if not store.has_job():
        if options.resume:
            _log.info("There is no unfinished job for %s to continue.", output)
        return StoredWork()
    header = store.read(HEADER)
    if not (options.resume or options.overwrite):
        raise RelumeError(
            f"{output} has unfinished work, in {store.folder}. Pass --resume to continue it. "
            "To start again, delete that folder, or pass --overwrite with the new settings."
        )
    if header is None:
        if options.resume:
            raise RelumeError(f"{store.folder / HEADER} is damaged, so {_AGAIN}.")
        return StoredWork()
    changes = _changes(header, current)
    if not changes:
        untouched = header["stamp"] == current["stamp"]
        stored = _usable(job, store, keep_last=untouched)
        if untouched or _reads_the_same(job, stored):
            stored.header = header
            return stored
        changes = ["the input"]
    if options.resume:
        raise RelumeError(
            f"Cannot continue {output}, since this has changed: {', '.join(changes)}. "
            f"Repeat the first command, or {_AGAIN}."
        )
    _log.warning("The unfinished work is dropped, since this has changed: %s.", ", ".join(changes))
    return StoredWork()
