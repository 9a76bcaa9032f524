"""One run of a job: from what earlier runs left to the last segment."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from relume.errors import RelumeError
from relume.files import check_output
from relume.jobs import executors, segments
from relume.jobs.executors import Executor, InProcess, WorkerSlot
from relume.jobs.resume import StoredWork, make_header, stored_work
from relume.jobs.segments import Draft, Job, Worker, Written
from relume.jobs.spec import RunOptions
from relume.jobs.stages import RunInfo
from relume.jobs.state import HEADER, HISTORY, PLAN, Segment, Store

_log = logging.getLogger("relume")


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
