"""One run of a job: from what earlier runs left to the last segment."""

import contextlib
import functools
import itertools
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from relume.errors import RelumeError
from relume.files import check_output, open_input
from relume.jobs import executors, segments
from relume.jobs.executors import Executor, InProcess, WorkerSlot
from relume.jobs.segments import Draft, Job, Worker, Written
from relume.jobs.spec import MODEL_KEYS, UNSTATED_CONTROLS, RunOptions, digest
from relume.jobs.stages import RunInfo
from relume.jobs.state import HEADER, HISTORY, PLAN, Segment, SegmentTask, Store, checksum_of

# What must stay the same for a job to be resumed, and which of its stored work is still good.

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


# Rendering what is left.


class Run:
    def __init__(
        self,
        job: Job,
        options: RunOptions,
        store: Store,
        executor: Executor,
        stored: StoredWork,
        length: int,
    ) -> None:
        self._job, self._executor, self._length = job, executor, length
        self._progress = options.progress or (lambda *_: None)
        self._done, self._tasks = stored.done, stored.tasks
        self.store, self.overwrite = store, options.overwrite or bool(stored.claims)
        infos = executor.map(Worker.info, [()] * len(executor))
        self.info = RunInfo.merged(sorted(infos, key=lambda info: (info.device, info.backend)))

    @property
    def segments(self) -> list[Segment]:
        return [self._done[first] for first in sorted(self._done)]

    def _commit(self, draft: Draft) -> None:
        self.store.commit(draft.folder, draft.segment)
        self._done[draft.segment.first] = draft.segment

    def render(self, total: int | None) -> Written:
        """`total` is the expected number of frames or files."""

        def report(done: int) -> None:
            nonlocal total
            total = total and max(total, done)
            self._progress(done, total)

        report(self._count())
        last = self.segments[-1] if self._done else None
        if self._tasks is None and (last is None or last.next):
            if isinstance(self._executor, InProcess):
                worker: Worker = self._executor.worker
                rest = worker.render_rest(last, self._length, overwrite=self.overwrite, done=report)
                with contextlib.closing(rest):
                    for draft in rest:
                        self._commit(draft)
                        self._drop_old_history()
            else:
                self._tasks = segments.plan_tasks(self._job, self._executor, last, total)
                self.store.write_tasks(self._tasks)
                total = self._tasks[-1].first + self._tasks[-1].length
        calls = [(task,) for task in self._tasks or () if task.first not in self._done]
        for draft in self._executor.map(Worker.render, calls):
            self._commit(draft)
            report(self._count())
        if total != self._count():
            self._progress(self._count(), self._count())
        failures = [(name, why) for segment in self.segments for name, why in segment.failures]
        return Written(sum(segment.frames for segment in self.segments), failures)

    def _count(self) -> int:
        return sum(segment.count for segment in self._done.values())

    def _drop_old_history(self) -> None:
        """The one before the last stays, in case the last segment has to be done again."""
        for segment in self.segments[-3:-2]:
            (self.store.path(segment.first) / HISTORY).unlink(missing_ok=True)


def _check_outputs(job: Job, output: Path, stored: StoredWork, overwrite: bool) -> None:
    finished = {n for s in stored.done.values() for n in range(s.first, s.end) if job.outputs}
    for position, path in enumerate(job.outputs or [output]):
        check_output(path, overwrite=overwrite or position in finished or position in stored.claims)
    failures = [failure for segment in stored.done.values() for failure in segment.failures]
    for name, why in failures:
        _log.warning("%s failed. %s", name, why)
    gone = [n for n in sorted(finished) if not os.path.lexists(job.outputs[n])]
    if len(gone) > len(failures):
        _log.warning(
            "%d finished files have been moved or deleted, and are not rendered again.",
            len(gone) - len(failures),
        )


def _discard_unusable(store: Store, stored: StoredWork, output: Path) -> None:
    store.remove_drafts()
    for position in stored.claims:
        store.claim(position)
    if stored.tasks is None:
        (store.folder / PLAN).unlink(missing_ok=True)
    for first in store.firsts():
        if first not in stored.done:
            store.discard(first)
    done = sum(segment.count for segment in stored.done.values())
    _log.info("Continuing %s, with %d frames done.", output, done)


def _length(job: Job, executor: Executor, stored: StoredWork) -> int:
    """Of the segments that one machine renders."""
    if job.outputs:
        return segments.MAX_SEGMENT_FRAMES  # and the clock ends them sooner
    if stored.header and stored.done:
        return stored.header["length"]
    return segments.segment_length(job, executor)


def _has_work(job: Job, store: Store) -> bool:
    written = (job.outputs[position] for position in store.claims() if position < len(job.outputs))
    return bool(store.firsts()) or any(map(os.path.lexists, written))


def _worker_in_slot(job: Job, options: RunOptions, store: Store, slot: WorkerSlot) -> Worker:
    return Worker(job, replace(options, threads=slot.threads, device=slot.device), store)


def _executor_for(
    job: Job, options: RunOptions, store: Store
) -> contextlib.AbstractContextManager[Executor]:
    if options.cluster is None:
        return contextlib.nullcontext(InProcess(Worker(job, options, store)))
    picklable = replace(options, progress=None)
    return executors.open_cluster(
        options.cluster,
        functools.partial(_worker_in_slot, job, picklable, store),
        functools.partial(
            executors.slot_per_device, device=options.device, threads=options.threads
        ),
        reads=job.inputs,
        writes=store.folder,
    )


@contextlib.contextmanager
def running(
    job: Job,
    output: Path,
    store: Store,
    options: RunOptions,
    settings: dict[str, object],
    stamp: str = "",
) -> Iterator[Run]:
    """The job's folder is removed if the block succeeds, or if there is nothing in it to keep.

    Like the job's spec, `settings` must not change between runs. `stamp` may, but then the input
    is compared with what has been rendered.
    """
    header = make_header(job, options, settings, stamp)
    with store.locked(output):
        stored = stored_work(job, store, output, header, options)
        _check_outputs(job, output, stored, options.overwrite)
        try:
            with _executor_for(job, options, store) as executor:
                if stored.header:
                    _discard_unusable(store, stored, output)
                else:
                    store.clear()
                length = _length(job, executor, stored)
                store.write(HEADER, header | {"length": length})
                yield Run(job, options, store, executor, stored, length)
        except BaseException:
            with contextlib.suppress(OSError, RelumeError):
                if store.has_job() and _has_work(job, store):
                    _log.warning(
                        "The work so far is kept in %s. Pass --resume to go on.", store.folder
                    )
                else:
                    store.clear()
            raise
        store.clear()
